"""`MmaopsConfig`: the arguments of `convert`, as a transformers `quantization_config`."""

from dataclasses import asdict, fields
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_mmaops.integrations.conversion import Converter, Filter
from torch_mmaops.schedule.options import AmdOptions, NvidiaOptions, Options

QUANT_METHOD = "mmaops"


def _parse_options(values: dict[str, Any]) -> Options:
    """The inverse of `asdict(options)`."""
    vendor_options: dict[str, Any] = {
        vendor: options_type(**values[vendor])
        for vendor, options_type in (("amd", AmdOptions), ("nvidia", NvidiaOptions))
        if values.get(vendor) is not None
    }
    return Options(**values | vendor_options)


class MmaopsConfig(QuantizationConfigMixin):
    """Makes transformers quantize a plain checkpoint layer by layer, as it loads.

    The arguments are those of `convert`. `filter` receives layers on the meta device.
    """

    filter: Filter | None
    options: Options | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.quant_method: Any = QUANT_METHOD
        converter = Converter(*args, **kwargs)
        values = {field.name: getattr(converter, field.name) for field in fields(Converter)}
        vars(self).update(values, group_size=converter.get_scheme().group_size)

    def create_converter(self) -> Converter:
        return Converter(**{field.name: getattr(self, field.name) for field in fields(Converter)})

    def __eq__(self, other: object) -> bool:
        # The base class is a dataclass, whose `==` compares only quant_method.
        return isinstance(other, MmaopsConfig) and vars(self) == vars(other)

    def to_dict(self) -> dict[str, Any]:
        """Returns JSON values. `filter` becomes its name, which `from_dict` rejects."""
        values = dict(vars(self))
        if self.filter is not None:
            values["filter"] = getattr(self.filter, "__qualname__", type(self.filter).__name__)
        if self.options is not None:
            values["options"] = asdict(self.options)
        return values

    to_diff_dict = to_dict  # `repr` calls it, and the base class of 5.0 lacks it.

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        arguments = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if isinstance(arguments.get("options"), dict):
            arguments["options"] = _parse_options(arguments["options"])
        return super().from_dict(arguments, return_unused_kwargs, **kwargs)
