import copy
import pickle

import pytest
import torch
from torch import nn

import torch_mmaops as mmaops
from torch_mmaops.integrations.embedding import replace_embedding
from torch_mmaops.layout.gpu_tiling import GPU_LAYOUTS
from torch_mmaops.layout.packing import pack_buffer
from torch_mmaops.layout.random_weights import create_random_weight
from torch_mmaops.layout.row_gather import gather_rows
from torch_mmaops.weights.encoding import parse_encoding
from torch_mmaops.weights.packed_weight import create_parameter

INDICES = torch.tensor([[0, 74, 17], [17, 64, 31]])


def create_model():
    model, weight = nn.Sequential(nn.Embedding(75, 96)), mmaops.quantize(torch.randn(75, 96))
    replace_embedding(model, ["0"], create_parameter(weight), None)
    return model, weight.dequantize()[INDICES]


@pytest.mark.parametrize("layout", ["cpu", *GPU_LAYOUTS])
@pytest.mark.parametrize(
    ("encoding", "act_order"),
    [
        ("int3 float16 32 uint8", True),
        ("int2 int8 16 int8 offsets", False),
        ("fp8 float32 -1 none", False),
    ],
)
def test_gathers_rows_from_every_layout(layout, encoding, act_order):
    weight = create_random_weight(75, 288, parse_encoding(encoding), act_order=act_order)
    buffer = pack_buffer(weight, weight.format(layout))
    rows = gather_rows(buffer, weight.format(layout), INDICES.flatten())
    assert torch.equal(
        rows.dequantize(torch.float32), weight.dequantize(torch.float32)[INDICES.flatten()]
    )


def test_accepts_empty_and_int32_indices_and_rejects_out_of_range():
    model, expected = create_model()
    assert torch.equal(model(INDICES.int()), expected)
    assert model(INDICES[:0]).shape == (0, 3, 96)
    for index in (-1, 75):
        with pytest.raises(IndexError):
            model(torch.tensor([index]))


def test_compiles_copies_casts_and_loads_state():
    (model, expected), (other, _) = create_model(), create_model()
    other.load_state_dict(model.state_dict())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for function in (compiled, other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(function(INDICES), expected)
    assert torch.equal(model.bfloat16()(INDICES), expected.bfloat16())
