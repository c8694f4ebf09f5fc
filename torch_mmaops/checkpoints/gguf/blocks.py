"""GGUF's quantized types. A row is a sequence of blocks of 32 values, or of 256 in the K types.

Each function takes a tensor's blocks as uint8 [n, blocks per row, bytes per block].
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from torch_mmaops.checkpoints.base import Reader
from torch_mmaops.checkpoints.gguf.container import GgufTensor
from torch_mmaops.checkpoints.scheme import MXFP4, Scheme
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.checkpoints.words import add_sign_offset
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import E8M0

ColumnTransform = Callable[[Tensor], Tensor]

DENSE_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
}
_IQ4 = Scheme(4, 32, family="iq4")


def _unpack_runs(packed: Tensor, bits: int, run_bytes: int) -> Tensor:
    """Returns [n, fields]: the lowest field of each of a run's bytes, then the next, and so on."""
    runs = packed.contiguous().unflatten(2, (-1, run_bytes))
    # torch vectorizes a shift by a scalar, and not one by a broadcast tensor.
    fields = torch.stack([runs >> shift for shift in range(0, 8, bits)], dim=3)
    return fields.bitwise_and_(2**bits - 1).flatten(1)


def _view_as(field: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    return field.flatten().clone().view(dtype).view(len(field), -1)


def _read_q8_0(blocks: Tensor) -> Unpacked:
    scales, codes = blocks.split([2, 32], dim=2)
    return Scheme(8, 32).create_weight(add_sign_offset(codes, 8).flatten(1), _view_as(scales))


def _read_q4_q5(blocks: Tensor, scheme: Scheme, has_offsets: bool = False) -> Unpacked:
    sizes = [2, 2 * has_offsets, 4 * (scheme.bits - 4), 16]
    scales, offsets, high_bits, low_bits = blocks.split(sizes, dim=2)
    codes = _unpack_runs(low_bits, 4, 16)
    if scheme.bits == 5:
        codes |= _unpack_runs(high_bits, 1, 1) << 4
    weight = scheme.create_weight(codes, _view_as(scales))
    return weight._replace(offsets=_view_as(offsets)) if has_offsets else weight


def _read_mxfp4(blocks: Tensor) -> Unpacked:
    scales, codes = blocks.split([1, 16], dim=2)
    return MXFP4.create_weight(_unpack_runs(codes, 4, 16), _view_as(scales, E8M0))


def _create_two_level_weight(
    scheme: Scheme, codes: Tensor, scales: Tensor, super_scales: Tensor
) -> Unpacked:
    weight = scheme.create_weight(codes, scales.flatten(1).view(torch.int8))
    return weight._replace(super_scales=_view_as(super_scales))


def _subtract_minimums(weight: Unpacked, minimums: Tensor, super_minimums: Tensor) -> Unpacked:
    offsets = minimums.flatten(1).view(torch.int8)
    return weight._replace(offsets=offsets, super_offsets=-_view_as(super_minimums))


def _read_q2_k(blocks: Tensor) -> Unpacked:
    pairs, codes, super_scales, super_minimums = blocks.split([16, 64, 2, 2], dim=2)
    codes = _unpack_runs(codes, 2, 32)
    weight = _create_two_level_weight(Scheme(2, 16), codes, pairs & 15, super_scales)
    return _subtract_minimums(weight, pairs >> 4, super_minimums)


def _read_q3_k(blocks: Tensor) -> Unpacked:
    high_bits, low_bits, low_scales, high_scales, super_scales = blocks.split([32, 64, 8, 4, 2], 2)
    codes = _unpack_runs(low_bits, 2, 32) | _unpack_runs(high_bits, 1, 32) << 2
    scales = _unpack_runs(low_scales, 4, 8) | _unpack_runs(high_scales, 2, 4) << 4
    return _create_two_level_weight(Scheme(3, 16), codes, scales - 32, super_scales)


def _read_q4_q5_k(blocks: Tensor, bits: int) -> Unpacked:
    sizes = [2, 2, 4, 4, 4, 32 * (bits - 4), 128]
    super_scales, super_minimums, scales, minimums, pairs, high, low = blocks.split(sizes, dim=2)
    codes = _unpack_runs(low, 4, 32)
    if bits == 5:
        codes |= _unpack_runs(high, 1, 32) << 4
    # The last four groups take their low bits from `pairs`, and their high bits from the first.
    scales = torch.cat([scales & 63, pairs & 15 | scales >> 6 << 4], dim=2)
    minimums = torch.cat([minimums & 63, pairs >> 4 | minimums >> 6 << 4], dim=2)
    weight = _create_two_level_weight(Scheme(bits, 32), codes, scales, super_scales)
    return _subtract_minimums(weight, minimums, super_minimums)


def _read_q6_k(blocks: Tensor) -> Unpacked:
    low_bits, high_bits, scales, super_scales = blocks.split([128, 64, 16, 2], dim=2)
    codes = _unpack_runs(low_bits, 4, 64) | _unpack_runs(high_bits, 2, 32) << 4
    return _create_two_level_weight(Scheme(6, 16), codes, scales, super_scales)


def _read_iq4_xs(blocks: Tensor) -> Unpacked:
    super_scales, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], dim=2)
    scales = _unpack_runs(low_scales, 4, 1) | _unpack_runs(high_scales, 2, 1) << 4
    return _create_two_level_weight(_IQ4, _unpack_runs(codes, 4, 16), scales - 32, super_scales)


