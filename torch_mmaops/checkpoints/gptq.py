"""GPTQ, versions 1 and 2.

qweight  int32 [k * bits / 32, n]        packed along k
qzeros   int32 [groups, n * bits / 32]   packed along n; version 1 stores each less 1
scales   float [groups, n]
g_idx    int32 [k]                       each column's group
"""

import re
import warnings
from collections.abc import Mapping, Sequence
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from torch_mmaops.checkpoints import gptq_version
from torch_mmaops.checkpoints.base import (
    LayerFormat,
    Reader,
    Writer,
    check_representable,
    get_name_in_block,
)
from torch_mmaops.checkpoints.gptq_version import Estimate, Verdict
from torch_mmaops.checkpoints.overrides import parse_dynamic_overrides, select_scheme
from torch_mmaops.checkpoints.scheme import Scheme, parse_group_size
from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.checkpoints.stored_layer import INDEX_DTYPES, StoredLayer
from torch_mmaops.checkpoints.words import (
    WORD_BITS,
    WORD_DTYPES,
    get_word_count,
    get_zero_point_fields,
    pack_words,
    unpack_words,
)
from torch_mmaops.common import ceil_div
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import INTEGER_FAMILY, PER_CHANNEL

VERSIONS = {"gptq": 1, "gptq_v2": 2}  # By checkpoint_format.
_FORMATS = {version: name for name, version in VERSIONS.items()}
_WIDTHS = (2, 3, 4, 8)  # GPTQModel stores other widths as bit planes.
_FORMAT_METADATA_KEY = "torch_mmaops.v1.checkpoint_format"
_MAX_INSPECTED_LAYERS = 64


def _get_version_1_offset(bits: int) -> int:
    """Returns the word whose fields are all 1."""
    return sum(1 << shift for shift in range(0, WORD_BITS, bits))


def get_gptq_shapes(layer: StoredLayer, scheme: Scheme) -> dict[str, list[int]]:
    group_count = scheme.get_group_count(layer.k)
    return {
        "qweight": [get_word_count(layer.k, scheme.bits), layer.n],
        "scales": [group_count, layer.n],
        "qzeros": [group_count, get_word_count(layer.n, scheme.bits)],
    }


def _read_words(layer: StoredLayer, scheme: Scheme, suffix: str) -> Tensor:
    return layer.read_tensor(suffix, get_gptq_shapes(layer, scheme)[suffix], WORD_DTYPES)


def read_zero_points(layer: StoredLayer, scheme: Scheme, version: int) -> Tensor:
    """Returns them as [n, groups]."""
    words, bits = _read_words(layer, scheme, "qzeros"), scheme.bits
    if version == 1 and WORD_BITS % bits:
        return ((unpack_words(words, bits, layer.n) + 1) % 2**bits).t()
    if version == 1:  # Added to the whole word, since a zero point of 0 borrowed.
        words = words + _get_version_1_offset(bits)
    return unpack_words(words, bits, layer.n).t()


def read_gptq_weight(layer: StoredLayer, scheme: Scheme, zeros: Tensor | None) -> Unpacked:
    codes = unpack_words(_read_words(layer, scheme, "qweight").t(), scheme.bits, layer.k)
    scales = layer.read_parameters("scales", get_gptq_shapes(layer, scheme)["scales"]).t()
    # Without act-order, g_idx may also be absent, empty or all zeros.
    has_order = layer.has_tensor("g_idx") and layer.read_unchecked("g_idx").any()
    if has_order or (scheme.act_order and scales.shape[1] > 1):
        g_idx = layer.read_tensor("g_idx", [layer.k], INDEX_DTYPES)
        return scheme.create_weight(codes, scales, zeros, g_idx)
    return scheme.create_weight(codes, scales, zeros)


def _parse_scheme(settings: Settings, default: Scheme | None = None) -> Scheme:
    bits = settings.get_choice("bits", _WIDTHS, default=default and default.bits)
    default = default or Scheme(bits, 128)
    return Scheme(
        bits,
        parse_group_size(settings.get_entry("group_size", default=default.group_size)),
        settings.get_bool("sym", default.symmetric),
        settings.get_bool("desc_act", default.act_order),
    )


def _has_symmetric_zero_points(layer: StoredLayer, scheme: Scheme) -> bool:
    """Such a layer is the same in either version, so its stated version is irrelevant."""
    if not scheme.symmetric:
        return False
    fields, default = read_zero_points(layer, scheme, 2), scheme.element.default_zero_point
    return any((fields == value).all() for value in (default - 1, default))


