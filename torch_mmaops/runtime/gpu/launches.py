"""From a GPU plan to its launches. Nothing here compiles or loads.

our kernels    [stage a] -> product -> [split-K reduction, if the slices meet in the workspace]
library        [dequantize b] -> torch's BLAS -> [the reduction kernel, as the epilogue]
"""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

import torch

from torch_mmaops import _C
from torch_mmaops._C import Slot
from torch_mmaops.common import ceil_div, round_up
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.gpu_tiling import GPU_LAYOUTS, RUN, TILE_K
from torch_mmaops.runtime.gpu import sources
from torch_mmaops.runtime.gpu.driver import KernelSource
from torch_mmaops.runtime.library import LibraryCall, get_library_dtype, list_library_calls
from torch_mmaops.runtime.program import create_buffer, create_params, create_view, set_weight
from torch_mmaops.schedule.gpu.schedule import MAX_GRID_YZ, Schedule, Triple
from torch_mmaops.schedule.gpu.targets import Target
from torch_mmaops.schedule.gpu.traits import (
    Access,
    KernelTraits,
    get_kernel_traits,
    get_packed_traits,
)
from torch_mmaops.schedule.library import get_library_mode
from torch_mmaops.schedule.partitioning import partition_problem
from torch_mmaops.schedule.problem import MAX_WORKSPACE_BYTES, Plan, Problem, Strided

_REDUCTION_COLUMNS = 4 * sources.HELPER_THREADS
_STAGED_PER_THREAD = 4 * RUN
_PREFETCH_PER_SLICE = 12  # K blocks. The loads proper wait until these have been issued.
_PREFETCH_L2_DIVISOR = 4  # The running kernel's weights and the next one's must both stay in L2.


class Launch(NamedTuple):
    source: KernelSource | None  # None for a library call.
    params: _C.Params
    workspace_bytes: int = 0
    grid: Triple = (1, 1, 1)
    threads: int = sources.HELPER_THREADS
    shared_bytes: int = 0
    cluster: Triple = (1, 1, 1)
    dependent: bool = False
    library_call: LibraryCall | None = None


def set_group_divisor(params: _C.Params, traits: KernelTraits, block_k: int) -> None:
    """x // spans is ((x * multiplier >> 32) + x) >> shift, for any x below 2^31."""
    spans = traits.group_size // gcd(block_k, traits.group_size) or 2**31
    params.group_shift = shift = (spans - 1).bit_length()
    params.group_multiplier = 2**32 * (2**shift - spans) // spans + 1


def _create_dequantize_launch(
    target: Target, layout: str, traits: KernelTraits, params: _C.Params, n: int, k: int, slot: Slot
) -> Launch:
    set_group_divisor(params, traits, TILE_K)
    params.out = create_view(slot, Strided(traits.dtype, k, 1))
    source = sources.create_dequantize_source(target, layout, traits._replace(batched=False))
    subgroups = sources.DEQUANTIZE_SUBGROUPS
    workgroups = ceil_div(n, GPU_LAYOUTS[layout].tile_n) * ceil_div(k, subgroups * TILE_K)
    workspace_bytes = n * k * traits.dtype.itemsize if slot == Slot.WORKSPACE else 0
    return Launch(
        source, params, workspace_bytes, (workgroups, 1, 1), subgroups * target.subgroup_size
    )


def create_dequantize_launch(target: Target, weight: WeightFormat, dtype: torch.dtype) -> Launch:
    n, k = weight.n, weight.k
    params = _C.Params(1, n, k, ())
    set_weight(params, weight)
    traits = get_packed_traits(
        weight, dtype, Access.GATHERED if weight.act_order else Access.K_MAJOR
    )
    return _create_dequantize_launch(target, weight.layout, traits, params, n, k, Slot.OUT)


def _count_reduction_workgroups(problem: Problem) -> int:
    return problem.batches * problem.m * ceil_div(problem.n, _REDUCTION_COLUMNS)


def _create_reduction_launch(
    target: Target, problem: Problem, params: _C.Params, dependent: bool
) -> Launch:
    source = sources.create_reduction_source(target, get_kernel_traits(problem), dependent)
    grid = (_count_reduction_workgroups(problem), 1, 1)
    return Launch(source, params, grid=grid, dependent=dependent)


