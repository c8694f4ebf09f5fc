"""Times matmuls beside PyTorch's own, and checks each result against float64.

By default: Llama-2-7B's layers, in int4 with groups of 128, on the best device.
"""

import json
from argparse import ArgumentParser, Namespace

import torch

from torch_mmaops.bench import Layer, describe_machine, mmaops, run_layer, torch_peers
from torch_mmaops.bench.layers import LLAMA_7B
from torch_mmaops.bench.report import create_json_record, format_heading, table
from torch_mmaops.commands import arguments
from torch_mmaops.runtime.backends import get_best_device
from torch_mmaops.weights.elements import INTEGER_FAMILY


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="one row and fewer rounds: under 30 s")
    add("--json", action="store_true", help="print JSON, not a table")
    add("--shapes", nargs="+", type=arguments.parse_shape, default=LLAMA_7B[:3], metavar="NxK")
    add("--rows", nargs="+", type=arguments.parse_positive, metavar="M", help="default: 1 4 16")
    arguments.add_weight_arguments(parser, default=4)
    add("--act-order", action="store_true", help="give our weight a random g_idx")
    add(
        "--dtype",
        nargs="+",
        type=arguments.parse_dtype,
        default=[torch.bfloat16],
        help="of our inputs",
    )
    add("--activations", choices=("normal", "swiglu"), default="normal", help="their distribution")
    add("--device", type=arguments.parse_device, help="default: the GPU, if there is one")


def run(args: Namespace) -> int:
    device = args.device or get_best_device()
    bits = args.bits if args.encoding == INTEGER_FAMILY else None  # Of torch's quantized peer.
    layers = [
        Layer(n, k, args.bits, args.group_size, args.activations, encoding=args.encoding)
        for n, k in args.shapes
    ]
    rows = args.rows or ([1] if args.quick else [1, 4, 16])
    contenders = [
        *(mmaops(dtype, act_order=args.act_order) for dtype in args.dtype),
        *torch_peers(bits, device),
    ]
    machine = describe_machine(device)
    if not args.json:
        print(format_heading(machine), flush=True)
    trials = []
    for layer in layers:
        for trial in run_layer(layer, rows, contenders, device, seconds=1 if args.quick else 3):
            trials.append(trial)
            if not args.json:
                print(f"\n{table(trial)}", flush=True)
    if args.json:
        print(json.dumps(create_json_record(machine, trials), indent=1))
    return int(not all(trial.is_valid for trial in trials))
