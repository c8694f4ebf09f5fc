"""Loads a checkpoint into a transformers model without materializing the dense model.

transformers constructs the model and loads the dense tensors, with a placeholder for each weight
that is to be packed. Those deferred layers are read and packed one at a time, and then replaced.
"""

import copy
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_mmaops.checkpoints.gptq import GptqReader
from torch_mmaops.checkpoints.settings import Entry, Settings
from torch_mmaops.common import FLOAT_DTYPES, check_choice
from torch_mmaops.integrations.conversion import Converter
from torch_mmaops.integrations.transformers.adapters import find_adapter, load_adapter
from torch_mmaops.integrations.transformers.arguments import (
    IMPLEMENTATION_KEYS,
    LoadArguments,
    parse_arguments,
    resolve_device,
)
from torch_mmaops.integrations.transformers.files import Checkpoint, TransformersCheckpoint
from torch_mmaops.integrations.transformers.model_class import (
    check_module_counts,
    create_meta_model,
)
from torch_mmaops.integrations.transformers.placeholders import is_placeholder
from torch_mmaops.integrations.transformers.quantized_loading import load_quantized_model
from torch_mmaops.integrations.transformers.repository import Repository, attribute_errors_to
from torch_mmaops.integrations.transformers.tensor_loader import (
    TensorLoader,
    check_no_missing_keys,
)

# Layers may share their tensors, as ALBERT's do, so a count up to the first is always accepted.
# The second applies until the checkpoint's tensors are counted.
_MIN_MODULE_COUNT_LIMIT, _MAX_MODULE_COUNT = 1024, 100_000


def _create_checkpoint(repository: Repository, arguments: LoadArguments) -> Checkpoint:
    if arguments.gguf_file is None:
        return TransformersCheckpoint(repository, arguments)
    from torch_mmaops.integrations.transformers.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(repository, arguments)


def _resolve_dtype(config: Any, checkpoint: Checkpoint) -> torch.dtype:
    requested = checkpoint.arguments.dtype
    if requested in (None, "auto"):
        tensors = checkpoint.unread_tensors
        stored = (x.read().dtype for key, x in tensors.items() if key.endswith(".weight"))
        requested = config.dtype or checkpoint.default_dtype
        requested = requested or next((x for x in stored if x in FLOAT_DTYPES), torch.float32)
    dtype: Any = getattr(torch, requested, requested) if isinstance(requested, str) else requested
    check_choice("dtype", dtype, FLOAT_DTYPES)
    return dtype


def _load_config(checkpoint: Checkpoint, stored: Entry) -> tuple[Any, dict[str, Any]]:
    """Returns the config, and the arguments that remain for the model's constructor."""
    arguments = checkpoint.arguments
    if hasattr(arguments.config, "to_dict"):
        return copy.deepcopy(arguments.config), arguments.overrides
    check_module_counts(
        stored._replace(value=stored.value | arguments.overrides), _MAX_MODULE_COUNT
    )
    settings = Settings(stored)
    for key in ("dtype", "torch_dtype"):
        if (name := settings.get_string(key)) and not isinstance(
            getattr(torch, name, 0), torch.dtype
        ):
            raise ValueError(f"{settings.get_entry(key)} must name a dtype, got {name!r}")
    for key in ("auto_map", "quantization_config"):
        settings.get_members(key)
    settings.get_string("model_type")
    with attribute_errors_to(stored.file):
        return checkpoint.create_config(arguments.overrides)


