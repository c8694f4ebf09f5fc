"""Reverts what llama.cpp's converter does to a model's tensors: their names, order and values."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from torch_mmaops.checkpoints.gguf.container import GgufTensor
from torch_mmaops.integrations.experts import ExpertsLayout
from torch_mmaops.integrations.transformers.gguf.rope import ROPE_TENSORS

Transform = Callable[[Tensor], Tensor]

_ARCHITECTURE_IDS = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_OFFSET_NORM_ARCHITECTURES = ("gemma2", "gemma3", "qwen35")  # Their norms are stored plus 1.
_STACK_NAME = re.compile(
    r"blk\.(?P<block>\d+)\.ffn_(?P<roles>gate|up|down|gate_up)_exps\.(?P<suffix>weight|bias)"
)
_CONVERTER_RENAMINGS = {
    ".dt_bias": ".dt_proj.bias",
    ".layer_scalar": ".layer_scalar.weight",
    ".sinks": ".sinks.weight",
}


def map_tensor_names(architecture: str, model: Any) -> dict[str, str]:
    """Returns the model's key for each GGUF name."""
    block_count = model.config.num_hidden_layers
    name_map = gguf.get_tensor_name_map(_ARCHITECTURE_IDS[architecture], block_count)
    prefix, keys = f"{model.base_model_prefix}.", {}
    for key in model.state_dict():
        source = re.sub(r"\.\w+$", lambda x: _CONVERTER_RENAMINGS.get(x[0], x[0]), key)
        candidates = source, prefix + source, source.removeprefix(prefix)
        names = (name_map.get_name(x, try_suffixes=(".weight", ".bias")) for x in candidates)
        if name := next(filter(None, names), None):
            keys[name] = key
    return keys


def split_experts(
    tensor: GgufTensor, layouts: Mapping[str, ExpertsLayout]
) -> dict[str, GgufTensor] | None:
    """Returns a stack's matrices or biases, keyed as linear layers; None for any other tensor."""
    if not (match := _STACK_NAME.fullmatch(tensor.name)):
        return None
    if (module := next((x for x in layouts if f".{match['block']}." in x), None)) is None:
        return None
    layout, roles = layouts[module], match["roles"].split("_")
    expert_count, n, k = layout.projections[roles[0]].shape
    shape = [expert_count, n * len(roles), k][: 3 if match["suffix"] == "weight" else 2]
    if tensor.shape != shape:
        raise ValueError(f"{tensor} must have shape {shape}, got {tensor.shape}")
    return {
        f"{module}.{index}.{role}_proj.{match['suffix']}": tensor.select_expert(
            index, range(part * n, (part + 1) * n)
        )
        for index in range(expert_count)
        for part, role in enumerate(roles)
    }


def is_unused_tensor(architecture: str, name: str, config: Any) -> bool:
    """Whether a tensor that the model has no parameter for cannot change its results."""
    if name in (*ROPE_TENSORS, "output.weight"):  # The class may have another head.
        return True
    if not (match := re.match(r"blk\.(\d+)\.(\w+)", name)):
        return False
    index, layer = int(match[1]), match[2]
    if architecture.startswith("qwen35"):  # The blocks that predict further tokens.
        return index >= config.num_hidden_layers
    is_key_or_value = architecture == "gemma4" and layer in ("attn_k", "attn_k_norm", "attn_v")
    return is_key_or_value and index >= config.num_hidden_layers - config.num_kv_shared_layers


def _swap_row_axes(rows: Tensor, shape: tuple[int, ...], axis: int = 0) -> Tensor:
    return rows.unflatten(0, shape).transpose(axis, axis + 1).flatten(0, len(shape) - 1)


def _interleave_falcon_heads(rows: Tensor, config: Any) -> Tensor:
    head_counts = (config.num_attention_heads, config.num_kv_heads, config.num_kv_heads)
    parts = rows.split([count * config.head_dim for count in head_counts])
    return torch.cat([x.unflatten(0, (config.num_kv_heads, -1)) for x in parts], 1).flatten(0, 1)


def _group_value_heads(rows: Tensor, config: Any, start: int = 0) -> Tensor:
    """Makes the value heads of each key head adjacent, in the rows from `start`."""
    key_head_count = config.linear_num_key_heads
    shape = (config.linear_num_value_heads // key_head_count, key_head_count, -1)
    return torch.cat([rows[:start], _swap_row_axes(rows[start:], shape)])


def get_row_transform(architecture: str, name: str, config: Any) -> Transform:
    """Only tensors that are never quantized change their values: other rows move whole."""
    architecture = architecture.removesuffix("moe")
    layer = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
    if architecture in _OFFSET_NORM_ARCHITECTURES and re.fullmatch("(?!ssm_).*norm", layer):
        return lambda weight: weight.float() - 1
    match architecture, layer:
        case "llama", "attn_q" | "attn_k":  # The two values of a rotation are adjacent.
            return partial(_swap_row_axes, shape=(-1, config.head_dim // 2, 2), axis=1)
        case "bloom", "attn_qkv":  # All queries precede all keys.
            return partial(_swap_row_axes, shape=(3, config.n_head, -1))
        case "falcon", "attn_qkv":
            return partial(_interleave_falcon_heads, config=config)
        case "qwen35", "attn_qkv" | "ssm_conv1d":
            query_key_size = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            return partial(_group_value_heads, config=config, start=query_key_size)
        case "qwen35", "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_dt":
            return partial(_group_value_heads, config=config)
        case "qwen35", "ssm_a":
            return lambda decay: _group_value_heads(decay.float().neg().log(), config)
    return lambda tensor: tensor


def get_column_transform(architecture: str, name: str, config: Any) -> Transform | None:
    """It moves whole heads, so it applies to a weight's values and to its groups' scales alike."""
    if not architecture.startswith("qwen35") or not name.endswith(".ssm_out.weight"):
        return None
    if config.linear_num_key_heads == config.linear_num_value_heads:
        return None
    return lambda matrix: _group_value_heads(matrix.t(), config).t()
