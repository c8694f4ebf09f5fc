"""gfx90a's matrix cores read float16 subnormals as zero, and so does its emulator."""

import pytest
import torch
from emulation import LIBRARY
from reference import check_matmul

import torch_mmaops as mmaops

N, K = 20, 256
SUBNORMAL = 1e-5
RESTORE = {"scale": torch.tensor(1 / SUBNORMAL)}  # Keeps the result itself normal.


@pytest.fixture(autouse=True)
def _emulate_gfx90a():
    with mmaops.testing.emulate("gfx90a"):
        yield


@pytest.mark.parametrize(("row_count", "options"), [(3, None), (100, None), (3, LIBRARY)])
@pytest.mark.parametrize("small_operand", [0, 1])
def test_dense_subnormals_reach_the_result(small_operand, row_count, options):
    operands = [torch.randn(row_count, K), torch.randn(N, K).t()]
    operands[small_operand] *= SUBNORMAL
    operands[1 - small_operand] *= 50  # Some of these overflow when scaled.
    check_matmul(*(x.half() for x in operands), options, **RESTORE)


@pytest.mark.parametrize("encoding", ["int", "fp8", "nvfp4"])
def test_subnormal_activations_meet_quantized_weights(encoding):
    dense = torch.randn(N, K)
    dense[:, 0] = 2e4  # The other weights get the smallest codes or scales.
    x = torch.randn(3, K) * SUBNORMAL
    x[:, 0] = 0
    check_matmul(x.half(), mmaops.quantize(dense, encoding=encoding).t(), **RESTORE)


def test_large_activation_leaves_other_rows_bits_unchanged():
    weight, x = mmaops.quantize(torch.randn(N, K)), torch.randn(3, K).half()
    expected = mmaops.linear(x, weight)
    x[1, 7] = 3000
    assert torch.equal(check_matmul(x, weight.t())[::2], expected[::2])
