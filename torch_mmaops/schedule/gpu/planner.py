"""The GPU planner: choose a kernel family, list its legal schedules, and take the cheapest."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.schedule.gpu.gemm import GemmSchedule
from torch_mmaops.schedule.gpu.matvec import MatvecSchedule
from torch_mmaops.schedule.gpu.schedule import MAX_CLUSTER, MAX_GRID_YZ, Schedule, Slicing
from torch_mmaops.schedule.gpu.targets import MmaVariant, Target
from torch_mmaops.schedule.gpu.traits import Access, KernelTraits, get_kernel_traits
from torch_mmaops.schedule.gpu.wgmma import WgmmaSchedule
from torch_mmaops.schedule.library import create_library_plan, get_library_rejection_reason
from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import DECODE_ROWS, MAX_WORKSPACE_BYTES, Plan, Problem, Strided

Family = type[Schedule]


class Candidate(NamedTuple):
    cost_us: float
    plan: Plan


class Tiles(NamedTuple):
    schedules: tuple[Schedule, ...]  # Legal, with k not yet split.
    rejected: tuple[str, ...]


def get_allowed_mmas(target: Target, options: Options) -> tuple[MmaVariant, ...]:
    """The target's variants that the options leave. An option that it lacks is an error."""
    if not target.is_amd:
        for name, value in vars(options.nvidia).items():
            if value and not (target.wgmma if name == "wgmma" else target.dependent_launch):
                required = "sm_90" if name == "wgmma" else "sm_90 or later"
                raise ValueError(
                    f"{name}=True needs {required}, got {target.name}; pass None or False"
                )
        if options.nvidia.prefetch and options.nvidia.dependent_launch is False:
            raise ValueError("prefetch=True needs dependent_launch, got dependent_launch=False")
        return target.mmas

    size, waves = options.amd.matrix_instr_nonkdim, options.amd.waves_per_eu
    if waves and waves > target.simd_subgroups:
        raise ValueError(
            f"waves_per_eu must be at most {target.simd_subgroups} on {target.name}, got {waves}"
        )
    mmas = tuple(mma for mma in target.mmas if not size or f"_{size}x" in (mma.stem or ""))
    if not mmas:
        raise ValueError(
            f"matrix_instr_nonkdim={size} needs a {size}x{size} MFMA, which {target.name} does not "
            "have; pass None"
        )
    return mmas


def _select_mmas(target: Target, problem: Problem, options: Options) -> tuple[MmaVariant, ...]:
    mmas = get_allowed_mmas(target, options)
    if isinstance(problem.b, WeightFormat):
        mmas = tuple(mma for mma in mmas if mma.layout == problem.b.layout)
        if not mmas:
            raise ValueError(
                f"b (the weight) is packed in the layout {problem.b.layout!r}, which "
                f"matrix_instr_nonkdim={options.amd.matrix_instr_nonkdim} cannot read; repack it "
                "with mmaops.pack(weight, options=options)"
            )
    if problem.a.dtype == torch.float32:
        return (MmaVariant(mmas[0].layout, None),)
    return mmas[:1] if options.batch_invariant or problem.m <= DECODE_ROWS else mmas


def _choose_family(target: Target, problem: Problem, options: Options) -> tuple[Family, str]:
    """One of our kernel families, and why."""
    if options.kernel == "matvec":
        return MatvecSchedule, "kernel='matvec' was requested"
    if options.batch_invariant:
        return GemmSchedule, "batch_invariant: one kernel and one split of k serve every m"
    if not options.kernel and problem.m <= DECODE_ROWS:
        if isinstance(problem.b, Strided) and problem.b.row == 1 and problem.b.col > 1:
            return GemmSchedule, "b is N-major, and is transposed through shared memory"
        return MatvecSchedule, f"up to {DECODE_ROWS} rows, each weight is used by one subgroup"
    reason = "kernel='gemm' was requested" if options.kernel else "rows share each weight"
    is_wgmma_requested = options.nvidia.wgmma
    if is_wgmma_requested is None:
        is_wgmma_requested = WgmmaSchedule.is_default(problem)
    if target.wgmma and is_wgmma_requested:
        rejection = WgmmaSchedule.get_problem_rejection_reason(problem)
        traits = WgmmaSchedule.get_traits(problem)
        if not (rejection or list_tiles(target, WgmmaSchedule, target.mmas, traits).schedules):
            rejection = "no wgmma tile fits this device"
        return (GemmSchedule, rejection) if rejection else (WgmmaSchedule, reason)
    return GemmSchedule, reason


