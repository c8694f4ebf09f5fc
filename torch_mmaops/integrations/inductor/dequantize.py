"""Recognises a weight that the graph dequantizes: `(codes - zeros) * scales + offsets`."""

from itertools import permutations
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.integrations.inductor.codes import (
    CODE_DTYPES,
    WIDE_DTYPES,
    emit_codes,
    find_codes,
    skip_exact_casts,
)
from torch_mmaops.integrations.inductor.nodes import (
    CONVERT,
    RESHAPES,
    aten,
    emit_call,
    emit_number,
    get_first_input,
    get_static_sizes,
    get_value,
    has_strides,
    have_same_sizes,
    is_call,
    is_contiguous,
    is_number,
    iterate_reshape_sources,
)
from torch_mmaops.torch_internals import shares_storage
from torch_mmaops.weights.encoding import PLAIN_CODE_ELEMENTS

_VIEWS = (RESHAPES - {aten.clone.default}) | {aten.permute.default, aten.expand.default}
_GROUP_MULTIPLE = max(element.min_group_size for element in PLAIN_CODE_ELEMENTS.values())


class Operation(NamedTuple):
    """One pointwise step of the dequantization, whose other argument is derived from the codes."""

    node: Node
    operand: Any  # A number, or a node that `node` broadcasts.


class Expression(NamedTuple):
    """The steps from the codes to the weight, with no check of their shapes."""

    codes: Node
    zeros: Operation | None = None
    scales: Operation | None = None  # None where the product is scaled instead of the weight.
    offsets: Operation | None = None


class GroupParameter(NamedTuple):
    """A number, or a node with one element for `rows` blocks along n by `groups` along k."""

    source: Any
    rows: int = 1
    groups: int = 1


