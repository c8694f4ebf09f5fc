"""The registry of elements: what one stored value means, and which C++ decoders read it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_mmaops.common import FLOAT_DTYPES, check_choice, check_type, get_dtype_name

PER_CHANNEL = -1  # The group_size of a weight with one group per row.
INTEGER_FAMILY = "int"
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
# The types of csrc/gpu/types.h.
GPU_TYPE_NAMES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    E4M3: "E4M3",
    E8M0: "E8M0",
    torch.uint8: "u8",
    torch.int8: "i8",
    None: "Absent",
}
GPU_TABLE_DECODER = "TableDecoder<Config>"  # It takes any table of 16 entries.
_DEFAULT_INTEGER_BITS = 4


@dataclass(frozen=True)
class Element:
    """One stored value: a dense float, an integer code, or a code that indexes `lookup_table`."""

    name: str
    bits: int
    cpu_decoder: str  # The `kName` of a decoder in csrc/cpu/decoders.h.
    gpu_decoder: str  # A type of csrc/gpu/decoders, over the kernel's Config.
    family: str | None = None  # The public `encoding` argument that selects it, if any does.
    dtype: torch.dtype = torch.uint8  # Of an unpacked value: a float, or one code per byte.
    # The value of each code, for a small float or a codebook; None if a code is its own value.
    lookup_table: tuple[float, ...] | None = field(default=None, compare=False, repr=False)
    default_zero_point: int = 0  # Applies where a weight stores no zero points or offsets.
    min_group_size: int = 16  # Every group_size is a multiple of it.
    default_group_size: int = 128
    scale_dtype: torch.dtype | None = None  # What `quantize` stores; None is the weight's dtype.

    def __hash__(self) -> int:
        return hash(self.name)  # The planners' caches hash it on every lookup.

    @property
    def is_quantized(self) -> bool:
        """Whether it is a code, which a scale multiplies."""
        return self.dtype not in FLOAT_DTYPES

    @property
    def is_integer(self) -> bool:
        """Whether a code is its own value. Only such an element has zero points or offsets."""
        return self.is_quantized and self.lookup_table is None

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of its bit planes, least significant first: (2, 1) for 3 bits."""
        powers = (1 << shift for shift in reversed(range(self.bits.bit_length())))
        return tuple(width for width in powers if self.bits & width)

    @property
    def container_bits(self) -> int:
        """The width of the field that kernels merge its planes into: 4 or 8 for a code."""
        return max(4, 1 << (self.bits - 1).bit_length())

    def check_group_size(self, group_size: int) -> None:
        check_type("group_size", group_size, int)
        if group_size != PER_CHANNEL and (group_size <= 0 or group_size % self.min_group_size):
            raise ValueError(
                f"group_size must be a positive multiple of {self.min_group_size}, or -1 for one "
                f"group per channel, got {group_size}"
            )

    def decode_values(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns a new tensor with the value of each stored element, before its zero point."""
        if self.lookup_table is None:
            return stored.to(dtype, copy=True)
        table = stored.new_tensor(self.lookup_table, dtype=dtype)
        return table.index_select(0, stored.flatten().int()).view(stored.shape)


def _define_float(dtype: torch.dtype) -> Element:
    gpu_decoder = f"DenseDecoder<Config, {GPU_TYPE_NAMES[dtype]}>"
    return Element(get_dtype_name(dtype), 8 * dtype.itemsize, "dense", gpu_decoder, dtype=dtype)


def define_integer(bits: int) -> Element:
    zero_point = 2 ** (bits - 1)
    return Element(
        f"int{bits}",
        bits,
        cpu_decoder=f"int{bits}",
        gpu_decoder=f"IntegerDecoder<Config, {bits}, u8, {zero_point}>",
        family=INTEGER_FAMILY,
        default_zero_point=zero_point,
    )


def _define_lookup(
    name: str,
    table: tuple[float, ...],
    decoders: tuple[str, str],
    group_size: int,
    scale_dtype: torch.dtype | None = None,
) -> Element:
    """A small float or a codebook, which is a family of its own."""
    return Element(
        name,
        (len(table) - 1).bit_length(),
        *decoders,
        family=name,
        lookup_table=table,
        default_group_size=group_size,
        scale_dtype=scale_dtype,
    )


def _define_byte(name: str, dtype: torch.dtype) -> Element:
    """The codes of a dequantize pattern in a compiled graph, whose zero point defaults to 0."""
    gpu_decoder = f"IntegerDecoder<Config, 8, {GPU_TYPE_NAMES[dtype]}, 0>"
    return Element(name, 8, name, gpu_decoder, dtype=dtype, min_group_size=32)


def _round_to_float32(*values: float) -> tuple[float, ...]:
    return tuple(torch.tensor(values, dtype=torch.float32, device="cpu").tolist())


def _add_sign_bit(*magnitudes: float) -> tuple[float, ...]:
    return _round_to_float32(*magnitudes, *(-float(x) for x in magnitudes))


_E4M3_VALUES = tuple(torch.arange(256, dtype=torch.uint8, device="cpu").view(E4M3).tolist())
_E2M1_VALUES = _add_sign_bit(0, 0.5, 1, 1.5, 2, 3, 4, 6)
_BNB_FP4_VALUES = _add_sign_bit(*(x / 12 for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)))
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# QLoRA's quantiles of the normal distribution.
_NF4_VALUES = _round_to_float32(
    *(-1, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302),
    *(-0.0910500363, 0, 0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417),
    *(0.4407098293, 0.5626170039, 0.7229568362, 1),
)
_E2M1_DECODERS = ("e2m1", "E2M1Decoder<Config>")

# A new encoding is one more definition here, and the two decoders that it names.
ELEMENTS = {
    element.name: element
    for element in (
        *map(_define_float, FLOAT_DTYPES),
        *map(define_integer, (2, 3, 4, 5, 6, 8)),
        _define_lookup(
            "fp8", _E4M3_VALUES, ("e4m3", "E4M3Decoder<Config>"), PER_CHANNEL, torch.float32
        ),
        _define_lookup("nvfp4", _E2M1_VALUES, _E2M1_DECODERS, 16, E4M3),
        _define_lookup("mxfp4", _E2M1_VALUES, _E2M1_DECODERS, 32, E8M0),
        _define_lookup("nf4", _NF4_VALUES, ("nf4", GPU_TABLE_DECODER), 64),
        _define_lookup("bnb_fp4", _BNB_FP4_VALUES, ("bnb_fp4", GPU_TABLE_DECODER), 64),
        _define_lookup("iq4", _IQ4_VALUES, ("iq4", GPU_TABLE_DECODER), 32),
        _define_byte("unsigned_byte", torch.uint8),
        _define_byte("signed_byte", torch.int8),
        # A compiled graph's float8 weight, whose codes may be NaN.
        Element(
            "float8_byte",
            8,
            "e4m3",
            "E4M3Decoder<Config, true>",
            dtype=E4M3,
            lookup_table=_E4M3_VALUES,
            min_group_size=32,
        ),
    )
}


def list_public_elements() -> list[Element]:
    """Returns the quantized elements that `pack_quantized` accepts."""
    return [element for element in ELEMENTS.values() if element.family]


def list_families() -> list[str]:
    """Returns the values of the public argument `encoding`."""
    return list(dict.fromkeys(element.family for element in ELEMENTS.values() if element.family))


def get_element(bits: int | None, family: str = INTEGER_FAMILY) -> Element:
    """Returns the element that `bits` and `encoding` select. None is the family's default width."""
    check_type("encoding", family, str)
    check_choice("encoding", family, list_families())
    by_bits = {element.bits: element for element in ELEMENTS.values() if element.family == family}
    if bits is None:
        return by_bits[_DEFAULT_INTEGER_BITS] if family == INTEGER_FAMILY else ELEMENTS[family]
    check_type("bits", bits, int)
    check_choice("bits" if len(by_bits) > 1 else f"bits of encoding={family!r}", bits, by_bits)
    return by_bits[bits]


def resolve_element(
    bits: int | None, group_size: int | None, family: str = INTEGER_FAMILY
) -> tuple[Element, int]:
    """Checks a quantizer's public arguments, and returns its element and group_size."""
    element = get_element(bits, family)
    if group_size is None:
        return element, element.default_group_size
    element.check_group_size(group_size)
    if element.scale_dtype in (E4M3, E8M0):  # The group is part of these formats' definition.
        check_choice(f"group_size of encoding={family!r}", group_size, [element.default_group_size])
    return element, group_size
