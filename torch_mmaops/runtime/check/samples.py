"""Small problems that run the same kernels as a large one, and random operands for them."""

from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from torch_mmaops._C import Slot
from torch_mmaops.common import round_up
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.gpu_tiling import TILE_K
from torch_mmaops.layout.packing import pack_buffer
from torch_mmaops.layout.random_weights import UNIFORM_STD, create_random_weight
from torch_mmaops.runtime.gpu.launches import list_kernel_sources
from torch_mmaops.schedule.gpu.targets import Target
from torch_mmaops.schedule.gpu.traits import VECTOR_BYTES, Access, get_access
from torch_mmaops.schedule.problem import Plan, Problem, Quantization, Strided
from torch_mmaops.weights.elements import E4M3, PER_CHANNEL

_MAX_K = 6144


def _reduce_group_size(group_size: int) -> int:
    """Kernels are specialised only on what a group has in common with a tile."""
    return group_size if group_size <= 2 * TILE_K else 3 * gcd(group_size, TILE_K)


def create_sample_weight(weight: WeightFormat, n: int, k: int) -> WeightFormat:
    has_groups = weight.groups > 1 or weight.encoding.has_super_groups
    group_size = _reduce_group_size(weight.group_size) if has_groups else PER_CHANNEL
    return replace(weight, n=n, k=k, encoding=weight.encoding.with_group_size(group_size))


def create_sample_operand(
    like: Strided, access: Access, rows: int, k: int, batched: bool
) -> Strided:
    """[rows, k], to be read in that way, with gaps between its rows or columns."""
    dtype = like.dtype
    row, col = (round_up(size + 1, VECTOR_BYTES) for size in (k, rows))
    batch = (row * col,) * batched
    if access is Access.STRIDED:
        return Strided(dtype, k + 1, 1, batch, dtype.itemsize, dtype.itemsize)
    return Strided(dtype, *((1, col) if access is Access.MN_MAJOR else (row, 1)), batch)


