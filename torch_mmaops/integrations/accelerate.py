"""Lets accelerate offload packed weights to the CPU or to disk.

accelerate stores a model's `state_dict`, and before each forward looks a parameter up by its name.
A packed weight is in there as the several tensors of its saved form.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

from torch_mmaops.nn import PackedModule
from torch_mmaops.weights.saved_form import KEYS, import_state


class PackingWeightsMap(Mapping[str, Tensor]):
    """Adds each packed layer's weight to accelerate's `weights_map`, packed on each lookup."""

    def __init__(
        self, tensors: Mapping[str, Tensor], layers: dict[str, PackedModule], device: Any
    ) -> None:
        self.tensors, self.layers, self.device = tensors, layers, device

    def __getitem__(self, key: str) -> Tensor:
        parts = {}
        for name in KEYS if key in self.layers else ():
            with suppress(KeyError):
                parts[name] = self.tensors[f"{key}.{name}"]
        if not parts:
            return self.tensors[key]
        device = None if self.device is None else torch.device(self.device)
        return import_state(parts, device, self.layers[key].options)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def _initialize_hook(init_hook: Any, hook: Any, args: Any, kwargs: Any) -> Any:
    module: nn.Module = args[0] if args else kwargs["module"]
    if hook.tied_params_map:
        # Its keys are `data_ptr()`, which is 0 for every packed weight and every meta tensor.
        hook.tied_params_map.pop(0, None)
    if hook.offload and hook.weights_map is not None:
        modules = module.named_modules() if hook.place_submodules else [("", module)]
        layers = {
            f"{name}.weight".lstrip("."): x for name, x in modules if isinstance(x, PackedModule)
        }
        if layers:
            hook.weights_map = PackingWeightsMap(hook.weights_map, layers, hook.execution_device)
    return init_hook(*args, **kwargs)


def install_integration(hooks_module: Any) -> None:
    wrapt.wrap_function_wrapper(hooks_module, "AlignDevicesHook.init_hook", _initialize_hook)
