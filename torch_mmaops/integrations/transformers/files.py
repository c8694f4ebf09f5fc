"""A checkpoint's config and its safetensors or .bin files, which are read one tensor at a time."""

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from torch_mmaops.checkpoints import create_reader
from torch_mmaops.checkpoints.base import Reader
from torch_mmaops.checkpoints.settings import Entry, Settings
from torch_mmaops.checkpoints.stored_layer import StoredTensor
from torch_mmaops.checkpoints.tensor_files import open_pickled_tensors, open_safetensors
from torch_mmaops.integrations.transformers.arguments import LoadArguments
from torch_mmaops.integrations.transformers.repository import (
    Repository,
    attribute_errors_to,
    read_json_object,
)

# The separate config files of AutoGPTQ, AutoAWQ, ModelOpt and AutoRound, and each one's method.
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": "auto-round",
}
INDEX_SUFFIX = ".index.json"


def list_weight_filenames(variant: str | None) -> list[str]:
    """Returns the files that transformers looks for, in its order."""
    infix = "" if variant is None else f".{variant}"
    return [
        filename
        for stem, extension in (("model", "safetensors"), ("pytorch_model", "bin"))
        for filename in (f"{stem}{infix}.{extension}", f"{stem}.{extension}.index{infix}.json")
    ]


def list_auto_gptq_filenames(settings: Settings) -> list[str]:
    """AutoGPTQ derives its default filename from the settings."""
    if settings.get("quant_method") != "gptq":
        return []
    bits, group_size = settings.get_integer("bits"), settings.get_integer("group_size", 128)
    stem = settings.get_string("model_file_base_name") or f"gptq_model-{bits}bit-{group_size}g"
    extensions = (".safetensors", f".safetensors{INDEX_SUFFIX}", ".bin", f".bin{INDEX_SUFFIX}")
    return [Path(stem).name + extension for extension in extensions]


def read_settings(repository: Repository, embedded_configs: list[Entry]) -> Settings | None:
    """Merges the quantization configs of config.json with those in separate files.

    The file of another method describes the model that this one was made from.
    """
    sources = list(embedded_configs)
    method = Settings(*sources).get("quant_method") if sources else None
    is_gptq_family = method in (None, "gptq", "awq")  # GPTQModel writes both to either file.
    for filename, file_method in SETTINGS_FILES.items():
        is_relevant = method in (None, file_method) or (
            is_gptq_family and file_method in ("gptq", "awq")
        )
        if is_relevant and (content := repository.read_json(filename)) is not None:
            sources.append(content)
            if (method := Settings(*sources).get("quant_method")) is None:
                method = file_method
                sources.append(content._replace(value={"quant_method": method}))
    return Settings(*sources) if sources else None


def _pop_quantization_configs(config: Any, file: str) -> list[Entry]:
    """Removes them from `config`, so that transformers does not create a quantizer."""
    return [
        Entry(file, key, value.to_dict() if hasattr(value, "to_dict") else value)
        for owner in (config, config.get_text_config(decoder=True))
        for key in ("quantization_config", "compression_config")
        if (value := vars(owner).pop(key, None)) not in (None, {})
    ]


