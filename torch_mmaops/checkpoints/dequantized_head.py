"""Stores a quantized layer outside the blocks, such as the head, as a plain weight without loss.

Other tools expect a dense head: transformers leaves a GPTQ head randomly initialized, and with
`dequantize=True` reads a compressed-tensors head with the blocks' bits. So the file contains the
dequantized values, and its metadata the quantization parameters, which recover the codes exactly.
"""

import base64

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import E8M0, INTEGER_FAMILY

_BLOCK_ROWS = 1024  # Bounds the size of the float32 temporaries.


def get_metadata_key(name: str) -> str:
    return f"torch_mmaops.v1.{name}"


def _round_to_codes(dense: Tensor, weight: Unpacked) -> Tensor:
    """Returns the nearest codes under the parameters of `weight`."""

    def decode(code: int) -> Tensor:
        codes = torch.full_like(dense, code, dtype=torch.uint8)
        return weight._replace(values=codes).dequantize(torch.float32)

    element = weight.encoding.element
    if element.lookup_table is None:
        max_code, lowest = 2**element.bits - 1, decode(0)
        steps = (dense - lowest).div_(decode(max_code).sub_(lowest)).mul_(max_code)
        return steps.nan_to_num_().round_().clamp_(0, max_code)
    table = torch.tensor(element.lookup_table, dtype=torch.float32).nan_to_num_(
        torch.inf, torch.inf
    )
    values, codes = table.sort()
    unit_code = int(table.abs().nan_to_num_(posinf=0).argmax())
    normalized = (dense / decode(unit_code)).mul_(table[unit_code]).nan_to_num_()
    return codes[torch.bucketize(normalized, (values[1:] + values[:-1]) / 2)]


def _recover_codes(dense: Tensor, weight: Unpacked) -> Tensor | None:
    """Returns codes that give exactly `dense` with the parameters of `weight`, or None."""
    codes = torch.zeros_like(dense, dtype=torch.uint8)
    for start in range(0, len(dense), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        block = weight._replace(values=codes).slice_rows(rows)
        codes[rows] = _round_to_codes(dense[rows], block)
        if not block.dequantize(dense.dtype).equal(dense[rows]):
            return None
    return codes


def _has_equal_values(weight: Unpacked, codes: Tensor) -> bool:
    """Codes can differ and be equivalent: under a scale of 0, or as the two signs of 0."""
    for start in range(0, len(codes), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        old, new = (x.slice_rows(rows) for x in (weight, weight._replace(values=codes)))
        if not old.values.equal(new.values) and not old.dequantize(torch.float32).equal(
            new.dequantize(torch.float32)
        ):
            return False
    return True


def write_head(weight: Unpacked, dtype: torch.dtype) -> tuple[Tensor, str]:
    """Returns the values, in `dtype` if it distinguishes all codes, and the metadata entry."""
    dense = weight.dequantize(dtype)
    codes = _recover_codes(dense, weight)
    if codes is None or not _has_equal_values(weight, codes):
        dense = weight.dequantize(torch.float32)
    tensors = {key: x.contiguous() for key, x in weight.parameters.items()}
    if tensors["scales"].dtype == E8M0:  # safetensors cannot load it from bytes.
        tensors["scales"] = tensors["scales"].view(torch.uint8)
    tensors["scheme"] = torch.tensor([weight.bits, weight.group_size])
    tensors["family"] = torch.tensor(list(weight.family.encode()), dtype=torch.uint8)
    if weight.g_idx is not None:
        tensors["g_idx"] = weight.g_idx
    return dense, base64.b64encode(safetensors.torch.save(tensors)).decode()


def read_head(dense: Tensor, metadata_entry: str) -> Unpacked | None:
    """Returns None if `dense` was modified after `metadata_entry` was written.

    Raises ValueError if the entry is damaged.
    """
    try:
        tensors = safetensors.torch.load(base64.b64decode(metadata_entry))
        bits, group_size = tensors.pop("scheme").tolist()
        family = bytes(tensors.pop("family").tolist()).decode() if "family" in tensors else None
        if tensors["scales"].dtype == torch.uint8:
            tensors["scales"] = tensors["scales"].view(E8M0)
        weight = Unpacked(dense, bits=bits, group_size=group_size)
        weight = weight._replace(family=family or INTEGER_FAMILY, **tensors)
        codes = _recover_codes(dense, weight) if len(tensors["scales"]) == len(dense) else None
    except (SafetensorError, AssertionError, LookupError, RuntimeError, TypeError) as error:
        raise ValueError(repr(error)) from None
    return None if codes is None else weight._replace(values=codes)
