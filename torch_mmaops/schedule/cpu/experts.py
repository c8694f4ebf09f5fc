"""Plans a product over experts on the CPU: csrc/cpu/experts.h."""

from dataclasses import replace
from typing import NamedTuple

import torch

from torch_mmaops._C import cpu
from torch_mmaops.common import ceil_div, round_up
from torch_mmaops.schedule.cpu.family import KernelKey, Processor, Schedule
from torch_mmaops.schedule.cpu.planner import create_plan
from torch_mmaops.schedule.experts import PROJECTIONS, ExpertPlan, ExpertProblem
from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import MAX_WORKSPACE_BYTES, Plan

PRODUCT_KERNEL, SORT_KERNEL = KernelKey("indexed_product"), KernelKey("sort_pairs")
_MAX_TILE_ROWS, _MIN_TILE_ROWS = 64, 8  # The first is what every packed family takes in one tile.
_MAX_TASK_COLUMNS = 1024
_COLUMN_MULTIPLE = 2 * cpu.TILE_COLUMNS
_TASKS_PER_THREAD = 4  # So that the threads finish together, whatever each expert's rows.
_PRODUCTS_PER_THREAD = 100_000
_MAX_RESERVED_BYTES = MAX_WORKSPACE_BYTES // 2


class ProductSchedule(NamedTuple):
    tasks: Schedule  # Of IndexedProduct. Its workspace includes the kernel's.
    kernel: Schedule  # Of the matmul kernel that runs each task.


def _plan_product(
    problem: ExpertProblem, name: str, tile_rows: int, options: Options, host: Processor
) -> Plan:
    matmul = problem.get_matmul(name, tile_rows)
    thread_count = host.clamp_thread_count(
        problem.pairs * matmul.n * matmul.k // _PRODUCTS_PER_THREAD
    )
    tile_count = max(min(problem.pairs, problem.experts), problem.pairs // tile_rows, 1)
    task_count = _TASKS_PER_THREAD * thread_count if thread_count > 1 else 1
    block_count = max(ceil_div(task_count, tile_count), ceil_div(matmul.n, _MAX_TASK_COLUMNS))
    columns = round_up(ceil_div(max(matmul.n, 1), block_count), _COLUMN_MULTIPLE)

    plan = create_plan(matmul._replace(n=columns), options, host._replace(thread_count=1))
    kernel: Schedule = plan.schedule
    tile = (tile_rows, columns, kernel.tile[2])
    workspace_bytes = host.get_workspace_bytes(PRODUCT_KERNEL, tile) + kernel.workspace_bytes
    tasks = Schedule(PRODUCT_KERNEL, tile, thread_count, workspace_bytes)
    return replace(plan, tile=tile, threads=thread_count, schedule=ProductSchedule(tasks, kernel))


def _get_reserved_bytes(plan: Plan) -> int:
    return plan.schedule.tasks.thread_count * plan.schedule.tasks.workspace_bytes


def plan_experts(problem: ExpertProblem, options: Options, host: Processor) -> ExpertPlan:
    """Pairs are always sorted: on one thread that costs less than a row's product."""
    is_fused = problem.can_fuse_gate
    names = [x for x in PROJECTIONS if x in problem.weights and not (is_fused and x == "up")]
    tile_rows = max(1, min(problem.tokens, _MAX_TILE_ROWS))
    # float16 has too little range for a product of two projections, and gains no speed here.
    hidden_dtype = torch.float32 if problem.x.dtype == torch.float16 else problem.x.dtype
    while True:
        plans = {name: _plan_product(problem, name, tile_rows, options, host) for name in names}
        sort_bytes = host.get_workspace_bytes(SORT_KERNEL, (0, problem.experts, 0))
        reserved_bytes = max(sort_bytes, *map(_get_reserved_bytes, plans.values()))
        if reserved_bytes <= _MAX_RESERVED_BYTES or host.thread_count == 1:
            return ExpertPlan(
                plans, tile_rows, frozenset(names) - {"down"}, hidden_dtype, reserved_bytes
            )
        if tile_rows > _MIN_TILE_ROWS:
            tile_rows = ceil_div(tile_rows, 2)
        else:
            host = host._replace(thread_count=host.thread_count // 2)
