"""Measures int4 Llama layers on a GPU, beside every peer that is installed.

The kernels are first compiled and run once in parallel child processes, which exit before timing
starts. The JSON is rewritten after every trial.
"""

import faulthandler
import math
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from itertools import groupby
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from gpu_peers import create_gpu_peers, get_jit_peer_names
from metrics import (
    Metric,
    add_output_argument,
    create_record,
    create_speedup_getter,
    find_worst,
    format_metrics,
    get_bandwidth_fraction,
    print_trials,
    write_record,
)
from resume import (
    STATE_DIRECTORY_NAME,
    Checkpoint,
    compute_fingerprint,
    get_device_identity,
    write_atomically,
)

from torch_mmaops import NvidiaOptions, Options, linear, quantize
from torch_mmaops.bench import (
    Contender,
    Layer,
    Result,
    Timing,
    Trial,
    Weight,
    describe_machine,
    mmaops,
    run_layer,
    torch_peers,
)
from torch_mmaops.bench.layers import LLAMA_7B, LLAMA_8B, LLAMA_LAYERS
from torch_mmaops.bench.report import format_columns, format_heading
from torch_mmaops.commands import arguments
from torch_mmaops.commands.workers import get_default_worker_count, run_tasks
from torch_mmaops.common import get_dtype_name

Shape = tuple[int, int]

DTYPE = torch.bfloat16
MAX_DECODE_ROWS = 16
SHAPES_7B = [(4096, 4096), (11008, 4096), (4096, 11008)]
LARGEST_SHAPE = (28672, 8192)
HEADLINE_SHAPES = [*SHAPES_7B, LARGEST_SHAPE]
FURTHER_SHAPES = [shape for shape in LLAMA_7B + LLAMA_8B if shape not in HEADLINE_SHAPES]
REMAINING_SHAPES = [x for x in LLAMA_LAYERS if x not in HEADLINE_SHAPES + FURTHER_SHAPES]
HEADLINE_ROWS, FURTHER_ROWS = [1, 16, 32, 64, 128, 256, 512, 2048], [1, 16, 64, 512]
SUITES = {
    "headline": (HEADLINE_SHAPES, HEADLINE_ROWS),
    "further": (FURTHER_SHAPES, FURTHER_ROWS),
    "remaining": (REMAINING_SHAPES, FURTHER_ROWS),
}
# Forced plans, timed beside the default one above MAX_DECODE_ROWS if a flag asks.
VARIANTS = {
    "mmaops gemm": Options(kernel="gemm", nvidia=NvidiaOptions(wgmma=False)),
    "mmaops library": Options(kernel="library"),
    "mmaops wgmma": Options(kernel="gemm", nvidia=NvidiaOptions(wgmma=True)),
}


class Case(NamedTuple):
    """A layer and a row count. It has one trial, or for decode one more with a kernel between."""

    n: int
    k: int
    m: int

    def __str__(self) -> str:
        return f"{self.n}x{self.k}, m = {self.m}"

    @property
    def between_values(self) -> tuple[bool, ...]:
        return (False, True) if self.m <= MAX_DECODE_ROWS else (False,)


# For each case, the contenders that cannot be timed, with the reason.
Failures = Mapping[Case, Mapping[str, str]]


def get_case(trial: Trial) -> Case:
    return Case(trial.layer.n, trial.layer.k, trial.m)


def create_contenders(device: torch.device, variant_names: Sequence[str]) -> list[Contender]:
    variants = [mmaops(DTYPE, name, VARIANTS[name]) for name in variant_names]
    return [mmaops(DTYPE), *variants, *torch_peers(4, device), *create_gpu_peers(DTYPE)]


# Warm-up


@lru_cache(maxsize=2)
def _create_weight(layer: Layer, device: torch.device) -> Weight:
    return Weight(layer, device, footprint_bytes=1)  # One copy.


