"""Integer codes in bit planes and short groups, and the small floats on wgmma."""

import pytest
import torch
from emulation import WGMMA
from reference import assert_close, check_matmul, random_weight, reference

import torch_mmaops as mmaops
from torch_mmaops.schedule.call import encode_call

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
N, K = 37, 333
MFMA_32 = mmaops.Options(amd=mmaops.AmdOptions(matrix_instr_nonkdim=32))
LIBRARY = mmaops.Options(kernel="library")


@pytest.mark.parametrize(("name", "options"), [("sm_90", None), ("gfx942", MFMA_32)])
@pytest.mark.parametrize(
    ("bits", "group_size", "zeros", "dtype", "row_count"),
    [
        (2, 128, "int", BF16, 1),
        (3, 16, "float", F16, 40),
        (4, 16, None, BF16, 40),
        (5, 48, "int", F32, 3),
        (6, 16, "int", F16, 16),
    ],
)
def test_product_matches_reference(name, options, bits, group_size, zeros, dtype, row_count):
    with mmaops.testing.emulate(name):
        weight = random_weight(N, K, bits, group_size, dtype=dtype, zeros=zeros, options=options)
        check_matmul(torch.randn(row_count, K).to(dtype), weight.t(), options)


@pytest.mark.parametrize("name", ["sm_90", "gfx942", "gfx1100"])
def test_dequantize_kernel_matches_reference(name):
    with mmaops.testing.emulate(name):
        weight = random_weight(N, K, 3, 16, dtype=F32)
        check_matmul(torch.eye(K), weight.t(), LIBRARY)


@pytest.mark.parametrize(
    ("encoding", "group_size", "dtype"),
    [("nvfp4", 16, BF16), ("mxfp4", 32, F16), ("fp8", 128, BF16)],
)
def test_wgmma_takes_small_floats(encoding, group_size, dtype):
    dense = torch.randn(N, K)
    dense[:, 128:256] = 0  # Accumulators cannot be divided by these groups' scales.
    with mmaops.testing.emulate("sm_90") as plans:
        weight = mmaops.quantize(dense, group_size=group_size, encoding=encoding)
        check_matmul(torch.randn(40, K).to(dtype), weight.t(), WGMMA)
    assert plans[-1].intrinsic.startswith("wgmma")


@pytest.mark.parametrize(("name", "dtype"), [("sm_80", F16), ("sm_90", F16), ("gfx942", BF16)])
def test_nan_in_a_plain_float8_weight_stays_in_its_column(name, dtype):
    x, dense, scales = torch.randn(3, 64).to(dtype), torch.randn(N, 64), torch.rand(N, 2)
    dense[5, 9] = torch.nan
    codes, call = dense.to(torch.float8_e4m3fn), encode_call("", None, "")
    with mmaops.testing.emulate(name):
        actual = torch.ops.mmaops._matmul(x, codes, None, None, None, call, scales)
    expected = reference(x, (codes.float() * scales.repeat_interleave(32, 1)).t())
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_close(actual.nan_to_num(), expected.nan_to_num())


def test_wgmma_is_rejected_with_a_reason():
    plan = mmaops.plan(256, 4096, 4096, dtype=F16, bits=3, target="sm_90")
    assert plan.intrinsic == "mma_m16n8k16_f16"
    assert "wgmma takes NVFP4, and 4 or 8-bit" in str(plan)
