"""The raw op of `indexed_linear` and `moe`, and the transposed product of their backward pass."""

from functools import partial

import torch
from torch import Tensor

from torch_mmaops import _C
from torch_mmaops._C import Slot
from torch_mmaops.layout.format import parse_format
from torch_mmaops.runtime import backends
from torch_mmaops.runtime.dispatch import (
    create_record,
    get_backend_for_weight,
    raw_dequantize,
    raw_matmul,
)
from torch_mmaops.runtime.program import Program
from torch_mmaops.runtime.raw_op import define_raw_op
from torch_mmaops.schedule.call import Operand, Shape, encode_call, encode_dequantize_call
from torch_mmaops.schedule.experts import (
    check_expert_call,
    create_expert_problem,
    parse_expert_call,
)

_EXPERTS = "mmaops::_experts"
_SLOT_NAMES = {"A": "x", "B": "up", "BIAS": "up_bias"}
_OPERAND_NAMES = [_SLOT_NAMES.get(name, name.lower()) for name in Slot.__members__]


def _check_experts(text: str, **operands: Operand) -> list[tuple[Shape, torch.dtype]]:
    return [check_expert_call(operands, parse_expert_call(text))]


def _resolve_experts(text: str, **operands: Operand) -> _C.Record:
    call = parse_expert_call(text)
    shape, dtype = check_expert_call(operands, call)
    if call.options.kernel == "library":
        raise ValueError("kernel='library' cannot multiply experts; use 'matvec' or 'gemm'")
    *_, backend = (get_backend_for_weight(operands["x"].device, x) for x in call.weights.values())
    if not all(shape):
        return create_record(_EXPERTS, shape, dtype, Program(()))
    problem = create_expert_problem(operands, call, dtype)
    plan = backend.plan_experts(problem, call.options)
    observer = partial(backends.record_plan, *plan.plans.values())
    program = backend.lower_experts(problem, plan)
    return create_record(
        _EXPERTS, shape, dtype, program, observer if backends.is_overridden() else None
    )


raw_experts = define_raw_op(
    f"{_EXPERTS}(Tensor x, Tensor ids, Tensor up, Tensor? up_bias, str call,"
    " Tensor? routing_weights=None, Tensor? down=None, Tensor? down_bias=None, Tensor? gate=None,"
    " Tensor? gate_bias=None) -> Tensor",
    _OPERAND_NAMES,
    _resolve_experts,
    _check_experts,
)


@torch.library.custom_op(
    "mmaops::_experts_transposed", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def multiply_transposed(x: Tensor, ids: Tensor, stack: Tensor, spec: str) -> Tensor:
    """`x[t, j] @ weight[ids[t, j]]` in float32. It reads each expert's row count on the host.

    No kernel reads packed tiles with a reduction over n, so each chosen expert is dequantized.
    """
    weight = parse_format(spec)
    (expert_count, n, k), expert_bytes = weight.shape, weight.expert_format.nbytes
    dequantize_call = encode_dequantize_call(str(weight.expert_format), x.dtype)
    matmul_call = encode_call("", None, "", widen=True)
    sorted_ids, order = ids.flatten().long().sort(stable=True)
    bounds = torch.searchsorted(
        sorted_ids, torch.arange(expert_count + 1, device=x.device)
    ).tolist()
    rows, out = x.reshape(ids.numel(), n), x.new_zeros(ids.numel(), k, dtype=torch.float32)
    for expert in range(expert_count):
        pairs = order[bounds[expert] : bounds[expert + 1]]
        if len(pairs):
            dense = raw_dequantize(
                stack.narrow(0, expert * expert_bytes, expert_bytes), dequantize_call
            )
            out[pairs] = raw_matmul(rows[pairs], dense, None, None, None, matmul_call)
    return out.view(*ids.shape, k)


@multiply_transposed.register_fake
def _allocate_transposed(x: Tensor, ids: Tensor, stack: Tensor, spec: str) -> Tensor:
    return x.new_empty(*ids.shape, parse_format(spec).k, dtype=torch.float32)
