"""A stacked PackedWeight, [E, N, K], behaves as its experts do."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, create_random_parts, random_weight, reference

import torch_mmaops as mmaops
from torch_mmaops.layout.random_weights import create_random_weight
from torch_mmaops.testing import emulate
from torch_mmaops.weights.encoding import parse_encoding

E, N, K = 3, 24, 288
ENCODINGS = {
    "dense": "float32 none -1 none",
    "int4": "int4 float32 128 uint8",
    "act-order int3": "int3 float16 32 none",
    "nvfp4": "nvfp4 float8_e4m3fn 16 none global",
    "mxfp4": "mxfp4 float8_e8m0fnu 32 none",
    "Q2_K": "int2 int8 16 int8 offsets",
}
READS = {
    "add": lambda w: w + 1,
    "expert": lambda w: torch.cat([w[1], w[-1], w.mT[0].t(), w.unbind()[2], w[1][4:9]]),
    "experts": lambda w: torch.cat([w[1:], w[::2], w[2:2], w.chunk(2)[1], w[torch.tensor([2])]]),
    "rows": lambda w: torch.cat([w[:, 5:20], w.chunk(2, -2)[1], w.mT[..., 3:].mT, w[:, ::2]], 1),
    "columns": lambda w: torch.cat([w[..., 128:], w[..., 5:9], w.mT.split(128, 1)[1].mT], 2),
    "permute": lambda w: w.transpose(0, 1) + w.permute(2, 1, 0).permute(1, 2, 0),
    "flatten": lambda w: w.flatten(0, 1)[30],
    "pad": lambda w: F.pad(w, (0, 0, 0, 2))[:, :, 0] + F.pad(w, (0, 0, 0, 2, 0, 1))[:E, :, 0],
    "batched product": lambda w: torch.ones(2, K) @ w.mT + w.bmm(torch.ones(E, K, 2)).mT,
}
WRITES = {
    "assign data": lambda w, x: setattr(w, "data", x.clone()),
    "copy": lambda w, x: w.mT.copy_(x.mT),
    "expert": lambda w, x: w.__setitem__(1, x[0]),
    "expert from another": lambda w, x: w.__setitem__(0, w[2]),
    "scale an expert": lambda w, x: w.data[2].mul_(2),
    "rows of experts": lambda w, x: w[1:][:, 8:16].zero_(),
    "transposed expert": lambda w, x: w.mT[1][5].fill_(1),
}


def create_experts(name):
    encoding, act_order = parse_encoding(ENCODINGS[name]), "act-order" in name
    return [
        mmaops.PackedWeight.from_unpacked(
            create_random_weight(N, K, encoding, act_order=act_order), torch.float32
        )
        for _ in range(E)
    ]


def create_stack(name="int4"):
    return mmaops.PackedWeight.stack(create_experts(name))


def assert_same_weight(actual, expected):
    assert (actual.spec, actual.shape) == (expected.spec, expected.shape)
    assert torch.equal(actual.buffer, expected.buffer)


@pytest.mark.parametrize("name", ENCODINGS)
def test_stack_holds_its_experts(name):
    experts = create_experts(name)
    w = mmaops.PackedWeight.stack(experts)
    expected = torch.stack([expert.dequantize() for expert in experts])
    assert w.shape == (E, N, K) and w.nbytes == E * experts[0].nbytes
    assert torch.equal(w.dequantize(), expected)
    assert torch.equal(w.unpack().dequantize(torch.float32), expected)
    assert_same_weight(w[1], experts[1])
    assert w[1].buffer.data_ptr() == w.buffer.data_ptr() + experts[0].nbytes
    x = torch.randn(2, K)
    assert_close(F.linear(x, w[2]), reference(x, expected[2].t()), quantized=True)


@pytest.mark.parametrize("name", ENCODINGS)
def test_stack_round_trips(name):
    w = create_stack(name)
    u = w.unpack()
    if w.bits:
        arguments = {"bits": u.bits, "group_size": u.group_size, "encoding": u.family}
        repacked = mmaops.pack_quantized(u.values, **u.parameters, g_idx=u.g_idx, **arguments)
    else:
        repacked = mmaops.pack(u.values)
    file = io.BytesIO()
    torch.save([w, w.mT, w[:0]], file)
    loaded, transposed, empty = torch.load(io.BytesIO(file.getvalue()))
    with emulate("sm_80"):
        for_gpu = mmaops.pack(w)
    for actual in (repacked, loaded, transposed.mT, copy.deepcopy(w), mmaops.pack(for_gpu)):
        assert_same_weight(actual, w)
    assert for_gpu.format.layout != w.format.layout and empty.shape == (0, N, K)
    assert torch.equal(w.bfloat16(), w.dequantize(torch.bfloat16))


@pytest.mark.parametrize("encoding", ["int", "nvfp4", "fp8"])
def test_quantize_treats_experts_separately(encoding):
    dense = torch.randn(E, K, N).mT * torch.tensor([1e-3, 1, 1e3]).view(E, 1, 1)
    w = mmaops.quantize(dense, encoding=encoding)
    for index in range(E):
        assert_same_weight(w[index], mmaops.quantize(dense[index], encoding=encoding))
    assert mmaops.quantize(dense[:0], encoding=encoding).dequantize().shape == (0, N, K)


def test_meta_stack():
    w = mmaops.quantize(torch.empty(512, 4096, 2048, device="meta"))
    assert w.shape == w.dequantize().shape == (512, 4096, 2048) and w.nbytes > 2**31
    assert w[511].is_meta and create_stack().to("meta").shape == (E, N, K)


@pytest.mark.parametrize("shape", [(), (E,), (E, 1, 1), (E, N)])
def test_shared_g_idx_and_global_scale(shape):
    parts = create_random_parts(N, K, group_size=32, act_order=True, encoding="nvfp4")
    expert = mmaops.pack_quantized(**parts).dequantize(torch.float32)
    parts |= {name: parts[name].expand(E, -1, -1) for name in ("codes", "scales")}
    scale = 2.0 ** torch.randint(-4, 4, shape)
    w = mmaops.pack_quantized(**parts, global_scale=scale)
    expected = expert * scale.view(*shape, *[1] * (3 - len(shape)))
    assert torch.equal(w.dequantize(torch.float32), expected.expand(E, N, K))
    with pytest.raises(ValueError, match=r"global_scale must .* \[3\] or \[3, 24\]"):
        mmaops.pack_quantized(**parts, global_scale=torch.ones(N))


def test_stack_unifies_parameters():
    experts = [
        random_weight(N, K, zeros=None),
        random_weight(N, K, act_order=True),
        random_weight(N, K, zeros="float", dtype=torch.bfloat16),
    ]
    expected = torch.stack([expert.dequantize(torch.float64) for expert in experts])
    assert torch.equal(mmaops.PackedWeight.stack(experts).dequantize(torch.float64), expected)


@pytest.mark.parametrize(
    ("create_other", "message"),
    [
        (lambda: random_weight(N, K, 8), "element, got int4 for expert 0 and int8 for expert 1"),
        (lambda: random_weight(N, K, group_size=32), "group_size"),
        (lambda: random_weight(N + 1, K), "shape"),
        (lambda: random_weight(K, N).t(), "expert 1 must be an"),
    ],
)
def test_stack_rejects_different_experts(create_other, message):
    with pytest.raises(ValueError, match=message):
        mmaops.PackedWeight.stack([random_weight(N, K), create_other()])


def test_products_of_one_matrix_reject_a_stack():
    w, x = create_stack(), torch.randn(2, K)
    for call in (
        lambda: mmaops.linear(x, w),
        lambda: F.linear(x, w),
        lambda: mmaops.matmul(x, w.mT),
        lambda: mmaops.matmul(x[:, :N], w),
        lambda: mmaops.Linear.from_weight(w),
    ):
        with pytest.raises(ValueError, match="stack"):
            call()


@pytest.mark.parametrize("name", READS)
def test_read_equals_dequantized(name):
    for w in map(create_stack, ("dense", "act-order int3", "Q2_K")):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert torch.equal(READS[name](w), READS[name](w.dequantize()))


def test_slices_stay_packed():
    w = create_stack()
    assert {part.bits for part in (w[1:], w[:, 8:], w[..., 128:], *w.mT.chunk(2, 2), *w)} == {4}


@pytest.mark.parametrize("name", WRITES)
def test_write_takes_effect(name):
    new = torch.randn(E, N, K)
    for w in map(create_stack, ("dense", "int4")):
        expected = w.dequantize()
        WRITES[name](w, new)
        WRITES[name](expected, new)
        assert torch.equal(w.dequantize(), expected)


def test_assigning_a_quantized_expert_keeps_the_stack_quantized():
    w, (expert, *_) = create_stack(), create_experts("int4")
    w[1] = expert
    assert_same_weight(w[1], expert)


def test_compiled_function_reads_a_stack():
    w, x = create_stack(), torch.randn(2, K)

    def compute(x):
        return F.linear(x, w[1]) + w.sum((0, 2))

    assert torch.equal(torch.compile(compute, fullgraph=True, backend="aot_eager")(x), compute(x))
