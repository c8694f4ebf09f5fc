"""Any op reads a packed weight as its dequantized values, and any write takes effect or raises."""

import copy
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, random_weight, reference
from torch import nn

import torch_mmaops as mmaops

N, K = 24, 128
FORMATS = {
    "int4": {"group_size": 64},
    "act-order int8": {"bits": 8, "group_size": 32, "act_order": True},
    "dense": {"bits": None},
}
READS = {
    "add": lambda w: w + 1,
    "norm": lambda w: torch.linalg.norm(w, dim=1),
    "cat": lambda w: torch.cat([w.t(), w.t()]),
    "double": lambda w: w.double(),
    "integer cast": lambda w: (w.to(torch.int32), torch.ones_like(w, dtype=torch.int8)),
    "row": lambda w: (w[3], w.t()[5][2:]),
    "element": lambda w: (w[3, 7].item(), f"{w[3, 7]:.3f}", w[2].tolist(), w.tolist()),
    "strided slice": lambda w: w[::2, 1::3],
    "slice inside a group": lambda w: (w[:, 5:70], w[2:, 64:][1]),
    "split": lambda w: (w.split(50, 1), w.chunk(3), w.unbind()[4], w.split([4, 20])),
    "view": lambda w: (w.view(4, 6, K).transpose(0, 2), w.t().reshape(-1), w.view(torch.int32)),
    "expand": lambda w: w.expand(2, N, K).contiguous(),
    "index": lambda w: (w[torch.tensor([5, 1])], F.embedding(torch.tensor([2]), w)),
    "pad": lambda w: F.pad(w, (1, 2)),
    "einsum": lambda w: torch.einsum("nk,mk->nm", w, w),
    "two packed factors": lambda w: (w @ w.t(), F.linear(w, w), torch.addmm(w[:, :N], w, w.t())),
    "numpy": lambda w: (torch.tensor(w.numpy()), torch.tensor(numpy.asarray(w[1]))),
    "copies of a view": lambda w: (copy.deepcopy(w[1]), pickle.loads(pickle.dumps(w[1]))),
}
WRITES = {
    "assign data": lambda w, x: setattr(w, "data", x.clone()),
    "assign a transpose": lambda w, x: setattr(w, "data", w.t().clone().mul_(3).t()),
    "copy": lambda w, x: w.copy_(x),
    "copy to data": lambda w, x: w.data.copy_(x[0]),
    "add to a transpose": lambda w, x: w.detach().t().add_(x.t()),
    "set rows": lambda w, x: w.__setitem__(slice(8), x[:8]),
    "set columns": lambda w, x: w.data.__setitem__((slice(None), slice(64, None)), 0.5),
    "set by a mask": lambda w, x: w.__setitem__(x > 0, 2.0),
    "copy to a slice": lambda w, x: w[8:16].copy_(w[:8]),
    "nested slices": lambda w, x: w.t()[64:][:, 4:9].zero_(),
    "chunk": lambda w, x: w.chunk(2)[1].neg_(),
    "row": lambda w, x: w.data[3].fill_(1),
    "flat view": lambda w, x: w.view(-1)[5::7].zero_(),
    "out": lambda w, x: torch.add(x, w, out=w),
    "foreach": lambda w, x: torch._foreach_mul_([w, x.clone()], 0.3),
    "init": lambda w, x: nn.init.eye_(w),
}
MODES = [torch.no_grad, torch.inference_mode]


def create_weight(format_name="int4"):
    return random_weight(N, K, dtype=torch.float32, **FORMATS[format_name])


def assert_identical(actual, expected):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif torch.is_tensor(expected):
        assert actual.dtype == expected.dtype and torch.equal(actual, expected)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", READS)
def test_read_equals_dequantized(name):
    for format_name in FORMATS:
        w = create_weight(format_name)
        for mode in MODES:
            with mode():
                assert_identical(READS[name](w), READS[name](w.dequantize()))


@pytest.mark.parametrize("name", WRITES)
def test_write_reaches_the_layer_and_earlier_views(name):
    x, new = torch.randn(3, K), torch.randn(N, K)
    for format_name in FORMATS:
        for mode in MODES:
            layer = mmaops.Linear.from_weight(create_weight(format_name))
            expected = layer.weight.dequantize()
            views = [(w.t(), w[3]) for w in (layer.weight, expected)]
            with mode():
                WRITES[name](layer.weight, new)
                WRITES[name](expected, new)
            assert torch.equal(layer.weight.dequantize(), expected)
            assert_identical(*views)
            assert_close(layer(x), reference(x, expected.t()), quantized=True)


