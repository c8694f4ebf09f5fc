"""The per-layer schemes of GPTQModel's `dynamic` setting, for GPTQ and AWQ."""

from collections.abc import Callable

from torch_mmaops.checkpoints.patterns import PatternTable
from torch_mmaops.checkpoints.scheme import Scheme
from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.checkpoints.stored_layer import StoredLayer


def parse_dynamic_overrides(
    settings: Settings, parse_scheme: Callable[[Settings], Scheme]
) -> PatternTable[Scheme]:
    """Patterns that start with "-:" name dense layers, which their tensors identify instead."""
    return PatternTable(
        (pattern.removeprefix("+:"), entry, parse_scheme(Settings(entry)))
        for pattern, entry in settings.get_members("dynamic").items()
        if not pattern.startswith("-:")
    )


def select_scheme(
    layer: StoredLayer,
    candidates: list[Scheme],
    get_shapes: Callable[[StoredLayer, Scheme], dict[str, list[int]]],
) -> Scheme:
    """Returns the first candidate that agrees with the layer's shapes.

    The first matching pattern applies, but transformers sorts the patterns as it saves a config.
    """
    errors = []
    for scheme in candidates:
        try:
            for suffix, shape in get_shapes(layer, scheme).items():
                layer.check_shape(suffix, shape)
        except ValueError as error:
            errors.append(error)
        else:
            return scheme
    raise errors[0]
