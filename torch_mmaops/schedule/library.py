"""When torch's own BLAS can run a problem. Each planner decides whether it should."""

from enum import Enum, auto

import torch

from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import Plan, Problem, Strided


class LibraryMode(Enum):
    """How the library keeps to the accuracy guarantee, which allows one rounding of the result."""

    DIRECT = auto()  # The product goes to the result. An epilogue follows only in float32.
    ADDEND = auto()  # addmm adds the bias or the residual to its own float32 accumulators.
    FLOAT32 = auto()  # Both operands are widened, and the product goes to the workspace.


def get_library_mode(problem: Problem, flushes_subnormals: bool = False) -> LibraryMode:
    """`flushes_subnormals`: the library's 16-bit matrix instructions read them as zero."""
    dtype = problem.a.dtype
    if flushes_subnormals and dtype == torch.float16:
        return LibraryMode.FLOAT32
    if dtype == torch.float32 or not problem.has_epilogue:
        return LibraryMode.DIRECT
    # An addend could cancel the product, and so expose the rounding of a dequantized weight.
    if problem.scale or problem.activation or problem.encoding.is_quantized:
        return LibraryMode.FLOAT32
    addend_dtypes = [x.dtype for x in (problem.bias, problem.residual) if x]
    return LibraryMode.ADDEND if addend_dtypes == [dtype] else LibraryMode.FLOAT32


def _is_blas_compatible(operand: Strided, rows: int, cols: int) -> bool:
    """Whether BLAS accepts these strides. torch would copy any other."""
    is_row_major = (cols == 1 or operand.col == 1) and (rows == 1 or operand.row >= cols)
    is_column_major = (rows == 1 or operand.row == 1) and (cols == 1 or operand.col >= rows)
    return is_row_major or is_column_major


def get_library_rejection_reason(
    problem: Problem, options: Options, flushes_subnormals: bool = False
) -> str | None:
    """Why the library cannot run this problem, or should not unless asked; None if it may."""
    a, b = problem.a, problem.b
    if len(problem.batch) > 1:
        return "it takes one batch loop, and these do not merge"
    if problem.out.dtype != a.dtype:
        return "it rounds to a's dtype, and the output is float32"
    if options.kernel == "library":
        return None
    if options.batch_invariant or options.split_k is not None:
        return "it chooses its own order of summation"
    if get_library_mode(problem, flushes_subnormals) is LibraryMode.FLOAT32:
        return "to meet the accuracy guarantee, it would have to multiply in float32"
    if problem.k == 0:
        return "k is 0"
    strided = [(a, problem.m)] + ([(b, problem.n)] if isinstance(b, Strided) else [])
    if not all(_is_blas_compatible(operand, rows, problem.k) for operand, rows in strided):
        return "it would copy a strided or expanded operand"
    if problem.batch and not (isinstance(b, Strided) and a.batch[0] and b.batch[0]):
        return "it could copy a broadcast operand"
    return None


def create_library_plan(problem: Problem, options: Options, target: str, reason: str) -> Plan:
    if rejection_reason := get_library_rejection_reason(problem, options):
        raise ValueError(f"kernel='library' cannot run this product: {rejection_reason}")
    tile = (problem.m, problem.n, problem.k)
    return Plan(target, "library", None, tile, 0, 1, 0, reasons=(reason,))
