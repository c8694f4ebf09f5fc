"""The CPU kernel families that multiply nothing, and that the back end launches directly."""

from torch_mmaops._C import cpu
from torch_mmaops.common import ceil_div
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.schedule.cpu.family import (
    DENSE_DECODER,
    KernelFamily,
    Processor,
    Schedule,
    TiledFamily,
)
from torch_mmaops.weights.elements import PER_CHANNEL
from torch_mmaops.weights.encoding import Encoding


class EpilogueFamily(TiledFamily):
    """`StoredProduct` in csrc/cpu/matmul.h. The problem's k counts the partial results to add."""

    name = "epilogue"
    max_tile = (4, 1024, 1)  # Its workspace fits on the stack.
    products_per_thread = 200_000


class DequantizeFamily(KernelFamily):
    """csrc/cpu/dequantize.h"""

    name = "dequantize"

    _ELEMENTS_PER_THREAD = 16_384  # The minimum that amortizes waking a thread.

    def create_schedule(self, weight: WeightFormat, host: Processor) -> Schedule:
        strip_count = ceil_div(weight.n, cpu.TILE_COLUMNS)
        thread_count = min(weight.n * weight.k // self._ELEMENTS_PER_THREAD, strip_count)
        decoder = weight.encoding.element.cpu_decoder
        return self._build_schedule(decoder, (0, 0, 0), thread_count, host)


class QuantizeFamily(KernelFamily):
    """csrc/cpu/quantize.h"""

    name = "quantize"

    _ELEMENTS_PER_THREAD = 2048  # The minimum that amortizes waking a thread.

    def create_schedule(self, n: int, k: int, encoding: Encoding, host: Processor) -> Schedule:
        group_size, element = encoding.group_size, encoding.element
        decoder = DENSE_DECODER if element.is_integer else element.cpu_decoder
        tile = (0, 0, k if group_size == PER_CHANNEL else min(group_size, k))
        thread_count = min(n, n * k // self._ELEMENTS_PER_THREAD)
        return self._build_schedule(decoder, tile, thread_count, host)
