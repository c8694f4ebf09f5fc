"""Fast quantized and dense matmul for PyTorch. Importing it registers `torch.ops.mmaops`."""

from typing import TYPE_CHECKING

from torch_mmaops import extension_check  # noqa: F401 (must precede every import of _C)

# isort: split
from torch_mmaops import autograd, expert_autograd, overrides, serialization, testing  # noqa: F401 (registrations)
from torch_mmaops.functional import indexed_linear, linear, matmul, moe
from torch_mmaops.integrations import import_hooks  # noqa: F401 (registrations)
from torch_mmaops.integrations.conversion import convert
from torch_mmaops.integrations.pretrained import compile_model as compile  # noqa: F401
from torch_mmaops.integrations.pretrained import from_pretrained, import_config_class
from torch_mmaops.nn import Linear
from torch_mmaops.planning import plan
from torch_mmaops.schedule.options import AmdOptions, NvidiaOptions, Options
from torch_mmaops.schedule.problem import Plan
from torch_mmaops.weights import torch_ops  # noqa: F401 (registrations)
from torch_mmaops.weights.packed_weight import PackedWeight
from torch_mmaops.weights.packers import pack, pack_quantized, quantize

__version__ = "0.2.0.dev0"

# `import *` leaves out MmaopsConfig, which needs transformers, and compile, a builtin's name.
__all__ = [
    "AmdOptions",
    "Linear",
    "NvidiaOptions",
    "Options",
    "PackedWeight",
    "Plan",
    "convert",
    "from_pretrained",
    "indexed_linear",
    "linear",
    "matmul",
    "moe",
    "pack",
    "pack_quantized",
    "plan",
    "quantize",
    "testing",
]

if TYPE_CHECKING:
    from torch_mmaops.integrations.transformers.config import MmaopsConfig as MmaopsConfig
else:

    def __getattr__(name: str) -> type:
        if name != "MmaopsConfig":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_config_class()
