"""Wrappers of the methods of `PreTrainedModel` that tie a head to its embedding."""

import re
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel

from torch_mmaops.nn import PackedModule
from torch_mmaops.weights.packed_weight import PackedWeight
from torch_mmaops.weights.write_detector import WriteDetector


def _tie_if_possible(weight: PackedWeight, source: Any) -> None:
    is_plain = type(source) is nn.Parameter and not (source.is_meta or weight.is_meta)
    if is_plain and weight.tied_parameter is None and weight.shape == source.shape:
        weight.packed_storage.tie(WriteDetector(source))


def tie_weights(wrapped: Any, model: PreTrainedModel, args: Any, kwargs: Any) -> Any:
    """Trainers call it. It leaves a head packed, unless its embedding has been replaced."""
    weights = {
        layer: layer.weight
        for layer in model.modules()
        if isinstance(layer, PackedModule) and type(layer.weight) is PackedWeight
    }
    result = wrapped(*args, **kwargs)
    for layer, weight in weights.items():
        source, old_source = layer.weight, weight.tied_parameter
        if source.shape == weight.shape and (old_source is None or old_source is source):
            layer.weight = weight
            _tie_if_possible(weight, source)
    return result


def resize_token_embeddings(wrapped: Any, model: PreTrainedModel, args: Any, kwargs: Any) -> Any:
    """transformers resizes the embedding in place, and then reads the head at its old size."""
    ties: list[Any] = [
        (weight, source)
        for weight in model.parameters()
        if type(weight) is PackedWeight and (source := weight.tied_parameter) is not None
    ]
    for weight, _ in ties:
        weight.packed_storage.untie()
    try:
        return wrapped(*args, **kwargs)
    finally:
        for weight, source in ties:
            _tie_if_possible(weight, source)


def remove_ties(root: nn.Module, parameters: list[Any]) -> None:
    """Keeps `tie_weights` from replacing these parameters."""
    parameter_ids = set(map(id, parameters))
    for model in filter(lambda module: isinstance(module, PreTrainedModel), root.modules()):
        keys = [key for key, x in model.named_parameters() if id(x) in parameter_ids]
        for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
            if isinstance(ties := getattr(model, attribute, None), dict):
                vars(model)[attribute] = {
                    target: source
                    for target, source in ties.items()
                    if not any(re.match(target, key) for key in keys)
                }
