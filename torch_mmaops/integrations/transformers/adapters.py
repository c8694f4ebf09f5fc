"""A peft adapter in the loaded directory, which applies to the model beside it or to its base."""

from pathlib import Path
from typing import Any

from transformers.utils import is_peft_available

from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.integrations.transformers.arguments import LoadArguments
from torch_mmaops.integrations.transformers.repository import Repository, attribute_errors_to

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ["adapter_model.safetensors", "adapter_model.bin"]


def find_adapter(name: str, arguments: LoadArguments) -> tuple[Repository, Repository | None]:
    """Returns the repositories of the model and, if there is one, of the adapter."""
    hub_options, adapter_options = arguments.hub_options, arguments.adapter_kwargs or {}
    for key in adapter_options.keys() - hub_options.keys():
        raise TypeError(f"adapter_kwargs takes only {', '.join(hub_options)}, got {key}")
    adapter = Repository(name, hub_options | adapter_options)
    if (config := adapter.read_json(ADAPTER_CONFIG_FILE)) is None:
        return Repository(name, hub_options), None
    if not is_peft_available():
        raise ImportError(f"{config} describes an adapter, which needs peft: pip install peft")
    if Path(name, hub_options["subfolder"], "config.json").is_file():
        return Repository(name, hub_options), adapter
    base_name = Settings(config).get_entry("base_model_name_or_path").check_type(str)
    # The subfolder is the adapter's, unless adapter_kwargs gives that another.
    subfolder = hub_options["subfolder"] if "subfolder" in adapter_options else ""
    return Repository(base_name, hub_options | {"subfolder": subfolder}), adapter


def load_adapter(model: Any, adapter: Repository, arguments: LoadArguments) -> None:
    path = next(filter(None, map(adapter.resolve_file, ADAPTER_WEIGHT_FILES)), None)
    if path is None:
        raise ValueError(f"{adapter.name} has {ADAPTER_CONFIG_FILE}, but no adapter's weights")
    with attribute_errors_to(f"the adapter {path}"):
        loading_info = model.load_adapter(
            adapter.name,
            arguments.adapter_name,
            adapter_kwargs=dict(adapter.hub_options),
            use_safetensors=arguments.use_safetensors,
        )
    for problem in ("missing", "unexpected"):  # transformers 5.0 only logs them.
        if keys := sorted(getattr(loading_info, f"{problem}_keys", ())):
            raise ValueError(
                f"the adapter {path} does not fit {type(model).__name__}: {keys[0]} is {problem}"
            )
