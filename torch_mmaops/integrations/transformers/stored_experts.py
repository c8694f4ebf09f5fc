"""A mixture's experts in a checkpoint, which stores each as linear layers.

Their names are `{module}.{index}.{projection}`. transformers holds them as stacked parameters.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from torch_mmaops.checkpoints.base import Reader
from torch_mmaops.checkpoints.stored_layer import StoredLayer, StoredTensor
from torch_mmaops.integrations.experts import ExpertsLayout
from torch_mmaops.integrations.transformers.name_map import NameMap

PROJECTION_NAMES = {
    "gate": ("gate_proj", "w1", "fc1"),
    "up": ("up_proj", "w3", "fc3"),
    "down": ("down_proj", "w2", "fc2"),
}
_ROLES = {name: role for role, names in PROJECTION_NAMES.items() for name in names}
EXPERT_KEY = re.compile(rf"(?P<module>.+)\.(?P<index>\d+)\.(?P<name>{'|'.join(_ROLES)})\..+")


@dataclass
class StoredExperts:
    """The layers of one module of experts."""

    name: str  # In the checkpoint.
    model_name: str
    stack_prefix: (
        str  # One of those two names, from which transformers' renamings give the model's.
    )
    layout: ExpertsLayout
    tensors: dict[str, StoredTensor]  # All of the checkpoint's unread ones.
    projection_names: dict[str, str] = field(default_factory=dict)  # By role.
    keys: list[str] = field(default_factory=list)

    def list_layer_names(self, role: str) -> list[str]:
        projection = self.projection_names.get(role, PROJECTION_NAMES[role][0])
        return [f"{self.name}.{index}.{projection}" for index in range(self.layout.expert_count)]

    def find_quantized_layers(self, reader: Reader) -> dict[str, StoredLayer]:
        """Returns them by their names in the checkpoint."""
        layers, quantized_names = {}, set(map(reader.get_layer_name, self.keys))
        for role, projection in self.layout.projections.items():
            _, n, k = projection.shape
            for name in filter(quantized_names.__contains__, self.list_layer_names(role)):
                model_name = self.model_name + name.removeprefix(self.name)
                layers[name] = StoredLayer(name, model_name, ("Linear",), n, k, self.tensors)
        return layers

    def pop_dense_tensor(self, key: str, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        """Checks the tensor's shape, and returns what reads it."""
        if (stored := self.tensors.pop(key, None)) is None:
            raise ValueError(f"the checkpoint is missing {key}")
        if stored.shape != list(shape):
            raise ValueError(f"{stored.location} must have shape {list(shape)}, got {stored.shape}")
        return stored.read_float

    def merge_dense_tensors(self, suffix: str) -> None:
        """Replaces each expert's `weight` or `bias` by the module's parameters, unread."""
        readers: dict[str, dict[str, list[Callable[[], Tensor]]]] = {}
        for role, projection in self.layout.projections.items():
            key = projection.weight_key if suffix == "weight" else projection.bias_key
            if key is not None and f"{self.stack_prefix}.{key}" not in self.tensors:
                shape = projection.shape[1:] if suffix == "weight" else projection.shape[1:2]
                keys = (f"{name}.{suffix}" for name in self.list_layer_names(role))
                readers.setdefault(key, {})[role] = [self.pop_dense_tensor(x, shape) for x in keys]
        for key, readers_by_role in readers.items():
            read = partial(_read_merged_tensor, self.layout, key, readers_by_role)
            full_key = f"{self.stack_prefix}.{key}"
            self.tensors[full_key] = StoredTensor(full_key, list(self.layout.shapes[key]), read)

    def list_unread_keys(self) -> Iterator[str]:
        return (key for key in self.keys if key in self.tensors)


def _read_merged_tensor(
    layout: ExpertsLayout, key: str, readers: dict[str, list[Callable[[], Tensor]]]
) -> Tensor:
    stacks = {role: torch.stack([read() for read in x]) for role, x in readers.items()}
    return layout.merge_projections(stacks)[key]


def find_stored_experts(
    tensors: dict[str, StoredTensor],
    layouts: dict[str, ExpertsLayout],
    names: NameMap,
) -> list[StoredExperts]:
    modules: dict[str, StoredExperts | None] = {}
    for match in filter(None, map(EXPERT_KEY.fullmatch, tensors)):
        if (name := match["module"]) not in modules:
            model_name, is_renamed = names.get_module_name(name, f"0.{match['name']}.weight")
            layout, prefix = layouts.get(model_name), name if is_renamed else model_name
            modules[name] = (
                StoredExperts(name, model_name, prefix, layout, tensors) if layout else None
            )
        if experts := modules[name]:
            experts.projection_names.setdefault(_ROLES[match["name"]], match["name"])
            experts.keys.append(match[0])
    return list(filter(None, modules.values()))


def _transpose_stack(stored: StoredTensor) -> StoredTensor:
    expert_count, rows, columns = stored.shape
    return StoredTensor(stored.location, [expert_count, columns, rows], lambda: stored.read().mT)


def find_dense_stacks(
    tensors: dict[str, StoredTensor], layouts: dict[str, ExpertsLayout], names: NameMap
) -> dict[str, str]:
    """Returns the stored key of each stack that needs no converter. transformers loads the rest."""
    keys = {f"{name}.{key}" for name, layout in layouts.items() for key in layout.weight_keys}
    stacks = {}
    for stored_key, stored in list(tensors.items()):
        key = names.get_model_key(stored_key)
        if key is None and len(stored.shape) == 3:
            module_name, _, name = stored_key.rpartition(".")
            key = f"{names.get_module_name(module_name, name)[0]}.{name}"
            if key not in keys or not names.is_transposed_if_needed(key):
                continue
            if stored.shape != list(names.expected_state[key].shape):
                tensors[stored_key] = _transpose_stack(stored)
        if key in keys:
            stacks[key] = stored_key
    return stacks
