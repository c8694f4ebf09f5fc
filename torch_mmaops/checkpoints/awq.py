"""AWQ's `gemm` format.

qweight  int32 [k, n / 8]        field i of word c is column 8c + (0, 2, 4, 6, 1, 3, 5, 7)[i]
qzeros   int32 [groups, n / 8]   in the same order
scales   float [groups, n]
"""

from torch import Tensor

from torch_mmaops.checkpoints.base import Reader
from torch_mmaops.checkpoints.overrides import parse_dynamic_overrides, select_scheme
from torch_mmaops.checkpoints.scheme import Scheme, parse_group_size
from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.checkpoints.words import (
    WORD_BITS,
    WORD_DTYPES,
    add_sign_offset,
    get_word_count,
    unpack_words,
)
from torch_mmaops.layout.unpacked import Unpacked

BITS = 4  # The format defines its field order for this width only.
_FIELDS_PER_WORD = WORD_BITS // BITS


def unpack_nibbles(words: Tensor, count: int, interleaved: bool, signed: bool) -> Tensor:
    """Returns the first `count` codes of each row of words, in AWQ's order if `interleaved`."""
    fields = unpack_words(words, BITS, words.shape[1] * _FIELDS_PER_WORD)
    if interleaved:
        fields = fields.unflatten(1, (-1, 2, _FIELDS_PER_WORD // 2)).transpose(2, 3).flatten(1)
    return (add_sign_offset(fields, BITS) if signed else fields)[:, :count]


def get_awq_shapes(layer: StoredLayer, scheme: Scheme) -> dict[str, list[int]]:
    word_count, group_count = get_word_count(layer.n, BITS), scheme.get_group_count(layer.k)
    return {"qweight": [layer.k, word_count], "scales": [group_count, layer.n]}


def read_awq_weight(
    layer: StoredLayer, scheme: Scheme, interleaved: bool = True, signed: bool = False
) -> Unpacked:
    def read_columns(suffix: str, row_count: int) -> Tensor:
        words = layer.read_tensor(suffix, [row_count, get_word_count(layer.n, BITS)], WORD_DTYPES)
        return unpack_nibbles(words, layer.n, interleaved, signed).t()

    codes, group_count = read_columns("qweight", layer.k), scheme.get_group_count(layer.k)
    scales = layer.read_parameters("scales", [group_count, layer.n]).t()
    has_zero_points = layer.has_tensor("qzeros") or not scheme.symmetric
    zeros = read_columns("qzeros", group_count) if has_zero_points else None
    return scheme.create_weight(codes, scales, zeros)


def _parse_scheme(settings: Settings, default: Scheme) -> Scheme:
    return Scheme(
        settings.get_choice("bits", (BITS,), default=BITS),
        parse_group_size(settings.get_entry("group_size", default=default.group_size)),
        symmetric=not settings.get_bool("zero_point", not default.symmetric),
    )


class AwqReader(Reader):
    marker_suffixes = ("qweight", "qzeros")
    has_activation_scales = True

    def __init__(self, settings: Settings) -> None:
        settings.get_choice("version", ("gemm",), default="gemm", alias="format")
        if settings.get("backend") == "llm-awq":
            raise ValueError(f"{settings.get_entry('backend')} is 'llm-awq', which is not gemm")
        settings.check_unset("rotation", "rotated activations")
        self.scheme = _parse_scheme(settings, Scheme(BITS, 128, symmetric=False))
        self.overrides = parse_dynamic_overrides(settings, lambda x: _parse_scheme(x, self.scheme))
        # Only Quark writes pack_method. Its symmetric fields are two's complement.
        pack_method = settings.get_choice("pack_method", ("reorder", "order"), default="reorder")
        self.interleaved = pack_method == "reorder"
        self.signed = "pack_method" in settings and self.scheme.symmetric

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        candidates = self.overrides.find_values(layer.names) or [self.scheme]
        scheme = select_scheme(layer, candidates, get_awq_shapes)
        return read_awq_weight(layer, scheme, self.interleaved, self.signed)
