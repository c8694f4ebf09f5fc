"""Whole models against bfloat16 and torchao's int4: speed, memory, load time and KL divergence.

python benchmarks/models.py                        # Every part, on both models.
python benchmarks/models.py eager profile --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import copy
import inspect
import json
import multiprocessing
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_mmaops as mmaops
from torch_mmaops.bench.report import format_columns, format_heading
from torch_mmaops.bench.timing import Timer, interleave_timers
from torch_mmaops.runtime.backends import get_best_device
from torch_mmaops.runtime.machine import describe_machine

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
DEVICE = get_best_device()
GROUP_SIZE = 64
PREFILL_TOKENS = 256
PROMPT_TOKENS, DECODE_TOKENS = 16, 32
KL_TOPICS = ("assignment", "exceptions", "naming", "objects")  # Of Python's own manual.
MMAOPS_INT4 = "mmaops int4"

Rows = dict[str, dict[str, float]]  # Each metric, by contender.


def load_dense(name: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)


def load_torchao_int4(name: str, quantize_head: bool = True) -> Any:
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import quantize_

    model = load_dense(name)
    config = PrototypeInt4WeightOnlyConfig(GROUP_SIZE, set_inductor_config=False)
    quantize_(model if quantize_head else model.base_model, config)
    return model


def load_mmaops(name: str, bits: int | None = 4) -> Any:
    arguments = {
        "group_size": GROUP_SIZE,
        "dtype": torch.bfloat16,
        "device": DEVICE,
        "verbose": False,
    }
    return mmaops.from_pretrained(name, bits=bits, **arguments)


LOADERS: dict[str, Callable[[str], Any]] = {"bfloat16": load_dense, MMAOPS_INT4: load_mmaops}
if DEVICE.type == "cpu" and find_spec("torchao"):
    LOADERS["torchao int4"] = load_torchao_int4


@cache
def get_cached_model(contender: str, name: str) -> Any:
    return LOADERS[contender](name)


def create_random_tokens(model: Any, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (1, count), generator=generator).to(DEVICE)


def measure_seconds(function: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    function().cpu()  # Waits for the device.
    return time.perf_counter() - start


def create_prefill(model: Any, forward: Any) -> Callable[[], Tensor]:
    tokens = create_random_tokens(model, PREFILL_TOKENS)
    return lambda: forward(tokens, logits_to_keep=1).logits


def create_decoder(model: Any, forward: Any) -> Callable[[], Callable[[], Tensor]]:
    """Returns a function that processes a prompt, and returns one that then decodes greedily."""
    static_cache = transformers.StaticCache(
        model.config, max_cache_len=PROMPT_TOKENS + DECODE_TOKENS
    )
    # transformers renamed the argument, and a forward ignores unknown keywords.
    (keyword,) = {"cache", "past_key_values"} & set(inspect.signature(model.forward).parameters)

    def start_decode() -> Callable[[], Tensor]:
        static_cache.reset()
        kv_cache = (
            transformers.DynamicCache(config=model.config) if forward is model else static_cache
        )
        prompt = create_random_tokens(model, PROMPT_TOKENS)
        first = model(prompt, **{keyword: kv_cache}, logits_to_keep=1).logits.argmax(-1)

        def decode_tokens() -> Tensor:
            token = first
            for _ in range(DECODE_TOKENS):
                token = forward(token, **{keyword: kv_cache}).logits.argmax(-1)
            return token

        return decode_tokens

    return start_decode


def measure_speed(name: str, args: argparse.Namespace, compiled: bool) -> Rows:
    """Tokens per second. The contenders are interleaved, so that noise affects all equally."""
    torch.compiler.reset()
    timers: dict[tuple[str, str], Timer] = {}
    for contender in args.contender:
        model = get_cached_model(contender, name)
        forward = torch.compile(model, fullgraph=True, dynamic=False) if compiled else model
        start_decode, run_prefill = create_decoder(model, forward), create_prefill(model, forward)
        timers[contender, "decode"] = lambda f=start_decode: measure_seconds(f()) / DECODE_TOKENS
        timers[contender, "prefill"] = lambda f=run_prefill: measure_seconds(f) / PREFILL_TOKENS
    if compiled:
        for warm_up in timers.values():
            warm_up()
    rows: Rows = {contender: {} for contender in args.contender}
    for (contender, phase), timing in interleave_timers(timers, args.seconds).items():
        rows[contender][f"{phase} tokens/s"] = 1 / timing.seconds
    if MMAOPS_INT4 in rows and (peers := [row for key, row in rows.items() if key != MMAOPS_INT4]):
        for metric, value in list(rows[MMAOPS_INT4].items()):
            ratio = value / max(peer[metric] for peer in peers)
            rows[MMAOPS_INT4][f"{metric.split()[0]} / best peer"] = ratio
    return rows


def read_resident_mb(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024 / 1e6


def _measure_load_in_process(load: Callable[[str], Any], name: str) -> dict[str, float]:
    """Runs in a new process. Imports happen first, so that they are not measured."""
    transformers.logging.disable_progress_bar()
    with torch.device("meta"):
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = read_resident_mb("VmRSS"), time.perf_counter()
    model = load(name)
    with torch.no_grad():
        model(create_random_tokens(model, 1)).logits.cpu()  # A mapped file is read only now.
    return {
        "seconds to first token": time.perf_counter() - start,
        "peak MB": read_resident_mb("VmHWM") - before,
        "resident MB": read_resident_mb("VmRSS") - before,
    }


def measure_loading(name: str, args: argparse.Namespace) -> Rows:
    with tempfile.TemporaryDirectory() as saved:
        jobs = {contender: (LOADERS[contender], name) for contender in args.contender}
        get_cached_model(MMAOPS_INT4, name).save_pretrained(saved)
        jobs[f"{MMAOPS_INT4}, saved"] = (partial(load_mmaops, bits=None), saved)
        rows = {}
        for contender, job in jobs.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows[contender] = process.submit(_measure_load_in_process, *job).result()
        files = Path(saved).glob("*.safetensors")
        rows[f"{MMAOPS_INT4}, saved"]["file MB"] = sum(file.stat().st_size for file in files) / 1e6
    return rows


def load_kl_tokens(name: str) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [" ".join(topics[topic].split()) for topic in KL_TOPICS]
    return torch.tensor([tokenizer(text).input_ids[:PREFILL_TOKENS] for text in texts]).to(DEVICE)


def compare_predictions(actual_logits: Tensor, expected_logits: Tensor) -> dict[str, float]:
    """The KL divergence is in nats per token."""
    actual, expected = (x.float().log_softmax(-1) for x in (actual_logits, expected_logits))
    return {
        "KL": float((expected.exp() * (expected - actual)).sum(-1).mean()),
        "same top token %": float(actual.argmax(-1).eq(expected.argmax(-1)).float().mean() * 100),
    }


def measure_kl_divergence(name: str, args: argparse.Namespace) -> Rows:
    """From the unquantized model in float32."""
    tokens = load_kl_tokens(name)
    expected = load_dense(name, torch.float32)(tokens).logits
    models = {contender: get_cached_model(contender, name) for contender in args.contender}
    if "torchao int4" in models:
        models["torchao int4, dense head"] = load_torchao_int4(name, quantize_head=False)
    return {key: compare_predictions(x(tokens).logits, expected) for key, x in models.items()}


def measure_time_shares(function: Callable[[], Tensor]) -> dict[str, float]:
    """Returns each category's percentage of host time. Profiler overhead inflates small ops."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        total = measure_seconds(function) * 1e6
    durations = Counter({"mmaops ops": 0.0, "attention": 0.0, "other torch ops": 0.0})
    for event in profiler.events():
        if event.cpu_parent is None:
            category = "attention" if "attention" in event.name else "other torch ops"
            durations["mmaops ops" if "mmaops" in event.name else category] += event.cpu_time_total
    durations["Python"] = total - durations.total()
    return {
        f"{category} %": 100 * microseconds / total for category, microseconds in durations.items()
    }


