"""A back end whose kernels run in another process: under qemu, on SIMDe, or with the sanitizers.

The real planner and launcher run here. Each launch's argument and tensors are piped to
runner.cpp, which is built from the checkout's kernel sources.
"""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from filelock import FileLock

from torch_mmaops.runtime.cpu.backend import CpuBackend

TEST_DIRECTORY = Path(__file__).resolve().parent
CSRC = TEST_DIRECTORY.parents[1] / "csrc"
ON_ARM = platform.machine() == "aarch64"
CXX = os.environ.get("CXX", "c++")


class Build(NamedTuple):
    isa: str
    command: list[str]
    launcher: tuple[str, ...] = ()
    header: str = "cstdio"  # One that the compiler must have.


_SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_NEON = "-march=armv8.2-a+dotprod"
BUILDS = (
    {"neon-sanitized": Build("neon", [CXX, _NEON, *_SANITIZE])}
    if ON_ARM
    else {
        "avx2-sanitized": Build("avx2", [CXX, "-mavx2", "-mfma", "-mf16c", *_SANITIZE]),
        **{
            f"{isa}-on-simde": Build(
                isa,
                [CXX, f"-I{TEST_DIRECTORY / 'simde'}", *_SANITIZE],
                header="simde/x86/avx512/fmadd.h",
            )
            for isa in ("avx512", "zen4")
        },
        "neon-on-qemu": Build(
            "neon", ["aarch64-linux-gnu-g++", _NEON, "-static"], ("qemu-aarch64", "-cpu", "max")
        ),
    }
)


def _require_tool(is_available, description):
    if not is_available:
        (pytest.fail if os.environ.get("MMAOPS_REQUIRE_ALL") else pytest.skip)(
            f"needs {description}"
        )


def compile_kernels(command, isa, output):
    """Compiles without optimization, which is faster and keeps every access for the sanitizers."""
    flags = ["-std=c++17", "-ffp-contract=off", "-fno-exceptions", "-Wno-psabi", f"-I{CSRC}"]
    source = CSRC / "cpu" / "kernels.cpp"
    subprocess.run([*command, *flags, f"-DMMAOPS_ISA={isa}", source, "-o", output], check=True)


def compile_runner(build, output_directory):
    """Returns the command that starts the runner. Test files and workers share one compilation."""
    runner = output_directory / "runner"
    with FileLock(output_directory / "lock"):
        if not runner.exists():
            _check_tools(build, output_directory)
            command = [*build.command, "-pthread", TEST_DIRECTORY / "runner.cpp"]
            compile_kernels(command, build.isa, runner)
    return [*build.launcher, runner]


def _check_tools(build, output_directory):
    for program in (build.command[0], *build.launcher[:1]):
        _require_tool(shutil.which(program), program)
    probe = [*build.command, "-xc++", "-", "-o", output_directory / "probe"]
    source = f"#include <{build.header}>\nint main() {{}}"
    compiled = subprocess.run(probe, input=source, text=True, capture_output=True)
    _require_tool(compiled.returncode == 0, f"a compiler for this build: {compiled.stderr}")


_HostKernel = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 3)
_EXIT_MESSAGE = ctypes.create_string_buffer(b"the kernel's process exited: see its standard error")


class SubprocessBackend(CpuBackend):
    def __init__(self, command):
        super().__init__()
        self._command, self._callbacks = command, {}
        self._start_process()

    def _start_process(self):
        # LeakSanitizer cannot run in many containers, and the kernels allocate nothing.
        environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, env=environment)
        self._sizes = struct.unpack("3q", self._process.stdout.read(24))

    def close(self):
        self._process.communicate()

    def get_address(self, kernel):
        if kernel not in self._callbacks:
            self._callbacks[kernel] = _HostKernel(
                lambda *pointers: self._run_kernel(kernel, *pointers)
            )
        return ctypes.cast(self._callbacks[kernel], ctypes.c_void_p).value

    def _run_kernel(self, kernel, params, geometry, spans):
        params_bytes, geometry_bytes, slots = self._sizes
        table = ctypes.string_at(spans, 16 * slots)
        memory = list(struct.iter_unpack("Pq", table))
        message = [(params, params_bytes), (geometry, geometry_bytes), (spans, len(table)), *memory]
        try:
            self._process.stdin.write(struct.pack("32s32s", *map(str.encode, kernel)))
            for address, size in message:
                self._process.stdin.write(ctypes.string_at(address, size))
            self._process.stdin.flush()
            for address, size in memory:
                data = self._process.stdout.read(size)
                if len(data) < size:
                    raise BrokenPipeError
                ctypes.memmove(address, data, size)
        except BrokenPipeError:
            self._start_process()
            return ctypes.addressof(_EXIT_MESSAGE)
        return None
