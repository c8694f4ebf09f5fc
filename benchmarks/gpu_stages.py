"""Builds in place, then checks, times and tests the GPU kernels. scripts/gpu.sh calls it.

A stage that fails or times out does not stop the later ones, unless it is the build. A second run
with the same sources, packages, GPU and output directory skips what has passed or been measured.
"""

import os
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from resume import (
    ROOT,
    STATE_DIRECTORY_NAME,
    Checkpoint,
    compute_fingerprint,
    compute_source_digest,
)

REFERENCE_CORE_COUNT = 16  # The stages' timeouts are for this many cores, and grow with fewer.
POLL_SECONDS = 0.05
FAILURE_LINE_COUNT = 12  # Of a failed stage's output, repeated in the summary.
# The GPU kernels are compiled at first use, so a change to them needs no new build.
EXTENSION_SOURCES = ("CMakeLists.txt", "setup.py", "csrc/common", "csrc/cpu", "csrc/ops")


@dataclass(frozen=True)
class Stage:
    name: str
    timeout_seconds: float
    python_arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    is_resumable: bool = True  # Whether a second run may skip it once it has passed.


class StageResult(NamedTuple):
    name: str
    verdict: str
    seconds: float = 0
    output: str = ""

    @property
    def has_passed(self) -> bool:
        return self.verdict.startswith("ok")


BUILD = Stage("build", 90, ["setup.py", "--quiet", "egg_info", "build_ext", "--inplace"])


def get_core_count() -> int:
    return min(len(os.sched_getaffinity(0)), REFERENCE_CORE_COUNT)


def create_stages(output_directory: Path) -> list[Stage]:
    """The stages after the build, with the most informative first."""
    output = ["--out", str(output_directory)]
    goals = ["benchmarks/gpu_goals.py", "--resume", *output]
    if not find_spec("gemlite"):  # Its autotuning is part of a trial, and has no time limit.
        goals += ["--trial-timeout", "40"]
    plot = ["benchmarks/plot.py", "--gpu-results", str(output_directory)]
    tune = ["benchmarks/tune.py", "--shapes", "4096x4096", "11008x4096", "--rows", "1", "16"]
    # --verbose and one test per chunk: each result reaches the log as soon as it is known.
    pytest = ["-m", "pytest", "--verbose", "--tb=short", "--durations=5", "--maxschedchunk=1"]
    tests = [*pytest, "tests/gpu", "-k", "not emulated and not sanitizer"]
    tests += [f"--numprocesses={get_core_count()}"]
    if find_spec("pytest_timeout"):  # A signal handler cannot interrupt a wait for the GPU.
        test_timeout_seconds = 90 * REFERENCE_CORE_COUNT // get_core_count()
        tests += [f"--timeout={test_timeout_seconds}", "--timeout-method=thread"]
    sanitizer = [*pytest, "tests/gpu/test_sanitizer.py", f"--numprocesses={get_core_count()}"]
    few_threads = {"OMP_NUM_THREADS": "2"}
    stages = [
        Stage("check", 120, ["-m", "torch_mmaops", "check", "--device", "cuda"]),
        Stage("headline", 180, [*goals, "--suites", "headline"]),
        Stage("tests", 150, tests, few_threads),
        Stage("encodings", 150, ["benchmarks/gpu_encodings.py", *output]),
        Stage("experts", 240, ["benchmarks/experts.py", "--seconds", "0.2", *output]),
        Stage("further", 120, [*goals, "--suites", "further"]),
        Stage("plot", 30, plot, is_resumable=False),
        Stage("sanitizer", 90, sanitizer, few_threads),
        Stage("tuning", 90, [*tune, *output]),
    ]
    return [stage for stage in stages if stage.name != "plot" or find_spec("matplotlib")]


def write_log(log_path: Path, text: str) -> None:
    with log_path.open("a") as log:
        print(text, file=log)
    print(text, flush=True)


def _configure_child() -> None:
    os.setpgrp()  # The stage and its descendants form a process group, with the stage's id.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def dump_tracebacks(group_id: int) -> None:
    """Aborts the group's processes. With PYTHONFAULTHANDLER, each prints its threads' stacks."""
    process_ids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    for process_id in sorted(process_ids, reverse=True):
        with suppress(ProcessLookupError, PermissionError):
            if os.getpgid(process_id) == group_id:
                os.kill(process_id, signal.SIGABRT)
                time.sleep(2 * POLL_SECONDS)  # One at a time, or their output interleaves.


