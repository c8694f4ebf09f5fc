"""How a weight's stored bits become values.

An `Encoding` is an `Element`, and the quantization parameters that each group of a row shares:

    weight[n, k] = (value(code[n, k]) - zero_point[n, group]) * scale[n, group] + offset[n, group]

A weight has zero points or offsets, never both. Scales can have a second level: a float32 *global
scale* per row, as in NVFP4; or, as in GGUF's K-quants, int8 scales and offsets under a float16
*super-scale* and *super-offset* for each SUPER_GROUP_SIZE columns.

Neither class depends on a layout or a shape: `layout.format.WeightFormat` adds those. This module
and `elements` import only `common`, so every layer may use them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from torch_mmaops.common import FLOAT_DTYPES, ceil_div, check_choice, get_dtype_name
from torch_mmaops.weights.elements import (
    E4M3,
    E8M0,
    ELEMENTS,
    PER_CHANNEL,
    Element,
)

SUPER_GROUP_SIZE = 256  # kSuperGroupSize in csrc/common/params.h.
SCALE_DTYPES = (*FLOAT_DTYPES, E4M3, E8M0, torch.int8)
PLAIN_CODE_ELEMENTS = {x.dtype: x for x in ELEMENTS.values() if x.is_quantized and not x.family}


def get_group_count(k: int, group_size: int) -> int:
    return 1 if group_size == PER_CHANNEL else ceil_div(k, group_size)


class Parameter(NamedTuple):
    """A tensor of quantization parameters: [n, get_group_count(k, group_size)]."""

    dtype: torch.dtype
    group_size: int


@dataclass(frozen=True)
class Encoding:
    """An element, and the types and groups of its quantization parameters."""

    element: Element
    scale_dtype: torch.dtype | None = None  # None if dense; int8 if under super-scales.
    group_size: int = PER_CHANNEL
    zero_point_dtype: torch.dtype | None = None  # None if all are `default_zero_point`.
    offset_dtype: torch.dtype | None = None
    has_global_scale: bool = False

    def __post_init__(self) -> None:
        if not self.is_quantized:
            if self.parameters or self.group_size != PER_CHANNEL:
                raise ValueError(f"a dense weight has no scales, zeros or group_size, got '{self}'")
            return
        self.element.check_group_size(self.group_size)
        scale_dtypes = SCALE_DTYPES if self.element.family else FLOAT_DTYPES
        check_choice("the dtype of scales", self.scale_dtype, scale_dtypes)
        check_choice("the dtype of zeros", self.zero_point_dtype, self._list_zero_point_dtypes())
        check_choice("the dtype of offsets", self.offset_dtype, self._list_offset_dtypes())
        for first, second in _EXCLUSIVE_PARAMETERS:
            if first in self.parameters and second in self.parameters:
                raise ValueError(f"{first} must be None if there are {second}")
        if self.has_super_groups:
            check_choice("group_size under super_scales", self.group_size, (16, 32, 64, 128))

    def _list_zero_point_dtypes(self) -> tuple[torch.dtype | None, ...]:
        if not self.element.is_integer:
            return (None,)
        # `pack_quantized` converts integer zero points to uint8; a graph's are read as they are.
        integers = (torch.uint8,) if self.element.family else (torch.uint8, torch.int8)
        return (None, *integers, *FLOAT_DTYPES)

    def _list_offset_dtypes(self) -> tuple[torch.dtype | None, ...]:
        if not self.element.is_integer:
            return (None,)
        return (None, torch.int8) if self.has_super_groups else (None, *FLOAT_DTYPES)

    @classmethod
    def for_dense(cls, dtype: torch.dtype) -> "Encoding":
        check_choice("dtype", dtype, FLOAT_DTYPES)
        return cls(ELEMENTS[get_dtype_name(dtype)])

    @classmethod
    def for_quantized(
        cls, element: Element, dtype: torch.dtype, group_size: int, symmetric: bool = False
    ) -> "Encoding":
        """The encoding that `quantize` gives a weight of `dtype`."""
        return cls(
            element,
            element.scale_dtype or dtype,
            group_size,
            torch.uint8 if element.is_integer and not symmetric else None,
            has_global_scale=element.scale_dtype == E4M3,
        )

    @classmethod
    def for_plain_codes(
        cls,
        code_dtype: torch.dtype,
        scale_dtype: torch.dtype,
        group_size: int,
        zero_point_dtype: torch.dtype | None = None,
        offset_dtype: torch.dtype | None = None,
    ) -> "Encoding":
        """The encoding of an unpacked matrix of uint8, int8 or float8 codes."""
        check_choice("the dtype of codes", code_dtype, PLAIN_CODE_ELEMENTS)
        element = PLAIN_CODE_ELEMENTS[code_dtype]
        return cls(element, scale_dtype, group_size, zero_point_dtype, offset_dtype)

    @property
    def is_quantized(self) -> bool:
        return self.element.is_quantized

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the scales, or of the elements if dense; float32 if scales are bytes."""
        stored = self.scale_dtype or self.element.dtype
        return stored if stored in FLOAT_DTYPES else torch.float32

    @property
    def default_zero_point(self) -> int:
        return 0 if self.offset_dtype else self.element.default_zero_point

    @property
    def has_fractional_zero_point(self) -> bool:
        """Whether a zero point may be other than one of the codes."""
        return self.zero_point_dtype not in (None, self.element.dtype)

    @property
    def has_super_groups(self) -> bool:
        return self.scale_dtype == torch.int8

    @property
    def has_nibble_parameters(self) -> bool:
        """Whether a group's scale and offset share a byte, as in Q2_K: two would add a fifth."""
        return self.element.bits == 2 and self.offset_dtype == torch.int8

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The tensors besides the codes, by their names in `pack_quantized`."""
        super_dtype = torch.float16 if self.has_super_groups else None
        candidates = {
            "scales": (self.scale_dtype, self.group_size),
            "zeros": (self.zero_point_dtype, self.group_size),
            "offsets": (self.offset_dtype, self.group_size),
            "global_scale": (torch.float32 if self.has_global_scale else None, PER_CHANNEL),
            "super_scales": (super_dtype, SUPER_GROUP_SIZE),
            "super_offsets": (self.offset_dtype and super_dtype, SUPER_GROUP_SIZE),
        }
        return {name: Parameter(x, size) for name, (x, size) in candidates.items() if x}

    @cached_property
    def stored_parameters(self) -> dict[str, Parameter]:
        """Those of `parameters` that have storage of their own in a packed weight."""
        shared = "offsets" if self.has_nibble_parameters else None
        return {name: x for name, x in self.parameters.items() if name != shared}

    def get_group_count(self, k: int) -> int:
        return get_group_count(k, self.group_size)

    def get_row_bytes(self, k: int) -> int:
        """Returns the size of `k` elements with their parameters, without padding."""
        stored = self.stored_parameters.values()
        parameter_bytes = sum(get_group_count(k, x.group_size) * x.dtype.itemsize for x in stored)
        return ceil_div(k * self.element.bits, 8) + parameter_bytes

    def with_group_size(self, group_size: int) -> "Encoding":
        return replace(self, group_size=group_size)

    def __str__(self) -> str:
        """The form that crosses the op boundary.

        For example "int4 float16 128 uint8", "int4 int8 32 int8 offsets" for Q4_K, and
        "nvfp4 float8_e4m3fn 16 none global".
        """
        scales, zeros = (
            get_dtype_name(dtype) if dtype else "none"
            for dtype in (self.scale_dtype, self.zero_point_dtype or self.offset_dtype)
        )
        suffix = " offsets" if self.offset_dtype else " global" if self.has_global_scale else ""
        return f"{self.element.name} {scales} {self.group_size} {zeros}{suffix}"


_EXCLUSIVE_PARAMETERS = (
    ("zeros", "offsets"),
    ("zeros", "super_scales"),
    ("global_scale", "offsets"),
    ("global_scale", "super_scales"),
)


def _parse_dtype(name: str) -> torch.dtype | None:
    dtype = getattr(torch, name, None)
    if name != "none" and not isinstance(dtype, torch.dtype):
        raise ValueError(f"expected a dtype or 'none', got {name!r}")
    return dtype


def parse_encoding(text: str) -> Encoding:
    """The inverse of `str(encoding)`."""
    name, scales, group_size, zeros, *rest = text.split()
    suffix = " ".join(rest)
    check_choice("element", name, ELEMENTS)
    check_choice("the suffix", suffix, ("", "offsets", "global"))
    zero_points, offsets = ("none", zeros) if suffix == "offsets" else (zeros, "none")
    return Encoding(
        ELEMENTS[name],
        _parse_dtype(scales),
        int(group_size),
        _parse_dtype(zero_points),
        _parse_dtype(offsets),
        has_global_scale=suffix == "global",
    )
