"""The raw ops between a decode step's products: RMSNorm, and attention of one new token."""

import ctypes
from collections.abc import Mapping
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch

from torch_mmaops import _C
from torch_mmaops.common import FLOAT_DTYPES, check_choice, get_dtype_name, round_up
from torch_mmaops.runtime.backends import get_backend
from torch_mmaops.runtime.cpu.backend import CpuBackend
from torch_mmaops.runtime.program import DTYPES
from torch_mmaops.runtime.raw_op import define_raw_op
from torch_mmaops.schedule.call import Operand, Shape
from torch_mmaops.schedule.indexing import get_contiguous_strides

MAX_HEAD_SIZE = _C.cpu.MAX_HEAD_SIZE
_NORM, _ATTEND = "mmaops::_rms_norm", "mmaops::_attend"
_NORM_OPERANDS = ("x", "weight", "out")
_HEAD_OPERANDS = ("query", "key", "value", "cos", "sin")
_ATTENTION_OPERANDS = (*_HEAD_OPERANDS, "out", "key_cache", "value_cache", "mask", "workspace")
_LINE_FLOATS = 16


# The structs of csrc/cpu/generation/kernels.h.


def _define_fields(field_type: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, field_type) for name in names.split()]


class _Rows(ctypes.Structure):
    _fields_: ClassVar = [*_define_fields(ctypes.c_int64, "data row head"), ("dtype", ctypes.c_int)]


class _NormArguments(ctypes.Structure):
    _fields_: ClassVar = [
        *_define_fields(_Rows, "x weight out"),
        *_define_fields(ctypes.c_int64, "row_count column_count"),
        *_define_fields(ctypes.c_float, "epsilon weight_offset"),
    ]


class _AttentionArguments(ctypes.Structure):
    _fields_: ClassVar = [
        *_define_fields(_Rows, "query key value cos sin out key_cache value_cache mask"),
        *_define_fields(ctypes.c_int64, "workspace workspace_stride begin position capacity"),
        *_define_fields(ctypes.c_int64, "mask_length sequence_count head_count kv_head_count"),
        *_define_fields(ctypes.c_int64, "head_size rotary_size"),
        ("scale", ctypes.c_float),
    ]


class HeadLayout(NamedTuple):
    """Where each sequence's heads lie in a contiguous tensor, in elements."""

    offset: int
    sequence_stride: int
    head_stride: int


def _get_kernels() -> tuple[int, int]:
    """The addresses of the norm's and of attention's. They run natively beside an emulated GPU."""
    backend = get_backend(torch.device("cpu"))
    return _C.cpu.GENERATION_KERNELS[(backend if type(backend) is CpuBackend else CpuBackend()).isa]


def _create_rows(dtype: torch.dtype, layout: tuple[int, int, int]) -> _Rows:
    offset, *strides = layout
    return _Rows(offset * dtype.itemsize, *strides, DTYPES[dtype].value)


def _list_relocations(
    arguments: Any, names: tuple[str, ...], present: Any
) -> list[tuple[int, int]]:
    fields = type(arguments)
    return [(getattr(fields, x).offset, index) for index, x in enumerate(names) if x in present]


def _check_operands(operands: Mapping[str, Operand]) -> None:
    for name, operand in operands.items():
        check_choice(f"the dtype of {name}", operand.dtype, FLOAT_DTYPES)
        check_choice(f"the device of {name}", operand.device.type, ["cpu"])
        expected = get_contiguous_strides(operand.sizes)
        if any(
            n > 1 and x != y
            for n, x, y in zip(operand.sizes, operand.strides, expected, strict=True)
        ):
            raise ValueError(f"{name} must be contiguous, got strides {list(operand.strides)}")


def encode_norm_call(epsilon: float, weight_offset: float, dtype: torch.dtype) -> str:
    return f"{epsilon} {weight_offset} {get_dtype_name(dtype)}"


