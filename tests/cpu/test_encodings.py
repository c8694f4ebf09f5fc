"""Every element, with each kind of group parameters, on every instruction set."""

import pytest
import torch
from reference import DTYPES, assert_close, check_matmul, reference

import torch_mmaops as mmaops
from torch_mmaops import Options
from torch_mmaops.layout.random_weights import create_random_weight
from torch_mmaops.runtime.dispatch import raw_dequantize, raw_matmul
from torch_mmaops.schedule.call import encode_call, encode_dequantize_call
from torch_mmaops.weights.elements import E4M3, E8M0
from torch_mmaops.weights.encoding import parse_encoding

pytestmark = pytest.mark.usefixtures("plans")

# Each has its own loop for one row.
COMMON_ENCODINGS = [
    "int2 int8 16 int8 offsets",
    "int2 bfloat16 64 uint8",
    "int3 int8 16 none",
    "int3 float16 128 uint8",
    "int4 float16 32 none",
    "int4 float16 32 float16 offsets",
    "int4 int8 32 int8 offsets",
    "int5 int8 32 int8 offsets",
    "int6 int8 16 none",
    "int8 float16 32 none",
    "iq4 float16 32 none",
    "iq4 int8 32 none",
    "nvfp4 float8_e4m3fn 16 none global",
    "mxfp4 float8_e8m0fnu 32 none",
]
OTHER_ENCODINGS = [
    "int4 bfloat16 48 uint8 global",
    "int5 float8_e8m0fnu 96 bfloat16",
    "int6 float32 -1 float32 offsets",
    "int8 float8_e4m3fn 16 uint8",
    "int8 int8 128 int8 offsets",
    "fp8 float32 -1 none",
    "fp8 float8_e8m0fnu 48 none global",
    "nf4 float32 64 none",
    "nf4 int8 16 none",
    "bnb_fp4 bfloat16 144 none",
]
ENCODINGS = [*COMMON_ENCODINGS, *OTHER_ENCODINGS]


def create_weight(n, k, encoding, act_order=False):
    parts = create_random_weight(n, k, parse_encoding(encoding), act_order=act_order)
    return mmaops.pack_quantized(
        parts.values,
        **parts.parameters,
        bits=parts.bits,
        group_size=parts.group_size,
        g_idx=parts.g_idx,
        encoding=parts.family,
    )


def dequantize_with_kernel(weight, dtype=torch.float32):
    return raw_dequantize(weight.buffer, encode_dequantize_call(weight.spec, dtype))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_product_is_accurate_and_batch_invariant(encoding):
    """k ends in the first half of a tile and in a second super-group. One row has an outlier."""
    weight, x = create_weight(35, 269, encoding), torch.randn(11, 269)
    x[-2, 260] = 1e3
    full_batch = mmaops.linear(x, weight)
    for actual, expected in zip(full_batch, reference(x, weight.t()), strict=True):
        assert_close(actual, expected, quantized=True)
    for m in (1, 2, 4):
        assert torch.equal(mmaops.linear(x[-m:], weight), full_batch[-m:])
    assert torch.equal(dequantize_with_kernel(weight), weight.unpack().dequantize(torch.float32))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_remainders_dtypes_and_slices(native, encoding):
    shapes = [(1, 1), (17, 48), (100, 700)]
    for (n, k), dtype in zip(shapes, DTYPES, strict=True):
        weight = create_weight(n, k, encoding, act_order=encoding.split()[1] != "int8")
        for m, split_k in [(1, None), (1, 3), (3, None), (7, 3)]:
            check_matmul(torch.randn(m, k).to(dtype), weight.t(), Options(split_k=split_k))


@pytest.mark.parametrize("encoding", ["fp8", "nf4", "bnb_fp4"])
def test_panel_kernel_decodes_every_code_exactly(plans, encoding):
    codes = torch.arange(256 if encoding == "fp8" else 16, dtype=torch.uint8)
    codes = codes[codes & 0x7F != 0x7F]  # The NaNs of fp8.
    codes = torch.stack([codes.roll(i) for i in range(8)], 1)
    weight = mmaops.pack_quantized(
        codes, torch.ones(len(codes), 1), group_size=-1, encoding=encoding
    )
    expected = weight.unpack().dequantize(torch.float32).t()
    for rows in (slice(0, 1), slice(1, 3), slice(0, 8)):
        assert torch.equal(mmaops.linear(torch.eye(8)[rows], weight), expected[rows])
        assert plans[-1].schedule.kernel.family == "panel"


@pytest.mark.parametrize("dtype", [E4M3, E8M0])
def test_every_byte_scale_is_exact(dtype):
    scales = torch.arange(256, dtype=torch.uint8)
    scales = scales[scales.view(dtype).float().isfinite()].view(dtype)[:, None]
    codes = torch.full((len(scales), 32), 2, dtype=torch.uint8)  # The value 1.
    weight = mmaops.pack_quantized(codes, scales, group_size=32, encoding="mxfp4")
    assert torch.equal(dequantize_with_kernel(weight)[:, :1], scales.float())


@pytest.mark.parametrize("m", [1, 20])
def test_plain_float8_codes(m):
    codes = torch.arange(256, dtype=torch.uint8).view(E4M3)[:, None].repeat(1, 32)
    x, scales = torch.eye(32)[:m], torch.full((256, 1), 0.5)
    out = raw_matmul(x, codes, None, None, None, encode_call("", None, "", True), scales, None)
    expected = (codes.float() * scales).t()[:m]
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
