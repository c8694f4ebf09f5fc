"""The raw ops' `call` strings, argument checks and output shapes.

The checks run on a launch-cache miss and in the fake kernels, so sizes may be symbolic.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import torch

from torch_mmaops.common import FLOAT_DTYPES, check_choice, check_type, get_dtype_name
from torch_mmaops.layout.format import WeightFormat, parse_format
from torch_mmaops.schedule.options import Options, encode_options, parse_options
from torch_mmaops.schedule.problem import ACTIVATIONS
from torch_mmaops.weights.elements import PER_CHANNEL
from torch_mmaops.weights.encoding import Encoding

Shape = tuple[int, ...]

# Exported programs and compiled graphs store call strings beside packed buffers. Increment this
# when a field changes its meaning or a packed layout changes, so that stale ones are rejected.
CALL_VERSION = "v2"
_PLAIN_OFFSETS = "offsets"  # The format field of plain codes with offsets.


class Operand(NamedTuple):
    """The properties of a tensor that a plan may depend on."""

    sizes: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    alignment: int = 16


class Operands(NamedTuple):
    """The tensor arguments of a matmul."""

    a: Operand
    b: Operand  # [..., k, n]; or a packed weight's buffer; or [n, k] codes if there are scales.
    bias: Operand | None = None
    scale: Operand | None = None
    residual: Operand | None = None
    scales: Operand | None = None
    zeros: Operand | None = None


class Call(NamedTuple):
    """A call's arguments other than its tensors."""

    weight: WeightFormat | None
    activation: str | None
    options: Options
    widen: bool  # Return float32, unrounded.
    has_offsets: bool = False  # The `zeros` of plain codes are offsets: codes * scales + zeros.

    def encode(self) -> str:
        weight = str(self.weight) if self.weight else ""
        weight = _PLAIN_OFFSETS if self.has_offsets else weight
        return encode_call(weight, self.activation, encode_options(self.options), self.widen)


def encode_call(weight: str, activation: str | None, options: str, widen: bool = False) -> str:
    """The raw matmul's `call`, from an encoded format ("" if plain) and encoded options."""
    if activation is not None and activation not in ACTIVATIONS:
        check_type("activation", activation, str)
        check_choice("activation", activation, (None, *ACTIVATIONS))
    return f"{CALL_VERSION};{weight};{activation or ''};{options};{'widen' if widen else ''}"


def encode_dequantize_call(weight: str, dtype: torch.dtype) -> str:
    """The raw dequantize op's `call`, from an encoded format and the output's dtype."""
    return f"{CALL_VERSION};{weight};{get_dtype_name(dtype)}"


def split_call(text: str, *field_names: str) -> list[str]:
    version, *fields = text.split(";")
    if version != CALL_VERSION or len(fields) != len(field_names):
        raise ValueError(
            f"call must be '{CALL_VERSION};{';'.join(field_names)}', got {text!r}; export or "
            "compile the program again if another version of torch_mmaops produced it"
        )
    return fields


def parse_dequantize_call(text: str) -> tuple[WeightFormat, torch.dtype]:
    weight, dtype = split_call(text, "format", "dtype")
    check_choice("dtype", dtype, [get_dtype_name(choice) for choice in FLOAT_DTYPES])
    return parse_format(weight), getattr(torch, dtype)


@lru_cache(maxsize=1024)
def parse_call(text: str) -> Call:
    weight, activation, options, widen = split_call(
        text, "format", "activation", "options", "widen"
    )
    check_choice("activation", activation or None, (None, *ACTIVATIONS))
    has_offsets = weight == _PLAIN_OFFSETS
    packed = parse_format(weight) if weight and not has_offsets else None
    return Call(packed, activation or None, parse_options(options), bool(widen), has_offsets)


def _is_broadcastable(size: int, extent: int) -> bool:
    # In this order, a size that depends on data is never compared with 1 needlessly.
    return (type(size) is int and size == 1) or size in (extent, 1)


def _broadcast_batch_shape(a: Sequence[int], b: Sequence[int]) -> Shape:
    """The broadcast of two operands' leading axes."""
    shape = []
    for x, y in zip_longest(a[-3::-1], b[-3::-1]):
        if x is not None and y is not None and x != y and x != 1 and y != 1:
            raise ValueError(
                f"the batch axes of a {list(a)} and b {list(b)} must be equal or 1, got {x} and {y}"
            )
        shape.append(x if y is None or (x is not None and (x == y or y == 1)) else y)
    return tuple(reversed(shape))


