"""AMD Quark's `real_quantized` exports.

fp8, fp4   weight, weight_scale: see small_floats.py; NVFP4's weight_scale_2 multiplies
integers   weight [n, k], weight_scale and weight_zero_point [n] or scalars; with groups, all three
           are transposed. 4-bit fields fill int32 words along the last axis, in AWQ's order if
           pack_method is "reorder". Signed types are two's complement.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mmaops.checkpoints.awq import unpack_nibbles
from torch_mmaops.checkpoints.base import Reader
from torch_mmaops.checkpoints.patterns import PatternTable, translate_glob
from torch_mmaops.checkpoints.scheme import ALL_ROWS, Scheme, parse_block, parse_group_size
from torch_mmaops.checkpoints.settings import Entry, Settings
from torch_mmaops.checkpoints.small_floats import read_float_weight, read_global_scale
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.checkpoints.words import WORD_DTYPES, add_sign_offset, get_word_count
from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import INTEGER_FAMILY, PER_CHANNEL

_DTYPES = {  # The bits and family of each.
    "fp8_e4m3": (8, "fp8"),
    "fp4": (4, "mxfp4"),
    **{f"{sign}int{bits}": (bits, INTEGER_FAMILY) for sign in ("", "u") for bits in (4, 8)},
}


class _WeightSpec(NamedTuple):
    scheme: Scheme
    signed: bool
    has_float_zero_points: bool


def _parse_blocks(spec: Settings) -> dict[str, Any]:
    match spec.get_choice("qscheme", ("per_tensor", "per_channel", "per_group", "per_block")):
        case "per_tensor":
            return {"block_rows": ALL_ROWS}
        case "per_channel":
            spec.get_choice("ch_axis", (0, -2))
            return {}
        case "per_group":
            spec.get_choice("ch_axis", (1, -1))
            return {"group_size": parse_group_size(spec.get_entry("group_size"))}
    return parse_block(spec.get_entry("block_size"))


def _parse_weight_spec(layer_config: Entry) -> _WeightSpec | None:
    """Returns None if the weights are dense."""
    settings = Settings(layer_config)
    settings.check_unset("bias", "quantized biases")
    if "weight" not in settings:
        return None
    entry = settings.get_entry("weight")
    is_sequence = isinstance(entry.value, list) and entry.value
    spec, *later_stages = map(Settings, entry.list_items() if is_sequence else [entry])
    dtype = spec.get_choice("dtype", _DTYPES)
    bits, family = _DTYPES[dtype]
    for stage in later_stages:  # NVFP4 is the one supported sequence: its scales are quantized.
        spec.get_choice("dtype", ("fp4",))
        stage.get_choice("is_scale_quant", (True,))
        stage.get_choice("dtype", ("fp8_e4m3",))
        stage.get_choice("qscheme", ("per_tensor",))
        family = "nvfp4"
    spec.get_choice("scale_format", (None, "e8m0", "e4m3", "float32"))
    scheme = Scheme(bits, PER_CHANNEL, spec.get_bool("symmetric", True), family=family)
    has_float_zero_points = spec.get("zero_point_type") == "float32"
    return _WeightSpec(
        replace(scheme, **_parse_blocks(spec)), dtype[0] == "i", has_float_zero_points
    )


class QuarkReader(Reader):
    marker_suffixes = ("weight_scale",)

    def __init__(self, settings: Settings) -> None:
        export = settings.get_section("export")
        export.get_choice("weight_format", ("real_quantized",), default="real_quantized")
        pack_method = export.get_choice("pack_method", ("reorder", "order"), default="reorder")
        self.interleaved = pack_method == "reorder"
        for algorithm in map(Settings, settings.get_entry("algo_config", default=[]).list_items()):
            for name in ("r3", "r4", "online_r1_rotation"):
                algorithm.check_unset(name, "rotated activations")
        self.global_entry = settings.get_entry("global_quant_config", default={})
        self.global_spec = _parse_weight_spec(self.global_entry)
        self.specs_by_class = {
            name: _parse_weight_spec(entry)
            for name, entry in settings.get_members("layer_type_quant_config").items()
        }
        self.specs_by_name = PatternTable(
            (translate_glob(glob), entry, _parse_weight_spec(entry))
            for glob, entry in settings.get_members("layer_quant_config").items()
        )

    def _find_spec(self, layer: StoredLayer) -> _WeightSpec:
        specs = self.specs_by_name.find_values(layer.names)
        specs += [self.specs_by_class[x] for x in layer.class_names if x in self.specs_by_class]
        if (spec := next(iter(specs), self.global_spec)) is None:
            raise ValueError(f"{layer.name} is quantized, but {self.global_entry} has no weight")
        return spec

    def _read_codes(
        self, layer: StoredLayer, spec: _WeightSpec, suffix: str, row_count: int, count: int
    ) -> Tensor:
        """Reads a matrix of weights or zero points, in its stored orientation."""
        if spec.scheme.bits == 8:
            dtype = torch.int8 if spec.signed else torch.uint8
            fields = layer.read_parameters(suffix, [row_count, count], (dtype,))
            return add_sign_offset(fields, 8) if spec.signed else fields
        words = layer.read_parameters(suffix, [row_count, get_word_count(count, 4)], WORD_DTYPES)
        return unpack_nibbles(words, count, self.interleaved, spec.signed)

    def _read_integer_weight(self, layer: StoredLayer, spec: _WeightSpec) -> Unpacked:
        scheme, (n, k), suffix = spec.scheme, (layer.n, layer.k), "weight_zero_point"
        if scheme.group_size == PER_CHANNEL:
            codes = self._read_codes(layer, spec, "weight", n, k)
        else:
            codes = self._read_codes(layer, spec, "weight", k, n).t()
        shape = [scheme.get_group_count(k), 1 if scheme.block_rows == ALL_ROWS else n]
        scales = layer.read_parameters("weight_scale", shape).t().expand(n, -1)
        if spec.signed and scheme.symmetric and not layer.has_tensor(suffix):
            return scheme.create_weight(codes, scales)
        if spec.has_float_zero_points:
            zeros = layer.read_parameters(suffix, shape, FLOAT_DTYPES).float()
            zeros = zeros + scheme.element.default_zero_point * spec.signed
        else:
            zeros = self._read_codes(layer, spec, suffix, *shape)
        return scheme.create_weight(codes, scales, zeros.t().expand(n, -1))

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        spec = self._find_spec(layer)
        if spec.scheme.family == INTEGER_FAMILY:
            return self._read_integer_weight(layer, spec)
        weight = read_float_weight(layer, spec.scheme)
        if spec.scheme.family != "nvfp4":
            return weight
        return weight._replace(global_scale=read_global_scale(layer, "weight_scale_2"))
