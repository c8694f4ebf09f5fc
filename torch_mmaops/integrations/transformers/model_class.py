"""Chooses a checkpoint's model class as transformers' auto classes do, and constructs it."""

import copy
import re
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import (
    get_class_from_dynamic_module,
    resolve_trust_remote_code,
)
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from torch_mmaops.checkpoints.settings import Entry, Settings
from torch_mmaops.integrations.transformers.arguments import LoadArguments
from torch_mmaops.integrations.transformers.repository import Repository, attribute_errors_to

_MODULE_COUNT_KEY = re.compile(r"(n|num)_\w*(layers?|blocks|experts)|(\w+coder_)?layers|depths?")


def _list_module_counts(entry: Entry, is_count: bool = False) -> Iterator[Entry]:
    if isinstance(entry.value, dict):
        for key in entry.value:
            is_count = bool(_MODULE_COUNT_KEY.fullmatch(str(key)))
            yield from _list_module_counts(entry.get_child(key), is_count)
    elif is_count and isinstance(entry.value, list):
        yield from (x for item in entry.list_items() for x in _list_module_counts(item, True))
    elif is_count and isinstance(entry.value, int | float):
        yield entry


def check_module_counts(config: Entry, limit: int) -> None:
    """Constructing a config or a model takes time for each layer, before any tensor is checked."""
    for entry in _list_module_counts(config):
        if entry.value > limit:
            raise ValueError(f"{entry} is {entry.value}, more than the checkpoint has tensors for")


def _is_auto_class(value: Any) -> bool:
    return hasattr(value, "_model_mapping")


def _maps_to(auto_class: Any, config: Any, model_class: Any) -> bool:
    mapping = auto_class._model_mapping
    return type(config) in mapping and mapping[type(config)] is model_class


def _get_declared_class(config: Any, settings: Settings) -> Any:
    """Returns the class of `architectures`, or the auto class whose remote code replaces it."""
    name = next((entry.value for entry in settings.get_strings("architectures")), "")
    references = {
        auto_class: entry.check_type(str)
        for key, entry in settings.get_members("auto_map").items()
        if _is_auto_class(auto_class := getattr(transformers, key, None))
    }
    for auto_class, reference in references.items():
        if reference.rpartition(".")[2] == name:
            return auto_class
    local_class = getattr(transformers, name, None)
    if getattr(local_class, "config_class", None) is type(config):
        return next((x for x in references if _maps_to(x, config, local_class)), local_class)
    default = transformers.AutoModelForCausalLM
    is_default_available = default in references or type(config) in default._model_mapping
    return default if is_default_available else next(iter(references), default)


def _import_remote_class(
    auto_class: Any,
    config: Any,
    settings: Settings,
    repository: Repository,
    arguments: LoadArguments,
) -> Any:
    """Returns None unless `auto_map` has an entry for `auto_class` that the caller trusts."""
    entry = settings.get_members("auto_map").get(auto_class.__name__)
    if entry is None or not _is_auto_class(auto_class):
        return None
    reference, has_local_code = entry.check_type(str), type(config) in auto_class._model_mapping
    upstream_repo = reference.rpartition("--")[0] or None
    if not resolve_trust_remote_code(
        arguments.trust_remote_code, repository.name, has_local_code, True, None, upstream_repo
    ):
        return None
    remote_class: Any = get_class_from_dynamic_module(
        reference, repository.name, code_revision=arguments.code_revision, **repository.hub_options
    )
    remote_class.register_for_auto_class(auto_class)  # So that saving copies its source.
    return add_generation_mixin_to_remote_model(remote_class)


def create_meta_model(
    config: Any,
    config_file: str,
    model_kwargs: dict[str, Any],
    repository: Repository,
    arguments: LoadArguments,
) -> Any:
    values = {key: getattr(config, key, None) for key in ("architectures", "auto_map")}
    settings = Settings(Entry(config_file, "", values))
    model_class: Any = arguments.model_class or _get_declared_class(config, settings)
    if not hasattr(model_class, "from_pretrained") or isinstance(model_class, torch.nn.Module):
        raise TypeError(f"model_class must be a model or auto class, got {model_class!r}")
    remote_class = _import_remote_class(model_class, config, settings, repository, arguments)
    model_class = remote_class or model_class
    # With model_kwargs, an error is more likely the caller's, such as a misspelt argument.
    with nullcontext() if model_kwargs else attribute_errors_to(config_file), torch.device("meta"):
        if _is_auto_class(model_class):
            model_class = partial(model_class.from_config, trust_remote_code=False)
        return model_class(copy.deepcopy(config), **model_kwargs)