def profile_model(name: str, args: argparse.Namespace) -> Rows:
    model = get_cached_model(MMAOPS_INT4, name)
    start_decode, run_prefill = create_decoder(model, model), create_prefill(model, model)
    start_decode()(), run_prefill()
    return {
        "eager decode": measure_time_shares(start_decode()),
        "eager prefill": measure_time_shares(run_prefill),
    }


def measure_llama_7b(name: str, args: argparse.Namespace) -> Rows:
    """Eager decoding in the shape of Llama-2-7B: int4 by 128, an int8 head, and random weights."""
    config = transformers.LlamaConfig(num_hidden_layers=args.layers_7b)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = mmaops.convert(model, verbose=False).to_empty(device=DEVICE).eval()
    random_weights: dict[torch.Size, Any] = {}  # One per shape. Each layer gets a copy.
    for module in model.modules():
        if not isinstance(module, mmaops.Linear):
            model._init_weights(module)
            continue
        shape, encoding = module.weight.shape, module.weight.format.encoding
        if shape not in random_weights:
            weight = torch.randn(shape, device=DEVICE).mul_(config.initializer_range).bfloat16()
            symmetric = encoding.zero_point_dtype is None
            random_weights[shape] = mmaops.quantize(
                weight, encoding.element.bits, symmetric=symmetric
            )
        module.weight = torch.nn.Parameter(
            copy.deepcopy(random_weights[shape]), requires_grad=False
        )
    nbytes = sum(m.weight.nbytes for m in model.modules() if isinstance(m, mmaops.Linear))
    start_decode = create_decoder(model, model)
    step = interleave_timers(
        {MMAOPS_INT4: lambda: measure_seconds(start_decode()) / DECODE_TOKENS}, args.seconds
    )[MMAOPS_INT4]
    metrics = {"decode tokens/s": 1 / step.seconds, "weights GB/s": nbytes / step.seconds / 1e9}
    return {MMAOPS_INT4: metrics | measure_time_shares(start_decode())}