def _check_norm(call: str, x: Operand, weight: Operand) -> list[tuple[Shape, torch.dtype]]:
    _check_operands({"x": x, "weight": weight})
    if not x.sizes or weight.sizes != x.sizes[-1:]:
        raise ValueError(f"weight must be {list(x.sizes[-1:])}, got {list(weight.sizes)}")
    dtypes = {get_dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
    check_choice("the result's dtype", dtype_name := call.split()[-1], dtypes)
    return [(x.sizes, dtypes[dtype_name])]


def _resolve_norm(call: str, x: Operand, weight: Operand) -> _C.Record:
    ((shape, dtype),), (epsilon, weight_offset, _) = _check_norm(call, x, weight), call.split()
    rows = (_create_rows(each, (0, shape[-1], 0)) for each in (x.dtype, weight.dtype, dtype))
    arguments = _NormArguments(
        *rows, prod(shape[:-1]), shape[-1], float(epsilon), float(weight_offset)
    )
    relocations = _list_relocations(arguments, _NORM_OPERANDS, _NORM_OPERANDS)
    step = _C.Step(_C.Api.HOST, _get_kernels()[0], bytes(arguments), relocations=relocations)
    out = _C.Allocation(_NORM_OPERANDS.index("out"), shape, get_dtype_name(dtype))
    return _C.Record(_NORM, [out], None, [step])


class AttentionCall(NamedTuple):
    scale: float
    head_count: int
    rotary_size: int  # 0 if there are no cos and sin.
    layouts: tuple[HeadLayout, ...]  # Of query, key and value, then of cos and sin.

    def encode(self) -> str:
        return " ".join(map(str, (*self[:3], *(x for layout in self.layouts for x in layout))))

    @classmethod
    def parse(cls, text: str) -> "AttentionCall":
        scale, *rest = text.split()
        head_count, rotary_size, *numbers = map(int, rest)
        layouts = (HeadLayout(*numbers[i : i + 3]) for i in range(0, len(numbers), 3))
        return cls(float(scale), head_count, rotary_size, tuple(layouts))


def _check_attention(text: str, **operands: Operand) -> list[tuple[Shape, torch.dtype]]:
    _check_operands(operands)
    call, cache, mask = AttentionCall.parse(text), operands["key_cache"], operands.get("mask")
    if len(cache.sizes) != 4 or 0 in cache.sizes or operands["value_cache"].sizes != cache.sizes:
        raise ValueError(
            f"each cache must be [B, heads, capacity, head_size], got {list(cache.sizes)}"
        )
    sequences, kv_heads, _, head_size = cache.sizes
    if call.head_count % kv_heads or not 0 <= call.rotary_size <= head_size <= MAX_HEAD_SIZE:
        raise ValueError(f"{call} does not suit a cache of shape {list(cache.sizes)}")
    if mask and (mask.dtype, len(mask.sizes), mask.sizes[:1]) != (torch.float32, 2, (sequences,)):
        raise ValueError(f"mask must be float32 [{sequences}, length], got {list(mask.sizes)}")
    extents = [(call.head_count, head_size), *[(kv_heads, head_size)] * 2]
    extents += [(1, call.rotary_size)] * 2 * bool(call.rotary_size)
    for name, layout, (heads, size) in zip(
        _HEAD_OPERANDS[: len(extents)], call.layouts, extents, strict=True
    ):
        end = (
            layout.offset
            + (sequences - 1) * layout.sequence_stride
            + (heads - 1) * layout.head_stride
        )
        if name not in operands or min(layout) < 0 or end + size > prod(operands[name].sizes):
            raise ValueError(
                f"{name} must hold {sequences} x {heads} x {size} elements at {layout}"
            )
    return [((sequences, 1, call.head_count, head_size), cache.dtype)]


def _resolve_attention(text: str, **operands: Operand) -> _C.Record:
    ((shape, dtype),), call = _check_attention(text, **operands), AttentionCall.parse(text)
    sequences, kv_heads, capacity, head_size = operands["key_cache"].sizes
    mask_length = operands["mask"].sizes[1] if "mask" in operands else 0
    cache_layout = (0, kv_heads * capacity * head_size, capacity * head_size)
    layouts: dict[str, Any] = dict(zip(_HEAD_OPERANDS, call.layouts, strict=False))
    layouts |= {"key_cache": cache_layout, "value_cache": cache_layout, "mask": (0, mask_length, 0)}
    stride = round_up(head_size, _LINE_FLOATS) + _LINE_FLOATS
    arguments = _AttentionArguments(
        **{
            name: _create_rows(operands[name].dtype, x)
            for name, x in layouts.items()
            if name in operands
        },
        out=_create_rows(dtype, (0, call.head_count * head_size, head_size)),
        workspace_stride=stride,
        capacity=capacity,
        mask_length=mask_length,
        sequence_count=sequences,
        head_count=call.head_count,
        kv_head_count=kv_heads,
        head_size=head_size,
        rotary_size=call.rotary_size,
        scale=call.scale,
    )
    step = _C.Step(
        _C.Api.HOST,
        _get_kernels()[1],
        bytes(arguments),
        relocations=_list_relocations(
            arguments, _ATTENTION_OPERANDS, {*operands, "out", "workspace"}
        ),
        scalar_relocations=_list_relocations(
            arguments, ("begin", "position"), ("begin", "position")
        ),
        threads=min(torch.get_num_threads(), _C.cpu.MAX_THREADS),
    )
    workspace_shape = (sequences, call.head_count, 1 + _C.cpu.MAX_ATTENTION_CHUNKS, stride)
    out = _C.Allocation(_ATTENTION_OPERANDS.index("out"), shape, get_dtype_name(dtype))
    workspace = _C.Allocation(_ATTENTION_OPERANDS.index("workspace"), workspace_shape, "float32")
    return _C.Record(_ATTEND, [out], workspace, [step])


raw_rms_norm = define_raw_op(
    f"{_NORM}(Tensor x, Tensor weight, str call) -> Tensor",
    _NORM_OPERANDS,
    _resolve_norm,
    _check_norm,
)
raw_attend = define_raw_op(
    f"{_ATTEND}(Tensor query, Tensor key, Tensor value, Tensor? cos, Tensor? sin,"
    " Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor? mask, SymInt begin, SymInt position,"
    " str call) -> Tensor",
    _ATTENTION_OPERANDS,
    _resolve_attention,
    _check_attention,
)
