"""The back end that tries each kernel on its device before a user's result depends on it.

The check runs on small random problems, against float64 on the CPU. A pass is kept in the kernel
cache, under the kernel's and the device's names; a failure is not.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_mmaops._C import Slot
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.runtime.check.accuracy import compute_relative_error, get_tolerance
from torch_mmaops.runtime.check.expert_samples import (
    compute_expert_reference,
    create_sample_expert_problem,
)
from torch_mmaops.runtime.check.samples import (
    RandomOperands,
    create_sample_problems,
    create_sample_weight,
)
from torch_mmaops.runtime.direct_launch import run_program
from torch_mmaops.runtime.gpu.backend import GpuBackend
from torch_mmaops.runtime.gpu.cache import load_or_build
from torch_mmaops.runtime.gpu.driver import KernelSource
from torch_mmaops.runtime.gpu.experts import list_expert_launches
from torch_mmaops.runtime.gpu.launches import Launch, create_dequantize_launch, list_launches
from torch_mmaops.runtime.library import LibraryCall
from torch_mmaops.runtime.program import Program
from torch_mmaops.schedule.experts import ExpertPlan, ExpertProblem
from torch_mmaops.schedule.gpu.schedule import MAX_CLUSTER
from torch_mmaops.schedule.problem import Plan, Problem, Strided

# Over the tolerance. A fault is gross, and a false alarm would stop a program that works.
_MARGIN = 2


class KernelCheckError(RuntimeError):
    """A kernel failed its check on this device, or could not be checked."""


class _Sample(NamedTuple):
    launches: Sequence[Launch]
    tensors: dict[Slot, Tensor]  # The inputs, on the CPU.
    expected: Tensor
    dtype: torch.dtype  # Of the result.
    tolerance: float


def _format_alternatives(plan: Plan) -> str:
    """The options that avoid this plan's kernels."""
    schedule = plan.schedule
    choices = list(schedule.fallback_options if schedule else ["kernel='gemm'"])
    if schedule and (schedule.dependent or schedule.cluster):
        choices.append("nvidia=NvidiaOptions(dependent_launch=False, cluster_split_k=False)")
    return " or ".join(f"Options({choice})" for choice in choices)


