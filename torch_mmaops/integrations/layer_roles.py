"""Finds the layers that `convert` treats specially: heads, routers, tied layers and adapters."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from torch_mmaops.integrations.experts import find_experts_modules, get_experts_layout
from torch_mmaops.integrations.layers import is_conv1d
from torch_mmaops.torch_internals import get_children, get_storage_id
from torch_mmaops.weights.packed_weight import PackedWeight

_ROUTER_NAME = re.compile(r"gat(e|ing)(_network)?|shared_expert_gate|\w*router\w*")


def find_head_weight_ids(model: nn.Module) -> set[int]:
    """A head is the model's output embedding, is named lm_head, or is tied to an embedding."""
    modules: list[Any] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) or name.rpartition(".")[2] == "lm_head":
            modules.append(module)
        if hasattr(type(module), "get_output_embeddings"):
            modules.append(module.get_output_embeddings())  # type: ignore[operator]
    return {id(module.weight) for module in modules if hasattr(module, "weight")}


def find_classifier_heads(root: nn.Module) -> set[nn.Module]:
    """Returns the layers with one output per label, which are small and are trained in full."""
    heads: set[nn.Module] = set()
    for model in root.modules():
        label_count = getattr(vars(model).get("config"), "num_labels", None)
        if label_count and isinstance(backbone := getattr(model, "base_model", None), nn.Module):
            layers = set(model.modules()) - set(backbone.modules())
            heads |= {x for x in layers if vars(x).get("out_features") == label_count}
    return heads


def _is_mixture(module: nn.Module) -> bool:
    return (
        "experts" in get_children(module)
        or type(module).__name__.endswith("MoE")
        or any(map(get_experts_layout, module.children()))
    )


def find_routers(model: nn.Module) -> set[nn.Module]:
    """Returns the layers that choose experts. They are small, and an error changes the choice."""
    return {
        layer
        for mixture in filter(_is_mixture, model.modules())
        for name, child in mixture.named_children()
        if _ROUTER_NAME.fullmatch(name)
        for layer in child.modules()
    }


def _identify_memory(weight: Any) -> tuple[Any, ...] | None:
    """Parameters are also tied if one was assigned the other's `data`."""
    if type(weight) is not nn.Parameter or weight.is_meta or weight.layout != torch.strided:
        return None
    return get_storage_id(weight), weight.storage_offset(), weight.shape, weight.stride()


def find_ties(model: nn.Module, layers: dict[str, Any]) -> dict[str, Tensor]:
    """Returns, by layer name, each weight that a module other than `layers` also uses."""
    replaced = set(layers.values())
    retained = {
        _identify_memory(parameter): parameter
        for module in model.modules()
        if module not in replaced
        for parameter in module.parameters(recurse=False)
    }
    ties: dict[str, Tensor] = {}
    for name, layer in layers.items():
        weight = layer.weight
        key = _identify_memory(weight.tied_parameter if type(weight) is PackedWeight else weight)
        if key is not None and key in retained and not is_conv1d(layer):
            ties[name] = retained[key]
    return ties


def find_adapter_layers(model: nn.Module) -> set[nn.Module]:
    """Returns the layers that peft trains, such as LoRA's two factors."""
    return {
        layer
        for module in model.modules()
        for name in getattr(type(module), "adapter_layer_names", ())
        if (child := get_children(module).get(name)) is not None
        for layer in child.modules()
    }


def find_trainable_experts(model: nn.Module) -> set[nn.Module]:
    modules = find_experts_modules(model)
    return {x for x in modules if any(p.requires_grad for p in x.parameters())}


def find_adapted_experts(model: nn.Module) -> set[nn.Module]:
    """Returns the experts to whose dense parameters peft adds an update on each call."""
    wrappers = (x for x in model.modules() if hasattr(type(x), "adapter_layer_names"))
    return {child for x in wrappers for child in x.children() if get_experts_layout(child)}
