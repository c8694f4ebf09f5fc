"""The stages of a product over experts, and their workspace, for every back end.

    [sort] -> [gather] -> gate and up -> [gather] -> down -> combine

A back end launches its own kernel for each stage. Nothing here depends on the ids' values.
"""

from collections.abc import Iterator
from enum import Enum
from math import gcd
from typing import NamedTuple

import torch

from torch_mmaops import _C
from torch_mmaops._C import Slot
from torch_mmaops.common import ceil_div, round_up
from torch_mmaops.runtime.program import ACTIVATIONS, DTYPES, create_view, set_weight
from torch_mmaops.schedule.experts import ExpertPlan, ExpertProblem
from torch_mmaops.schedule.problem import MAX_WORKSPACE_BYTES, Strided

WEIGHT_SLOTS = {"gate": Slot.GATE, "up": Slot.B, "down": Slot.DOWN}
BIAS_SLOTS = {"gate": Slot.GATE_BIAS, "up": Slot.BIAS, "down": Slot.DOWN_BIAS}
ROW_MULTIPLE = 128  # Elements of an intermediate row: whole K blocks, and aligned vectors.
_MAX_PAIRS = 2**15  # At a time. A GPU's grid has a tile or a pair along an axis of 2^16 - 1.
_ROW_TILE_INTS = 4  # The size of a RowTile.


class Kind(Enum):
    """The values are the kernels' names."""

    SORT = "sort_pairs"
    GATHER = "gather_rows"
    PRODUCT = "indexed_product"
    GATE = "apply_gate"
    COMBINE = "combine_rows"


class Stage(NamedTuple):
    kind: Kind
    params: _C.Params
    problem: ExpertProblem  # The tokens that run together.
    projection: str = "up"
    a: Strided | None = None


class Workspace:
    """The intermediate results of a problem's tokens, each with a row for every pair."""

    def __init__(self, problem: ExpertProblem, plan: ExpertPlan) -> None:
        self.nbytes, self._pair_count = plan.reserved_bytes, problem.pairs
        weights, dtype = problem.weights, problem.x.dtype
        self.tile_count = problem.count_tiles(plan.tile_rows) if plan.tile_rows else problem.pairs
        self.rows = self._allocate(torch.int32, problem.pairs)
        self.tiles = self._allocate(torch.int32, self.tile_count * _ROW_TILE_INTS)
        staged_k = max((weights[name].k for name in plan.staged), default=0)
        self.staged = self._allocate_rows(dtype, staged_k)
        self.hidden = self._allocate_rows(plan.hidden_dtype, weights["up"].n * ("down" in weights))

        # The last product overwrites the results of a gate and an up projection that are not fused.
        products_offset, is_unfused = self.nbytes, "gate" in weights and not plan.fuses_gate
        self.gate, self.up = (
            self._allocate_rows(torch.float32, weights["up"].n * is_unfused) for _ in range(2)
        )
        unfused_end, self.nbytes = self.nbytes, products_offset
        self.product = self._allocate_rows(torch.float32, problem.out_shape[1])
        self.nbytes = max(self.nbytes, unfused_end)

    def _allocate(self, dtype: torch.dtype, count: int, row: int = 0) -> Strided:
        offset_bytes = round_up(self.nbytes, 128)
        self.nbytes = offset_bytes + count * dtype.itemsize
        return Strided(dtype, row, 1, (0,), offset_bytes=offset_bytes)

    def _allocate_rows(self, dtype: torch.dtype, columns: int) -> Strided:
        row = round_up(columns, ROW_MULTIPLE)
        return self._allocate(dtype, self._pair_count * row, row)


