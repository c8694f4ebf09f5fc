"""Gives peft dense layers where it trains, or adds to, their own parameters."""

import warnings
from types import ModuleType
from typing import Any

import wrapt
from torch import nn

from torch_mmaops.integrations.experts import (
    PackedExperts,
    create_dense_experts,
    find_experts_modules,
    get_experts_layout,
)
from torch_mmaops.integrations.layers import dequantize_layers


def _dequantize_copies(update: Any, wrapper: Any, args: Any, kwargs: Any) -> None:
    """peft trains and saves a copy of each of `modules_to_save`."""
    update(*args, **kwargs)
    dequantize_layers(wrapper.modules_to_save)


def _is_targeted(experts: PackedExperts, name: str, targets: set[str]) -> bool:
    keys = (f".{name}.{key}" for key in get_experts_layout(experts).shapes)
    return any(key.endswith(f".{target}") for key in keys for target in targets)


def _dequantize_targeted_experts(inject: Any, tuner: Any, args: Any, kwargs: Any) -> Any:
    """peft would skip the `target_parameters` that it cannot find, and their saved adapters."""
    arguments = dict(zip(("peft_config", "model"), args, strict=False)) | kwargs
    model: nn.Module = arguments["model"]
    targets = set(arguments["peft_config"].target_parameters)
    targeted = [
        names
        for experts, names in find_experts_modules(model).items()
        if isinstance(experts, PackedExperts) and _is_targeted(experts, names[0], targets)
    ]
    if targeted:
        warnings.warn(
            f"peft adapts the experts' {', '.join(sorted(targets))} in dense form, so "
            f"{len(targeted)} modules of experts are dequantized; to keep them packed, leave them "
            f"out of target_modules and target_parameters",
            stacklevel=2,
        )
    for names in targeted:
        packed: Any = model.get_submodule(names[0])
        dense = create_dense_experts(packed, None)
        for name in names:
            model.set_submodule(name, dense)
    return inject(*args, **kwargs)


def install_integration(peft: ModuleType) -> None:
    wrapt.wrap_function_wrapper(peft.utils.other, "ModulesToSaveWrapper.update", _dequantize_copies)
    tuner_class = peft.tuners.tuners_utils.BaseTuner
    if hasattr(tuner_class, "_inject_parameters"):  # From peft 0.17.
        wrapt.wrap_function_wrapper(tuner_class, "_inject_parameters", _dequantize_targeted_experts)
