"""The base of the GPU's kernel families. An instance of a family is one schedule of its kernel."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import ClassVar, NamedTuple

import torch

from torch_mmaops.common import ceil_div, round_up
from torch_mmaops.layout.gpu_tiling import GPU_LAYOUTS, RUN, TILE_K
from torch_mmaops.schedule.gpu.targets import MmaVariant, Target
from torch_mmaops.schedule.gpu.traits import VECTOR_BYTES, Access, KernelTraits, get_kernel_traits
from torch_mmaops.schedule.problem import MAX_WORKSPACE_BYTES, Problem

TYPE_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
SIMDS = 4  # In a compute unit, on every target.
MAX_SUBGROUPS = 8
MAX_CLUSTER = 8  # The largest that every chip can run.
MAX_GRID_YZ = 65535
RESERVED_SHARED_BYTES = 1024  # For each workgroup, by NVIDIA's driver.
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 32, 128)  # Across workgroups.
_ADDRESS_REGISTERS = 36  # Pointers, counters and constants, as the compilers' reports suggest.
_TABLE_REGISTERS = 16  # Per n tile: selectors, looked-up bytes and a share of the table.
_MIN_SERIAL_SPAN_K = 32  # The compilers keep the partial accumulators of two shorter spans live.

Triple = tuple[int, int, int]
ConfigMember = str | int | Access  # A C++ type, or a constant.


class Slicing(NamedTuple):
    """The slices of k."""

    inside: int  # In one workgroup.
    across: int  # Workgroups that share a tile.


def get_mma_tile(mma: MmaVariant) -> Triple:
    """The m, n and k of one `multiply` of csrc/gpu/mma.h."""
    layout = GPU_LAYOUTS[mma.layout]
    lanes_n, lanes_k = layout.lanes
    return lanes_n if mma.stem else 1, layout.tile_n, lanes_k * RUN


def get_load_rejection_reason(
    access: Access, rows: int, k: int, bits: int, thread_count: int
) -> str | None:
    """Why these threads cannot copy a plain [rows, k] tile to shared memory by vectors."""
    extent = rows if access is Access.MN_MAJOR else k
    load_count, remainder = divmod(extent * bits, 8 * VECTOR_BYTES)
    if access is not Access.PACKED and (remainder or thread_count % load_count):
        return f"the loads of a {extent}-wide tile do not divide over {thread_count} threads"
    return None


@dataclass(frozen=True, kw_only=True)
class Schedule(ABC):
    """Holds no size of a problem, so it can run any with the traits that it is legal for."""

    name: ClassVar[str]  # Of its file and function in csrc/gpu.
    plan_kernel: ClassVar[str]  # What `Plan.kernel` and `Options.kernel` call it.
    fallback_options: ClassVar[tuple[str, ...]]  # Those that select another family.
    is_batch_invariant: ClassVar[bool] = False  # Its slicing must not depend on m.
    has_cluster_reduction: ClassVar[bool] = True
    arch_suffix: ClassVar[str] = ""

    mma: MmaVariant
    tiles_m: int  # The intrinsic's tiles per subgroup.
    tiles_n: int
    block_k: int
    stages: int
    subgroups_m: int = 1
    subgroups_n: int = 1
    subgroups_k: int = 1  # Slices of k inside a workgroup.
    split: int = 1  # Slices of k across workgroups.
    cluster: bool = False  # Those are reduced in distributed shared memory, not in the workspace.
    async_copy: bool = False
    dependent: bool = False
    prefetch: bool = False
    occupancy: int = 1  # NVIDIA: the workgroups per SM that the compiler leaves registers for.
    waves_per_eu: int | None = None

    # The family

    @classmethod
    @abstractmethod
    def list_candidates(
        cls, target: Target, mma: MmaVariant, traits: KernelTraits, rejected: list[str]
    ) -> Iterator["Schedule"]:
        """The tiles worth trying, with k not yet split. No size has a say, so kernels are few."""

    @classmethod
    def list_slicings(
        cls, target: Target, problem: Problem, candidates: Sequence["Schedule"]
    ) -> list[Slicing]:
        return candidates[-1].list_splits(target, problem, 1)

    @classmethod
    def divide_split_k(cls, split_k: int) -> Slicing:
        """The slicing for `Options.split_k`."""
        return Slicing(1, split_k)

    @classmethod
    @abstractmethod
    def reads_directly(cls, access: Access) -> bool:
        """Whether the kernel can load activations with this access by vectors."""

    @classmethod
    def is_staged(cls, problem: Problem) -> bool:
        """Whether the activations are first copied to the workspace, to be read by vectors."""
        traits = get_kernel_traits(problem)
        if cls.reads_directly(traits.a) or traits.b is not Access.PACKED or traits.batched:
            return False
        return 0 < problem.k * traits.dtype.itemsize <= MAX_WORKSPACE_BYTES // 2

    @classmethod
    def get_traits(cls, problem: Problem) -> KernelTraits:
        """The problem's traits as this kernel sees them."""
        traits = get_kernel_traits(problem)
        return traits._replace(a=Access.K_MAJOR) if cls.is_staged(problem) else traits

    # Geometry

    @cached_property
    def tile(self) -> Triple:
        m, n, _ = get_mma_tile(self.mma)
        rows, columns = m * self.tiles_m * self.subgroups_m, n * self.tiles_n * self.subgroups_n
        return rows, columns, self.block_k * self.subgroups_k

    @cached_property
    def lanes(self) -> int:
        return GPU_LAYOUTS[self.mma.layout].intrinsic.lanes

    @property
    def subgroups(self) -> int:
        """Those that multiply."""
        return self.subgroups_m * self.subgroups_n * self.subgroups_k

    @property
    def threads(self) -> int:
        return self.subgroups * self.lanes

    def get_span_k(self, traits: KernelTraits) -> int:
        return gcd(self.block_k, traits.group_size)

    def get_intrinsic(self, traits: KernelTraits) -> str:
        return f"{self.mma.stem}_{TYPE_NAMES[traits.dtype]}" if self.mma.stem else "fma"

    def count_tiles(self, problem: Problem) -> int:
        tile_m, tile_n, _ = self.tile
        return ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n) * problem.batches

    def get_grid(self, target: Target, problem: Problem) -> Triple:
        return self.count_tiles(problem), self.split, 1

    def list_splits(self, target: Target, problem: Problem, inside: int) -> list[Slicing]:
        """Across workgroups only while compute units are idle, and a slice keeps two K blocks."""
        idle_ratio = target.compute_units / self.count_tiles(problem)
        limit = min(2 * idle_ratio, problem.k / (2 * self.block_k * inside))
        return [Slicing(inside, x) for x in _SPLITS if x == 1 or (idle_ratio > 1 and x <= limit)]

    @property
    def staging_box_rows(self) -> int:
        """kBoxRows of csrc/gpu/stage_activations.h."""
        return 0

    def get_sample_shape(self, target: Target) -> Triple:
        """The m, n and k of a whole tile whose every slice wraps around its pipeline."""
        m, n, k = self.tile
        return m, n, round_up(k * self.split * (self.stages + 1), TILE_K)

    # Resources

    def get_weight_stage_bytes(self, traits: KernelTraits) -> int:
        parameters = traits.list_block_parameters(self.block_k) * (traits.b is Access.PACKED)
        return self.tile[1] * (self.block_k * traits.bits // 8 + sum(map(prod, parameters)))

    @abstractmethod
    def get_shared_bytes(self, traits: KernelTraits) -> int:
        """The kernels' static_asserts and the emulator's bounds hold this to their layouts."""

    def get_shared_limit(self, target: Target) -> int:
        """The most shared bytes with which `occupancy` workgroups fit on a compute unit."""
        return (
            target.shared_bytes + RESERVED_SHARED_BYTES
        ) // self.occupancy - RESERVED_SHARED_BYTES

    def count_weight_registers(self, traits: KernelTraits) -> int:
        """What a lane holds of one K block's codes and quantization parameters."""
        _, n, depth = get_mma_tile(self.mma)
        codes = self.tiles_n * n * self.block_k * traits.bits // 32 // self.lanes
        rows = n * depth // RUN // self.lanes
        per_tile = sum(
            (rows if traits.b is not Access.PACKED or itemsize == 4 else 1)
            * (self.block_k // depth if traits.scales_weights else count)
            for itemsize, count in traits.list_block_parameters(self.block_k)
        )
        return codes + self.tiles_n * per_tile

    def count_multiply_registers(self, traits: KernelTraits, pass_count: int = 1) -> int:
        """An estimate for csrc/gpu/accumulator.h: accumulators, decoded weights and addresses."""
        m, n, depth = get_mma_tile(self.mma)
        rows = n * depth // RUN // self.lanes
        per_tile = m * n // self.lanes if self.mma.stem else rows
        scales_accumulators = bool(traits.scales) and not traits.scales_weights
        copies = self.tiles_n * (pass_count + scales_accumulators) + traits.adds_offset
        if scales_accumulators and self.mma.stem and self.get_span_k(traits) < _MIN_SERIAL_SPAN_K:
            copies += self.tiles_n
        count = _ADDRESS_REGISTERS + self.tiles_m * per_tile * copies
        count += self.tiles_n * rows * pass_count * traits.encoding.has_global_scale
        if (
            scales_accumulators and self.mma.stem
        ):  # The compilers decode the parameters of all spans at once.
            later_spans = self.block_k // self.get_span_k(traits) - 1
            count += self.tiles_n * rows * later_spans * (1 + traits.adds_offset)
            if pass_count > 1:  # Passes share each span's masked activations, and their sums.
                shared = (self.get_span_k(traits) < depth) + traits.adds_offset
                count += self.tiles_m * per_tile * later_spans * shared
        if traits.has_table_decoder:
            count += _TABLE_REGISTERS * self.tiles_n + 4 * self.tiles_m
        if not self.mma.stem:  # Widened weights, of which the compilers keep two runs live.
            count += (self.tiles_n * rows + 1) * RUN * (3 if traits.scales else 1)
        elif traits.scales:
            count += self.tiles_n * rows * RUN // 2
        if self.mma.stem and "rdna3" in self.mma.stem:  # Its operands are twice as large.
            count += 2 * RUN * (self.tiles_m + self.tiles_n)
        return count + 2 * RUN * traits.adds_offset

    @abstractmethod
    def estimate_registers(self, traits: KernelTraits) -> int:
        """Per lane. The compile tests check that it keeps kernels from spilling."""

    def get_register_limit(self, target: Target) -> int:
        return target.max_registers

    def get_occupancy(self, target: Target, traits: KernelTraits, registers: int = 0) -> int:
        """Workgroups that one compute unit holds at a time."""
        registers = round_up(registers or self.estimate_registers(traits), target.register_granule)
        per_simd = min(target.simd_registers // registers, target.simd_subgroups)
        by_shared = target.unit_shared_bytes // self.get_shared_bytes(traits)
        return max(self.occupancy, min(SIMDS * per_simd // self.subgroups, by_shared))

    # Legality, cost and source

    @abstractmethod
    def get_family_rejection_reason(self, target: Target, traits: KernelTraits) -> str | None:
        """The part of `get_rejection_reason` that is this family's own."""

    def get_rejection_reason(self, target: Target, traits: KernelTraits) -> str | None:
        """Why this schedule cannot run problems with these traits, or None if it is legal."""
        _, n, depth = get_mma_tile(self.mma)
        block_k = self.block_k
        if TILE_K % block_k or block_k % depth:
            return f"block_k={block_k} must divide {TILE_K}, and be a multiple of {depth}"
        if block_k < traits.min_block_k:
            return f"bits={traits.bits} is stored as bit planes, which require block_k={TILE_K}"
        container_bits = n * block_k * traits.encoding.element.container_bits
        if traits.b is Access.PACKED and container_bits % (8 * VECTOR_BYTES * self.lanes):
            return f"block_k={block_k} does not give each lane whole vectors"
        if self.split > (limit := MAX_CLUSTER if self.cluster else MAX_GRID_YZ):
            return f"split={self.split} exceeds a launch's limit of {limit}"
        if self.cluster and not self.has_cluster_reduction:
            return f"{self.name} has no cluster reduction"
        if self.async_copy and not target.async_copy:
            return f"{target.name} has no async copies"
        if reason := self.get_family_rejection_reason(target, traits):
            return reason
        if (shared_bytes := self.get_shared_bytes(traits)) > (
            limit := self.get_shared_limit(target)
        ):
            return f"shared_bytes={shared_bytes} exceeds the limit of {limit}"
        if (registers := self.estimate_registers(traits)) > (
            limit := self.get_register_limit(target)
        ):
            return f"about {registers} registers exceed the limit of {limit}"
        return None

    @abstractmethod
    def estimate_us(self, target: Target, traits: KernelTraits, problem: Problem) -> float:
        """The cost model's time."""

    @abstractmethod
    def get_config(self, traits: KernelTraits, has_remainder_k: bool) -> dict[str, ConfigMember]:
        """The members of the kernel's Config that its own file lists."""

    def __str__(self) -> str:
        return (
            f"{self.name} {'x'.join(map(str, self.tile))} on {self.mma.stem or 'fma'}, "
            f"{self.subgroups_m}x{self.subgroups_n}x{self.subgroups_k} subgroups, "
            f"{self.stages} stages, split {self.split}{' in a cluster' * self.cluster}"
        )
