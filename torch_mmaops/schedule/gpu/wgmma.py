"""Hopper's warpgroup GEMM, csrc/gpu/wgmma.h."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch

from torch_mmaops.common import ceil_div, round_up
from torch_mmaops.layout.gpu_tiling import TILE_K
from torch_mmaops.schedule.gpu.cost import estimate_memory_us, estimate_workspace_reduction_us
from torch_mmaops.schedule.gpu.schedule import (
    TYPE_NAMES,
    ConfigMember,
    Schedule,
    Slicing,
    Triple,
    get_load_rejection_reason,
)
from torch_mmaops.schedule.gpu.targets import MmaVariant, Target
from torch_mmaops.schedule.gpu.traits import Access, KernelTraits, get_kernel_traits
from torch_mmaops.schedule.problem import DECODE_ROWS, MAX_WORKSPACE_BYTES, Problem

WIDTHS = (32, 64, 128)  # The N of m64nNk16 that csrc/gpu/arch/hopper.h spells out.
_BOX_K = 64  # 128 bytes, the width of wgmma's widest swizzle.
_WARPGROUP_THREADS = 128
_CONSUMER_WARPS = 8
_CONSUMER_REGISTERS = 224
_MAX_WEIGHT_LOADS = 8  # Per producer thread and stage. Each takes a pointer, of 56 registers.
_MAX_STAGES = 6
_BARRIER_BYTES = 16  # A stage's two.
_MIN_DEFAULT_WEIGHTS = 4096 * 4096  # The smallest layer on which it was timed against mma.sync.

# The cost model, fitted to the times in tests/schedule/test_wgmma_cost.py. Those are all of one
# n tile per warp, so the decoder's share of a K block is taken from its instruction count.
_FIXED_US = 3.1
_WAIT_CLOCKS = 190  # Per K block.
_DECODE_CLOCKS = 260  # Per K block and n tile.
_ROW_CLOCKS = 9.7  # Per K block, n tile and row. The tensor cores' peak rate is 8.
_EPILOGUE_CLOCKS = 18  # Per n tile and row.


def _get_traits_rejection_reason(traits: KernelTraits) -> str | None:
    if traits.dtype == torch.float32 or traits.batched:
        return "wgmma takes one 16-bit product, with no batch loops"
    if traits.adds_offset:
        return "wgmma has no registers left for offsets or fractional zero points"
    has_short_groups = traits.group_size % 32 and not traits.scales_weights
    if traits.has_table_decoder or traits.min_block_k > 1 or has_short_groups:
        return (
            "wgmma takes NVFP4, and 4 or 8-bit integers and floats in groups of 32n, "
            f"got '{traits.encoding}'"
        )
    if traits.b is Access.STRIDED:
        return "wgmma's async copies need b in whole, aligned vectors"
    return None


@dataclass(frozen=True, kw_only=True)
class WgmmaSchedule(Schedule):
    """`subgroups_n` counts the consumer warps."""

    name, plan_kernel, arch_suffix = "wgmma", "gemm", "a"
    fallback_options = ("nvidia=NvidiaOptions(wgmma=False)",)
    has_cluster_reduction = False

    @classmethod
    def is_default(cls, problem: Problem) -> bool:
        """Whether it is known to beat mma.sync. A small layer may not repay the staging launch."""
        is_packed_codes = problem.encoding.is_quantized and not problem.has_plain_codes
        is_large = problem.m > DECODE_ROWS and problem.n * problem.k >= _MIN_DEFAULT_WEIGHTS
        return is_packed_codes and is_large

    @classmethod
    def get_problem_rejection_reason(cls, problem: Problem) -> str | None:
        """Why no schedule of this family can run the problem."""
        if 2 * WIDTHS[-1] * round_up(problem.k, TILE_K) > MAX_WORKSPACE_BYTES // 2:
            return "wgmma's copy of the activations would not fit in the workspace"
        if max(problem.m, problem.n) >= 2**31:
            return "wgmma counts rows and columns in 32 bits"
        return _get_traits_rejection_reason(get_kernel_traits(problem))

    @classmethod
    def list_candidates(
        cls, target: Target, mma: MmaVariant, traits: KernelTraits, rejected: list[str]
    ) -> Iterator[Schedule]:
        for rows, tiles_n in product(WIDTHS, (1, 2)):
            schedule = cls(
                mma=mma,
                tiles_m=rows // 8,
                tiles_n=tiles_n,
                block_k=TILE_K if traits.scales else _BOX_K,
                stages=1,
                subgroups_n=_CONSUMER_WARPS,
                async_copy=True,
            )
            stage_count = target.shared_bytes // schedule.get_shared_bytes(traits)
            yield replace(schedule, stages=min(stage_count, _MAX_STAGES))

    @classmethod
    def list_slicings(
        cls, target: Target, problem: Problem, candidates: Sequence[Schedule]
    ) -> list[Slicing]:
        """Workgroups are persistent, so a split can also fill the last of several waves."""
        block_count = ceil_div(problem.k, candidates[0].block_k)
        return [Slicing(1, x) for x in range(1, 9) if x == 1 or 2 * x <= block_count]

    @classmethod
    def reads_directly(cls, access: Access) -> bool:
        return False

    @classmethod
    def is_staged(cls, problem: Problem) -> bool:
        return True

    @property
    def staging_box_rows(self) -> int:
        return self.tile[0]

    @property
    def threads(self) -> int:
        return self.subgroups * self.lanes + _WARPGROUP_THREADS

    def get_intrinsic(self, traits: KernelTraits) -> str:
        return f"wgmma_m64n{self.tile[0]}k16_{TYPE_NAMES[traits.dtype]}"

    def get_grid(self, target: Target, problem: Problem) -> Triple:
        persistent_count = max(1, target.compute_units // self.split)
        return min(self.count_tiles(problem), persistent_count), self.split, 1

    def get_shared_bytes(self, traits: KernelTraits) -> int:
        weight_bytes = round_up(self.get_weight_stage_bytes(traits), 128)
        return self.stages * (2 * self.tile[0] * self.block_k + weight_bytes + _BARRIER_BYTES)

    def estimate_registers(self, traits: KernelTraits) -> int:
        """A consumer's addresses, accumulators, units, decoded fragments and codes."""
        step_k = self.block_k if traits.scales_weights else self.get_span_k(traits)
        fragments = min(2 * step_k, self.tiles_n * self.block_k) // 4
        codes = self.count_weight_registers(traits)
        return 8 + self.tiles_n * (4 * self.tiles_m + 2) + fragments + codes

    def get_register_limit(self, target: Target) -> int:
        return _CONSUMER_REGISTERS

    def get_occupancy(self, target: Target, traits: KernelTraits, registers: int = 0) -> int:
        return 1

    def get_family_rejection_reason(self, target: Target, traits: KernelTraits) -> str | None:
        rows, columns, block_k = self.tile
        if rows not in WIDTHS or self.subgroups_n != _CONSUMER_WARPS or self.tiles_n > 2:
            return f"wgmma requires rows in {WIDTHS}, {_CONSUMER_WARPS} warps and tiles_n <= 2"
        if block_k < _BOX_K or self.stages < 2 or not self.async_copy:
            return f"wgmma requires block_k >= {_BOX_K}, stages >= 2 and async copies"
        load_count = columns * block_k * traits.bits // 128 // _WARPGROUP_THREADS
        if self.tiles_n > 1 and (load_count > _MAX_WEIGHT_LOADS or traits.b is not Access.PACKED):
            return f"tiles_n=2 requires a packed b, and at most {_MAX_WEIGHT_LOADS} loads a thread"
        load_reason = get_load_rejection_reason(
            traits.b, columns, block_k, traits.bits, _WARPGROUP_THREADS
        )
        return _get_traits_rejection_reason(traits) or load_reason

    def estimate_us(self, target: Target, traits: KernelTraits, problem: Problem) -> float:
        rows, _, block_k = self.tile
        wave_count = ceil_div(self.count_tiles(problem), self.get_grid(target, problem)[0])
        block_count = ceil_div(problem.k, block_k * self.split)
        step_clocks = _DECODE_CLOCKS * bool(traits.scales) + _ROW_CLOCKS * rows
        block_clocks = _WAIT_CLOCKS + self.tiles_n * step_clocks * block_k / TILE_K
        tile_clocks = block_count * block_clocks + self.tiles_n * rows * _EPILOGUE_CLOCKS
        compute_us = wave_count * tile_clocks / target.clock_mhz
        total = _FIXED_US + max(compute_us, estimate_memory_us(target, traits, problem))
        if self.split > 1:
            total += estimate_workspace_reduction_us(target, problem, self.split)
        return total

    def get_config(self, traits: KernelTraits, has_remainder_k: bool) -> dict[str, ConfigMember]:
        return {
            "kMatrixLoads": False,
            "kLoaders": _WARPGROUP_THREADS,
            "kSubgroupsM": self.subgroups_m,
            "kSubgroupsN": self.subgroups_n,
            "kSharedBytes": self.get_shared_bytes(traits),
            "kRescales": bool(traits.group_size) and not traits.scales_weights,
            "kThreads": self.threads,
        }
