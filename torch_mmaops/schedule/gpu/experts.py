"""Plans a product over experts on a GPU: which kernel runs each RowTile, and on which tile."""

from dataclasses import replace

from torch_mmaops.common import ceil_div
from torch_mmaops.schedule.experts import ExpertPlan, ExpertProblem
from torch_mmaops.schedule.gpu.gemm import GemmSchedule
from torch_mmaops.schedule.gpu.matvec import MatvecSchedule, count_inside_slices
from torch_mmaops.schedule.gpu.planner import Family, ScheduleSearch, create_plan
from torch_mmaops.schedule.gpu.schedule import MAX_SUBGROUPS, Schedule, Slicing, get_mma_tile
from torch_mmaops.schedule.gpu.targets import Target
from torch_mmaops.schedule.gpu.traits import Access, get_access
from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import DECODE_ROWS, Plan, Strided

# Up to this many pairs for each expert, few share one: a second read is cheaper than a sort.
_MAX_UNSORTED_LOAD = 0.25
_MAX_MATVEC_ROWS = 10  # For each expert on average. Most then still fit in one tile of 16.
_ROW_HEADROOM = 1.5  # A tile should hold more than the average expert's rows.


def _choose_family(problem: ExpertProblem, options: Options) -> Family:
    if options.batch_invariant or options.kernel:
        return MatvecSchedule if options.kernel == "matvec" else GemmSchedule
    has_few_rows = (
        problem.tokens <= DECODE_ROWS or problem.count_expected_rows() <= _MAX_MATVEC_ROWS
    )
    return MatvecSchedule if has_few_rows else GemmSchedule


class _ProductPlanner:
    def __init__(self, target: Target, problem: ExpertProblem, options: Options) -> None:
        self.target, self.problem, self.options = target, problem, options
        self.family = _choose_family(problem, options)
        is_sparse = problem.tokens == 1 or problem.pairs <= _MAX_UNSORTED_LOAD * problem.experts
        self.is_sorted = problem.experts > 0 and not (is_sparse and self.family is MatvecSchedule)
        expected_rows = min(problem.tokens, int(_ROW_HEADROOM * problem.count_expected_rows()) + 1)
        self.rows = max(expected_rows, 1) if self.is_sorted else 1

    def _get_slicing(self, name: str) -> Slicing:
        """No workgroups share a tile. The slices follow from one token, as the bits must."""
        matmul, split_k = self.problem.get_matmul(name, 1), self.options.split_k
        limit = MAX_SUBGROUPS if self.family is MatvecSchedule else 1
        if split_k and split_k > limit:
            raise ValueError(f"split_k must be at most {limit} for these experts, got {split_k}")
        if split_k or limit == 1:
            return Slicing(split_k or 1, 1)
        one_token = matmul._replace(n=max(1, matmul.n * self.problem.top))
        return Slicing(count_inside_slices(self.target, one_token, DECODE_ROWS), 1)

    def find_plan(self, name: str, is_gated: bool = False) -> Plan | None:
        """The cheapest legal plan. For the cost model, the chosen experts are one wide weight."""
        problem = self.problem
        aligned = Strided(problem.x.dtype, ceil_div(problem.weights[name].k, 8) * 8, 1)
        matmul = problem.get_matmul(name, self.rows, aligned)
        columns = matmul.n * (1 + is_gated) * min(problem.pairs, problem.experts)
        wide = matmul._replace(n=max(columns, 1))
        search = ScheduleSearch(self.target, wide, self.options, self.family)
        traits = search.traits._replace(a=Access.K_MAJOR)

        def is_usable(schedule: Schedule) -> bool:
            has_tile_pairs = schedule.tile[1] % (2 * get_mma_tile(schedule.mma)[1]) == 0
            return getattr(schedule, "passes", 1) == 1 and (has_tile_pairs or not is_gated)

        ranked = (x for _, x in search.rank_slicings(wide, traits, self._get_slicing(name)))
        best = next(filter(is_usable, ranked), None)
        if best is None:
            return None
        plan = create_plan(self.target, wide, replace(best, prefetch=False))
        return replace(plan, shared_bytes=best.get_shared_bytes(traits))

    def is_staged(self, name: str) -> bool:
        """Whether its activations lack a row for each pair, or cannot be read by vectors."""
        weight = self.problem.weights[name]
        if name == "down":
            return weight.act_order or weight.k % 8 != 0
        is_vectorized = get_access(self.problem.x, 0, weight.k) is Access.K_MAJOR
        return self.is_sorted or weight.act_order or not is_vectorized


def plan_experts(target: Target, problem: ExpertProblem, options: Options) -> ExpertPlan:
    planner = _ProductPlanner(target, problem, options)
    plans: dict[str, Plan] = {}
    # With act-order, the gate and the up projection each need the activations in their own order.
    can_fuse = problem.can_fuse_gate and not problem.weights["up"].act_order
    if can_fuse and (fused := planner.find_plan("gate", is_gated=True)):
        plans["gate"] = fused
    for name in ("down",) if plans else problem.weights:
        plan = planner.find_plan(name)
        assert plan, "all traits have a legal schedule"
        plans[name] = plan
    tile_rows = min(plan.tile[0] for plan in plans.values()) * planner.is_sorted
    return ExpertPlan(
        plans, tile_rows, frozenset(filter(planner.is_staged, plans)), problem.x.dtype
    )