def _create_sample_quantization(problem: Problem, k: int) -> tuple[int, Quantization]:
    """Returns `k` in whole groups, and the quantization of the problem's plain codes at that k."""
    encoding = problem.encoding
    if encoding.group_size == problem.k:
        group_size = round_up(k, encoding.element.min_group_size)
    else:
        group_size = _reduce_group_size(encoding.group_size)
    k = round_up(k, group_size)
    scales = Strided(encoding.dtype, k // group_size, 1)
    zeros_dtype = encoding.zero_point_dtype or encoding.offset_dtype
    zeros = scales._replace(dtype=zeros_dtype) if zeros_dtype else None
    return k, Quantization(encoding.with_group_size(group_size), scales, zeros)


def _resize_problem(problem: Problem, m: int, n: int, k: int, epilogue: bool) -> Problem:
    """The problem's types and ways of access, at about these sizes."""
    a, b, batched = problem.a, problem.b, bool(problem.batch)
    access = get_access(a, problem.m, problem.k)
    m = round_up(m, 8) if access is Access.MN_MAJOR else m
    quantization = None
    if problem.has_plain_codes:
        k, quantization = _create_sample_quantization(problem, k)
    a = create_sample_operand(a, access, m, k, batched)
    if isinstance(b, WeightFormat):
        b = create_sample_weight(b, n, k)
    else:
        access = get_access(b, problem.n, problem.k)
        n = round_up(n, 8) if access is Access.MN_MAJOR else n
        b = create_sample_operand(b, access, n, k, batched and not quantization)
        b = b._replace(quantization=quantization)

    out = Strided(problem.out.dtype, n, 1, (m * n,) * batched)
    small = Problem(m, n, k, a, b, out, (2,) * batched)
    if not epilogue:
        return small
    scale, bias = (Strided(dtype, 0, 1, (0,) * batched) for dtype in (torch.float32, a.dtype))
    residual = out._replace(dtype=a.dtype)
    return small._replace(scale=scale, bias=bias, residual=residual, activation="silu")


def create_sample_problems(target: Target, problem: Problem, plan: Plan) -> list[Problem]:
    """One with every remainder that these kernels allow and an epilogue, and one of whole tiles."""
    m, n, k, epilogue = 16, 64, 3 * TILE_K, problem.has_epilogue
    if schedule := plan.schedule:
        m, n, k = schedule.get_sample_shape(target)
        k, epilogue = min(max(k, 3 * TILE_K), _MAX_K), True
    expected_sources = set(list_kernel_sources(target, problem, plan))

    def find_with_same_kernels(
        m: int, n: int, remainders: tuple[int, ...], epilogue: bool
    ) -> list[Problem]:
        # k = 0 tests little, so it is the last resort even for a call that has one.
        lengths = [k + remainder for remainder in remainders] + [0] * (problem.k == 0)
        resized = (_resize_problem(problem, m, n, length, epilogue) for length in lengths)
        return [
            x for x in resized if set(list_kernel_sources(target, x, plan)) <= expected_sources
        ][:1]

    with_remainders = find_with_same_kernels(m + 3, n + 5, (37, 48, 32, 0), epilogue)
    return with_remainders + find_with_same_kernels(m, 2 * n, (0, 16, 32, 37), False)


def view_matrices(flat: Tensor, operand: Strided, batch: tuple[int, ...], *shape: int) -> Tensor:
    """The view of a slot's memory that a kernel sees."""
    strides = (*(operand.batch or [0] * len(batch)), operand.row, operand.col)
    return flat.as_strided((*batch, *shape), strides, operand.offset_bytes // flat.itemsize)


class RandomOperands:
    """The CPU tensors of a call's slots. The methods that fill one return its float64 values."""

    def __init__(self) -> None:
        self.tensors: dict[Slot, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)

    def _draw_uniform(self, dtype: torch.dtype, low: float, high: float, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32)
        values.uniform_(low, high, generator=self._generator)
        return (values if dtype.is_floating_point else values.floor_()).to(dtype)

    def create_strided(
        self,
        slot: Slot,
        operand: Strided,
        batch: tuple[int, ...],
        shape: tuple[int, int],
        bounds: tuple[float, float] | None = None,
    ) -> Tensor:
        """Integers take their dtype's whole range by default. A float's gaps hold NaN."""
        dtype = operand.dtype
        is_float = dtype.is_floating_point
        if bounds is None:
            bounds = (-1, 1) if is_float else (torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
        extents = zip((*shape, *batch), (operand.row, operand.col, *operand.batch), strict=False)
        last = sum(max(extent - 1, 0) * stride for extent, stride in extents)
        length = operand.offset_bytes // dtype.itemsize + last + 1

        flat = self._draw_uniform(dtype, *bounds, length)
        if is_float:
            gaps = torch.ones(length, dtype=torch.bool)
            view_matrices(
                gaps, operand._replace(offset_bytes=length - last - 1), batch, *shape
            ).fill_(0)
            flat = flat.float().masked_fill_(gaps, torch.nan).to(dtype)
        self.tensors[slot] = flat
        return view_matrices(flat, operand, batch, *shape).double()

    def create_packed(
        self, weight: WeightFormat, slot: Slot = Slot.B, std: float = 2 * UNIFORM_STD
    ) -> Tensor:
        n, k, encoding, act_order = weight.n, weight.k, weight.encoding, weight.act_order
        matrices = [
            create_random_weight(
                n, k, encoding, act_order=act_order, std=std, generator=self._generator
            )
            for _ in range(weight.experts or 1)
        ]
        self.tensors[slot] = torch.cat([pack_buffer(x, weight.expert_format) for x in matrices])
        return torch.stack([x.dequantize(torch.float64) for x in matrices]).view(weight.shape)

    def _fill_weight(self, problem: Problem) -> Tensor:
        if isinstance(problem.b, WeightFormat):
            return self.create_packed(problem.b)
        code_bounds = (-128, 128) if problem.b.dtype == E4M3 else None
        b = self.create_strided(
            Slot.B, problem.b, problem.batch, (problem.n, problem.k), code_bounds
        )
        if problem.b.quantization is None:
            return b
        encoding, scales, zeros = problem.b.quantization

        def create_parameters(slot: Slot, operand: Strided, low: float, high: float) -> Tensor:
            shape = (problem.n, encoding.get_group_count(problem.k))
            values = self.create_strided(slot, operand, (), shape, (low, high))
            return values.repeat_interleave(encoding.group_size, 1)

        if zeros and not encoding.offset_dtype:
            b -= create_parameters(Slot.ZEROS, zeros, 0, 127)
        b *= create_parameters(Slot.SCALES, scales, 1 / 256, 3 / 256)
        if zeros and encoding.offset_dtype:
            b += create_parameters(Slot.ZEROS, zeros, -1, 0)
        return b

    def compute_reference(self, problem: Problem) -> Tensor:
        """Fills the inputs of one of `create_sample_problems`, and returns the expected result."""
        m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
        bound = 4 / max(k, 1) ** 0.5  # So that the epilogue's terms do not dominate the product.
        a = self.create_strided(Slot.A, problem.a, batch, (m, k), (-bound, bound))
        out = a @ self._fill_weight(problem).mT
        if problem.scale and problem.bias and problem.residual:
            out *= self.create_strided(Slot.SCALE, problem.scale, batch, (m, n), (0.5, 1.5))
            out += self.create_strided(Slot.BIAS, problem.bias, batch, (m, n))
            out = torch.nn.functional.silu(out)
            out += self.create_strided(Slot.RESIDUAL, problem.residual, batch, (m, n))
        return out