@pytest.mark.parametrize("encoding", ["fp8", "nvfp4", "mxfp4", "nf4"])
def test_other_encodings_read_and_write(encoding):
    w = mmaops.quantize(torch.randn(N, K, dtype=torch.bfloat16), encoding=encoding)
    expected = w.dequantize()
    assert_identical(READS["split"](w), READS["split"](expected))
    for tensor in (w, expected):
        tensor.mul_(4)[:8].neg_()
    assert_identical(w, expected)


def test_write_to_an_outdated_slice_uses_current_values():
    w = create_weight()
    expected = w.dequantize()
    for tensor in (w, expected):
        part = tensor[:8]
        tensor.add_(1)
        part.mul_(3)
    assert torch.equal(w, expected)


def test_copies_of_a_slice_are_independent():
    w = create_weight()
    expected = w.dequantize()
    for part in (w[:8].clone(), w[:, :64].contiguous(), mmaops.Linear.from_weight(w[:8]).weight):
        assert not part.zero_().any()
    assert w.bits == 4 and torch.equal(w, expected)


def test_representable_writes_keep_the_weight_quantized():
    w, other = create_weight(), create_weight("act-order int8")
    expected, address = w.dequantize() / 8, w.buffer.data_ptr()
    w.div_(8).copy_(expected)
    assert (w.bits, w.buffer.data_ptr()) == (4, address) and torch.equal(w, expected)
    assert w.copy_(other).bits == 8 and torch.equal(w, other)


def test_saved_data_restores_the_weight():
    w = create_weight()
    expected, saved = w.dequantize(), w.data
    w.data = torch.zeros(2 * N, K, dtype=torch.bfloat16)
    assert (w.shape, w.dtype, w.bits) == ((2 * N, K), torch.bfloat16, None)
    w.data = saved
    assert w.bits == 4 and torch.equal(w, expected)


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda w: w.t_(), NotImplementedError),
        (lambda w: w.resize_(2, 2), NotImplementedError),
        (lambda w: w.set_(torch.ones(N, K)), NotImplementedError),
        (lambda w: torch.from_dlpack(w).zero_(), BufferError),
        (lambda w: w[0].apply_(abs), BufferError),
        (lambda w: w.numpy().fill(0), ValueError),
        (lambda w: setattr(w, "data", torch.ones(K)), ValueError),
        (lambda w: setattr(w[0], "data", torch.ones(K)), ValueError),
        (lambda w: setattr(torch.ones(N, K), "data", w), TypeError),
        (lambda w: w.add_(torch.ones(2, 2)), RuntimeError),
    ],
)
def test_unsupported_write_raises_and_changes_nothing(write, error):
    w = create_weight()
    expected = w.dequantize()
    with pytest.raises(error):
        write(w)
    assert w.bits == 4 and torch.equal(w, expected)


@torch.no_grad()
def test_compiled_function_reads_views_and_sees_writes():
    layer, x = mmaops.Linear.from_weight(create_weight()), torch.randn(3, K)

    def compute(x):
        return layer(x) + layer.weight.view(2, -1, K)[1].sum() * layer.weight.norm(dim=1)

    compiled = torch.compile(compute, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), compute(x))
    for name in ("assign data", "set rows"):
        WRITES[name](layer.weight, torch.randn(N, K))
        assert torch.equal(compiled(x), compute(x))


@pytest.mark.parametrize("name", ["assign data", "copy to data", "set rows"])
@torch.no_grad()
def test_write_inside_a_compiled_function_takes_effect(name):
    torch.compiler.reset()
    layer, new = mmaops.Linear.from_weight(create_weight()), torch.randn(N, K)
    expected = layer.weight.dequantize()

    def write_and_multiply(weight, x):
        WRITES[name](weight, x)
        return F.linear(x, weight)

    actual = torch.compile(write_and_multiply, backend="aot_eager")(layer.weight, new)
    assert_close(actual, write_and_multiply(expected, new))
    assert torch.equal(layer.weight, expected)


def test_write_through_a_view_from_a_compiled_function_raises():
    w = create_weight()
    view = torch.compile(lambda w: w.data[3], fullgraph=True, backend="aot_eager")(w)
    assert torch.equal(view, w.dequantize()[3])
    with pytest.raises(NotImplementedError, match=r"outside torch\.compile"):
        view.zero_()
