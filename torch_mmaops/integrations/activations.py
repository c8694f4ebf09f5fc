"""Recognizes the activation modules that a kernel's epilogue computes."""

from functools import partial
from typing import Any

from torch import nn
from torch.nn import functional

_GELU_BY_APPROXIMATION = {"none": "gelu", "tanh": "gelu_tanh"}
_ACTIVATIONS_BY_TYPE: dict[type, str] = {nn.SiLU: "silu", nn.ReLU: "relu"}
_ACTIVATIONS_BY_CLASS_NAME = {"SiLUActivation": "silu", "NewGELUActivation": "gelu_tanh"}


def _get_transformers_activation(module: Any) -> str | None:
    class_name = type(module).__name__
    if class_name not in ("GELUActivation", "GELUTanh"):
        return _ACTIVATIONS_BY_CLASS_NAME.get(class_name)
    function, keywords = getattr(module, "act", None), {}  # Their forward calls `act`.
    if isinstance(function, partial) and not function.args:
        keywords, function = function.keywords, function.func
    if function is not functional.gelu:
        return None
    return _GELU_BY_APPROXIMATION.get(keywords.get("approximate", "none"))


def get_module_activation(module: Any) -> str | None:
    """Returns the epilogue activation that `module` computes, if any."""
    if type(module).__module__ == "transformers.activations":
        return _get_transformers_activation(module)
    if type(module) is nn.GELU:
        return _GELU_BY_APPROXIMATION.get(module.approximate)
    return _ACTIVATIONS_BY_TYPE.get(type(module))
