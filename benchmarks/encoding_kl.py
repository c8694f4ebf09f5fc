"""Each encoding's size and KL divergence from the float32 model, with `convert`'s own quantizers.

python benchmarks/encoding_kl.py --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import copy
from typing import Any

import torch
from models import MODELS, compare_predictions, format_table, load_dense, load_kl_tokens

import torch_mmaops as mmaops

# Groups of 64 divide every layer of SmolLM2.
SCHEMES: dict[str, dict[str, Any]] = {
    **{f"int{bits}, groups of 64": {"bits": bits, "group_size": 64} for bits in (8, 6, 5, 4, 3, 2)},
    **{f"int{bits}, groups of 16": {"bits": bits, "group_size": 16} for bits in (4, 3, 2)},
    **{name: {"encoding": name} for name in ("fp8", "nvfp4", "mxfp4", "nf4", "bnb_fp4", "iq4")},
}


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODELS[-1], help="a hub name or a directory")
    name = parser.parse_args(arguments).model
    tokens, dense, rows = load_kl_tokens(name), load_dense(name), {}
    expected = load_dense(name, torch.float32)(tokens).logits
    for title, scheme in SCHEMES.items():
        # Scales are bfloat16, as they are for users. The head and the activations add no error.
        model = mmaops.convert(copy.deepcopy(dense), **scheme, head_bits=None, verbose=False)
        weights = [x for x in model.parameters() if isinstance(x, mmaops.PackedWeight)]
        bits = 8 * sum(x.nbytes for x in weights) / sum(x.numel() for x in weights)
        actual = model.float()(tokens).logits
        rows[title] = {"bits per weight": bits} | compare_predictions(actual, expected)
    print(format_table(name, rows))


if __name__ == "__main__":
    main()
