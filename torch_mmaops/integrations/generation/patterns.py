"""Recognises RMSNorm, the rotary embedding and residual additions in a traced layer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.integrations.generation.trace import Node
from torch_mmaops.runtime.cpu.generation import HeadLayout, encode_norm_call, raw_rms_norm
from torch_mmaops.runtime.dispatch import raw_matmul
from torch_mmaops.torch_internals import PLAIN_TENSOR_TYPES

_CASTS = frozenset(("to", "float", "type_as", "type"))
_RESHAPES = frozenset(("view", "reshape", "transpose", "permute", "unsqueeze"))
_VIEWS = _RESHAPES | {"getitem", "chunk", "split", "select_item"}
# Those that a rewrite can leave unused, and that have no effect but their result.
PURE_CALLS = _CASTS | _VIEWS | {"add", "radd", "mul", "rmul", "pow", "mean", "rsqrt", "neg", "cat"}


def _is_call(node: Any, *names: str) -> bool:
    return isinstance(node, Node) and node.name in names and not node.mutates


def _is_float_tensor(value: Any) -> bool:
    return type(value) in PLAIN_TENSOR_TYPES and value.dtype in FLOAT_DTYPES and value.is_cpu


def _skip_casts(node: Any) -> Any:
    while _is_call(node, *_CASTS) and _is_float_tensor(node.value):
        node = node.args[0]
    return node


def _list_operands(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """Both orders of the arguments of an addition or a multiplication."""
    if _is_call(node, name, f"r{name}") and len(node.args) == 2 and not node.kwargs:
        yield from (node.args, node.args[::-1])


def _get_arguments(node: Node, *names: str) -> tuple[Any, ...]:
    """The arguments after the first, whether they were passed by position or by name."""
    return tuple(
        ({**dict(zip(names, node.args[1:], strict=False)), **node.kwargs}).get(x) for x in names
    )


class View(NamedTuple):
    """A tensor as elements of the contiguous result of an earlier node."""

    base: Node
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 along an axis of extent 1.

    def narrow_last_axis(self, start: int, length: int) -> "View":
        return self._replace(offset=self.offset + start, shape=(*self.shape[:-1], length))

    def get_head_layout(self) -> HeadLayout:
        return HeadLayout(self.offset, *self.strides[:2])


def find_view(node: Any) -> View | None:
    """None unless the node is a float tensor whose last axis is contiguous."""
    if not isinstance(node, Node) or not _is_float_tensor(value := node.value) or value.ndim == 0:
        return None
    base = source = node
    while _is_call(source, *_VIEWS) and isinstance(source := source.args[0], Node):
        if isinstance(source.value, Tensor):
            if source.value.untyped_storage() is not value.untyped_storage():
                break
            base = source
    if not (
        base.value.is_contiguous() and base.value.dtype == value.dtype and value.stride(-1) == 1
    ):
        return None
    strides = tuple(
        x * (size > 1) for size, x in zip(value.shape[:-1], value.stride(), strict=False)
    )
    return View(
        base, value.storage_offset() - base.value.storage_offset(), tuple(value.shape), strides
    )


# RMSNorm


def _match_normalization(node: Any) -> tuple[Node, float] | None:
    """Matches `x * rsqrt(mean(x ** 2, -1, keepdim=True) + epsilon)`."""
    for x, factor in _list_operands(_skip_casts(node), "mul"):
        for mean, epsilon in _list_operands(
            factor.args[0] if _is_call(factor, "rsqrt") else None, "add"
        ):
            if not (_is_call(mean, "mean") and isinstance(epsilon, float)):
                continue
            square, source = mean.args[0], _skip_casts(x)
            is_square = _is_call(square, "pow") and square.args[1:] == (2,)
            is_along_rows = _get_arguments(mean, "dim", "keepdim") == (-1, True)
            if (
                is_square
                and is_along_rows
                and _skip_casts(square.args[0]) is source
                and isinstance(source, Node)
            ):
                return source, epsilon
    return None


def _match_norm_weight(node: Any) -> tuple[Any, float]:
    """Matches `weight`, or `offset + weight` as in Gemma."""
    for weight, offset in _list_operands(_skip_casts(node), "add"):
        if isinstance(offset, int | float):
            return _skip_casts(weight), float(offset)
    return _skip_casts(node), 0.0


def match_norm(node: Node) -> tuple[Any, tuple[Any, ...]] | None:
    """Returns the function and the arguments that replace `node`, if it ends an RMSNorm."""
    for normalized, factor in _list_operands(_skip_casts(node), "mul"):
        if match := _match_normalization(normalized):
            (x, epsilon), (weight, offset) = match, _match_norm_weight(factor)
            tensors = (x.value, weight, node.value)
            if (
                all(_is_float_tensor(y) and y.is_contiguous() for y in tensors)
                and weight.shape == x.value.shape[-1:]
            ):
                return raw_rms_norm, (
                    x,
                    weight,
                    encode_norm_call(epsilon, offset, node.value.dtype),
                )
    return None


# Residual additions


def match_residual(node: Node, user_counts: dict[Node, int]) -> tuple[Any, tuple[Any, ...]] | None:
    """Returns the product that replaces `node`, if that adds a tensor to a product's result."""
    for product, residual in _list_operands(node, "add"):
        if not (
            isinstance(product, Node)
            and product.function is raw_matmul
            and isinstance(residual, Node)
        ):
            continue
        *operands, old_residual, call = product.args[:6]
        kinds = {
            (getattr(x.value, "shape", None), getattr(x.value, "dtype", None))
            for x in (node, product, residual)
        }
        if (
            old_residual is None
            and len(product.args) == 6
            and user_counts[product] == 1
            and len(kinds) == 1
            and node.value.is_contiguous()
        ):
            return raw_matmul, (*operands, residual, call)
    return None


