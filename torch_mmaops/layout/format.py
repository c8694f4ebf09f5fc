"""The sections of a packed weight's buffer.

    tiles        [n tiles][k tiles][bit plane][swizzled tile]   in a byte, the first field is lowest
    scales, ...  [n tiles][groups][tile n]       each of the encoding's `stored_parameters`
    order        [k, in whole tiles] int32       if act-order: each column's source

Each section starts on a multiple of SECTION_ALIGNMENT. Rows and columns past n and k are zero
bytes, and `order` is 0 there. A stack of experts is one such buffer after another.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from math import prod

import torch

from torch_mmaops.common import check_at_least, check_choice, round_up
from torch_mmaops.layout.cpu_tiling import CPU_LAYOUT, get_cpu_tiling
from torch_mmaops.layout.gpu_tiling import get_gpu_tiling
from torch_mmaops.layout.swizzle import Swizzle
from torch_mmaops.weights.encoding import (
    Encoding,
    get_group_count,
    parse_encoding,
)

SECTION_ALIGNMENT = 128  # A GPU's cache line, and two of a CPU's.


@dataclass(frozen=True)
class Section:
    offset_bytes: int
    elements: int
    dtype: torch.dtype

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + self.elements * self.dtype.itemsize


@dataclass(frozen=True)
class WeightFormat:
    """An [n, k] weight of one encoding, in one device family's layout."""

    layout: str  # "cpu", or the family of intrinsics that reads the tiles.
    n: int
    k: int
    encoding: Encoding
    act_order: bool = False
    experts: int | None = None  # Of a stack, [experts, n, k]. All else describes one expert.

    def __post_init__(self) -> None:
        check_at_least("n", self.n, 0)
        check_at_least("k", self.k, 0)
        check_at_least("experts", self.experts or 0, 0)
        element = self.encoding.element
        if element.is_quantized and not element.family:
            raise ValueError(f"element={element.name!r} has no packed layout")
        if self.act_order and not element.is_quantized:
            raise ValueError("a dense weight has no g_idx, got act_order=True")
        if self.act_order and self.encoding.has_super_groups:
            raise ValueError("g_idx must be None if there are super_scales")

    @property
    def dtype(self) -> torch.dtype:
        """See `Encoding.dtype`."""
        return self.encoding.dtype

    @property
    def bits(self) -> int | None:
        """The width of a code; None if dense."""
        return self.encoding.element.bits if self.encoding.is_quantized else None

    @property
    def group_size(self) -> int:
        return self.encoding.group_size

    @cached_property
    def tilings(self) -> tuple[Swizzle, ...]:
        """The order of a tile's elements in each bit plane."""
        element = self.encoding.element
        get_tiling = (
            get_cpu_tiling if self.layout == CPU_LAYOUT else partial(get_gpu_tiling, self.layout)
        )
        return tuple(get_tiling(element.container_bits, bits) for bits in element.planes)

    @cached_property
    def tile(self) -> tuple[int, int]:
        return self.tilings[0].get_extent(0), self.tilings[0].get_extent(1)

    @property
    def padded(self) -> tuple[int, int]:
        """n and k in whole tiles."""
        return round_up(self.n, self.tile[0]), round_up(self.k, self.tile[1])

    @property
    def groups(self) -> int:
        return self.encoding.get_group_count(self.k)

    @cached_property
    def sections(self) -> dict[str, Section]:
        """The sections that this format has, in order."""
        n, k = self.padded
        element = self.encoding.element
        contents = (
            ("tiles", n * k * element.bits // (8 * element.dtype.itemsize), element.dtype),
            *(
                (name, n * get_group_count(self.k, x.group_size), x.dtype)
                for name, x in self.encoding.stored_parameters.items()
            ),
            ("order", k, torch.int32 if self.act_order else None),
        )
        sections, end = {}, 0
        for name, elements, dtype in contents:
            if dtype is not None:
                sections[name] = Section(round_up(end, SECTION_ALIGNMENT), elements, dtype)
                end = sections[name].end_bytes
        return sections

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.k) if self.experts is None else (self.experts, self.n, self.k)

    @cached_property
    def expert_format(self) -> "WeightFormat":
        """The format of one expert of a stack."""
        return replace(self, experts=None)

    @cached_property
    def nbytes(self) -> int:
        end_bytes = max(section.end_bytes for section in self.sections.values())
        return round_up(end_bytes, SECTION_ALIGNMENT) * prod(self.shape[:-2])

    def __str__(self) -> str:
        """The form that crosses the op boundary, such as "cpu 64 256 int4 float16 128 uint8 0".

        A stack of 8 has "8x64" for "64".
        """
        sizes = f"{'x'.join(map(str, self.shape[:-1]))} {self.k}"
        return f"{self.layout} {sizes} {self.encoding} {self.act_order:d}"


@lru_cache(maxsize=1024)
def parse_format(text: str) -> WeightFormat:
    try:
        layout, n, k, *encoding, act_order = text.split()
        check_choice("act_order", act_order, ("0", "1"))
        experts, _, n = n.rpartition("x")
        stored, expert_count = parse_encoding(" ".join(encoding)), int(experts) if experts else None
        return WeightFormat(layout, int(n), int(k), stored, act_order == "1", expert_count)
    except ValueError as error:
        raise ValueError(f"{text!r} is not a weight format: {error}") from None
