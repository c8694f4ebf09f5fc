"""`Scheme`: the settings of one quantized layer. Its tensors determine the rest of its Encoding."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_mmaops.checkpoints.settings import Entry
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import (
    INTEGER_FAMILY,
    PER_CHANNEL,
    Element,
    get_element,
    list_public_elements,
)
from torch_mmaops.weights.encoding import get_group_count

ALL_ROWS = -1  # The block_rows of a weight whose rows all share their scales.
INTEGER_WIDTHS = tuple(element.bits for element in list_public_elements() if element.is_integer)


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int
    symmetric: bool = True
    act_order: bool = False
    family: str = INTEGER_FAMILY
    block_rows: int = 1  # A stored scale covers this many rows and group_size columns.

    @property
    def element(self) -> Element:
        return get_element(self.bits, self.family)

    def get_group_count(self, k: int) -> int:
        return get_group_count(k, self.group_size)

    def create_weight(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        g_idx: Tensor | None = None,
    ) -> Unpacked:
        weight = Unpacked(codes, scales, zeros, g_idx, self.bits, self.group_size)
        return weight._replace(family=self.family)


FP8_PER_CHANNEL = Scheme(8, PER_CHANNEL, family="fp8")
FP8_PER_TENSOR = Scheme(8, PER_CHANNEL, family="fp8", block_rows=ALL_ROWS)
MXFP8 = Scheme(8, 32, family="fp8")
NVFP4 = Scheme(4, 16, family="nvfp4")
MXFP4 = Scheme(4, 32, family="mxfp4")


def parse_group_size(entry: Entry) -> int:
    group_size = entry.parse_integer()
    try:
        get_element(None).check_group_size(group_size)
    except ValueError as error:
        raise ValueError(f"{entry} is not supported: {error}") from None
    return group_size


def parse_block(entry: Entry) -> dict[str, Any]:
    """Converts a block's [rows, columns] to the fields of a Scheme."""
    sizes = entry.list_items()
    if len(sizes) != 2 or sizes[0].parse_integer() < 1:
        raise ValueError(f"{entry} must be two positive integers, got {entry.value!r}")
    return {"block_rows": sizes[0].parse_integer(), "group_size": parse_group_size(sizes[1])}
