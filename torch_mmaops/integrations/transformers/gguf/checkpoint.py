"""`GgufCheckpoint`: a GGUF file, or the files of a split model."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from torch_mmaops.checkpoints.gguf import blocks, container
from torch_mmaops.checkpoints.gguf.container import GgufTensor
from torch_mmaops.checkpoints.settings import Entry
from torch_mmaops.checkpoints.stored_layer import StoredTensor
from torch_mmaops.integrations.experts import find_experts_modules, get_experts_layout
from torch_mmaops.integrations.layers import is_conv1d
from torch_mmaops.integrations.transformers.arguments import LoadArguments
from torch_mmaops.integrations.transformers.files import Checkpoint
from torch_mmaops.integrations.transformers.gguf import tensors
from torch_mmaops.integrations.transformers.gguf.config import derive_config, get_architecture
from torch_mmaops.integrations.transformers.repository import Repository


def _read_transformed(tensor: GgufTensor, transforms: Sequence[tensors.Transform]) -> Tensor:
    values = blocks.read_tensor(tensor)
    for transform in transforms:
        values = transform(values)
    return values.contiguous()


def _describe_unchanged(tensor: GgufTensor) -> StoredTensor:
    return StoredTensor(str(tensor), tensor.shape, partial(blocks.read_tensor, tensor))


class GgufCheckpoint(Checkpoint):
    def __init__(self, repository: Repository, arguments: LoadArguments) -> None:
        super().__init__(repository, arguments)
        for name in ("variant", "use_safetensors"):
            if getattr(arguments, name):
                raise ValueError(f"{name} cannot be combined with gguf_file")
        if arguments.config is not None and not hasattr(arguments.config, "to_dict"):
            raise ValueError(f"with gguf_file, config must be an object, got {arguments.config!r}")
        filenames = container.list_split_filenames(os.fspath(arguments.gguf_file or ""))
        paths = list(map(self._resolve_file, filenames))
        self.file, self.header = paths[0], container.read_split_headers(paths)
        self.architecture = get_architecture(self.header, self.file)
        for tensor in self.header.tensors:
            blocks.check_tensor_type(tensor)
        self.default_dtype = "float32"

    def _resolve_file(self, filename: str) -> str:
        path = filename if os.path.isabs(filename) else self.repository.resolve_file(filename)
        if path is None or not os.path.isfile(path):
            raise ValueError(f"{self.repository.name} is missing the gguf_file {filename}")
        return path

    def read_config(self) -> Entry:
        return Entry(self.file, "", derive_config(self.header, self.file))

    def create_config(self, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        values = self.read_config().value
        if values["model_type"] not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"general.architecture={self.architecture!r} needs a newer transformers"
            )
        config_class: Any = transformers.CONFIG_MAPPING[values["model_type"]]
        return config_class.from_dict(values, return_unused_kwargs=True, **overrides)

    def open_weights(self, config: Any, config_file: str) -> None:
        vars(config).pop("quantization_config", None)
        self.unread_tensors |= {x.name: _describe_unchanged(x) for x in self.header.tensors}

    def _describe_tensor(self, tensor: GgufTensor, key: str, model: Any) -> StoredTensor:
        """A dense tensor is read in the module's shape, and a quantized one as rows of bytes."""
        arguments = self.architecture, tensor.name, model.config
        shape, transforms = tensor.shape, [tensors.get_row_transform(*arguments)]
        if tensor.type_name in blocks.DENSE_DTYPES and len(shape) == 2:
            module = model.get_submodule(key.rpartition(".")[0])
            if column_transform := tensors.get_column_transform(*arguments):
                transforms.append(column_transform)
            if is_conv1d(module):
                shape, transforms = shape[::-1], [Tensor.t]
            elif isinstance(module, nn.Conv1d):  # Depthwise, and stored without its axis of size 1.
                shape = [shape[0], 1, shape[1]]
                transforms.append(partial(Tensor.unsqueeze, dim=1))
        elif tensor.name.endswith("_shexp.weight") and len(shape) == 1:  # A matrix of one row.
            shape, transforms = [1, *shape], [torch.atleast_2d]
        return StoredTensor(str(tensor), shape, partial(_read_transformed, tensor, transforms))

    def rename_tensors(self, meta_model: Any) -> None:
        keys, quantized_tensors = (
            tensors.map_tensor_names(self.architecture, meta_model),
            dict[str, Any](),
        )
        layouts = {
            x[0]: get_experts_layout(module)
            for module, x in find_experts_modules(meta_model).items()
        }
        self.unread_tensors.clear()
        for tensor in self.header.tensors:
            arguments = self.architecture, tensor.name, meta_model.config
            if parts := tensors.split_experts(tensor, layouts):
                self.unread_tensors |= {key: _describe_unchanged(x) for key, x in parts.items()}
            elif (key := keys.get(tensor.name)) is not None:
                parts, self.unread_tensors[key] = (
                    {key: tensor},
                    self._describe_tensor(tensor, key, meta_model),
                )
            elif not tensors.is_unused_tensor(*arguments):
                raise ValueError(f"{type(meta_model).__name__} has no parameter for {tensor}")
            if parts and tensor.type_name not in blocks.DENSE_DTYPES:
                transform = tensors.get_column_transform(*arguments)
                quantized_tensors |= {key: (part, transform) for key, part in parts.items()}
        self.reader = blocks.GgufReader(quantized_tensors) if quantized_tensors else None
