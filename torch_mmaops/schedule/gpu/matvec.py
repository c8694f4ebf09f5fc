"""The decode kernel, csrc/gpu/matvec.h."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch

from torch_mmaops.common import ceil_div, round_up
from torch_mmaops.schedule.gpu.cost import Workload, estimate_workload_us
from torch_mmaops.schedule.gpu.reduction import size_reduction
from torch_mmaops.schedule.gpu.schedule import (
    MAX_SUBGROUPS,
    ConfigMember,
    Schedule,
    Slicing,
    Triple,
    get_load_rejection_reason,
    get_mma_tile,
)
from torch_mmaops.schedule.gpu.targets import MmaVariant, Target
from torch_mmaops.schedule.gpu.traits import VECTOR_BYTES, Access, KernelTraits
from torch_mmaops.schedule.problem import Problem

_IN_FLIGHT_REGISTERS = 80  # Leaves a lane near 128 in all, and a SIMD four subgroups.
_MAX_STAGES = 6
_HALF_SM_REGISTERS = 144  # The largest estimate that compiles to 128 registers with no spill.
_PASS_COUNTS = (1, 4)


def _is_vectorized(traits: KernelTraits) -> bool:
    """Whether both operands load by vectors. Single elements cannot be held for a later K block."""
    return traits.a is Access.K_MAJOR and traits.b is not Access.STRIDED


def _allows_passes(traits: KernelTraits) -> bool:
    return traits.b is Access.PACKED and not traits.batched


def count_inside_slices(target: Target, problem: Problem, columns: int) -> int:
    """Slices of k inside a workgroup of this many columns. m is dynamic, so it has no say."""
    lanes, k = target.subgroup_size, problem.k
    # Sized as a sum of float32, four to a thread, on a length that has no awkward factors.
    step, limit = 4 * lanes, MAX_SUBGROUPS * 4 * lanes
    length = (
        round_up(k, limit) if k > limit else step << (ceil_div(max(k, 1), step) - 1).bit_length()
    )
    sized = size_reduction(
        [problem.batches, None, ceil_div(problem.n, columns)],
        [length],
        bits=32,
        subgroup_size=lanes,
        max_threads=MAX_SUBGROUPS * lanes,
        enough_workgroups=2 * target.compute_units,
    )
    assert sized, "the length is whole subgroups"
    return sized.threads // lanes


@dataclass(frozen=True, kw_only=True)
class MatvecSchedule(Schedule):
    name = plan_kernel = "matvec"
    fallback_options = ("kernel='gemm'", "kernel='library'")
    is_batch_invariant = True

    passes: int = 1  # The most tiles along n that share one load of the activations.
    activation_stages: int = 2  # With async copies: the K blocks of activations in registers.

    @classmethod
    def list_candidates(
        cls, target: Target, mma: MmaVariant, traits: KernelTraits, rejected: list[str]
    ) -> Iterator[Schedule]:
        m, n, depth = get_mma_tile(mma)
        block_k = 4 * depth if traits.scales else 32 if traits.dtype == torch.float32 else 64
        block_k = max(block_k, traits.min_block_k)
        tile_counts_m = {1: (1, 4), 8: (1, 2)}.get(m, (1,))
        tile_counts_n = (1, 2) if _is_vectorized(traits) and n < 32 else (1,)
        has_passes = (
            target.async_copy and mma.stem and _is_vectorized(traits) and _allows_passes(traits)
        )
        for tiles_m, tiles_n, passes in product(
            tile_counts_m, tile_counts_n, _PASS_COUNTS if has_passes else (1,)
        ):
            schedule = cls(
                mma=mma, tiles_m=tiles_m, tiles_n=tiles_n, block_k=block_k, stages=1, passes=passes
            )
            yield schedule._fit_resources(target, traits) if _is_vectorized(traits) else schedule

    def _fit_resources(self, target: Target, traits: KernelTraits) -> "MatvecSchedule":
        """With as many stages as fit beside the other workgroups that a compute unit holds."""
        if not target.async_copy:
            per_stage = self.count_weight_registers(traits) + self._count_activation_registers()
            count = min(_IN_FLIGHT_REGISTERS // per_stage, 4) if self.mma.stem else 2
            return replace(self, stages=max(count, 2))
        count = target.shared_bytes // 3 // MAX_SUBGROUPS // self._get_stage_bytes(traits)
        schedule = replace(self, stages=min(max(count, 2), _MAX_STAGES), async_copy=True)
        if not self.mma.stem or traits.batched or traits.adds_offset:
            return schedule
        # Half an SM leaves the other half for the next kernel to start in.
        for activation_stages in (2, 1):
            half = replace(schedule, activation_stages=activation_stages, occupancy=2)
            if not replace(half, subgroups_k=MAX_SUBGROUPS).get_rejection_reason(target, traits):
                return half
        return schedule

    @classmethod
    def list_slicings(
        cls, target: Target, problem: Problem, candidates: Sequence[Schedule]
    ) -> list[Slicing]:
        smallest = candidates[0]
        inside = count_inside_slices(target, problem, smallest.tile[1])
        return smallest.list_splits(target, problem, inside)

    @classmethod
    def divide_split_k(cls, split_k: int) -> Slicing:
        inside = max(x for x in range(1, MAX_SUBGROUPS + 1) if split_k % x == 0)
        return Slicing(inside, split_k // inside)

    @classmethod
    def reads_directly(cls, access: Access) -> bool:
        return access is Access.K_MAJOR

    @classmethod
    def get_traits(cls, problem: Problem) -> KernelTraits:
        """It reads along k, whatever the strides."""
        traits = super().get_traits(problem)
        a, b = (Access.STRIDED if x is Access.MN_MAJOR else x for x in (traits.a, traits.b))
        return traits._replace(a=a, b=b)

    def get_grid(self, target: Target, problem: Problem) -> Triple:
        tiles_n = ceil_div(problem.n, self.tile[1]) * problem.batches
        # Passes take the place of later waves, and never leave a compute unit short of subgroups.
        wave_size = target.compute_units * self.occupancy * (MAX_SUBGROUPS // self.subgroups_k)
        balanced = round_up(ceil_div(tiles_n, self.passes), wave_size)
        return min(tiles_n, balanced), self.split, ceil_div(problem.m, self.tile[0])

    def get_sample_shape(self, target: Target) -> Triple:
        m, n, k = super().get_sample_shape(target)
        return m, n * (2 * self.passes - 1), k

    def _get_stage_bytes(self, traits: KernelTraits) -> int:
        return round_up(self.get_weight_stage_bytes(traits), 128)

    def _get_slice_bytes(self, traits: KernelTraits) -> int:
        """A subgroup's pipeline, through whose memory its rows of accumulators then leave."""
        m, n, _ = self.tile
        pipeline_bytes = self.stages * self._get_stage_bytes(traits) * self.async_copy
        return round_up(max(pipeline_bytes, m * (4 * n * self.passes + VECTOR_BYTES)), 128)

    def get_shared_bytes(self, traits: KernelTraits) -> int:
        return self.subgroups_k * self._get_slice_bytes(traits)

    def _count_activation_registers(self) -> int:
        m, _, depth = get_mma_tile(self.mma)
        return self.tiles_m * self.block_k // depth * 4 if m > 1 else 0

    def estimate_registers(self, traits: KernelTraits) -> int:
        count = self.count_multiply_registers(traits, self.passes)
        weights, activations = (
            self.count_weight_registers(traits),
            self._count_activation_registers(),
        )
        if self.async_copy:
            return count + weights + self.activation_stages * activations
        return count + self.stages * (weights + activations)

    def get_register_limit(self, target: Target) -> int:
        return _HALF_SM_REGISTERS if self.occupancy > 1 else target.max_registers

    def get_family_rejection_reason(self, target: Target, traits: KernelTraits) -> str | None:
        if self.subgroups > MAX_SUBGROUPS or self.subgroups != self.subgroups_k:
            return f"matvec requires at most {MAX_SUBGROUPS} subgroups, all along k"
        if self.passes > 1 and (self.cluster or not (self.async_copy and _allows_passes(traits))):
            return "passes > 1 requires async copies, a packed b, no batch loops and no cluster"
        if not self.async_copy:
            return None
        if not _is_vectorized(traits):
            return "async copies require operands that are whole, aligned vectors"
        return get_load_rejection_reason(
            traits.b, self.tile[1], self.block_k, traits.bits, self.lanes
        )

    def estimate_us(self, target: Target, traits: KernelTraits, problem: Problem) -> float:
        x, y, z = self.get_grid(target, problem)
        passes = ceil_div(self.count_tiles(problem), x * z)
        workload = Workload(x * y * z, passes, self.stages, True)
        return estimate_workload_us(self, workload, target, traits, problem)

    def get_config(self, traits: KernelTraits, has_remainder_k: bool) -> dict[str, ConfigMember]:
        return {
            "kMatrixLoads": False,
            "kLoaders": self.lanes,
            "kHasRemainderK": has_remainder_k,
            "kSliceBytes": self._get_slice_bytes(traits),
            "kPasses": self.passes,
            "kActivationStages": self.activation_stages,
            "kThreads": MAX_SUBGROUPS * self.lanes,  # The number of slices is left to the launch.
        }

    def __str__(self) -> str:
        return super().__str__() + f", {self.passes} passes" * (self.passes > 1)
