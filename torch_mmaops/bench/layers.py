"""The layers to time, with random weights and activations and their float64 products."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_mmaops.common import ceil_div, check_choice
from torch_mmaops.layout.random_weights import create_random_weight
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import (
    INTEGER_FAMILY,
    PER_CHANNEL,
    list_families,
    resolve_element,
)
from torch_mmaops.weights.encoding import Encoding, parse_encoding

# The encodings that GGUF's types load as. No quantizer of ours produces them.
GGUF_ENCODINGS = {
    "Q4_0": "int4 float16 32 none",
    "Q4_1": "int4 float16 32 float16 offsets",
    "Q5_0": "int5 float16 32 none",
    "Q5_1": "int5 float16 32 float16 offsets",
    "Q8_0": "int8 float16 32 none",
    "Q2_K": "int2 int8 16 int8 offsets",
    "Q3_K": "int3 int8 16 none",
    "Q4_K": "int4 int8 32 int8 offsets",
    "Q5_K": "int5 int8 32 int8 offsets",
    "Q6_K": "int6 int8 16 none",
    "IQ4_NL": "iq4 float16 32 none",
    "IQ4_XS": "iq4 int8 32 none",
}
ENCODING_NAMES = (*list_families(), *GGUF_ENCODINGS)

# N x K, with the projections that serving engines fuse (q, k and v; gate and up) after the rest.
LLAMA_7B = [(4096, 4096), (11008, 4096), (4096, 11008), (12288, 4096), (22016, 4096)]
LLAMA_8B = [(1024, 4096), (14336, 4096), (4096, 14336), (6144, 4096), (28672, 4096)]
LLAMA_70B = [(8192, 8192), (28672, 8192), (8192, 28672), (10240, 8192), (57344, 8192)]
SHARDS = [
    *[(3072, 4096), (4096, 2048), (4096, 7168)],  # 8B over two GPUs
    *[(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)],  # 70B over eight
]
LLAMA_LAYERS = [*LLAMA_7B, *LLAMA_8B, *LLAMA_70B, *SHARDS]

# A weight's rows repeat after this many, so that every output of the largest layer can be checked
# in float64 at little cost. It is a prime: no tile's extent lines up with it.
DISTINCT_ROWS = 1021
MAX_COPIES = 1000  # Only a layer under 100 KB or so needs more, and it stays in cache instead.


@dataclass(frozen=True)
class Layer:
    n: int
    k: int
    bits: int | None = 4  # None if dense. Any encoding but "int" has its own.
    group_size: int = 0  # By default the encoding's own.
    activations: str = "normal"  # Or "swiglu": silu(g) * u, whose range is far wider.
    act_order: bool = False
    symmetric: bool = False
    encoding: str = INTEGER_FAMILY  # One of ENCODING_NAMES.

    def __post_init__(self) -> None:
        check_choice("activations", self.activations, ("normal", "swiglu"))
        check_choice("encoding", self.encoding, ENCODING_NAMES)
        stored = self.get_encoding(torch.float32)
        if stored.is_quantized:
            object.__setattr__(self, "bits", stored.element.bits)
            object.__setattr__(self, "group_size", stored.group_size)

    def get_encoding(self, dtype: torch.dtype) -> Encoding:
        """How a weight of `dtype` is stored."""
        if self.encoding in GGUF_ENCODINGS:
            return parse_encoding(GGUF_ENCODINGS[self.encoding])
        if self.encoding == INTEGER_FAMILY and self.bits is None:
            return Encoding.for_dense(dtype)
        bits = self.bits if self.encoding == INTEGER_FAMILY else None
        element, group_size = resolve_element(bits, self.group_size or None, self.encoding)
        return Encoding.for_quantized(element, dtype, group_size)

    def __str__(self) -> str:
        groups = "per channel" if self.group_size == PER_CHANNEL else f"group {self.group_size}"
        name = f"int{self.bits}" if self.encoding == INTEGER_FAMILY else self.encoding
        return f"{self.n}x{self.k} " + (f"{name} {groups}" if self.bits else "dense")

    def create_inputs(self, m: int) -> Tensor:
        """[m, k] float32 activations, the same on every call."""
        x, gate = torch.randn(2, m, self.k, generator=torch.Generator().manual_seed(m))
        return x * torch.nn.functional.silu(gate) if self.activations == "swiglu" else x


def _round_to_every_dtype(values: Tensor) -> Tensor:
    return values.half().bfloat16().float()


def _create_random_rows(layer: Layer) -> Unpacked:
    """Scaled so that a product is as large as its input, and exact in every float dtype."""
    encoding = layer.get_encoding(torch.float32)
    rows = create_random_weight(
        DISTINCT_ROWS,
        layer.k,
        encoding,
        act_order=layer.act_order and layer.group_size != PER_CHANNEL,
        std=layer.k**-0.5,
        zero_mean=True,
        generator=torch.Generator().manual_seed(0),
    )
    if rows.scales is None:
        return rows._replace(values=_round_to_every_dtype(rows.values))
    if layer.symmetric and rows.zeros is not None:
        rows.zeros.fill_(encoding.element.default_zero_point)
    if rows.global_scale is not None:  # Other libraries take one for the whole weight.
        rows.global_scale.fill_(float(rows.global_scale[0]))
    if rows.scales.dtype != torch.float32:
        return rows
    return rows._replace(scales=_round_to_every_dtype(rows.scales))


class Weight:
    """A layer's random weight, from which each contender builds its own form."""

    def __init__(self, layer: Layer, device: torch.device, footprint_bytes: int) -> None:
        self.layer, self.device, self.footprint_bytes = layer, device, footprint_bytes
        self._rows = _create_random_rows(layer).to(device)
        self._exact = self._rows.dequantize(torch.float64)

    def count_copies(self, weight_bytes: int) -> int:
        """How many weights of this size to rotate over, so that none is found in a cache."""
        return min(ceil_div(self.footprint_bytes, weight_bytes), MAX_COPIES)

    def _get_row_indices(self, shift: int = 0) -> Tensor:
        return (torch.arange(self.layer.n, device=self.device) + shift) % DISTINCT_ROWS

    def unpack(self, shift: int = 0) -> Unpacked:
        """The [n, k] weight. Each `shift` gives other bytes, in case a library merges copies."""
        return self._rows.map_rows(lambda x: x.index_select(0, self._get_row_indices(shift)))

    def quantized(self, shift: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """uint8 codes [n, k], and float32 scales and uint8 zeros [n, groups], of "int"."""
        rows = self.unpack(shift)
        if rows.scales is None or rows.zeros is None:
            raise NotImplementedError(f"it takes integers with zero points, got {self.layer}")
        return rows.values, rows.scales, rows.zeros

    @property
    def g_idx(self) -> Tensor | None:
        return self._rows.g_idx

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self._exact.to(dtype).index_select(0, self._get_row_indices())

    def compute_reference(self, x: Tensor) -> Tensor:
        """x @ weight^T in float64."""
        return (x.double() @ self._exact.t())[:, self._get_row_indices()]
