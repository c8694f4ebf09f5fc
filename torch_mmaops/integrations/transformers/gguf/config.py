"""Derives a transformers config from a GGUF file's metadata and tensor names.

transformers' table names the common keys. Each architecture's function adds what that table omits,
and would change the results: head sizes, biases, layer types and rotary embeddings.
"""

from collections.abc import Callable, Mapping
from typing import Any

from transformers.integrations import GGUF_CONFIG_MAPPING

from torch_mmaops.checkpoints.gguf.container import GgufHeader
from torch_mmaops.checkpoints.settings import Entry, Settings
from torch_mmaops.integrations.transformers.gguf.metadata import Metadata
from torch_mmaops.integrations.transformers.gguf.rope import (
    DEFAULT_ROPE_THETA,
    ROPE_TENSORS,
    get_rope_parameters,
    read_rope_factors,
)

_CONFIG_KEYS: Mapping[str, Any] = GGUF_CONFIG_MAPPING
# The 27B models scale queries by hidden_size / num_attention_heads, which GGUF does not store.
_GEMMA_27B_BLOCK_COUNTS = {"gemma2": 46, "gemma3": 62}


def _get_attention_settings(metadata: Metadata) -> dict[str, Any]:
    return {
        "head_dim": metadata.head_dim,
        "num_key_value_heads": max(metadata.kv_head_counts),
        "rope_parameters": get_rope_parameters(metadata),
    }


def _get_llama_settings(metadata: Metadata) -> dict[str, Any]:
    return _get_attention_settings(metadata) | {
        "attention_bias": metadata.has_block_tensor("attn_output.bias"),
        "mlp_bias": metadata.has_block_tensor("ffn_down.bias"),
    }


def _get_expert_counts(metadata: Metadata, count_name: str) -> dict[str, Any]:
    return {
        count_name: metadata.get_count("expert_count"),
        "num_experts_per_tok": metadata.get_count("expert_used_count"),
    }


def _get_matrix_row_count(metadata: Metadata, key: str, layer: str) -> int:
    """Early files lack these keys, so the first block's tensor gives the default."""
    tensor = metadata.tensors.get(f"blk.0.{layer}.weight")
    return metadata.get_count(key, tensor.shape[-2] if tensor and tensor.shape[1:] else None)


def _get_llama_or_mixtral_settings(metadata: Metadata) -> dict[str, Any]:
    if not metadata.get_number("expert_count"):
        return _get_llama_settings(metadata)
    experts = _get_expert_counts(metadata, "num_local_experts")
    return _get_attention_settings(metadata) | experts | {"model_type": "mixtral"}


def _get_qwen_expert_settings(metadata: Metadata) -> dict[str, Any]:
    settings = _get_expert_counts(metadata, "num_experts")
    size = _get_matrix_row_count(metadata, "expert_feed_forward_length", "ffn_up_exps")
    settings["moe_intermediate_size"] = size
    if metadata.architecture != "qwen3moe":
        size = _get_matrix_row_count(metadata, "expert_shared_feed_forward_length", "ffn_up_shexp")
        settings["shared_expert_intermediate_size"] = size
    return settings


def _get_qwen2moe_settings(metadata: Metadata) -> dict[str, Any]:
    settings = _get_attention_settings(metadata) | _get_qwen_expert_settings(metadata)
    return settings | {"model_type": "qwen2_moe", "norm_topk_prob": False}


def _get_qwen3moe_settings(metadata: Metadata) -> dict[str, Any]:
    settings = _get_llama_settings(metadata) | _get_qwen_expert_settings(metadata)
    return settings | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _get_qwen35moe_settings(metadata: Metadata) -> dict[str, Any]:
    settings = _get_qwen35_settings(metadata) | _get_qwen_expert_settings(metadata)
    return settings | {"model_type": "qwen3_5_moe_text"}


def _get_gpt_oss_settings(metadata: Metadata) -> dict[str, Any]:
    settings = _get_attention_settings(metadata) | _get_expert_counts(metadata, "num_local_experts")
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"]["truncate"] = False
    return settings | {
        "model_type": "gpt_oss",
        "intermediate_size": _get_matrix_row_count(
            metadata, "expert_feed_forward_length", "ffn_up_exps"
        ),
        "sliding_window": metadata.get_count("attention.sliding_window"),
    }


