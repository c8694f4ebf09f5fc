"""Selects the back end for a device, and overrides the one for CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

from torch_mmaops import _C
from torch_mmaops.runtime.cpu.backend import CpuBackend
from torch_mmaops.runtime.program import Backend
from torch_mmaops.schedule.problem import Plan


class _Override(NamedTuple):
    backend: Backend
    id: int  # Part of the launch cache's key.
    plans: list[Plan]


_CPU = CpuBackend()
_overrides: list[_Override] = []
_backend_ids: dict[Backend, int] = {}


@cache
def _get_device_backend(index: int) -> Backend:
    # Imported on first use: the drivers' bindings are slow to load, and may be absent.
    from torch_mmaops.runtime.gpu.device import device_backend

    return device_backend(index)


def get_backend(device: torch.device) -> Backend:
    if device.type == "cuda":
        return _get_device_backend(
            torch.cuda.current_device() if device.index is None else device.index
        )
    if device.type not in ("cpu", "meta"):
        raise ValueError(f"device must be a CPU, or a CUDA or ROCm GPU, got {device}")
    return _overrides[-1].backend if _overrides else _CPU


def get_best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def is_overridden() -> bool:
    return bool(_overrides)


def record_plan(*plans: Plan) -> None:
    for entry in _overrides[-1:]:
        entry.plans.extend(plans)


@contextmanager
def override_backend(backend: Backend) -> Iterator[list[Plan]]:
    """Makes `backend` serve CPU tensors in every thread, and collects the plan of each call."""
    entry = _Override(backend, _backend_ids.setdefault(backend, len(_backend_ids) + 1), [])
    _overrides.append(entry)
    _C.set_host_target(entry.id)
    try:
        yield entry.plans
    finally:
        _overrides[:] = [other for other in _overrides if other is not entry]
        _C.set_host_target(_overrides[-1].id if _overrides else 0)
