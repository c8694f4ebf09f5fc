"""Loads a quantized checkpoint: packs each layer, embedding and stack of experts exactly."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torch_mmaops.checkpoints.base import Reader
from torch_mmaops.checkpoints.regrouping import convert_to_scheme, find_common_scheme
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.integrations.conversion import finalize_model
from torch_mmaops.integrations.embedding import replace_embedding
from torch_mmaops.integrations.experts import replace_experts
from torch_mmaops.integrations.layers import find_linear_layers, release_free_memory, replace_layer
from torch_mmaops.integrations.transformers.scaled_activation import (
    apply_activation_scales,
    read_activation_scales,
)
from torch_mmaops.integrations.transformers.stored_experts import StoredExperts
from torch_mmaops.integrations.transformers.tensor_loader import (
    TensorLoader,
    check_no_unexpected_keys,
)
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.schedule.options import Options
from torch_mmaops.weights.packed_weight import PackedWeight, create_parameter
from torch_mmaops.weights.packers import pack, pack_quantized


@dataclass
class _Packer:
    loader: TensorLoader
    reader: Reader
    device: torch.device
    options: Options | None

    def pack_weight(self, name: str, weight: Unpacked) -> PackedWeight:
        weight = weight.to(self.device)
        try:
            return pack_quantized(
                weight.values,
                **weight.parameters,
                bits=weight.bits,
                group_size=weight.group_size,
                g_idx=weight.g_idx,
                encoding=weight.family,
                options=self.options,
            )
        except ValueError as error:
            raise ValueError(f"cannot load {name}: {error}") from None

    def pack_layer(self, layer: StoredLayer) -> PackedWeight:
        weight = self.pack_weight(layer.name, self.reader.read_layer(layer))
        for key in layer.read_keys:
            del self.loader.tensors[key]
        return weight

    def pack_stack(
        self, experts: StoredExperts, role: str, layers: dict[str, StoredLayer]
    ) -> PackedWeight:
        """Tools choose a width and a group size for each expert, so those are unified."""
        names, weights = experts.list_layer_names(role), []
        for name in names:
            if name in layers:
                weights.append(self.pack_layer(layers[name]))
            else:
                shape = experts.layout.projections[role].shape[1:]
                dense = experts.pop_dense_tensor(f"{name}.weight", shape)()
                weights.append(pack(dense.to(self.device), options=self.options))
        schemes = [(x.bits, x.group_size) for x in weights if x.bits]
        if len(schemes) == len(weights) and len(set(schemes)) > 1:
            scheme = find_common_scheme(schemes)
            for index, name in enumerate(names):
                unified = convert_to_scheme(weights[index].unpack(), *scheme)
                weights[index] = self.pack_weight(name, unified)
        try:
            return PackedWeight.stack(weights)
        except ValueError as error:
            raise ValueError(f"cannot load {names[0]} to {names[-1]}: {error}") from None


def _replace_placeholders(
    model: Any, weights: dict[str, PackedWeight], options: Options | None
) -> None:
    """A layer that transformers has tied to a quantized embedding shares its packed weight."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = {
        name: create_parameter(PackedWeight(x.buffer, x.spec, modules[name].weight.dtype))
        for name, x in weights.items()
    }
    embeddings = {name: x for name, x in modules.items() if isinstance(x, nn.Embedding)}
    tied = {id(x.weight): parameters[name] for name, x in embeddings.items() if name in parameters}
    layers = [(layer, [name]) for name, layer in embeddings.items()]
    for layer, names in [*find_linear_layers(model).items(), *layers]:
        weight = parameters.get(names[0], tied.get(id(layer.weight)))
        if weight is not None:
            replace = replace_embedding if isinstance(layer, nn.Embedding) else replace_layer
            replace(model, names, weight, options)


def load_quantized_model(
    loader: TensorLoader, reader: Reader, device: torch.device, options: Options | None
) -> Any:
    layers, expert_layers = loader.find_quantized_layers(reader), dict[str, StoredLayer]()
    for experts in loader.quantized_experts:
        expert_layers |= experts.find_quantized_layers(reader)
    if not layers and not expert_layers:
        raise ValueError(
            f"the checkpoint has a quantization config, but no {reader.marker_suffixes[0]} tensor"
        )
    reader.inspect_layers([*layers, *expert_layers.values()], loader.checkpoint.metadata)
    packer, weights, stacks = _Packer(loader, reader, device, options), {}, {}
    deferred = {f"{layer.model_name}.weight": f"{layer.name}.weight" for layer in layers}
    # Heads are the largest layers, so they are read while nothing else is in memory.
    for name, stored_name in loader.find_dequantized_heads().items():
        if (head := loader.read_dequantized_head(name, stored_name)) is not None:
            weights[name] = packer.pack_weight(stored_name, head)
            deferred[f"{name}.weight"] = f"{stored_name}.weight"
        del head
    for layer in sorted(layers, key=lambda layer: -layer.n * layer.k):
        weights[layer.model_name] = packer.pack_layer(layer)
        release_free_memory()
    for experts in loader.quantized_experts:
        roles = experts.layout.projections
        stacks[experts.model_name] = {
            x: packer.pack_stack(experts, x, expert_layers) for x in roles
        }
        deferred |= loader.defer_experts(experts)
        release_free_memory()
    activation_scales = read_activation_scales(loader) if reader.has_activation_scales else {}

    model = loader.build_model(deferred)
    check_no_unexpected_keys(loader.tensors)
    apply_activation_scales(model, activation_scales)
    _replace_placeholders(model, weights, options)
    for name, module_stacks in stacks.items():
        replace_experts(model, loader.experts_names[name], module_stacks, options)
    finalize_model(model)
    return model
