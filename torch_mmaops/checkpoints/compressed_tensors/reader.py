"""Reads compressed-tensors checkpoints."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_mmaops.checkpoints.base import Reader
from torch_mmaops.checkpoints.compressed_tensors import SOURCE_ZERO_POINT_SUFFIX
from torch_mmaops.checkpoints.patterns import PatternTable
from torch_mmaops.checkpoints.regrouping import merge_groups, narrow_from_symmetric
from torch_mmaops.checkpoints.scheme import (
    ALL_ROWS,
    INTEGER_WIDTHS,
    Scheme,
    parse_block,
    parse_group_size,
)
from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.checkpoints.small_floats import (
    FP4_SCHEMES,
    read_float_weight,
    read_global_scale,
)
from torch_mmaops.checkpoints.stored_layer import INDEX_DTYPES, StoredLayer
from torch_mmaops.checkpoints.words import (
    WORD_DTYPES,
    add_sign_offset,
    get_word_count,
    unpack_words,
)
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import INTEGER_FAMILY, PER_CHANNEL

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_FUSED_TRANSFORM_LOCATIONS = ("weight_input", "weight_output")  # The others run on activations.


class _ConfigGroup(NamedTuple):
    scheme: Scheme
    is_transposed: bool = False  # Whether its weights are stored as [k, n].


def _parse_element(weights: Settings, strategy: str) -> tuple[int, str]:
    """Returns the bits and the family."""
    if weights.get_choice("type", ("int", "float"), default="int") == "int":
        return weights.get_choice("bits", INTEGER_WIDTHS, default=8), INTEGER_FAMILY
    weights.get_choice("symmetric", (True,), default=True)
    if weights.get_choice("bits", (4, 8), default=8) == 8:
        return 8, "fp8"
    return 4, "nvfp4" if strategy == "tensor_group" else "mxfp4"


def _parse_config_group(config_group: Settings) -> _ConfigGroup:
    config_group.get_choice("format", _FORMATS, default=_FORMATS[0])
    weights = config_group.get_section("weights")
    default_strategy = "channel" if weights.get("group_size") == PER_CHANNEL else "group"
    strategy = weights.get_choice(
        "strategy", _STRATEGIES, default=default_strategy if "group_size" in weights else "tensor"
    )
    bits, family = _parse_element(weights, strategy)
    act_order = weights.get("actorder") in (True, "group", "dynamic")
    scheme = Scheme(bits, PER_CHANNEL, weights.get_bool("symmetric", True), act_order, family)
    if strategy in ("tensor", "channel"):
        return _ConfigGroup(replace(scheme, block_rows=ALL_ROWS if strategy == "tensor" else 1))
    if strategy != "block":
        group_size = parse_group_size(weights.get_entry("group_size", default=PER_CHANNEL))
        return _ConfigGroup(replace(scheme, group_size=group_size))
    block = weights.get_entry("block_structure")
    if isinstance(block.value, str):  # Such as "128x128".
        block = block._replace(value=[int(x) for x in block.value.split("x") if x.isdecimal()])
    is_transposed = block.check_type(list)[1:] == [1]
    if is_transposed:
        block = block._replace(value=block.value[::-1])
    return _ConfigGroup(replace(scheme, **parse_block(block)), is_transposed)


def _check_transforms_are_fused(settings: Settings) -> None:
    for entry in settings.get_section("transform_config").get_members("config_groups").values():
        transform = Settings(entry)
        for target in transform.get_entry("apply", default=[]).list_items():
            Settings(target).get_choice("location", _FUSED_TRANSFORM_LOCATIONS)


def _read_integer_codes(layer: StoredLayer, bits: int, shape: list[int]) -> Tensor:
    if layer.has_tensor("weight_packed") or layer.has_tensor("weight_shape"):
        if (stored_shape := layer.read_tensor("weight_shape", [2], INDEX_DTYPES).tolist()) != shape:
            raise ValueError(
                f"{layer.describe('weight_shape')} must be {shape}, got {stored_shape}"
            )
        packed_shape = [shape[0], get_word_count(shape[1], bits)]
        words = layer.read_tensor("weight_packed", packed_shape, WORD_DTYPES)
        return unpack_words(words, bits, shape[1])
    values = layer.read_tensor("weight", shape, (torch.int8,))
    if not -(2 ** (bits - 1)) <= int(values.min()) <= int(values.max()) < 2 ** (bits - 1):
        raise ValueError(f"{layer.describe('weight')} has values that need more than {bits} bits")
    return add_sign_offset(values, bits)


def _read_zero_points(layer: StoredLayer, scheme: Scheme) -> Tensor | None:
    suffix, default = "weight_zero_point", scheme.element.default_zero_point
    if scheme.symmetric and not layer.has_tensor(suffix):
        return None
    if layer.read_unchecked(suffix).dtype == torch.int32:
        shape = [get_word_count(layer.n, scheme.bits), scheme.get_group_count(layer.k)]
        words = layer.read_tensor(suffix, shape, WORD_DTYPES)
        zeros = unpack_words(words.t(), scheme.bits, layer.n).t()
    else:
        zeros = layer.read_block_parameters(suffix, scheme, (torch.int8,)).short() + default
    if scheme.symmetric and (zeros != default).any():
        raise ValueError(f"{layer.describe(suffix)} is not zero, but the config has symmetric=True")
    return zeros


def _read_group_indices(layer: StoredLayer, scheme: Scheme) -> Tensor | None:
    if not scheme.act_order and not layer.has_tensor("weight_g_idx"):
        return None
    g_idx = layer.read_tensor("weight_g_idx", [layer.k], INDEX_DTYPES)
    return None if (g_idx == -1).all() else g_idx  # -1 means "not reordered".


def _read_integer_weight(layer: StoredLayer, scheme: Scheme) -> Unpacked:
    weight = scheme.create_weight(
        _read_integer_codes(layer, scheme.bits, [layer.n, layer.k]),
        layer.read_block_parameters("weight_scale", scheme),
        _read_zero_points(layer, scheme),
        _read_group_indices(layer, scheme),
    )
    if not scheme.symmetric or not all(
        map(layer.has_tensor, ("weight_packed", SOURCE_ZERO_POINT_SUFFIX))
    ):
        return weight
    zeros = layer.read_block_parameters(SOURCE_ZERO_POINT_SUFFIX, scheme, (torch.uint8,))
    return narrow_from_symmetric(weight, zeros) or weight


def _read_float_weight(layer: StoredLayer, scheme: Scheme) -> Unpacked:
    weight = read_float_weight(layer, scheme, "weight" if scheme.bits == 8 else "weight_packed")
    suffix = "weight_zero_point"
    if layer.has_tensor(suffix) and layer.read_unchecked(suffix).float().any():
        raise ValueError(f"{layer.describe(suffix)} must be zero for {scheme.family} weights")
    weight = weight._replace(g_idx=_read_group_indices(layer, scheme))
    if scheme.family != "nvfp4":
        return weight
    global_scale = read_global_scale(layer, "weight_global_scale").reciprocal()
    if not global_scale.isfinite().all():
        raise ValueError(f"{layer.describe('weight_global_scale')} must not be zero")
    return weight._replace(global_scale=global_scale)


def _read_transposed_weight(layer: StoredLayer, scheme: Scheme) -> Unpacked:
    if "Conv1D" not in layer.class_names or scheme.family != INTEGER_FAMILY:
        raise ValueError(f"{layer.name} cannot have block_structure=[{scheme.group_size}, 1]")
    shape = [scheme.get_group_count(layer.k), layer.n]
    scales = layer.read_parameters("weight_scale", shape).t()
    codes = _read_integer_codes(layer, scheme.bits, [layer.k, layer.n]).t()
    if scheme.symmetric:
        return scheme.create_weight(codes, scales)
    zeros = layer.read_parameters("weight_zero_point", shape, (torch.int8,)).t()
    return scheme.create_weight(codes, scales, zeros.short() + scheme.element.default_zero_point)


class CompressedTensorsReader(Reader):
    marker_suffixes = ("weight_packed", "weight_scale")

    def __init__(self, settings: Settings) -> None:
        _check_transforms_are_fused(settings)
        settings.get_section("sparsity_config").get_choice("format", ("dense",), default="dense")
        self.entry = settings.get_entry("config_groups")
        self.groups_by_target: dict[str, _ConfigGroup] = {}
        patterns = {}
        for config_group in map(Settings, settings.get_members("config_groups").values()):
            if "weights" not in config_group:  # It describes activations only.
                continue
            if "format" not in config_group:
                settings.get_choice("format", _FORMATS)
            group = _parse_config_group(config_group)
            for target in config_group.get_strings("targets"):
                self.groups_by_target[target.value] = group
                if target.value.startswith("re:"):
                    patterns[target.value] = (target.value.removeprefix("re:"), target, group)
        if not self.groups_by_target:
            raise ValueError(
                f"{self.entry} must have weights and targets, got {self.entry.value!r}"
            )
        self.patterns = PatternTable(patterns[target] for target in sorted(patterns))

    def _find_config_group(self, layer: StoredLayer) -> _ConfigGroup:
        """The precedence is: the layer's name, patterns in sorted order, the layer's class."""
        by_name, by_class = (
            [self.groups_by_target[name] for name in names if name in self.groups_by_target]
            for names in (layer.names, (*layer.class_names, "Linear"))
        )
        for group in by_name or self.patterns.find_values(layer.names) or by_class:
            return group
        raise ValueError(f"{layer.name} is quantized, but matches no targets of {self.entry}")

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        scheme, is_transposed = self._find_config_group(layer)
        if is_transposed:
            return merge_groups(_read_transposed_weight(layer, scheme))
        if scheme.family == INTEGER_FAMILY:
            return merge_groups(_read_integer_weight(layer, scheme))
        weight = _read_float_weight(layer, scheme)
        return weight if scheme.family in FP4_SCHEMES else merge_groups(weight)
