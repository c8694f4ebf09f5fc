"""Streams a reply from a 4-bit model, then prints the tokens per second.

python examples/generate.py "Why is the sky blue?" --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import time

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TextStreamer

import torch_mmaops as mmaops


class TimedStreamer(TextStreamer):
    """Records the time of the prompt and of each generated token."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.timestamps: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.timestamps.append(time.perf_counter())
        super().put(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Explain in a paragraph why the sky is blue.")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-360M-Instruct",
        help="a hub name or a directory: plain, GPTQ, AWQ or compressed-tensors",
    )
    parser.add_argument("--bits", type=int, default=4, help="for a plain model")
    parser.add_argument("--group-size", type=int, default=64, help="for a plain model")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    args = parser.parse_args()

    model = mmaops.from_pretrained(
        args.model, bits=args.bits, group_size=args.group_size, device="auto"
    )
    mmaops.compile(model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)

    streamer = TimedStreamer(tokenizer)
    with torch.inference_mode():
        model.generate(
            **inputs.to(model.device), max_new_tokens=args.max_new_tokens, streamer=streamer
        )
    start, first, *later = streamer.timestamps
    print(f"\nFirst token after {first - start:.2f} s, for a prompt of {inputs.input_ids.numel()}")
    if later:
        print(f"{len(later)} more at {len(later) / (later[-1] - first):.1f} tokens/s")


if __name__ == "__main__":
    main()
