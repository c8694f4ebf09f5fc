"""The raw matmul and dequantize ops, and their cache-miss path: check, index, plan and lower."""

from collections.abc import Callable
from functools import partial

import torch

from torch_mmaops import _C
from torch_mmaops._C import Slot
from torch_mmaops.common import ceil_div, get_dtype_name
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.runtime import backends
from torch_mmaops.runtime.program import Backend, Program
from torch_mmaops.runtime.raw_op import define_raw_op
from torch_mmaops.schedule.call import (
    Operand,
    Operands,
    Shape,
    check_buffer,
    check_call,
    parse_call,
    parse_dequantize_call,
)
from torch_mmaops.schedule.indexing import create_problems

_MATMUL, _DEQUANTIZE = "mmaops::_matmul", "mmaops::_dequantize"
_OPERAND_NAMES = [name.lower() for name in Slot.__members__]


def get_backend_for_weight(device: torch.device, weight: WeightFormat | None) -> Backend:
    backend = backends.get_backend(device)
    if weight and not backend.can_read(weight):
        raise ValueError(
            f"b (the weight) is packed in the layout {weight.layout!r}, which {backend.name} "
            "cannot read; repack it with mmaops.pack(weight)"
        )
    return backend


def create_record(
    op_name: str,
    shape: Shape,
    dtype: torch.dtype,
    program: Program,
    observer: Callable[[], None] | None = None,
) -> _C.Record:
    output, workspace = _C.Allocation(Slot.OUT.value, shape, get_dtype_name(dtype)), None
    if program.workspace_bytes:
        element_count = ceil_div(program.workspace_bytes, program.workspace_dtype.itemsize)
        dtype_name = get_dtype_name(program.workspace_dtype)
        workspace = _C.Allocation(Slot.WORKSPACE.value, (element_count,), dtype_name)
    return _C.Record(op_name, (output,), workspace, program.steps, observer)


def _check_matmul(text: str, **operands: Operand) -> list[tuple[Shape, torch.dtype]]:
    return [check_call(Operands(**operands), parse_call(text))]


def _resolve_matmul(text: str, **named_operands: Operand) -> _C.Record:
    operands, call = Operands(**named_operands), parse_call(text)
    shape, dtype = check_call(operands, call)
    backend = get_backend_for_weight(operands.a.device, call.weight)

    steps: list[_C.Step] = []
    program, observer = Program(()), None
    for problem in create_problems(operands, call, shape, dtype) if all(shape) else ():
        plan = backend.plan(problem, call.options)
        part = backend.lower(problem, plan)
        steps += part.steps
        program = max(program, part, key=lambda x: x.workspace_bytes)
        if backends.is_overridden():
            observer = partial(backends.record_plan, plan)
    return create_record(_MATMUL, shape, dtype, program._replace(steps=steps), observer)


def _check_dequantize(text: str, b: Operand) -> list[tuple[Shape, torch.dtype]]:
    weight, dtype = parse_dequantize_call(text)
    check_buffer(b, weight)
    return [((weight.n, weight.k), dtype)]


def _resolve_dequantize(text: str, b: Operand) -> _C.Record:
    weight, dtype = parse_dequantize_call(text)
    check_buffer(b, weight)
    backend = get_backend_for_weight(b.device, weight)
    program = backend.dequantize(weight, dtype) if weight.n * weight.k else Program(())
    return create_record(_DEQUANTIZE, (weight.n, weight.k), dtype, program)


raw_matmul = define_raw_op(
    f"{_MATMUL}(Tensor a, Tensor b, Tensor? bias, Tensor? scale, Tensor? residual, str call,"
    " Tensor? scales=None, Tensor? zeros=None) -> Tensor",
    _OPERAND_NAMES,
    _resolve_matmul,
    _check_matmul,
)
raw_dequantize = define_raw_op(
    f"{_DEQUANTIZE}(Tensor b, str call) -> Tensor",
    _OPERAND_NAMES,
    _resolve_dequantize,
    _check_dequantize,
)