@torch.no_grad()
def call_contender(device: torch.device, task: tuple[Case, str]) -> None:
    """Runs the named contender once, which puts its kernels in its cache on disk."""
    case, name = task
    (contender,) = (x for x in create_contenders(device, list(VARIANTS)) if x.name == name)
    layer = replace(Layer(case.n, case.k), **contender.layer)
    prepared = contender.prepare(_create_weight(layer, device), DTYPE)
    prepared.calls[0](torch.randn(case.m, case.k, device=device, dtype=DTYPE))


def warm_up(cases: Sequence[Case], variant_names: Sequence[str], args: Namespace) -> Failures:
    """Runs each contender that compiles at first use, and returns those that cannot be timed.

    A peer that only raises an exception is not among them: the harness reports it.
    """
    peer_names = get_jit_peer_names()
    tasks = [
        (case, name)
        for name in ("mmaops", *variant_names, *peer_names)
        for case in cases
        if name not in VARIANTS or case.m > MAX_DECODE_ROWS
    ]
    worker_count = get_default_worker_count(args.device) if args.jobs is None else args.jobs
    start_time = time.monotonic()
    failures: dict[Case, dict[str, str]] = {}
    function = partial(call_contender, args.device)
    for task, outcome in run_tasks(function, tasks, args.device, worker_count, args.timeout):
        case, name = task
        if outcome.failure and (outcome.is_fatal or name not in peer_names):
            print(f"{case}: {name} FAILED: {outcome.failure}", flush=True)
            failures.setdefault(case, {})[name] = outcome.failure.partition("\n")[0]
    seconds = time.monotonic() - start_time
    print(f"warm-up: {len(tasks)} calls, {worker_count} workers, {seconds:.0f} s", flush=True)
    return failures


# Timing


def measure_cold_call(device: torch.device) -> float:
    """Seconds for this process's first product with an empty cache: plan, compile, check, run."""
    weight = quantize(torch.randn(4096, 4096).to(device, DTYPE))
    x = torch.randn(1, 4096).to(device, DTYPE)
    with TemporaryDirectory() as directory, patch.dict(os.environ, MMAOPS_CACHE_DIR=directory):
        start_time = time.perf_counter()
        linear(x, weight).cpu()
        return time.perf_counter() - start_time


def measure_cases(
    cases: Sequence[Case], variant_names: Sequence[str], failures: Failures, args: Namespace
) -> Iterator[Trial]:
    """Consecutive cases with the same layer and contenders share their prepared weights."""

    def get_setup(case: Case) -> tuple[Layer, tuple[bool, ...], Mapping[str, str]]:
        return Layer(case.n, case.k), case.between_values, failures.get(case, {})

    for (layer, between_values, excluded), group in groupby(cases, get_setup):
        if "mmaops" in excluded:
            continue
        rows = [case.m for case in group]
        is_decode = rows[0] <= MAX_DECODE_ROWS
        contenders = create_contenders(args.device, [] if is_decode else variant_names)
        contenders = [contender for contender in contenders if contender.name not in excluded]
        for trial in run_layer(layer, rows, contenders, args.device, args.seconds, between_values):
            yield replace(trial, failed={**trial.failed, **excluded})


def apply_timeout(trials: Iterator[Trial], timeout_seconds: float) -> Iterator[Trial]:
    """Exits with a traceback if one trial takes longer: a race may hang only in a graph replay."""
    try:
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)
        for trial in trials:
            yield trial
            faulthandler.dump_traceback_later(timeout_seconds, exit=True)
    finally:
        faulthandler.cancel_dump_traceback_later()


def format_trial_key(case: Case, between: bool) -> str:
    return f"{case}{', kernel between' * between}"


def serialize_trial(trial: Trial) -> dict[str, Any]:
    results = [asdict(result) | {"dtype": get_dtype_name(result.dtype)} for result in trial.results]
    return asdict(trial) | {"results": results}


def deserialize_trial(entry: dict[str, Any]) -> Trial:
    results = [
        Result(**x | {"dtype": getattr(torch, x["dtype"]), "timing": Timing(*x["timing"])})
        for x in entry["results"]
    ]
    return replace(Trial(**entry), layer=Layer(**entry["layer"]), results=results)


# Reporting


