"""The saved form of a packed weight: plain tensors, in no device's layout.

Version 1, which every later release must open, holds dense, int4 and int8 weights:

    format  int64 [7]        version, bits (0 if dense), group_size, n, k, index into _DTYPES, and
                             the number of these tensors, so that a missing one is detected
    values  float [n, k]     if dense
    codes   uint8 [n, bytes] each row is its bit planes, least significant first, and each plane is
                             ceil(k * width / 8) bytes whose first field is lowest
    scales  float [n, groups]
    zeros   uint8 or float [n, groups]   absent if all are the default zero point
    g_idx   int32 [k]        absent if groups are in order

Any other encoding is written as version 2, whose `format` continues with the ASCII codes of the
element's family. It can also hold `offsets`, `global_scale`, `super_scales` and `super_offsets`, as
`pack_quantized` takes them. Scales of one byte are stored as integers, which no library casts:
uint8 `scales` are e8m0, and `e4m3_scales` replaces `scales` for float8_e4m3fn.

A stack is version 2, and every tensor but `format` has a leading axis of experts.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torch_mmaops.common import ceil_div, check_choice
from torch_mmaops.layout.bit_fields import merge_planes, pack_fields, split_planes, unpack_fields
from torch_mmaops.layout.stacking import map_experts
from torch_mmaops.layout.unpacked import PARAMETER_NAMES, Unpacked
from torch_mmaops.schedule.options import Options
from torch_mmaops.weights.elements import (
    E4M3,
    E8M0,
    INTEGER_FAMILY,
    PER_CHANNEL,
    Element,
    get_element,
)
from torch_mmaops.weights.encoding import Encoding
from torch_mmaops.weights.packed_weight import PackedWeight
from torch_mmaops.weights.packers import pack, pack_quantized

KEYS = ("format", "values", "codes", *PARAMETER_NAMES, "e4m3_scales", "g_idx")
_VERSIONS = (1, 2)
_VERSION_1_CODES = ("int4", "int8")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class _Header(NamedTuple):
    """The start of the `format` tensor."""

    version: int
    bits: int
    group_size: int
    n: int
    k: int
    dtype_index: int
    tensor_count: int


def _is_version_1(encoding: Encoding) -> bool:
    return not encoding.is_quantized or (
        encoding.element.name in _VERSION_1_CODES
        and encoding.parameters.keys() <= {"scales", "zeros"}
        and encoding.scale_dtype in _DTYPES
        and (encoding.group_size == PER_CHANNEL or encoding.group_size % 32 == 0)
    )


def _export_matrix(unpacked: Unpacked) -> dict[str, Tensor]:
    element = unpacked.encoding.element
    tensors: dict[str, Tensor | None]
    if element.is_quantized:
        planes = split_planes(unpacked.values, element.planes)
        tensors = {"codes": torch.cat(list(map(pack_fields, planes, element.planes)), dim=1)}
    else:
        tensors = {"values": unpacked.values}
    tensors |= {**unpacked.parameters, "g_idx": unpacked.g_idx}
    state = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if (scale_dtype := unpacked.encoding.scale_dtype) in (E4M3, E8M0):
        name = "e4m3_scales" if scale_dtype == E4M3 else "scales"
        state[name] = state.pop("scales").view(torch.uint8)
    return state


def export_state(weight: PackedWeight) -> dict[str, Tensor]:
    state, encoding = (
        map_experts(_export_matrix, weight.buffer, weight.format),
        weight.format.encoding,
    )
    is_version_1 = weight.ndim == 2 and _is_version_1(encoding)
    header = _Header(
        version=1 if is_version_1 else 2,
        bits=weight.bits or 0,
        group_size=weight.group_size,
        n=weight.format.n,
        k=weight.format.k,
        dtype_index=_DTYPES.index(weight.dtype),
        tensor_count=len(state) + 1,
    )
    family = b"" if is_version_1 else (encoding.element.family or INTEGER_FAMILY).encode("ascii")
    return {"format": torch.tensor([*header, *family], device="cpu"), **state}


def _parse_header(state: Mapping[str, Tensor]) -> tuple[_Header, str]:
    """Returns the header and the element's family."""
    numbers = state["format"].flatten().tolist() if "format" in state else []
    if not numbers or numbers[0] not in _VERSIONS:
        raise ValueError(
            f"the saved weight's format version must be {' or '.join(map(str, _VERSIONS))}, got "
            f"{numbers[0] if numbers else 'none'}; a newer torch_mmaops may read it"
        )
    length = len(_Header._fields)
    if state["format"].dtype == torch.int64 and len(numbers) >= length:
        header, family = _Header._make(numbers[:length]), numbers[length:]
        if (
            header.dtype_index in range(len(_DTYPES))
            and bool(family) == (header.version > 1)
            and all(code in range(128) for code in family)
        ):
            return header, bytes(family).decode("ascii") or INTEGER_FAMILY
    raise ValueError(f"the saved weight's format is invalid for version {numbers[0]}: {numbers}")


