"""The interfaces of a format's reader and writer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from torch_mmaops.checkpoints.settings import Settings
from torch_mmaops.checkpoints.stored_layer import StoredLayer, StoredTensor
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.unpacked import Unpacked

# The parameters of quantized activations and KV caches. Activations are never rounded here.
_ACTIVATION_PARAMETER = re.compile(
    r"\.((input|output|[qkv]|kv|prob|prob_output)_(scale|scale_2|zero_point|global_scale)"
    r"|activation_scale|act_scale)$"
)


class Reader:
    marker_suffixes: ClassVar[tuple[str, ...]]  # A layer with any of these tensors is quantized.
    has_activation_scales: ClassVar[bool] = False  # Whether `{activation}.scales` may be stored.

    def __init__(self, settings: Settings) -> None:
        """Raises ValueError for an unsupported setting."""

    def split_stacks(self, tensors: dict[str, StoredTensor]) -> None:
        """Replaces each stack of experts with `{experts}.{index}.{projection}.{suffix}`."""

    def get_layer_name(self, key: str) -> str | None:
        """Returns the name of the quantized layer that this tensor identifies, if it does."""
        names = (key.removesuffix(f".{suffix}") for suffix in self.marker_suffixes)
        return next((name for name in names if name != key), None)

    def inspect_layers(self, layers: Sequence[StoredLayer], metadata: Mapping[str, str]) -> None:
        """Is called once before `read_layer`, to decide what the settings do not."""

    def read_layer(self, layer: StoredLayer) -> Unpacked:
        raise NotImplementedError


class LayerFormat(NamedTuple):
    weight: WeightFormat
    class_name: str  # Of the dense module: a linear layer, or the experts that this is one of.
    is_merged_expert: bool = False  # Whether transformers stacks it with others as it loads it.

    @property
    def is_conv1d(self) -> bool:
        return self.class_name == "Conv1D"


class Writer:
    """Both methods raise ValueError for a weight that the format cannot represent exactly."""

    format_name: ClassVar[str]
    config: dict[str, Any]
    metadata: Mapping[str, str] = {}

    def __init__(self, layers: Mapping[str, LayerFormat], dense_names: list[str]) -> None:
        """Sets `config` for the quantized `layers` and the dense ones."""

    def write_layer(self, name: str, weight: Unpacked) -> dict[str, Tensor]:
        """Returns the layer's tensors by suffix."""
        raise NotImplementedError

    def join_stacks(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes every layer's tensors, and stacks the experts' if the format does."""
        return tensors


def check_representable(
    name: str, weight: WeightFormat, families: Sequence[str], *, allow_act_order: bool = False
) -> None:
    """Rejects an element outside `families`, and parameters that no writer's format has."""
    encoding = weight.encoding
    if encoding.element.family not in families:
        raise ValueError(f"{name} is {encoding.element.name}")
    if encoding.offset_dtype:
        raise ValueError(f"{name} has offsets")
    if encoding.has_global_scale and encoding.element.family != "nvfp4":
        raise ValueError(f"{name} has a global scale")
    if weight.act_order and not allow_act_order:
        raise ValueError(f"{name} is act-order")


def is_activation_parameter(key: str) -> bool:
    return _ACTIVATION_PARAMETER.search(key) is not None


def get_name_in_block(name: str) -> str:
    """Maps "model.layers.7.mlp.up_proj" to "mlp.up_proj", and a layer outside the blocks to ""."""
    return "".join(re.split(r"\.\d+\.", name, maxsplit=1)[1:])
