"""Measures `mmaops.moe` on the layers of three mixtures, beside transformers' bfloat16 experts."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from metrics import add_output_argument, save_record
from torch import Tensor

import torch_mmaops as mmaops
from torch_mmaops.bench import Layer, describe_machine
from torch_mmaops.bench.bandwidth import create_bandwidth_timer
from torch_mmaops.bench.harness import footprint_bytes
from torch_mmaops.bench.report import format_columns, format_heading
from torch_mmaops.bench.timing import (
    Timer,
    create_graph_timer,
    create_host_timer,
    interleave_timers,
)
from torch_mmaops.commands import arguments
from torch_mmaops.layout.random_weights import create_random_weight
from torch_mmaops.runtime.backends import get_best_device
from torch_mmaops.runtime.check.accuracy import compute_relative_error, get_tolerance

DTYPE = torch.bfloat16
ROUTING_COUNT = 16  # Calls rotate over this many routings, so that no expert stays in a cache.
DISTINCT_EXPERTS = 3  # The others are copies, at addresses of their own.
MAX_BATCHED_BYTES = 1 << 30  # batched_mm copies an expert's weights for each of its tokens.


class Mixture(NamedTuple):
    experts: int
    top: int
    hidden: int
    inner: int
    encoding: str


MIXTURES = {
    "qwen3-30b-a3b": Mixture(128, 8, 2048, 768, "int"),
    "gpt-oss-20b": Mixture(32, 4, 2880, 2880, "mxfp4"),
    "mixtral": Mixture(8, 2, 4096, 14336, "int"),
}


def create_stack(mixture: Mixture, n: int, k: int, device: torch.device) -> mmaops.PackedWeight:
    encoding = Layer(n, k, encoding=mixture.encoding).get_encoding(DTYPE)
    unpacked = (
        create_random_weight(n, k, encoding, std=k**-0.5, zero_mean=True)
        for _ in range(DISTINCT_EXPERTS)
    )
    packed = [mmaops.PackedWeight.from_unpacked(x.to(device)) for x in unpacked]
    return mmaops.PackedWeight.stack([packed[i % len(packed)] for i in range(mixture.experts)])


def draw_ids(mixture: Mixture, tokens: int, is_skewed: bool) -> Tensor:
    """If skewed, an expert's chance is inversely proportional to its rank, as in Zipf's law."""
    ranks = 1.0 + torch.randperm(mixture.experts)
    chances = 1 / ranks if is_skewed else torch.ones_like(ranks)
    return torch.multinomial(chances.expand(tokens, -1), mixture.top)


class MixtureLayer:
    def __init__(self, mixture: Mixture, device: torch.device) -> None:
        self.mixture, self.device = mixture, device
        hidden, inner = mixture.hidden, mixture.inner
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        self.stacks = {name: create_stack(mixture, *x, device) for name, x in shapes.items()}
        self.expert_bytes = sum(x.nbytes for x in self.stacks.values()) // mixture.experts

    def create_peers(self) -> dict[str, Callable[..., Tensor]]:
        """transformers' implementations of one module, on the same values in bfloat16."""
        from transformers import Qwen3MoeConfig
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

        expert_count, _, hidden, inner, _ = self.mixture
        sizes: dict[str, Any] = {"hidden_size": hidden, "moe_intermediate_size": inner}
        config = Qwen3MoeConfig(num_experts=expert_count, experts_implementation="eager", **sizes)
        with torch.device("meta"):
            module = Qwen3MoeExperts(config).to(DTYPE)
        module.to_empty(device=self.device)
        for expert in range(DISTINCT_EXPERTS):
            gate, up, down = (x[expert].dequantize(DTYPE) for x in self.stacks.values())
            module.gate_up_proj[expert::DISTINCT_EXPERTS] = torch.cat([gate, up])
            module.down_proj[expert::DISTINCT_EXPERTS] = down
        peers = {x: partial(ALL_EXPERTS_FUNCTIONS[x], module) for x in ("grouped_mm", "batched_mm")}
        return peers if self.device.type == "cuda" else peers | {"eager": module}  # It syncs.

    def compute_error(self, x: Tensor, ids: Tensor, routing_weights: Tensor) -> float:
        """Of the first token, against float64."""
        row, expected = x[0].double(), x.new_zeros(x.shape[1], dtype=torch.float64)
        for expert, weight in zip(ids[0].tolist(), routing_weights[0].tolist(), strict=True):
            gate, up, down = (y[expert].dequantize(torch.float64) for y in self.stacks.values())
            expected += weight * down @ (torch.nn.functional.silu(gate @ row) * (up @ row))
        actual = mmaops.moe(x, ids, routing_weights, **self.stacks)[0]
        return compute_relative_error(actual, expected)


