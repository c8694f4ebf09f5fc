"""Finds the codes of a weight that a graph dequantizes: a tensor whose values fit in a byte."""

from typing import Any

import torch
from torch.fx import Graph, Node

from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.integrations.inductor.nodes import (
    CONVERT,
    RESHAPES,
    aten,
    emit_call,
    get_first_input,
    get_value,
    has_strides,
    is_call,
)
from torch_mmaops.weights.encoding import PLAIN_CODE_ELEMENTS

CODE_DTYPES = tuple(PLAIN_CODE_ELEMENTS)
# These hold every code, and a difference of two neither wraps nor rounds in them.
WIDE_DTYPES = (torch.int16, torch.int32, torch.int64, *FLOAT_DTYPES)
# Each element of these ops' results is an element of their first argument.
_SELECTIONS = (
    *RESHAPES,
    aten.permute.default,
    aten.expand.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.index.Tensor,
    aten.cat.default,
)


def is_exact_cast(source: torch.dtype, result: torch.dtype) -> bool:
    if source == result:
        return True
    if any(x.is_floating_point and x.itemsize == 1 for x in (source, result)):
        return source == torch.float8_e4m3fn and result in FLOAT_DTYPES
    return torch.promote_types(source, result) == result


def skip_exact_casts(node: Node, dtypes: tuple[torch.dtype, ...]) -> Node:
    """The earliest tensor of one of these dtypes that `node` is an exact cast of, or `node`."""
    found = node
    while is_call(node, CONVERT, *RESHAPES):
        dtype, node = get_value(node).dtype, get_first_input(node)
        if not is_exact_cast(get_value(node).dtype, dtype):
            break
        if get_value(node).dtype in dtypes:
            found = node
    return found


def _is_unpacked_field(node: Any) -> bool:
    """Whether each element is a field of 8 bits or less that was masked out of a wider word."""
    if is_call(node, aten.bitwise_and.Scalar):
        return type(node.args[1]) is int and 0 <= node.args[1] <= 255
    if not is_call(node, CONVERT, *_SELECTIONS) or get_value(node).dtype not in WIDE_DTYPES:
        return False
    sources = node.args[0] if node.target is aten.cat.default else node.args[:1]
    return all(map(_is_unpacked_field, sources))


def find_codes(node: Any) -> Node | None:
    """The node that holds the elements of `node` as codes, in the same row-major order."""
    if not isinstance(get_value(node), torch.Tensor):
        return None
    codes = skip_exact_casts(node, CODE_DTYPES)
    return codes if get_value(codes).dtype in CODE_DTYPES or _is_unpacked_field(codes) else None


def emit_codes(graph: Graph, codes: Node, n: int, k: int, is_transposed: bool) -> Node:
    """The kernels' [n, k] bytes: a view where possible, and otherwise one fused copy."""
    if get_value(codes).dtype not in CODE_DTYPES:
        codes = emit_call(graph, CONVERT, codes, torch.uint8)
    codes = emit_call(graph, aten.reshape.default, codes, [k, n] if is_transposed else [n, k])
    if is_transposed:
        codes = emit_call(graph, aten.permute.default, codes, [1, 0])
    if has_strides(get_value(codes), [k, 1]):
        return codes
    return emit_call(graph, aten.clone.default, codes, memory_format=torch.contiguous_format)
