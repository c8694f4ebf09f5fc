"""`generate` on the CPU against llama.cpp, on one GGUF file of random weights.

python benchmarks/generation.py --llama-bench llama.cpp/build/bin/llama-bench
"""

import argparse
import json
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gguf
import torch
from models import create_random_tokens, format_table

import torch_mmaops as mmaops
from torch_mmaops.bench.report import format_heading
from torch_mmaops.commands.generate import TokenClock
from torch_mmaops.runtime.machine import describe_machine


class ModelShape(NamedTuple):
    block_count: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # Of one expert, if there are any.
    head_count: int
    kv_head_count: int
    head_size: int
    expert_count: int = 0


SHAPES = {
    "SmolLM2-360M": ModelShape(32, 49152, 960, 2560, 15, 5, 64),
    "TinyLlama-1.1B": ModelShape(22, 32000, 2048, 5632, 32, 4, 64),
    # A fraction of the blocks, and the same fraction of the vocabulary.
    "Mistral-7B/4": ModelShape(8, 8000, 4096, 14336, 32, 8, 128),
    "Qwen3-30B-A3B/6": ModelShape(8, 25344, 2048, 768, 32, 4, 128, expert_count=128),
}
TOP_K = 8
# The float16 fields that start a block of each type, for weights that are centered and near 0.02.
BLOCK_SCALES = {"Q4_0": [4e-3], "Q8_0": [3e-4], "Q4_K": [1e-4, 7.5e-4]}


def add_random_matrix(writer: gguf.GGUFWriter, name: str, shape: list[int], type_name: str) -> None:
    quantization_type = gguf.GGMLQuantizationType[type_name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[quantization_type]
    blocks = torch.randint(
        256, (*shape[:-1], shape[-1] // block_size, block_bytes), dtype=torch.uint8
    )
    # Random signs keep the outputs centered, so that the routers spread the tokens.
    signs = torch.randint(2, (*blocks.shape[:-1], 1)) * 2 - 1
    scales = (signs * torch.tensor(BLOCK_SCALES[type_name])).half().view(torch.uint8)
    blocks[..., : scales.shape[-1]] = scales
    writer.add_tensor(f"{name}.weight", blocks.flatten(-2).numpy(), raw_dtype=quantization_type)


def write_model(file: Path, shape: ModelShape, type_name: str) -> None:
    block_count, vocab_size, hidden, inner, head_count, kv_head_count, head_size, experts = shape
    architecture = "qwen3moe" if experts else "llama"
    writer = gguf.GGUFWriter(file, architecture, use_temp_file=True)
    counts = {
        "block_count": block_count,
        "context_length": 32768,
        "vocab_size": vocab_size,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "attention.head_count": head_count,
        "attention.head_count_kv": kv_head_count,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }
    if experts:
        counts |= {
            "expert_feed_forward_length": inner,
            "expert_count": experts,
            "expert_used_count": TOP_K,
        }
    for key, count in counts.items():
        writer.add_uint32(f"{architecture}.{key}", count)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    matrices = {name: [vocab_size, hidden] for name in ("token_embd", "output")}
    dense = {"output_norm": torch.ones(hidden)}
    suffix, stack = ("_exps", [experts]) if experts else ("", [])
    for block in (f"blk.{index}" for index in range(block_count)):
        matrices |= {
            f"{block}.attn_q": [head_count * head_size, hidden],
            f"{block}.attn_k": [kv_head_count * head_size, hidden],
            f"{block}.attn_v": [kv_head_count * head_size, hidden],
            f"{block}.attn_output": [hidden, head_count * head_size],
            f"{block}.ffn_gate{suffix}": [*stack, inner, hidden],
            f"{block}.ffn_up{suffix}": [*stack, inner, hidden],
            f"{block}.ffn_down{suffix}": [*stack, hidden, inner],
        }
        dense |= {f"{block}.{name}_norm": torch.ones(hidden) for name in ("attn", "ffn")}
        if experts:
            dense |= {f"{block}.attn_{name}_norm": torch.ones(head_size) for name in "qk"}
            dense[f"{block}.ffn_gate_inp"] = torch.randn(experts, hidden) / 50
    for name, sizes in matrices.items():
        add_random_matrix(writer, name, sizes, type_name)
    for name, tensor in dense.items():
        writer.add_tensor(f"{name}.weight", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_llama_cpp(file: Path, args: argparse.Namespace) -> list[float]:
    """Tokens per second of decode and of prefill."""
    command = [args.llama_bench, "-m", file, "-t", torch.get_num_threads(), "-r", 1, "-o", "json"]
    phases = (["-p", 0, "-n", args.tokens, "-d", args.prompt], ["-p", args.prompt, "-n", 0])
    outputs = [subprocess.check_output([str(x) for x in command + y], text=True) for y in phases]
    return [json.loads(output)[0]["avg_ts"] for output in outputs]


def measure_mmaops(model: Any, args: argparse.Namespace, is_compiled: bool) -> list[float]:
    """The same for one call of `generate`, tracing included."""
    generate = mmaops.compile(model).generate
    del model.generate
    prompt, clock, count = create_random_tokens(model, args.prompt), TokenClock(), args.tokens + 1
    arguments = {"min_new_tokens": count, "max_new_tokens": count, "stopping_criteria": [clock]}
    (generate if is_compiled else model.generate)(prompt, **arguments)
    return [clock.get_decode_rate(), clock.get_prefill_rate(args.prompt)]


def measure_model(file: Path, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    model = mmaops.from_pretrained(file, dtype=args.dtype, verbose=False)
    measure_mmaops(model, args, is_compiled=True)  # Warms up.
    samples = defaultdict(list)
    for _ in range(args.rounds):  # Interleaved, so that noise affects all equally.
        samples["mmaops.compile"].append(measure_mmaops(model, args, is_compiled=True))
        samples["mmaops"].append(measure_mmaops(model, args, is_compiled=False))
        if args.llama_bench:
            samples["llama.cpp"].append(measure_llama_cpp(file, args))
    metrics = ("decode tokens/s", "prefill tokens/s")
    return {
        name: dict(zip(metrics, map(median, zip(*rounds, strict=True)), strict=True))
        for name, rounds in samples.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama-bench", type=Path, help="the program, built for this machine")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--type", choices=BLOCK_SCALES, default="Q4_0", help="of every matrix")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--prompt", type=int, default=256, help="the prompt's token count")
    parser.add_argument("--tokens", type=int, default=64, help="the number of decode steps")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median is reported")
    args = parser.parse_args(arguments)

    print(format_heading(describe_machine(torch.device("cpu"))))
    torch.manual_seed(0)
    for name in args.shapes:
        with tempfile.TemporaryDirectory() as directory:
            write_model(file := Path(directory, "model.gguf"), SHAPES[name], args.type)
            print(format_table(f"{name}, {args.type}", measure_model(file, args)), flush=True)


if __name__ == "__main__":
    main()
