"""Makes other libraries save a converted model as the dense model with the same values.

They write a model's `state_dict`, and load it into a new, dense model, which would ignore the
tensors of a packed weight and keep its random initialization.
"""

from typing import Any

import wrapt
from torch import nn

from torch_mmaops.integrations.layers import dequantize_temporarily
from torch_mmaops.torch_internals import get_own_parameters
from torch_mmaops.weights.packed_weight import PackedWeight

# transformers saves packed layers in a public format, and peft saves only adapters.
_EXCLUDED_PACKAGES = ("transformers", "peft")


def _check_ties(model: nn.Module) -> None:
    """Only transformers' config can state that a head is no longer tied."""
    if "hf_quantizer" in vars(model):
        return
    for name, layer in model.named_children():
        weight = get_own_parameters(layer).get("weight")
        if isinstance(weight, PackedWeight) and weight.bits and weight.tied_parameter is not None:
            raise ValueError(
                f"cannot save the quantized layer {name}, which would load tied to a weight with "
                f"other values: convert with head_bits=None or a filter, or save the state_dict"
            )
        _check_ties(layer)


def _save_dequantized(save: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    # A pipeline is not a module, but its components are.
    components = [instance] if isinstance(instance, nn.Module) else vars(instance).values()
    model = nn.ModuleList(x for x in components if isinstance(x, nn.Module))
    _check_ties(model)
    with dequantize_temporarily(model):
        return save(*args, **kwargs)


def wrap_save_method(owner: type, name: str) -> None:
    """Wraps the method once, in the class that defines it."""
    defining_class = next(base for base in owner.__mro__ if name in vars(base))
    method = vars(defining_class)[name]
    if not isinstance(method, wrapt.FunctionWrapper | classmethod | staticmethod):
        wrapt.wrap_function_wrapper(defining_class, name, _save_dequantized)


def wrap_save_methods(model: nn.Module) -> None:
    """Covers the libraries that have no import hook, by the conventional name of their method."""
    for module_type in {type(module) for module in model.modules()}:
        packages = {base.__module__.partition(".")[0] for base in module_type.__mro__}
        has_method = callable(getattr(module_type, "save_pretrained", None))
        if has_method and packages.isdisjoint(_EXCLUDED_PACKAGES):
            wrap_save_method(module_type, "save_pretrained")
