"""A weight as plain tensors, in no device's layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.weights.elements import INTEGER_FAMILY, PER_CHANNEL, get_element
from torch_mmaops.weights.encoding import Encoding

PARAMETER_NAMES = ("scales", "zeros", "offsets", "global_scale", "super_scales", "super_offsets")
_BLOCK_ELEMENTS = 1 << 20  # Dequantized at a time, so that the temporaries stay in cache.


class _UnpackedFields(NamedTuple):
    values: Tensor  # [n, k]: floats, or uint8 codes, one per byte.
    scales: Tensor | None = None  # [n, groups]
    zeros: Tensor | None = None  # [n, groups]; None is the encoding's default zero point.
    g_idx: Tensor | None = None  # [k] int32, each column's group; None is column // group_size.
    bits: int | None = None
    group_size: int = PER_CHANNEL


class Unpacked(_UnpackedFields):
    """A tuple of six fields.

    As in `os.stat_result`, anything further is an attribute only, so that code which unpacks the
    tuple keeps working. In a stack, every tensor has a leading axis of experts.
    """

    family: str = INTEGER_FAMILY  # With `bits`, it selects the element.
    offsets: Tensor | None = None  # [n, groups]
    global_scale: Tensor | None = None  # [n, 1]
    super_scales: Tensor | None = None  # [n, super-groups]
    super_offsets: Tensor | None = None

    @classmethod
    def from_encoding(
        cls,
        encoding: Encoding,
        values: Tensor,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
        g_idx: Tensor | None = None,
        **parameters: Tensor | None,
    ) -> "Unpacked":
        element = encoding.element
        if not element.is_quantized:
            return cls(values)
        assert element.family, f"element={element.name!r} has no packed layout"
        unpacked = cls(values, scales, zeros, g_idx, element.bits, encoding.group_size)
        return unpacked._replace(family=element.family, **parameters)

    def _replace(self, **changes: Any) -> "Unpacked":  # type: ignore[override, misc]
        fields = {name: changes.pop(name) for name in self._fields if name in changes}
        assert changes.keys() <= {"family", *PARAMETER_NAMES}, f"unknown fields: {list(changes)}"
        unpacked = super()._replace(**fields)
        vars(unpacked).update(vars(self), **changes)
        return unpacked

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The tensors that `Encoding.parameters` describes."""
        return {name: x for name in PARAMETER_NAMES if (x := getattr(self, name)) is not None}

    @property
    def encoding(self) -> Encoding:
        if self.bits is None:
            return Encoding.for_dense(self.values.dtype)
        dtypes = {name: x.dtype for name, x in self.parameters.items()}
        return Encoding(
            get_element(self.bits, self.family),
            dtypes["scales"],
            self.group_size,
            dtypes.get("zeros"),
            dtypes.get("offsets"),
            has_global_scale="global_scale" in dtypes,
        )

    def map_rows(self, transform: Callable[[Tensor], Tensor]) -> "Unpacked":
        """Applies `transform` to each tensor but `g_idx`: a matrix's first axis is n."""
        tensors = {"values": self.values, **self.parameters}
        return self._replace(**{name: transform(x) for name, x in tensors.items()})

    def to(self, device: torch.device) -> "Unpacked":
        moved = self.map_rows(lambda x: x.to(device))
        return moved if self.g_idx is None else moved._replace(g_idx=self.g_idx.to(device))

    def get_expert(self, index: int) -> "Unpacked":
        expert = self.map_rows(lambda x: x[index])
        return expert if self.g_idx is None else expert._replace(g_idx=self.g_idx[index])

    def format(self, layout: str) -> WeightFormat:
        *experts, n, k = self.values.shape
        return WeightFormat(layout, n, k, self.encoding, self.g_idx is not None, *experts)

    def get_group_indices(self) -> Tensor:
        """Returns `g_idx`, or what its absence means."""
        if self.g_idx is not None:
            return self.g_idx
        k = self.values.shape[-1]
        size = max(k, 1) if self.group_size == PER_CHANNEL else self.group_size
        return torch.arange(k, dtype=torch.int32, device=self.values.device) // size

    def merge_super_groups(self) -> "Unpacked":
        """Returns the same values under one level of float32 scales, which is exact."""
        encoding, merged = self.encoding, {}
        for name, x in self.parameters.items():
            if second_level := encoding.parameters.get(f"super_{name}"):
                factors = self.parameters[f"super_{name}"].float()
                factors = factors.repeat_interleave(second_level.group_size // self.group_size, -1)
                merged[name] = x * factors[..., : x.shape[-1]]
        return self._replace(**merged, super_scales=None, super_offsets=None)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Returns the weight, computed in float32 or wider and rounded once."""
        if self.bits is None:
            return self.values.to(dtype)
        result = self.values.new_empty(self.values.shape, dtype=dtype)
        if result.ndim == 3:
            for index in range(len(result)):
                result[index] = self.get_expert(index).dequantize(dtype)
            return result
        (n, k), groups = result.shape, self.get_group_indices()
        compute_dtype = torch.promote_types(dtype, torch.float32)
        block_rows = max(1, _BLOCK_ELEMENTS // max(k, 1))
        for start in range(0, n, block_rows):
            rows = slice(start, start + block_rows)
            result[rows] = self.slice_rows(rows)._dequantize_block(groups.long(), compute_dtype)
        return result

    def slice_rows(self, rows: slice) -> "Unpacked":
        return self.map_rows(lambda x: x[rows])

    def _dequantize_block(self, groups: Tensor, dtype: torch.dtype) -> Tensor:
        encoding, parameters = self.encoding, self.merge_super_groups().parameters
        block = encoding.element.decode_values(self.values, dtype)

        def expand(name: str) -> Tensor:
            return parameters[name].to(dtype).gather(1, groups.expand_as(block))

        if "zeros" in parameters:
            block -= expand("zeros")
        elif encoding.default_zero_point:
            block -= encoding.default_zero_point
        block *= expand("scales")
        if "offsets" in parameters:
            block += expand("offsets")
        if "global_scale" in parameters:
            block *= parameters["global_scale"]
        return block
