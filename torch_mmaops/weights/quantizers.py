"""Chooses the codes, scales and zero points of a dense weight."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.runtime.cpu.quantizer import quantize_groups, reject_non_finite
from torch_mmaops.weights.elements import E4M3, PER_CHANNEL
from torch_mmaops.weights.encoding import Encoding, get_group_count

_BLOCK_ELEMENTS = 1 << 17  # Quantized at a time, so that the temporaries stay in cache.
_MAX_SCALE_RATIO = 1.5  # A group's scale, over the one that maps its extreme to the table's.


def _get_max_magnitude(weight: Tensor) -> Tensor:
    magnitude = torch.stack(weight.aminmax()).abs().max().float()
    if not magnitude.isfinite():
        reject_non_finite(weight)
    return magnitude


def _select_global_scale(weight: Tensor, encoding: Encoding) -> Tensor:
    """A power of two, which is exact in formats that store its inverse."""
    assert encoding.scale_dtype and encoding.element.lookup_table
    limit = torch.finfo(encoding.scale_dtype).max * max(encoding.element.lookup_table)
    scale = _get_max_magnitude(weight) / (limit / _MAX_SCALE_RATIO)
    if scale == 0:
        return torch.ones_like(scale)
    return scale.clamp_min(torch.finfo(torch.float32).tiny).log2().ceil().exp2()


def _quantize_to_fp8(weight: Tensor, encoding: Encoding) -> Unpacked:
    """A float's relative error is the same at every scale, so the range alone decides."""
    _get_max_magnitude(weight)  # Rejects NaN and infinity.
    (n, k), limit = weight.shape, torch.finfo(E4M3).max
    group_size = k if encoding.group_size == PER_CHANNEL else min(encoding.group_size, k)
    codes = torch.empty_like(weight, dtype=E4M3)
    scales = weight.new_empty(n, encoding.get_group_count(k), dtype=encoding.scale_dtype)
    block_rows = max(1, _BLOCK_ELEMENTS // k)
    for start in range(0, n, block_rows):
        rows = slice(start, start + block_rows)
        groups = pad(weight[rows].float(), (0, -k % group_size)).unflatten(1, (-1, group_size))
        block_scales = groups.abs().amax(-1, keepdim=True) / limit
        values = (groups / block_scales).nan_to_num_(0).clamp_(-limit, limit)
        codes[rows], scales[rows] = values.flatten(1)[:, :k], block_scales.squeeze(2)
    return Unpacked.from_encoding(encoding, codes.view(torch.uint8), scales)


def create_empty_weight(like: Tensor, encoding: Encoding) -> Unpacked:
    """Returns a quantized weight with the shape and device of `like`, and uninitialized codes."""
    n, k = like.shape
    parameters = {
        name: like.new_ones(n, get_group_count(k, x.group_size), dtype=x.dtype)
        for name, x in encoding.parameters.items()
    }
    return Unpacked.from_encoding(encoding, torch.empty_like(like, dtype=torch.uint8), **parameters)


def quantize_weight(weight: Tensor, encoding: Encoding) -> Unpacked:
    """Quantizes an [n, k] matrix on the CPU, so that every device gets the same codes."""
    if weight.is_meta or weight.numel() == 0:
        return create_empty_weight(weight, encoding)
    weight = weight.detach().cpu().resolve_neg().contiguous()
    if encoding.element.family == "fp8":
        return _quantize_to_fp8(weight, encoding)
    global_scale = _select_global_scale(weight, encoding) if encoding.has_global_scale else None
    per_row = None if global_scale is None else global_scale.expand(len(weight), 1)
    tensors = quantize_groups(weight, encoding, global_scale)
    return Unpacked.from_encoding(encoding, *tensors, global_scale=per_row)
