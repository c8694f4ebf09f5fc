"""The `HfQuantizer` of `MmaopsConfig`: transformers reads the checkpoint, and this packs it.

1. Before loading, the layers are selected on the meta model.
2. transformers passes each selected weight to `PackOperation`, which packs it and returns a
   placeholder. So transformers initializes, ties and dispatches an ordinary model.
3. After loading, the layers are replaced. Tied weights, which transformers must load, are packed
   only then.
"""

import copy
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import wrapt
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.modeling_utils import PreTrainedModel, load_state_dict
from transformers.quantizers import (
    AutoHfQuantizer,
    HfQuantizer,
    register_quantization_config,
    register_quantizer,
)

from torch_mmaops.checkpoints import is_quantized_key
from torch_mmaops.integrations.conversion import Converter
from torch_mmaops.integrations.experts import get_experts_layout
from torch_mmaops.integrations.layers import (
    find_convertible_layers,
    release_free_memory,
    transpose_if_conv1d,
)
from torch_mmaops.integrations.transformers.config import QUANT_METHOD, MmaopsConfig
from torch_mmaops.integrations.transformers.placeholders import create_placeholder, get_tied_keys
from torch_mmaops.integrations.transformers.saving import SavingQuantizer


def _create_prequantized_error(evidence: str) -> ValueError:
    return ValueError(
        f"MmaopsConfig quantizes a plain checkpoint, but this one is already quantized: it has "
        f"{evidence}. Load it with mmaops.from_pretrained(name_or_path)"
    )


def _describe_method(quantization_config: Any) -> str:
    return f"quant_method={dict(quantization_config).get('quant_method')!r}"


def _check_files_are_plain(checkpoint_files: list[str]) -> None:
    """Rejects the quantized checkpoints that transformers does not detect.

    It ignores an unknown quant_method and a quantize_config.json, and loads wrong weights.
    """
    for file in checkpoint_files:
        for key in filter(is_quantized_key, load_state_dict(file, map_location="meta")):
            raise _create_prequantized_error(f"the tensor {key}")
    for config_file in {Path(file).with_name("config.json") for file in checkpoint_files}:
        config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
        if quantization_config := config.get("quantization_config"):
            raise _create_prequantized_error(_describe_method(quantization_config))


