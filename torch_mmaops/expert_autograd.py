"""`indexed_linear` and `moe` under autograd, torch.func and autocast. Their weights are frozen."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_mmaops.autograd import ACTIVATIONS
from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.expert_ops import IndexedArguments, MoeArguments, indexed_linear_op, moe_op
from torch_mmaops.runtime.raw_op import describe_tensor
from torch_mmaops.schedule.call import Operand
from torch_mmaops.schedule.experts import check_expert_call, parse_expert_call
from torch_mmaops.torch_internals import are_functorch_transforms_active
from torch_mmaops.transforms import exclude_autocast, register_transforms
from torch_mmaops.weights.packed_weight import PackedWeight

_TOKEN_ARGUMENTS = ("x", "ids", "routing_weights")  # Those whose first axis is the tokens.
_FLOAT16_ROW_SUM = 2**15  # Of a scaled row's magnitudes: none overflows, and few are subnormal.


def _is_in_range(ids: Tensor, weight: Tensor) -> Tensor:
    return (ids >= 0) & (ids < weight.shape[0])


def _compute_row_scales(x: Tensor) -> Tensor:
    """Divisors that bring each row of a float32 `x` into float16's range."""
    scales = x.detach().abs().sum(-1, keepdim=True) / _FLOAT16_ROW_SUM
    return scales.nan_to_num(1, posinf=1).clamp_min(torch.finfo(x.dtype).tiny)


class _IndexedFunction(torch.autograd.Function):
    """The float32 product of x, rounded to `dtype`. Its transpose is its own gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, weight: Tensor, ids: Tensor, dtype: torch.dtype, options: str, transposed: bool
    ) -> Tensor:
        call = IndexedArguments(x, weight, ids, None, None, options, True, transposed)
        if dtype != torch.float16 or x.dtype == dtype:
            return call._replace(x=x.to(dtype)).run()
        scales = _compute_row_scales(x)
        return call._replace(x=(x / scales).to(dtype)).run() * scales

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, weight, ids, ctx.dtype, ctx.options, ctx.transposed = inputs
        ctx.x_dtype, ctx.is_shared = x.dtype, x.ndim == 2
        ctx.save_for_backward(weight, ids)
        ctx.save_for_forward(weight, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, ids = ctx.saved_tensors
        grad_x = _IndexedFunction.apply(grad, weight, ids, ctx.dtype, "", not ctx.transposed)
        grad_x = grad_x.sum(1) if ctx.is_shared else grad_x
        return grad_x.to(ctx.x_dtype), None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        weight, ids = ctx.saved_tensors
        return _IndexedFunction.forward(
            tangent, weight, ids, ctx.dtype, ctx.options, ctx.transposed
        )


def _project(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    options: str,
    transposed: bool = False,
) -> Tensor:
    """`indexed_linear` of x rounded to `dtype`, in float32 and with no activation."""
    if weight.requires_grad:
        raise ValueError(
            "a stack of experts is frozen: requires_grad must be False. To train it, dequantize it"
        )
    product = _IndexedFunction.apply(x, weight, ids, dtype, options, transposed)
    if bias is None or not len(bias):
        return product
    is_in_range = _is_in_range(ids, weight)
    chosen = torch.nn.functional.embedding(ids.where(is_in_range, 0), bias.float())
    return product + chosen.where(is_in_range.unsqueeze(2), 0)


def _activate(activation: str | None, x: Tensor) -> Tensor:
    return x if activation is None else ACTIVATIONS[activation](x)


def _check_arguments(call: IndexedArguments | MoeArguments) -> None:
    """Runs the raw op's checks on a call that is split before it."""
    call.check_types()
    if are_functorch_transforms_active():  # Its wrappers hide the weights' formats.
        return
    operands = {}
    for name, x in call.get_operands().items():
        if isinstance(x, PackedWeight):
            operands[name] = Operand((x.nbytes,), (1,), torch.uint8, x.device)
        elif isinstance(x, Tensor):
            operands[name] = describe_tensor(x)
    check_expert_call(operands, parse_expert_call(call.encode()))


def _run_differentiable_indexed(*args: Any, **kwargs: Any) -> Tensor:
    call = IndexedArguments(*args, **kwargs)
    if not call.transposed:
        _check_arguments(call)
    operands = (call.x, call.weight, call.ids, call.bias)
    product = _project(*operands, call.x.dtype, call.options, call.transposed)
    return _activate(call.activation, product).to(torch.float32 if call.widen else call.x.dtype)


def _run_differentiable_moe(*args: Any, **kwargs: Any) -> Tensor:
    """The gradients need the intermediate results that the fused kernels discard."""
    call = MoeArguments(*args, **kwargs)
    _check_arguments(call)
    project = partial(_project, ids=call.ids, dtype=call.x.dtype, options=call.options)
    up = project(call.x, call.up, bias=call.up_bias)
    if call.gate is None:
        hidden = _activate(call.activation, up)
    else:
        gate = project(call.x, call.gate, bias=call.gate_bias)
        if call.limit is not None:
            gate, up = gate.clamp(max=call.limit), up.clamp(-call.limit, call.limit)
        is_silu = call.activation == "silu"
        gate = gate * (call.alpha * gate).sigmoid() if is_silu else _activate(call.activation, gate)
        hidden = gate * (up + call.up_offset)
    down = project(hidden, call.down, bias=call.down_bias)
    weights = call.routing_weights.where(_is_in_range(call.ids, call.up), 0)
    return (down * weights.unsqueeze(2)).sum(1).to(call.x.dtype)


def _dispatch_vmap(
    arguments_type: Any, info: Any, in_dims: Any, *args: Any, **kwargs: Any
) -> tuple[Tensor, int]:
    """The mapped axis becomes more tokens. If a bias has it, each index is a call."""
    call, dims = (
        arguments_type(*args, **kwargs),
        dict(zip(arguments_type._fields, in_dims, strict=False)),
    )
    mapped = {
        name: getattr(call, name).movedim(dim, 0) for name, dim in dims.items() if dim is not None
    }
    if not mapped.keys() <= set(_TOKEN_ARGUMENTS):
        calls = (
            call._replace(**{name: x[i] for name, x in mapped.items()})
            for i in range(info.batch_size)
        )
        return torch.stack([each.run() for each in calls]), 0
    for name in set(_TOKEN_ARGUMENTS) & set(call._fields) - set(mapped):
        mapped[name] = getattr(call, name).expand(info.batch_size, *getattr(call, name).shape)
    result = call._replace(**{name: x.flatten(0, 1) for name, x in mapped.items()}).run()
    return result.unflatten(0, mapped["ids"].shape[:2]), 0


def _dispatch_autocast(op: Any, device_type: str, x: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
    """Casts x and dense stacks."""
    dtype = torch.get_autocast_dtype(device_type)
    with exclude_autocast():
        others = (y.to(dtype) if isinstance(y, PackedWeight) and not y.bits else y for y in rest)
        return op(x.to(dtype) if x.dtype in FLOAT_DTYPES else x, *others, **kwargs)


for _op, _arguments_type, _run in (
    (indexed_linear_op, IndexedArguments, _run_differentiable_indexed),
    (moe_op, MoeArguments, _run_differentiable_moe),
):
    register_transforms(
        _op, _run, partial(_dispatch_vmap, _arguments_type), partial(_dispatch_autocast, _op)
    )
