"""Derives `rope_parameters`, whose scaling GGUF stores partly as keys and partly as tensors."""

import math
from typing import Any

import torch

from torch_mmaops.checkpoints.gguf.blocks import read_tensor
from torch_mmaops.integrations.transformers.gguf.metadata import Metadata

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
DEFAULT_ROPE_THETA = 10000.0
_PARTIAL_ROTARY_ARCHITECTURES = ("phi3", "stablelm", "qwen35", "qwen35moe")
_ROPE_SCALING_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "finetuned": None,
    "type": None,
}
_LLAMA_3_LOW_FACTOR, _LLAMA_3_HIGH_FACTOR, _LLAMA_3_CONTEXT_LENGTH = 1.0, 4.0, 8192
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": _LLAMA_3_LOW_FACTOR,
    "high_freq_factor": _LLAMA_3_HIGH_FACTOR,
    "original_max_position_embeddings": _LLAMA_3_CONTEXT_LENGTH,
}


def read_rope_factors(metadata: Metadata, name: str, count: int) -> list[float]:
    """Returns the divisors of the frequencies."""
    factors = read_tensor(metadata.tensors[name]).float()
    if list(factors.shape) != [count] or not (factors.isfinite() & (factors > 0)).all():
        raise ValueError(f"{metadata.tensors[name]} must be {count} positive, finite numbers")
    return factors.tolist()


def _is_llama_3_scaling(factors: list[float], theta: float) -> bool:
    """Whether `factors` divide the frequencies as Llama 3.1's rule does."""
    wavelengths = 2 * math.pi * theta ** (torch.arange(len(factors)).double() / len(factors))
    smoothing = _LLAMA_3_CONTEXT_LENGTH / wavelengths - _LLAMA_3_LOW_FACTOR
    smoothing = (smoothing / (_LLAMA_3_HIGH_FACTOR - _LLAMA_3_LOW_FACTOR)).clamp(0, 1)
    expected = 1 / ((1 - smoothing) / max(factors) + smoothing)
    return torch.allclose(torch.tensor(factors).double(), expected, rtol=1e-5)


def get_rope_parameters(metadata: Metadata) -> dict[str, Any]:
    theta = metadata.get_number("rope.freq_base") or DEFAULT_ROPE_THETA
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    prefix = "rope.scaling."
    rotary_dim = metadata.get_count("rope.dimension_count", metadata.head_dim)
    if metadata.architecture in _PARTIAL_ROTARY_ARCHITECTURES:
        parameters["partial_rotary_factor"] = rotary_dim / metadata.head_dim
    else:
        metadata.settings.get_choice("rope.dimension_count", [metadata.head_dim], metadata.head_dim)
    scaling = {}
    for key in (key for key in metadata.values if key.startswith(prefix)):
        if key.removeprefix(prefix) not in _ROPE_SCALING_KEYS:
            metadata.settings.check_unset(key, "an unknown scaling of rotary embeddings")
        elif name := _ROPE_SCALING_KEYS[key.removeprefix(prefix)]:
            scaling[name] = metadata.get_number(key)

    frequencies, long_name, short_name = ROPE_TENSORS
    if long_name in metadata.tensors and short_name in metadata.tensors:
        long, short = (
            read_rope_factors(metadata, x, rotary_dim // 2) for x in (long_name, short_name)
        )
        factors = {"rope_type": "longrope", "long_factor": long, "short_factor": short}
        return parameters | scaling | factors
    if frequencies in metadata.tensors:
        divisors = read_rope_factors(metadata, frequencies, rotary_dim // 2)
        if _is_llama_3_scaling(divisors, theta):
            return parameters | _LLAMA_3_ROPE | {"factor": max(divisors)}
        factors = {"rope_type": "longrope", "long_factor": divisors, "short_factor": divisors}
        return parameters | factors | {"factor": 1.0, "attention_factor": 1.0}
    if legacy_factor := metadata.get_number("rope.scale_linear"):
        scaling.setdefault("factor", legacy_factor)
    rope_type = metadata.settings.get_choice(f"{prefix}type", ("none", "linear", "yarn"), "linear")
    if rope_type == "none" or not scaling.get("factor"):
        return parameters
    scaling = scaling if rope_type == "yarn" else {"factor": scaling["factor"]}
    return parameters | scaling | {"rope_type": rope_type}
