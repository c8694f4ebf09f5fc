"""Opens safetensors and .bin files, so that their tensors can be read one at a time."""

import json
import math
import os
import zipfile
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torch_mmaops.checkpoints.stored_layer import StoredTensor

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.


def open_pickled_tensors(path: str, weights_only: bool) -> dict[str, StoredTensor]:
    try:  # torch's format before 1.6 is not a zip file, and cannot be mapped.
        state = torch.load(path, "cpu", weights_only=weights_only, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Unpickling raises any type.
        raise ValueError(f"{path} is damaged, incomplete or not plain tensors: {error}") from None
    if not isinstance(state, dict):
        raise ValueError(f"{path} must contain a state_dict, got a {type(state).__name__}")
    for key, value in state.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise ValueError(f"{key} in {path} must be a tensor, got a {type(value).__name__}")
    return {
        key: StoredTensor(f"{key} in {path}", list(tensor.shape), tensor.detach().clone)
        for key, tensor in state.items()
    }


def _find_damaged_tensor(path: str) -> str:
    """Returns the first tensor that the file is too small for. safetensors' errors name none."""
    with suppress(ValueError, LookupError, TypeError, AttributeError), open(path, "rb") as file:
        header = json.loads(
            file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
        )
        header.pop("__metadata__", None)
        data_bytes = os.fstat(file.fileno()).st_size - file.tell()
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = entry["data_offsets"]
            if end > data_bytes or math.prod(map(int, entry["shape"])) > 2 * (end - start):
                return key
    return "its header"


def _read_safetensor(file: Any, key: str, location: str) -> Tensor:
    try:
        return file.get_tensor(key)
    except SafetensorError as error:
        raise ValueError(f"cannot read {location}: {error}") from None


def open_safetensors(path: str, stack: ExitStack) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Returns the file's tensors and its metadata. `stack` closes it."""
    try:  # Not mmap, whose pages would stay resident in addition to the packed weights.
        file = stack.enter_context(safe_open(path, "pt", backend="pread"))
    except SafetensorError as error:
        key = _find_damaged_tensor(path)
        raise ValueError(f"{path} is damaged or incomplete at {key}: {error}") from None
    tensors = {}
    for key in file.keys():  # noqa: SIM118
        location = f"{key} in {path}"
        read = partial(_read_safetensor, file, key, location)
        tensors[key] = StoredTensor(location, file.get_slice(key).get_shape(), read)
    return tensors, file.metadata() or {}
