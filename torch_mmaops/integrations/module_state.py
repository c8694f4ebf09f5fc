"""Whether a module can be replaced, and how its replacement takes its state."""

from typing import Any

from torch import Tensor, nn

from torch_mmaops.common import FLOAT_DTYPES, get_dtype_name
from torch_mmaops.torch_internals import copy_module_state
from torch_mmaops.weights.packed_weight import PackedWeight

_ACCELERATE_ATTRIBUTES = ("_hf_hook", "_old_forward", "forward")


def is_transformers_class(module: nn.Module, *class_names: str) -> bool:
    """Matches by name, because `convert` does not depend on transformers."""
    module_type = type(module)
    return module_type.__name__ in class_names and module_type.__module__.startswith(
        "transformers."
    )


def has_instance_forward(module: nn.Module) -> bool:
    """accelerate's does not count, since `transfer_module_state` recreates it."""
    return "forward" in vars(module) and vars(module).get("_hf_hook") is None


def is_offloaded(module: nn.Module) -> bool:
    return getattr(vars(module).get("_hf_hook"), "offload", False)


def get_weight_rejection_reason(module: nn.Module, weight: Tensor) -> str | None:
    if is_offloaded(module):
        return "its weight is offloaded"
    if type(weight) not in (nn.Parameter, PackedWeight):
        return f"its weight is a {type(weight).__name__}"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {get_dtype_name(weight.dtype)}"
    return None


def transfer_module_state(source: Any, target: nn.Module, parameters: dict[str, Any]) -> None:
    """Gives `target` these parameters, and the children, hooks, mode and attributes of `source`."""
    copy_module_state(source, target, parameters)
    if accelerate_hook := vars(source).get("_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        for name in _ACCELERATE_ATTRIBUTES:  # They are bound to `source`.
            del vars(target)[name]
        add_hook_to_module(target, accelerate_hook)