def check_buffer(buffer: Operand, weight: WeightFormat) -> None:
    if (buffer.dtype, buffer.sizes) != (torch.uint8, (weight.nbytes,)):
        raise ValueError(
            f"b must be the {weight.nbytes} bytes of a weight packed as '{weight}', "
            f"got {buffer.dtype} of shape {list(buffer.sizes)}"
        )
    if weight.nbytes and (buffer.strides != (1,) or buffer.alignment < 16):
        raise ValueError("b, a packed weight's buffer, must be contiguous and 16-byte aligned")


def get_plain_encoding(operands: Operands, call: Call, group_size: int = PER_CHANNEL) -> Encoding:
    assert operands.scales
    zeros_dtype = operands.zeros.dtype if operands.zeros else None
    dtypes = (None, zeros_dtype) if call.has_offsets else (zeros_dtype, None)
    return Encoding.for_plain_codes(operands.b.dtype, operands.scales.dtype, group_size, *dtypes)


def _check_codes(
    codes: Operand, scales: Operand, zeros: Operand | None, encoding: Encoding
) -> None:
    group_multiple = encoding.element.min_group_size
    if len(codes.sizes) != 2 or codes.strides[1] != 1:
        raise ValueError(f"codes must be [n, k] with contiguous rows, got {list(codes.sizes)}")
    n, k = codes.sizes
    groups = scales.sizes[-1] if len(scales.sizes) == 2 else 0
    if scales.sizes != (n, groups) or not 0 < groups <= k or k % (groups * group_multiple):
        raise ValueError(
            f"scales must be [{n}, groups], dividing k = {k} into groups of a multiple of "
            f"{group_multiple}, got {list(scales.sizes)}"
        )
    if zeros and zeros.sizes != scales.sizes:
        raise ValueError(f"zeros must be {list(scales.sizes)}, got {list(zeros.sizes)}")


def get_b_shape(operands: Operands, call: Call) -> Shape:
    """b as the right-hand side of torch.matmul."""
    if call.weight:
        return call.weight.k, call.weight.n
    return operands.b.sizes[::-1] if operands.scales else operands.b.sizes


def _check_types(operands: Operands, call: Call) -> None:
    a, b = operands.a, operands.b
    for name, operand in zip(operands._fields, operands, strict=True):
        if operand is None:
            continue
        if operand.device != a.device:
            raise ValueError(f"{name} must be on a's device, {a.device}, got {operand.device}")
        if name not in ("b", "zeros") and operand.dtype not in FLOAT_DTYPES:
            check_choice(f"the dtype of {name}", operand.dtype, FLOAT_DTYPES)

    if call.weight and operands.scales:
        raise ValueError("codes must be plain, got a call that names a packed format")
    if operands.scales:
        _check_codes(b, operands.scales, operands.zeros, get_plain_encoding(operands, call))
        return
    if operands.zeros:
        raise ValueError("zeros requires scales, got scales=None")
    if call.weight:
        if call.weight.experts is not None:
            raise ValueError("b must be one matrix, got a stack of experts: use indexed_linear")
        check_buffer(b, call.weight)
    if (
        not (call.weight and call.weight.encoding.is_quantized)
        and (call.weight or b).dtype != a.dtype
    ):
        raise ValueError(
            f"b (the weight) must have a's dtype, {a.dtype}, got {(call.weight or b).dtype}"
        )


def check_call(operands: Operands, call: Call) -> tuple[Shape, torch.dtype]:
    """Returns the output's shape and dtype, or raises ValueError for an invalid call."""
    _check_types(operands, call)
    a, b = operands.a.sizes, get_b_shape(operands, call)
    if not a or not b:
        raise ValueError(f"a and b must have at least one axis, got {list(a)} and {list(b)}")
    k = b[-2] if len(b) > 1 else b[0]
    if a[-1] != k:
        raise ValueError(
            f"a {list(a)} cannot be multiplied by b {list(b)}: the last axis of a must have the "
            f"{k} elements that the weight b takes (k), got {a[-1]}"
        )
    shape = (*_broadcast_batch_shape(a, b), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))

    for name in ("scale", "bias", "residual"):
        operand = getattr(operands, name)
        if operand and (
            len(operand.sizes) > len(shape)
            or not all(map(_is_broadcastable, operand.sizes[::-1], shape[::-1]))
        ):
            raise ValueError(
                f"{name} must broadcast to the result's shape {list(shape)}, "
                f"got {list(operand.sizes)}"
            )
    return shape, torch.float32 if call.widen else operands.a.dtype
