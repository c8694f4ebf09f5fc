"""torch's view, copy, slice and collective ops on a PackedWeight."""

from typing import Any

import torch
from torch import Tensor

from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.layout.packing import allocate_buffer, clone_buffer, view_experts
from torch_mmaops.layout.slicing import pad_rows, slice_columns, slice_rows
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.runtime.backends import get_backend
from torch_mmaops.torch_internals import (
    PIN_MEMORY_OP,
    TO_COPY_OP,
    return_and_correct_aliasing,
    tree_map_only,
)
from torch_mmaops.weights.dense_fallback import create_dense_view
from torch_mmaops.weights.packed_weight import PackedWeight, register_handler, register_shortcut

aten = torch.ops.aten

# Views and copies.


@register_shortcut(Tensor.t)
def _try_transpose(weight: PackedWeight) -> PackedWeight | None:
    if torch.compiler.is_compiling() or weight.requires_grad or weight.ndim != 2:
        return None
    return weight.create_alias(transpose=True)


@register_handler(aten.detach.default, aten.alias.default)
@register_handler(aten.t.default, aten.transpose.int, aten.permute.default)
def _create_view(func: Any, weight: PackedWeight, *args: Any) -> Tensor:
    axes = list(range(weight.ndim))
    if func is aten.permute.default:
        order = [axes[axis] for axis in args[0]]
    elif func is aten.transpose.int:
        order, (first, second) = axes.copy(), args
        order[first], order[second] = axes[second], axes[first]
    else:
        order = axes[::-1] if func is aten.t.default else axes
    flipped = order != axes
    if flipped and order != [*axes[:-2], axes[-1], axes[-2]]:
        return NotImplemented
    # A view must be an inference tensor exactly if its base is.
    with torch.inference_mode(weight.is_inference()):
        view = weight.create_alias(transpose=flipped)
    return return_and_correct_aliasing(func, (weight, *args), {}, view)


@register_handler(aten.view.default, aten.expand.default)
def _view_same_shape(func: Any, weight: PackedWeight, shape: list[int], **kwargs: Any) -> Tensor:
    if tuple(shape) != weight.shape:
        return NotImplemented
    return _create_view(aten.alias.default, weight)


@register_handler(aten.clone.default, TO_COPY_OP, aten.empty_like.default)
def _copy_weight(func: Any, weight: PackedWeight, **kwargs: Any) -> Tensor:
    dtype, device = kwargs.get("dtype") or weight.dtype, kwargs.get("device") or weight.device
    is_transposing = weight.transposed and kwargs.get("memory_format") == torch.contiguous_format
    if dtype not in FLOAT_DTYPES or is_transposing:
        return NotImplemented
    if func is aten.empty_like.default:
        buffer = allocate_buffer(weight.buffer.new_empty(0, device=device), weight.nbytes).zero_()
    else:
        buffer = (
            clone_buffer(weight.buffer) if device == weight.device else weight.buffer.to(device)
        )
    readable = (
        device.type == "meta"
        or device == weight.device
        or get_backend(device).can_read(weight.format)
    )
    copy = PackedWeight(buffer, weight.spec, dtype, weight.transposed)
    return copy if readable and (weight.bits or dtype == weight.dtype) else copy.repack(dtype)


@register_handler(aten.is_pinned.default, aten.record_stream.default)
def _run_on_buffer(func: Any, weight: PackedWeight, *args: Any) -> Any:
    return func(weight.buffer, *args)


@register_handler(PIN_MEMORY_OP)
def _pin_weight(func: Any, weight: PackedWeight, *args: Any) -> Tensor:
    return PackedWeight(func(weight.buffer, *args), weight.spec, weight.dtype, weight.transposed)


# Slices, with which `distribute_tensor` shards a weight. A packed slice is a copy, unless it is
# of whole experts. A write to it also reaches the weight.


def _is_expert_axis(weight: PackedWeight, dim: int) -> bool:
    return weight.ndim == 3 and dim in (0, -3)


def _link_to_parent(part: PackedWeight, view: Tensor) -> Tensor:
    part.packed_storage.parent_view = view.mT if part.transposed else view
    return part


