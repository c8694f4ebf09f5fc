"""`torch.ops.mmaops.indexed_linear` and `moe`. expert_autograd.py adds their transforms."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mmaops.common import check_type
from torch_mmaops.op import library
from torch_mmaops.runtime.expert_dispatch import multiply_transposed, raw_experts
from torch_mmaops.schedule.experts import encode_expert_call
from torch_mmaops.torch_internals import are_functorch_transforms_active, can_bypass_dispatcher
from torch_mmaops.weights.packed_weight import PackedWeight, register_handler

# `options` is an encoded Options. With `widen` the result is float32. With `transposed`, as in the
# backward pass, x is [T, top, N] and multiplies weight[id] itself.
library.define(
    "indexed_linear(Tensor x, Tensor weight, Tensor ids, Tensor? bias=None, str? activation=None,"
    ' *, str options="", bool widen=False, bool transposed=False) -> Tensor',
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.define(
    "moe(Tensor x, Tensor ids, Tensor routing_weights, Tensor up, Tensor down, Tensor? gate=None,"
    ' str? activation="silu", Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None,'
    ' float? limit=None, float alpha=1.0, float up_offset=0.0, *, str options="") -> Tensor',
    tags=(torch.Tag.pt2_compliant_tag,),
)
indexed_linear_op = torch.ops.mmaops.indexed_linear.default
moe_op = torch.ops.mmaops.moe.default


def _check_stack(name: str, weight: Any) -> None:
    if isinstance(weight, Tensor) and are_functorch_transforms_active():
        return  # torch.func's wrapper hides the type until the kernel runs.
    if not isinstance(weight, PackedWeight):
        raise TypeError(
            f"{name} must be a PackedWeight, from pack or quantize of [E, N, K], got "
            f"{type(weight).__name__}"
        )
    if weight.transposed:
        raise ValueError(f"{name} must be [E, N, K] as it was packed, got a transposed view")


def _check_tensors(required: dict[str, Any], **optional: Any) -> None:
    for name, tensor in (
        required | {name: x for name, x in optional.items() if x is not None}
    ).items():
        check_type(name, tensor, Tensor)
        if isinstance(tensor, PackedWeight):
            raise TypeError(f"{name} must be a plain tensor, got a PackedWeight")


class IndexedArguments(NamedTuple):
    """The arguments of `indexed_linear`, with their defaults."""

    x: Tensor
    weight: Any
    ids: Tensor
    bias: Tensor | None = None
    activation: str | None = None
    options: str = ""
    widen: bool = False
    transposed: bool = False

    def check_types(self) -> None:
        _check_tensors({"x": self.x, "ids": self.ids}, bias=self.bias)
        _check_stack("weight", self.weight)

    def run(self) -> Tensor:
        """Calls the op, through the dispatcher only if a transform or a subclass needs that."""
        x, weight, ids, bias, activation, options, widen, transposed = self
        if _is_frozen(weight) and can_bypass_dispatcher(x, ids, bias):
            return self.run_kernel()
        self.check_types()
        keywords = {"options": options, "widen": widen, "transposed": transposed}
        return indexed_linear_op(x, weight, ids, bias, activation, **keywords)

    def run_kernel(self) -> Tensor:
        x, weight, ids = self.x, self.weight, self.ids
        if self.transposed:
            return multiply_transposed(x, ids, weight.buffer, weight.spec)
        return raw_experts(x, ids, weight.buffer, self.bias, self.encode())

    def encode(self) -> str:
        spec = self.weight.spec
        return encode_expert_call("", spec, "", self.activation, "", self.options, self.widen)

    def get_operands(self) -> dict[str, Any]:
        return {"x": self.x, "ids": self.ids, "up": self.weight, "up_bias": self.bias}


class MoeArguments(NamedTuple):
    """The arguments of `moe`, with their defaults."""

    x: Tensor
    ids: Tensor
    routing_weights: Tensor
    up: Any
    down: Any
    gate: Any = None
    activation: str | None = "silu"
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    options: str = ""

    def check_types(self) -> None:
        required = {"x": self.x, "ids": self.ids, "routing_weights": self.routing_weights}
        _check_tensors(
            required, gate_bias=self.gate_bias, up_bias=self.up_bias, down_bias=self.down_bias
        )
        _check_stack("up", self.up)
        _check_stack("down", self.down)
        if self.gate is not None:
            _check_stack("gate", self.gate)

    def run(self) -> Tensor:
        """Calls the op, through the dispatcher only if a transform or a subclass needs that."""
        x, ids, routing_weights, up, down, gate, _, gate_bias, up_bias, down_bias, *_ = self
        if (
            _is_frozen(up)
            and _is_frozen(down)
            and (gate is None or _is_frozen(gate))
            and can_bypass_dispatcher(x, ids, routing_weights, gate_bias, up_bias, down_bias)
            and not torch.compiler.is_compiling()  # `encode` cannot format a symbolic float.
        ):
            return self.run_kernel()
        self.check_types()
        return moe_op(*self[:-1], options=self.options)

    def run_kernel(self) -> Tensor:
        x, ids, routing_weights, up, down, gate, _, gate_bias, up_bias, down_bias, *_ = self
        gate_buffer = None if gate is None else gate.buffer
        rest = (routing_weights, down.buffer, down_bias, gate_buffer, gate_bias)
        return raw_experts(x, ids, up.buffer, up_bias, self.encode(), *rest)

    def encode(self) -> str:
        gating = f"{'inf' if self.limit is None else self.limit} {self.alpha} {self.up_offset}"
        formats = ("" if self.gate is None else self.gate.spec, self.up.spec, self.down.spec)
        return encode_expert_call(*formats, self.activation, gating, self.options, False)

    def get_operands(self) -> dict[str, Any]:
        return self._asdict()


def _is_frozen(weight: Any) -> bool:
    """Whether it is a stack that the raw op can read, with no gradient to record."""
    is_stack = type(weight) is PackedWeight and not weight.transposed
    return is_stack and not (torch.is_grad_enabled() and weight.needs_gradient)


def _run_packed(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    call = (MoeArguments if func is moe_op else IndexedArguments)(*args, **kwargs)
    call.check_types()
    return call.run_kernel()


# With no PackedWeight among the arguments, `check_types` raises.
for _op in (indexed_linear_op, moe_op):
    register_handler(_op)(_run_packed)
    library.impl(_op, partial(_run_packed, _op), "CompositeExplicitAutograd")
