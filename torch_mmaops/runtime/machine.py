"""Describes the machine for benchmark and self-check reports."""

import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_CPUS = Path("/sys/devices/system/cpu")
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_DEFAULT_CACHE_BYTES = 64 << 20  # If sysfs reports no cache size.
_PACKAGES = (
    "torch-mmaops cuda-bindings onnxruntime openvino llama-cpp-python bitsandbytes"
    " humming-kernels vllm gemlite"
)


def get_cache_bytes(device: torch.device) -> int:
    """The size of the last-level cache: on a CPU, summed over this process's affinity mask."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        # AMD's Infinity Cache lies behind L2 and is not reported. The largest holds 256 MiB.
        return max(gpu.L2_cache_size, 256 << 20 if torch.version.hip else 0)
    caches = {}
    for cpu in os.sched_getaffinity(0) if sys.platform == "linux" else ():
        for size in sorted(_CPUS.glob(f"cpu{cpu}/cache/index*/size"))[-1:]:
            cpu_list = size.with_name("shared_cpu_list").read_text()
            caches[cpu_list] = int(size.read_text().rstrip("K\n")) << 10
    return sum(caches.values()) or _DEFAULT_CACHE_BYTES


def _get_versions() -> dict[str, str]:
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }
    for package in _PACKAGES.split():
        versions[package] = next((d.version for d in metadata.distributions(name=package)), None)
    return {name: version for name, version in versions.items() if version}


def describe_machine(device: torch.device) -> dict[str, Any]:
    """The device and the relevant package versions, with nothing that identifies the user."""
    properties: dict[str, Any]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        properties = {"device": gpu.name, "compute_units": gpu.multi_processor_count}
    else:
        properties = {
            "device": torch.cpu.get_capabilities()["cpu_name"],
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
        }
        if _HUGE_PAGES.exists():
            properties["huge_pages"] = _HUGE_PAGES.read_text().partition("[")[2].partition("]")[0]
    return properties | {
        "cache_mib": get_cache_bytes(device) >> 20,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": _get_versions(),
    }