def _open_checkpoint(checkpoint: Checkpoint) -> TensorLoader:
    arguments, stored = checkpoint.arguments, checkpoint.read_config()
    config, model_kwargs = _load_config(checkpoint, stored)
    if getattr(config, "fusion_config", None):
        raise ValueError(f"fusion_config in {stored.file} is not supported: it replaces layers")
    for key in (
        arguments.forwarded.keys() & IMPLEMENTATION_KEYS
    ):  # The stored one may be absent here.
        setattr(config, f"_{key}", arguments.forwarded[key])
    checkpoint.open_weights(config, stored.file)
    if arguments.checkpoint_format and not isinstance(checkpoint.reader, GptqReader):
        raise ValueError("checkpoint_format applies only to a GPTQ checkpoint")
    limit = max(len(checkpoint.unread_tensors), _MIN_MODULE_COUNT_LIMIT)
    check_module_counts(stored._replace(value=config.to_dict()), limit)

    meta_model = create_meta_model(
        config, stored.file, model_kwargs, checkpoint.repository, arguments
    )
    checkpoint.rename_tensors(meta_model)
    saved_classes = [entry.value for entry in Settings(stored).get_strings("architectures")]
    is_class_requested = arguments.model_class or list(config.architectures or ()) != saved_classes
    has_new_head = bool(is_class_requested) and type(meta_model).__name__ not in saved_classes
    load_kwargs = {
        # An auto class may choose the text model of a multimodal config.
        "config": config if type(config) is type(meta_model.config) else config.get_text_config(),
        "dtype": _resolve_dtype(config, checkpoint),
        "ignore_mismatched_sizes": arguments.ignore_mismatched_sizes,
    }
    load_kwargs |= arguments.forwarded | model_kwargs
    return TensorLoader(checkpoint, meta_model, load_kwargs, has_new_head)


def _load_plain_model(loader: TensorLoader, converter: Converter, device: torch.device) -> Any:
    deferred = loader.find_plain_weights()
    model = loader.build_model(deferred)

    def read_weight(key: str) -> Tensor:
        return loader.read_dense_tensor(deferred[key]).to(device, model.get_parameter(key).dtype)

    selection = converter.select_layers(model)
    for name in loader.list_initialized_layers():
        if selection.layers.pop(name, None):
            selection.skipped[name] = "it is newly initialized, not loaded from the checkpoint"
    # A linear layer's is keyed by the module's name, and a stack's by the parameter's.
    weight_loaders = {key: partial(read_weight, key) for key in deferred}
    weight_loaders |= {key.removesuffix(".weight"): x for key, x in weight_loaders.items()}
    converter.convert_layers(model, selection, weight_loaders=weight_loaders)
    for key in [key for key, stored_key in deferred.items() if stored_key in loader.tensors]:
        module_name, _, name = key.rpartition(".")
        setattr(model.get_submodule(module_name), name, nn.Parameter(read_weight(key)))
    return model


def load_model(name: str, converter: Converter, device: Any, kwargs: dict[str, Any]) -> Any:
    device = resolve_device(device, kwargs.pop("device_map", None))
    arguments = parse_arguments(kwargs)
    if Path(name).is_file():
        if arguments.gguf_file is not None or not name.endswith(".gguf"):
            raise ValueError(f"name_or_path must be a directory or a GGUF file, got {name}")
        name, arguments.gguf_file = str(Path(name).parent), Path(name).name
    repository, adapter = find_adapter(name, arguments)

    with _create_checkpoint(repository, arguments) as checkpoint:
        loader = _open_checkpoint(checkpoint)
        if checkpoint.reader is None:
            model = _load_plain_model(loader, converter, device)
        else:
            if converter.bits is not None or converter.filter is not None:
                message = (
                    "the checkpoint is already quantized: bits, encoding and filter are ignored"
                )
                warnings.warn(message, stacklevel=3)
            model = load_quantized_model(loader, checkpoint.reader, device, converter.options)
    # transformers fills a missing weight from the one it is tied to, even from a placeholder.
    check_no_missing_keys(key for key, x in model.named_parameters() if is_placeholder(x))
    model.name_or_path = model.config.name_or_path = repository.name
    if model.can_generate():
        checkpoint.load_generation_config(model)
    model.to(device)
    if adapter is not None:
        load_adapter(model, adapter, arguments)
    return (model, loader.loading_info) if arguments.output_loading_info else model
