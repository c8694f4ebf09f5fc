"""The input of a planner, a Problem, and its output, a Plan."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch

from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.weights.encoding import Encoding

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
MAX_WORKSPACE_BYTES = 64 << 20  # Per call, excluding the library plan's dequantized weight.
DECODE_ROWS = 16  # Up to this m, a product with a packed weight is batch-invariant.


class Strided(NamedTuple):
    """How one operand is indexed. Strides count elements; a broadcast or extent-1 loop has 0."""

    dtype: torch.dtype
    row: int
    col: int
    batch: tuple[int, ...] = ()
    alignment: int = 16  # The largest power of two up to 16 that divides its address.
    offset_bytes: int = 0  # From the start of its tensor; `alignment` includes it.
    quantization: "Quantization | None" = None  # Set if the elements are codes. Only b's can be.


class Quantization(NamedTuple):
    """The encoding and the parameters of plain codes: a quantized b in a strided layout.

    The codes are K-major (b.col is 1) and have no batch strides. The encoding's group_size is
    positive and divides k.
    """

    encoding: Encoding
    scales: Strided  # [n, groups]
    zeros: Strided | None  # [n, groups]; zero points or offsets, as the encoding says.


class Problem(NamedTuple):
    """out[m, n] = activation(a[m, k] @ b[n, k]^T * scale + bias) + residual, over batch loops.

    k may be 0. No other extent is, in a problem that gets launched.
    """

    m: int
    n: int
    k: int
    a: Strided
    b: Strided | WeightFormat  # The strided or packed layout of `encoding`. If dense, of a's dtype.
    out: Strided  # Of a's dtype, or float32. Its rows are contiguous.
    batch: tuple[int, ...] = ()
    scale: Strided | None = None  # The epilogue's operands may be of any float dtype.
    bias: Strided | None = None
    residual: Strided | None = None
    activation: str | None = None
    dynamic_m: bool = False  # m is unknown and counts as 1. Only `mmaops.plan` sets this.

    @property
    def encoding(self) -> Encoding:
        """The encoding of b, in either layout."""
        if isinstance(self.b, WeightFormat):
            return self.b.encoding
        quantization = self.b.quantization
        return quantization.encoding if quantization else Encoding.for_dense(self.b.dtype)

    @property
    def has_plain_codes(self) -> bool:
        return isinstance(self.b, Strided) and self.b.quantization is not None

    @property
    def batches(self) -> int:
        return prod(self.batch)

    @property
    def has_epilogue(self) -> bool:
        return any((self.scale, self.bias, self.residual, self.activation))


@dataclass(frozen=True)
class Plan:
    """Which kernel runs a problem, and how. `str(plan)` gives the reasons."""

    target: str
    kernel: str  # "matvec", "gemm" or "library"
    intrinsic: str | None
    tile: tuple[int, int, int]  # A workgroup's (m, n, k).
    threads: int
    split_k: int  # All slices of k, inside and across workgroups.
    shared_bytes: int
    schedule: Any = None  # The back end's own parameters.
    reasons: tuple[str, ...] = field(default=(), compare=False)
    rejected: tuple[str, ...] = field(default=(), compare=False)  # Candidates, with their reasons.

    def __str__(self) -> str:
        head = f"{self.kernel} on {self.target}"
        if self.kernel != "library":
            head += (
                f": {self.intrinsic}, tile {'x'.join(map(str, self.tile))}, {self.threads} threads,"
                f" split_k {self.split_k}, {self.shared_bytes} shared bytes"
            )
        return "\n  - ".join((head, *self.reasons))
