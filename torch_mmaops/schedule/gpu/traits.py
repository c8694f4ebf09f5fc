"""What a GPU kernel is specialised on: a problem's types and ways of access, without its sizes."""

from enum import Enum
from math import gcd
from typing import NamedTuple

import torch

from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.gpu_tiling import TILE_K
from torch_mmaops.schedule.problem import Problem, Strided
from torch_mmaops.weights.elements import E4M3, E8M0, GPU_TABLE_DECODER, PER_CHANNEL
from torch_mmaops.weights.encoding import Encoding

VECTOR_BYTES = 16


class Access(Enum):
    """How an operand can be read. The values are csrc/gpu/operands.h's."""

    PACKED = "kPacked"
    K_MAJOR = "kKMajor"
    MN_MAJOR = "kMnMajor"
    STRIDED = "kStrided"
    GATHERED = "kGathered"


class KernelTraits(NamedTuple):
    dtype: torch.dtype  # Of the activations.
    a: Access
    b: Access
    encoding: Encoding  # Of b. Its group_size is PER_CHANNEL whenever a row has one group.
    batched: bool = False

    @property
    def bits(self) -> int:
        """Per weight."""
        return self.encoding.element.bits

    @property
    def scales(self) -> torch.dtype | None:
        return self.encoding.scale_dtype

    @property
    def zeros(self) -> torch.dtype | None:
        """Or offsets, unless the scales' bytes hold them: kernels read both in the same way."""
        stored = self.encoding.stored_parameters
        return next((stored[x].dtype for x in ("zeros", "offsets") if x in stored), None)

    @property
    def group_size(self) -> int:
        """0 if a row has one group, or none."""
        return max(self.encoding.group_size, 0)

    def list_block_parameters(self, block_k: int) -> list[tuple[int, int]]:
        """For each array that a main loop reads: its itemsize, and a row's count in one K block."""
        span_count = block_k // gcd(block_k, self.group_size)
        return [
            (x.dtype.itemsize, 1 if name.startswith("super_") else span_count)
            for name, x in self.encoding.stored_parameters.items()
            if name != "global_scale"
        ]

    # These follow the constants of the decoders in csrc/gpu/decoders.

    @property
    def adds_offset(self) -> bool:
        return self.encoding.has_fractional_zero_point or self.encoding.offset_dtype is not None

    @property
    def scales_weights(self) -> bool:
        is_e2m1 = self.bits == 4 and self.encoding.element.scale_dtype in (E4M3, E8M0)
        return is_e2m1 and self.scales == E4M3 and self.group_size == 16

    @property
    def has_table_decoder(self) -> bool:
        return self.encoding.element.gpu_decoder == GPU_TABLE_DECODER

    @property
    def min_block_k(self) -> int:
        """Bit planes follow each other within a packed tile, so their K block is a whole one."""
        return 1 if self.bits == self.encoding.element.container_bits else TILE_K


def get_access(operand: Strided, rows: int, k: int) -> Access:
    def is_whole_vectors(*counts: int) -> bool:
        size = operand.dtype.itemsize
        aligned = all(count * size % VECTOR_BYTES == 0 for count in (*counts, *operand.batch))
        return aligned and operand.alignment >= VECTOR_BYTES

    if operand.col == 1 and is_whole_vectors(k, operand.row):
        return Access.K_MAJOR
    if operand.row == 1 and is_whole_vectors(rows, operand.col):
        return Access.MN_MAJOR
    return Access.STRIDED


def _normalize_encoding(encoding: Encoding, k: int) -> Encoding:
    """Every group size that covers a whole row runs the same kernel."""
    covers_row = encoding.group_size >= k and not encoding.has_super_groups
    return encoding.with_group_size(PER_CHANNEL) if covers_row else encoding


def get_packed_traits(weight: WeightFormat, dtype: torch.dtype, a: Access) -> KernelTraits:
    return KernelTraits(dtype, a, Access.PACKED, _normalize_encoding(weight.encoding, weight.k))


def get_kernel_traits(problem: Problem) -> KernelTraits:
    b, a_access = problem.b, get_access(problem.a, problem.m, problem.k)
    if isinstance(b, WeightFormat):
        a_access, b_access = Access.GATHERED if b.act_order else a_access, Access.PACKED
    else:
        b_access = get_access(b, problem.n, problem.k)
    encoding = _normalize_encoding(problem.encoding, problem.k)
    return KernelTraits(problem.a.dtype, a_access, b_access, encoding, bool(problem.batch))
