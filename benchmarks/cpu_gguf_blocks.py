"""Writes a benchmark's weight in GGUF's blocks: the inverse of checkpoints/gguf/blocks.py."""

import torch
from torch import Tensor

from torch_mmaops.layout.unpacked import Unpacked


def _pack_runs(fields: Tensor, bits: int, run_bytes: int) -> Tensor:
    """The low `bits` of each field. A run's bytes take their lowest fields first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8).unsqueeze(1)
    runs = (fields.view(torch.uint8) & 2**bits - 1).reshape(len(fields), -1, 8 // bits, run_bytes)
    return (runs << shifts).sum(2, dtype=torch.uint8)


def _list_one_level_fields(weight: Unpacked, type_name: str) -> list[Tensor]:
    codes, fields = weight.values, [weight.scales]
    if weight.offsets is not None:
        fields.append(weight.offsets)
    if weight.bits == 8:
        return [*fields, codes ^ 128]
    if weight.bits == 5:
        fields.append(_pack_runs(codes >> 4, 1, 1))
    return [*fields, _pack_runs(codes, 4, 8 if type_name == "NVFP4" else 16)]


def _list_two_level_fields(weight: Unpacked, type_name: str) -> list[Tensor]:
    """Scales that exceed a type's range are clamped or halved, which changes values by 1 or 2%."""
    codes, scales, super_scales = weight.values, weight.scales, weight.super_scales
    if type_name == "Q6_K":
        return [_pack_runs(codes, 4, 64), _pack_runs(codes >> 4, 2, 32), scales, super_scales]
    if weight.offsets is None:
        scales, super_scales = (scales / 2 + 32).round().to(torch.uint8), 2 * super_scales
        if type_name == "IQ4_XS":
            fields = [super_scales, _pack_runs(scales >> 4, 2, 1), _pack_runs(scales, 4, 1)]
            return [*fields, _pack_runs(codes, 4, 16)]
        fields = [_pack_runs(codes >> 2, 1, 32), _pack_runs(codes, 2, 32)]
        return [*fields, _pack_runs(scales, 4, 8), _pack_runs(scales >> 4, 2, 4), super_scales]

    second_level = [super_scales, -weight.super_offsets]
    if type_name == "Q2_K":
        return [scales | weight.offsets << 4, _pack_runs(codes, 2, 32), *second_level]
    (scales, last_scales), (minimums, last_minimums) = (
        x.clamp(max=63).view(len(x), -1, 2, 4).unbind(2) for x in (scales, weight.offsets)
    )
    return [
        *second_level,
        scales | last_scales >> 4 << 6,
        minimums | last_minimums >> 4 << 6,
        last_scales & 15 | last_minimums << 4,
        *([_pack_runs(codes >> 4, 1, 32)] if weight.bits == 5 else []),
        _pack_runs(codes, 4, 32),
    ]


def encode_blocks(weight: Unpacked, type_name: str) -> tuple[Tensor, float]:
    """Returns uint8 [n, blocks, bytes per block], and the global scale that they omit."""
    n, k = weight.values.shape
    is_two_level = weight.super_scales is not None
    block_k = 256 if is_two_level else 64 if type_name == "NVFP4" else 32
    if k % block_k:
        raise NotImplementedError(f"{type_name} takes k in multiples of {block_k}")
    fields = (_list_two_level_fields if is_two_level else _list_one_level_fields)(weight, type_name)
    blocks = [x.contiguous().view(torch.uint8).view(n, k // block_k, -1) for x in fields]
    factor = 1.0 if weight.global_scale is None else float(weight.global_scale[0])
    return torch.cat(blocks, 2), factor