def compute_metrics(trials: Sequence[Trial], failed_cases: Collection[Case] = ()) -> list[Metric]:
    """A column per headline shape, with its worst row count. A failed case counts as 0."""

    def collect_figures(
        shapes: Sequence[Shape],
        min_rows: int,
        max_rows: float,
        figure: Callable[[Trial, Result], float | None],
        between: bool = False,
    ) -> dict[str, float]:
        def is_selected(case: Case) -> bool:
            return (case.n, case.k) in shapes and min_rows <= case.m <= max_rows

        selected = [x for x in trials if is_selected(get_case(x)) and x.between == between]
        zeros = {f"{case.n}x{case.k}": 0.0 for case in failed_cases if is_selected(case)}
        return find_worst(selected, figure) | zeros

    speedup = create_speedup_getter()
    decode = partial(collect_figures, min_rows=1, max_rows=MAX_DECODE_ROWS)
    prefill = partial(collect_figures, HEADLINE_SHAPES, figure=speedup)
    bandwidth_fractions = decode([LARGEST_SHAPE], figure=get_bandwidth_fraction)
    return [
        Metric("m = 1 to 16, over the best peer", decode(SHAPES_7B, figure=speedup)),
        Metric("m = 1 to 16, kernel between", decode(SHAPES_7B, figure=speedup, between=True)),
        Metric("m = 1 to 16, of read bandwidth", bandwidth_fractions, "{:.0%}"),
        Metric("m = 32 to 128, over the best peer", prefill(32, 128)),
        Metric("m = 256 and more, over the best peer", prefill(256, math.inf)),
    ]


def format_comparison(trials: Sequence[Trial]) -> str:
    """A row per shape and a column per row count, of "ours / best peer" in microseconds."""
    cells: dict[str, dict[int, str]] = {}
    for trial in sorted(trials, key=lambda trial: trial.between):
        ours = trial.results[0]
        peer_seconds = min((peer.timing.seconds for peer in trial.peers()), default=math.nan)
        label = f"{trial.layer.n}x{trial.layer.k}{', kernel between' * trial.between}"
        cell = f"{ours.timing.seconds * 1e6:.1f} / {peer_seconds * 1e6:.1f}"
        cells.setdefault(label, {})[trial.m] = "WRONG" if ours.wrong else cell
    row_counts = sorted({trial.m for trial in trials})
    rows = [[label, *(row.get(m, "") for m in row_counts)] for label, row in cells.items()]
    return format_columns([["ours / best peer, us", *(f"m = {m}" for m in row_counts)], *rows])


def collect_skipped_peers(trials: Sequence[Trial]) -> dict[str, list[str]]:
    """The distinct reasons for which each contender is missing from some trial's ratios."""
    reasons: dict[str, set[str]] = {}
    for trial in trials:
        wrong = {x.name: "wrong result" for x in trial.results if x.wrong and not x.ours}
        for name, reason in (trial.skipped | trial.failed | wrong).items():
            reasons.setdefault(name, set()).add(reason)
    return {name: sorted(values) for name, values in reasons.items()}