def _check_shape(name: str, tensor: Tensor, shape: list[int]) -> None:
    """`shape` is one expert's, if `tensor` is a stack."""
    if list(tensor.shape[tensor.ndim == 3 :]) != shape:
        raise ValueError(f"the saved {name} must be {shape}, got {list(tensor.shape)}")


def _unpack_codes(packed: Tensor, element: Element, n: int, k: int) -> Tensor:
    plane_bytes = [ceil_div(k * width, 8) for width in element.planes]
    _check_shape("codes", packed, [n, sum(plane_bytes)])
    check_choice("the dtype of codes", packed.dtype, (torch.uint8,))
    planes = zip(packed.split(plane_bytes, dim=-1), element.planes, strict=True)
    return merge_planes((unpack_fields(x, width, k) for x, width in planes), element.planes)


def import_state(
    state: Mapping[str, Tensor], device: torch.device | None = None, options: Options | None = None
) -> PackedWeight:
    """Packs a saved weight for `device`; by default, for the one that its tensors are on."""
    header, family = _parse_header(state)
    name = "codes" if header.bits else "values"
    scale_count = ("scales" in state) + ("e4m3_scales" in state)
    has_required = name in state and scale_count == bool(header.bits)
    if len(state) != header.tensor_count or not has_required:
        raise ValueError(
            f"the saved weight must have {header.tensor_count} tensors, got {', '.join(state)}"
        )

    state = {key: tensor.to(device or state[name].device) for key, tensor in state.items()}
    if not header.bits:
        _check_shape("values", state["values"], [header.n, header.k])
        return pack(state["values"], options=options)
    codes = state["codes"]
    if codes.ndim != 3 or len(codes) == 0 or codes.is_meta:
        return _import_quantized(state, header, family, options)
    del state["format"]
    for key, tensor in state.items():
        if tensor.shape[:1] != codes.shape[:1]:
            raise ValueError(
                f"the saved {key} must have {len(codes)} experts, got shape {list(tensor.shape)}"
            )
    return PackedWeight.stack(
        _import_quantized({key: x[index] for key, x in state.items()}, header, family, options)
        for index in range(len(codes))
    )


def _import_quantized(
    state: Mapping[str, Tensor], header: _Header, family: str, options: Options | None
) -> PackedWeight:
    parameters = {key: state[key] for key in PARAMETER_NAMES if key in state}
    if "e4m3_scales" in state:
        check_choice("the dtype of e4m3_scales", state["e4m3_scales"].dtype, (torch.uint8,))
        parameters["scales"] = state["e4m3_scales"].view(E4M3)
    weight = pack_quantized(
        _unpack_codes(state["codes"], get_element(header.bits, family), header.n, header.k),
        **parameters,
        bits=header.bits,
        group_size=header.group_size,
        g_idx=state.get("g_idx"),
        encoding=family,
        options=options,
    )
    return PackedWeight(weight.buffer, weight.spec, _DTYPES[header.dtype_index])
