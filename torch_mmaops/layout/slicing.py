"""Lossless slices of a weight, for tensor parallelism."""

from math import gcd

from torch import Tensor

from torch_mmaops.common import ceil_div
from torch_mmaops.layout.packing import pad_matrix
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import PER_CHANNEL
from torch_mmaops.weights.encoding import SUPER_GROUP_SIZE


def slice_rows(weight: Unpacked, start: int, stop: int) -> Unpacked:
    return weight.map_rows(lambda x: x[start:stop])


def pad_rows(weight: Unpacked, row_count: int) -> Unpacked:
    """Appends rows of zeros."""
    return weight.map_rows(lambda x: pad_matrix(x, len(x) + row_count, x.shape[1]))


def slice_columns(weight: Unpacked, start: int, stop: int, alignment: int = 0) -> Unpacked:
    """Returns columns `start` to `stop`. A boundary inside a group makes the groups smaller.

    Slices that start at multiples of one `alignment` all get the same group size: 11008 columns in
    groups of 128, split in four, become 2752 each in groups of 64.
    """
    if (start, stop) == (0, weight.values.shape[1]):
        return weight
    if weight.g_idx is not None:
        raise ValueError(
            "an act-order weight (one with g_idx) cannot be split along K, since each group has "
            "columns in every part; split it along N, as ColwiseParallel does"
        )
    if start % SUPER_GROUP_SIZE or alignment % SUPER_GROUP_SIZE:
        weight = weight.merge_super_groups()
    part, encoding = weight._replace(values=weight.values[:, start:stop]), weight.encoding
    if weight.scales is None or (weight.scales.shape[1] == 1 and not encoding.has_super_groups):
        return part._replace(group_size=PER_CHANNEL)

    group_size = gcd(weight.group_size, start, alignment)
    if group_size % encoding.element.min_group_size:
        raise ValueError(
            f"a weight with group_size={weight.group_size} can be split along K only at multiples "
            f"of {encoding.element.min_group_size}, got column {start or alignment}"
        )

    def slice_groups(parameters: Tensor, old_size: int) -> Tensor:
        if old_size == PER_CHANNEL:
            return parameters
        size = gcd(old_size, start, alignment)
        subdivided = parameters.repeat_interleave(old_size // size, dim=1)
        return subdivided[:, start // size : start // size + ceil_div(stop - start, size)]

    parameters = {
        name: slice_groups(x, encoding.parameters[name].group_size)
        for name, x in weight.parameters.items()
    }
    return part._replace(**parameters, group_size=group_size)
