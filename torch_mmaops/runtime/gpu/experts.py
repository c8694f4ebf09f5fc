"""From the stages of a product over experts to the launches of csrc/gpu/experts.h and routing.h."""

import torch

from torch_mmaops.common import ceil_div, round_up
from torch_mmaops.runtime.experts import ROW_MULTIPLE, Kind, Stage, list_stages
from torch_mmaops.runtime.gpu import sources
from torch_mmaops.runtime.gpu.launches import Launch, set_group_divisor
from torch_mmaops.schedule.experts import ExpertPlan, ExpertProblem
from torch_mmaops.schedule.gpu.schedule import get_mma_tile
from torch_mmaops.schedule.gpu.targets import Target
from torch_mmaops.schedule.gpu.traits import VECTOR_BYTES, Access, get_access, get_packed_traits

_SORT_SHARED_BYTES = 8 * sources.HELPER_THREADS


def _create_product_launch(target: Target, stage: Stage, plan: ExpertPlan) -> Launch:
    problem, name = stage.problem, stage.projection
    weight, schedule = problem.weights[name], plan.plans[name].schedule
    traits = get_packed_traits(weight, problem.x.dtype, Access.K_MAJOR)
    set_group_divisor(stage.params, traits, schedule.block_k)
    is_gated = name == "gate" and plan.fuses_gate
    has_remainder_k = weight.k % schedule.block_k != 0 and name not in plan.staged
    columns = round_up(weight.n, get_mma_tile(schedule.mma)[1]) * (1 + is_gated)
    return Launch(
        sources.create_product_source(target, schedule, traits, has_remainder_k, True, is_gated),
        stage.params,
        grid=(ceil_div(columns, schedule.tile[1]), 1, stage.params.experts.tile_count),
        threads=schedule.threads,
        shared_bytes=schedule.get_shared_bytes(traits),
        dependent=schedule.dependent,
    )


def _create_routing_launch(target: Target, stage: Stage, dependent: bool) -> Launch:
    problem, weight = stage.problem, stage.problem.weights[stage.projection]
    dtype, access, shared_bytes = problem.x.dtype, Access.K_MAJOR, 0
    row_count, row_bytes = problem.pairs, torch.float32.itemsize * weight.n
    if stage.kind is Kind.GATHER:
        assert stage.a
        is_vectorized = get_access(stage.a, 0, weight.k) is Access.K_MAJOR
        access = (
            Access.GATHERED if weight.act_order else access if is_vectorized else Access.STRIDED
        )
        row_bytes = round_up(weight.k, ROW_MULTIPLE) * dtype.itemsize
    elif stage.kind is Kind.COMBINE:
        dtype, row_count = problem.out_dtype, problem.out_shape[0]
    grid = (ceil_div(row_bytes, VECTOR_BYTES * sources.HELPER_THREADS), 1, row_count)
    if stage.kind is Kind.SORT:
        grid, shared_bytes = (problem.experts, 1, 1), _SORT_SHARED_BYTES
    source = sources.create_routing_source(stage.kind.value, target, dtype, access, dependent)
    return Launch(source, stage.params, grid=grid, shared_bytes=shared_bytes, dependent=dependent)


def list_expert_launches(target: Target, problem: ExpertProblem, plan: ExpertPlan) -> list[Launch]:
    stages, workspace_bytes = list_stages(problem, plan)
    launches = (
        _create_product_launch(target, stage, plan)
        if stage.kind is Kind.PRODUCT
        else _create_routing_launch(target, stage, plan.first.schedule.dependent)
        for stage in stages
    )
    return [launch._replace(workspace_bytes=workspace_bytes) for launch in launches]