class Run:
    """The measurements of this process and, with --resume, of earlier ones."""

    def __init__(self, cases: Sequence[Case], kind: str, args: Namespace) -> None:
        self.cases, self.kind, self.output_directory = cases, kind, args.out
        self.machine = describe_machine(args.device)
        self.failures: Failures = {}
        path = args.out / STATE_DIRECTORY_NAME / f"{kind}.json"
        if not args.resume:
            path.unlink(missing_ok=True)
        device_identity = get_device_identity(str(args.device))
        self.checkpoint = Checkpoint(path, compute_fingerprint(device_identity, args.seconds))

    def get_trials(self) -> list[Trial]:
        return list(map(deserialize_trial, self.checkpoint.entries.get("trials", {}).values()))

    def has_trial(self, case: Case, between: bool) -> bool:
        return format_trial_key(case, between) in self.checkpoint.entries.get("trials", {})

    def get_pending_cases(self) -> list[Case]:
        return [x for x in self.cases if not all(self.has_trial(x, b) for b in x.between_values)]

    def add_trial(self, trial: Trial) -> None:
        entry = {format_trial_key(get_case(trial), trial.between): serialize_trial(trial)}
        self.checkpoint.save_entry("trials", self.checkpoint.entries.get("trials", {}) | entry)

    def write_results(self) -> str:
        """Writes the JSON, and the tables beside the checkpoint. Returns the tables."""
        trials = self.get_trials()
        failed = {case: x["mmaops"] for case, x in self.failures.items() if "mmaops" in x}
        cold_call = self.checkpoint.entries.get("cold call", {})
        cold_metric = Metric("a cold first call", cold_call, "{:.2f} s")
        tables = [compute_metrics(trials, failed), [cold_metric]]
        skipped = collect_skipped_peers(trials)
        pending = [str(case) for case in self.get_pending_cases() if case not in failed]
        record = create_record(self.machine, trials, tables) | {
            "skipped": skipped,
            "failed": {str(case): reason for case, reason in failed.items()},
            "pending": pending,
        }
        path = write_record(self.output_directory, self.kind, record)
        notes = [f"{name} skipped: {'; '.join(reasons)}" for name, reasons in skipped.items()]
        notes += [f"{len(failed)} cases failed, {len(pending)} pending; wrote {path}"]
        text = "\n\n".join(
            [format_comparison(trials), *map(format_metrics, tables), "\n".join(notes)]
        )
        write_atomically(self.checkpoint.path.with_suffix(".txt"), text)
        return text


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    layers = parser.add_mutually_exclusive_group()
    layers.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    layers.add_argument("--quick", action="store_true", help="--suites headline further")
    layers.add_argument("--shapes", nargs="+", type=arguments.parse_shape, metavar="NxK")
    add = parser.add_argument
    add(
        "--rows",
        nargs="+",
        type=arguments.parse_positive,
        metavar="M",
        help="instead of the suite's",
    )
    add("--variants", action="store_true", help="also force our other GEMM and the library plan")
    add("--wgmma", action="store_true", help="also force Hopper's warpgroup GEMM")
    add("--resume", action="store_true", help="keep trials of the same sources, packages and GPU")
    add("--seconds", type=float, default=0.2, help="of timing in each trial")
    add("--trial-timeout", type=arguments.parse_positive, metavar="SECONDS", help="by default none")
    add("--device", type=arguments.parse_device, default="cuda")
    arguments.add_worker_arguments(parser, "warm-up call")
    add_output_argument(parser)
    return parser.parse_args(argv)


def select_cases(args: Namespace) -> list[Case]:
    names = ["headline", "further"] if args.quick else args.suites
    suites = [(args.shapes, HEADLINE_ROWS)] if args.shapes else [SUITES[name] for name in names]
    cases = [
        Case(n, k, m)
        for shapes, rows in suites
        for n, k in shapes
        for m in sorted(args.rows or rows)
    ]
    return list(dict.fromkeys(cases))


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    variant_names = ["mmaops gemm", "mmaops library"] * args.variants
    variant_names += ["mmaops wgmma"] * args.wgmma
    run = Run(select_cases(args), "gpu" + "-variants" * args.variants + "-wgmma" * args.wgmma, args)
    print(format_heading(run.machine), flush=True)

    cases = run.get_pending_cases()
    run.failures = warm_up(cases, variant_names, args)
    run.write_results()
    # The cold call runs in this process, so only once a child has shown that its kernel returns.
    cold_case = Case(4096, 4096, 1)
    if cold_case in cases and cold_case not in run.failures:
        run.checkpoint.save_entry("cold call", {"4096x4096": measure_cold_call(args.device)})
    trials = measure_cases(cases, variant_names, run.failures, args)
    for trial in print_trials(
        apply_timeout(trials, args.trial_timeout) if args.trial_timeout else trials
    ):
        run.add_trial(trial)
        run.write_results()
    print(f"\n{run.write_results()}")

    selected_trials = [trial for trial in run.get_trials() if get_case(trial) in run.cases]
    is_valid = all(trial.is_valid for trial in selected_trials)
    return int(not is_valid or bool(run.failures))


if __name__ == "__main__":
    sys.exit(main())
