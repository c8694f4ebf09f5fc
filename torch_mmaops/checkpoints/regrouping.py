"""Changes a weight's groups or width without changing its values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_mmaops.checkpoints.scheme import INTEGER_WIDTHS
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import PER_CHANNEL


def _select_groups(weight: Unpacked, groups: Tensor | slice, group_size: int) -> Unpacked:
    names = weight.parameters.keys() & {"scales", "zeros", "offsets"}
    selected = {name: weight.parameters[name][:, groups] for name in names}
    return weight._replace(**selected, group_size=group_size)


def split_groups(weight: Unpacked, group_size: int) -> Unpacked:
    """`group_size` must divide the weight's, which must have one level of scales and no g_idx."""
    if group_size == weight.group_size:
        return weight
    k = weight.values.shape[1]
    source_size = k if weight.group_size == PER_CHANNEL else weight.group_size
    return _select_groups(weight, torch.arange(0, k, group_size) // source_size, group_size)


def merge_groups(weight: Unpacked) -> Unpacked:
    """Reverts `split_groups`: merges runs of groups with equal scales and zero points."""
    parameters = [x.float() for x in (weight.scales, weight.zeros) if x is not None]
    is_boundary = torch.stack([(x[:, 1:] != x[:, :-1]).any(0) for x in parameters]).any(0)
    run_length = math.gcd(*(is_boundary.nonzero().flatten() + 1).tolist())
    if run_length == 1 or len(is_boundary) == 0 or weight.g_idx is not None:
        return weight
    run_length = run_length or len(is_boundary) + 1
    return _select_groups(weight, slice(None, None, run_length), weight.group_size * run_length)


def _subtract_zero_points(weight: Unpacked) -> Tensor:
    if weight.zeros is None:
        return weight.values.short() - weight.encoding.default_zero_point
    return weight.values.short() - weight.zeros[:, weight.get_group_indices()].short()


def widen_to_symmetric(weight: Unpacked, bits: int) -> Unpacked:
    """Moves integer zero points into the codes, which needs one more bit than they have."""
    codes = _subtract_zero_points(weight).add_(2 ** (bits - 1)).to(torch.uint8)
    return weight._replace(values=codes, zeros=None, bits=bits)


def narrow_from_symmetric(weight: Unpacked, zeros: Tensor) -> Unpacked | None:
    """Reverts `widen_to_symmetric`. Returns None if these zero points do not fit the codes."""
    codes = _subtract_zero_points(weight).add_(zeros[:, weight.get_group_indices()])
    highest = max(int(codes.max()), int(zeros.max()))
    bits = next((x for x in INTEGER_WIDTHS if highest < 2**x), None)
    if bits is None or codes.min() < 0:
        return None
    return weight._replace(values=codes.to(torch.uint8), zeros=zeros, bits=bits)


def find_common_scheme(weights: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Returns the bits and group_size that can represent weights with each of these."""
    group_sizes = {group_size for _, group_size in weights} - {PER_CHANNEL}
    return max(bits for bits, _ in weights), math.gcd(*group_sizes) or PER_CHANNEL


def convert_to_scheme(weight: Unpacked, bits: int, group_size: int) -> Unpacked:
    """Applies a result of `find_common_scheme`, as far as it is exact for this weight."""
    encoding = weight.encoding
    if weight.g_idx is None and not encoding.has_super_groups:
        weight = split_groups(weight, group_size)
    if bits == weight.bits or not encoding.element.is_integer or encoding.has_super_groups:
        return weight
    if weight.zeros is None and weight.offsets is None:
        return widen_to_symmetric(weight, bits)
    return weight._replace(bits=bits)
