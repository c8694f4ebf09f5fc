"""Works on a stack an expert at a time, so that the temporaries are only one expert's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.packing import advise_huge_pages, unpack_buffer, view_experts
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.torch_internals import tree_leaves, tree_map_only
from torch_mmaops.weights.encoding import get_group_count

Result = TypeVar("Result")


def stack_results(function: Callable[[Tensor], Result], inputs: Tensor) -> Result:
    """Calls `function` on each of `inputs`, and stacks the tensors in its results.

    Anything else in a result must be the same for every input.
    """
    first = function(inputs[0] if len(inputs) else inputs.new_zeros(inputs.shape[1:]))
    stacked = tree_map_only(
        Tensor, lambda x: advise_huge_pages(x.new_empty(len(inputs), *x.shape)), first
    )
    for index in range(0 if inputs.is_meta else len(inputs)):
        result = function(inputs[index]) if index else first
        for target, source in zip(tree_leaves(stacked), tree_leaves(result), strict=True):
            if isinstance(target, Tensor):
                target[index] = source
    return stacked


def map_experts(
    function: Callable[[Unpacked], Result], buffer: Tensor, weight: WeightFormat
) -> Result:
    """Applies `function` to an unpacked matrix, or to each of a stack's with `stack_results`."""
    if weight.experts is None:
        return function(unpack_buffer(buffer, weight))
    return stack_results(
        lambda expert: function(unpack_buffer(expert, weight.expert_format)),
        view_experts(buffer, weight),
    )


def unpack_weight(buffer: Tensor, weight: WeightFormat) -> Unpacked:
    """`unpack_buffer` for a matrix or a stack."""
    tensors: dict[str, Any] = map_experts(
        lambda x: {"values": x.values, "g_idx": x.g_idx, **x.parameters}, buffer, weight
    )
    return Unpacked.from_encoding(weight.encoding, **tensors)


def _get_common_dtype(first: torch.dtype | None, second: torch.dtype | None) -> torch.dtype | None:
    return torch.float32 if first and second and first != second else first or second


def find_common_format(formats: Sequence[WeightFormat]) -> WeightFormat:
    """Returns a format, in the first one's layout, that represents each of them exactly."""

    def get_fixed_properties(weight: WeightFormat) -> dict[str, Any]:
        return {
            "shape": list(weight.shape),
            "element": weight.encoding.element.name,
            "group_size": weight.group_size,
            "has_offsets": weight.encoding.offset_dtype is not None,
            "has_super_scales": weight.encoding.has_super_groups,
        }

    expected = get_fixed_properties(formats[0])
    for index, weight in enumerate(formats):
        for name, value in get_fixed_properties(weight).items():
            if value != expected[name]:
                raise ValueError(
                    f"the experts of a stack must not differ in {name}, got {expected[name]} for "
                    f"expert 0 and {value} for expert {index}"
                )
    encodings = [weight.encoding for weight in formats]
    encoding = replace(
        encodings[0],
        scale_dtype=reduce(_get_common_dtype, (x.scale_dtype for x in encodings)),
        zero_point_dtype=reduce(_get_common_dtype, (x.zero_point_dtype for x in encodings)),
        offset_dtype=reduce(_get_common_dtype, (x.offset_dtype for x in encodings)),
        has_global_scale=any(x.has_global_scale for x in encodings),
    )
    return replace(formats[0], encoding=encoding, act_order=any(x.act_order for x in formats))


def convert_to_format(unpacked: Unpacked, weight: WeightFormat) -> Unpacked:
    """Widens and adds parameters, for a format from `find_common_format`."""
    defaults = {"zeros": weight.encoding.default_zero_point, "global_scale": 1}
    parameters = unpacked.parameters
    for name, (dtype, group_size) in weight.encoding.parameters.items():
        if name not in parameters:
            shape = (weight.n, get_group_count(weight.k, group_size))
            parameters[name] = unpacked.values.new_full(shape, defaults[name])
        parameters[name] = parameters[name].to(dtype)
    g_idx = unpacked.get_group_indices() if weight.act_order else None
    return unpacked._replace(**parameters, g_idx=g_idx)