class LayerNameFilter:
    """The recorded results of a `filter`. Unlike a lambda, it can be pickled with the model."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)

    def __call__(self, name: str, layer: nn.Module) -> bool:
        return name in self.names


class _Weight(NamedTuple):
    layer_name: str
    key: str  # Within the layer.
    is_head: bool


def _list_weight_keys(layer: nn.Module) -> list[str]:
    layout = get_experts_layout(layer)
    return layout.weight_keys if layout else ["weight"]


class PackOperation(ConversionOps):
    """Packs each weight as transformers loads it. It holds the state of one load."""

    def __init__(self, model: PreTrainedModel, converter: Converter) -> None:
        self.converter = converter
        self.shapes = {key: parameter.shape for key, parameter in model.named_parameters()}
        tied_keys = get_tied_keys(model)
        # transformers casts an operation's input to the model's dtype, not the layer's.
        self.weights = {
            f"{name}.{key}": _Weight(name, key, layer.is_head)
            for name, layer in converter.select_layers(model).layers.items()
            for key in _list_weight_keys(model.get_submodule(name))
            if len(layer.names) == 1
            and f"{name}.{key}" not in tied_keys
            and model.get_parameter(f"{name}.{key}").dtype == model.config.dtype
        }
        self.packed_weights: dict[str, Any] = {}
        self.packed_layers: set[str] = set()
        self.mismatched_keys: set[str] = set()
        self.missing_keys: set[str] = set()

    def is_pending(self, key: str) -> bool:
        return key in self.weights and key not in self.mismatched_keys

    def _pack_tensor(self, model: PreTrainedModel, key: str, tensor: Tensor) -> Tensor:
        if key not in self.weights:
            return tensor
        name, weight_key, is_head = self.weights[key]
        layer, converter = model.get_submodule(name), self.converter
        if tensor.shape != self.shapes[key]:  # transformers checks only unquantized parameters.
            self.mismatched_keys.add(key)
            return tensor
        try:
            if get_experts_layout(layer):
                self.packed_weights[key] = converter.pack_stacks(name, layer, weight_key, tensor)
            else:
                self.packed_weights[name] = converter.pack_weight(name, layer, tensor, is_head)
        except ValueError:  # transformers would only log it. `replace_layers` raises it again.
            return tensor
        self.packed_layers.add(name)
        release_free_memory()
        return create_placeholder(tensor.shape, tensor.dtype, tensor.device)

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        # transformers removes each key from this set as it loads it.
        self.missing_keys = kwargs["missing_keys"]
        return {
            key: self._pack_tensor(kwargs["model"], key, x[0] if isinstance(x, list) else x)
            for key, x in input_dict.items()
        }

    def replace_layers(self, model: PreTrainedModel) -> None:
        # Early 5.x releases skip their shape check whenever there is a quantizer.
        for key, parameter in model.named_parameters():
            if parameter.shape != self.shapes.get(key, parameter.shape):
                raise ValueError(
                    f"{key} must have shape {list(self.shapes[key])}, got {list(parameter.shape)}"
                )
        selection = self.converter.select_layers(model)
        for key in sorted(self.mismatched_keys | (self.missing_keys & self.weights.keys())):
            name = self.weights[key].layer_name
            selection.layers.pop(name, None)
            selection.skipped[name] = "it is newly initialized, not loaded from the checkpoint"
        for name in self.packed_layers - selection.layers.keys():
            raise ValueError(f"cannot convert {name}: {selection.skipped.get(name)}")
        self.converter.convert_layers(model, selection, packed_weights=self.packed_weights)


class MmaopsQuantizer(SavingQuantizer):
    quantization_config: MmaopsConfig

    def __init__(self, quantization_config: MmaopsConfig, **kwargs: Any) -> None:
        HfQuantizer.__init__(self, copy.copy(quantization_config), **kwargs)
        self._operation: PackOperation | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ValueError(
                f"no checkpoint format has quant_method={QUANT_METHOD!r}: remove it from the "
                f"model's config, and pass quantization_config=MmaopsConfig(...) instead"
            )
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise ValueError(
                f"MmaopsConfig does not support offloading: device_map must be the CPU only or "
                f"GPUs only, got devices {sorted(devices)}"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        _check_files_are_plain(kwargs.get("checkpoint_files") or [])
        converter = self.quantization_config.create_converter()
        if converter.filter:  # Layers are selected twice, but it is called once.
            self.quantization_config.filter = LayerNameFilter(
                name
                for layer, names in find_convertible_layers(model).items()
                for name in names
                if converter.passes_filter(name, layer)
            )
            converter = replace(converter, filter=self.quantization_config.filter)
        self._operation = PackOperation(model, converter)
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._operation is not None and self._operation.is_pending(param_name)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """Returns the bytes per element, from which `device_map="auto"` is computed."""
        if self._operation is None or not self._operation.is_pending(param_name):
            return param.element_size()
        name, key, is_head = self._operation.weights[param_name]
        layer = model.get_submodule(name)
        if layout := get_experts_layout(layer):
            matrix = next(iter(layout.split_weight(key, param).values()))
        else:
            matrix = transpose_if_conv1d(layer, param)
        encoding = self._operation.converter.get_encoding(layer.get_parameter(key).dtype, is_head)
        k = max(matrix.shape[-1], 1)
        return encoding.get_row_bytes(k) / k

    def get_quantize_ops(self) -> PackOperation | None:
        return self._operation

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        operation, self._operation = self._operation, None
        assert operation is not None
        operation.replace_layers(model)
        if operation.converter.bits is None:  # Otherwise `Trainer` would refuse to train it.
            for module in model.modules():
                vars(module).pop("is_quantized", None)
        return model


def _check_merged_configs(merge_configs: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """transformers' own error for this case recommends a config class that discards ours."""
    configs = (*args, *kwargs.values())
    if (
        isinstance(configs[-1], MmaopsConfig)
        and dict(configs[0]).get("quant_method") != QUANT_METHOD
    ):
        raise _create_prequantized_error(_describe_method(configs[0]))
    return merge_configs(*args, **kwargs)


def register_mmaops_quantizer() -> None:
    register_quantization_config(QUANT_METHOD)(MmaopsConfig)
    register_quantizer(QUANT_METHOD)(MmaopsQuantizer)
    wrapt.wrap_function_wrapper(
        AutoHfQuantizer, "merge_quantization_configs", _check_merged_configs
    )
