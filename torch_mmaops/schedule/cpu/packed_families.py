"""The CPU kernel families that multiply a packed weight. Each is batch-invariant at every m."""

from torch_mmaops._C import cpu
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.schedule.cpu.family import MatmulFamily, Tile, count_products
from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import Problem

# `products_per_thread` by the element's container_bits: wider codes cost more per product.
_INTEGER_PRODUCTS_PER_THREAD = {4: 100_000, 8: 60_000}


def _is_packed_for(family: str, problem: Problem) -> bool:
    """Whether b is packed, and csrc/cpu/kernels.cpp gives its decoder a kernel of this family."""
    kernel = (family, problem.encoding.element.cpu_decoder)
    return isinstance(problem.b, WeightFormat) and kernel in cpu.KERNELS["portable"]


class IntegerFamily(MatmulFamily):
    """csrc/cpu/integer_product.h"""

    name = "integer"
    summary = "exact integer products of 16-bit fixed-point activations"
    max_tile = (64, 1024, cpu.MAX_SLICE_K)  # A 64-bit mask selects the rows to recompute.
    row_cost_columns = 16

    def is_legal(self, problem: Problem, options: Options) -> bool:
        return _is_packed_for(self.name, problem)

    def estimate_work(self, problem: Problem) -> int:
        container_bits = problem.encoding.element.container_bits
        return count_products(problem) // _INTEGER_PRODUCTS_PER_THREAD[container_bits]


class PanelFamily(MatmulFamily):
    """csrc/cpu/panel_product.h: any other quantized element."""

    name = "panel"
    summary = "float32 accumulation, with b decoded one panel at a time"
    max_tile = (96, 1024, 2048)
    products_per_thread = 40_000

    _STREAMING_ROWS = 4  # These read each strip from end to end. No result depends on the slices.

    def is_legal(self, problem: Problem, options: Options) -> bool:
        return isinstance(problem.b, WeightFormat) and problem.encoding.is_quantized

    def get_max_tile(self, problem: Problem, options: Options) -> Tile:
        if problem.m <= self._STREAMING_ROWS:
            return (self._STREAMING_ROWS, self.max_tile[1], cpu.MAX_SLICE_K // 2)
        return self.max_tile


class PackedDenseFamily(MatmulFamily):
    """`PackedDense` in csrc/cpu/outer.h"""

    name = "packed"
    summary = "float32 accumulation, with b read in its packed layout"
    max_tile = (96, 1024, 2048)
    products_per_thread = 40_000

    def is_legal(self, problem: Problem, options: Options) -> bool:
        return isinstance(problem.b, WeightFormat) and not problem.encoding.is_quantized
