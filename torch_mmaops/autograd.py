"""The public op under autograd, torch.func and autocast."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.op import Arguments, matmul_op, run_matmul
from torch_mmaops.runtime.raw_op import describe_tensor
from torch_mmaops.schedule.call import Operands, Shape, check_call, encode_call, parse_call
from torch_mmaops.torch_internals import (
    are_functorch_transforms_active,
)
from torch_mmaops.transforms import exclude_autocast, register_transforms
from torch_mmaops.weights.packed_weight import PackedWeight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def apply_epilogue(product: Tensor, call: Arguments) -> Tensor:
    """Applies the epilogue with torch's ops, to a float32 product that had to be stored."""
    if call.scale is not None:
        product = product * call.scale
    if call.bias is not None:
        product = product + call.bias
    if call.activation is not None:
        product = ACTIVATIONS[call.activation](product)
    return product if call.residual is None else product + call.residual


def check_arguments(call: Arguments) -> tuple[Shape, torch.dtype]:
    """Runs the raw op's checks, except of b's dtype, on a call that is split before it."""
    operands = Operands(**{name: describe_tensor(x) for name, x in call.get_tensors().items()})
    operands = operands._replace(b=operands.b._replace(dtype=operands.a.dtype))
    return check_call(operands, parse_call(encode_call("", call.activation, "", call.widen)))


def _multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    return run_matmul(Arguments(a, b))


class _AffineFunction(torch.autograd.Function):
    """`a @ b + bias + residual`, whose gradients need nothing that the fused kernel discards."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        a: Tensor, b: Tensor, bias: Any, residual: Any, options: str, widen: bool
    ) -> Tensor:
        return run_matmul(Arguments(a, b, bias, None, None, residual, options, widen))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        a, b, bias, residual, _options, _widen = inputs
        ctx.shapes = [None if x is None else x.shape for x in (a, b, bias, residual)]
        ctx.dtype, ctx.out = a.dtype, (output.shape, output.dtype)
        _, needs_grad_b, *_ = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_grad_b else None, b)
        ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * 6
        a, b = ctx.saved_tensors
        a_shape, b_shape, bias_shape, residual_shape = ctx.shapes
        needs_grad_a, needs_grad_b, needs_grad_bias, needs_grad_residual, *_ = ctx.needs_input_grad
        grad_a = grad_b = None

        # As matrices: a 1-D a is one row, and a 1-D b one column.
        matrix = grad.to(ctx.dtype)
        if len(b_shape) == 1:
            matrix, b = matrix.unsqueeze(-1), b.unsqueeze(-1)
        if len(a_shape) == 1:
            matrix = matrix.unsqueeze(-2)
        if needs_grad_a:
            grad_a = _multiply_matrices(matrix, b.t() if len(b_shape) <= 2 else b.mT).sum_to_size(
                a_shape
            )
        if needs_grad_b:
            a = a.unsqueeze(0) if len(a_shape) == 1 else a
            if b.ndim == 2:  # One long reduction, instead of a product for each batch.
                a, matrix = a.flatten(0, -2), matrix.flatten(0, -2)
            # In b's own orientation, so that a weight's gradient is not copied to match it.
            grad_b = (
                _multiply_matrices(matrix.mT, a).mT
                if b.stride(-2) == 1
                else _multiply_matrices(a.mT, matrix)
            )
            grad_b = grad_b.sum_to_size(b.shape).reshape(b_shape)
        grad_bias = grad.sum_to_size(bias_shape) if needs_grad_bias else None
        grad_residual = grad.sum_to_size(residual_shape) if needs_grad_residual else None
        return grad_a, grad_b, grad_bias, grad_residual, None, None

    @staticmethod
    def jvp(ctx: Any, da: Any, db: Any, dbias: Any, dresidual: Any, *_: Any) -> Tensor:
        a, b = ctx.saved_tensors
        terms = [dbias, dresidual]
        terms += [
            matmul_op(x, y, widen=True)
            for x, y in ((da, b), (a, db))
            if x is not None and y is not None
        ]
        shape, dtype = ctx.out
        return sum((x for x in terms if x is not None), a.new_zeros(shape)).to(dtype)


def _run_differentiable(*args: Any, **kwargs: Any) -> Tensor:
    call = Arguments(*args, **kwargs)
    a, b = call.a, call.b
    if isinstance(b, PackedWeight) and b.bits and b.requires_grad:
        raise ValueError(
            "b (the weight) is quantized, so it is frozen: requires_grad must be False. "
            "To train it, dequantize it"
        )
    # Function.apply costs many launches, and only torch.func needs what it adds to its base's.
    function: Any = _AffineFunction
    if not are_functorch_transforms_active():
        function = super(torch.autograd.Function, _AffineFunction)
    if call.scale is None and call.activation is None:
        return function.apply(a, b, call.bias, call.residual, call.options, call.widen)
    # Their gradients need the product. Keeping it costs less than computing it again.
    product = function.apply(a, b, None, None, call.options, True)
    _, dtype = check_arguments(call)
    return apply_epilogue(product, call).to(dtype)


def _dispatch_vmap(info: Any, in_dims: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, int]:
    """The mapped axis becomes the leading batch axis, which the indexer broadcasts for free."""
    operands = dict(zip(Arguments._fields, args, strict=False))
    mapped = {name for name, dim in zip(operands, in_dims, strict=True) if dim is not None}
    for name, dim in zip(operands, in_dims, strict=True):
        if dim is not None:
            operands[name] = operands[name].movedim(dim, 0)
    rank = {
        name: x.ndim - (name in mapped) for name, x in operands.items() if isinstance(x, Tensor)
    }

    # Make both factors matrices, and give the epilogue's operands the axes that this adds.
    no_m, no_n = rank["a"] == 1, rank["b"] == 1
    matrix_rank = max(rank["a"], rank["b"], 2)
    for name in rank:
        x = operands[name]
        if no_n and name != "a":
            x = x.unsqueeze(-1)
        if no_m and name != "b" and x.ndim > (name in mapped):
            x = x.unsqueeze(-2)
        if name in mapped:
            x = x[(slice(None), *[None] * (matrix_rank + 1 - x.ndim))]
        elif name == "a" and "b" not in mapped:
            x = x[(None,) * (matrix_rank - x.ndim)]
            x = x.expand(info.batch_size, *x.shape)
        operands[name] = x
    result = matmul_op(**operands, **kwargs)
    result = result.squeeze(-2) if no_m else result
    return result.squeeze(-1) if no_n else result, 0


def _dispatch_autocast(device_type: str, a: Tensor, b: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
    """Casts the factors. The epilogue runs in float32 on operands of any dtype, so they stay."""
    dtype = torch.get_autocast_dtype(device_type)
    with exclude_autocast():
        if a.dtype in FLOAT_DTYPES:
            a = a.to(dtype)
        if b.dtype in FLOAT_DTYPES and not (isinstance(b, PackedWeight) and b.bits):
            b = b.to(dtype)
        return matmul_op(a, b, *rest, **kwargs)


register_transforms(matmul_op, _run_differentiable, _dispatch_vmap, _dispatch_autocast)