def _index_experts(weight: PackedWeight, index: int | slice) -> PackedWeight:
    stack = weight.format
    buffers = view_experts(weight.buffer, stack)[index]
    return PackedWeight.from_buffers(buffers, stack.expert_format, weight.dtype, weight.transposed)


def _slice_parts(
    weight: PackedWeight, dim: int, ranges: list[tuple[int, int]], alignment: int = 0
) -> list[Tensor]:
    def slice_matrix(matrix: Unpacked) -> list[Unpacked]:
        if (dim in (-2, weight.ndim - 2)) != weight.transposed:
            return [slice_rows(matrix, *bounds) for bounds in ranges]
        return [slice_columns(matrix, *bounds, alignment) for bounds in ranges]

    views = [create_dense_view(aten.slice.Tensor, weight, dim, *bounds) for bounds in ranges]
    with torch.inference_mode(weight.is_inference()):
        if _is_expert_axis(weight, dim):
            parts = [_index_experts(weight, slice(*bounds)) for bounds in ranges]
        else:
            parts = weight.transform(slice_matrix)
        return list(map(_link_to_parent, parts, views))


@register_handler(aten.select.int)
def _select_expert(func: Any, weight: PackedWeight, dim: int, index: int) -> Tensor:
    if not _is_expert_axis(weight, dim):
        return NotImplemented
    view = create_dense_view(func, weight, dim, index)
    with torch.inference_mode(weight.is_inference()):
        return _link_to_parent(_index_experts(weight, index), view)


@register_handler(aten.unbind.int)
def _unbind_experts(func: Any, weight: PackedWeight, dim: int = 0) -> list[Tensor]:
    if not _is_expert_axis(weight, dim):
        return NotImplemented
    return [_select_expert(aten.select.int, weight, dim, index) for index in range(len(weight))]


@register_handler(aten.slice.Tensor)
def _slice_weight(
    func: Any, weight: PackedWeight, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if step != 1:
        return NotImplemented
    start, end, _ = slice(start, end).indices(weight.shape[dim])
    try:
        return _slice_parts(weight, dim, [(start, max(start, end))])[0]
    except ValueError:  # The encoding cannot represent this slice.
        return NotImplemented


@register_handler(aten.split.Tensor)
def _split_weight(func: Any, weight: PackedWeight, size: int, dim: int = 0) -> list[Tensor]:
    extent = weight.shape[dim]
    try:
        ranges = [(start, min(start + size, extent)) for start in range(0, max(extent, 1), size)]
        return _slice_parts(weight, dim, ranges, size)
    except ValueError:
        if _is_distributed():  # `distribute_tensor` would store dense shards.
            raise
        return NotImplemented


@register_shortcut(Tensor.contiguous)
def _try_copy_strided_slice(weight: PackedWeight, **kwargs: Any) -> Tensor | None:
    """A slice along K is contiguous only when packed, so its `contiguous()` must not alias it."""
    view = weight.packed_storage.parent_view
    return None if view is None or view.is_contiguous() or weight.transposed else weight.clone()


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@register_handler(aten.constant_pad_nd.default)
def _pad_weight(func: Any, weight: PackedWeight, pad: list[int], value: Any = 0) -> Tensor:
    *others, rows = [*pad, 0, 0][:4]
    if any(others) or any(pad[4:]) or rows < 0 or value or weight.transposed:
        if not _is_distributed():
            return NotImplemented
        raise ValueError(
            f"a packed weight can be padded only with more rows of zeros, got pad={pad}: "
            "to shard it along K, K must divide evenly among the ranks"
        )
    return weight.transform(lambda matrix: [pad_rows(matrix, rows)])[0]


if torch.distributed.is_available():

    @register_handler(torch.ops.c10d.scatter_.default, torch.ops.c10d.broadcast_.default)
    def _run_collective(func: Any, outputs: list[Tensor], *args: Any) -> Any:
        _, work = func(*tree_map_only(PackedWeight, lambda weight: weight.buffer, (outputs, *args)))
        return outputs, work
