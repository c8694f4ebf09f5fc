"""The cost model of the kernels that multiply by subgroups. Its times rank; they do not predict."""

from typing import NamedTuple

from torch_mmaops.common import ceil_div
from torch_mmaops.schedule.gpu.schedule import SIMDS, Schedule
from torch_mmaops.schedule.gpu.targets import Target
from torch_mmaops.schedule.gpu.traits import Access, KernelTraits
from torch_mmaops.schedule.problem import Problem

_L2_BYTES_PER_CLOCK = 32  # Into one compute unit, when all are loading.
_L1_BYTES_PER_CLOCK = 128  # From its shared memory or L1.
_DECODE_INSTRUCTIONS = 2  # Per weight.
_LOOP_INSTRUCTIONS = 80  # Per lane and K block: addresses, copies and waits.
_EPILOGUE_INSTRUCTIONS = 16  # Per accumulator.
_STALL_FRACTION = 0.6  # What a subgroup loses to its own latencies, with no other on its SIMD.
_CLUSTER_UTILIZATION = 0.9  # A cluster lies within one group of SMs, so some are left over.
_OVERLAP = 0.75  # The share of the other resources' time that hides behind the busiest one's.


class Workload(NamedTuple):
    workgroups: int
    passes: int  # Tiles per workgroup. They share each load of the activations.
    stages_in_flight: int
    shares_activations: bool  # Workgroups on one compute unit find them in L1.


def estimate_memory_us(target: Target, traits: KernelTraits, problem: Problem) -> float:
    """The time to read each operand and write the result once."""
    m, n, k, batches = problem.m, problem.n, problem.k, problem.batches
    weight_bytes = n * k * traits.bits / 8 * (1 if traits.b is Access.PACKED else batches)
    total_bytes = weight_bytes + batches * m * (k + n) * traits.dtype.itemsize
    return total_bytes / (1e3 * target.memory_gb_per_s)


def estimate_workspace_reduction_us(target: Target, problem: Problem, split: int) -> float:
    partial_bytes = 4 * split * problem.batches * problem.m * problem.n
    return target.launch_us + 2 * partial_bytes / (1e3 * target.memory_gb_per_s)


def estimate_workload_us(
    schedule: Schedule, workload: Workload, target: Target, traits: KernelTraits, problem: Problem
) -> float:
    tile_m, tile_n, tile_k = schedule.tile
    a_bytes, b_bytes, rows = traits.dtype.itemsize, traits.bits / 8, min(problem.m, tile_m)

    # The busiest compute unit runs `unit_workgroups`, `concurrent` at a time.
    unit_workgroups = ceil_div(workload.workgroups, target.compute_units)
    occupancy = schedule.get_occupancy(target, traits)
    concurrent = min(unit_workgroups, occupancy)
    usable_units = target.compute_units * (_CLUSTER_UTILIZATION if schedule.cluster else 1)
    waves = ceil_div(workload.workgroups, max(1, int(usable_units * occupancy)))
    steps = ceil_div(problem.k, tile_k * schedule.split) * workload.passes

    # Clocks per k of one tile.
    rate = target.matrix_macs if schedule.mma.stem else target.vector_lanes
    math = tile_m * tile_n / rate * (1 + traits.adds_offset / schedule.tiles_n)
    decode = tile_n * schedule.subgroups_m * _DECODE_INSTRUCTIONS * bool(traits.scales)
    loop = schedule.subgroups * schedule.lanes * _LOOP_INSTRUCTIONS / tile_k
    math += (decode + loop) / target.vector_lanes
    math *= 1 + _STALL_FRACTION * SIMDS / (concurrent * schedule.subgroups)
    l1_bytes = tile_m * a_bytes * schedule.subgroups_n / workload.passes
    l1_bytes += tile_n * b_bytes * schedule.subgroups_m
    reuse = workload.passes * (concurrent if workload.shares_activations else 1)
    l2_bytes = rows * a_bytes / reuse + tile_n * b_bytes
    clocks = (math, l1_bytes / _L1_BYTES_PER_CLOCK, l2_bytes / _L2_BYTES_PER_CLOCK)

    times = [
        *(unit_workgroups * steps * tile_k * per_k / target.clock_mhz for per_k in clocks),
        estimate_memory_us(target, traits, problem),
        waves * ceil_div(steps, workload.stages_in_flight) * target.latency_us,
    ]
    total = _OVERLAP * max(times) + (1 - _OVERLAP) * sum(times)

    epilogue = rows * tile_n * workload.passes * _EPILOGUE_INSTRUCTIONS / target.vector_lanes
    total += unit_workgroups * epilogue / target.clock_mhz
    if schedule.cluster:
        total += waves * target.cluster_us
    elif schedule.split > 1:
        total += estimate_workspace_reduction_us(target, problem, schedule.split)
    if schedule.waves_per_eu:  # Too few registers for the requested occupancy: spills.
        allowed = target.simd_registers / schedule.waves_per_eu
        total *= max(1, schedule.estimate_registers(traits) / allowed) ** 4
    return total
