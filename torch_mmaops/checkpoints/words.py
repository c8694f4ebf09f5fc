"""Integer fields in int32 words: one bit stream per row, first field least significant.

Fields of 3, 5 or 6 bits cross bytes and words. Any 8 fields fill a whole number of bytes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_mmaops.common import ceil_div
from torch_mmaops.layout.bit_fields import pack_fields, unpack_fields
from torch_mmaops.layout.unpacked import Unpacked

WORD_BITS = 32
WORD_DTYPES = (torch.int32,)
_RUN_LENGTH = 8


def get_word_count(field_count: int, bits: int) -> int:
    return ceil_div(field_count * bits, WORD_BITS)


def _unpack_crossing_fields(row_bytes: Tensor, bits: int) -> Tensor:
    runs = pad(row_bytes, (0, -row_bytes.shape[1] % bits)).unflatten(1, (-1, bits))
    fields = runs.new_empty(*runs.shape[:2], _RUN_LENGTH)
    for index in range(_RUN_LENGTH):
        byte, shift = divmod(index * bits, 8)
        fields[..., index] = runs[..., byte] >> shift
        if shift + bits > 8:
            fields[..., index] |= runs[..., byte + 1] << 8 - shift
    return fields.flatten(1).bitwise_and_(2**bits - 1)


def _pack_crossing_fields(fields: Tensor, bits: int) -> Tensor:
    fields = fields.unflatten(1, (-1, _RUN_LENGTH))
    runs = fields.new_zeros(*fields.shape[:2], bits)
    for index in range(_RUN_LENGTH):
        byte, shift = divmod(index * bits, 8)
        runs[..., byte] |= fields[..., index] << shift
        if shift + bits > 8:
            runs[..., byte + 1] |= fields[..., index] >> 8 - shift
    return runs.flatten(1)


def unpack_words(words: Tensor, bits: int, field_count: int) -> Tensor:
    """Returns the first `field_count` fields of each row, as uint8."""
    row_bytes = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    unpack = _unpack_crossing_fields if 8 % bits else unpack_fields
    return unpack(row_bytes, bits)[:, :field_count]


def pack_words(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_words`. Pads the last word of each row with zeros."""
    pack = _pack_crossing_fields if 8 % bits else pack_fields
    row_bytes = pack(pad(fields, (0, -fields.shape[1] % WORD_BITS)), bits)
    words = row_bytes.contiguous().flatten().view(torch.int32).view(len(fields), -1)
    return words[:, : get_word_count(fields.shape[1], bits)]


def add_sign_offset(fields: Tensor, bits: int) -> Tensor:
    """Converts two's complement fields, or int8 values, to codes: each value plus 2^(bits - 1)."""
    return (fields.view(torch.uint8) + 2 ** (bits - 1)).bitwise_and_(2**bits - 1)


def get_zero_point_fields(layer_name: str, weight: Unpacked) -> Tensor:
    """Returns the zero points as uint8 fields of the codes' width."""
    assert weight.scales is not None
    element = weight.encoding.element
    if weight.zeros is None:
        return torch.full_like(weight.scales, element.default_zero_point, dtype=torch.uint8)
    fields = weight.zeros.float().clamp(0, 2**element.bits - 1).to(torch.uint8)
    if not (fields == weight.zeros).all():
        raise ValueError(f"{layer_name} has zero points that are not {element.bits}-bit integers")
    return fields
