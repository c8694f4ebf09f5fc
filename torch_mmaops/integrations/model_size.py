"""Wrappers of the methods by which transformers and diffusers measure a model."""

from typing import Any

from torch import nn

from torch_mmaops.weights.packed_weight import PackedWeight


def _list_packed_weights(model: nn.Module) -> list[PackedWeight]:
    return [weight for weight in model.parameters() if isinstance(weight, PackedWeight)]


def get_memory_footprint(wrapped: Any, model: nn.Module, args: Any, kwargs: Any) -> int:
    """Counts a packed weight's buffer, not its dequantized size."""
    weights = _list_packed_weights(model)
    return wrapped(*args, **kwargs) + sum(w.nbytes - w.numel() * w.itemsize for w in weights)


def num_parameters(wrapped: Any, model: nn.Module, args: Any, kwargs: Any) -> int:
    """Counts a tied head once, though its packed weight is a second tensor."""
    only_trainable = args[0] if args else kwargs.get("only_trainable", False)
    parameter_ids = set(map(id, model.parameters()))
    return wrapped(*args, **kwargs) - sum(
        weight.numel()
        for weight in _list_packed_weights(model)
        if id(weight.tied_parameter) in parameter_ids
        and (weight.requires_grad or not only_trainable)
    )
