"""AutoRound's own format: GPTQ's or AWQ's tensors, with per-layer widths in `extra_config`."""

from torch_mmaops.checkpoints import awq
from torch_mmaops.checkpoints.base import Reader
from torch_mmaops.checkpoints.gptq import get_gptq_shapes, read_gptq_weight, read_zero_points
from torch_mmaops.checkpoints.overrides import select_scheme
from torch_mmaops.checkpoints.patterns import PatternTable
from torch_mmaops.checkpoints.scheme import INTEGER_WIDTHS, Scheme, parse_group_size
from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.layout.unpacked import Unpacked

# What each packing_format of GPTQ's layout subtracts from a zero point. Nothing wraps or borrows.
_ZERO_POINT_OFFSETS = {"auto_round:auto_gptq": 1, "auto_round": 0, "auto_round:gptqmodel": 0}
_AWQ_FORMAT = "auto_round:auto_awq"
# Early releases have no packing_format, and name a kernel in `backend`.
_LEGACY_BACKENDS = {
    "auto_round:gptq:exllamav2": "auto_round:auto_gptq",
    "auto_round:auto_gptq:exllamav2": "auto_round:auto_gptq",
    "auto_round:exllamav2": "auto_round",
}
_DENSE_BITS = 16


def _parse_packing_format(settings: Settings) -> str:
    formats = {name: name for name in (*_ZERO_POINT_OFFSETS, _AWQ_FORMAT)}
    if "packing_format" in settings or settings.get("backend") in (None, "auto"):
        return settings.get_choice("packing_format", formats, default="auto_round:auto_gptq")
    return (formats | _LEGACY_BACKENDS)[settings.get_choice("backend", formats | _LEGACY_BACKENDS)]


class AutoRoundReader(Reader):
    marker_suffixes = ("qweight", "qzeros")

    def __init__(self, settings: Settings) -> None:
        for name in ("rotation_config", "hadamard_config", "spinquant_config"):
            settings.check_unset(name, "rotated activations")
        self.packing_format = _parse_packing_format(settings)
        self.scheme = self._parse_scheme(settings)
        entries = settings.get_members("extra_config")
        # A key is a layer's name, or else a pattern that may match anywhere in one.
        self.schemes = {
            key: self._parse_scheme(Settings(entry), self.scheme)
            for key, entry in entries.items()
            if Settings(entry).get_integer("bits", self.scheme.bits) < _DENSE_BITS
        }
        self.patterns = PatternTable((f".*?{x}", entries[x], s) for x, s in self.schemes.items())

    def _parse_scheme(self, settings: Settings, default: Scheme | None = None) -> Scheme:
        settings.get_choice("data_type", ("int", "int_sym", "int_asym"), default="int")
        widths = (awq.BITS,) if self.packing_format == _AWQ_FORMAT else INTEGER_WIDTHS
        bits = settings.get_choice("bits", widths, default=default and default.bits)
        group_size = settings.get_entry(
            "group_size", default=default.group_size if default else 128
        )
        return Scheme(bits, parse_group_size(group_size), symmetric=False)

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        candidates = [self.schemes[name] for name in layer.names if name in self.schemes]
        candidates = candidates or [*self.patterns.find_values(layer.names), self.scheme]
        if self.packing_format == _AWQ_FORMAT:
            return awq.read_awq_weight(layer, select_scheme(layer, candidates, awq.get_awq_shapes))
        scheme = select_scheme(layer, candidates, get_gptq_shapes)
        zeros = read_zero_points(layer, scheme, version=2).short()
        return read_gptq_weight(layer, scheme, zeros + _ZERO_POINT_OFFSETS[self.packing_format])
