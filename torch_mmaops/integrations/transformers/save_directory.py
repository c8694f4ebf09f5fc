"""Replaces the model in a directory so that no interruption leaves a mix of two models.

transformers writes to a staging directory. Then the old model's files are deleted, and the new
ones are renamed into place, with the one that loaders look for first deleted last and renamed last.
In between, the directory has no weights, which every loader rejects.
"""

import inspect
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.integrations.transformers.adapters import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHT_FILES,
)
from torch_mmaops.integrations.transformers.files import (
    SETTINGS_FILES,
    list_auto_gptq_filenames,
    list_weight_filenames,
    read_settings,
)
from torch_mmaops.integrations.transformers.repository import Repository, read_json_object

_WEIGHTS_FILE = re.compile(
    r"(pytorch_)?model(\.[^.]+)?\.(safetensors|bin)(\.index(\.[^.]+)?\.json)?"
)
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-\d{5}")


def _read_quantization_config(directory: Path) -> Any:
    """Returns None if there is none, or if config.json is missing or damaged."""
    with suppress(OSError, ValueError):
        return read_json_object(directory / "config.json").value.get("quantization_config")
    return None


def _list_auto_gptq_files(directory: Path) -> list[str]:
    with suppress(OSError, ValueError):  # A damaged config names no files.
        config = Settings(read_json_object(directory / "config.json"))
        embedded = [config.get_entry(x) for x in ["quantization_config"] if x in config]
        settings = read_settings(Repository(str(directory), {}), embedded)
        return list_auto_gptq_filenames(settings) if settings else []
    return []


def _list_shards(index: Path) -> list[str]:
    """Returns only files of the index's own directory."""
    with suppress(OSError, ValueError):
        entries = Settings(read_json_object(index)).get_members("weight_map").values()
        filenames = {Path(entry.check_type(str)) for entry in entries}
        return [
            x.name for x in filenames if x.suffix in (".safetensors", ".bin") and len(x.parts) == 1
        ]
    return []


def _list_old_files(directory: Path, entry_points: list[str]) -> list[str]:
    """Returns the files of the model to replace, in an order that never exposes an older one."""
    indices = (directory / name for name in entry_points if name.endswith(".json"))
    listed_shards = [shard for index in indices for shard in _list_shards(index)]
    stray_shards = [x for x in os.listdir(directory) if _SHARD_SUFFIX.sub("", x) in entry_points]
    return [*reversed(entry_points), *listed_shards, *stray_shards]


def _check_other_models(staging: Path, directory: Path, old_files: list[str]) -> None:
    """Rejects a directory with files that would be loaded together with the new ones."""
    if (directory / ADAPTER_CONFIG_FILE).exists():
        raise ValueError(
            f"{directory} has {ADAPTER_CONFIG_FILE}, and that adapter would be applied to the "
            f"saved model as it loads: save to another directory"
        )
    if _read_quantization_config(staging) == _read_quantization_config(directory):
        return
    for filename in sorted(set(os.listdir(directory)).difference(old_files)):
        if _WEIGHTS_FILE.fullmatch(filename):
            raise ValueError(
                f"{directory} has {filename}, another variant that the new quantization_config "
                f"would not describe: save to another directory"
            )


def _commit_files(staging: Path, directory: Path, variant: str | None) -> None:
    if (staging / ADAPTER_CONFIG_FILE).exists():
        entry_points = old_files = ADAPTER_WEIGHT_FILES[::-1]
    else:
        entry_points = list_weight_filenames(variant)
        other_entry_points = [] if variant else _list_auto_gptq_files(directory)
        old_files = _list_old_files(directory, entry_points + other_entry_points)
        _check_other_models(staging, directory, old_files)
        old_files += SETTINGS_FILES
    for filename in old_files:
        (directory / filename).unlink(missing_ok=True)
    for file in sorted(staging.iterdir(), key=lambda file: file.name in entry_points):
        file.replace(directory / file.name)


def _check_state_dict(model: Any, state_dict: dict[str, Any]) -> None:
    """transformers ignores this argument for a quantized model, and saves the model's own."""
    own_state = model.state_dict()
    for key in sorted(own_state.keys() | state_dict.keys()):
        is_shared = key in own_state and key in state_dict
        if not is_shared or not own_state[key].cpu().equal(state_dict[key].cpu()):
            raise ValueError(
                f"state_dict differs from the packed model's at {key}: call load_state_dict first"
            )


def save_atomically(save_pretrained: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls transformers' unbound `save_pretrained`."""
    call = inspect.signature(save_pretrained).bind(*args, **kwargs)
    arguments, model = call.arguments, call.args[0]
    directory = Path(arguments["save_directory"]).absolute()
    if directory.is_file():
        raise ValueError(f"save_directory must be a directory, got the file {directory}")
    if arguments.get("state_dict") is not None and not getattr(
        model, "_hf_peft_config_loaded", False
    ):
        _check_state_dict(model, arguments["state_dict"])
    model.hf_quantizer.prepare_arguments(model, arguments)
    # Ranks may share the directory. The last component is push_to_hub's default repo_id.
    rank = os.environ.get("RANK", 0) if arguments.get("is_main_process", True) else os.getpid()
    staging_root = directory / f".mmaops-staging-{rank}"
    arguments["save_directory"] = staging = staging_root / directory.name
    shutil.rmtree(staging_root, ignore_errors=True)  # Left by a save that was killed.
    try:
        result = save_pretrained(*call.args, **call.kwargs)
        if any((staging / name).exists() for name in ("config.json", ADAPTER_CONFIG_FILE)):
            _commit_files(staging, directory, arguments.get("variant"))
    finally:
        shutil.rmtree(staging_root, ignore_errors=True)
    return result