class Dequantized(NamedTuple):
    codes: Node
    n: int
    k: int
    is_transposed: bool  # The graph's tensors are in the order [k, n].
    scales: GroupParameter = GroupParameter(1)
    zeros: GroupParameter | None = None
    offsets: GroupParameter | None = None
    subtracts_offsets: bool = False

    @property
    def groups(self) -> int:
        return max(x.groups for x in (self.scales, self.zeros, self.offsets) if x)

    def _emit_parameter(
        self, graph: Graph, parameter: GroupParameter, dtypes: tuple[torch.dtype, ...]
    ) -> Node:
        """[n, groups] in one of `dtypes`: a view of the live tensor, unless blocks share rows."""
        node, rows, groups = parameter
        if is_number(node):
            node = emit_number(graph, node, get_value(self.codes).device)
        node = skip_exact_casts(node, dtypes)
        if get_value(node).dtype not in dtypes:
            node = emit_call(graph, CONVERT, node, torch.float32)
        if self.is_transposed:
            node = emit_call(graph, aten.reshape.default, node, [groups, rows])
            node = emit_call(graph, aten.permute.default, node, [1, 0])
        node = emit_call(graph, aten.reshape.default, node, [rows, 1, groups])
        node = emit_call(graph, aten.expand.default, node, [rows, self.n // rows, self.groups])
        return emit_call(graph, aten.reshape.default, node, [self.n, self.groups])

    def _emit_offsets(self, graph: Graph, parameter: GroupParameter) -> Node:
        """A kernel takes zero points or offsets, so the offsets absorb the zero points."""
        if not (self.zeros or self.subtracts_offsets):
            return self._emit_parameter(graph, parameter, FLOAT_DTYPES)
        offsets = self._emit_parameter(graph, parameter, (torch.float32,))
        if self.subtracts_offsets:
            offsets = emit_call(graph, aten.neg.default, offsets)
        if not self.zeros:
            return offsets
        factors = (
            self._emit_parameter(graph, x, (torch.float32,)) for x in (self.zeros, self.scales)
        )
        return emit_call(
            graph, aten.sub.Tensor, offsets, emit_call(graph, aten.mul.Tensor, *factors)
        )

    def emit_operands(self, graph: Graph) -> tuple[Node, Node, Node | None]:
        """The codes [n, k], the scales [n, groups], and the offsets or else the zero points."""
        zeros = None
        if self.offsets:
            zeros = self._emit_offsets(graph, self.offsets)
        elif self.zeros:
            zeros = self._emit_parameter(
                graph, self.zeros, (*FLOAT_DTYPES, torch.uint8, torch.int8)
            )
        codes = emit_codes(graph, self.codes, self.n, self.k, self.is_transposed)
        return codes, self._emit_parameter(graph, self.scales, FLOAT_DTYPES), zeros


def _skip_casts_and_reshapes(node: Any) -> Any:
    """Looks through casts to floats, and reshapes of any dtype."""
    while is_call(node, *RESHAPES) or (
        is_call(node, CONVERT) and get_value(node).dtype in FLOAT_DTYPES
    ):
        node = get_first_input(node)
    return node


def _list_operand_orders(node: Any, target: Any) -> list[tuple[Any, Operation]]:
    """If `node` is that op, each way to read it as a step from one argument by the other."""
    node = _skip_casts_and_reshapes(node)
    if not is_call(node, target) or node.kwargs or get_value(node).dtype not in WIDE_DTYPES:
        return []
    orders = [node.args] if target is aten.sub.Tensor else permutations(node.args)
    return [(source, Operation(node, operand)) for source, operand in orders]


def _match_integers(node: Any) -> Expression | None:
    """Matches `codes` or `codes - zeros`."""
    for source, zeros in _list_operand_orders(node, aten.sub.Tensor):
        if codes := find_codes(source):
            return Expression(codes, zeros)
    codes = find_codes(node)
    return Expression(codes) if codes else None


def _list_expressions(node: Node) -> list[Expression]:
    """The ways to read `node` as a dequantized weight. Either factor of a product may be bytes."""

    def list_scaled(product: Any) -> list[Expression]:
        return [
            integers._replace(scales=scales)
            for source, scales in _list_operand_orders(product, aten.mul.Tensor)
            if get_value(scales.node).dtype in FLOAT_DTYPES
            and (integers := _match_integers(source))
        ]

    with_offsets = [
        scaled._replace(offsets=offsets)
        for target in (aten.add.Tensor, aten.sub.Tensor)
        for source, offsets in _list_operand_orders(node, target)
        for scaled in list_scaled(source)
    ]
    is_bytes = get_value(node).dtype in CODE_DTYPES
    return [Expression(node)] if is_bytes else list_scaled(node) + with_offsets


def _count_blocks(
    shape: tuple[int, ...], full_shape: tuple[int, ...], extents: tuple[int, int]
) -> tuple[int, int] | None:
    """Into how many constant blocks a broadcast to `full_shape` divides each axis of a matrix.

    For `extents` (64, 256), a broadcast of [64, 2, 1] to [64, 2, 128] gives (64, 2), and one of
    [2, 1, 2, 1] to [2, 32, 2, 128] gives (2, 2).
    """
    sizes = (1,) * (len(full_shape) - len(shape)) + shape
    axes = [(full, size == 1) for size, full in zip(sizes, full_shape, strict=True) if full > 1]
    counts = []
    for remaining in extents:
        count, has_broadcast = 1, False
        while remaining > 1:
            if not axes:
                return None
            size, is_broadcast = axes.pop(0)
            step = min(size, remaining)
            if size % step or remaining % step or (has_broadcast and not is_broadcast):
                return None
            if size > step:  # This axis continues into the matrix's next.
                axes.insert(0, (size // step, is_broadcast))
            count, has_broadcast = count * (1 if is_broadcast else step), is_broadcast
            remaining //= step
        counts.append(count)
    return None if axes else (counts[0], counts[1])


def _match_group_parameter(operation: Operation, weight: Dequantized) -> GroupParameter | None:
    user, operand = operation
    if is_number(operand):
        return GroupParameter(operand)
    tensor, result = get_value(operand), get_value(user)
    if not isinstance(tensor, torch.Tensor) or tensor.device != result.device:
        return None
    if have_same_sizes(tensor.shape, result.shape):  # Repeated, as by repeat_interleave.
        *_, user = iterate_reshape_sources(operand)
        if not is_call(user, aten.expand.default):
            return None
        operand = get_first_input(user)
    shape, full_shape = (get_static_sizes(get_value(x).shape) for x in (operand, user))
    if shape is None or full_shape is None:
        return None
    if weight.is_transposed:
        counts = _count_blocks(shape, full_shape, (weight.k, weight.n))
        return GroupParameter(operand, *counts[::-1]) if counts else None
    counts = _count_blocks(shape, full_shape, (weight.n, weight.k))
    return GroupParameter(operand, *counts) if counts else None


def _match_shapes(
    expression: Expression, n: int, k: int, is_transposed: bool
) -> Dequantized | None:
    codes, *operations = expression
    weight, parameters = Dequantized(codes, n, k, is_transposed), {}
    if not statically_known_true(get_value(codes).numel() == n * k):
        return None
    if get_value(codes).dtype == torch.float8_e4m3fn and (expression.zeros or expression.offsets):
        return None
    for name, operation in zip(Expression._fields[1:], operations, strict=True):
        if isinstance(operation, Operation):
            if (parameter := _match_group_parameter(operation, weight)) is None:
                return None
            parameters[name] = parameter
    subtracts = expression.offsets is not None and is_call(expression.offsets.node, aten.sub.Tensor)
    weight = weight._replace(**parameters, subtracts_offsets=subtracts)  # type: ignore[arg-type]
    groups_agree = all(x.groups in (1, weight.groups) for x in parameters.values())
    return weight if groups_agree and k % (weight.groups * _GROUP_MULTIPLE) == 0 else None


def _trace_to_weight(b: Node) -> list[Node] | None:
    """b, then what it is a view or cast of, back to the last step of a dequantization.

    Where the product is scaled instead of the weight, the steps go back to the codes themselves.
    """
    steps = [b]
    while get_value(steps[-1]).dtype in FLOAT_DTYPES and is_call(steps[-1], CONVERT, *_VIEWS):
        steps.append(get_first_input(steps[-1]))
    if get_value(steps[-1]).dtype in CODE_DTYPES:
        # With no scale, bytes of a dynamic size are more likely a batch than a weight.
        if get_static_sizes(get_value(b).shape[-2:]) is None:
            return None
        while is_call(steps[-1], *_VIEWS):
            steps.append(get_first_input(steps[-1]))
    return steps if _list_expressions(steps[-1]) else None


def _preserves_offsets(node: Node) -> bool:
    """Whether a view or cast leaves each element at the offset that it had."""
    result, source = get_value(node), get_value(get_first_input(node))
    if shares_storage(result, source):
        return True
    return have_same_sizes(result.shape, source.shape) and has_strides(result, source.stride())


def is_dequantized(b: Node) -> bool:
    return _trace_to_weight(b) is not None


def match_dequantized(b: Node) -> Dequantized | None:
    """Matches a b that is a dequantized [k, n] weight, or the transpose of an [n, k] one."""
    steps, matrix = _trace_to_weight(b), get_value(b)
    if steps is None or matrix.ndim < 2 or has_free_unbacked_symbols(get_value(steps[-1])):
        return None
    *views, weight = steps
    # Under dynamic=True a weight's sizes are symbols too. This guards on them, and on nothing else.
    elements = prod(map(int, get_value(weight).shape))
    k, n = map(int, matrix.shape[-2:])

    # b's strides identify the composition of the views.
    batch_strides = [0] * (matrix.ndim - 2)
    is_transposed = not has_strides(matrix, [*batch_strides, 1, k])
    if not (
        0 < elements == n * k
        and is_contiguous(get_value(weight))
        and all(map(_preserves_offsets, views))
        and (not is_transposed or has_strides(matrix, [*batch_strides, n, 1]))
    ):
        return None
    matches = (_match_shapes(x, n, k, is_transposed) for x in _list_expressions(weight))
    return next(filter(None, matches), None)
