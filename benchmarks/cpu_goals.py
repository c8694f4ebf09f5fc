"""Measures the CPU kernels beside every peer that is installed."""

import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from cpu_encodings import compute_encoding_metrics, measure_encodings
from cpu_peers import PEERS
from metrics import (
    Metric,
    add_output_argument,
    create_speedup_getter,
    find_worst,
    get_bandwidth_fraction,
    get_shape,
    print_trials,
    report_run,
)

import torch_mmaops
from torch_mmaops import _C
from torch_mmaops.bench import (
    Layer,
    Trial,
    compare,
    describe_machine,
    mmaops,
    run_layer,
    torch_peers,
)
from torch_mmaops.bench.report import format_heading
from torch_mmaops.commands import arguments
from torch_mmaops.common import FLOAT_DTYPES, get_dtype_name

CPU = torch.device("cpu")
SHAPES_7B = [(4096, 4096), (11008, 4096), (4096, 11008)]
SHAPES = [(576, 576), *SHAPES_7B, (28672, 8192)]
VARIANTS = {"mmaops group 32": {"group_size": 32}, "mmaops act-order": {"act_order": True}}
PLAIN = {
    "matvec": ((1, 4096), (4096, 4096)),
    "skinny": ((8, 2048), (2048, 2048)),
    "square": ((256, 256), (256, 256)),
    "remainders": ((67, 333), (333, 129)),
    "batched": ((32, 64, 64), (32, 64, 64)),
    "attention": ((2, 8, 4, 1, 64), (2, 8, 1, 64, 512)),
}
PARTS = ("int4", "int8", "dense", "plain", "calls", "encodings")


def measure_packed_layers(
    shapes: Sequence[tuple[int, int]], parts: Sequence[str], seconds: float
) -> Iterator[Trial]:
    ours = [mmaops(dtype) for dtype in FLOAT_DTYPES]
    variants = [mmaops(torch.bfloat16, name, **layer) for name, layer in VARIANTS.items()]
    runs = {
        "int4": (4, [1, 4, 16, 128], [*ours, *variants, *PEERS]),
        "int8": (8, [1], ours),
        "dense": (None, [1, 4, 8, 16, 64], ours[:2]),
    }
    for bits, rows, contenders in (runs[part] for part in parts if part in runs):
        for n, k in shapes:
            layer = Layer(n, k, bits, group_size=64 if k % 128 else 128)
            yield from run_layer(layer, rows, [*contenders, *torch_peers(bits, CPU)], CPU, seconds)


def _compute_slowdown(trials: Sequence[Trial], name: str) -> dict[str, float]:
    """A variant's time over that of plain groups in the same dtype, at the worst m."""
    figures: dict[str, float] = {}
    for trial in trials:
        times = {r.name: r.timing.seconds for r in trial.results if r.dtype == torch.bfloat16}
        shape = get_shape(trial)
        figures[shape] = max(times[name] / times["mmaops"], figures.get(shape, 0))
    return figures


def compute_packed_metrics(trials: Sequence[Trial]) -> list[Metric]:
    """Each figure is that of our slowest activation dtype."""

    def select_trials(bits: int | None, *rows: int) -> list[Trial]:
        return [trial for trial in trials if trial.layer.bits == bits and trial.m in rows]

    best, level_4, share = (
        create_speedup_getter(),
        create_speedup_getter("ONNX Runtime level 4"),
        partial(Metric, template="{:.0%}"),
    )
    int4 = select_trials(4, 1, 4, 16, 128)
    return [
        Metric("int4, m = 1, over the best accurate peer", find_worst(select_trials(4, 1), best)),
        Metric("int4, m = 1, over ONNX Runtime level 4", find_worst(select_trials(4, 1), level_4)),
        share(
            "int4, m = 1, of read bandwidth",
            find_worst(select_trials(4, 1), get_bandwidth_fraction),
        ),
        Metric("int4, m = 4", find_worst(select_trials(4, 4), best)),
        Metric("int4, m = 16", find_worst(select_trials(4, 16), best)),
        Metric("int4, m = 128", find_worst(select_trials(4, 128), best)),
        *(Metric(f"time of {name}", _compute_slowdown(int4, name)) for name in VARIANTS),
        share(
            "int8, m = 1, of read bandwidth",
            find_worst(select_trials(8, 1), get_bandwidth_fraction),
        ),
        Metric("dense, m = 1, over torch", find_worst(select_trials(None, 1), best)),
        Metric("dense, m = 4 and 8", find_worst(select_trials(None, 4, 8), best)),
        Metric("dense, m = 16 and 64", find_worst(select_trials(None, 16, 64), best)),
    ]


def measure_plain_products(seconds: float) -> list[Metric]:
    """Against torch.matmul in the same dtype, each side less the cost of a 1x1 call."""
    metrics = []
    for dtype in FLOAT_DTYPES:
        figures = {}
        one = torch.ones(1, 1, dtype=dtype)
        for case, shapes in PLAIN.items():
            a, b = (torch.randn(shape).to(dtype) for shape in shapes)
            calls = [
                partial(matmul, *operands)
                for matmul in (torch.matmul, torch_mmaops.matmul)
                for operands in ((a, b), (one, one))
            ]
            theirs, their_call, ours, our_call = compare(dict(enumerate(calls)), seconds).values()
            figures[case] = (theirs.seconds - their_call.seconds) / (
                ours.seconds - our_call.seconds
            )
        metrics.append(Metric(f"plain {get_dtype_name(dtype)}, over torch.matmul", figures))
    return metrics


def measure_call_cost(seconds: float) -> list[Metric]:
    dense = torch.nn.Linear(32, 16)
    layer, x = torch_mmaops.Linear.from_linear(dense, group_size=32), torch.randn(1, 32)

    def call_with_cache_miss() -> None:
        _C.clear_launch_cache()
        layer(x)

    calls = {
        "ours": partial(layer, x),
        "torch": partial(dense, x),
        "miss": call_with_cache_miss,
    }
    ours, theirs, missed = (timing.seconds for timing in compare(calls, seconds).values())
    return [
        Metric("Linear's time over nn.Linear's", {"16x32": ours / theirs}),
        Metric("a launch-cache miss", {"16x32": missed * 1e6}, "{:.0f} us"),
    ]


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", type=arguments.parse_shape, default=SHAPES, metavar="NxK"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=2, help="of timing in each trial")
    add_output_argument(parser)
    args = parser.parse_args(argv)

    machine = describe_machine(CPU)
    print(format_heading(machine))
    status = 0
    if "encodings" in args.only:  # It has a file of its own.
        shapes = SHAPES_7B if args.shapes == SHAPES else args.shapes
        trials = list(print_trials(measure_encodings(shapes, args.seconds)))
        status = report_run(
            args.out, "encodings", machine, trials, compute_encoding_metrics(trials)
        )
        if len(args.only) == 1:
            return status
    trials = list(print_trials(measure_packed_layers(args.shapes, args.only, args.seconds)))
    tables = [
        compute_packed_metrics(trials) if trials else [],
        measure_plain_products(args.seconds / 2) if "plain" in args.only else [],
        measure_call_cost(args.seconds) if "calls" in args.only else [],
    ]
    return report_run(args.out, "cpu", machine, trials, tables) or status


if __name__ == "__main__":
    sys.exit(main())
