import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from reference import (
    DTYPES,
    assert_close,
    check_matmul,
    create_random_parts,
    random_weight,
    reference,
)
from targets import TARGETS, override_target

import torch_mmaops as mmaops
from torch_mmaops.weights.saved_form import export_state, import_state

FORMATS = [
    {"bits": 4, "group_size": 64},
    {"bits": 4, "group_size": 32, "zeros": "float", "act_order": True},
    {"bits": 8, "group_size": -1, "zeros": None, "dtype": torch.float32},
    {"bits": None, "dtype": torch.bfloat16},
]


def assert_same_weight(w, other):
    assert (type(other), other.shape, other.dtype) == (type(w), w.shape, w.dtype)
    for x, y in zip(w.unpack(), other.unpack(), strict=True):
        assert torch.equal(x, y) and x.dtype == y.dtype if torch.is_tensor(x) else x == y


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", ["int", "float", None])
@pytest.mark.parametrize("act_order", [False, True])
def test_dequantize_applies_zero_points_and_scales(target, bits, zeros, act_order):
    parts = create_random_parts(37, 201, bits, 96, zeros=zeros, act_order=act_order)
    groups = parts["g_idx"] if act_order else torch.arange(201) // 96
    zero = parts["zeros"].double()[:, groups] if zeros else 2 ** (bits - 1)
    expected = (parts["codes"].double() - zero) * parts["scales"].double()[:, groups]
    w = mmaops.pack_quantized(**parts)
    assert torch.equal(w.dequantize(torch.float64), expected)
    assert torch.equal(w.t().dequantize(torch.float64), expected.t())


def test_integer_zeros_outside_the_codes_range_are_kept(target):
    parts = create_random_parts(8, 64, 4, 32) | {"zeros": torch.randint(-40, 40, (8, 2))}
    w = mmaops.pack_quantized(**parts)
    assert torch.equal(w.unpack().zeros.long(), parts["zeros"])
    check_matmul(torch.randn(2, 64).half(), w.t())


def test_packers_read_views_with_nan_in_the_gaps(target):
    storage = torch.full((200, 61), torch.nan)
    view = storage[1::2, 1::3].t().copy_(torch.randn(20, 100))
    for packer in (mmaops.pack, lambda w: mmaops.quantize(w, group_size=32)):
        assert_same_weight(packer(view.contiguous()), packer(view))
    parts = create_random_parts(20, 64, 4, 32, zeros="float")
    strided = {
        name: torch.stack((x, x + 99), -1)[..., 0] if torch.is_tensor(x) else x
        for name, x in parts.items()
    }
    assert_same_weight(mmaops.pack_quantized(**parts), mmaops.pack_quantized(**strided))


def test_packed_weight_does_not_alias_its_source():
    dense = torch.randn(16, 32)
    w, before = mmaops.pack(dense), dense.clone()
    dense.zero_()
    w.dequantize().zero_()
    assert torch.equal(w.dequantize(), before)


@pytest.mark.parametrize("shape", [(4096, 4096), (11008, 4096), (4096, 11008)])
def test_buffer_overhead_is_at_most_five_percent(target, shape):
    w = mmaops.quantize(torch.empty(shape, dtype=torch.float16, device="meta"))
    assert w.nbytes == len(w.buffer) <= 1.05 * w.numel() * (0.5 + 2.5 / 128)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("made_in", [torch.enable_grad, torch.inference_mode])
def test_torch_products_accept_packed_weight(mode, made_in):
    with made_in():
        w = random_weight(24, 64, 4, 32)
    x, bias = torch.randn(5, 2, 64).half().transpose(0, 1), torch.randn(24).half()
    expected = reference(x, w.t())
    with mode():
        for out in (
            F.linear(x, w),
            x @ w.T,
            torch.matmul(x, w.mT),
            torch.ops.mmaops.matmul(x, w.t()),
            torch.ops.mmaops.matmul(a=x, b=w.transpose(-1, 0)),
            mmaops.matmul(x, w.detach().permute(1, 0)),
            (w @ x.mT).mT,
        ):
            assert_close(out, expected)
        assert_close(torch.mm(x[0], w.t()), expected[0])
        assert_close(w @ x[0, 0], expected[0, 0])
        assert_close(torch.addmm(bias, x[0], w.t(), alpha=2), 2 * expected[0] + bias)
        assert_close(F.linear(x, w, bias), expected + bias)
        assert_close(bias @ w, reference(bias, w))
        assert_same_weight(w, w.to(torch.float32).half().cpu().contiguous().clone())


