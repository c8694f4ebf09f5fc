"""Runs the search for each group's scale and zero point: csrc/cpu/quantize.h."""

from typing import NoReturn

import torch
from torch import Tensor

from torch_mmaops import _C
from torch_mmaops._C import Slot
from torch_mmaops.runtime.cpu.backend import CpuBackend
from torch_mmaops.runtime.program import create_buffer, create_view
from torch_mmaops.schedule.cpu.auxiliary_families import QuantizeFamily
from torch_mmaops.schedule.problem import Strided
from torch_mmaops.weights.encoding import Encoding


def reject_non_finite(weight: Tensor) -> NoReturn:
    row, column = weight.isfinite().logical_not().nonzero()[0].tolist()
    raise ValueError(
        f"weight must be finite to be quantized, got {weight[row, column].item()} "
        f"at [{row}, {column}]"
    )


def quantize_groups(
    weight: Tensor,
    encoding: Encoding,
    global_scale: Tensor | None = None,
    backend: CpuBackend | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, scales and zero points (None if it has none) of a non-empty CPU matrix.

    The element is an integer or a 16-entry table. `global_scale` is one float32 power of two.
    """
    n, k = weight.shape
    codes = weight.new_empty(n, k, dtype=torch.uint8)
    scales = weight.new_empty(n, encoding.get_group_count(k), dtype=encoding.scale_dtype)
    zeros = torch.empty_like(scales, dtype=torch.uint8) if encoding.zero_point_dtype else None

    params = _C.Params(0, n, k, ())
    params.bits = encoding.element.bits
    tensors = {Slot.A: weight, Slot.B: codes, Slot.SCALES: scales}
    if zeros is not None:
        tensors[Slot.ZEROS] = zeros
    for slot, tensor in tensors.items():
        operand = Strided(tensor.dtype, tensor.stride(0), tensor.stride(1))
        setattr(params, slot.name.lower(), create_view(slot, operand))
    if global_scale is not None:
        tensors[Slot.SCALE] = global_scale
        params.super_scales = create_buffer(Slot.SCALE, torch.float32)

    backend = backend or CpuBackend()
    schedule = QuantizeFamily().create_schedule(n, k, encoding, backend.get_processor())
    (step,), workspace_bytes, _ = backend.lower_schedule(schedule, params)
    tensors[Slot.WORKSPACE] = codes.new_empty(workspace_bytes)
    memory = {slot: (tensor.data_ptr(), tensor.nbytes) for slot, tensor in tensors.items()}
    step.run([memory.get(slot, (0, 0)) for slot in Slot.__members__.values()], -1)

    if scales.isnan().any():
        reject_non_finite(weight)
    return codes, scales, zeros
