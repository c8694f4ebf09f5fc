"""No plan rounds the product, or a weight, before an epilogue that could cancel it."""

import pytest
import torch
from reference import check_matmul, random_weight, reference
from targets import override_target

import torch_mmaops as mmaops
from torch_mmaops.runtime import library

LIBRARY = mmaops.Options(kernel="library")
M, N, K = 70, 24, 128


def create_epilogue(name, product, dtype):
    return {
        "bias": {"bias": -product.mean(0).to(dtype)},
        "float32 bias": {"bias": -product.mean(0).float()},
        "residual": {"residual": (-0.99 * product).to(dtype)},
        "all": {
            "scale": torch.tensor(0.5),
            "bias": -product.mean(0).to(dtype) / 2,
            "activation": "silu",
        },
    }[name]


@pytest.mark.parametrize("options", [None, LIBRARY])
@pytest.mark.parametrize("name", ["bias", "float32 bias", "residual", "all"])
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize(("target", "dtype"), [("cpu", torch.float16), ("sm_90", torch.bfloat16)])
def test_cancelling_epilogue_meets_the_tolerance(target, dtype, bits, name, options):
    with override_target(target):
        a = (1 + torch.randn(M, K) / 30).to(dtype)
        b = random_weight(N, K, bits).t() if bits else torch.rand(K, N).to(dtype)
        check_matmul(a, b, options, **create_epilogue(name, reference(a, b), dtype))


def test_library_stays_the_default_for_a_dense_product_with_a_bias():
    a, b, bias = (torch.randn(shape).bfloat16() for shape in ((2, M, K), (2, K, N), N))
    with mmaops.testing.emulate("sm_90") as plans:
        check_matmul(a, b, bias=bias)
        check_matmul(a[0], b[0], bias=bias)
    assert [plan.kernel for plan in plans] == ["library"] * 2


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_float32_product_is_partitioned_to_fit_the_workspace(target, monkeypatch):
    monkeypatch.setattr(library, "MAX_WORKSPACE_BYTES", 4 * 5 * N)
    with override_target(target):
        weight, residual = random_weight(N, K, 4), torch.randn(23, N)
        check_matmul(torch.randn(23, K).bfloat16(), weight.t(), LIBRARY, residual=residual)