def create_timer(calls: Sequence[Callable[[], object]], device: torch.device) -> Timer:
    if device.type == "cpu":
        return create_host_timer(calls)
    return create_graph_timer(lambda: [call() for call in calls], len(calls))


@torch.no_grad()
def measure_mixture(name: str, args: Namespace) -> Iterator[dict[str, Any]]:
    mixture, device = MIXTURES[name], args.device
    layer = MixtureLayer(mixture, device)
    functions = {"mmaops": partial(mmaops.moe, **layer.stacks), **layer.create_peers()}
    read_timer = create_bandwidth_timer(device, footprint_bytes(device))
    error = None
    for tokens, routing in ((x, y) for x in args.tokens for y in args.routings):
        x = torch.randn(tokens, mixture.hidden).to(device, DTYPE)
        weights = torch.randn(tokens, mixture.top).softmax(1).to(device, DTYPE)
        routings = [
            draw_ids(mixture, tokens, routing == "skewed").to(device) for _ in range(ROUTING_COUNT)
        ]
        error = error or layer.compute_error(x, routings[0], weights)
        copied_bytes = 6 * tokens * mixture.top * mixture.hidden * mixture.inner
        timers = {
            key: create_timer([partial(function, x, ids, weights) for ids in routings], device)
            for key, function in functions.items()
            if key != "batched_mm" or copied_bytes <= MAX_BATCHED_BYTES
        }
        timings = interleave_timers(timers | {"read": read_timer}, args.seconds)
        seconds = {key: timing.seconds for key, timing in timings.items()}
        chosen_count = sum(len(ids.unique()) for ids in routings) / ROUTING_COUNT
        read_seconds = chosen_count * layer.expert_bytes * seconds.pop("read")
        case = {"mixture": name, "tokens": tokens, "routing": routing, "error": error}
        yield case | {"seconds": seconds, "read_seconds": read_seconds}


def format_row(trial: dict[str, Any]) -> list[str]:
    peers = dict(trial["seconds"])
    ours, best = peers.pop("mmaops"), min(peers, key=peers.__getitem__)
    return [
        *(str(trial[key]) for key in ("mixture", "tokens", "routing")),
        f"{1e3 * ours:.3f}",
        f"{1e3 * peers[best]:.3f} {best}",
        f"{peers[best] / ours:.2f}x",
        f"{trial['read_seconds'] / ours:.0%}",
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--mixtures", nargs="+", choices=MIXTURES, default=list(MIXTURES))
    add("--tokens", nargs="+", type=arguments.parse_positive, default=[1, 16, 128, 512])
    add("--routings", nargs="+", choices=("uniform", "skewed"), default=["uniform", "skewed"])
    add("--seconds", type=float, default=1, help="of timing in each trial")
    add("--device", type=arguments.parse_device, default=get_best_device())
    add_output_argument(parser)
    args = parser.parse_args(argv)
    machine, trials = describe_machine(args.device), []
    print(format_heading(machine), flush=True)
    for trial in (trial for name in args.mixtures for trial in measure_mixture(name, args)):
        print(*format_row(trial), flush=True)
        trials.append(trial)
    heading = ["mixture", "tokens", "routing", "ms", "best peer, ms", "speedup", "of bandwidth"]
    print(f"\n{format_columns([heading, *map(format_row, trials)])}")
    save_record(args.out, f"experts-{args.device.type}", machine | {"trials": trials})
    return int(not all(trial["error"] <= get_tolerance(DTYPE, True) for trial in trials))


if __name__ == "__main__":
    sys.exit(main())
