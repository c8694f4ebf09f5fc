"""What every CPU kernel family has in common, and the schedule that one produces."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch

from torch_mmaops._C import cpu
from torch_mmaops.common import ceil_div, round_up
from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import DECODE_ROWS, MAX_WORKSPACE_BYTES, Problem

Tile = tuple[int, int, int]

DENSE_DECODER = "dense"

_TILE_N_MULTIPLE = 2 * cpu.TILE_COLUMNS  # A panel is two weight tiles wide.
_TILE_K_MULTIPLE = 128  # The length of both a fixed-point K block and a panel.
_MAX_TASKS_PER_THREAD = 8  # So that others can steal from a thread that starts late or is slow.
_MIN_TASK_WORK = 24  # In `products_per_thread`. A task's first loads are not prefetched.
_MAX_ACCUMULATORS = 4096  # Half of L1, for few rows.


class KernelKey(NamedTuple):
    """An entry of the table in csrc/cpu/kernels.cpp."""

    family: str
    decoder: str = DENSE_DECODER


class Processor(NamedTuple):
    """Everything about the host that a plan may depend on."""

    isa: str
    thread_count: int
    library_dtypes: frozenset[torch.dtype]  # Those that torch's BLAS multiplies natively.
    get_workspace_bytes: Callable[[KernelKey, Tile], int]  # Per thread.
    supports_pairs: Callable[[int], bool]  # Whether bfloat16 with this k multiplies two k per lane.

    def uses_pairs(self, problem: Problem) -> bool:
        return problem.a.dtype == torch.bfloat16 and self.supports_pairs(problem.k)

    def clamp_thread_count(self, thread_count: int) -> int:
        return max(1, min(thread_count, self.thread_count, cpu.MAX_THREADS))


class Schedule(NamedTuple):
    kernel: KernelKey
    tile: Tile
    thread_count: int
    workspace_bytes: int  # Per thread.
    transposed: bool = False  # Whether it runs `transpose_problem(problem)`.
    slice_count: int = 1  # If above 1, it runs `split_problem(problem, slice_count)` and reduces.


def count_products(problem: Problem) -> int:
    """The work in a problem. Storing one element of the result costs about 16 products."""
    return problem.batches * problem.m * problem.n * (problem.k + 16)


def _select_even_tile(extent: int, part_count: int, max_size: int, multiple: int) -> int:
    """The size that divides `extent` into a multiple of `part_count` near-equal tiles."""
    count = round_up(ceil_div(extent, max_size), part_count)
    return round_up(ceil_div(extent, count), multiple)


class KernelFamily:
    """One kernel of csrc/cpu, with an instance for each decoder."""

    name: ClassVar[str]  # In csrc/cpu/kernels.cpp.

    def _build_schedule(
        self, decoder: str, tile: Tile, thread_count: int, host: Processor
    ) -> Schedule:
        kernel = KernelKey(self.name, decoder)
        thread_count = host.clamp_thread_count(thread_count)
        return Schedule(kernel, tile, thread_count, host.get_workspace_bytes(kernel, tile))


class TiledFamily(KernelFamily):
    """A family whose task is one tile of a problem's result: `Matmul` in csrc/cpu/matmul.h."""

    # Keeps a tile's activations and accumulators in L2. Only its k affects the result's bits.
    max_tile: ClassVar[Tile]
    products_per_thread: ClassVar[int]  # About 3 µs of work, which amortizes waking a thread.
    row_cost_columns: ClassVar[int] = 2  # Preparing a row of a costs as much as this many of b.
    allows_work_stealing: ClassVar[bool] = True  # Whether a thread may get several narrow tasks.

    def get_max_tile(self, problem: Problem, options: Options) -> Tile:
        return self.max_tile

    def estimate_work(self, problem: Problem) -> int:
        """The cost of a problem, as the number of threads that it could keep busy."""
        return count_products(problem) // self.products_per_thread

    def create_schedule(self, problem: Problem, options: Options, host: Processor) -> Schedule:
        work = self.estimate_work(problem)
        thread_count = host.clamp_thread_count(work)
        tile_m, tile_n, tile_k = self._select_tile(problem, options, work, thread_count)
        tile_count = ceil_div(max(problem.m, 1), tile_m) * ceil_div(max(problem.n, 1), tile_n)
        thread_count = min(thread_count, problem.batches * tile_count)

        kernel = KernelKey(self.name, problem.encoding.element.cpu_decoder)
        while True:
            workspace_bytes = host.get_workspace_bytes(kernel, (tile_m, tile_n, tile_k))
            if thread_count * workspace_bytes <= MAX_WORKSPACE_BYTES:
                return Schedule(kernel, (tile_m, tile_n, tile_k), thread_count, workspace_bytes)
            if tile_m > DECODE_ROWS:
                tile_m = ceil_div(tile_m, 2)
            else:
                thread_count = MAX_WORKSPACE_BYTES // workspace_bytes

    def _select_tile(
        self, problem: Problem, options: Options, work: int, thread_count: int
    ) -> Tile:
        max_m, max_n, max_k = self.get_max_tile(problem, options)
        m, n, k = max(problem.m, 1), max(problem.n, 1), max(problem.k, 1)
        batches, split_k = problem.batches, options.split_k or 1

        # Threads that split n each prepare the same rows of a; those that split m, the same b.
        row_parts = ceil_div(thread_count, batches) if m * self.row_cost_columns >= n else 1
        tile_m = _select_even_tile(m, max(1, min(row_parts, m // 24)), max_m, 1)
        tile_k = _select_even_tile(k, split_k, max_k, _TILE_K_MULTIPLE)

        # With several slices of k, each task prepares a again, so fewer, wider tasks are cheaper.
        task_count = thread_count
        if thread_count > 1 and tile_k >= k and self.allows_work_stealing:
            tasks_per_thread = work // (thread_count * _MIN_TASK_WORK)
            task_count *= max(1, min(tasks_per_thread, _MAX_TASKS_PER_THREAD))
        max_n = min(max_n, max(_MAX_ACCUMULATORS // tile_m, 256))
        column_parts = ceil_div(task_count, batches * ceil_div(m, tile_m))
        tile_n = _select_even_tile(n, column_parts, max_n, _TILE_N_MULTIPLE)
        return tile_m, tile_n, min(tile_k, k, max_k)


class MatmulFamily(TiledFamily):
    """A family that the planner can select for a product."""

    summary: ClassVar[str]  # The first of a Plan's reasons.

    def is_legal(self, problem: Problem, options: Options) -> bool:
        """Whether it computes this problem correctly, and the options allow it."""
        raise NotImplementedError

    def is_profitable(self, problem: Problem, options: Options, host: Processor) -> bool:
        """Whether to prefer it to the legal families that follow it in the planner's list."""
        return True

    def get_public_name(self, problem: Problem, options: Options) -> str:
        """`Plan.kernel`. By default one kernel serves every m, and so both names."""
        return options.kernel or ("matvec" if problem.m <= DECODE_ROWS else "gemm")
