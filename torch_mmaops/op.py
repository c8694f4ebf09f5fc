"""`torch.ops.mmaops.matmul`: the public op, over the raw ones. autograd.py adds its transforms.

An eager call that needs none of the dispatcher's Python layers, which cost several launches, goes
straight to the raw op.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from torch_mmaops.common import FLOAT_DTYPES, check_type
from torch_mmaops.runtime.dispatch import raw_dequantize, raw_matmul
from torch_mmaops.schedule.call import encode_call, encode_dequantize_call
from torch_mmaops.torch_internals import PLAIN_TENSOR_TYPES, can_bypass_dispatcher
from torch_mmaops.weights.packed_weight import (
    PackedWeight,
    register_handler,
    register_shortcut,
    replace_trainable_copies,
)

library = torch.library.Library("mmaops", "FRAGMENT")
# `options` is an encoded Options. With `widen` the result is float32, not rounded to a's dtype.
library.define(
    "matmul(Tensor a, Tensor b, Tensor? bias=None, Tensor? scale=None, str? activation=None,"
    ' Tensor? residual=None, *, str options="", bool widen=False) -> Tensor',
    tags=(torch.Tag.pt2_compliant_tag,),
)
matmul_op = torch.ops.mmaops.matmul.default


class Arguments(NamedTuple):
    """The op's arguments, with their defaults."""

    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None
    activation: str | None = None
    residual: Tensor | None = None
    options: str = ""
    widen: bool = False

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self._asdict().items() if isinstance(x, Tensor)}

    def run(self) -> Tensor:
        """Calls the op through the dispatcher."""
        operands = (self.a, self.b, self.bias, self.scale, self.activation, self.residual)
        return matmul_op(*operands, options=self.options, widen=self.widen)

    def run_kernel(self) -> Tensor:
        """Calls the raw op."""
        a, b, weight_format = self.a, self.b, ""
        if isinstance(b, PackedWeight):
            if b.transposed or b.format.experts is not None:  # The raw op rejects a stack.
                weight_format, b = b.spec, b.buffer
            else:
                # No kernel reads packed tiles with a reduction over n, as the backward pass has.
                dtype = a.dtype if b.bits and a.dtype in FLOAT_DTYPES else b.dtype
                b = raw_dequantize(b.buffer, encode_dequantize_call(b.spec, dtype))
        call = encode_call(weight_format, self.activation, self.options, self.widen)
        return raw_matmul(a, b, self.bias, self.scale, self.residual, call)


def check_types(call: Arguments) -> None:
    if not (isinstance(call.a, Tensor) and isinstance(call.b, Tensor)):
        check_type("a", call.a, Tensor)
        check_type("b", call.b, Tensor)
    if call.bias is not None:
        check_type("bias", call.bias, Tensor)
    if call.scale is not None:
        check_type("scale", call.scale, Tensor)
    if call.residual is not None:
        check_type("residual", call.residual, Tensor)
    if call.activation is not None:
        check_type("activation", call.activation, str)


def run_matmul(call: Arguments) -> Tensor:
    b = call.b
    is_frozen = type(b) is PackedWeight and not (is_grad_enabled() and b.needs_gradient)
    plain_b = None if is_frozen else b
    if can_bypass_dispatcher(call.a, plain_b, call.bias, call.scale, call.residual):
        return call.run_kernel()
    return call.run()


def _transpose_weight(weight: Tensor) -> Tensor:
    if type(weight) in PLAIN_TENSOR_TYPES or torch.compiler.is_compiling():
        return weight.t()
    # In inference mode, torch cannot take a view of a DTensor that was made outside it.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        return weight.t()


def run_linear(
    x: Any, weight: Any, bias: Any, scale: Any, activation: Any, residual: Any, options: str
) -> Tensor:
    """Runs the op with b = weight.t(). The decode path builds neither that view nor Arguments."""
    try:
        if (
            type(weight) is PackedWeight
            and not weight.transposed
            and x is not None
            and not (is_grad_enabled() and weight.needs_gradient)
            and can_bypass_dispatcher(x, bias, scale, residual)
        ):
            encoded = encode_call(weight.spec, activation, options)
            return raw_matmul(x, weight.buffer, bias, scale, residual, encoded)
        if is_grad_enabled():
            weight = replace_trainable_copies(weight)
        check_type("x", x, Tensor)
        check_type("weight", weight, Tensor)
        if weight.ndim not in (1, 2):
            raise ValueError(f"weight must be [N, K], got shape {list(weight.shape)}")
        call = Arguments(x, _transpose_weight(weight), bias, scale, activation, residual, options)
        check_types(call)
        return run_matmul(call)
    except ValueError as error:
        raise ValueError(f"linear, where a is x and b is weight.t(): {error}") from None


@register_shortcut(torch.ops.mmaops.matmul, matmul_op)
def _try_packed_matmul(
    a: Tensor,
    b: Any,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    *,
    options: str = "",
    widen: bool = False,
) -> Tensor | None:
    is_packed = type(b) is PackedWeight and b.transposed
    if is_packed and is_grad_enabled() and b.needs_gradient:
        return None
    if not (is_packed and a is not None and can_bypass_dispatcher(a, bias, scale, residual)):
        return None
    call = encode_call(b.spec, activation, options, widen)
    return raw_matmul(a, b.buffer, bias, scale, residual, call)


@register_handler(matmul_op)
def _run_packed_matmul(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    call = Arguments(*args, **kwargs)
    for name, tensor in call.get_tensors().items():
        if name != "b" and isinstance(tensor, PackedWeight):
            raise TypeError(f"{name} must be a plain tensor, got a PackedWeight: only b may be one")
    return call.run_kernel()


def _run_plain_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    *,
    options: str = "",
    widen: bool = False,
) -> Tensor:
    return raw_matmul(a, b, bias, scale, residual, encode_call("", activation, options, widen))


# For fake and meta tensors, the raw op's own fake kernel gives the result's shape.
library.impl("matmul", _run_plain_matmul, "CompositeExplicitAutograd")
torch.library.register_fake(matmul_op, _run_plain_matmul, lib=library)
