"""Chats with a model, and prints its tokens per second.

Without a PROMPT, each line of the standard input is a turn of one conversation.
"""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_mmaops.commands import arguments
from torch_mmaops.integrations.pretrained import compile_model, from_pretrained


class TokenClock:
    """A stopping criterion that never stops, and records the time of each token."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.timestamps: list[float] = []

    def __call__(self, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        input_ids[0, -1].item()  # Waits for the device.
        self.timestamps.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def get_prefill_rate(self, prompt_length: int) -> float:
        return prompt_length / (self.timestamps[0] - self._start)

    def get_decode_rate(self) -> float:
        return (len(self.timestamps) - 1) / (self.timestamps[-1] - self.timestamps[0])


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a directory or a GGUF file")
    add("prompt", metavar="PROMPT", nargs="?")
    add("--gguf-file", help="in the directory or repository")
    add("--tokenizer", help="a hub name or a directory; default: the model's")
    add("--bits", type=arguments.parse_bits, help="quantizes a plain checkpoint")
    add("--device", type=arguments.parse_device, default=None, help="default: the GPU, if any")
    add("--max-new-tokens", type=arguments.parse_positive, default=512, metavar="COUNT")


def load_model_and_tokenizer(args: Namespace) -> tuple[Any, Any]:
    name, files = args.model, {"gguf_file": args.gguf_file} if args.gguf_file else {}
    if (path := Path(name)).is_file():
        name, files = str(path.parent), {"gguf_file": path.name}
    model = from_pretrained(name, bits=args.bits, device=args.device or "auto", **files)
    from transformers import AutoTokenizer

    if args.tokenizer:
        name, files = args.tokenizer, {}
    return compile_model(model), AutoTokenizer.from_pretrained(name, **files)


def read_prompts() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def stream_reply(model: Any, tokenizer: Any, chat: list[dict[str, str]], token_limit: int) -> str:
    from transformers import TextStreamer

    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        text = "".join(message["content"] for message in chat)
        inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    prompt_length, clock = inputs["input_ids"].numel(), TokenClock()
    (tokens,) = model.generate(
        **inputs.to(model.device),
        max_new_tokens=token_limit,
        streamer=streamer,
        stopping_criteria=[clock],
    )
    report = f"prompt: {prompt_length} tokens, {clock.get_prefill_rate(prompt_length):.1f} tokens/s"
    if (count := len(clock.timestamps)) > 1:
        report += f"; reply: {count} tokens, {clock.get_decode_rate():.1f} tokens/s"
    print(f"[{report}]")
    return tokenizer.decode(tokens[prompt_length:], skip_special_tokens=True)


def run(args: Namespace) -> int:
    try:
        model, tokenizer = load_model_and_tokenizer(args)
    except (OSError, ImportError) as error:
        raise ValueError(error) from error
    chat = []
    for prompt in [args.prompt] if args.prompt else read_prompts():
        chat.append({"role": "user", "content": prompt})
        reply = stream_reply(model, tokenizer, chat, args.max_new_tokens)
        chat.append({"role": "assistant", "content": reply})
    return 0