class Checkpoint(ExitStack):
    """The steps of opening a checkpoint, in order. It closes its files on exit."""

    def __init__(self, repository: Repository, arguments: LoadArguments) -> None:
        super().__init__()
        self.repository, self.arguments = repository, arguments
        self.unread_tensors: dict[str, StoredTensor] = {}
        self.metadata: dict[str, str] = {}
        self.reader: Reader | None = None  # None for a plain checkpoint.
        self.default_dtype: Any = None  # Applies if the config has none.

    def read_config(self) -> Entry:
        """Returns the stored config as JSON values, which are empty if there is none."""
        raise NotImplementedError

    def create_config(self, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns the config, and the `overrides` that are not its attributes."""
        raise NotImplementedError

    def open_weights(self, config: Any, config_file: str) -> None:
        """Sets the attributes, and removes the quantization settings from `config`."""
        raise NotImplementedError

    def rename_tensors(self, meta_model: Any) -> None:
        """Gives the tensors the names that transformers knows, where the format has its own."""

    def load_generation_config(self, model: Any) -> None:
        if self.arguments.generation_config is not None:
            model.generation_config = copy.deepcopy(self.arguments.generation_config)


class TransformersCheckpoint(Checkpoint):
    """What `save_pretrained` writes, and the variations of quantization tools."""

    def _get_config_repository(self) -> Repository:
        if self.arguments.config is None or hasattr(self.arguments.config, "to_dict"):
            return self.repository
        return Repository(str(self.arguments.config), self.repository.hub_options)

    def read_config(self) -> Entry:
        repository = self._get_config_repository()
        if Path(repository.name).is_file():
            return read_json_object(repository.name)
        if (stored := repository.read_json("config.json")) is None:
            if self.arguments.config is not None:
                return Entry("config", "", {})
            if not Path(repository.name).is_dir():  # Raises the reason, such as being offline.
                cached_file(repository.name, "config.json", **repository.hub_options)
            raise ValueError(f"{repository.name} has no config.json: for GGUF, pass gguf_file")
        if Settings(stored).get_strings("configuration_files"):  # One for each range of versions.
            get_config_dict = transformers.PreTrainedConfig.get_config_dict
            stored = stored._replace(
                value=get_config_dict(repository.name, **repository.hub_options)[0]
            )
        return stored

    def create_config(self, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        repository = self._get_config_repository()
        config, unused = transformers.AutoConfig.from_pretrained(
            repository.name,
            return_unused_kwargs=True,
            trust_remote_code=self.arguments.trust_remote_code,
            code_revision=self.arguments.code_revision,
            **repository.hub_options,
            **overrides,
        )
        return config, {key: value for key, value in unused.items() if key in overrides}

    def _open_shard(self, path: str) -> dict[str, StoredTensor]:
        if not path.endswith(".safetensors"):
            return open_pickled_tensors(path, self.arguments.weights_only)
        tensors, metadata = open_safetensors(path, self)
        self.metadata |= metadata
        return tensors

    def _open_index(self, path: str) -> None:
        index = Settings(read_json_object(path))
        self.default_dtype = index.get_section("metadata").get_string("dtype")
        if not (weight_map := index.get_members("weight_map")):
            raise ValueError(f"{index.get_entry('weight_map')} must list the tensors")
        entries_by_filename = {entry.check_type(str): entry for entry in weight_map.values()}
        paths = {
            name: self.repository.resolve_listed_file(x) for name, x in entries_by_filename.items()
        }
        for filename, shard_path in sorted(paths.items()):
            if self.arguments.use_safetensors and not filename.endswith(".safetensors"):
                raise ValueError(f"use_safetensors=True, but {path} names {filename}")
            for key, tensor in self._open_shard(shard_path).items():
                if key not in weight_map or weight_map[key].value == filename:
                    self.unread_tensors[key] = tensor

    def _find_weights(self, settings: Settings | None) -> str:
        variant, use_safetensors = self.arguments.variant, self.arguments.use_safetensors
        filenames = list_weight_filenames(variant)
        if settings is not None and variant is None:
            filenames += list_auto_gptq_filenames(settings)
        if use_safetensors is not None:
            filenames = [x for x in filenames if (".safetensors" in x) == bool(use_safetensors)]
        for path in filter(None, map(self.repository.resolve_file, filenames)):
            return path
        raise ValueError(
            f"{self.repository.name} has no weights for {variant=} and {use_safetensors=}: "
            f"expected one of {', '.join(filenames)}"
        )

    def open_weights(self, config: Any, config_file: str) -> None:
        settings = read_settings(self.repository, _pop_quantization_configs(config, config_file))
        if settings is not None:
            self.reader = create_reader(settings, self.arguments.checkpoint_format)
        if (filename := vars(config).pop("transformers_weights", None)) is None:
            path = self._find_weights(settings)
        else:
            entry = Entry(config_file, "transformers_weights", filename)
            if not entry.check_type(str).removesuffix(INDEX_SUFFIX).endswith(".safetensors"):
                raise ValueError(f"{entry} must name a safetensors file or index, got {filename!r}")
            path = self.repository.resolve_listed_file(entry)
        if path.endswith(".json"):
            self._open_index(path)
        else:
            self.unread_tensors = self._open_shard(path)
        extra_filenames = getattr(type(config), "extra_files", ())
        for extra_path in filter(None, map(self.repository.resolve_file, extra_filenames)):
            self.unread_tensors |= self._open_shard(extra_path)

    def load_generation_config(self, model: Any) -> None:
        arguments, repository = self.arguments, self.repository
        # transformers would ignore a damaged file.
        stored = arguments.generation_config or repository.read_json("generation_config.json")
        if stored or repository.resolve_file("config.json"):
            with attribute_errors_to(getattr(stored, "file", "the generation config")):
                model.adjust_generation_fn(
                    arguments.generation_config,
                    from_auto_class=True,
                    from_pipeline=None,
                    pretrained_model_name_or_path=repository.name,
                    trust_remote_code=arguments.trust_remote_code,
                    **repository.hub_options,
                )