def _get_phi3_settings(metadata: Metadata) -> dict[str, Any]:
    length = metadata.get_count(
        "rope.scaling.original_context_length", metadata.get_count("context_length")
    )
    return _get_attention_settings(metadata) | {
        "original_max_position_embeddings": length,
        "sliding_window": metadata.get_number("attention.sliding_window") or None,
    }


def _get_softcapping_settings(metadata: Metadata) -> dict[str, Any]:
    keys = ("attn_logit_softcapping", "final_logit_softcapping")
    return {key: metadata.get_number(key) for key in keys if key in metadata.values}


def _get_local_rope_parameters(metadata: Metadata) -> dict[str, Any]:
    theta = metadata.get_number("rope.freq_base_swa", DEFAULT_ROPE_THETA)
    return {"sliding_attention": {"rope_type": "default", "rope_theta": theta}}


def _get_gemma2_settings(metadata: Metadata) -> dict[str, Any]:
    settings = _get_attention_settings(metadata) | _get_softcapping_settings(metadata)
    if metadata.block_count == _GEMMA_27B_BLOCK_COUNTS[metadata.architecture]:
        settings["query_pre_attn_scalar"] = metadata.hidden_size // metadata.head_count
    return settings


def _get_gemma3_settings(metadata: Metadata) -> dict[str, Any]:
    settings = _get_gemma2_settings(metadata)
    rope_parameters = {"full_attention": settings["rope_parameters"]}
    period = 6 if "attention.sliding_window" in metadata.values else 1
    return settings | {
        "model_type": "gemma3_text",
        "rope_parameters": rope_parameters | _get_local_rope_parameters(metadata),
        "sliding_window_pattern": metadata.get_count("attention.sliding_window_pattern", period),
    }