def _run_library_call(call: LibraryCall, tensors: dict[Slot, Tensor]) -> None:
    """Multiplies on the CPU: what is under test is our kernels before and after the library."""
    *addends, a, b, product = (
        tensors[x.slot]
        .view(x.operand.dtype)
        .as_strided(x.shape, x.strides, x.operand.offset_bytes // x.operand.dtype.itemsize)
        for x in call.operands
    )
    product.copy_(sum((x.cpu().double() for x in addends), a.cpu().double() @ b.cpu().double()))


@dataclass(frozen=True)
class CheckedBackend(GpuBackend):
    device: torch.device
    fingerprint: Callable[[KernelSource], Sequence[str]]  # All that a kernel's pass depends on.
    _passed: set[KernelSource] = field(default_factory=set, compare=False)

    def lower(self, problem: Problem, plan: Plan) -> Program:
        sequence = list_launches(self.target, problem, plan)
        if not self._has_passed(sequence):
            advice = f"To select another kernel, pass options={_format_alternatives(plan)}."
            self._require_pass(sequence, partial(self._list_product_samples, problem, plan), advice)
        return self.create_program(sequence)

    def lower_experts(self, problem: ExpertProblem, plan: ExpertPlan) -> Program:
        sequence = list_expert_launches(self.target, problem, plan)
        if not self._has_passed(sequence):
            advice = f"To select other kernels, pass options={_format_alternatives(plan.first)}."
            self._require_pass(sequence, partial(self._list_expert_samples, problem, plan), advice)
        return self.create_program(sequence)

    def dequantize(self, weight: WeightFormat, dtype: torch.dtype) -> Program:
        sequence = [create_dequantize_launch(self.target, weight, dtype)]
        if not self._has_passed(sequence):
            advice = (
                "To do without it, multiply by weight.dequantize(), which runs no kernel of ours."
            )
            self._require_pass(sequence, partial(self._list_weight_samples, weight, dtype), advice)
        return self.create_program(sequence)

    def is_capturing(self) -> bool:
        with self._select_device():
            return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _select_device(self) -> torch.cuda.device:
        return torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)

    def _has_passed(self, sequence: Sequence[Launch]) -> bool:
        return all(x.source is None or x.source in self._passed for x in sequence)

    def _list_product_samples(self, problem: Problem, plan: Plan) -> Iterator[_Sample]:
        if plan.schedule:  # The number of slices is no part of a kernel.
            schedule = replace(plan.schedule, split=min(plan.schedule.split, MAX_CLUSTER))
            plan = replace(plan, schedule=schedule)
        is_dense = isinstance(problem.b, Strided) and not problem.has_plain_codes
        limit = get_tolerance(problem.a.dtype, quantized=not is_dense)
        for small in create_sample_problems(self.target, problem, plan):
            operands = RandomOperands()
            expected = operands.compute_reference(small)
            # With few compute units, a workgroup that can take several tiles does.
            sequence = list_launches(replace(self.target, compute_units=1), small, plan)
            yield _Sample(sequence, operands.tensors, expected, small.out.dtype, limit)

    def _list_expert_samples(self, problem: ExpertProblem, plan: ExpertPlan) -> Iterator[_Sample]:
        small, operands = create_sample_expert_problem(problem, plan), RandomOperands()
        expected = compute_expert_reference(small, operands)
        sequence, tolerance = (
            list_expert_launches(self.target, small, plan),
            get_tolerance(small.x.dtype, True),
        )
        yield _Sample(sequence, operands.tensors, expected, small.out_dtype, tolerance)

    def _list_weight_samples(self, weight: WeightFormat, dtype: torch.dtype) -> Iterator[_Sample]:
        for n, k in ((69, 677), (64, 640)):
            small, operands = create_sample_weight(weight, n, k), RandomOperands()
            expected = operands.create_packed(small)
            sequence = [create_dequantize_launch(self.target, small, dtype)]
            yield _Sample(sequence, operands.tensors, expected, dtype, get_tolerance(dtype, True))

    def _run_sample(self, sample: _Sample) -> Tensor:
        workspace_bytes = max(launch.workspace_bytes for launch in sample.launches)
        poisoned = {
            Slot.OUT: torch.full_like(sample.expected, torch.nan, dtype=sample.dtype).contiguous(),
            Slot.WORKSPACE: torch.full(
                [workspace_bytes + -workspace_bytes % 4], 255, dtype=torch.uint8
            ),
        }
        tensors = {slot: x.to(self.device) for slot, x in (sample.tensors | poisoned).items()}
        for launch in sample.launches:
            if launch.source:
                run_program(self.create_program([launch]), tensors)
            elif launch.library_call:
                _run_library_call(launch.library_call, tensors)
        return tensors[Slot.OUT].cpu()

    def _find_fault(self, samples: Callable[[], Iterator[_Sample]]) -> str | None:
        with self._select_device():
            for sample in samples():
                try:
                    error = compute_relative_error(self._run_sample(sample), sample.expected)
                except RuntimeError as failure:
                    return str(failure).strip()
                if not error <= _MARGIN * sample.tolerance:
                    return (
                        f"relative_error={error:.2g} exceeds {_MARGIN} * "
                        f"tolerance={sample.tolerance:g} for dtype={sample.dtype}"
                    )
        return None

    def _require_pass(
        self, sequence: Sequence[Launch], samples: Callable[[], Iterator[_Sample]], advice: str
    ) -> None:
        sources = list(dict.fromkeys(launch.source for launch in sequence if launch.source))
        subject = f"{' with '.join(source.name for source in sources)} on {self.name}"

        @cache
        def check() -> bytes:
            if self.is_capturing():
                raise KernelCheckError(
                    f"{subject} has yet to be checked, which cannot be done during graph capture: "
                    "warm up by making the same call once before the capture"
                )
            # A new thread has none of the caller's autocast, dispatch modes, transforms or stream.
            with ThreadPoolExecutor(len(sequence)) as pool:
                list(pool.map(lambda launch: self.create_program([launch]), sequence))
                fault = pool.submit(self._find_fault, samples).result()
            if fault:
                raise KernelCheckError(
                    f"{subject} failed its first-use check: {fault}. {advice} Please report this "
                    "with the output of `python -m torch_mmaops check`."
                )
            return b"passed"

        for source in sources:
            load_or_build(f"{source.name}-checked", self.fingerprint(source), check)
            self._passed.add(source)
