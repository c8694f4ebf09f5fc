"""Fuses the activation and product of `down(act(gate(x)) * up(x))` into matmul epilogues.

A module qualifies by the graph of its forward, not by its names.
"""

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional

from torch_mmaops.integrations.activations import get_module_activation
from torch_mmaops.integrations.mixins import (
    ModuleMixin,
    create_mixed_instance,
    get_base_class,
    get_mixed_class,
)
from torch_mmaops.integrations.tracing import Guards, trace_forward
from torch_mmaops.nn import Linear
from torch_mmaops.torch_internals import (
    can_bypass_module_call,
    get_children,
    has_global_forward_hooks,
)

_ACTIVATION_FUNCTIONS: dict[Any, str] = {
    functional.silu: "silu",
    functional.relu: "relu",
    functional.gelu: "gelu",
}
# The attributes that select which function an activation module computes.
_ACTIVATION_ATTRIBUTES = ("approximate", "act")
_PATTERN_NODE_COUNT = 7  # Input, gate, activation, up, product, down and output.


@dataclass(frozen=True)
class GatedMlpPattern:
    """The roles of a module's children, and the conditions under which they hold."""

    gate: str
    up: str
    down: str
    activation: str
    activation_child: str | None  # None if the forward calls a function.
    activation_type: type | None
    activation_attributes: tuple[tuple[str, Any], ...]
    module_type: Any
    forward: Any
    guards: Guards | None  # None if the forward reads only children.


def _get_only_argument(node: Any, *opcodes: str) -> Any:
    """Returns the argument of a unary call with one of `opcodes`, or None."""
    if not isinstance(node, fx.Node) or node.op not in opcodes or len(node.args) != 1:
        return None
    return node.args[0] if node.kwargs in ({}, {"inplace": False}) else None


def _match_graph(graph: fx.Graph) -> tuple[Any, Any, Any, Any] | None:
    """Returns the gate, activation, up and down nodes, if the graph has no other operation."""
    if len(graph.nodes) != _PATTERN_NODE_COUNT:
        return None
    x, *_, output = graph.nodes
    (down,) = output.args
    product = _get_only_argument(down, "call_module")
    if not isinstance(product, fx.Node) or product.target not in (operator.mul, operator.imul):
        return None
    for activation, up in (product.args, product.args[::-1]):
        gate = _get_only_argument(activation, "call_module", "call_function")
        if gate is not up and all(_get_only_argument(n, "call_module") is x for n in (gate, up)):
            return gate, activation, up, down
    return None


def _match_module(module: nn.Module, module_type: Any) -> GatedMlpPattern | None:
    trace = trace_forward(module, module_type.forward, _ACTIVATION_FUNCTIONS)
    if trace is None or (nodes := _match_graph(trace[0])) is None:
        return None
    guards, (gate, activation, up, down) = trace[1], nodes
    is_child = activation.op == "call_module"
    child = get_children(module)[activation.target] if is_child else None
    name = (
        get_module_activation(child) if is_child else _ACTIVATION_FUNCTIONS.get(activation.target)
    )
    if name is None:
        return None
    return GatedMlpPattern(
        gate.target,
        up.target,
        down.target,
        name,
        activation_child=activation.target if is_child else None,
        activation_type=type(child) if is_child else None,
        activation_attributes=tuple(
            (key, getattr(child, key)) for key in _ACTIVATION_ATTRIBUTES if hasattr(child, key)
        ),
        module_type=module_type,
        forward=module_type.forward,
        guards=guards if guards.attributes or guards.globals else None,
    )


class FusedGatedMlp(ModuleMixin):
    """A mixin for an MLP's class. It calls the original forward whenever its pattern is invalid."""

    _pattern: GatedMlpPattern | None

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        pattern = self._pattern
        if pattern is None or len(args) != 1 or kwargs:
            return super().forward(*args, **kwargs)
        children: Any = self._modules
        gate, up = children.get(pattern.gate), children.get(pattern.up)
        activation = children.get(pattern.activation_child)
        if not (
            can_bypass_module_call(gate, Linear)
            and can_bypass_module_call(up, Linear)
            and pattern.down in children
            and (
                pattern.activation_child is None
                or can_bypass_module_call(activation, pattern.activation_type)
            )
            and pattern.module_type.forward is pattern.forward
            and (pattern.guards is None or pattern.guards.are_satisfied(self))
            and not has_global_forward_hooks()
        ):
            return super().forward(*args)
        for name, value in pattern.activation_attributes:
            if getattr(activation, name, None) != value:
                return super().forward(*args)
        (x,) = args
        gated = gate.forward(x, activation=pattern.activation)
        # The epilogue adds the bias after the scale, but this product needs it before.
        product = up.forward(x, scale=gated) if up.bias is None else gated * up.forward(x)
        return children[pattern.down](product)

    # A pattern refers to function objects and global namespaces, so a copy is traced again.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_pattern": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pattern = _match_module(self, get_base_class(self))


def fuse_gated_mlps(model: nn.Module) -> None:
    for module in model.modules():
        packed_count = sum(type(child) is Linear for child in module.children())
        if packed_count < 2 or isinstance(module, FusedGatedMlp) or "forward" in vars(module):
            continue
        module_type: Any = type(module)
        if pattern := _match_module(module, module_type):
            module.__class__ = get_mixed_class(FusedGatedMlp, module_type)
            vars(module)["_pattern"] = pattern


def unfuse_gated_mlps(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FusedGatedMlp):
            del module._pattern
            module.__class__ = get_base_class(module)


# Stored pickles refer to these names.
_new_fused = create_fused_instance = partial(create_mixed_instance, FusedGatedMlp)
_Pattern = GatedMlpPattern