@pytest.mark.parametrize("dtype", DTYPES)
def test_casting_leaves_a_quantized_weight_exact_and_rounds_a_dense_one(target, dtype):
    quantized, dense = random_weight(8, 64, dtype=torch.float32), torch.randn(8, 64)
    assert quantized.to(dtype).dtype == dtype
    assert torch.equal(quantized.to(dtype).dequantize(torch.float32), quantized.dequantize())
    assert torch.equal(mmaops.pack(dense).to(dtype).dequantize(), dense.to(dtype))


@pytest.mark.parametrize("weight_format", FORMATS)
def test_copies_are_independent(weight_format):
    w, other = random_weight(20, 96, **weight_format), random_weight(20, 96, **weight_format)
    for duplicate in (copy.deepcopy(w), w.clone(), pickle.loads(pickle.dumps(w))):
        assert_same_weight(w, duplicate)
        duplicate.copy_(other)
        assert_same_weight(other, duplicate)
        assert not torch.equal(w.buffer, duplicate.buffer)


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("source", TARGETS)
def test_saved_form_is_layout_independent(target, source, weight_format):
    with override_target(source):
        w, file = random_weight(21, 97, **weight_format), io.BytesIO()
        torch.save({"w": torch.nn.Parameter(w, requires_grad=False)}, file)
    assert w.spec.encode() not in file.getvalue()
    assert b"torch_mmaops.serialization\nload_weight" in file.getvalue()
    file.seek(0)
    loaded = torch.load(file, weights_only=True)["w"]
    assert isinstance(loaded, torch.nn.Parameter)
    assert_same_weight(w, loaded)
    assert loaded.spec == mmaops.pack(w).spec


def test_version_1_of_the_saved_form_opens():
    state = {
        "format": torch.tensor([1, 4, -1, 1, 3, 0, 4]),
        "codes": torch.tensor([[0x21, 0x0F]], dtype=torch.uint8),
        "scales": torch.tensor([[0.5]], dtype=torch.float16),
        "zeros": torch.tensor([[3]], dtype=torch.uint8),
    }
    assert import_state(state).dequantize().tolist() == [[-1.0, -0.5, 6.0]]


def test_corrupt_or_newer_state_is_rejected():
    state = export_state(random_weight(8, 64, 4, 32))
    with pytest.raises(ValueError, match="version must be 1 or 2, got 3"):
        import_state(state | {"format": state["format"] + 2})
    with pytest.raises(ValueError, match="invalid for version 2"):
        import_state(state | {"format": state["format"] + torch.eye(7, dtype=torch.int64)[0]})
    with pytest.raises(ValueError, match="dtype of codes"):
        import_state(state | {"codes": state["codes"].float()})
    with pytest.raises(ValueError, match="must have 4 tensors"):
        import_state({name: x for name, x in state.items() if name != "zeros"})
    with pytest.raises(ValueError, match="codes must be"):
        import_state(state | {"codes": state["codes"][:, 1:]})


@pytest.mark.parametrize("weight_format", [FORMATS[0], *FORMATS[2:]])
def test_slices_are_exact_inside_a_group(weight_format):
    w = random_weight(21, 300, **weight_format)
    dense = w.dequantize()
    for take_slice in (
        lambda x: x[3:19],
        lambda x: x[:, 96:250],
        lambda x: x.t()[64:],
        lambda x: x[:, :0],
    ):
        assert torch.equal(take_slice(w).dequantize(), take_slice(dense))
    assert len({part.group_size for part in w.split(96, 1)}) == 1
