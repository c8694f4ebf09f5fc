"""bitsandbytes' 4-bit format. A block is `blocksize` values of the flattened [n, k] weight.

weight                                 [n * k / 2, 1] bytes, high nibble first, viewed as any dtype
weight.quant_state.bitsandbytes__TYPE  JSON: shape, blocksize, nested_blocksize, nested_offset
weight.quant_map                       float32 [16]
weight.absmax                          float32 [blocks], or uint8 indices into nested_quant_map
weight.nested_quant_map                float32 [256]
weight.nested_absmax                   float32 [ceil(blocks / nested_blocksize)]
"""

import json
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_mmaops.checkpoints.base import LayerFormat, Reader, Writer, check_representable
from torch_mmaops.checkpoints.scheme import Scheme
from torch_mmaops.checkpoints.settings import Entry, Settings
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.common import FLOAT_DTYPES, ceil_div
from torch_mmaops.layout.bit_fields import pack_fields, unpack_fields
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import PER_CHANNEL, get_element

_BITS = 4
_FAMILIES = {"nf4": "nf4", "fp4": "bnb_fp4"}  # By quant_type.
_QUANT_TYPES = {family: quant_type for quant_type, family in _FAMILIES.items()}
_STATE_PREFIX = "weight.quant_state.bitsandbytes__"
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_PREFERRED_MIN_BLOCK_SIZE = 64  # Older releases have no smaller one.


def _swap_nibbles(packed: Tensor) -> Tensor:
    return packed >> 4 | packed << 4


def _get_table(family: str) -> Tensor:
    return torch.tensor(get_element(_BITS, family).lookup_table, dtype=torch.float32)


def _read_state(layer: StoredLayer, suffix: str) -> Settings:
    content = bytes(layer.read_unchecked(suffix).flatten().view(torch.uint8).tolist())
    try:
        return Settings(Entry(layer.describe(suffix), "", json.loads(content)))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{layer.describe(suffix)} is not valid JSON: {error}") from None


def _read_block_scales(layer: StoredLayer, state: Settings, block_count: int) -> Tensor:
    if "nested_blocksize" not in state:
        return layer.read_parameters("weight.absmax", [block_count])
    indices = layer.read_tensor("weight.absmax", [block_count], (torch.uint8,))
    table = layer.read_parameters("weight.nested_quant_map", [256]).float()
    size = state.get_choice("nested_blocksize", _BLOCK_SIZES)
    factors = layer.read_parameters("weight.nested_absmax", [ceil_div(block_count, size)]).float()
    offset = state.get_entry("nested_offset")
    if type(offset.value) not in (int, float) or not abs(offset.value) < math.inf:
        raise ValueError(f"{offset} must be a finite number, got {offset.value!r}")
    scales = table[indices.long()] * factors.repeat_interleave(size)[:block_count] + offset.value
    return layer.check_finite("weight.nested_absmax", scales)


class BitsAndBytesReader(Reader):
    marker_suffixes = ("weight.absmax", *(_STATE_PREFIX + name for name in _FAMILIES))

    def __init__(self, settings: Settings) -> None:
        settings.check_unset("load_in_8bit", "LLM.int8() weights")
        settings.get_choice("load_in_4bit", (True,), alias="_load_in_4bit")
        self.quant_type = settings.get_choice("bnb_4bit_quant_type", _FAMILIES, default="fp4")

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        n, k = layer.n, layer.k
        stored_types = (name for name in _FAMILIES if layer.has_tensor(_STATE_PREFIX + name))
        quant_type = next(stored_types, self.quant_type)
        family, state = _FAMILIES[quant_type], _read_state(layer, _STATE_PREFIX + quant_type)
        state.get_choice("shape", ([n, k],))
        table = layer.read_tensor("weight.quant_map", [2**_BITS], FLOAT_DTYPES)
        # Early releases rounded FP4's table to 8 digits.
        if not torch.allclose(table, _get_table(family).to(table.dtype), rtol=1e-6, atol=0):
            raise ValueError(f"{layer.describe('weight.quant_map')} is not {quant_type}'s table")

        block_size = state.get_choice("blocksize", _BLOCK_SIZES)
        group_size = math.gcd(block_size, k)  # Blocks span rows unless they divide k.
        if group_size % (minimum := get_element(_BITS, family).min_group_size):
            raise ValueError(
                f"{layer.describe('weight')} has in_features={k}, not a multiple of {minimum}"
            )
        scales = _read_block_scales(layer, state, ceil_div(n * k, block_size))
        scales = scales.repeat_interleave(block_size // group_size)[: n * k // group_size]
        packed = layer.read_unchecked("weight").flatten().view(torch.uint8)
        packed = layer.check_tensor("weight", packed, [n * k // 2], (torch.uint8,))
        codes = unpack_fields(_swap_nibbles(packed), _BITS).view(n, k)
        return Scheme(_BITS, group_size, family=family).create_weight(codes, scales.view(n, -1))


def _find_block_scales(name: str, weight: Unpacked) -> tuple[int, Tensor]:
    """Returns a blocksize whose blocks each have one scale, and those scales."""
    assert weight.scales is not None
    k = weight.values.shape[1]
    group_size = k if weight.group_size == PER_CHANNEL else weight.group_size
    unit = math.gcd(group_size, k, _BLOCK_SIZES[-1])
    scales = weight.scales.float()[:, torch.arange(0, k, unit) // group_size].flatten()
    for block_size in (max(unit, _PREFERRED_MIN_BLOCK_SIZE), _BLOCK_SIZES[0]):
        run_length = block_size // unit
        block_scales = scales[::run_length]
        if block_scales.repeat_interleave(run_length)[: len(scales)].equal(scales):
            return block_size, block_scales
    raise ValueError(f"{name} has groups that are not whole blocks of {_BLOCK_SIZES[0]}")


class BitsAndBytesWriter(Writer):
    format_name = "bitsandbytes"

    def __init__(self, layers: Mapping[str, LayerFormat], dense_names: list[str]) -> None:
        family = next(iter(layers.values())).weight.encoding.element.family
        for name, layer in layers.items():
            check_representable(name, layer.weight, [x for x in _QUANT_TYPES if x == family])
        self.config = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": _QUANT_TYPES[str(family)],
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": False,
            "llm_int8_skip_modules": dense_names,
        }

    def write_layer(self, name: str, weight: Unpacked) -> dict[str, Tensor]:
        block_size, scales = _find_block_scales(name, weight)
        state = {
            "quant_type": _QUANT_TYPES[weight.family],
            "blocksize": block_size,
            "dtype": "float32",
            "shape": list(weight.values.shape),
        }
        return {
            "weight": _swap_nibbles(pack_fields(weight.values.flatten(), _BITS)).unsqueeze(1),
            "weight.absmax": scales,
            "weight.quant_map": _get_table(weight.family),
            f"{_STATE_PREFIX}{state['quant_type']}": torch.tensor(
                list(json.dumps(state).encode()), dtype=torch.uint8
            ),
        }
