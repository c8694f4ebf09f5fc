"""Random weights of any encoding, for the tests, the self-check and the benchmarks."""

import torch
from torch import Tensor

from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import E4M3, PER_CHANNEL
from torch_mmaops.weights.encoding import SUPER_GROUP_SIZE, Encoding, get_group_count

UNIFORM_STD = 12**-0.5  # Of a uniform distribution whose range is 1.
_ZERO_POINT_SPREAD = 2  # With `zero_mean`, the largest distance from the default zero point.


def _encode_scales(
    scales: Tensor, k: int, encoding: Encoding, generator: torch.Generator | None
) -> dict[str, Tensor]:
    """Returns parameters that represent about these scales, and offsets that centre each group."""
    assert encoding.scale_dtype
    n, parameters = len(scales), {}
    mean_scale = float(scales.mean()) if scales.numel() else 1.0

    def draw_factors(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator) / 4 + 7 / 8

    if encoding.has_super_groups:
        mean_code = 8 if encoding.has_nibble_parameters else 40
        units = draw_factors(n, get_group_count(k, SUPER_GROUP_SIZE)) * (mean_scale / mean_code)
        scales = (scales * (mean_code / mean_scale)).round()
        parameters["super_scales"] = units.half()
    elif encoding.has_global_scale:
        unit = mean_scale / (128 if encoding.scale_dtype == E4M3 else 2)
        scales, parameters["global_scale"] = scales / unit, draw_factors(n, 1) * unit
    if encoding.offset_dtype:
        center = (1 - 2**encoding.element.bits) / 2
        offsets = scales * draw_factors(*scales.shape)
        if encoding.has_super_groups:
            parameters["super_offsets"] = (units * draw_factors(*units.shape) * center).half()
        offsets = offsets.round() if encoding.has_super_groups else offsets * center
        parameters["offsets"] = offsets.to(encoding.offset_dtype)
    return parameters | {"scales": scales.to(encoding.scale_dtype)}


def create_random_weight(
    n: int,
    k: int,
    encoding: Encoding,
    *,
    act_order: bool = False,
    std: float = UNIFORM_STD,
    zero_mean: bool = False,
    generator: torch.Generator | None = None,
) -> Unpacked:
    """Returns an [n, k] weight on the CPU: normal values if dense, and otherwise uniform codes.

    Args:
        std: The approximate standard deviation of the values within a group.
        zero_mean: Centres integer codes and zero points on the default zero point, so that a chain
            of products does not diverge. Otherwise both span the whole range of the codes.
    """
    element = encoding.element
    if not element.is_quantized:
        return Unpacked((torch.randn(n, k, generator=generator) * std).to(element.dtype))

    code_count, shape = 2**element.bits, (n, encoding.get_group_count(k))
    first_code = int(zero_mean and element.is_integer)
    codes = torch.randint(first_code, code_count, (n, k), generator=generator, dtype=torch.uint8)
    value_range: float = code_count
    if element.lookup_table:
        table = torch.tensor(element.lookup_table, dtype=torch.float32)
        codes.masked_fill_(element.decode_values(codes, torch.float32).isnan(), 0)
        value_range = float(table.nan_to_num(0).std()) / UNIFORM_STD
    scales = (torch.rand(shape, generator=generator) + 0.5) * (std / UNIFORM_STD / value_range)

    zeros = g_idx = None
    if dtype := encoding.zero_point_dtype:
        low, high = 0, code_count - 1
        if zero_mean:
            spread = min(_ZERO_POINT_SPREAD, code_count // 4)
            low, high = element.default_zero_point - spread, element.default_zero_point + spread
        if dtype.is_floating_point:
            zeros = (low + torch.rand(shape, generator=generator) * (high - low)).to(dtype)
        else:
            zeros = torch.randint(low, high + 1, shape, generator=generator, dtype=dtype)
    if act_order:
        group_size = max(k, 1) if encoding.group_size == PER_CHANNEL else encoding.group_size
        g_idx = torch.randperm(k, generator=generator) // group_size
    parameters = _encode_scales(scales, k, encoding, generator)
    return Unpacked.from_encoding(encoding, codes, zeros=zeros, g_idx=g_idx, **parameters)