# The rotary embedding


class Rotation(NamedTuple):
    """`x * cos + rotate_half(x) * sin` on the first elements of each head of x."""

    x: View
    cos: View
    sin: View


def _match_concatenation(node: Any) -> tuple[Any, Any] | None:
    if (
        _is_call(node, "cat")
        and len(node.args[0]) == 2
        and _get_arguments(node, "dim") in ((-1,), (3,))
    ):
        return node.args[0][0], node.args[0][1]
    return None


def _is_rotated_half(node: Any, x: View) -> bool:
    half, parts = x.shape[-1] // 2, _match_concatenation(node)
    return (
        parts is not None
        and x.shape[-1] == 2 * half
        and _is_call(parts[0], "neg")
        and find_view(parts[0].args[0]) == x.narrow_last_axis(half, half)
        and find_view(parts[1]) == x.narrow_last_axis(0, half)
    )


def _match_whole_rotation(node: Any) -> Rotation | None:
    for first, second in _list_operands(node, "add"):
        for x, cos in (map(find_view, pair) for pair in _list_operands(first, "mul")):
            for rotated, factor in _list_operands(second, "mul"):
                if x and cos and _is_rotated_half(rotated, x) and (sin := find_view(factor)):
                    is_per_sequence = all(y.shape[1:] == (1, 1, x.shape[-1]) for y in (cos, sin))
                    return (
                        Rotation(x, cos, sin)
                        if is_per_sequence and x.shape == node.value.shape
                        else None
                    )
    return None


def match_rotation(node: Node) -> Rotation | None:
    """Matches heads [B, heads, 1, head_size] of which all or a leading part is rotated."""
    if (parts := _match_concatenation(node)) is None:
        return _match_whole_rotation(node)
    if (rotation := _match_whole_rotation(parts[0])) is None:
        return None
    head_size, rotary_size = node.value.shape[-1], rotation.x.shape[-1]
    rest = rotation.x.narrow_last_axis(rotary_size, head_size - rotary_size)
    if head_size > rotary_size and find_view(parts[1]) != rest:
        return None
    return rotation._replace(x=rotation.x.narrow_last_axis(0, head_size))
