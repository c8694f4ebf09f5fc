"""What the harness times: our op and PyTorch's own. benchmarks/ adds other libraries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mmaops import torch_internals
from torch_mmaops.bench.layers import Weight
from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.functional import linear
from torch_mmaops.layout.bit_fields import pack_fields
from torch_mmaops.schedule.options import Options
from torch_mmaops.weights.elements import PER_CHANNEL
from torch_mmaops.weights.packers import pack, pack_quantized


class Prepared(NamedTuple):
    """A weight in one library's form, in enough copies to outrun the cache."""

    calls: Sequence[Callable[[Tensor], Any]]  # x -> x @ weight^T. The first one's is checked.
    weight_bytes: int  # What one product must read of its weight.
    products: int = 1  # Per call, for a library that runs all its copies as one graph.


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[Weight, torch.dtype], Prepared]
    dtypes: Sequence[torch.dtype]  # Of activations. It is timed in whichever is fastest.
    layer: Mapping[str, Any] = field(default_factory=dict)  # Where its Layer differs from the rest.
    ours: bool = False  # Held to our tolerance, and its exceptions propagate.
    accurate: bool = True  # False if it rounds activations to 8 bits.


def prepare_rotation(weight: Weight, function: Callable[..., Tensor], *tensors: Tensor) -> Prepared:
    """`function(x, *tensors)` over clones of the tensors."""
    nbytes = sum(tensor.nbytes for tensor in tensors)

    def bind(*own: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda x: function(x, *own)

    clones = [bind(*(t.clone() for t in tensors)) for _ in range(weight.count_copies(nbytes) - 1)]
    return Prepared([bind(*tensors), *clones], nbytes)


def pack_weight(weight: Weight, dtype: torch.dtype, options: Options | None = None) -> Tensor:
    layer = weight.layer
    if layer.bits is None:
        return pack(weight.dense(dtype), options=options)
    unpacked = weight.unpack()
    parameters = unpacked.parameters
    parameters["scales"] = parameters["scales"].to(layer.get_encoding(dtype).scale_dtype)
    return pack_quantized(
        unpacked.values,
        **parameters,
        bits=layer.bits,
        group_size=layer.group_size,
        g_idx=weight.g_idx,
        encoding=unpacked.family,
        options=options,
    )


def mmaops(
    dtype: torch.dtype, name: str = "mmaops", options: Options | None = None, **layer: Any
) -> Contender:
    """Our op. The keywords are fields of the Layer to change, such as `group_size=32`."""

    def prepare(weight: Weight, dtype: torch.dtype) -> Prepared:
        function = partial(linear, options=options) if options else linear
        return prepare_rotation(weight, function, pack_weight(weight, dtype, options))

    return Contender(name, prepare, [dtype], layer, ours=True)


def _prepare_dense(weight: Weight, dtype: torch.dtype) -> Prepared:
    return prepare_rotation(weight, torch.nn.functional.linear, weight.dense(dtype))


def _prepare_int4(weight: Weight, dtype: torch.dtype) -> Prepared:
    group_size = weight.layer.group_size
    if group_size not in (32, 64, 128, 256) or weight.layer.k % group_size:
        raise NotImplementedError("it takes whole groups of 32, 64, 128 or 256")
    if weight.layer.n % 16:
        raise NotImplementedError("it takes n in multiples of 16")
    if weight.device.type == "cuda" and (weight.layer.k % 128 or dtype != torch.bfloat16):
        raise NotImplementedError("on a GPU it takes bfloat16, and k in multiples of 128")
    codes, scales, zeros = weight.quantized()
    # Its weight is (code - 8) * scale + offset, from a table of [groups, n, 2].
    table = torch.stack([scales.t(), ((8.0 - zeros) * scales).t()], dim=-1).to(dtype)
    if codes.is_cuda:
        swapped = codes.unflatten(1, (-1, 2)).flip(2).flatten(1)  # Its first code is the high one.
        tiles = torch_internals.convert_weight_to_int4pack(pack_fields(swapped, 4), 8)
        matmul = torch_internals.weight_int4pack_mm
    else:
        tiles = torch_internals.convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        matmul = torch_internals.weight_int4pack_mm_for_cpu
    return prepare_rotation(weight, lambda x, w, t: matmul(x, w, group_size, t), tiles, table)


def _prepare_int8(weight: Weight, dtype: torch.dtype) -> Prepared:
    if weight.layer.k % 16:
        raise NotImplementedError("it reads past rows that are not a multiple of 16")
    codes, scales, _ = weight.quantized()
    signed = (codes ^ 128).view(torch.int8)
    return prepare_rotation(
        weight, torch_internals.weight_int8pack_mm, signed, scales.flatten().to(dtype)
    )


def torch_peers(bits: int | None, device: torch.device) -> list[Contender]:
    """torch's dense matmul (cuBLAS or hipBLAS on a GPU), and its kernel for these bits."""
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
    if device.type == "cuda":
        dtypes = [torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16]
    per_channel = {"group_size": PER_CHANNEL, "symmetric": True}  # All that its int8 takes.
    quantized = {
        4: [Contender("torch int4", _prepare_int4, dtypes)],
        8: [Contender("torch int8", _prepare_int8, dtypes, per_channel)],
    }
    return [Contender("torch dense", _prepare_dense, dtypes), *quantized.get(bits or 0, [])]