class _StageBuilder:
    def __init__(self, problem: ExpertProblem, plan: ExpertPlan, first_token: int) -> None:
        self.problem, self.plan, self.first_token = problem, plan, first_token
        self.workspace = Workspace(problem, plan)

    def _skip_tokens(self, operand: Strided, row_count: int) -> Strided:
        step = row_count * operand.row * operand.dtype.itemsize
        return operand._replace(
            offset_bytes=operand.offset_bytes + step, alignment=gcd(operand.alignment, step)
        )

    def _create_params(self, m: int, n: int, k: int) -> _C.Params:
        problem, workspace, params = self.problem, self.workspace, _C.Params(m, n, k, ())
        experts = params.experts
        experts.ids = create_view(Slot.IDS, self._skip_tokens(problem.ids, self.first_token))
        experts.token_count, experts.top = problem.tokens, problem.top
        experts.expert_count, experts.tile_count = problem.experts, workspace.tile_count
        experts.limit, experts.alpha, experts.up_offset = problem.gating
        if self.plan.tile_rows:
            experts.rows = create_view(Slot.WORKSPACE, workspace.rows)
            experts.tiles = create_view(Slot.WORKSPACE, workspace.tiles)
            experts.tile_rows = self.plan.tile_rows
        return params

    def _create_weight_params(self, name: str, slot: Slot, a: Strided, out: Strided) -> _C.Params:
        weight = self.problem.weights[name].expert_format
        params = self._create_params(1, weight.n, weight.k)
        set_weight(params, weight, WEIGHT_SLOTS[name])
        params.a, params.out = create_view(slot, a), create_view(Slot.WORKSPACE, out)
        params.experts.expert_bytes, params.experts.a_has_rows = weight.nbytes, slot != Slot.A
        return params

    def _list_projection(self, name: str, out: Strided, is_activated: bool) -> Iterator[Stage]:
        problem, workspace = self.problem, self.workspace
        if not problem.weights[name].n:
            return
        slot, a = Slot.A, self._skip_tokens(problem.x, self.first_token)
        if name == "down":
            slot, a = Slot.WORKSPACE, workspace.hidden
        if name in self.plan.staged:
            if problem.weights[name].k:
                params = self._create_weight_params(name, slot, a, workspace.staged)
                yield Stage(Kind.GATHER, params, problem, name, a)
            slot, a = Slot.WORKSPACE, workspace.staged

        params = self._create_weight_params(name, slot, a, out)
        params.tolerance_dtype = DTYPES[problem.x.dtype]
        if bias := problem.biases.get(name):
            params.bias = create_view(BIAS_SLOTS[name], bias)
        if is_activated and problem.activation:
            params.activation = ACTIVATIONS[problem.activation]
        if name == "gate" and self.plan.fuses_gate:
            params.experts.up = create_view(WEIGHT_SLOTS["up"], Strided(torch.uint8, 0, 0))
            if bias := problem.biases.get("up"):
                params.experts.up_bias = create_view(BIAS_SLOTS["up"], bias)
        yield Stage(Kind.PRODUCT, params, problem, name, a)

    def _list_hidden(self) -> Iterator[Stage]:
        problem, workspace = self.problem, self.workspace
        if "gate" not in problem.weights or self.plan.fuses_gate:
            yield from self._list_projection(next(iter(self.plan.plans)), workspace.hidden, True)
        elif problem.weights["up"].n:
            yield from self._list_projection("gate", workspace.gate, is_activated=False)
            yield from self._list_projection("up", workspace.up, is_activated=False)
            params = self._create_params(problem.pairs, problem.weights["up"].n, 0)
            params.a, params.experts.up, params.out = (
                create_view(Slot.WORKSPACE, x)
                for x in (workspace.gate, workspace.up, workspace.hidden)
            )
            params.activation = ACTIVATIONS[problem.activation or "none"]
            yield Stage(Kind.GATE, params, problem)

    def _create_combine(self) -> Stage:
        """Its m rows are each the sum of k pairs: a token's, or for `indexed_linear` just one."""
        problem, weights = self.problem, self.problem.routing_weights
        m, n = problem.out_shape
        token_rows, k = (1, problem.top) if weights else (problem.top, 1)
        params = self._create_params(m, n, k)
        out = self._skip_tokens(Strided(problem.out_dtype, n, 1), self.first_token * token_rows)
        params.a = create_view(Slot.WORKSPACE, self.workspace.product)
        params.out = create_view(Slot.OUT, out)
        if weights:
            weights = self._skip_tokens(weights, self.first_token)
            params.experts.routing_weights = create_view(Slot.ROUTING_WEIGHTS, weights)
        return Stage(Kind.COMBINE, params, problem, problem.last_projection)

    def list_stages(self) -> Iterator[Stage]:
        problem, product = self.problem, self.workspace.product
        if problem.pairs and self.plan.tile_rows:
            yield Stage(Kind.SORT, self._create_params(0, 0, 0), problem)
        if problem.pairs and problem.experts and "down" in problem.weights:
            yield from self._list_hidden()
            yield from self._list_projection("down", product, is_activated=False)
        elif problem.pairs and problem.experts:
            yield from self._list_projection("up", product, is_activated=True)
        yield self._create_combine()


def _count_tokens_per_pass(problem: ExpertProblem, plan: ExpertPlan) -> int:
    """The tokens are divided evenly into the fewest passes that fit in the workspace."""
    fixed_bytes, first_bytes = (
        Workspace(problem._replace(tokens=x), plan).nbytes for x in (0, problem.tokens)
    )
    pass_count = max(
        ceil_div(first_bytes - fixed_bytes, MAX_WORKSPACE_BYTES - fixed_bytes),
        ceil_div(max(problem.pairs, problem.tokens), _MAX_PAIRS),
        1,
    )
    tokens = ceil_div(problem.tokens, pass_count)
    while (
        tokens > 1 and Workspace(problem._replace(tokens=tokens), plan).nbytes > MAX_WORKSPACE_BYTES
    ):
        tokens -= 1
    return tokens


def list_stages(problem: ExpertProblem, plan: ExpertPlan) -> tuple[list[Stage], int]:
    """Returns the stages of a problem whose result is not empty, and their workspace's size."""
    step = _count_tokens_per_pass(problem, plan)
    builders = [
        _StageBuilder(problem._replace(tokens=min(step, problem.tokens - first)), plan, first)
        for first in range(0, problem.tokens, step)
    ]
    return [x for builder in builders for x in builder.list_stages()], builders[0].workspace.nbytes
