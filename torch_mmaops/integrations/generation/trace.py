"""Records the torch calls that one run of a function makes, as a graph that can be replayed."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Queries whose answers follow from the inputs' shapes and dtypes, which a replay checks.
_METADATA_QUERY = re.compile("get|size|dim|numel|stride|len|is_contiguous|is_floating_point")
# Their results' shapes depend on values.
_DATA_DEPENDENT = re.compile("nonzero|argwhere|unique.*|masked_select|bincount")
_MAY_RETURN_INPUT = ("to", "float", "type_as", "type", "contiguous", "dropout")
_IN_PLACE = re.compile(
    ".*[^_]_|__(i(add|sub|mul|matmul|.*div|mod|pow|and|or|xor|.shift)|setitem|set)__"
)


class Node:
    """A call, or with no `function` an input. Its arguments hold Nodes for their results."""

    __slots__ = ("args", "function", "index", "is_inspected", "kwargs", "mutates", "name", "value")

    def __init__(self, index: int, function: Any, args: Any, kwargs: Any, value: Any) -> None:
        self.index, self.value, self.is_inspected, self.mutates = index, value, False, False
        self.set_call(function, args, kwargs)

    def set_call(self, function: Any, args: Any, kwargs: Any = None) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs or {}
        self.name = getattr(function, "__name__", "").strip("_")

    def list_inputs(self) -> Iterator["Node"]:
        return _iterate_leaves((self.args, *self.kwargs.values()), Node)


def _iterate_leaves(values: Any, leaf_type: type) -> Iterator[Any]:
    for value in values:
        if isinstance(value, leaf_type):
            yield value
        elif isinstance(value, list | tuple):
            yield from _iterate_leaves(value, leaf_type)
        elif isinstance(value, slice):
            yield from _iterate_leaves((value.start, value.stop, value.step), leaf_type)


def map_leaves(value: Any, leaf_type: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, leaf_type):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_leaves(x, leaf_type, function) for x in value])
    return value


def _select_item(values: Any, index: int) -> Any:
    return values[index]


def _depends_on_values(name: str, args: Any) -> bool:
    """Whether the call's shape could differ for other values of its tensors."""
    if name == "getitem":
        has_mask = any(x.dtype == torch.bool for x in _iterate_leaves(args[1:], Tensor))
        slices = _iterate_leaves(args[1:], slice)
        return has_mask or any(isinstance(y, Tensor) for x in slices for y in (x.start, x.stop))
    if name == "repeat_interleave":
        return len(args) < 2 or not isinstance(args[1], int)
    return bool(_DATA_DEPENDENT.fullmatch(name)) or (name == "where" and len(args) == 1)


class Trace(TorchFunctionMode):
    """A tensor that is neither an input nor a result, such as a parameter, stays an argument."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.rejection_reason: str | None = None  # Why a replay could differ from another run.
        self.is_paused = False
        self._nodes_by_id: dict[int, Node] = {}  # Nodes keep their values, and so the ids, alive.

    def to_nodes(self, value: Any) -> Any:
        return map_leaves(value, Tensor, lambda x: self._nodes_by_id.get(id(x), x))

    def list_constants(self) -> Iterator[Tensor]:
        return _iterate_leaves([(x.args, *x.kwargs.values()) for x in self.nodes], Tensor)

    def add_node(self, function: Any, args: Any, kwargs: Any, value: Any) -> Node:
        kwargs = {name: self.to_nodes(x) for name, x in kwargs.items()}
        node = Node(len(self.nodes), function, self.to_nodes(args), kwargs, value)
        self.nodes.append(node)
        self._nodes_by_id[id(value)] = node
        if isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if isinstance(item, Tensor):
                    self.add_node(_select_item, (), {}, item).args = (node, index)
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.is_paused:
            return result
        full_name = getattr(func, "__name__", "")
        name = full_name.strip("_")
        mutates = bool(
            _IN_PLACE.fullmatch(full_name) or kwargs.get("out") is not None or kwargs.get("inplace")
        )
        if next(_iterate_leaves((result,), Tensor), None) is None and not mutates:
            if not _METADATA_QUERY.fullmatch(name):
                self.rejection_reason = f"Python reads the result of {full_name}"
            elif node := self._nodes_by_id.get(id(args[0])):
                node.is_inspected = True
        elif "empty" in name:
            self.rejection_reason = f"code that is not traced may fill the result of {full_name}"
        elif _depends_on_values(name, args):
            self.rejection_reason = f"the shape of {full_name} depends on values"
        elif mutates or not (name in _MAY_RETURN_INPUT and result is args[0]):
            self.add_node(func, args, kwargs, result).mutates = mutates
        return result


class Replay:
    """Calls the nodes in order. It keeps none of their values."""

    def __init__(self, nodes: list[Node], output: Any) -> None:
        self._input_count = sum(node.function is None for node in nodes)
        slots = {node: _Slot(index) for index, node in enumerate(nodes)}
        self._output = map_leaves(output, Node, slots.__getitem__)
        self._steps = [self._create_step(x, slots) for x in nodes[self._input_count :]]

    @staticmethod
    def _create_step(node: Node, slots: dict[Node, "_Slot"]) -> Callable[[list[Any]], Any]:
        function, args = node.function, map_leaves(node.args, Node, slots.__getitem__)
        kwargs = {name: map_leaves(x, Node, slots.__getitem__) for name, x in node.kwargs.items()}
        positions = [(index, x.index) for index, x in enumerate(args) if isinstance(x, _Slot)]

        def call_flat(values: list[Any]) -> Any:
            arguments = list(args)
            for position, slot in positions:
                arguments[position] = values[slot]
            return function(*arguments, **kwargs)

        def call_nested(values: list[Any]) -> Any:
            keywords = {name: _fill_slots(x, values) for name, x in kwargs.items()}
            return function(*_fill_slots(args, values), **keywords)

        return call_flat if len(positions) == len(list(node.list_inputs())) else call_nested

    def run(self, inputs: list[Any]) -> Any:
        """Appends each node's result to `inputs`."""
        for step in self._steps:
            inputs.append(step(inputs))
        return _fill_slots(self._output, inputs)


class _Slot:
    def __init__(self, index: int) -> None:
        self.index = index


def _fill_slots(template: Any, values: list[Any]) -> Any:
    return map_leaves(template, _Slot, lambda slot: values[slot.index])