def _prefer_library(target: Target, problem: Problem, options: Options) -> tuple[bool, str]:
    """Whether the vendor's BLAS is the default here, and why or why not."""
    traits = get_kernel_traits(problem)
    needs_copy = traits.scales or traits.b is Access.PACKED
    row_limit = target.packed_rows if needs_copy else target.plain_rows
    if traits.dtype == torch.float32 or not target.mmas[0].stem:
        row_limit //= 4  # Our kernel would be on plain FMA.
    if problem.m <= max(row_limit, DECODE_ROWS):
        return False, f"up to {max(row_limit, DECODE_ROWS)} rows, our kernels are the default"
    rejection = get_library_rejection_reason(problem, options, target.flushes_subnormals)
    if any(vars(options.amd).values()) if target.is_amd else options.nvidia.wgmma:
        rejection = "it cannot honour the vendor options"
    elif traits.a is Access.GATHERED:
        rejection = "an act-order weight would be written out an element at a time"
    elif traits.dtype == torch.float16 and traits.scales not in (None, torch.float16):
        rejection = "weights with these scales might not fit float16"
    if rejection:
        return False, f"the library is rejected: {rejection}"
    return True, f"above {row_limit} rows the vendor's BLAS is the default"


def create_plan(target: Target, problem: Problem, schedule: Schedule) -> Plan:
    """The plan that runs a legal schedule."""
    traits = schedule.get_traits(problem)
    return Plan(
        target.name,
        schedule.plan_kernel,
        schedule.get_intrinsic(traits),
        schedule.tile,
        schedule.threads,
        schedule.subgroups_k * schedule.split,
        schedule.get_shared_bytes(traits),
        schedule,
    )


@lru_cache(maxsize=512)
def list_tiles(
    target: Target, family: Family, mmas: tuple[MmaVariant, ...], traits: KernelTraits
) -> Tiles:
    rejected: list[str] = []
    schedules = [x for mma in mmas for x in family.list_candidates(target, mma, traits, rejected)]
    reasons = {schedule: schedule.get_rejection_reason(target, traits) for schedule in schedules}
    rejected += [f"{schedule}: {reason}" for schedule, reason in reasons.items() if reason]
    legal = tuple(schedule for schedule, reason in reasons.items() if not reason)
    return Tiles(legal, tuple(dict.fromkeys(rejected)))


