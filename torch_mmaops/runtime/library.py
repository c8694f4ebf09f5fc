"""The library plan's call of torch's BLAS, for every back end.

    [dequantize b to the workspace] -> torch's BLAS -> [the epilogue, by a kernel of ours]

The back end supplies the two kernels. `schedule.library.LibraryMode` says where the product goes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_mmaops import _C
from torch_mmaops._C import Slot
from torch_mmaops.common import round_up
from torch_mmaops.schedule.indexing import get_contiguous_strides
from torch_mmaops.schedule.library import LibraryMode
from torch_mmaops.schedule.partitioning import partition_problem
from torch_mmaops.schedule.problem import MAX_WORKSPACE_BYTES, Problem, Strided

_PRODUCT_ALIGNMENT = 128


# A library step calls an op whose arguments are all tensors, which ATen's own forms are not.
def _add_product(addend: Tensor, a: Tensor, b: Tensor, *, out: Tensor) -> Tensor:
    if a.ndim == 3:
        return torch.baddbmm(addend, a, b, out=out)
    # cuBLASLt fuses the addition only for a vector.
    return torch.addmm(addend if addend.stride(0) else addend[0], a, b, out=out)


def _multiply_in_float32(a: Tensor, b: Tensor, *, out: Tensor) -> Tensor:
    return torch.matmul(a.float(), b.float(), out=out)


_library = torch.library.Library("mmaops", "FRAGMENT")
_library.define("_addmm.out(Tensor addend, Tensor a, Tensor b, *, Tensor(a!) out) -> Tensor(a!)")
_library.define("_mm_float32.out(Tensor a, Tensor b, *, Tensor(a!) out) -> Tensor(a!)")
_library.impl("_addmm.out", _add_product, "CompositeExplicitAutograd")
_library.impl("_mm_float32.out", _multiply_in_float32, "CompositeExplicitAutograd")


class Matrices(NamedTuple):
    """One operand of a library call: [batch,] rows, cols."""

    slot: Slot
    operand: Strided
    shape: tuple[int, ...]

    @property
    def strides(self) -> tuple[int, ...]:
        *_, rows, cols = self.shape
        row, col = self.operand.row, self.operand.col
        # BLAS requires a valid leading dimension even along an axis of extent 1.
        if rows == 1:
            row = 1 if col > 1 else cols
        if cols == 1:
            col = 1 if row > 1 else rows
        return (*(self.operand.batch or (0,) * (len(self.shape) - 2)), row, col)


class LibraryCall(NamedTuple):
    """`op_name.out(*operands)` for a part of a problem. The last operand receives the product."""

    op_name: str
    operands: tuple[Matrices, ...]
    problem: Problem
    needs_epilogue: bool  # Whether a kernel must take the product to the result.

    @property
    def product(self) -> Matrices:
        return self.operands[-1]

    @property
    def workspace_bytes(self) -> int:
        """What the product needs of the workspace, with the dequantized weight before it."""
        slot, product, shape = self.product
        size = torch.Size(shape).numel() * product.dtype.itemsize
        return product.offset_bytes + size if slot == Slot.WORKSPACE else 0

    def create_step(self) -> _C.Step:
        views = [(x.slot.value, x.operand.offset_bytes, x.shape, x.strides) for x in self.operands]
        return _C.create_library_step(self.op_name, views)


def get_library_dtype(problem: Problem, mode: LibraryMode) -> torch.dtype:
    """The dtype of the workspace, and so of a dequantized b."""
    return torch.float32 if mode is LibraryMode.FLOAT32 else problem.a.dtype


def _create_call(problem: Problem, mode: LibraryMode) -> LibraryCall:
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    dtype, b_slot, b, weight_bytes = get_library_dtype(problem, mode), Slot.B, problem.b, 0
    if not isinstance(b, Strided) or problem.has_plain_codes:
        b_slot, b = Slot.WORKSPACE if k else Slot.A, Strided(dtype, k, 1)
        weight_bytes = round_up(n * k * dtype.itemsize, _PRODUCT_ALIGNMENT)
    factors = (
        Matrices(Slot.A, problem.a, (*batch, m, k)),
        Matrices(b_slot, b._replace(row=b.col, col=b.row), (*batch, k, n)),
    )
    out = Matrices(Slot.OUT, problem.out, (*batch, m, n))
    if mode is LibraryMode.ADDEND:
        slot, addend = (
            (Slot.BIAS, problem.bias) if problem.bias else (Slot.RESIDUAL, problem.residual)
        )
        assert addend
        inputs = (Matrices(slot, addend, out.shape), *factors)
        return LibraryCall("mmaops::_addmm", (*inputs, out), problem, needs_epilogue=False)
    if mode is LibraryMode.FLOAT32:
        batch_strides = tuple(get_contiguous_strides(out.shape)[:-2])
        product = Strided(dtype, n, 1, batch_strides, offset_bytes=weight_bytes)
        out = Matrices(Slot.WORKSPACE, product, out.shape)
        return LibraryCall("mmaops::_mm_float32", (*factors, out), problem, needs_epilogue=True)
    op_name = "aten::bmm" if batch else "aten::mm"
    return LibraryCall(op_name, (*factors, out), problem, needs_epilogue=problem.has_epilogue)


def list_library_calls(problem: Problem, mode: LibraryMode) -> list[LibraryCall]:
    """One call, or several if a float32 product would not fit in the workspace."""

    def fits_workspace(part: Problem) -> bool:
        return mode is not LibraryMode.FLOAT32 or (
            4 * part.batches * part.m * part.n <= MAX_WORKSPACE_BYTES
        )

    return [_create_call(part, mode) for part in partition_problem(problem, fits_workspace)]
