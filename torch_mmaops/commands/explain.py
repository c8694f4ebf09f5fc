"""Show the plan for a linear layer, the schedules passed over, and the lanes' layout."""

from argparse import ArgumentParser, Namespace
from itertools import product
from math import prod

import torch

from torch_mmaops.bench.layers import Layer
from torch_mmaops.commands import arguments
from torch_mmaops.layout.gpu_tiling import RUN, get_gpu_tiling
from torch_mmaops.planning import create_weight_problem, get_backend_by_name
from torch_mmaops.runtime.gpu.backend import GpuBackend
from torch_mmaops.runtime.gpu.compilers import CompilerUnavailable, compile_kernel
from torch_mmaops.runtime.gpu.launches import list_launches
from torch_mmaops.schedule.gpu.schedule import SIMDS
from torch_mmaops.schedule.gpu.targets import Target
from torch_mmaops.schedule.options import parse_options
from torch_mmaops.schedule.problem import Plan, Problem

_DRAWN_K = 64


def _parse_rows(text: str) -> int | None:
    return None if text == "?" else arguments.parse_positive(text)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("m", type=_parse_rows, nargs="?", default=1, help="rows; '?' if dynamic")
    parser.add_argument("n", type=arguments.parse_positive, nargs="?", default=4096, help="outputs")
    parser.add_argument("k", type=arguments.parse_positive, nargs="?", default=4096, help="inputs")
    parser.add_argument("--dtype", type=arguments.parse_dtype, default=torch.bfloat16)
    arguments.add_weight_arguments(parser, default=4)
    parser.add_argument("--target", help="cpu, sm_90, gfx942 ...; by default the best device")
    parser.add_argument(
        "--options", default="", help="such as 'kernel=gemm split_k=2 amd.matrix_instr_nonkdim=32'"
    )


def format_lanes(layout: str, bits: int) -> list[str]:
    """Which lane holds each run of a weight tile, read off the swizzle that the packer uses."""
    axes = get_gpu_tiling(layout, bits).axes
    lanes = [axis for axis in axes if axis.kind == "T"]
    rows = prod(axis.size for axis in axes if axis.dim == 0)
    cells = dict.fromkeys(product(range(rows), range(0, _DRAWN_K, RUN)), 0)
    for axis, cell in product(lanes, cells):
        cells[cell] = cells[cell] * axis.size + cell[axis.dim] // axis.step % axis.size
    lines = ["   k" + "".join(f"{k:>4}" for k in range(0, _DRAWN_K, RUN))]
    for n in range(rows):
        lines.append(f"n{n:>3}" + "".join(f"{x:>4}" for (row, _), x in cells.items() if row == n))
    return lines


def _describe_kernels(target: Target, problem: Problem, plan: Plan) -> list[str]:
    lines = []
    for launch in list_launches(target, problem, plan):
        if launch.source is None:
            lines.append("torch's BLAS")
            continue
        lines.append(f"{launch.source.name}, grid {launch.grid} of {launch.threads} threads")
        schedule = plan.schedule
        if not launch.shared_bytes:
            continue  # A helper, whose registers limit nothing.
        traits = schedule.get_traits(problem)
        try:
            compiled = compile_kernel(launch.source)
            registers = compiled.registers
            report = f"{registers} registers and {compiled.spill_bytes} bytes spilled, as compiled"
        except CompilerUnavailable:
            registers = schedule.estimate_registers(traits)
            report = f"about {registers} registers, estimated: no compiler for it is installed"
        resident = schedule.get_occupancy(target, traits, registers)
        subgroups = resident * plan.threads // target.subgroup_size
        lines += [
            f"  {report}",
            f"  occupancy: {resident} workgroups to a compute unit, which is {subgroups} of its "
            f"{SIMDS * target.simd_subgroups} subgroups",
        ]
    return list(dict.fromkeys(lines))


def run(args: Namespace) -> int:
    backend, options = get_backend_by_name(args.target), parse_options(args.options)
    layer = Layer(args.n, args.k, args.bits, args.group_size, encoding=args.encoding)
    encoding = layer.get_encoding(args.dtype) if layer.bits else None
    problem = create_weight_problem(backend, args.m, args.n, args.k, args.dtype, encoding, options)
    plan = backend.plan(problem, options)
    sections = {"Rejected": list(plan.rejected)}
    if isinstance(backend, GpuBackend):
        sections["Launches"] = _describe_kernels(backend.target, problem, plan)
        if plan.schedule:
            bits = encoding.element.container_bits if encoding else 16
            title = f"Lane layout: the lane that holds each {RUN} k of a packed weight's tile"
            sections[title] = format_lanes(plan.schedule.mma.layout, bits)
    print(plan)
    for title, lines in sections.items():
        if lines:
            print(f"\n{title}", *lines, sep="\n  ")
    return 0
