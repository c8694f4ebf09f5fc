"""The three public constructors of a PackedWeight, with their argument checks."""

import torch
from torch import Tensor

from torch_mmaops.common import FLOAT_DTYPES, check_choice, check_type
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.stacking import stack_results
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.schedule.options import Options, encode_options
from torch_mmaops.weights.elements import (
    E4M3,
    E8M0,
    INTEGER_FAMILY,
    PER_CHANNEL,
    Element,
    get_element,
    resolve_element,
)
from torch_mmaops.weights.encoding import SCALE_DTYPES, SUPER_GROUP_SIZE, Encoding, get_group_count
from torch_mmaops.weights.packed_weight import PackedWeight, pack_for_device
from torch_mmaops.weights.quantizers import quantize_weight

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_GLOBAL_SCALE_DTYPES = (*FLOAT_DTYPES, torch.float64)


def _check_matrix(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_type(name, tensor, Tensor)
    check_choice(f"the dtype of {name}", tensor.dtype, dtypes)
    if tensor.ndim not in (2, 3) or tensor.layout != torch.strided:
        raise ValueError(
            f"{name} must be a dense matrix [N, K] or a stack [E, N, K], got shape "
            f"{list(tensor.shape)}"
        )


def _check_matches_codes(
    name: str, tensor: Tensor, shape: list[int], dtypes: tuple[torch.dtype, ...], codes: Tensor
) -> None:
    check_type(name, tensor, Tensor)
    check_choice(f"the dtype of {name}", tensor.dtype, dtypes)
    if list(tensor.shape) != shape:
        raise ValueError(
            f"{name} must have shape {shape}, for codes {list(codes.shape)} and this group_size, "
            f"got {list(tensor.shape)}"
        )
    if tensor.device != codes.device:
        raise ValueError(f"{name} must be on {codes.device}, as codes is, got {tensor.device}")


def _has_values(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_meta


def _check_code_range(codes: Tensor, element: Element) -> None:
    limit = 2**element.bits - 1
    can_exceed = limit < torch.iinfo(codes.dtype).max and _has_values(codes)
    if can_exceed and (max_code := int(codes.amax())) > limit:
        raise ValueError(
            f"codes must be from 0 to {limit} with bits={element.bits}, got {max_code}"
        )
    can_be_nan = element.name == "fp8" and _has_values(codes)
    if can_be_nan and (codes.view(torch.int8).amax() == 0x7F or codes.amax() == 0xFF):
        raise ValueError("codes must not be NaN (0x7F or 0xFF) with encoding='fp8'")


def _check_parameter_values(weight: Unpacked) -> None:
    """Kernels decode parameters of one byte with no test for NaN or range."""
    for name, x in weight.parameters.items():
        if x.dtype in (E4M3, E8M0) and _has_values(x) and x.isnan().any():
            raise ValueError(f"{name} of dtype {x.dtype} must not be NaN")
        is_nibble = x.dtype == torch.int8 and weight.encoding.has_nibble_parameters
        if is_nibble and _has_values(x) and (x >> 4).any():
            raise ValueError(f"{name} must be from 0 to 15 with bits=2 and super_offsets")


def _normalize_global_scale(global_scale: Tensor | float, codes: Tensor) -> Tensor:
    """Returns one float32 for each row, as [n, 1] or [experts, n, 1]."""
    if isinstance(global_scale, Tensor):
        check_choice("the dtype of global_scale", global_scale.dtype, _GLOBAL_SCALE_DTYPES)
    elif not isinstance(global_scale, int | float) or isinstance(global_scale, bool):
        check_type("global_scale", global_scale, Tensor)
    scale = torch.as_tensor(global_scale, dtype=torch.float32, device=codes.device)
    rows = codes.shape[:-1]
    if scale.numel() == 1:
        scale = scale.reshape(())
    elif scale.numel() == rows.numel() and (codes.ndim == 2 or scale.shape[:2] == rows):
        scale = scale.reshape(rows)
    elif codes.ndim == 3 and scale.numel() == len(scale) == len(codes):
        scale = scale.reshape(len(codes), 1)
    else:
        expected = f"N = {rows[0]}" if codes.ndim == 2 else f"the shape [{rows[0]}] or {list(rows)}"
        raise ValueError(
            f"global_scale must have 1 element or {expected}, got shape {list(scale.shape)}"
        )
    if _has_values(scale) and not scale.isfinite().all():
        raise ValueError("global_scale must be finite in float32, got NaN or infinity")
    return scale.expand(rows).unsqueeze(-1)


def _check_super_groups(
    name: str, first_level: Tensor | None, second_level: Tensor | None, codes: Tensor
) -> None:
    is_required = first_level is not None and first_level.dtype == torch.int8
    if is_required != (second_level is not None):
        got = "None" if first_level is None else first_level.dtype
        raise ValueError(f"{name} must be int8 if and only if there are super_{name}, got {got}")
    if second_level is not None:
        shape = [*codes.shape[:-1], get_group_count(codes.shape[-1], SUPER_GROUP_SIZE)]
        _check_matches_codes(f"super_{name}", second_level, shape, (torch.float16,), codes)


def _normalize_zero_points(zeros: Tensor | None, element: Element) -> Tensor | None:
    """Returns the smallest exact form of the zero points: None if all are the default."""
    if zeros is None or zeros.is_floating_point():
        return zeros
    if _has_values(zeros):
        min_zero, max_zero = map(int, zeros.aminmax())
        if min_zero == max_zero == element.default_zero_point:
            return None
        if min_zero < 0 or max_zero >= 2**element.bits:
            return zeros.float()
    return zeros.to(torch.uint8)


def _normalize_group_indices(g_idx: Tensor, group_size: int) -> Tensor | None:
    """Returns g_idx as int32, or None if the groups are in order."""
    if not _has_values(g_idx):
        return g_idx.int() if g_idx.numel() and group_size != PER_CHANNEL else None
    size = g_idx.shape[-1] if group_size == PER_CHANNEL else group_size
    in_order = torch.arange(g_idx.shape[-1], device=g_idx.device) // size
    if (g_idx.long().sort().values != in_order).any():
        raise ValueError(
            f"g_idx must give each group from 0 to {int(in_order[-1])} its {size} columns (the "
            f"last may have fewer), got uneven groups from {int(g_idx.min())} to {int(g_idx.max())}"
        )
    return None if (g_idx == in_order).all() else g_idx.int()


def pack(weight: Tensor, *, options: Options | None = None) -> PackedWeight:
    """Stores a dense [N, K] weight or [E, N, K] stack in the order that its device's kernels read.

    Given a PackedWeight, repacks it without loss for its device and these options.
    """
    encode_options(options)
    if isinstance(weight, PackedWeight):
        return weight.repack(weight.dtype, options)
    _check_matrix("weight", weight, FLOAT_DTYPES)
    return PackedWeight.from_unpacked(Unpacked(weight), options=options)


def pack_quantized(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    g_idx: Tensor | None = None,
    encoding: str = INTEGER_FAMILY,
    offsets: Tensor | None = None,
    global_scale: Tensor | float | None = None,
    super_scales: Tensor | None = None,
    super_offsets: Tensor | None = None,
    options: Options | None = None,
) -> PackedWeight:
    """Packs the weight `(value(codes) - zeros) * scales + offsets`, without loss.

    For a stack, each tensor has a leading axis of E experts. They may also share one `g_idx`, and
    `global_scale` may be [E].

    Args:
        codes: uint8 [N, K], each below 2**bits. For "fp8", its bits or float8_e4m3fn.
        scales: [N, groups], which keep their dtype. uint8 scales are e8m0 exponents.
        zeros: [N, groups] integers or floats, for "int". By default 2**(bits - 1), or 0 if there
            are offsets.
        bits: 2, 3, 4, 5, 6 or 8 for "int". By default the encoding's own.
        group_size: A multiple of 16, or -1 for one group per row. The last group may be short.
            By default the encoding's own.
        g_idx: [K], each column's group, for an act-order weight.
        encoding: A code's value: "int", "fp8", "nvfp4", "mxfp4", "nf4", "bnb_fp4" or "iq4".
        offsets: [N, groups] floats, for "int", instead of zeros.
        global_scale: A number, or one for each row, that multiplies the scales.
        super_scales, super_offsets: float16 [N, ceil(K / 256)], which multiply int8 scales and
            offsets.
    """
    encode_options(options)
    element = get_element(bits, encoding)
    group_size = element.default_group_size if group_size is None else group_size
    element.check_group_size(group_size)
    _check_matrix("codes", codes, (torch.uint8, E4M3) if encoding == "fp8" else (torch.uint8,))
    codes = codes.detach().view(torch.uint8)
    *experts, n, k = codes.shape
    group_shape = [*experts, n, get_group_count(k, group_size)]
    _check_matches_codes("scales", scales, group_shape, (*SCALE_DTYPES, torch.uint8), codes)
    scales = scales.view(E8M0) if scales.dtype == torch.uint8 else scales
    _check_code_range(codes, element)
    if not element.is_integer and (zeros is not None or offsets is not None):
        raise ValueError(f"zeros and offsets must be None with encoding={encoding!r}")
    if zeros is not None:
        _check_matches_codes("zeros", zeros, group_shape, (*_INTEGER_DTYPES, *FLOAT_DTYPES), codes)
        zeros = _normalize_zero_points(zeros, element) if offsets is None else zeros.float()
    if offsets is not None:
        _check_matches_codes("offsets", offsets, group_shape, (*FLOAT_DTYPES, torch.int8), codes)
    _check_super_groups("scales", scales, super_scales, codes)
    _check_super_groups("offsets", offsets, super_offsets, codes)
    if g_idx is not None:
        check_type("g_idx", g_idx, Tensor)
        g_idx = g_idx.expand(*experts, k) if g_idx.shape == (k,) else g_idx
        _check_matches_codes("g_idx", g_idx, [*experts, k], _INTEGER_DTYPES, codes)
        g_idx = _normalize_group_indices(g_idx, group_size)
    unpacked = Unpacked(codes, scales, zeros, g_idx, element.bits, group_size)._replace(
        family=encoding,
        offsets=offsets,
        global_scale=None if global_scale is None else _normalize_global_scale(global_scale, codes),
        super_scales=super_scales,
        super_offsets=super_offsets,
    )
    _check_parameter_values(unpacked)
    return PackedWeight.from_unpacked(unpacked, options=options)


def quantize(
    weight: Tensor,
    bits: int | None = None,
    group_size: int | None = None,
    symmetric: bool = False,
    *,
    encoding: str = INTEGER_FAMILY,
    options: Options | None = None,
) -> PackedWeight:
    """Quantizes and packs [N, K] or [E, N, K], giving each group the range with the least error.

    `bits` and `group_size` default to the encoding's own: 4 and 128 for "int", whose scales take
    the weight's dtype and whose zero points are integers, 2**(bits - 1) if `symmetric`.
    The search runs on the CPU, so every device gets the same codes.
    """
    encode_options(options)
    element, group_size = resolve_element(bits, group_size, encoding)
    check_type("symmetric", symmetric, bool)
    if isinstance(weight, PackedWeight):
        weight = weight.dequantize()
    _check_matrix("weight", weight, FLOAT_DTYPES)
    stored = Encoding.for_quantized(element, weight.dtype, group_size, symmetric)
    if weight.ndim == 3:

        def pack_expert(expert: Tensor) -> tuple[Tensor, WeightFormat]:
            return pack_for_device(quantize_weight(expert, stored).to(weight.device), options)

        return PackedWeight.from_buffers(*stack_results(pack_expert, weight.detach()), weight.dtype)
    unpacked = quantize_weight(weight, stored)
    unpacked = unpacked._replace(zeros=_normalize_zero_points(unpacked.zeros, element))
    return PackedWeight.from_unpacked(unpacked.to(weight.device), weight.dtype, options)