def run_stage(stage: Stage, log_path: Path) -> StageResult:
    """Runs `stage` with its output appended to `log_path`, and copied to standard output."""
    write_log(log_path, f"\n== {stage.name}: python {' '.join(stage.python_arguments)}")
    diagnostics = {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    start_time, chunks = time.monotonic(), []
    # The stage writes to the file directly, so its output is kept even if this process is killed.
    with log_path.open("ab") as writer, log_path.open(errors="replace") as reader:
        reader.seek(0, os.SEEK_END)

        def forward_output() -> None:
            chunks.append(reader.read())
            print(chunks[-1], end="", flush=True)

        process = subprocess.Popen(
            [sys.executable, *stage.python_arguments],
            cwd=ROOT,
            env={**os.environ, **diagnostics, **stage.environment},
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
            preexec_fn=_configure_child,
        )
        try:
            while process.poll() is None and time.monotonic() - start_time < stage.timeout_seconds:
                time.sleep(POLL_SECONDS)
                forward_output()
        finally:
            exit_code = process.poll()
            if exit_code is None:
                dump_tracebacks(process.pid)
            with suppress(ProcessLookupError):  # No descendant may use the GPU in the next stage.
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # It may be blocked in the GPU's driver.
                process.wait(10)
            forward_output()
    verdicts = {0: "ok", None: f"TIMEOUT after {stage.timeout_seconds:g} s"}
    verdict = verdicts.get(exit_code, f"FAILED with exit code {exit_code}")
    result = StageResult(stage.name, verdict, time.monotonic() - start_time, "".join(chunks))
    write_log(log_path, f"== {stage.name}: {verdict}")
    return result


def run_stages(
    stages: Sequence[Stage], checkpoint: Checkpoint, log_path: Path
) -> list[StageResult]:
    """Runs the stages that `checkpoint` does not list as passed, and records each verdict."""
    results = []
    for stage in stages:
        if stage.is_resumable and checkpoint.entries.get(stage.name) == "ok":
            results.append(StageResult(stage.name, "ok in an earlier run"))
        else:
            results.append(run_stage(stage, log_path))
            checkpoint.save_entry(stage.name, results[-1].verdict)
    return results


def build_extension(stage: Stage, log_path: Path) -> StageResult:
    """Runs `stage`, unless the extension in the tree is the one it built from these sources."""
    extension = ROOT / "torch_mmaops" / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    fingerprint = f"{compute_source_digest(EXTENSION_SOURCES)} {metadata.version('torch')}"
    checkpoint = Checkpoint(ROOT / "build" / "gpu-build.json", fingerprint)
    if extension.exists() and checkpoint.entries.get(extension.name) == extension.stat().st_mtime:
        return StageResult(stage.name, "ok in an earlier run")
    result = run_stage(stage, log_path)
    if result.has_passed:
        checkpoint.save_entry(extension.name, extension.stat().st_mtime)
    return result


def format_summary(results: Sequence[StageResult]) -> str:
    """The last lines of each failed stage, then a row per stage."""
    lines = []
    for result in results:
        if not result.has_passed:
            output_lines = result.output.strip().splitlines()
            failure_lines = [line for line in output_lines if "FAILED" in line] or output_lines
            lines += [f"\n== {result.name}, in brief"]
            lines += [line[:200] for line in failure_lines[-FAILURE_LINE_COUNT:]]
    rows = [f"{result.name:12}{result.seconds:4.0f} s  {result.verdict}" for result in results]
    return "\n".join([*lines, "", *rows])


def query_gpu_identity() -> str:
    """Asks a child process, so that this one never initializes the GPU."""
    code = "import resume; print(resume.get_device_identity('cuda'))"
    query = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    if query.returncode:
        reason = query.stderr.strip().rpartition("\n")[2]
        raise SystemExit(f"{sys.executable} needs a build of torch that sees a GPU: {reason}")
    return query.stdout.strip()


def main(argv: Sequence[str] | None = None) -> int:
    default_directory = ROOT / "benchmarks" / "results"
    names = [stage.name for stage in (BUILD, *create_stages(default_directory))]
    parser = ArgumentParser(prog="scripts/gpu.sh", description=__doc__)
    add = parser.add_argument
    add("output_directory", nargs="?", type=Path, default=default_directory)
    add("--stages", nargs="+", choices=names, default=names, help="only these, after the build")
    add("--restart", action="store_true", help="discard the state of earlier runs")
    add(
        "--timeout-scale",
        type=float,
        default=REFERENCE_CORE_COUNT / get_core_count(),
        help=f"multiplies the stages' timeouts; by default {REFERENCE_CORE_COUNT} / core count",
    )
    args = parser.parse_args(argv)
    if not args.timeout_scale > 0:
        parser.error(f"--timeout-scale must be positive, got {args.timeout_scale}")

    gpu_identity = query_gpu_identity()
    output_directory = args.output_directory.resolve()
    state_directory = output_directory / STATE_DIRECTORY_NAME
    log_path = output_directory / "gpu.log"
    fingerprint = compute_fingerprint(gpu_identity)
    if args.restart or not Checkpoint(state_directory / "stages.json", fingerprint).entries:
        shutil.rmtree(state_directory, ignore_errors=True)
        log_path.unlink(missing_ok=True)
    checkpoint = Checkpoint(state_directory / "stages.json", fingerprint)
    checkpoint.save_entry("device", gpu_identity)  # An interrupted first stage can resume too.

    build, *stages = (
        replace(stage, timeout_seconds=stage.timeout_seconds * args.timeout_scale)
        for stage in (BUILD, *create_stages(output_directory))
        if stage is BUILD or stage.name in args.stages
    )
    results = [build_extension(build, log_path)]
    if results[0].has_passed:
        results += run_stages(stages, checkpoint, log_path)
    for path in state_directory.glob("*.txt"):  # The tables of gpu_goals.py.
        write_log(log_path, f"\n{path.read_text()}")
    write_log(log_path, format_summary(results))
    return int(not all(result.has_passed for result in results))


if __name__ == "__main__":
    # SystemExit unwinds through `run_stage`, which prints the stage's tracebacks and kills it.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
