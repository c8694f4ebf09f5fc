"""Broadcast by indexing: from sizes and strides to loops, without expanding or copying anything.

Every axis of the result but the last is a loop. Each operand takes a stride along each loop, 0
where it is broadcast. Grouped-query attention, a [2, 8, 4, 1, 64] @ b [2, 8, 1, 64, 512]:

    extent      2       8      4   1              16      4
    a        2048     256     64   0     ->      256     64
    b      262144   32768      0   0           32768      0
    out     16384    2048    512   0            2048    512
                                               batch      m

Loops of extent 1 are dropped, adjacent loops merge, and the longest that shares b becomes m.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd
from operator import mul
from typing import NamedTuple

import torch

from torch_mmaops._C import MAX_BATCH_LOOPS
from torch_mmaops.schedule.call import (
    Call,
    Operand,
    Operands,
    Shape,
    get_b_shape,
    get_plain_encoding,
)
from torch_mmaops.schedule.problem import Problem, Quantization, Strided


class Loop(NamedTuple):
    extent: int
    strides: Shape  # One per operand, b's first.


def _get_broadcast_strides(operand: Operand, rank: int) -> list[int]:
    """The operand's strides once broadcast to `rank` axes."""
    strides = [
        stride if size != 1 else 0
        for size, stride in zip(operand.sizes, operand.strides, strict=True)
    ]
    return [0] * (rank - len(strides)) + strides


def get_contiguous_strides(shape: Sequence[int]) -> Shape:
    strides, elements = [], 1
    for size in reversed(shape):
        strides.append(elements)
        elements *= size
    return tuple(reversed(strides))


def merge_loops(loops: Sequence[Loop]) -> list[Loop]:
    """Drops loops of extent 1, and merges adjacent loops whose strides are uniform."""
    merged: list[Loop] = []
    for loop in loops:
        if loop.extent == 1:
            continue
        if merged and merged[-1].strides == tuple(s * loop.extent for s in loop.strides):
            loop = Loop(merged.pop().extent * loop.extent, loop.strides)
        merged.append(loop)
    return merged


def _create_quantization(operands: Operands, call: Call, scales: Operand) -> Quantization:
    def to_strided(operand: Operand) -> Strided:
        row, col = _get_broadcast_strides(operand, 2)
        return Strided(operand.dtype, row, col, (), operand.alignment)

    zeros = operands.zeros
    encoding = get_plain_encoding(operands, call, operands.b.sizes[1] // scales.sizes[1])
    return Quantization(encoding, to_strided(scales), to_strided(zeros) if zeros else None)


def create_problems(
    operands: Operands, call: Call, shape: Shape, dtype: torch.dtype
) -> Iterator[Problem]:
    """The problem of a checked call with a non-empty result.

    There are several only if more than MAX_BATCH_LOOPS loops remain: one per index of the others.
    """
    a, b = operands.a, operands.b
    has_m, has_n = len(a.sizes) > 1, len(get_b_shape(operands, call)) > 1
    rank = len(shape) - has_m - has_n + 2

    def insert_missing_axes(values: list[int], missing: int) -> list[int]:
        """Restores the axes that a 1-D operand omits from the result."""
        if not has_n:
            values.append(missing)
        if not has_m:
            values.insert(-1, missing)
        return values

    # Each operand's strides along [*batch, m] and then along its own last axis.
    *extents, n = insert_missing_axes(list(shape), 1)
    if call.weight:
        b_batch, b_n, b_k = [0] * (rank - 2), 0, 0
    elif operands.scales:
        *b_batch, b_n, b_k = _get_broadcast_strides(b, rank)
    else:
        *b_batch, b_k, b_n = (
            _get_broadcast_strides(b, rank) if has_n else [*_get_broadcast_strides(b, rank - 1), 0]
        )
    out = Operand(shape, get_contiguous_strides(shape), dtype, a.device)
    tensors = {"b": b, "a": a, "out": out}
    operand_strides = [[*b_batch, 0, b_k], _get_broadcast_strides(a, rank)]
    for name in ("scale", "bias", "residual"):
        if operand := getattr(operands, name):
            tensors[name] = operand
    operand_strides += [
        insert_missing_axes(_get_broadcast_strides(x, len(shape)), 0)
        for x in list(tensors.values())[2:]
    ]

    loops = merge_loops(list(map(Loop, extents, zip(*operand_strides, strict=True))))
    rows = Loop(1, (0,) * len(operand_strides))
    if shared := [loop for loop in reversed(loops) if loop.strides[0] == 0]:
        rows = max(shared, key=lambda loop: loop.extent)
        loops.remove(rows)
    peeled = sorted(loops)[:-MAX_BATCH_LOOPS]
    loops = [loop for loop in loops if loop not in peeled]

    k = a.sizes[-1]
    batch = tuple(loop.extent for loop in loops)
    for indices in product(*(range(loop.extent) for loop in peeled)):
        views: dict = {}
        for i, (name, tensor) in enumerate(tensors.items()):
            start = sum(map(mul, indices, [x.strides[i] for x in peeled])) if peeled else 0
            offset_bytes = start * tensor.dtype.itemsize
            views[name] = Strided(
                tensor.dtype,
                rows.strides[i] if i else b_n,
                operand_strides[i][-1],
                tuple([loop.strides[i] for loop in loops]),
                gcd(tensor.alignment, offset_bytes),
                offset_bytes,
            )
        if call.weight:
            views["b"] = call.weight
        elif operands.scales:
            quantization = _create_quantization(operands, call, operands.scales)
            views["b"] = views["b"]._replace(quantization=quantization)
        yield Problem(rows.extent, n, k, batch=batch, activation=call.activation, **views)
