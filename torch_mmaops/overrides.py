"""Routes torch's own matrix products to the op when an operand is a PackedWeight."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_mmaops.functional import matmul
from torch_mmaops.op import matmul_op, run_linear
from torch_mmaops.weights.dense_fallback import DenseView
from torch_mmaops.weights.packed_weight import PackedWeight, register_handler, register_shortcut

aten = torch.ops.aten
_PACKED_TYPES = (PackedWeight, DenseView)


def _is_packed_product(dense: Any, packed: Any, bias: Any = None) -> bool:
    """Whether the op computes it. Any other product reads the dequantized values."""
    return (
        type(packed) is PackedWeight
        and packed.format.experts is None
        and type(dense) not in _PACKED_TYPES
        and type(bias) not in _PACKED_TYPES
    )


# The shortcuts also keep torch from expanding the weight, as it does for an input whose batch axes
# do not flatten.


@register_shortcut(functional.linear)
def _try_linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    # `_is_packed_product`, inlined for decode. `run_linear` rejects a stack, as torch would.
    if type(weight) is not PackedWeight or type(input) in _PACKED_TYPES:
        return None
    if bias is not None and type(bias) in _PACKED_TYPES:
        return None
    return run_linear(input, weight, bias, None, None, None, "")


@register_shortcut(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _try_matmul(input: Any, other: Any, out: Any = None) -> Tensor | None:
    if out is not None or not isinstance(other, Tensor):
        return None
    if _is_packed_product(input, other):
        return matmul(input, other)
    return _run_mm(None, input, other) if _is_packed_product(other, input) else None


@register_handler(aten.mm.default, aten.mv.default, aten.matmul.default)
def _run_mm(func: Any, a: Tensor, b: Tensor) -> Tensor:
    if _is_packed_product(b, a):
        return matmul_op(b, a.t()) if b.ndim == 1 else matmul_op(b.mT, a.t()).mT.contiguous()
    return matmul_op(a, b) if _is_packed_product(a, b) else NotImplemented


@register_handler(aten.addmm.default)
def _run_addmm(
    func: Any, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    if not _is_packed_product(a, b, bias):
        return NotImplemented
    scale = None if alpha == 1 else a.new_full((), alpha, dtype=torch.float32)
    return matmul_op(a, b, None if beta == 0 else bias if beta == 1 else bias * beta, scale)


@register_handler(aten.linear.default)
def _run_linear(func: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul_op(x, weight.t(), bias) if _is_packed_product(x, weight, bias) else NotImplemented
