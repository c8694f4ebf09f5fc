"""The CPU back end: lowers the CPU planner's schedules to launches of csrc/cpu's kernels."""

import os
from functools import cached_property
from typing import Any

import torch

from torch_mmaops import _C
from torch_mmaops._C import Slot
from torch_mmaops.common import check_choice
from torch_mmaops.layout.cpu_tiling import CPU_LAYOUT
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.runtime.cpu.experts import schedule_stage
from torch_mmaops.runtime.experts import list_stages
from torch_mmaops.runtime.library import get_library_dtype, list_library_calls
from torch_mmaops.runtime.program import (
    Program,
    create_buffer,
    create_params,
    create_step,
    create_view,
    set_weight,
)
from torch_mmaops.schedule.cpu import planner
from torch_mmaops.schedule.cpu.auxiliary_families import DequantizeFamily, EpilogueFamily
from torch_mmaops.schedule.cpu.experts import plan_experts
from torch_mmaops.schedule.cpu.family import KernelKey, Processor, Schedule, Tile
from torch_mmaops.schedule.cpu.transforms import split_problem, transpose_problem
from torch_mmaops.schedule.experts import ExpertPlan, ExpertProblem
from torch_mmaops.schedule.library import get_library_mode
from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import Plan, Problem, Strided

# The keys of torch.cpu.get_capabilities, any of which makes a dtype native to torch's BLAS.
_NATIVE_DTYPE_CAPABILITIES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("amx_fp16",),
}


