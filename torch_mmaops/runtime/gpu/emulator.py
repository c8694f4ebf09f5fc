"""The emulator's driver: GPU kernels, built by the host's C++ compiler against csrc/emulator."""

import ctypes
import os
import platform
import shlex
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

from torch_mmaops import _C
from torch_mmaops.runtime.gpu.backend import GpuBackend
from torch_mmaops.runtime.gpu.cache import compute_source_digest, load_or_build
from torch_mmaops.runtime.gpu.driver import SOURCE_ROOT, KernelSource
from torch_mmaops.runtime.program import Program, create_buffer, create_params, create_step
from torch_mmaops.schedule.experts import ExpertPlan, ExpertProblem
from torch_mmaops.schedule.gpu.targets import TARGETS, Target, get_target_by_name
from torch_mmaops.schedule.problem import Plan, Problem

# No fused multiply-adds but those that the source spells out, so that every host gives the same.
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off")
_MACHINE_LOCK = threading.Lock()


def _run_compiler(*arguments: str, text: str = "") -> str:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *arguments]
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    except OSError as error:
        raise RuntimeError(f"the emulator needs a C++ compiler, c++ or $CXX: {error}") from error
    if done.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{done.stderr}")
    return done.stdout


@cache
def _get_compiler_identity() -> str:
    return f"{_run_compiler('--version')} {platform.machine()} {platform.libc_ver()}"


def _build_library(name: str, text: str, *flags: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Builds a shared library through the kernel cache, and loads it for good."""
    flags = (*_FLAGS, *flags)
    with TemporaryDirectory(prefix="mmaops-") as directory:
        path = Path(directory, f"{name}.so")

        def build() -> bytes:
            _run_compiler(*flags, f"-I{SOURCE_ROOT}", "-xc++", "-", "-o", str(path), text=text)
            return path.read_bytes()

        key = [
            _get_compiler_identity(),
            *flags,
            compute_source_digest("common", "gpu", "emulator"),
            text,
        ]
        path.write_bytes(load_or_build(f"{name}-emulated", key, build))
        return ctypes.CDLL(str(path), mode)


@cache
def _build_machine() -> ctypes.CDLL:
    files = sorted((SOURCE_ROOT / "emulator").glob("*.cpp"))
    text = "".join(f'#include "emulator/{file.name}"\n' for file in files)
    return _build_library(
        "machine", text, "-O3", "-fno-semantic-interposition", mode=ctypes.RTLD_GLOBAL
    )


def _load_machine() -> ctypes.CDLL:
    """The scheduler, memory and instruction models, to which every kernel links."""
    # Without the lock, two threads could each load a copy, and kernels would link to the other.
    with _MACHINE_LOCK:
        return _build_machine()


def _get_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


@cache
def _load_kernel(name: str, text: str, lanes: int, flushes_subnormals: bool) -> int:
    _load_machine()
    flags = ("-O1", "-fvisibility=hidden", "-fno-exceptions", f"-DMMAOPS_EMULATOR={lanes}")
    defines = ["-DMMAOPS_FLUSHES_SUBNORMALS"] if flushes_subnormals else []
    return _get_address(_build_library(name, text, *flags, *defines), name)


@dataclass(frozen=True)
class EmulatorDriver:
    subgroup_size: int
    api = _C.Api.HOST

    def load(self, source: KernelSource, shared_bytes: int) -> int:
        flushes_subnormals = source.arch in TARGETS and TARGETS[source.arch].flushes_subnormals
        return _load_kernel(source.name, source.text, self.subgroup_size, flushes_subnormals)


def _prepend_poison(program: Program, params: _C.Params) -> Program:
    """Makes the workspace, and the result that `params` describes, start as NaN."""
    poison = create_step(_C.Api.HOST, _get_address(_load_machine(), "mmaops_poison"), params)
    return program._replace(steps=[poison, *program.steps])


class EmulatedBackend(GpuBackend):
    def lower(self, problem: Problem, plan: Plan) -> Program:
        return _prepend_poison(super().lower(problem, plan), create_params(problem))

    def lower_experts(self, problem: ExpertProblem, plan: ExpertPlan) -> Program:
        params = _C.Params(1, prod(problem.out_shape), 0, ())
        params.out = create_buffer(_C.Slot.OUT, problem.out_dtype)
        return _prepend_poison(super().lower_experts(problem, plan), params)


def create_emulator(target: Target) -> EmulatedBackend:
    return EmulatedBackend(target, EmulatorDriver(target.subgroup_size))


def get_emulated_backend(name: str) -> EmulatedBackend:
    """It compiles nothing until a plan is lowered, so it can also just plan for that target."""
    return create_emulator(get_target_by_name(name))


class Counts(ctypes.Structure):
    """A request is one memory instruction of one subgroup. Global ones count loads only."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "shared_requests",
            "bank_conflicts",
            "global_requests",
            "sectors",  # Of 32 bytes.
            "fewest_sectors",  # That could hold the bytes that each request asked for.
        )
    )


@contextmanager
def count_memory_requests() -> Iterator[Counts]:
    """Counts the requests of this thread's emulated kernels. The counts are there at the end."""
    counts = Counts()
    _load_machine().mmaops_count(None)
    try:
        yield counts
    finally:
        _load_machine().mmaops_count(ctypes.byref(counts))
