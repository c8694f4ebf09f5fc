import pytest
import torch
from reference import DTYPES

import torch_mmaops as mmaops
from torch_mmaops.runtime.cpu.quantizer import quantize_groups
from torch_mmaops.weights.elements import ELEMENTS
from torch_mmaops.weights.encoding import Encoding
from torch_mmaops.weights.quantizers import quantize_weight

TABLES = ["nvfp4", "mxfp4", "nf4", "bnb_fp4", "iq4"]


def get_encoding(name, dtype, group_size=None, symmetric=False):
    element = ELEMENTS[name]
    return Encoding.for_quantized(
        element, dtype, group_size or element.default_group_size, symmetric
    )


def quantize_and_dequantize(weight, bits, group_size, symmetric, dtype=torch.float64):
    parts = quantize_weight(weight, get_encoding(f"int{bits}", weight.dtype, group_size, symmetric))
    assert int(parts.values.max()) < 2**bits
    return parts.dequantize(dtype)


def quantize_min_max(groups, bits, symmetric):
    """Rounding to nearest of each row, with its scale stored in its dtype."""
    x, max_code = groups.double(), 2**bits - 1
    low, high = x.amin(1, True).clamp(max=0), x.amax(1, True).clamp(min=0)
    scale = torch.maximum(-low, high) / (max_code // 2) if symmetric else (high - low) / max_code
    scale = scale.to(groups.dtype).double()
    zero = 2 ** (bits - 1) if symmetric else (-low / scale).round().clamp(0, max_code)
    return ((x / scale).round().add(zero).clamp(0, max_code) - zero) * scale


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("dtype", DTYPES)
def test_group_error_is_at_most_min_max_error(dtype, bits, symmetric):
    x = torch.randn(200, 64)
    groups = torch.cat([x, x**3, x.abs(), x - 5, torch.rand(200, 64)]).to(dtype)
    search_error = (quantize_and_dequantize(groups, bits, 64, symmetric) - groups).square().sum(1)
    min_max_error = (quantize_min_max(groups, bits, symmetric) - groups).square().sum(1)
    assert (
        search_error <= min_max_error * (1 + 1e-4)
    ).all()  # The search accumulates its errors in float32.
    assert (search_error / min_max_error).mean() < 0.95


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_and_constant_groups_are_exact(dtype, symmetric):
    info = torch.finfo(dtype)
    values = torch.tensor([0, 0.3, -7, info.max, -info.max, info.tiny, info.tiny * info.eps])
    weight = values.to(dtype)[:, None].repeat(1, 40)
    for bits in (4, 8):
        assert torch.equal(quantize_and_dequantize(weight, bits, 32, symmetric, dtype), weight)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_group_magnitudes(dtype, symmetric):
    info = torch.finfo(dtype)
    for peak in (info.tiny, info.max):
        weight = (torch.empty(20, 64, dtype=torch.float64).uniform_(-1, 1) * peak).to(dtype)
        error = quantize_and_dequantize(weight, 4, 32, symmetric, dtype).double() - weight
        assert error.norm() < 0.08 * weight.double().norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("encoding", ["int", "fp8", "nvfp4", "mxfp4", "nf4"])
def test_nan_and_inf_are_rejected(value, encoding):
    weight = torch.randn(5, 70)
    weight[3, 69] = value
    with pytest.raises(ValueError, match=r"weight must be finite.* at \[3, 69\]"):
        mmaops.quantize(weight, encoding=encoding)


@pytest.mark.parametrize("dtype", DTYPES)
def test_codes_are_identical_on_every_instruction_set(backend, dtype):
    weight = (torch.randn(3, 101) * torch.tensor([[1e-6], [1], [1e3]])).to(dtype)
    integers = [("int4", dtype, 32), ("int8", dtype, -1), ("int3", dtype, 16, True)]
    for arguments in (*integers, *((name, dtype) for name in TABLES)):
        encoding = get_encoding(*arguments)
        global_scale = torch.tensor(4.0) if encoding.has_global_scale else None
        expected = quantize_groups(weight, encoding, global_scale)
        actual = quantize_groups(weight, encoding, global_scale, backend)
        for x, y in zip(actual, expected, strict=True):
            assert x is y is None or torch.equal(x.view(torch.uint8), y.view(torch.uint8))


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_table_codes_are_nearest_and_scales_beat_the_extremes(name, dtype):
    encoding = get_encoding(name, dtype)
    weight = (torch.randn(300, encoding.group_size) * torch.rand(300, 1)).to(dtype)
    weight[0] = 0
    parts, table = quantize_weight(weight, encoding), torch.tensor(encoding.element.lookup_table)
    global_scale = 1 if parts.global_scale is None else parts.global_scale.double()

    def compute_nearest_errors(scales):
        values = scales.to(encoding.scale_dtype).double() * global_scale * table
        return (weight[..., None] - values[:, None]).abs().amin(2).square().sum(1)

    errors = (parts.dequantize(torch.float64) - weight).square().sum(1)
    torch.testing.assert_close(errors, compute_nearest_errors(parts.scales), rtol=1e-4, atol=0)
    extremes = weight.abs().amax(1, True).float() / table.abs().max() / global_scale
    assert errors[0] == 0
    assert errors.sum() < 0.97 * compute_nearest_errors(extremes).sum()


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_tables_at_extreme_magnitudes(name, dtype):
    info = torch.finfo(dtype)
    for peak in (info.tiny * 1024, info.max):
        weight = (torch.empty(20, 64, dtype=torch.float64).uniform_(-1, 1) * peak).to(dtype)
        error = (
            quantize_weight(weight, get_encoding(name, dtype)).dequantize(dtype).double() - weight
        )
        assert error.norm() < 0.2 * weight.double().norm()


def test_per_channel_group_with_long_row():
    weight = torch.randn(3, 40_000)
    assert (
        quantize_and_dequantize(weight, 4, -1, False) - weight
    ).norm() < 0.11 * weight.norm()  # The optimum is 0.107.
