"""A small call with partial tiles for each kernel family, through the public API."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torch_mmaops.bench.contenders import pack_weight
from torch_mmaops.bench.layers import Layer, Weight
from torch_mmaops.common import FLOAT_DTYPES, get_dtype_name
from torch_mmaops.functional import matmul
from torch_mmaops.runtime.check.accuracy import compute_relative_error, get_tolerance
from torch_mmaops.runtime.gpu.backend import GpuBackend
from torch_mmaops.runtime.program import Backend
from torch_mmaops.schedule.options import AmdOptions, NvidiaOptions, Options

N, K = 136, 1072  # Whole vectors, but neither whole tiles nor whole groups.
WEIGHTS = {"int4": 4, "int8": 8, "packed": None, "plain": None}
# One encoding for each further decoder, bit plane and kind of quantization parameter.
ENCODINGS = ("fp8", "nvfp4", "mxfp4", "nf4", "Q2_K", "Q3_K", "Q4_K", "Q5_1", "Q6_K", "IQ4_XS")


@dataclass(frozen=True)
class Family:
    kernel: str
    weights: str  # A key of WEIGHTS, or one of ENCODINGS.
    dtype: torch.dtype
    variant: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    layer: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.kernel} {self.weights} {get_dtype_name(self.dtype)} {self.variant}".strip()

    @property
    def limit(self) -> float:
        return get_tolerance(self.dtype, quantized=self.weights not in ("packed", "plain"))

    def prepare_operands(self, device: torch.device) -> tuple[dict[str, Any], Tensor]:
        """The arguments of `matmul`, and its result in float64."""
        options = Options(kernel=self.kernel, **self.options)
        kind = (
            {"bits": WEIGHTS[self.weights]}
            if self.weights in WEIGHTS
            else {"encoding": self.weights}
        )
        layer = Layer(**{"n": N, "k": K, **kind, **self.layer})
        weight = Weight(layer, device, footprint_bytes=0)
        a = layer.create_inputs(5 if self.kernel == "matvec" else 72).to(device, self.dtype)
        if self.weights == "plain":
            b = weight.dense(self.dtype).t()
        else:
            b = pack_weight(weight, self.dtype, options).t()
        expected = weight.compute_reference(a)
        if self.variant == "transposed":
            a, b = a.t().contiguous().t(), b.contiguous()
        elif self.variant == "batched":
            b, expected = torch.stack([b.t(), -b.t()]).mT, torch.stack([expected, -expected])

        bias = torch.linspace(-1, 1, layer.n).to(device, self.dtype)
        residual = a[:, :1]
        expected = torch.nn.functional.silu(expected + bias) + residual
        epilogue = {"bias": bias, "activation": "silu", "residual": residual}
        return {"a": a, "b": b, "options": options, **epilogue}, expected

    def compute_error(self, device: torch.device) -> float:
        arguments, expected = self.prepare_operands(device)
        return compute_relative_error(matmul(**arguments), expected)


def list_families(backend: Backend, wgmma: bool = False) -> Iterator[Family]:
    """Every family that `backend` has; with `wgmma`, only those of Hopper's warpgroup GEMM."""
    half, bfloat = torch.float16, torch.bfloat16
    target = backend.target if isinstance(backend, GpuBackend) else None
    # Where a target has two GEMMs, each is forced, whichever the planner would select.
    wgmma_weights = WEIGHTS if target and target.wgmma else {}
    for weights, dtype in product(wgmma_weights, (half, bfloat)):
        yield Family("gemm", weights, dtype, "wgmma", {"nvidia": NvidiaOptions(wgmma=True)})
    for weights, dtype in product(ENCODINGS[:3] if wgmma_weights else (), (half, bfloat)):
        yield Family("gemm", weights, dtype, "wgmma", {"nvidia": NvidiaOptions(wgmma=True)})
    if wgmma:
        return
    for weights in wgmma_weights:
        yield Family("gemm", weights, bfloat, "mma.sync", {"nvidia": NvidiaOptions(wgmma=False)})

    for kernel in ("matvec", "gemm", "library"):
        yield from (Family(kernel, weights, dtype) for weights in WEIGHTS for dtype in FLOAT_DTYPES)
    for weights in ENCODINGS:
        yield from (Family("matvec", weights, dtype) for dtype in FLOAT_DTYPES)
        yield from (Family("gemm", weights, bfloat), Family("library", weights, half))
    for kernel in ("matvec", "gemm"):
        yield Family(kernel, "int4", bfloat, "group 32", layer={"group_size": 32})
        yield Family(kernel, "int4", half, "symmetric", layer={"symmetric": True, "k": 1024})
        yield Family(kernel, "int4", bfloat, "act-order", layer={"act_order": True})
        yield Family(kernel, "int8", half, "per channel", layer={"group_size": -1})
        yield Family(kernel, "plain", half, "odd sizes", layer={"n": N + 1, "k": K + 1})
        yield Family(kernel, "plain", bfloat, "transposed")
        yield Family(kernel, "plain", bfloat, "batched")
        if target is None:
            continue
        yield Family(kernel, "int4", bfloat, "whole tiles", layer={"n": 256, "k": 1024})
        split: dict[str, Any] = {"split_k": 32 if kernel == "matvec" else 4}
        yield Family(kernel, "int4", bfloat, "split k", split)
        if target.dependent_launch:
            plain = NvidiaOptions(dependent_launch=False, cluster_split_k=False)
            yield Family(kernel, "int4", bfloat, "split k in workspace", split | {"nvidia": plain})
        if any(mma.layout == "mfma32" and mma.stem for mma in target.mmas):
            yield Family(kernel, "int4", half, "mfma 32", {"amd": AmdOptions(32)})
