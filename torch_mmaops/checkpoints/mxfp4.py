"""gpt-oss's `quant_method="mxfp4"`, in which only the experts are quantized.

{projection}_blocks   uint8 [experts, n, k / 32, 16], the first e2m1 value in the low bits
{projection}_scales   uint8 [experts, n, k / 32], e8m0

The projections are `down_proj`, and `gate_up_proj`, whose even rows are the gate's.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from torch_mmaops.checkpoints.base import LayerFormat, Reader, Writer, check_representable
from torch_mmaops.checkpoints.scheme import MXFP4
from torch_mmaops.checkpoints.small_floats import check_standard_fp4, read_float_weight
from torch_mmaops.checkpoints.stored_layer import StoredLayer, StoredTensor
from torch_mmaops.layout.bit_fields import pack_fields
from torch_mmaops.layout.unpacked import Unpacked

_STACK_KEY = re.compile(
    r"(?P<module>.*)\.(?P<projection>gate_up|down)_proj_(?P<part>blocks|scales)"
)
_EXPERT_KEY = re.compile(r"(?P<module>.*)\.\d+\.(?P<projection>gate|up|down)_proj\.(?P<part>\w+)")
_PROJECTIONS = {"gate_up": ("gate", "up"), "down": ("down",)}  # Their rows alternate.
_BLOCK_BYTES = 16


def _read_rows(read_stack: Callable[[], Tensor], index: int, rows: slice) -> Tensor:
    return read_stack()[index, rows].flatten(1)


class Mxfp4Reader(Reader):
    marker_suffixes = ("gate_up_proj_blocks", "down_proj_blocks", "weight_scale")

    def split_stacks(self, tensors: dict[str, StoredTensor]) -> None:
        matches = list(filter(None, map(_STACK_KEY.fullmatch, tensors)))
        for match, part in product(matches, ("blocks", "scales")):
            if (key := match[0].removesuffix(match["part"]) + part) not in tensors:
                raise ValueError(f"the checkpoint is missing {key}")
        for match in matches:
            stack, is_blocks = tensors.pop(match[0]), match["part"] == "blocks"
            names = _PROJECTIONS[match["projection"]]
            has_valid_axes = len(stack.shape) >= 3 and stack.shape[3:] == [_BLOCK_BYTES] * is_blocks
            if not has_valid_axes or 0 in stack.shape or stack.shape[1] % len(names):
                axes = "[experts, n, k / 32, 16]" if is_blocks else "[experts, n, k / 32]"
                raise ValueError(f"{stack.location} must have shape {axes}, got {stack.shape}")
            suffix, read_stack = "weight" if is_blocks else "weight_scale", cache(stack.read)
            shape = [stack.shape[1] // len(names), math.prod(stack.shape[2:])]
            for index, (start, name) in product(range(stack.shape[0]), enumerate(names)):
                read = partial(_read_rows, read_stack, index, slice(start, None, len(names)))
                location = f"expert {index} of {stack.location}"
                key = f"{match['module']}.{index}.{name}_proj.{suffix}"
                tensors[key] = StoredTensor(location, shape, read)

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        return read_float_weight(layer, MXFP4)


class Mxfp4Writer(Writer):
    format_name = "gpt-oss's MXFP4"

    def __init__(self, layers: Mapping[str, LayerFormat], dense_names: list[str]) -> None:
        for name, layer in layers.items():
            if layer.class_name != "GptOssExperts":
                raise ValueError(f"{name} is not one of gpt-oss's experts")
            check_representable(name, layer.weight, [MXFP4.family])
            check_standard_fp4(name, layer.weight)
        self.config = {"quant_method": "mxfp4", "modules_to_not_convert": dense_names}

    def write_layer(self, name: str, weight: Unpacked) -> dict[str, Tensor]:
        assert weight.scales is not None
        blocks = pack_fields(weight.values, MXFP4.bits).unflatten(1, (-1, _BLOCK_BYTES))
        return {"blocks": blocks, "scales": weight.scales.view(torch.uint8)}

    def join_stacks(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        experts = defaultdict(list)
        for match in filter(None, map(_EXPERT_KEY.fullmatch, tensors)):
            experts[match["module"], match["projection"], match["part"]].append(tensors[match[0]])
        return {
            f"{module}.{projection}_proj_{part}": torch.stack(
                [torch.stack(experts[module, name, part]) for name in names], dim=2
            ).flatten(1, 2)
            for module, part in dict.fromkeys((module, part) for module, _, part in experts)
            for projection, names in _PROJECTIONS.items()
        }
