"""The keyword arguments of transformers' `from_pretrained`: each is honoured or rejected."""

from dataclasses import dataclass, field, fields
from typing import Any

import torch

from torch_mmaops.checkpoints.gptq import VERSIONS
from torch_mmaops.common import check_choice
from torch_mmaops.runtime.backends import get_best_device

_HUB_DEFAULTS = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "proxies": None,
    "revision": None,
    "subfolder": "",
    "token": None,
}
IMPLEMENTATION_KEYS = ("attn_implementation", "experts_implementation")
_FORWARDED = (
    *IMPLEMENTATION_KEYS,
    "key_mapping",
    "use_kernels",
    "kernels_mode",
    "allow_all_kernels",
)
# transformers ignores these too, on one device, or they change only how it reads files.
_IGNORED = (
    *("low_cpu_mem_usage", "offload_state_dict", "mirror", "from_tf", "from_flax", "_fast_init"),
    *("offload_folder", "offload_buffers"),
    *("disable_mmap", "tqdm_class", "_commit_hash", "_from_auto", "_from_pipeline"),
)
_REJECTION_REASONS = {
    **dict.fromkeys(
        ("quantization_config", "compression_config", "load_in_4bit", "load_in_8bit"),
        "a quantized checkpoint has its own settings, and a plain one takes bits and group_size",
    ),
    **dict.fromkeys(
        ("tp_plan", "tp_size", "device_mesh", "distributed_config"),
        "parallelize the model after loading it",
    ),
    "max_memory": "the model is loaded onto one device",
    **dict.fromkeys(("fusion_config", "kernel_config"), "it replaces the layers that are packed"),
    "state_dict": "load the model with transformers, then call convert",
}


@dataclass
class LoadArguments:
    model_class: Any = None
    checkpoint_format: str | None = None
    config: Any = None
    generation_config: Any = None
    dtype: Any = None
    gguf_file: str | None = None
    variant: str | None = None
    use_safetensors: bool | None = None
    weights_only: bool = True
    trust_remote_code: bool | None = None
    code_revision: str | None = None
    adapter_name: str = "default"
    adapter_kwargs: dict[str, Any] | None = None
    ignore_mismatched_sizes: bool = False
    output_loading_info: bool = False
    hub_options: dict[str, Any] = field(init=False)
    forwarded: dict[str, Any] = field(init=False)  # To transformers' `from_pretrained`.
    overrides: dict[str, Any] = field(init=False)  # Of the config, or for the model's constructor.


def parse_arguments(kwargs: dict[str, Any]) -> LoadArguments:
    kwargs = {key: value for key, value in kwargs.items() if key not in _IGNORED}
    for key, reason in _REJECTION_REASONS.items():
        if (value := kwargs.pop(key, None)) is not None and value is not False:
            raise TypeError(f"from_pretrained does not take {key}: {reason}")
    names = [x.name for x in fields(LoadArguments) if x.init]
    arguments = LoadArguments(**{key: kwargs.pop(key) for key in names if key in kwargs})
    check_choice("checkpoint_format", arguments.checkpoint_format, (*VERSIONS, None))
    legacy_dtype = kwargs.pop("torch_dtype", None)
    arguments.dtype = arguments.dtype or legacy_dtype
    arguments.hub_options = {
        key: default if (value := kwargs.pop(key, None)) is None else value
        for key, default in _HUB_DEFAULTS.items()
    }
    arguments.forwarded = {key: kwargs.pop(key) for key in _FORWARDED if key in kwargs}
    arguments.overrides = kwargs
    return arguments


def resolve_device(device: Any, device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and len(set(device_map.values())) == 1:
        device_map = next(iter(device_map.values()))
    if device is not None and device_map is not None:
        raise ValueError(f"pass device or device_map, got both: {device!r} and {device_map!r}")
    requested = next((x for x in (device, device_map) if x is not None), "cpu")
    try:
        return get_best_device() if requested == "auto" else torch.device(requested)
    except (RuntimeError, TypeError):
        raise ValueError(f"device or device_map must name one device, got {requested!r}") from None
