"""A small product over experts that runs the same kernels as a large one, and its operands."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_mmaops._C import Slot
from torch_mmaops.layout.gpu_tiling import TILE_K
from torch_mmaops.runtime.check.samples import (
    RandomOperands,
    create_sample_operand,
    create_sample_weight,
)
from torch_mmaops.runtime.experts import BIAS_SLOTS, WEIGHT_SLOTS
from torch_mmaops.schedule.experts import ExpertPlan, ExpertProblem, Gating
from torch_mmaops.schedule.gpu.traits import Access, get_access
from torch_mmaops.schedule.problem import Strided

_EXPERTS, _TOP = 3, 2


def _reduce_extent(extent: int) -> int:
    """Kernels are specialised only on its remainder by a K block, and on whether it is 0."""
    return min(extent, 5 * TILE_K + extent % TILE_K)


def create_sample_expert_problem(problem: ExpertProblem, plan: ExpertPlan) -> ExpertProblem:
    """With biases, and enough tokens to give an expert more than one RowTile."""
    tokens, dtype = 2 * plan.tile_rows + 3, problem.x.dtype
    weights = {
        name: replace(
            create_sample_weight(x, _reduce_extent(x.n), _reduce_extent(x.k)), experts=_EXPERTS
        )
        for name, x in problem.weights.items()
    }
    is_vectorized = get_access(problem.x, 0, problem.weights["up"].k) is Access.K_MAJOR
    access = Access.K_MAJOR if is_vectorized else Access.STRIDED
    x = create_sample_operand(problem.x, access, tokens, weights["up"].k, batched=False)
    return problem._replace(
        tokens=tokens,
        top=_TOP,
        x=x._replace(batch=(0,)),
        ids=Strided(problem.ids.dtype, _TOP, 1),
        routing_weights=Strided(dtype, _TOP, 1) if problem.routing_weights else None,
        weights=weights,
        biases={name: Strided(dtype, weight.n, 1) for name, weight in weights.items()},
        activation="silu",
        gating=Gating(limit=2, alpha=1.5, up_offset=1),
    )


def compute_expert_reference(problem: ExpertProblem, operands: RandomOperands) -> Tensor:
    """Fills the inputs of a sample problem, and returns the expected result."""
    pair_shape = (problem.tokens, problem.top)
    ids = operands.create_strided(Slot.IDS, problem.ids, (), pair_shape, (-1, _EXPERTS + 1)).long()
    is_chosen = (ids.unsqueeze(2) == torch.arange(_EXPERTS)).double()

    def project(name: str, rows: Tensor) -> Tensor:
        weight = problem.weights[name]
        values = operands.create_packed(weight, WEIGHT_SLOTS[name], std=max(weight.k, 1) ** -0.5)
        bias = operands.create_strided(
            BIAS_SLOTS[name], problem.biases[name], (), (_EXPERTS, weight.n)
        )
        products = torch.einsum("tjk,enk->tjen", rows, values) + bias
        return (products * is_chosen.unsqueeze(3)).sum(2)

    shape = (problem.tokens, problem.weights["up"].k)
    x = operands.create_strided(Slot.A, problem.x._replace(batch=()), (), shape).unsqueeze(1)
    up, (limit, alpha, up_offset) = project("up", x), problem.gating
    hidden = torch.nn.functional.silu(up)
    if "gate" in problem.weights:
        gate = project("gate", x).clamp(max=limit)
        hidden = gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + up_offset)
    if problem.routing_weights is None:
        return hidden
    routing_weights = operands.create_strided(
        Slot.ROUTING_WEIGHTS, problem.routing_weights, (), pair_shape
    )
    return (project("down", hidden) * routing_weights.unsqueeze(2)).sum(1)