class CpuBackend:
    name = planner.TARGET

    def __init__(self, isa: str | None = None) -> None:
        """By default the instruction set is $MMAOPS_CPU_ISA, or the processor's fastest."""
        supported = list(_C.cpu.KERNELS)
        self.isa = isa or os.environ.get("MMAOPS_CPU_ISA") or supported[-1]
        check_choice("on this processor, MMAOPS_CPU_ISA", self.isa, supported)
        self._kernels = _C.cpu.KERNELS[self.isa]

    def select_layout(self, dtype: torch.dtype, bits: int | None, options: Options) -> str:
        return CPU_LAYOUT

    def can_read(self, weight: WeightFormat) -> bool:
        return weight.layout == CPU_LAYOUT

    def plan(self, problem: Problem, options: Options) -> Plan:
        return planner.create_plan(problem, options, self.get_processor())

    def lower(self, problem: Problem, plan: Plan) -> Program:
        if plan.schedule is None:
            return self._lower_library(problem)
        if plan.schedule.slice_count > 1:
            return self._lower_split_k(problem, plan.schedule)
        if not plan.schedule.transposed:
            return self.lower_schedule(plan.schedule, create_params(problem))
        assert isinstance(problem.b, Strided)
        params = create_params(transpose_problem(problem))
        params.a, params.b = create_view(Slot.B, problem.b), create_view(Slot.A, problem.a)
        return self.lower_schedule(plan.schedule, params)

    def plan_experts(self, problem: ExpertProblem, options: Options) -> ExpertPlan:
        return plan_experts(problem, options, self.get_processor())

    def lower_experts(self, problem: ExpertProblem, plan: ExpertPlan) -> Program:
        (stages, workspace_bytes), host = list_stages(problem, plan), self.get_processor()
        steps: list[_C.Step] = []
        for stage in stages:  # Threads' workspaces take the plan's reserved bytes.
            schedule = schedule_stage(stage, plan, host, self.get_address)
            steps += self.lower_schedule(schedule, stage.params).steps
        return Program(steps, workspace_bytes)

    def dequantize(
        self, weight: WeightFormat, dtype: torch.dtype, destination: Slot = Slot.OUT
    ) -> Program:
        params = _C.Params(0, weight.n, weight.k, ())
        set_weight(params, weight)
        params.out = create_view(destination, Strided(dtype, weight.k, 1))
        schedule = DequantizeFamily().create_schedule(weight, self.get_processor())
        return self.lower_schedule(schedule, params)

    def get_processor(self) -> Processor:
        return Processor(
            self.isa,
            torch.get_num_threads(),
            self._library_dtypes,
            self._get_workspace_bytes,
            _C.cpu.SUPPORTS_PAIRS[self.isa],
        )

    def lower_schedule(
        self, schedule: Schedule, params: _C.Params, reserved_bytes: int = 0
    ) -> Program:
        """One launch. Workspaces too large for the stack follow `reserved_bytes` in the call's."""
        params.tile_m, params.tile_n, params.tile_k = schedule.tile
        total_bytes = reserved_bytes
        if schedule.workspace_bytes > _C.cpu.STACK_WORKSPACE_BYTES:
            params.workspace = create_buffer(Slot.WORKSPACE, torch.uint8, reserved_bytes)
            total_bytes += schedule.thread_count * schedule.workspace_bytes
        step = create_step(
            _C.Api.HOST,
            self.get_address(schedule.kernel),
            params,
            threads=schedule.thread_count,
            shared_bytes=schedule.workspace_bytes,
        )
        return Program((step,), total_bytes)

    def get_address(self, kernel: KernelKey) -> int:
        """Returns the address of the HostKernel."""
        return self._get_kernel(kernel).address

    def _get_workspace_bytes(self, kernel: KernelKey, tile: Tile) -> int:
        return self._get_kernel(kernel).get_workspace_bytes(*tile)

    def _get_kernel(self, kernel: KernelKey) -> Any:
        if kernel not in self._kernels:
            raise NotImplementedError(
                f"there is no {kernel.family!r} kernel for cpu_decoder={kernel.decoder!r}: "
                "add the decoder to `Decoders` in csrc/cpu/decoders.h, and rebuild"
            )
        return self._kernels[kernel]

    @cached_property
    def _library_dtypes(self) -> frozenset[torch.dtype]:
        capabilities = torch.cpu.get_capabilities()
        native_dtypes = [
            dtype
            for dtype, keys in _NATIVE_DTYPE_CAPABILITIES.items()
            if any(map(capabilities.get, keys))
        ]
        return frozenset([torch.float32, *native_dtypes])

    def _create_epilogue_step(
        self, problem: Problem, partials: _C.View, partial_count: int = 1
    ) -> _C.Step:
        """Adds contiguous partial results and applies the epilogue, with no call workspace."""
        b = Strided(torch.float32, 0, problem.m * problem.n)
        problem = problem._replace(k=partial_count, b=b)
        params = create_params(problem)
        params.a = partials
        schedule = EpilogueFamily().create_schedule(problem, Options(), self.get_processor())
        return self.lower_schedule(schedule, params).steps[0]

    def _lower_split_k(self, problem: Problem, schedule: Schedule) -> Program:
        steps: list[_C.Step] = []
        parts = split_problem(problem, schedule.slice_count)
        partials_bytes = schedule.slice_count * problem.m * problem.n * torch.float32.itemsize
        for part in parts:
            params = create_params(part)
            params.out = create_view(Slot.WORKSPACE, part.out)
            program = self.lower_schedule(schedule, params, partials_bytes)
            steps += program.steps
        partials = create_view(Slot.WORKSPACE, parts[0].out)
        steps.append(self._create_epilogue_step(problem, partials, schedule.slice_count))
        return program._replace(steps=steps)

    def _lower_library(self, problem: Problem) -> Program:
        steps: list[_C.Step] = []
        mode, workspace_bytes = get_library_mode(problem), 0
        dtype = get_library_dtype(problem, mode)
        if isinstance(problem.b, WeightFormat) and problem.k:
            workspace_bytes = problem.n * problem.k * dtype.itemsize
            steps += self.dequantize(problem.b, dtype, Slot.WORKSPACE).steps
        for call in list_library_calls(problem, mode):
            steps.append(call.create_step())
            workspace_bytes = max(workspace_bytes, call.workspace_bytes)
            if call.needs_epilogue:
                product = create_view(call.product.slot, call.product.operand)
                steps.append(self._create_epilogue_step(call.problem, product))
        return Program(steps, workspace_bytes, dtype)
