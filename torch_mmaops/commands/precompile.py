"""Fills the kernel cache for a GPU that need not be present.

It compiles what `linear` runs on these layers, at any number of rows. To use the cache on another
machine, copy it and set MMAOPS_CACHE_DIR; the compiler there must be of the same version.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import torch

from torch_mmaops.bench.layers import LLAMA_LAYERS, Layer
from torch_mmaops.commands import arguments
from torch_mmaops.planning import create_weight_problem
from torch_mmaops.runtime.gpu.cache import get_cache_directory
from torch_mmaops.runtime.gpu.compilers import compile_kernel, is_compiled
from torch_mmaops.runtime.gpu.driver import KernelSource
from torch_mmaops.runtime.gpu.emulator import get_emulated_backend
from torch_mmaops.runtime.gpu.launches import list_kernel_sources
from torch_mmaops.schedule.options import Options

# The planner's choice changes only where the rows pass a multiple of a tile's.
ROWS = [1, *range(8, 256, 8), *range(256, 2048, 32), 2048, 4096, 8192]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", nargs="+", required=True, help="such as sm_90 or gfx942")
    add("--shapes", nargs="+", type=arguments.parse_shape, default=LLAMA_LAYERS, metavar="NxK")
    add("--rows", nargs="+", type=arguments.parse_positive, default=ROWS, metavar="M")
    arguments.add_weight_arguments(parser, nargs="+", default=[4])
    add("--dtype", nargs="+", type=arguments.parse_dtype, default=[torch.bfloat16, torch.float16])


def list_required_sources(target: str, args: Namespace) -> Iterator[KernelSource]:
    """With zero points and without, and with an epilogue and without, which plan differently."""
    backend, options = get_emulated_backend(target), Options()
    for (n, k), m, bits, dtype in product(args.shapes, args.rows, args.bits, args.dtype):
        stored = Layer(n, k, bits, args.group_size, encoding=args.encoding).get_encoding(dtype)
        encodings = dict.fromkeys((stored, replace(stored, zero_point_dtype=None)))
        for encoding, activation in product(encodings, (None, "silu")):
            problem = create_weight_problem(backend, m, n, k, dtype, encoding, options)
            call = problem._replace(activation=activation)
            yield from list_kernel_sources(backend.target, call, backend.plan(call, options))


def run(args: Namespace) -> int:
    sources = list(
        dict.fromkeys(x for name in args.target for x in list_required_sources(name, args))
    )
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for source, compiled in zip(sources, pool.map(compile_kernel, sources), strict=True):
            print(f"{source.arch}  {source.name}  {compiled.registers} registers", flush=True)
    if lost := [source for source in sources if not is_compiled(source)]:
        raise ValueError(
            f"{len(lost)} kernels could not be written to {get_cache_directory()}; set "
            "MMAOPS_CACHE_DIR to a directory that you can write to"
        )
    print(f"{len(sources)} kernels are in {get_cache_directory()}")
    return 0