class GptqReader(Reader):
    marker_suffixes = ("qweight", "qzeros")

    def __init__(self, settings: Settings, checkpoint_format: str | None = None) -> None:
        """`checkpoint_format` is the caller's, and overrides both the settings and the data."""
        settings.check_unset("is_marlin_format", "Marlin's layout")
        settings.check_unset("rotation", "rotated activations")
        settings.check_unset("adapter", "a built-in adapter")
        settings.get_choice("pack_dtype", ("int32", "torch.int32"), default="int32")
        self.settings, self.is_version_forced = settings, checkpoint_format is not None
        # Files that disagree on the version are valid if the caller decides it.
        sources = [Settings(x) for x in settings.sources] if checkpoint_format else [settings]
        stated_formats = [x.get_choice("format", VERSIONS, default="gptq") for x in sources]
        self.version = VERSIONS[checkpoint_format or stated_formats[0]]
        self.scheme = _parse_scheme(settings)
        self.overrides = parse_dynamic_overrides(settings, lambda x: _parse_scheme(x, self.scheme))

    def _find_scheme(self, layer: StoredLayer) -> Scheme:
        candidates = self.overrides.find_values(layer.names) or [self.scheme]
        return select_scheme(layer, candidates, get_gptq_shapes)

    def _estimate_offset(self, layer: StoredLayer) -> Estimate | None:
        scheme, rows = self._find_scheme(layer), slice(gptq_version.SAMPLE_ROW_COUNT)
        if _has_symmetric_zero_points(layer, scheme):
            return None
        codes = unpack_words(_read_words(layer, scheme, "qweight").t()[rows], scheme.bits, layer.k)
        zeros = read_zero_points(layer, scheme, self.version)[rows]
        return gptq_version.estimate_offset(codes, zeros, scheme.bits, self.version)

    def inspect_layers(self, layers: Sequence[StoredLayer], metadata: Mapping[str, str]) -> None:
        stated, other = _FORMATS[self.version], _FORMATS[3 - self.version]
        if self.is_version_forced or metadata.get(_FORMAT_METADATA_KEY) == stated:
            return
        sample = layers[:: ceil_div(len(layers), _MAX_INSPECTED_LAYERS)]
        estimates = list(filter(None, map(self._estimate_offset, sample)))
        verdict = gptq_version.evaluate_estimates(estimates)
        entry = self.settings.get_entry("checkpoint_format", "format")
        if verdict is Verdict.UNDECIDED:
            raise ValueError(
                f"{entry} means {stated!r}, but the zero points suggest {other!r} without proving "
                f"it: pass checkpoint_format={stated!r} or checkpoint_format={other!r}"
            )
        if verdict is Verdict.OTHER:
            message = f"{entry} means {stated!r}, but the zero points are {other!r}"
            warnings.warn(f"{message}: loading with checkpoint_format={other!r}", stacklevel=1)
            self.version = VERSIONS[other]

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        scheme = self._find_scheme(layer)
        if not self.is_version_forced and _has_symmetric_zero_points(layer, scheme):
            return read_gptq_weight(layer, scheme, None)
        return read_gptq_weight(layer, scheme, read_zero_points(layer, scheme, self.version))


class GptqWriter(Writer):
    format_name = "GPTQ"

    def __init__(self, layers: Mapping[str, LayerFormat], dense_names: list[str]) -> None:
        formats = {name: layer.weight for name, layer in layers.items()}
        # transformers takes one list of layers for all the blocks, and ignores `dynamic`.
        block_layer_names = {get_name_in_block(name) for name in formats}
        for name, weight in formats.items():
            check_representable(name, weight, [INTEGER_FAMILY], allow_act_order=True)
            if weight.bits not in _WIDTHS:
                raise ValueError(f"{name} has bits={weight.bits}")
            if not get_name_in_block(name):
                raise ValueError(f"{name} is outside the model's blocks")
        for name in dense_names:
            if get_name_in_block(name) in block_layer_names:
                raise ValueError(f"{name} is dense, but is quantized in another block")

        schemes = {name: (weight.bits, weight.group_size) for name, weight in formats.items()}
        default_bits, default_group_size = mode(schemes.values())
        overrides: dict[str, Any] = {
            f"-:^{re.escape(name)}$": {} for name in dense_names if get_name_in_block(name)
        }
        for name, (bits, group_size) in schemes.items():
            if (bits, group_size) != (default_bits, default_group_size):
                overrides[f"+:^{re.escape(name)}$"] = {"bits": bits, "group_size": group_size}
        symmetric = all(weight.encoding.zero_point_dtype is None for weight in formats.values())
        self.config = {
            "quant_method": "gptq",
            # Version 1 has more readers, but they disagree on a zero point of 0.
            "checkpoint_format": "gptq" if symmetric else "gptq_v2",
            "bits": default_bits,
            "group_size": default_group_size,
            "sym": symmetric,
            "desc_act": any(weight.act_order for weight in formats.values()),
            "modules_in_block_to_quantize": [sorted(block_layer_names)],
            **({"dynamic": overrides} if overrides else {}),
        }
        self.metadata = {_FORMAT_METADATA_KEY: self.config["checkpoint_format"]}

    def write_layer(self, name: str, weight: Unpacked) -> dict[str, Tensor]:
        assert weight.scales is not None
        (n, k), bits = weight.values.shape, weight.encoding.element.bits
        if n * bits % WORD_BITS or k * bits % WORD_BITS:
            raise ValueError(f"{name} has shape [{n}, {k}], which does not fill whole words")
        zeros = get_zero_point_fields(name, weight)
        group_size = k if weight.group_size == PER_CHANNEL else weight.group_size
        sequential_groups = torch.arange(k, dtype=torch.int32) // group_size
        return {
            "qweight": pack_words(weight.values, bits).t(),
            "qzeros": pack_words((zeros - 1 if self.config["sym"] else zeros).t(), bits),
            "scales": weight.scales.t(),
            "g_idx": sequential_groups if weight.g_idx is None else weight.g_idx,
        }
