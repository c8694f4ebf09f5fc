"""The integer kernel's error estimate, where a result is far smaller than its terms."""

import pytest
import torch
from reference import DTYPES, check_matmul, create_random_parts, reference

import torch_mmaops as mmaops
from torch_mmaops import Options

REMAINDERS = (3e-1, 1e-1, 3e-2, 1e-2)  # Of the product, after the cancellation.


@pytest.mark.usefixtures("plans")
@pytest.mark.parametrize("operand", ["bias", "residual"])
def test_epilogue_cancels_product(operand):
    weight, x = mmaops.pack_quantized(**create_random_parts(40, 256)), torch.randn(2, 256)
    product = reference(x, weight.t())
    cancelling = (0.02 * torch.randn_like(product) * product.std() - product).float()
    check_matmul(x, weight.t(), **{operand: cancelling})


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("split_k", [None, 3])
def test_every_degree_of_cancellation(dtype, split_k):
    weight = mmaops.pack_quantized(**create_random_parts(64, 768, 8))
    x = (torch.randn(5, 768) * torch.randn(5, 768).exp()).to(dtype)
    scale = torch.logspace(-1, 1, 64).to(dtype)
    product = reference(x, weight.t(), scale=scale, activation="relu")
    for remainder in REMAINDERS:
        residual = ((remainder - 1) * product).to(dtype)
        epilogue = {"scale": scale, "activation": "relu", "residual": residual}
        full_batch = check_matmul(x, weight.t(), Options(split_k=split_k), **epilogue)
        epilogue["residual"] = residual[-1]
        row = mmaops.matmul(x[-1], weight.t(), options=Options(split_k=split_k), **epilogue)
        assert torch.equal(row, full_batch[-1])


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("large", ["scales", "codes", "offsets"])
def test_cancellation_in_any_one_group(large):
    """One group has the only large activations, and weights far larger than the others'."""
    n, group_count, size = 32, 16, 128
    for group in range(group_count):
        columns = slice(group * size, (group + 1) * size)
        codes = torch.randint(16, (n, group_count, size // 2), dtype=torch.uint8).repeat(1, 1, 2)
        parts = {"scales": torch.ones(n, group_count)}
        is_small = torch.arange(group_count) != group
        if large == "scales":
            parts["scales"][:, is_small] = 1e-3
        elif large == "codes":
            codes[:, is_small] = 8
        else:
            parts = {"scales": parts["scales"] * 1e-3, "offsets": torch.randn(n, 1) * ~is_small}
        weight = mmaops.pack_quantized(codes.flatten(1), **parts, bits=4, group_size=size)
        for remainder in REMAINDERS:
            x, half = 0.5 * torch.randn(1, group_count * size), torch.randn(size // 2)
            x[0, columns] = torch.cat([half, -half]) + remainder * torch.randn(size).abs() / 8
            check_matmul(x, weight.t())


@pytest.mark.usefixtures("native")
def test_rounding_errors_of_one_sign():
    """Repeated values have equal errors, which positive weights add up instead of averaging."""
    parts = create_random_parts(32, 4096)
    weight = mmaops.pack_quantized(**parts | {"zeros": torch.zeros_like(parts["zeros"])})
    x = torch.full((1, 4096), 0.12346)
    x[:, ::128] = 1
    product = reference(x, weight.t())[0]
    for remainder in REMAINDERS:
        check_matmul(x, weight.t(), bias=((remainder - 1) * product).float())