class ScheduleSearch:
    """The schedules of one family for one problem."""

    def __init__(self, target: Target, problem: Problem, options: Options, family: Family) -> None:
        self.target, self.problem, self.options, self.family = target, problem, options, family
        self.traits = family.get_traits(problem)
        self.mmas = _select_mmas(target, problem, options)
        self.rejected = list_tiles(target, family, self.mmas, self.traits).rejected
        # A row's bits must not depend on its batch, and so nor may the slices of k.
        self.is_batch_invariant = options.batch_invariant or family.is_batch_invariant

    def _apply_slicing(self, tile: Schedule, slicing: Slicing) -> Schedule:
        nvidia, is_hopper = self.options.nvidia, self.target.dependent_launch
        dependent = is_hopper and nvidia.dependent_launch is not False
        has_clusters = (
            is_hopper and nvidia.cluster_split_k is not False and tile.has_cluster_reduction
        )
        return replace(
            tile,
            subgroups_k=slicing.inside,
            split=slicing.across,
            cluster=has_clusters and 1 < slicing.across <= MAX_CLUSTER,
            dependent=dependent,
            prefetch=dependent and nvidia.prefetch is not False,
            waves_per_eu=self.options.amd.waves_per_eu if self.target.is_amd else None,
        )

    def _get_requested_slicing(self) -> Slicing | None:
        if not (split_k := self.options.split_k):
            return None
        slicing, n = self.family.divide_split_k(split_k), self.problem.n
        limit = min(MAX_GRID_YZ, max(1, MAX_WORKSPACE_BYTES // 2 // (4 * n)))
        if slicing.across > limit:
            raise ValueError(
                f"split_k must leave at most {limit} slices across workgroups for n = {n}, so that "
                f"their partial accumulators fit in the workspace, got {split_k}"
            )
        return slicing

    def rank_slicings(
        self, problem: Problem, traits: KernelTraits, slicing: Slicing | None
    ) -> list[tuple[float, Schedule]]:
        tiles = list_tiles(self.target, self.family, self.mmas, traits).schedules
        slicings = [slicing] if slicing else self.family.list_slicings(self.target, problem, tiles)
        schedules = [self._apply_slicing(tile, slicing) for slicing in slicings for tile in tiles]
        costs = [
            (schedule.estimate_us(self.target, traits, problem), schedule)
            for schedule in schedules
            if not schedule.get_rejection_reason(self.target, traits)
        ]
        return sorted(costs, key=lambda entry: entry[0])

    def rank_schedules(self) -> list[tuple[float, Schedule]]:
        slicing = self._get_requested_slicing()
        if self.is_batch_invariant and not slicing:
            # Slices are chosen for one well-aligned row, whatever the call has. Batch loops count
            # only if each has its own b: over a packed weight they are just more rows.
            shares_b = self.options.batch_invariant or self.traits.b is Access.PACKED
            row = self.problem._replace(m=1, batch=() if shares_b else self.problem.batch)
            row_traits = self.traits._replace(a=Access.K_MAJOR, batched=False)
            _, best = self.rank_slicings(row, row_traits, None)[0]
            slicing = Slicing(best.subgroups_k, best.split)
        return self.rank_slicings(self.problem, self.traits, slicing)

    def list_reasons(self, best: Schedule, schedule_count: int) -> list[str]:
        reasons = [f"the cheapest of {schedule_count} legal schedules: {best}"]
        if not best.mma.stem:
            is_float32 = self.traits.dtype == torch.float32
            reasons.append(
                "FMA keeps float32 exact" if is_float32 else "the target has no MMA intrinsic: FMA"
            )
        if self.options.split_k:
            reasons.append(f"split_k={self.options.split_k} was requested")
        elif self.is_batch_invariant or self.problem.dynamic_m:
            reasons.append("m counts as 1 when k is split, so the slices follow from n and k alone")
        if best.split > 1:
            memory = (
                "distributed shared memory" if best.cluster else "the workspace, by a second kernel"
            )
            reasons.append(f"{best.split} workgroups share each tile, and are summed in {memory}")
        if best.is_staged(self.problem):
            reasons.append("the activations are first copied to the workspace, as whole vectors")
        elif {self.traits.a, self.traits.b} & {Access.STRIDED, Access.GATHERED}:
            reasons.append(
                "an operand is not whole, aligned vectors, and is read an element at a time"
            )
        if best.dependent:
            reasons.append("it may start while the previous kernel drains")
        return reasons


def list_candidate_plans(target: Target, problem: Problem, options: Options) -> list[Candidate]:
    """Every legal plan of the family that these options select, the cheapest first."""
    search = ScheduleSearch(target, problem, options, _choose_family(target, problem, options)[0])
    return [Candidate(cost, create_plan(target, problem, x)) for cost, x in search.rank_schedules()]


def plan_gpu(target: Target, problem: Problem, options: Options) -> Plan:
    _select_mmas(target, problem, options)
    if options.kernel == "library":
        return create_library_plan(problem, options, target.name, "kernel='library' was requested")
    family, reason = _choose_family(target, problem, options)
    reasons = [reason]
    if not options.kernel and problem.m > DECODE_ROWS:
        prefers_library, reason = _prefer_library(target, problem, options)
        if prefers_library:
            return create_library_plan(problem, options, target.name, reason)
        reasons.append(reason)

    search = ScheduleSearch(target, problem, options, family)
    (best_cost, best), *others = search.rank_schedules()
    rejected_by_cost = (
        f"{x}: its modelled cost is {cost / best_cost:.2f} times as high" for cost, x in others
    )
    return replace(
        create_plan(target, problem, best),
        reasons=(*reasons, *search.list_reasons(best, len(others) + 1)),
        rejected=(*search.rejected, *rejected_by_cost),
    )
