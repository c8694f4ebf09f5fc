"""`PreTrainedModel.dequantize`, and the attributes that mark a model as quantized."""

from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from torch_mmaops.integrations.experts import get_experts_layout
from torch_mmaops.integrations.gated_mlp import unfuse_gated_mlps
from torch_mmaops.integrations.layers import dequantize_layers
from torch_mmaops.integrations.transformers.ties import remove_ties
from torch_mmaops.nn import PackedModule
from torch_mmaops.weights.packed_weight import PackedWeight

# peft's `prepare_model_for_kbit_training` enables gradient checkpointing only for a fixed list of
# quantizers. Of their flags, this is the one that no other code reads.
KBIT_FLAG = "hqq_quantized"
_QUANTIZATION_ATTRIBUTES = (
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "mmaops_summary",
    KBIT_FLAG,
)


def _dequantize_model(model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
    quantized_names = [
        name
        for name, x in model.named_parameters()
        if isinstance(x, PackedWeight) and x.bits and x.ndim == 2
    ]
    for layer in dequantize_layers(model):
        if layout := get_experts_layout(layer):
            for key in layout.weight_keys:
                layer.get_parameter(key).requires_grad_()
    remove_ties(model, [model.get_parameter(name).requires_grad_() for name in quantized_names])
    unfuse_gated_mlps(model)
    for module in model.modules():
        for attribute in _QUANTIZATION_ATTRIBUTES:
            vars(module).pop(attribute, None)
    vars(model.config).pop("quantization_config", None)
    return model if dtype is None else model.to(dtype)  # type: ignore[arg-type]


def dequantize(wrapped: Any, model: PreTrainedModel, args: Any, kwargs: Any) -> PreTrainedModel:
    """Returns the model, with dense and trainable layers of the same values."""
    if any(isinstance(module, PackedModule) for module in model.modules()):
        return _dequantize_model(model, *args, **kwargs)
    return wrapped(*args, **kwargs)
