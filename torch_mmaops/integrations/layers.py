"""Finds the modules that a `Linear` can replace, replaces them, and restores them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torch_mmaops.integrations.experts import (
    PackedExperts,
    create_dense_experts,
    find_experts_modules,
    get_experts_layout,
    get_experts_rejection_reason,
)
from torch_mmaops.integrations.module_state import (
    get_weight_rejection_reason,
    has_instance_forward,
    is_offloaded,
    is_transformers_class,
    transfer_module_state,
)
from torch_mmaops.nn import IndexedLinear, Linear, PackedModule, pop_saved_form
from torch_mmaops.schedule.options import Options
from torch_mmaops.torch_internals import get_own_parameters
from torch_mmaops.weights.packed_weight import PackedWeight
from torch_mmaops.weights.saved_form import import_state

# Classes of transformers whose own forward computes exactly nn.Linear's.
_LINEAR_EQUIVALENT_CLASSES = ("Conv1D", "FalconLinear")
_PACKED_MODULE_ATTRIBUTES = (
    "_options",
    "_encoded_options",
    "_dense_type",
    "_is_dense_weight_transposed",
)


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [K, N]."""
    return is_transformers_class(module, "Conv1D")


def find_linear_layers(model: nn.Module) -> dict[Any, list[str]]:
    """Returns the qualified names of each linear layer. A shared layer has several."""
    layers: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) or is_conv1d(module):
            layers.setdefault(module, []).append(name)
    return layers


def find_convertible_layers(model: nn.Module) -> dict[Any, list[str]]:
    """Returns the names of each linear layer and each module of experts, in the model's order."""
    layers = find_linear_layers(model) | find_experts_modules(model)
    return {module: layers[module] for module in model.modules() if module in layers}


def transpose_if_conv1d(layer: nn.Module, weight: Tensor) -> Tensor:
    """Converts between [N, K] and the orientation of `layer.weight`, in either direction."""
    return weight.t() if is_conv1d(layer) else weight


def get_rejection_reason(layer: Any) -> str | None:
    """Returns why a linear layer or a module of experts cannot be replaced, or None if it can."""
    if get_experts_layout(layer) is not None:
        return get_experts_rejection_reason(layer)
    parameters = get_own_parameters(layer)
    weight = parameters.get("weight")
    if has_instance_forward(layer) or not (
        type(layer).forward in (nn.Linear.forward, Linear.forward)
        or is_transformers_class(layer, *_LINEAR_EQUIVALENT_CLASSES)
    ):
        return f"this {type(layer).__name__} overrides forward"
    if type(layer).__call__ is not nn.Module.__call__:
        return f"this {type(layer).__name__} overrides __call__"
    if weight is None or "bias" not in parameters:
        return "its parameters are computed, as by pruning or a parametrization"
    return get_weight_rejection_reason(layer, weight)


def release_free_memory() -> None:
    """Trims glibc's heap. Freed temporaries between packed weights otherwise add 25% to RSS."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _transfer_layer_state(source: Any, target: nn.Module, weight: Tensor) -> None:
    transfer_module_state(source, target, {**get_own_parameters(source), "weight": weight})


def create_replacement_layer(layer: Any, weight: PackedWeight, options: Options | None) -> Linear:
    """Returns a `Linear` with `weight` and the rest of `layer`. It trains if it can and did."""
    replacement = Linear.from_weight(weight, options=options)
    is_frozen = bool(weight.bits) or weight.tied_parameter is not None
    replacement.weight.requires_grad_(layer.weight.requires_grad and not is_frozen)
    _transfer_layer_state(layer, replacement, replacement.weight)
    replacement.options = options
    if type(layer) not in (Linear, nn.Linear):
        vars(replacement).update(
            _dense_type=type(layer), _is_dense_weight_transposed=is_conv1d(layer)
        )
    return replacement


def replace_layer(
    model: nn.Module, names: list[str], weight: PackedWeight, options: Options | None
) -> nn.Module:
    """Sets one `Linear` at all of `names`. Returns `model`, or the `Linear` if it is the root."""
    replacement = create_replacement_layer(model.get_submodule(names[0]), weight, options)
    for name in filter(None, names):
        model.set_submodule(name, replacement)
    return model if names[0] else replacement


def dequantize_saved_weight(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook, for a dense layer that was packed when it was saved."""
    if parts := pop_saved_form(state, f"{prefix}weight"):
        state[f"{prefix}weight"] = import_state(parts).dequantize()


def _get_dense_type(layer: PackedModule) -> Any:
    bases = (base for base in type(layer).__mro__ if not issubclass(base, PackedModule))
    return vars(layer).get("_dense_type") or next(bases)


def _create_dense_layer(
    layer: PackedModule, weights: dict[int, Tensor], device: torch.device | None
) -> nn.Module:
    """The inverse of `create_replacement_layer`. `weights` keeps shared weights shared."""
    dense, weight = object.__new__(_get_dense_type(layer)), layer.weight
    if type(weight) is PackedWeight:
        if not weight.bits and weight.tied_parameter is not None:
            weights[id(weight)] = weight.tied_parameter
        elif id(weight) not in weights:
            values = transpose_if_conv1d(dense, weight.dequantize().to(device)).contiguous()
            weights[id(weight)] = nn.Parameter(values, weight.requires_grad)
        weight = weights[id(weight)]
    _transfer_layer_state(layer, dense, weight)
    for name in _PACKED_MODULE_ATTRIBUTES:
        vars(dense).pop(name, None)
    return dense


def _find_packed_layers(model: nn.Module) -> dict[str, Any]:
    """A module of experts counts as one layer."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        name: layer
        for name, layer in modules.items()
        if name
        and isinstance(layer, PackedModule | PackedExperts)
        and not isinstance(layer, IndexedLinear)
    }


def dequantize_layers(model: nn.Module, device: torch.device | None = None) -> list[nn.Module]:
    """Restores the class that each packed layer inside `model` had. Returns the new layers."""
    packed_layers, weights = _find_packed_layers(model), dict[int, Tensor]()
    for name, layer in packed_layers.items():
        if any(map(is_offloaded, layer.modules())):
            raise ValueError(f"cannot dequantize the packed layer {name}: its weight is offloaded")
    dense_layers = {
        layer: create_dense_experts(layer, device)
        if isinstance(layer, PackedExperts)
        else _create_dense_layer(layer, weights, device)
        for layer in dict.fromkeys(packed_layers.values())
    }
    for name, layer in packed_layers.items():
        model.set_submodule(name, dense_layers[layer])
    return list(dense_layers.values())


@contextmanager
def dequantize_temporarily(model: nn.Module) -> Iterator[None]:
    """The dense weights are on the CPU, since they may not fit on a GPU."""
    packed_layers = _find_packed_layers(model)
    dequantize_layers(model, torch.device("cpu"))
    try:
        yield
    finally:
        for name, layer in packed_layers.items():
            model.set_submodule(name, layer)
