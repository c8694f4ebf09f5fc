"""Appends to transformers' `DynamicCache` in place, where its own update copies every position."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torch_mmaops.common import round_up
from torch_mmaops.runtime.cpu.generation import raw_attend

_CAPACITY_MULTIPLE = 256  # The launch cache has an entry for each capacity.
_GROWTH_FACTOR = 1.25


def is_appendable(cache: DynamicCache, layer_index: int) -> bool:
    """Whether updating this layer does nothing but append, and drop what leaves a window."""
    if cache.offloading:
        return False
    layer: Any = cache.layers[layer_index]
    if type(layer) is DynamicSlidingWindowLayer:
        return layer.sliding_window > 1 and not getattr(layer, "record_past", False)
    return type(layer) is DynamicLayer


class MaskConverter:
    """Turns each step's masks, which many layers share, into the kernel's."""

    def __init__(self) -> None:
        self._recent: list[tuple[Tensor, Tensor]] = []

    def convert(self, mask: Tensor, sequence_count: int) -> Tensor:
        for source, converted in self._recent:
            if source is mask:
                return converted
        length = mask.shape[-1]
        addends = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
        converted = mask.new_zeros(
            sequence_count, round_up(length, _CAPACITY_MULTIPLE), dtype=torch.float32
        )
        converted[:, :length] = addends[:, 0, 0]
        self._recent = [(mask, converted), *self._recent[:1]]  # For full and for sliding attention.
        return converted


class CachedAttention:
    """One layer's attention. The cache layer's keys and values become views of larger buffers.

    Only positions after every view are written, so a view that a caller keeps does not change.
    """

    def __init__(self, layer: Any, call: str, masks: MaskConverter) -> None:
        self.layer, self._call, self._masks = layer, call, masks
        self._window = layer.sliding_window if type(layer) is DynamicSlidingWindowLayer else None
        self._keys = self._values = None  # The views that the layer was last given.
        self._begin = self._end = self._capacity = 0

    def _reallocate(self) -> None:
        keys, values = self.layer.keys, self.layer.values
        self._begin, self._end = 0, keys.shape[2]
        self._capacity = round_up(int(_GROWTH_FACTOR * self._end) + 1, _CAPACITY_MULTIPLE)
        shape = (*keys.shape[:2], self._capacity, keys.shape[3])
        self._key_buffer, self._value_buffer = keys.new_empty(shape), values.new_empty(shape)
        self._key_buffer[:, :, : self._end], self._value_buffer[:, :, : self._end] = keys, values

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cos: Any, sin: Any, mask: Any
    ) -> Tensor:
        layer = self.layer
        # Beam search reorders the layer's tensors, and assisted decoding crops them.
        if (
            layer.keys is not self._keys
            or layer.values is not self._values
            or self._end == self._capacity
        ):
            self._reallocate()
        keys, values, begin, end = self._key_buffer, self._value_buffer, self._begin, self._end + 1
        if mask is not None:
            if mask.shape[-1] < end - begin:
                raise ValueError(
                    f"attention_mask must have {end - begin} positions, got {mask.shape[-1]}"
                )
            mask = self._masks.convert(mask, len(keys))
        out = raw_attend(
            query, key, value, cos, sin, keys, values, mask, begin, end - 1, self._call
        )
        if self._window:
            layer.cumulative_length += 1
            begin = max(begin, end - self._window + 1)
        self._begin, self._end = begin, end
        layer.keys = self._keys = keys.narrow(2, begin, end - begin)
        layer.values = self._values = values.narrow(2, begin, end - begin)
        return out
