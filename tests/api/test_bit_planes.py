"""Packing at every width, with elements that the tests register: no kernel runs."""

import pickle

import pytest
import torch
from reference import create_random_parts

import torch_mmaops as mmaops
from torch_mmaops.layout.bit_fields import pack_fields, unpack_fields
from torch_mmaops.layout.gpu_tiling import GPU_LAYOUTS
from torch_mmaops.layout.packing import pack_buffer, unpack_buffer
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import ELEMENTS, Element
from torch_mmaops.weights.encoding import Encoding
from torch_mmaops.weights.saved_form import export_state

FAMILY = "codebook"
LAYOUTS = ("cpu", *GPU_LAYOUTS)


@pytest.fixture(params=range(1, 9))
def element(request, monkeypatch):
    bits = request.param
    table = tuple(float(2 ** (bits - 1) - code) for code in range(2**bits))
    element = Element(
        f"{FAMILY}{bits}", bits, "", "", FAMILY, lookup_table=table, min_group_size=16
    )
    monkeypatch.setitem(ELEMENTS, element.name, element)
    return element


@pytest.mark.parametrize(
    ("bits", "fields", "packed"),
    [
        (1, [1, 0, 0, 0, 0, 0, 1, 1, 1], [0xC1, 0x01]),
        (2, [1, 2, 3, 0, 2], [0x39, 0x02]),
        (4, [1, 2, 15], [0x21, 0x0F]),
        (8, [200, 3], [200, 3]),
    ],
)
def test_first_field_is_least_significant(bits, fields, packed):
    assert pack_fields(torch.tensor([fields], dtype=torch.uint8), bits).tolist() == [packed]
    actual = unpack_fields(torch.tensor([packed], dtype=torch.uint8), bits, len(fields))
    assert actual.tolist() == [fields]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(37, 333), (0, 48), (5, 0)])
def test_buffer_round_trip(element, layout, shape):
    parts = create_random_parts(*shape, element.bits, 16, encoding=FAMILY)
    unpacked = mmaops.pack_quantized(**parts).unpack()
    weight = unpacked.format(layout)
    actual = unpack_buffer(pack_buffer(unpacked, weight), weight)
    assert actual.encoding == Encoding(element, torch.float16, 16)
    assert torch.equal(actual.values, parts["codes"])
    assert torch.equal(actual.scales, parts["scales"])


def read_lane_words(unpacked, layout):
    """Returns each bit plane of a one-tile weight as [lane, word], in the order of its loads."""
    weight = unpacked.format(layout)
    lane_count = GPU_LAYOUTS[layout].intrinsic.lanes if layout in GPU_LAYOUTS else weight.tile[0]
    max_load_words = 4 if layout in GPU_LAYOUTS else 1
    words = pack_buffer(unpacked, weight).view(torch.int32).long() & 0xFFFFFFFF
    planes = []
    for bits in weight.encoding.element.planes:
        lane_words = weight.n * weight.k * bits // 32 // lane_count
        plane, words = words[: lane_words * lane_count], words[lane_words * lane_count :]
        loads = plane.view(-1, lane_count, min(lane_words, max_load_words))
        planes.append(loads.transpose(0, 1).flatten(1))
    return planes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shift_and_mask_merge_planes_into_container_words(element, layout):
    """This is the contract of the C++ decoders."""
    container_bits = element.container_bits
    probe = Unpacked(torch.empty(0, 0), torch.empty(0, 0), bits=container_bits)
    parts = create_random_parts(*probe.format(layout).tile, element.bits, -1, encoding=FAMILY)
    container = probe._replace(values=parts["codes"], scales=parts["scales"])
    (expected,) = read_lane_words(container, layout)

    planes = read_lane_words(mmaops.pack_quantized(**parts).unpack(), layout)
    index, actual, shift = torch.arange(expected.shape[1]), 0, 0
    for plane, bits in zip(planes, element.planes, strict=True):
        ratio, mask = container_bits // bits, 0xFFFFFFFF // (2**container_bits - 1) * (2**bits - 1)
        actual |= (plane[:, index // ratio] >> index % ratio * bits & mask) << shift
        shift += bits
    assert torch.equal(actual, expected)


def test_saved_form_is_version_2_at_the_true_width(element):
    weight = mmaops.pack_quantized(**create_random_parts(5, 48, element.bits, 16, encoding=FAMILY))
    state = export_state(weight)
    assert state["format"][0] == 2 and state["codes"].shape == (5, 6 * element.bits)
    loaded = pickle.loads(pickle.dumps(weight))
    assert loaded.spec == weight.spec and torch.equal(loaded.buffer, weight.buffer)


def test_quantize_reproduces_values_of_the_lookup_table():
    element = ELEMENTS["nf4"]  # The quantizer is a kernel, which a registered element lacks.
    table = torch.tensor(element.lookup_table)
    dense = table[torch.randint(len(table), (5, 96))] / 4
    dense[:, ::16], dense[0] = table.max() / 4, 0
    weight = mmaops.quantize(dense, group_size=32, encoding="nf4")
    assert torch.equal(weight.dequantize(), dense)
    assert torch.equal(weight[:, 32:].dequantize(), dense[:, 32:])
    with pytest.raises(ValueError, match="must be finite"):
        mmaops.quantize(dense / 0, group_size=32, encoding="nf4")


def test_lookup_table_rejects_zero_points(element):
    parts = create_random_parts(5, 16, element.bits, 16, encoding=FAMILY) | {
        "zeros": torch.zeros(5, 1)
    }
    with pytest.raises(ValueError, match="zeros and offsets must be None"):
        mmaops.pack_quantized(**parts)
