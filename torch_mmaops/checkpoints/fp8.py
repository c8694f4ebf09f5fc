"""`quant_method="fp8"`: the block format of DeepSeek and transformers, and AutoFP8's per tensor.

weight            float8_e4m3fn [n, k]
weight_scale_inv  [ceil(n / a), ceil(k / b)] for weight_block_size [a, b]; it multiplies
weight_scale      the same, in AutoFP8 and Quark
"""

from dataclasses import replace

from torch_mmaops.checkpoints.base import Reader
from torch_mmaops.checkpoints.scheme import FP8_PER_CHANNEL, FP8_PER_TENSOR, parse_block
from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.checkpoints.small_floats import read_float_weight
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.layout.unpacked import Unpacked

_DEFAULT_BLOCK = [128, 128]


class Fp8Reader(Reader):
    marker_suffixes = ("weight_scale_inv", "weight_scale", "qscale_weight")

    def __init__(self, settings: Settings) -> None:
        settings.get_choice("fmt", ("e4m3",), default="e4m3")
        self.has_block_size = "weight_block_size" in settings
        block = parse_block(settings.get_entry("weight_block_size", default=_DEFAULT_BLOCK))
        self.scheme = replace(FP8_PER_CHANNEL, **block)

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        suffix, scheme = next(filter(layer.has_tensor, self.marker_suffixes)), self.scheme
        if not self.has_block_size:
            sizes = [size for size in layer.get_shape(suffix) if size != 1]
            scheme = {(): FP8_PER_TENSOR, (layer.n,): FP8_PER_CHANNEL}.get(tuple(sizes), scheme)
        return read_float_weight(layer, scheme, scale_suffix=suffix)
