"""The entry points that need transformers. They import it on first use."""

import os
from typing import Any, TypeVar

import torch

from torch_mmaops.integrations.conversion import Converter, Filter
from torch_mmaops.integrations.transformers_version import check_transformers_version
from torch_mmaops.nn import AUTO
from torch_mmaops.schedule.options import Options
from torch_mmaops.weights.elements import INTEGER_FAMILY

Model = TypeVar("Model", bound=torch.nn.Module)


def import_config_class() -> type:
    """Returns `MmaopsConfig`, whose base class belongs to transformers."""
    check_transformers_version("MmaopsConfig")
    from torch_mmaops.integrations.transformers.config import MmaopsConfig

    return MmaopsConfig


def compile_model(model: Model) -> Model:
    """Makes the `generate` of a transformers model run fused decode steps, and returns the model.

    A layer that cannot be fused runs as before; the logger "torch_mmaops.compile" says why.
    """
    check_transformers_version("compile")
    if not (isinstance(model, torch.nn.Module) and hasattr(type(model), "generate")):
        raise TypeError(f"model must be a module with `generate`, got {type(model).__name__}")
    from torch_mmaops.integrations.generation.fused_generate import FusedGenerate

    if not isinstance(vars(model).get("generate"), FusedGenerate):
        vars(model)["generate"] = FusedGenerate(model)
    return model


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    bits: int | None = None,
    group_size: int | None = None,
    symmetric: bool = False,
    encoding: str | None = None,
    head_bits: int | None = 8,
    filter: Filter | None = None,
    device: torch.device | str | int | None = None,
    options: Options | None = None,
    verbose: bool = True,
    model_class: type | None = None,
    checkpoint_format: str | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a transformers model from the hub or a directory, directly into packed weights.

    A quantized checkpoint is loaded without loss. A plain one is converted layer by layer, with
    the arguments of `convert`; without `bits` or `encoding` it is only packed. A setting or tensor
    that cannot be read exactly raises a ValueError that names it.

    Args:
        device: The CPU by default. "auto" is the GPU if there is one.
        model_class: A model or auto class of transformers; by default the checkpoint's own. A head
            that the checkpoint lacks is initialized, and stays dense.
        checkpoint_format: "gptq" or "gptq_v2": overrides the version of a GPTQ checkpoint.
        kwargs: As in transformers: `gguf_file`, `dtype`, `revision`, `token` and so on.
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"name_or_path must be a str or a path, got {type(name_or_path).__name__}")
    converter = Converter(
        bits=AUTO if bits is None and encoding is not None else bits,
        group_size=group_size,
        symmetric=symmetric,
        encoding=INTEGER_FAMILY if encoding is None else encoding,
        head_bits=head_bits,
        filter=filter,
        options=options,
        verbose=verbose,
    )
    check_transformers_version("from_pretrained")
    from torch_mmaops.integrations.transformers.loading import load_model

    kwargs |= {"model_class": model_class, "checkpoint_format": checkpoint_format}
    return load_model(os.fspath(name_or_path), converter, device, kwargs)
