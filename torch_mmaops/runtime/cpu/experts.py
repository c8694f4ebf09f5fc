"""From the stages of a product over experts to the schedules of csrc/cpu/experts.h."""

from collections.abc import Callable

from torch_mmaops.runtime.experts import Kind, Stage
from torch_mmaops.schedule.cpu.family import KernelKey, Processor, Schedule
from torch_mmaops.schedule.experts import ExpertPlan

_ELEMENTS_PER_THREAD = 1 << 16  # Of a stage that only copies or adds.


def schedule_stage(
    stage: Stage, plan: ExpertPlan, host: Processor, get_address: Callable[[KernelKey], int]
) -> Schedule:
    """Returns the stage's schedule, and completes its params."""
    params, problem = stage.params, stage.problem
    if stage.kind is Kind.PRODUCT:
        tasks, kernel = plan.plans[stage.projection].schedule
        params.experts.cpu_kernel = get_address(kernel.kernel)
        params.experts.cpu_kernel_tile_n = kernel.tile[1]
        return tasks
    columns = 0 if stage.kind is Kind.SORT else max(problem.weights["up"].shape[1:])
    thread_count = host.clamp_thread_count(problem.pairs * columns // _ELEMENTS_PER_THREAD)
    kernel, tile = KernelKey(stage.kind.value), (0, problem.experts, 0)
    return Schedule(kernel, tile, thread_count, host.get_workspace_bytes(kernel, tile))