PARTS: dict[str, Callable[[str, argparse.Namespace], Rows]] = {
    "load": measure_loading,
    "kl": measure_kl_divergence,
    "eager": partial(measure_speed, compiled=False),
    "profile": profile_model,
    "compiled": partial(measure_speed, compiled=True),
    "7b": measure_llama_7b,
}


def format_table(title: str, rows: Rows) -> str:
    metrics = list(dict.fromkeys(metric for row in rows.values() for metric in row))
    cells = [[f"{row[x]:.4g}" if x in row else "" for x in metrics] for row in rows.values()]
    return format_columns(
        [[title, *metrics], *([key, *c] for key, c in zip(rows, cells, strict=True))]
    )


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--model", nargs="+", default=MODELS, help="hub names or directories")
    parser.add_argument("--contender", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument(
        "--seconds", type=float, default=5, help="per measurement, which has at least 3 rounds"
    )
    parser.add_argument("--layers-7b", type=int, default=32)
    parser.add_argument("--json", type=Path, help="output file; its other results are kept")
    args = parser.parse_args(arguments)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"PART must be one of {', '.join(PARTS)}, actual {', '.join(unknown)}")

    transformers.logging.disable_progress_bar()
    machine = describe_machine(DEVICE)
    machine["versions"] |= {x: version(x) for x in ("transformers", "torchao") if find_spec(x)}
    print(format_heading(machine))
    results: dict[str, dict[str, Rows]] = {}
    if args.json and args.json.exists():
        previous = json.loads(args.json.read_text())
        results = previous["results"] if previous.items() >= machine.items() else {}
    for part in args.parts or PARTS:
        for name in ["Llama-2-7B, random"] if part == "7b" else args.model:
            start = time.perf_counter()
            rows = results.setdefault(name, {})[part] = PARTS[part](name, args)
            title = f"{Path(name).name}: {part} ({time.perf_counter() - start:.0f} s)"
            print(f"\n{format_table(title, rows)}", flush=True)
            if args.json:
                args.json.parent.mkdir(parents=True, exist_ok=True)
                args.json.write_text(json.dumps(machine | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
