"""Finds modules of experts, replaces them with `PackedExperts`, and restores them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_mmaops.integrations.experts import layouts, modules
from torch_mmaops.integrations.experts.gating import find_gating
from torch_mmaops.integrations.experts.layouts import ExpertsLayout
from torch_mmaops.integrations.experts.modules import PackedExperts, get_child_name
from torch_mmaops.integrations.mixins import get_base_class, get_mixed_class
from torch_mmaops.integrations.module_state import (
    get_weight_rejection_reason,
    has_instance_forward,
    is_transformers_class,
    transfer_module_state,
)
from torch_mmaops.integrations.transformers_version import is_transformers_supported
from torch_mmaops.nn import IndexedLinear
from torch_mmaops.schedule.options import Options
from torch_mmaops.torch_internals import get_children, get_own_parameters, replace_children
from torch_mmaops.weights.packed_weight import PackedWeight

_Adapter = tuple[type[PackedExperts], Callable[[Any], ExpertsLayout]]
_REGISTRY_MODULE = "transformers.integrations.moe"
_REGISTRY_ADAPTER: _Adapter = (modules.RoutedExperts, layouts.describe_fused_gate_up)
# The classes that some release does not decorate with `use_experts_implementation`.
_ADAPTERS: dict[str, _Adapter] = {
    "AriaGroupedExpertsGemm": (
        modules.GroupedExperts,
        partial(layouts.describe_single_stack, is_transposed=True),
    ),
    "DbrxExperts": (modules.DbrxExperts, layouts.describe_dbrx),
    "InklingSharedExperts": (modules.SharedExperts, layouts.describe_separate_gate_up),
    "Llama4TextExperts": (
        modules.Llama4Experts,
        partial(layouts.describe_fused_gate_up, is_transposed=True),
    ),
    "LongcatFlashExperts": (modules.LongcatExperts, layouts.describe_fused_gate_up),
    "Step3p7Experts": _REGISTRY_ADAPTER,
    **{
        f"{model}ParallelExperts": (modules.GroupedExperts, layouts.describe_single_stack)
        for model in ("GraniteMoe", "GraniteMoeHybrid", "GraniteMoeShared", "JetMoe")
    },
}


def _find_adapter(module: nn.Module) -> _Adapter | None:
    if getattr(type(module).forward, "__globals__", {}).get("__name__") == _REGISTRY_MODULE:
        return _REGISTRY_ADAPTER
    name = type(module).__name__
    # In other releases, a class of the same name may have another signature.
    is_known = name in _ADAPTERS and is_transformers_class(module, name)
    return _ADAPTERS[name] if is_known and is_transformers_supported() else None


def get_experts_layout(module: nn.Module) -> Any:
    """Returns the `ExpertsLayout` of dense or packed experts, and None for any other module."""
    if isinstance(module, PackedExperts):
        return module._layout
    adapter = _find_adapter(module)
    try:
        return adapter and adapter[1](module)
    except (AttributeError, KeyError, TypeError):  # Another quantizer has replaced its parameters.
        return None


def find_experts_modules(model: nn.Module) -> dict[Any, list[str]]:
    """Returns the qualified names of each module that has a layout."""
    found: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if get_experts_layout(module) is not None:
            found.setdefault(module, []).append(name)
    return found


def get_experts_rejection_reason(module: Any) -> str | None:
    """Returns why `replace_experts` cannot replace `module`, or None if it can."""
    if has_instance_forward(module):
        return f"this {type(module).__name__} overrides forward"
    if isinstance(module, PackedExperts):
        weights = [(layer, layer.weight) for layer in module.get_layers().values()]
    else:
        keys = get_experts_layout(module).weight_keys
        owners = [module.get_submodule(key.rpartition(".")[0]) for key in keys]
        weights = list(zip(owners, map(module.get_parameter, keys), strict=True))
    return next(filter(None, (get_weight_rejection_reason(*x) for x in weights)), None)


def _copy_module(module: Any, module_type: type, changes: Mapping[str, Tensor | None]) -> Any:
    """Returns a shallow copy, with the parameters in `changes` set, or removed if None."""
    copy: Any = object.__new__(module_type)
    parameters, children = dict(get_own_parameters(module)), dict(get_children(module))
    for key, parameter in changes.items():
        child_name, _, name = key.rpartition(".")
        if child_name:
            child = children[child_name]
            children[child_name] = _copy_module(child, type(child), {name: parameter})
        elif parameter is None:
            del parameters[name]
        else:
            parameters[name] = parameter
    transfer_module_state(module, copy, parameters)
    replace_children(copy, children)
    return copy


def _create_packed_experts(
    module: Any, stacks: Mapping[str, PackedWeight], options: Options | None
) -> PackedExperts:
    layout = get_experts_layout(module)
    if isinstance(module, PackedExperts):
        packed = _copy_module(module, type(module), {})
        old = {role: (x.weight.dtype, x.bias) for role, x in module.get_layers().items()}
    else:
        adapter: Any = _find_adapter(module)
        packed_class = get_mixed_class(adapter[0], module.__class__)
        packed = _copy_module(module, packed_class, dict.fromkeys(layout.shapes))
        has_norm = vars(module).get("has_post_expert_norm")
        vars(packed).update(_layout=layout, _gating=None if has_norm else find_gating(module))
        old = {}
        for role, projection in layout.projections.items():
            bias = projection.bias_key and module.get_parameter(projection.bias_key)
            if bias is not None:
                values = projection.view_bias(bias.detach()).contiguous()
                bias = nn.Parameter(values, bias.requires_grad)
            old[role] = module.get_parameter(projection.weight_key).dtype, bias
    for role, (dtype, bias) in old.items():
        stack: Any = stacks[role]
        if stack.bits:  # A cast would copy the buffer.
            stack = PackedWeight(stack.buffer, stack.spec, dtype)
        layer = IndexedLinear(stack.to(dtype), bias, options).train(module.training)
        packed.add_module(get_child_name(role), layer)
    return packed


def replace_experts(
    model: nn.Module, names: list[str], stacks: Mapping[str, PackedWeight], options: Options | None
) -> nn.Module:
    """Sets one `PackedExperts`, with `stacks` by role and the old biases, at all of `names`.

    Returns `model`, or the replacement if it is the root.
    """
    module = model.get_submodule(names[0])
    expected = {role: list(x.shape) for role, x in get_experts_layout(module).projections.items()}
    if (actual := {role: list(stack.shape) for role, stack in stacks.items()}) != expected:
        raise ValueError(f"the stacks of {names[0]} must have shapes {expected}, got {actual}")
    replacement = _create_packed_experts(module, stacks, options)
    for name in filter(None, names):
        parent: Any = model.get_submodule(name.rpartition(".")[0])
        model.set_submodule(name, replacement)
        if is_transformers_class(parent, "Llama4TextMoe"):
            parent.__class__ = get_mixed_class(modules.Llama4Block, parent.__class__)
    return model if names[0] else replacement


def create_dense_experts(module: PackedExperts, device: torch.device | None) -> nn.Module:
    """The inverse of `replace_experts`. The weights stay frozen."""
    weights = {k: nn.Parameter(x, False) for k, x in module.get_dense_weights(device).items()}
    layers = module.get_layers()
    is_bias_trained = any(x.bias is not None and x.bias.requires_grad for x in layers.values())
    biases = {k: nn.Parameter(x, is_bias_trained) for k, x in module.get_dense_biases().items()}
    parameters = {key: (weights | biases)[key] for key in module._layout.shapes}
    dense = _copy_module(module, get_base_class(module), parameters)
    for name in ("_layout", "_gating", *map(get_child_name, layers)):
        delattr(dense, name)
    return dense
