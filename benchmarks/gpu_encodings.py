"""Measures decode with FP8, NVFP4 and MXFP4 weights on a GPU, beside Humming and our own int4."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from gpu_goals import DTYPE, SHAPES_7B
from gpu_peers import create_gpu_peers
from metrics import (
    Metric,
    add_output_argument,
    create_speedup_getter,
    find_worst,
    get_bandwidth_fraction,
    print_trials,
    report_run,
)

from torch_mmaops.bench import Layer, describe_machine, mmaops, run_layer, torch_peers
from torch_mmaops.bench.report import format_heading
from torch_mmaops.commands import arguments

GROUP_SIZES = {"fp8": 128, "nvfp4": 16, "mxfp4": 32}
ROWS = (1, 16)


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", type=arguments.parse_shape, default=SHAPES_7B, metavar="NxK")
    add("--seconds", type=float, default=0.2, help="of timing in each trial")
    add("--device", type=arguments.parse_device, default="cuda")
    add_output_argument(parser)
    args = parser.parse_args(argv)
    machine = describe_machine(args.device)
    print(format_heading(machine), flush=True)

    contenders = [
        mmaops(DTYPE),
        mmaops(DTYPE, "mmaops int4", encoding="int", bits=4, group_size=128),
        *torch_peers(None, args.device),
        *(peer for peer in create_gpu_peers(DTYPE) if peer.name.startswith("Humming")),
    ]
    trials, metrics = [], []
    for encoding, group_size in GROUP_SIZES.items():
        layers = (Layer(n, k, group_size=group_size, encoding=encoding) for n, k in args.shapes)
        runs = (run_layer(layer, ROWS, contenders, args.device, args.seconds) for layer in layers)
        own = [trial for run in runs for trial in print_trials(run)]
        fractions = find_worst(own, get_bandwidth_fraction)
        trials += own
        metrics += [
            Metric(f"{encoding}, over the best peer", find_worst(own, create_speedup_getter())),
            Metric(f"{encoding}, of read bandwidth", fractions, "{:.0%}"),
        ]
    return report_run(args.out, "gpu-encodings", machine, trials, [metrics])


if __name__ == "__main__":
    sys.exit(main())
