"""Connects packed layers to transformers. This module must work with every version of it."""

from functools import wraps
from typing import Any

import wrapt
from torch import nn
from transformers.modeling_utils import PreTrainedModel

from torch_mmaops.integrations import model_size
from torch_mmaops.integrations.conversion import register_conversion_hook
from torch_mmaops.integrations.transformers import dequantization, ties
from torch_mmaops.integrations.transformers_version import (
    check_transformers_version,
    is_transformers_supported,
)
from torch_mmaops.nn import PackedModule


def register_packed_layers(root: nn.Module) -> None:
    """Sets the `hf_quantizer` and peft's flag on each transformers model with packed layers."""
    for model in root.modules():
        if not isinstance(model, PreTrainedModel):
            continue
        layers = [module for module in model.modules() if isinstance(module, PackedModule)]
        if not layers:
            continue
        if any(getattr(layer.weight, "bits", None) for layer in layers):
            vars(model)[dequantization.KBIT_FLAG] = True
        if is_transformers_supported():
            from torch_mmaops.integrations.transformers.saving import attach_saving_quantizer

            attach_saving_quantizer(model)


def _wrap_save_pretrained() -> None:
    """Covers layers that were replaced without `convert`.

    They would otherwise be written under the keys of `Linear.state_dict`, and other tools would
    initialize their weights randomly.
    """
    original_save_pretrained = PreTrainedModel.save_pretrained

    @wraps(original_save_pretrained)
    def save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(module, PackedModule) for module in model.modules()):
            return original_save_pretrained(model, *args, **kwargs)
        check_transformers_version("save_pretrained of a model with packed layers")
        from torch_mmaops.integrations.transformers.save_directory import save_atomically

        register_packed_layers(model)
        return save_atomically(original_save_pretrained, model, *args, **kwargs)

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign,assignment]


def install_integration() -> None:
    """Runs once, when both torch_mmaops and transformers.modeling_utils are imported."""
    register_conversion_hook(register_packed_layers)
    _wrap_save_pretrained()
    for wrapper in (
        ties.tie_weights,
        ties.resize_token_embeddings,
        dequantization.dequantize,
        model_size.get_memory_footprint,
        model_size.num_parameters,
    ):
        wrapt.wrap_function_wrapper(PreTrainedModel, wrapper.__name__, wrapper)
    if is_transformers_supported():
        from torch_mmaops.integrations.transformers.quantizer import register_mmaops_quantizer

        register_mmaops_quantizer()
