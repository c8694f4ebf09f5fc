"""The GPU back end: a target's planner over any driver, be it CUDA's, HIP's or the emulator's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.runtime.gpu.driver import Driver
from torch_mmaops.runtime.gpu.experts import list_expert_launches
from torch_mmaops.runtime.gpu.launches import Launch, create_dequantize_launch, list_launches
from torch_mmaops.runtime.program import Program, create_step
from torch_mmaops.schedule.experts import ExpertPlan, ExpertProblem
from torch_mmaops.schedule.gpu.experts import plan_experts
from torch_mmaops.schedule.gpu.planner import get_allowed_mmas, plan_gpu
from torch_mmaops.schedule.gpu.targets import Target
from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import Plan, Problem


@dataclass(frozen=True)
class GpuBackend:
    target: Target
    driver: Driver

    @property
    def name(self) -> str:
        return self.target.name

    def select_layout(self, dtype: torch.dtype, bits: int | None, options: Options) -> str:
        return get_allowed_mmas(self.target, options)[0].layout

    def can_read(self, weight: WeightFormat) -> bool:
        return any(mma.layout == weight.layout for mma in self.target.mmas)

    def plan(self, problem: Problem, options: Options) -> Plan:
        return plan_gpu(self.target, problem, options)

    def lower(self, problem: Problem, plan: Plan) -> Program:
        return self.create_program(list_launches(self.target, problem, plan))

    def plan_experts(self, problem: ExpertProblem, options: Options) -> ExpertPlan:
        return plan_experts(self.target, problem, options)

    def lower_experts(self, problem: ExpertProblem, plan: ExpertPlan) -> Program:
        return self.create_program(list_expert_launches(self.target, problem, plan))

    def dequantize(self, weight: WeightFormat, dtype: torch.dtype) -> Program:
        return self.create_program([create_dequantize_launch(self.target, weight, dtype)])

    def create_program(self, sequence: Sequence[Launch]) -> Program:
        """Compiles and loads the launches' kernels."""
        steps, workspace_dtype = [], torch.uint8
        for launch in sequence:
            if call := launch.library_call:
                steps.append(call.create_step())
                workspace_dtype = call.product.operand.dtype
                continue
            assert launch.source
            function = self.driver.load(launch.source, launch.shared_bytes)
            geometry = (
                launch.grid,
                launch.threads,
                launch.shared_bytes,
                launch.cluster,
                launch.dependent,
            )
            steps.append(create_step(self.driver.api, function, launch.params, *geometry))
        return Program(steps, max(launch.workspace_bytes for launch in sequence), workspace_dtype)
