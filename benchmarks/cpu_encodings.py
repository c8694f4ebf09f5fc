"""The `encodings` part of cpu_goals.py: every encoding beside our int4, and beside its own peer."""

from collections.abc import Callable, Iterator, Sequence

import torch
from cpu_ggml import prepare_ggml
from metrics import Metric, get_shape
from torch import Tensor

from torch_mmaops.bench import Contender, Layer, Prepared, Trial, Weight, mmaops, run_layer
from torch_mmaops.bench.contenders import prepare_rotation
from torch_mmaops.bench.layers import GGUF_ENCODINGS
from torch_mmaops.layout.bit_fields import pack_fields

_DTYPES = (torch.bfloat16, torch.float32)  # Our fastest and our slowest.
_LLAMA_CPP_ENCODINGS = (*GGUF_ENCODINGS, "mxfp4", "nvfp4")
# How each differs from the trial's layer. A group_size of 0 is the encoding's own.
LAYERS = {
    **{f"int{bits}": {"bits": bits} for bits in (2, 3, 4, 5, 6, 8)},
    **{x: {"encoding": x, "group_size": 0} for x in (*_LLAMA_CPP_ENCODINGS, "fp8", "nf4")},
    "dense": {"bits": None},
}


def _prepare_bitsandbytes(weight: Weight, dtype: torch.dtype) -> Prepared:
    from bitsandbytes.nn import Linear4bit, Params4bit

    rows, (n, k) = weight.unpack(), (weight.layer.n, weight.layer.k)
    if k % rows.group_size:
        raise NotImplementedError("it is set up for whole groups only")
    template = Params4bit(torch.zeros(64, 64, dtype=dtype), False, quant_type="nf4")
    template.compress_statistics = False
    state = template.to("cpu").quant_state.as_dict() | {"shape": (n, k)}
    layers: dict[int, Linear4bit] = {}  # A layer may repack its weight on its first call.

    def multiply(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        if id(codes) not in layers:
            layer = Linear4bit(k, n, False, dtype, quant_type="nf4", device="meta").eval()
            layer.weight = Params4bit.from_prequantized(
                codes, state | {"absmax": scales}, device="cpu", module=layer
            )
            layers[id(codes)] = layer
        return layers[id(codes)](x)

    codes = pack_fields(rows.values.view(-1, 2).flip(1), 4)  # Its first code is the high one.
    return prepare_rotation(weight, multiply, codes, rows.scales.flatten())


PEERS = [
    *(
        Contender(f"llama.cpp {x}", prepare_ggml, [torch.float32], LAYERS[x], accurate=False)
        for x in _LLAMA_CPP_ENCODINGS
    ),
    Contender("bitsandbytes nf4", _prepare_bitsandbytes, _DTYPES, LAYERS["nf4"]),
]


def measure_encodings(shapes: Sequence[tuple[int, int]], seconds: float) -> Iterator[Trial]:
    """One row in both dtypes with the peers on every shape, and more rows on the first."""
    cpu = torch.device("cpu")

    def list_ours(dtypes: Sequence[torch.dtype]) -> list[Contender]:
        return [
            mmaops(dtype, f"mmaops {name}", **layer)
            for name, layer in LAYERS.items()
            for dtype in (dtypes[:1] if name == "dense" else dtypes)
        ]

    for n, k in shapes:
        yield from run_layer(Layer(n, k), [1], [*list_ours(_DTYPES), *PEERS], cpu, seconds)
    contenders = [*list_ours(_DTYPES[:1]), *PEERS[-1:]]
    yield from run_layer(Layer(*shapes[0]), [16, 128, 512], contenders, cpu, seconds / 2)


def _get_seconds(trial: Trial, name: str, dtype: torch.dtype | None = None) -> float | None:
    """None if that contender is absent or wrong."""
    results = (x for x in trial.results if x.name == name and dtype in (None, x.dtype))
    return next((x.timing.seconds for x in results if not x.wrong), None)


def compute_encoding_metrics(trials: Sequence[Trial]) -> list[list[Metric]]:
    """Four tables, each with a row per encoding."""

    def create_table(title: str, template: str, get_figure: Callable) -> list[Metric]:
        metrics = []
        for name in LAYERS:
            figures = {}
            for trial in trials:
                for result in trial.results:
                    is_ours = result.name == f"mmaops {name}" and not result.wrong
                    if is_ours and (figure := get_figure(trial, name, result)):
                        dtype = str(result.dtype).removeprefix("torch.")
                        figures[f"{trial.m}x{get_shape(trial)} {dtype}"] = figure
            if figures:
                metrics.append(Metric(f"{name}, {title}", figures, template))
        return metrics

    def get_share(trial, name, result):
        return trial.m == 1 and result.bandwidth / trial.peak_bandwidth

    def get_speedup(trial, name, result):
        peer = _get_seconds(trial, f"{'bitsandbytes' if name == 'nf4' else 'llama.cpp'} {name}")
        return peer and peer / result.timing.seconds

    def get_time_over_int4(trial, name, result):
        int4 = _get_seconds(trial, "mmaops int4", result.dtype)
        return int4 and result.timing.seconds / int4

    def get_time_over_dense(trial, name, result):
        dense = name in ("fp8", "nf4") and _get_seconds(trial, "mmaops dense", result.dtype)
        return dense and result.timing.seconds / dense

    return [
        create_table("of read bandwidth", "{:.0%}", get_share),
        create_table("speedup over its peer", "{:.2f}x", get_speedup),
        create_table("time over int4's", "{:.2f}x", get_time_over_int4),
        create_table("time over packed dense's", "{:.2f}x", get_time_over_dense),
    ]