def _list_library_launches(target: Target, problem: Problem) -> Iterator[Launch]:
    mode = get_library_mode(problem, target.flushes_subnormals)
    traits = get_kernel_traits(problem)._replace(dtype=get_library_dtype(problem, mode))
    if (traits.scales or traits.b is Access.PACKED) and problem.k:
        layout = problem.b.layout if isinstance(problem.b, WeightFormat) else target.mmas[0].layout
        yield _create_dequantize_launch(
            target, layout, traits, create_params(problem), problem.n, problem.k, Slot.WORKSPACE
        )

    def fits_grid(part: Problem) -> bool:
        return _count_reduction_workgroups(part) <= target.max_workgroups

    for part in partition_problem(problem, fits_grid):
        for call in list_library_calls(part, mode):
            params, (slot, product, _) = create_params(call.problem), call.product
            yield Launch(None, params, call.workspace_bytes, library_call=call)
            if slot == Slot.WORKSPACE:
                params.workspace = create_buffer(slot, product.dtype, product.offset_bytes)
            if call.needs_epilogue:
                yield _create_reduction_launch(target, call.problem, params, dependent=False)


class _Product:
    """Our kernels' launches for a problem that may or may not fit in one."""

    def __init__(self, target: Target, problem: Problem, schedule: Schedule) -> None:
        self.target, self.problem, self.schedule = target, problem, schedule
        self.grid = schedule.get_grid(target, problem)

        # The workspace is [staged activations][partial accumulators].
        self.staged = Strided(problem.a.dtype, round_up(problem.k, TILE_K), 1)
        staged_rows = round_up(problem.m, schedule.staging_box_rows or 1)
        self.staged_elements = staged_rows * self.staged.row * schedule.is_staged(problem)
        self.staged_bytes = self.staged_elements * problem.a.dtype.itemsize
        self.is_deferred = schedule.split > 1 and not schedule.cluster
        partial_bytes = 4 * schedule.split * problem.batches * problem.m * problem.n
        self.workspace_bytes = self.staged_bytes + partial_bytes * self.is_deferred

    def fits_one_launch(self) -> bool:
        workgroups = max(self.grid[0], _count_reduction_workgroups(self.problem) * self.is_deferred)
        fits_grid = workgroups <= self.target.max_workgroups and self.grid[2] <= MAX_GRID_YZ
        return fits_grid and self.workspace_bytes <= MAX_WORKSPACE_BYTES

    def _create_staging_launch(self) -> Launch:
        params, dependent = create_params(self.problem), self.schedule.dependent
        params.out = create_view(Slot.WORKSPACE, self.staged)
        source = sources.create_staging_source(
            self.target, get_kernel_traits(self.problem), self.schedule.staging_box_rows, dependent
        )
        workgroups = ceil_div(self.staged_elements, _STAGED_PER_THREAD * sources.HELPER_THREADS)
        return Launch(source, params, grid=(workgroups, 1, 1), dependent=dependent)

    def _count_prefetch_blocks(self, traits: KernelTraits) -> int:
        problem, schedule = self.problem, self.schedule
        block_bytes = problem.n * schedule.block_k * traits.bits // 8
        by_l2 = self.target.l2_bytes // _PREFETCH_L2_DIVISOR // block_bytes
        by_slices = _PREFETCH_PER_SLICE * schedule.subgroups_k * schedule.split
        return min(by_l2, by_slices, ceil_div(problem.k, schedule.block_k))

    def list_launches(self) -> Iterator[Launch]:
        problem, schedule = self.problem, self.schedule
        traits, params = schedule.get_traits(problem), create_params(problem)
        if self.staged_bytes:
            yield self._create_staging_launch()
            params.a = create_view(Slot.WORKSPACE, self.staged)
        params.split_k = schedule.split
        if self.is_deferred:
            params.workspace = create_buffer(Slot.WORKSPACE, torch.float32, self.staged_bytes)
        if schedule.prefetch:
            params.prefetch_k_blocks = self._count_prefetch_blocks(traits)
        set_group_divisor(params, traits, schedule.block_k)

        has_remainder_k = problem.k % schedule.block_k != 0 and not self.staged_bytes
        yield Launch(
            sources.create_product_source(self.target, schedule, traits, has_remainder_k),
            params,
            self.workspace_bytes,
            self.grid,
            schedule.threads,
            schedule.get_shared_bytes(traits),
            (1, schedule.split if schedule.cluster else 1, 1),
            schedule.dependent,
        )
        if self.is_deferred:
            yield _create_reduction_launch(self.target, problem, params, schedule.dependent)


def list_launches(target: Target, problem: Problem, plan: Plan) -> list[Launch]:
    """In order. The plan may be any that is legal for the problem's traits, whatever its sizes."""
    if plan.schedule is None:
        return list(_list_library_launches(target, problem))
    parts = partition_problem(
        problem, lambda part: _Product(target, part, plan.schedule).fits_one_launch()
    )
    return [x for part in parts for x in _Product(target, part, plan.schedule).list_launches()]


def list_kernel_sources(target: Target, problem: Problem, plan: Plan) -> list[KernelSource]:
    """The distinct kernels that a plan runs, in order."""
    return list(dict.fromkeys(x.source for x in list_launches(target, problem, plan) if x.source))
