"""The back-end protocol, and the functions that build matmul's Params and steps."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from torch_mmaops import _C
from torch_mmaops._C import Slot
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.schedule.experts import ExpertPlan, ExpertProblem
from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import Plan, Problem, Quantization, Strided
from torch_mmaops.weights.elements import PER_CHANNEL
from torch_mmaops.weights.encoding import SUPER_GROUP_SIZE, get_group_count

DTYPES = {
    getattr(torch, x): dtype for x, dtype in _C.DType.__members__.items() if "nibble" not in x
}
# The sections of a packed weight that Params has under another name.
_SECTION_FIELDS = {"tiles": "b", "offsets": "zeros", "global_scale": "super_scales"}
ACTIVATIONS = _C.Activation.__members__


class Program(NamedTuple):
    """The launches of one call, in order, and the size of the workspace that they share."""

    steps: Sequence[_C.Step]
    workspace_bytes: int = 0
    workspace_dtype: torch.dtype = torch.uint8  # What a library step reads it as.


class Backend(Protocol):
    """The CPU, one GPU, or the emulator of one."""

    @property
    def name(self) -> str:
        """The target's: "cpu", "sm_90", "gfx942"."""

    def select_layout(self, dtype: torch.dtype, bits: int | None, options: Options) -> str:
        """The layout to pack a weight in. `dtype` is its elements', or its scales'."""

    def can_read(self, weight: WeightFormat) -> bool:
        """Whether this back end's kernels can read that format's layout."""

    def plan(self, problem: Problem, options: Options) -> Plan:
        """Pure: compiles nothing. Raises ValueError for options that cannot be satisfied."""

    def lower(self, problem: Problem, plan: Plan) -> Program:
        """Builds or loads what the plan needs."""

    def plan_experts(self, problem: ExpertProblem, options: Options) -> ExpertPlan:
        """As `plan`, for `indexed_linear` and `moe`."""

    def lower_experts(self, problem: ExpertProblem, plan: ExpertPlan) -> Program:
        """As `lower`."""

    def dequantize(self, weight: WeightFormat, dtype: torch.dtype) -> Program:
        """Writes the packed weight in slot B to slot OUT, as a contiguous [n, k] of `dtype`."""


def create_view(slot: Slot, operand: Strided) -> _C.View:
    dtype = DTYPES[operand.dtype]
    return _C.View(slot, dtype, operand.offset_bytes, operand.row, operand.col, operand.batch)


def create_buffer(slot: Slot, dtype: torch.dtype, offset_bytes: int = 0) -> _C.View:
    return _C.View(slot, DTYPES[dtype], offset_bytes, 0, 0, ())


def set_weight(params: _C.Params, weight: WeightFormat, slot: Slot = Slot.B) -> None:
    """Points `params` at the sections of the packed weight in `slot`."""
    for name, section in weight.sections.items():
        field = _SECTION_FIELDS.get(name, name)
        setattr(params, field, create_buffer(slot, section.dtype, section.offset_bytes))
    encoding = weight.encoding
    if encoding.has_nibble_parameters:
        offset_bytes = weight.sections["scales"].offset_bytes
        params.scales = _C.View(slot, _C.DType.low_nibble, offset_bytes, 0, 0, ())
        params.zeros = _C.View(slot, _C.DType.high_nibble, offset_bytes, 0, 0, ())
    if encoding.has_super_groups:
        params.super_groups = get_group_count(weight.k, SUPER_GROUP_SIZE)
    elif encoding.has_global_scale:
        params.super_groups = 1
    if encoding.is_quantized:
        params.bits, params.groups = encoding.element.bits, weight.groups
        params.has_offsets = encoding.offset_dtype is not None
        per_channel = weight.group_size == PER_CHANNEL or weight.groups <= 1
        params.group_size = (
            max(weight.padded[1], weight.tile[1]) if per_channel else weight.group_size
        )


def _set_quantization(params: _C.Params, quantization: Quantization, k: int) -> None:
    encoding = quantization.encoding
    params.bits, params.group_size = encoding.element.bits, encoding.group_size
    params.groups, params.has_offsets = encoding.get_group_count(k), bool(encoding.offset_dtype)
    params.scales = create_view(Slot.SCALES, quantization.scales)
    if quantization.zeros:
        params.zeros = create_view(Slot.ZEROS, quantization.zeros)


def create_params(problem: Problem) -> _C.Params:
    """The kernel argument that describes the whole problem. A back end may then modify it."""
    params = _C.Params(problem.m, problem.n, problem.k, problem.batch)
    params.a = create_view(Slot.A, problem.a)
    params.out = create_view(Slot.OUT, problem.out)
    if isinstance(problem.b, WeightFormat):
        set_weight(params, problem.b)
    else:
        params.b = create_view(Slot.B, problem.b)
        if quantization := problem.b.quantization:
            _set_quantization(params, quantization, problem.k)
    if problem.scale:
        params.scale = create_view(Slot.SCALE, problem.scale)
    if problem.bias:
        params.bias = create_view(Slot.BIAS, problem.bias)
    if problem.residual:
        params.residual = create_view(Slot.RESIDUAL, problem.residual)
    if problem.activation:
        params.activation = ACTIVATIONS[problem.activation]
    return params


# A kernel launch, with a relocation for each operand that `params` refers to.
create_step = _C.create_matmul_step