def _get_gemma4_settings(metadata: Metadata) -> dict[str, Any]:
    is_local = metadata.get_per_block("attention.sliding_window_pattern")
    kv_head_counts = dict(zip(is_local, metadata.kv_head_counts, strict=True))
    widths = metadata.get_per_block("feed_forward_length")
    if ROPE_TENSORS[0] not in metadata.tensors:
        raise ValueError(f"{metadata.settings.sources[0].file} is missing {ROPE_TENSORS[0]}")
    # A huge divisor marks a dimension that is not rotated.
    divisors = read_rope_factors(metadata, ROPE_TENSORS[0], metadata.head_dim // 2)
    global_rope_parameters = {
        "rope_type": "proportional",
        "rope_theta": metadata.get_number("rope.freq_base", DEFAULT_ROPE_THETA),
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    per_layer_embedding = metadata.tensors.get("per_layer_token_embd.weight")
    per_layer_size = metadata.settings.get_integer("embedding_length_per_layer_input", 0)
    first_global_index = next((i for i, x in enumerate(is_local) if not x), 0)
    return _get_softcapping_settings(metadata) | {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if x else "full_attention" for x in is_local],
        "head_dim": metadata.get_count("attention.key_length_swa"),
        "global_head_dim": metadata.head_dim,
        "num_key_value_heads": kv_head_counts.get(1, metadata.kv_head_counts[0]),
        "num_global_key_value_heads": kv_head_counts.get(0),
        "attention_k_eq_v": metadata.has_block_tensor("attn_k.weight", first_global_index)
        and not metadata.has_block_tensor("attn_v.weight", first_global_index),
        "num_kv_shared_layers": metadata.settings.get_integer("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": per_layer_size,
        "vocab_size_per_layer_input": per_layer_embedding.shape[0] if per_layer_embedding else 0,
        "rope_parameters": {"full_attention": global_rope_parameters}
        | _get_local_rope_parameters(metadata),
    }


def _get_qwen35_settings(metadata: Metadata) -> dict[str, Any]:
    settings = _get_attention_settings(metadata)
    value_head_count = metadata.get_count("ssm.time_step_rank")
    sections = metadata.settings.get_entry("rope.dimension_sections").list_items()
    mrope = {"mrope_section": [x.parse_integer() for x in sections[:3]], "mrope_interleaved": True}
    prediction_block_count = metadata.settings.get_integer("nextn_predict_layers", 0)
    return settings | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": metadata.block_count - prediction_block_count,
        "full_attention_interval": metadata.get_count("full_attention_interval", 4),
        "linear_conv_kernel_dim": metadata.get_count("ssm.conv_kernel"),
        "linear_num_key_heads": metadata.get_count("ssm.group_count"),
        "linear_key_head_dim": metadata.get_count("ssm.state_size"),
        "linear_num_value_heads": value_head_count,
        "linear_value_head_dim": metadata.get_count("ssm.inner_size") // value_head_count,
        "rope_parameters": settings["rope_parameters"] | mrope,
    }


def _get_lfm2_settings(metadata: Metadata) -> dict[str, Any]:
    return _get_attention_settings(metadata) | {
        "layer_types": ["full_attention" if x else "conv" for x in metadata.kv_head_counts],
        "norm_eps": metadata.get_number("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in metadata.tensors),
    }


def _get_falcon_settings(metadata: Metadata) -> dict[str, Any]:
    has_two_norms = metadata.has_block_tensor("attn_norm_2.weight")
    return {
        "num_kv_heads": metadata.kv_head_counts[0],
        "new_decoder_architecture": has_two_norms or metadata.kv_head_counts[0] > 1,
        "num_ln_in_parallel_attn": 1 + has_two_norms,
        "ffn_hidden_size": metadata.get_count("feed_forward_length"),
        "layer_norm_epsilon": metadata.get_number("attention.layer_norm_epsilon", 1e-5),
        "rope_parameters": get_rope_parameters(metadata),
    }


def _get_stablelm_settings(metadata: Metadata) -> dict[str, Any]:
    return _get_attention_settings(metadata) | {
        "use_qkv_bias": metadata.has_block_tensor("attn_q.bias"),
        "use_parallel_residual": not metadata.has_block_tensor("ffn_norm.weight"),
    }


def _get_starcoder2_settings(metadata: Metadata) -> dict[str, Any]:
    return _get_attention_settings(metadata) | {
        "use_bias": metadata.has_block_tensor("attn_q.bias")
    }


def _get_gpt2_settings(metadata: Metadata) -> dict[str, Any]:
    return {
        "n_positions": metadata.get_count("context_length"),
        "n_inner": metadata.get_count("feed_forward_length", 4 * metadata.hidden_size),
    }


_ARCHITECTURES: dict[str, Callable[[Metadata], dict[str, Any]]] = {
    "llama": _get_llama_or_mixtral_settings,
    "qwen2moe": _get_qwen2moe_settings,
    "qwen3moe": _get_qwen3moe_settings,
    "qwen35moe": _get_qwen35moe_settings,
    "gpt-oss": _get_gpt_oss_settings,
    "qwen2": _get_attention_settings,
    "qwen3": _get_llama_settings,
    "qwen35": _get_qwen35_settings,
    "gemma2": _get_gemma2_settings,
    "gemma3": _get_gemma3_settings,
    "gemma4": _get_gemma4_settings,
    "phi3": _get_phi3_settings,
    "lfm2": _get_lfm2_settings,
    "falcon": _get_falcon_settings,
    "stablelm": _get_stablelm_settings,
    "starcoder2": _get_starcoder2_settings,
    "gpt2": _get_gpt2_settings,
    "bloom": lambda metadata: {},
}


def get_architecture(header: GgufHeader, file: str) -> str:
    settings = Settings(Entry(file, "", header.metadata))
    return settings.get_choice("general.architecture", _ARCHITECTURES)


def derive_config(header: GgufHeader, file: str) -> dict[str, Any]:
    architecture = get_architecture(header, file)
    metadata = Metadata(header, file, architecture)
    metadata.settings.get_choice("attention.causal", (True,), default=True)
    if (embedding := metadata.tensors.get("token_embd.weight")) is None:
        raise ValueError(f"{file} is missing token_embd.weight")
    settings = _ARCHITECTURES[architecture](metadata)
    config: dict[str, Any] = {
        name: metadata.get_number(key)
        for key, name in _CONFIG_KEYS.get(architecture, _CONFIG_KEYS["llama"]).items()
        if key in metadata.values and name not in (None, "rope_theta", *settings)
    }
    config |= {
        "model_type": architecture,
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in metadata.tensors,
    }
    for key, name in _CONFIG_KEYS["tokenizer"].items():
        config[name] = header.metadata.get(f"tokenizer.{key}")
    return config | settings
