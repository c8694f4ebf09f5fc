"""Argument types that the commands and the benchmark scripts share."""

from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

import torch

from torch_mmaops.bench.layers import ENCODING_NAMES
from torch_mmaops.common import FLOAT_DTYPES, get_dtype_name
from torch_mmaops.weights.elements import INTEGER_FAMILY, list_public_elements

_DTYPES = {get_dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


def parse_positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def parse_shape(text: str) -> tuple[int, int]:
    if text.count("x") != 1:
        raise ArgumentTypeError(f"must be NxK, such as 11008x4096, got {text!r}")
    n, k = map(parse_positive, text.split("x"))
    return n, k


def parse_dtype(text: str) -> torch.dtype:
    if text not in _DTYPES:
        raise ArgumentTypeError(f"must be one of {', '.join(_DTYPES)}, got {text!r}")
    return _DTYPES[text]


def parse_device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *["cuda"] * bool(gpus), *gpus]
    if text not in present:
        raise ArgumentTypeError(f"must be one of {', '.join(present)} here, got {text!r}")
    return torch.device(text)


def parse_bits(text: str) -> int | None:
    """None for a dense weight, which 16 and 0 both name."""
    choices = {str(element.bits): element.bits for element in list_public_elements()}
    if text not in (*choices, "16", "0"):
        raise ArgumentTypeError(f"must be {', '.join(choices)}, or 16 for dense, got {text!r}")
    return choices.get(text)


def add_weight_arguments(parser: ArgumentParser, **bits_keywords: Any) -> None:
    """`--bits`, `--group-size` and `--encoding`: the fields of a `Layer`."""
    add = parser.add_argument
    add("--bits", type=parse_bits, help="of int: 2 to 6, 8, or 16 for dense", **bits_keywords)
    add("--group-size", type=int, default=0, help="-1 is per channel; default: the encoding's own")
    add("--encoding", choices=ENCODING_NAMES, default=INTEGER_FAMILY, help="or a GGUF type")


def parse_worker_count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be a whole number of at least 0, got {text!r}")
    return int(text)


def add_worker_arguments(parser: ArgumentParser, task_name: str) -> None:
    """`--jobs` and `--timeout`, for `workers.run_tasks`."""
    parser.add_argument(
        "--jobs",
        type=parse_worker_count,
        metavar="COUNT",
        help="child processes, or 0 for none; by default one per core for a GPU, and 0 for the CPU",
    )
    parser.add_argument(
        "--timeout",
        type=parse_positive,
        default=40,
        metavar="SECONDS",
        help=f"for each {task_name} in a child process (default: %(default)s)",
    )
