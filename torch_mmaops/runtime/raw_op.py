"""Defines a raw op: a torch op that C++ serves from the launch cache.

The types in an op's schema determine what the launcher does with each argument:

    Tensor, Tensor?   an input operand; its sizes, strides, dtype and alignment are in the cache key
    Tensor(a!)        the same, and kernels may write to it
    SymInt, float     a run-time scalar, not in the key; numbered from 0 in schema order
    str call          all other arguments, encoded; in the key
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_mmaops import _C
from torch_mmaops._C import ArgumentKind
from torch_mmaops.common import check_choice
from torch_mmaops.schedule.call import Operand

_SCHEMA = re.compile(r"(?P<name>\w+::\w+)(?P<signature>\((?P<arguments>.*)\) -> (?P<returns>.*))")
_TENSOR_KINDS = {
    "Tensor": ArgumentKind.TENSOR,
    "Tensor?": ArgumentKind.OPTIONAL_TENSOR,
    "Tensor!": ArgumentKind.MUTABLE_TENSOR,
}
_SCALAR_KINDS = {"SymInt": ArgumentKind.INT, "float": ArgumentKind.FLOAT}
_NON_STRIDED_KEYS = ("SparseCPU", "SparseCUDA", "SparseCsrCPU", "SparseCsrCUDA", "MkldnnCPU")

# By c10::ScalarType name. Any other dtype keeps that name, for the op's checks to reject.
_DTYPES = {
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Float8_e4m3fn": torch.float8_e4m3fn,
    "Int": torch.int32,
    "Long": torch.int64,
}
_CPU = torch.device("cpu")


def describe_tensor(tensor: Tensor) -> Operand:
    """Describes a real or fake tensor. Its address is assumed to be aligned."""
    return Operand(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def _create_operand(
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    dtype_name: Any,
    gpu_index: int,
    alignment: int,
) -> Operand:
    device = _CPU if gpu_index < 0 else torch.device("cuda", gpu_index)
    return Operand(sizes, strides, _DTYPES.get(dtype_name, dtype_name), device, alignment)


def _parse_arguments(text: str, operand_names: Sequence[str]) -> dict[str, _C.Argument]:
    arguments, scalar_count = {}, 0
    for declaration in text.split(", "):
        type_name, name = re.sub(r"\(\w+!\)", "!", declaration).partition("=")[0].split()
        check_choice(f"the type of {name}", type_name, (*_TENSOR_KINDS, *_SCALAR_KINDS, "str"))
        if type_name in _TENSOR_KINDS:
            check_choice("a tensor argument's name", name, operand_names)
            arguments[name] = _C.Argument(_TENSOR_KINDS[type_name], operand_names.index(name))
        elif type_name in _SCALAR_KINDS:
            arguments[name] = _C.Argument(_SCALAR_KINDS[type_name], scalar_count)
            scalar_count += 1
        else:
            check_choice("the str argument's name", name, ("call",))
            arguments[name] = _C.Argument(ArgumentKind.CALL, 0)
    return arguments


def define_raw_op(
    schema: str,
    operand_names: Sequence[str],
    resolve: Callable[..., _C.Record],
    check: Callable[..., Sequence[tuple[Sequence[int], torch.dtype]]],
) -> Any:
    """Defines the op with a schema such as "mmaops::name(Tensor a, str call) -> Tensor".

    A tensor argument's operand index is that of its name in `operand_names`. Both functions are
    called as `function(call, **operands)`, with an Operand for each tensor that is present.
    `resolve` returns the record on a cache miss. `check` serves fake tensors: it returns the shape
    and dtype of each output.
    """
    match = _SCHEMA.fullmatch(schema)
    if match is None:
        raise ValueError(f"schema must be 'namespace::name(...) -> ...', got {schema!r}")
    op_name, output_count = match["name"], match["returns"].count("Tensor")
    arguments = _parse_arguments(match["arguments"], operand_names)

    def bind_arguments(args: Sequence[Any]) -> tuple[dict[str, Tensor], str]:
        # The dispatcher omits trailing arguments that have their default values.
        values = dict(zip(arguments, args, strict=False))
        return {name: x for name, x in values.items() if isinstance(x, Tensor)}, values["call"]

    def resolve_descriptions(call: str, descriptions: dict[int, dict[str, Any]]) -> _C.Record:
        operands = {operand_names[i]: _create_operand(**x) for i, x in descriptions.items()}
        return resolve(call, **operands)

    def run_fake(*args: Any) -> Any:
        tensors, call = bind_arguments(args)
        specs = check(call, **{name: describe_tensor(x) for name, x in tensors.items()})
        outputs = tuple(args[0].new_empty(shape, dtype=dtype) for shape, dtype in specs)
        return outputs[0] if output_count == 1 else outputs or None

    def reject_layout(*args: Any) -> None:
        for name, tensor in bind_arguments(args)[0].items():
            check_choice(f"the layout of {name}", tensor.layout, (torch.strided,))

    torch.library.define(op_name, match["signature"])
    _C.register_raw_op(op_name, list(arguments.values()), output_count, resolve_descriptions)
    torch.library.register_fake(op_name, run_fake)
    torch.library.impl(op_name, _NON_STRIDED_KEYS, reject_layout)
    namespace, _, name = op_name.partition("::")
    return getattr(getattr(torch.ops, namespace), name).default