BLOCK_READERS: dict[str, Callable[[Tensor], Unpacked]] = {
    "Q4_0": partial(_read_q4_q5, scheme=Scheme(4, 32)),
    "Q4_1": partial(_read_q4_q5, scheme=Scheme(4, 32), has_offsets=True),
    "Q5_0": partial(_read_q4_q5, scheme=Scheme(5, 32)),
    "Q5_1": partial(_read_q4_q5, scheme=Scheme(5, 32), has_offsets=True),
    "Q8_0": _read_q8_0,
    "Q2_K": _read_q2_k,
    "Q3_K": _read_q3_k,
    "Q4_K": partial(_read_q4_q5_k, bits=4),
    "Q5_K": partial(_read_q4_q5_k, bits=5),
    "Q6_K": _read_q6_k,
    "IQ4_NL": partial(_read_q4_q5, scheme=_IQ4),
    "IQ4_XS": _read_iq4_xs,
    "MXFP4": _read_mxfp4,
}


def check_tensor_type(tensor: GgufTensor) -> None:
    if tensor.type_name in DENSE_DTYPES:
        return
    if tensor.type_name not in BLOCK_READERS:
        supported = ", ".join([*BLOCK_READERS, *DENSE_DTYPES])
        raise ValueError(f"{tensor} has type {tensor.type_name}, which is not one of {supported}")
    if len(tensor.shape) != (3 if "_exps." in tensor.name else 2):
        raise ValueError(f"{tensor} is {tensor.type_name}, but has shape {tensor.shape}")


def read_tensor(tensor: GgufTensor) -> Tensor:
    """Returns a dense tensor's values, or a quantized one's bytes as [n, bytes per row]."""
    rows, dtype = tensor.read_rows(), DENSE_DTYPES.get(tensor.type_name)
    return rows if dtype is None else rows.view(dtype).view(tensor.shape)


def _reorder_columns(tensor: GgufTensor, weight: Unpacked, transform: ColumnTransform) -> Unpacked:
    weight = weight.merge_super_groups()
    try:
        return weight.map_rows(transform)
    except RuntimeError:
        raise ValueError(f"{tensor} has heads that are not whole groups of columns") from None


class GgufReader(Reader):
    marker_suffixes = ("weight",)

    def __init__(
        self, quantized_tensors: Mapping[str, tuple[GgufTensor, ColumnTransform | None]]
    ) -> None:
        """Maps a checkpoint's key to its tensor, and to what reorders that tensor's columns."""
        self.quantized_tensors = quantized_tensors

    def get_layer_name(self, key: str) -> str | None:
        return super().get_layer_name(key) if key in self.quantized_tensors else None

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        tensor, column_transform = self.quantized_tensors[f"{layer.name}.weight"]
        if tensor.shape != [layer.n, layer.k]:
            raise ValueError(f"{tensor} must have shape {[layer.n, layer.k]}, got {tensor.shape}")
        _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type_name]]
        blocks = layer.read_unchecked("weight").unflatten(1, (-1, block_bytes))
        weight = BLOCK_READERS[tensor.type_name](blocks)
        for parameters in weight.parameters.values():
            layer.check_finite("weight", parameters)
        return _reorder_columns(tensor, weight, column_transform) if column_transform else weight
