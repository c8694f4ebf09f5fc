"""NVIDIA ModelOpt's FP8 and NVFP4 exports.

weight, weight_scale   see small_floats.py
weight_scale_2         NVFP4's global scale, which multiplies
"""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from torch_mmaops.checkpoints.base import LayerFormat, Reader, Writer, check_representable
from torch_mmaops.checkpoints.scheme import (
    FP8_PER_CHANNEL,
    FP8_PER_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Scheme,
    parse_group_size,
)
from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.checkpoints.small_floats import (
    check_standard_fp4,
    get_global_scale,
    read_float_weight,
    read_global_scale,
)
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.layout.bit_fields import pack_fields
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import PER_CHANNEL

# By quant_algo. The AWQ, SVD and SmoothQuant algorithms also transform a layer's input.
_SCHEMES = {
    "fp8": FP8_PER_TENSOR,
    "fp8_per_channel_per_token": FP8_PER_CHANNEL,
    "fp8_pb_wo": replace(FP8_PER_CHANNEL, group_size=128, block_rows=128),
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
    "w4a8_nvfp4_fp8": NVFP4,
    "mxfp4": MXFP4,
    "w4a16_mxfp4": MXFP4,
    "w4a8_mxfp4_fp8": MXFP4,
}
_MIXED_ALGORITHM = "mixed_precision"


def _parse_scheme(settings: Settings) -> Scheme:
    scheme = _SCHEMES[settings.get_choice("quant_algo", _SCHEMES)]
    if scheme.group_size == PER_CHANNEL:
        return scheme
    group_size = parse_group_size(settings.get_entry("group_size", default=scheme.group_size))
    return replace(
        scheme, group_size=group_size, block_rows=group_size if scheme.block_rows > 1 else 1
    )


class ModelOptReader(Reader):
    marker_suffixes = ("weight_scale", "weight_scale_2")

    def __init__(self, settings: Settings) -> None:
        # hf_quant_config.json nests the settings that config.json has at its top level.
        nested = [Settings(x).get_entry("quantization", default={}) for x in settings.sources]
        self.settings = settings = Settings(*settings.sources, *nested)
        is_mixed = settings.get("quant_algo") == _MIXED_ALGORITHM
        self.scheme = None if is_mixed else _parse_scheme(settings)
        entries = settings.get_members("quantized_layers") if is_mixed else {}
        self.schemes = {name: _parse_scheme(Settings(entry)) for name, entry in entries.items()}

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        scheme = self.scheme or next(filter(None, map(self.schemes.get, layer.names)), None)
        if scheme is None:
            entry = self.settings.get_entry("quantized_layers")
            raise ValueError(f"{layer.name} is quantized, but {entry} does not list it")
        weight = read_float_weight(layer, scheme)
        if scheme.family != NVFP4.family:
            return weight
        return weight._replace(global_scale=read_global_scale(layer, "weight_scale_2"))


class ModelOptWriter(Writer):
    """For NVFP4 with a global scale that is no float32's reciprocal."""

    format_name = "ModelOpt"

    def __init__(self, layers: Mapping[str, LayerFormat], dense_names: list[str]) -> None:
        for name, layer in layers.items():
            check_representable(name, layer.weight, [NVFP4.family])
            check_standard_fp4(name, layer.weight)
            if layer.is_conv1d:
                raise ValueError(f"{name} is a Conv1D")
        self.config = {
            "quant_method": "modelopt",
            "quant_algo": "W4A16_NVFP4",
            "group_size": NVFP4.group_size,
            "ignore": dense_names,
        }

    def write_layer(self, name: str, weight: Unpacked) -> dict[str, Tensor]:
        assert weight.scales is not None
        return {
            "weight": pack_fields(weight.values, NVFP4.bits),
            "weight_scale": weight.scales,
            "weight_scale_2": get_global_scale(name, weight).squeeze(),
        }
