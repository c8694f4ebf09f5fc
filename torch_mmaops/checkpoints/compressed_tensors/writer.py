"""Writes compressed-tensors checkpoints, which transformers and vLLM load."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_mmaops.checkpoints.base import (
    LayerFormat,
    Writer,
    check_representable,
    get_name_in_block,
)
from torch_mmaops.checkpoints.compressed_tensors import SOURCE_ZERO_POINT_SUFFIX
from torch_mmaops.checkpoints.regrouping import split_groups, widen_to_symmetric
from torch_mmaops.checkpoints.scheme import INTEGER_WIDTHS, Scheme
from torch_mmaops.checkpoints.small_floats import FP4_SCHEMES, check_standard_fp4, get_global_scale
from torch_mmaops.checkpoints.words import get_zero_point_fields, pack_words
from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.layout.bit_fields import pack_fields
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import E4M3, INTEGER_FAMILY, PER_CHANNEL, Element, get_element

_FORMATS = {
    INTEGER_FAMILY: "pack-quantized",
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
_FP4_SETTINGS = {
    "nvfp4": {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    "mxfp4": {"scale_dtype": "torch.uint8"},
}
_EXPERTS_PATTERN = r"re:.*experts\.\d+\."
# Keeps a head dense that only the loading class has, such as a classifier's.
_OUTSIDE_BLOCKS_PATTERN = r"re:(?!.*\.\d+\.)"


def _find_common_scheme(
    formats: Mapping[str, WeightFormat], element: Element, is_transposed: bool
) -> Scheme:
    """Returns one scheme for all of `formats`, since some readers use only the first scheme.

    The format has no partial last group, so groups are split: k=576 with group_size=128 is written
    with group_size=64.
    """
    family = str(element.family)
    if family in FP4_SCHEMES:
        for name, weight in formats.items():
            check_standard_fp4(name, weight)
        return FP4_SCHEMES[family]
    symmetric = all(weight.encoding.zero_point_dtype is None for weight in formats.values())
    group_sizes = {weight.group_size for weight in formats.values()} - {PER_CHANNEL}
    if not group_sizes and not is_transposed:
        return Scheme(element.bits, PER_CHANNEL, symmetric, family=family)
    for name, weight in formats.items():
        if weight.k % element.min_group_size:
            raise ValueError(
                f"{name} has in_features={weight.k}, not a multiple of {element.min_group_size}"
            )
    group_size = math.gcd(*group_sizes, *(weight.k for weight in formats.values()))
    return Scheme(element.bits, group_size, symmetric, family=family)


def _describe_weights(scheme: Scheme, is_transposed: bool) -> dict[str, Any]:
    settings = {
        "type": "int" if scheme.family == INTEGER_FAMILY else "float",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        "dynamic": False,
    }
    if is_transposed:
        return settings | {"strategy": "block", "block_structure": [scheme.group_size, 1]}
    if scheme.group_size == PER_CHANNEL:
        return settings | {"strategy": "channel", "group_size": None}
    groups = {"strategy": "group", "group_size": scheme.group_size}
    return settings | groups | _FP4_SETTINGS.get(scheme.family, {})


def _find_divisor(name: str, global_scale: Tensor) -> Tensor:
    """Returns the float32 whose reciprocal is exactly `global_scale`."""
    divisor = global_scale.reciprocal()
    if not divisor.reciprocal().equal(global_scale) or not divisor.isfinite():
        raise ValueError(f"{name} has a global scale that is no float32's reciprocal")
    return divisor


def _write_fp4_layer(name: str, weight: Unpacked) -> dict[str, Tensor]:
    assert weight.scales is not None
    tensors = {"weight_packed": pack_fields(weight.values, 4)}
    if weight.family == "mxfp4":
        return tensors | {"weight_scale": weight.scales.view(torch.uint8)}
    divisor = _find_divisor(name, get_global_scale(name, weight))
    return tensors | {"weight_scale": weight.scales, "weight_global_scale": divisor}


def _find_symmetric_element(formats: Collection[WeightFormat]) -> Element | None:
    """Returns the integer that represents all of `formats` with no zero points, if any does."""
    encodings = {weight.encoding for weight in formats}
    if not all(x.element.is_integer and not x.has_fractional_zero_point for x in encodings):
        return None
    required_bits = max(x.element.bits + bool(x.zero_point_dtype) for x in encodings)
    return next((get_element(bits) for bits in INTEGER_WIDTHS if bits >= required_bits), None)


class CompressedTensorsWriter(Writer):
    format_name = "compressed-tensors"

    def __init__(self, layers: Mapping[str, LayerFormat], dense_names: list[str]) -> None:
        self.is_transposed = any(layer.is_conv1d for layer in layers.values())
        experts = [layer.weight for layer in layers.values() if layer.is_merged_expert]
        expert_element = _find_symmetric_element(experts) if experts else None
        # A config group has the layers of one element that are all experts, or none.
        groups: dict[tuple[bool, Element], dict[str, WeightFormat]] = {}
        for name, layer in layers.items():
            weight, element = layer.weight, layer.weight.encoding.element
            check_representable(
                name, weight, [INTEGER_FAMILY] if layer.is_conv1d else list(_FORMATS)
            )
            if layer.is_merged_expert and weight.encoding.has_global_scale:
                raise ValueError(f"transformers would ignore the global scale of {name}")
            if layer.is_merged_expert and expert_element not in (None, element):
                element = expert_element
                weight = replace(weight, encoding=replace(weight.encoding, zero_point_dtype=None))
            groups.setdefault((layer.is_merged_expert, element), {})[name] = weight
            # transformers reads a Conv1D only with `dequantize`, which needs a single scheme.
            if self.is_transposed and (not layer.is_conv1d or len(groups) > 1):
                raise ValueError(f"{name} differs in type or bits from the model's Conv1D layers")

        self.schemes: dict[str, Scheme] = {}
        default_targets = {
            False: "Conv1D" if self.is_transposed else "Linear",
            True: _EXPERTS_PATTERN,
        }
        config_groups, is_unique = [], True
        for (is_expert, element), formats in groups.items():
            scheme = _find_common_scheme(formats, element, self.is_transposed)
            self.schemes |= dict.fromkeys(formats, scheme)
            is_unique &= is_expert in default_targets
            target = default_targets.pop(is_expert, None)
            config_groups.append(
                {
                    "targets": [target] if target else list(formats),
                    "format": _FORMATS[scheme.family],
                    "input_activations": None,
                    "weights": _describe_weights(scheme, self.is_transposed),
                }
            )
        format_names = {group["format"] for group in config_groups}
        has_blocks = all(map(get_name_in_block, layers))
        self.config = {
            "quant_method": "compressed-tensors",
            "format": format_names.pop() if len(format_names) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": group for i, group in enumerate(config_groups)},
            "ignore": [*dense_names, _OUTSIDE_BLOCKS_PATTERN] if has_blocks else dense_names,
            # Otherwise transformers removes each layer's `weight` until the first forward, and
            # models that initialize theirs explicitly, such as Falcon and T5, fail to load.
            # With it, transformers uses one scheme, and misnames a layer with "weight" in its name.
            "dequantize": is_unique and not any("weight" in name for name in layers),
        }

    def write_layer(self, name: str, weight: Unpacked) -> dict[str, Tensor]:
        scheme = self.schemes[name]
        if scheme.family in FP4_SCHEMES:
            return _write_fp4_layer(name, weight)
        weight, tensors = split_groups(weight, scheme.group_size), {}
        if scheme.bits != weight.bits:
            tensors[SOURCE_ZERO_POINT_SUFFIX] = get_zero_point_fields(name, weight)
            weight = widen_to_symmetric(weight, scheme.bits)
        assert weight.scales is not None
        codes = weight.values
        scales = weight.scales if weight.scales.dtype in FLOAT_DTYPES else weight.scales.float()
        if scheme.family != INTEGER_FAMILY:
            return {"weight": codes.view(E4M3), "weight_scale": scales}
        if self.is_transposed:
            codes, scales = codes.t(), scales.t()
        tensors |= {
            "weight_packed": pack_words(codes, scheme.bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(codes.shape),
        }
        if self.is_transposed:
            # A release of transformers that ignores `dequantize` would initialize this layer
            # randomly. With an empty weight, it raises instead.
            tensors["weight"] = scales.new_empty(0)
        if scheme.symmetric:
            return tensors
        zeros = get_zero_point_fields(name, weight).t()
        if self.is_transposed:
            zeros = (zeros.short() - scheme.element.default_zero_point).to(torch.int8)
            return tensors | {"weight_zero_point": zeros}
        return tensors | {"weight_zero_point": pack_words(zeros, scheme.bits).t()}
