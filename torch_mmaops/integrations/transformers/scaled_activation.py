"""AWQ's activation scales, as in Falcon and BLOOM, whose MLPs have no gate to fold them into."""

from typing import Any

from torch import Tensor, nn

from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.integrations.transformers.tensor_loader import TensorLoader


class ScaledActivation(nn.Module):
    """Divides an activation's output by the `scales` that multiply the next layer's columns."""

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        return (self.act(x) / self.scales).to(x.dtype)


def read_activation_scales(loader: TensorLoader) -> dict[str, Tensor]:
    """Removes them from the unread tensors, and returns them by the activation's name."""
    scales_by_name = {}
    for key in [key for key in loader.tensors if key.endswith(".scales")]:
        name, _ = loader.names.get_module_name(key.removesuffix(".scales"), "scales")
        module = loader.modules.get(name)
        if module is None or [*module.children(), *module.parameters()]:  # Not an activation.
            continue
        stored = loader.tensors.pop(key)
        siblings = loader.modules[name.rpartition(".")[0]].children()
        shapes = [[x.in_features] for x in siblings if isinstance(x, nn.Linear)]
        scales = stored.read()
        is_valid = stored.shape in shapes and scales.dtype in FLOAT_DTYPES
        if not is_valid or not scales.isfinite().all() or not scales.all():
            raise ValueError(
                f"{stored.location} must have one finite, nonzero float for each input of the "
                f"next layer, got {scales.dtype} of shape {stored.shape}"
            )
        if (scales != 1).any():
            scales_by_name[name] = scales
    return scales_by_name


def apply_activation_scales(model: Any, scales_by_name: dict[str, Tensor]) -> None:
    for name, scales in scales_by_name.items():
        activation = ScaledActivation(model.get_submodule(name), scales)
        model.set_submodule(name, activation.train(model.training))
