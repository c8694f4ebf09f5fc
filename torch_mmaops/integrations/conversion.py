"""`convert`: packs the linear layers and the experts of any model."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torch_mmaops.common import check_choice, check_type
from torch_mmaops.integrations.experts import PackedExperts, get_experts_layout, replace_experts
from torch_mmaops.integrations.gated_mlp import fuse_gated_mlps
from torch_mmaops.integrations.layer_roles import (
    find_adapted_experts,
    find_adapter_layers,
    find_classifier_heads,
    find_head_weight_ids,
    find_routers,
    find_ties,
    find_trainable_experts,
)
from torch_mmaops.integrations.layers import (
    dequantize_saved_weight,
    find_convertible_layers,
    get_rejection_reason,
    release_free_memory,
    replace_layer,
    transpose_if_conv1d,
)
from torch_mmaops.integrations.library_saves import wrap_save_methods
from torch_mmaops.nn import AUTO, Bits, pack_or_quantize, resolve_bits
from torch_mmaops.schedule.options import Options, encode_options
from torch_mmaops.torch_internals import get_own_parameters
from torch_mmaops.weights.elements import (
    INTEGER_FAMILY,
    Element,
    list_public_elements,
    resolve_element,
)
from torch_mmaops.weights.encoding import Encoding
from torch_mmaops.weights.packed_weight import PackedWeight, create_parameter
from torch_mmaops.weights.write_detector import WriteDetector

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[str, nn.Module], bool]
Stacks = dict[str, PackedWeight]  # By role.
WeightLoaders = Mapping[str, Callable[[], Tensor]]

_SYMMETRIC_HEAD_MIN_BITS = 8  # From this width, a head is quantized without zero points.
_MAX_LISTED_LAYERS = 3
_CLASSIFIER_REASON = "it is a classifier's head"
_ROUTER_REASON = "it is a mixture's router"
_TRAINABLE_EXPERTS_REASON = "its weights require a gradient, and packed experts are frozen"
_CONVERSION_HOOKS: list[Callable[[nn.Module], None]] = []


@dataclass
class Summary:
    """The result of `convert`. The byte counts include all of the model's parameters."""

    bytes_before: int
    bytes_after: int = 0
    converted: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # Maps a layer's name to the reason.
    encoding: str = ""  # Of the layers other than the head, such as "int4"; "" if only packed.

    @property
    def bytes_saved(self) -> int:
        return self.bytes_before - self.bytes_after

    def __str__(self) -> str:
        target = f" to {self.encoding}" if self.encoding else ""
        heading = (
            f"Converted {len(self.converted)} layers{target}: {self.bytes_before / 1e6:,.1f} MB to "
            f"{self.bytes_after / 1e6:,.1f} MB, {self.bytes_saved:,} bytes saved"
        )
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            names_by_reason.setdefault(reason, []).append(name)
        lines = [heading]
        for reason, names in names_by_reason.items():
            omitted_count = len(names) - _MAX_LISTED_LAYERS
            suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
            lines.append(f"Skipped {', '.join(names[:_MAX_LISTED_LAYERS])}{suffix}: {reason}")
        return "\n".join(lines)


class Scheme(NamedTuple):
    element: Element
    group_size: int
    symmetric: bool


class SelectedLayer(NamedTuple):
    names: list[str]
    is_head: bool


class Selection(NamedTuple):
    """Both dicts are keyed by a layer's first name."""

    layers: dict[str, SelectedLayer]
    skipped: dict[str, str]


def register_conversion_hook(hook: Callable[[nn.Module], None]) -> None:
    """Calls `hook(model)` after each conversion. A model library's integration registers one."""
    _CONVERSION_HOOKS.append(hook)


def finalize_model(model: nn.Module) -> None:
    """Updates the parents of layers that were replaced."""
    fuse_gated_mlps(model)
    wrap_save_methods(model)
    for hook in _CONVERSION_HOOKS:
        hook(model)


def _count_parameter_bytes(model: nn.Module) -> int:
    return sum(p.nbytes for p in model.parameters() if not nn.parameter.is_lazy(p))


@dataclass(frozen=True)
class Converter:
    """The validated arguments of `convert`, and its steps."""

    bits: Bits = AUTO  # An int or None once constructed.
    group_size: int | None = None
    symmetric: bool = False
    head_bits: int | None = 8
    filter: Filter | None = None
    options: Options | None = None
    verbose: bool = True
    encoding: str = INTEGER_FAMILY

    def __post_init__(self) -> None:
        is_element_stated = self.bits != AUTO or self.encoding != INTEGER_FAMILY
        vars(self).update(
            bits=resolve_bits(self.bits, self.encoding), _is_element_stated=is_element_stated
        )
        self.get_scheme()
        check_type("symmetric", self.symmetric, bool)
        integer_widths = [element.bits for element in list_public_elements() if element.is_integer]
        check_choice("head_bits", self.head_bits, (*integer_widths, None))
        if self.filter is not None and not callable(self.filter):
            raise TypeError(f"filter must be a function of (name, module), got {self.filter!r}")
        encode_options(self.options)

    def passes_filter(self, name: str, layer: nn.Module) -> bool:
        if self.filter is None:
            return True
        # A filter for linear layers reads attributes, such as in_features, that experts lack.
        with suppress(AttributeError) if get_experts_layout(layer) else nullcontext():
            return bool(self.filter(name, layer))
        return False

    def _find_dense_roles(self, model: nn.Module) -> dict[nn.Module, str]:
        """Returns the modules that stay dense for their role in the model, with the reason."""
        reasons: dict[nn.Module, str] = {}
        if self.bits:
            reasons |= dict.fromkeys(find_routers(model), _ROUTER_REASON)
            reasons |= dict.fromkeys(find_classifier_heads(model), _CLASSIFIER_REASON)
        else:
            reasons |= dict.fromkeys(find_trainable_experts(model), _TRAINABLE_EXPERTS_REASON)
        reasons |= dict.fromkeys(find_adapted_experts(model), "an adapter updates its parameters")
        return reasons | dict.fromkeys(find_adapter_layers(model), "it is a trainable adapter")

    def select_layers(self, model: nn.Module) -> Selection:
        """Reads no weight's values, so `model` may be on the meta device."""
        head_weight_ids, dense_roles = find_head_weight_ids(model), self._find_dense_roles(model)
        selection, quantized_layers = Selection({}, {}), {}
        layers = find_convertible_layers(model)
        for layer, names in layers.items():
            owner = layer.get_layers()["up"] if isinstance(layer, PackedExperts) else layer
            weight = get_own_parameters(owner).get("weight")
            is_head = weight is not None and id(weight) in head_weight_ids and self.bits is not None
            reason: str | None
            if not all(self.passes_filter(name, layer) for name in names):
                reason = "the filter left it out"
            elif isinstance(weight, PackedWeight) and (weight.bits or not self.bits):
                reason = f"it is already converted, to {weight.format.encoding.element.name}"
                if self._would_reencode(weight, is_head) and not get_rejection_reason(layer):
                    quantized_layers[names[0]] = SelectedLayer(names, is_head)
            elif layer in dense_roles:
                reason = dense_roles[layer]
            elif is_head and self.head_bits is None:
                reason = "it is the output head, and head_bits is None"
            else:
                reason = get_rejection_reason(layer)
            if reason:
                selection.skipped[names[0]] = reason
            else:
                selection.layers[names[0]] = SelectedLayer(names, is_head)
        # Calls with different filters build a mixed model, so the last one keeps the others' work.
        if all(layer.is_head for layer in selection.layers.values()):
            selection.layers.update(quantized_layers)
            for name in quantized_layers:
                del selection.skipped[name]
        for name, module in model.named_modules():
            is_stacked = any(p.ndim == 3 for p in module.parameters(False))
            if name.endswith("experts") and is_stacked and module not in layers:
                selection.skipped[name] = f"{type(module).__name__} is an unknown class of experts"
        return selection

    def _would_reencode(self, weight: PackedWeight, is_head: bool) -> bool:
        """Requantizing loses accuracy, so a default argument never causes it."""
        if self.bits is None or (is_head and self.head_bits is None):
            return False
        old, new = weight.format.encoding, self.get_encoding(weight.dtype, is_head)
        if new.element != old.element:
            return vars(self)["_is_element_stated"]
        return self.group_size is not None and new.group_size != old.group_size

    def get_scheme(self, is_head: bool = False) -> Scheme:
        """A head has integer codes, whatever the other layers have."""
        bits: Any = self.bits
        if not is_head or self.head_bits is None:
            return Scheme(*resolve_element(bits, self.group_size, self.encoding), self.symmetric)
        group_size = self.group_size if self.encoding == INTEGER_FAMILY else None
        symmetric = self.symmetric or self.head_bits >= _SYMMETRIC_HEAD_MIN_BITS
        return Scheme(*resolve_element(self.head_bits, group_size), symmetric)

    def get_encoding(self, dtype: torch.dtype, is_head: bool) -> Encoding:
        """Returns the encoding that `pack_weight` gives a weight of `dtype`."""
        if self.bits is None:
            return Encoding.for_dense(dtype)
        element, group_size, symmetric = self.get_scheme(is_head)
        return Encoding.for_quantized(element, dtype, group_size, symmetric)

    def _pack_tensor(self, name: str, weight: Tensor, is_head: bool = False) -> PackedWeight:
        element, group_size, symmetric = self.get_scheme(is_head)
        bits = None if self.bits is None else element.bits
        family = element.family or INTEGER_FAMILY
        try:
            return pack_or_quantize(weight, bits, group_size, symmetric, family, self.options)
        except ValueError as error:
            raise ValueError(f"cannot convert {name or 'the layer'}: {error}") from error

    def pack_weight(
        self, name: str, layer: nn.Module, weight: Tensor, is_head: bool
    ) -> PackedWeight:
        """`weight` has the orientation of `layer.weight`."""
        weight = transpose_if_conv1d(layer, weight)
        return create_parameter(self._pack_tensor(name, weight, is_head))

    def pack_stacks(self, name: str, experts: nn.Module, key: str, weight: Tensor) -> Stacks:
        """`weight` has the layout of the parameter `key` of dense `experts`."""
        projections = get_experts_layout(experts).split_weight(key, weight.detach())
        return {role: self._pack_tensor(f"{name}.{key}", x) for role, x in projections.items()}

    def _pack_experts(
        self, name: str, experts: nn.Module, packed: Mapping[str, Any], loaders: WeightLoaders
    ) -> Stacks:
        if isinstance(experts, PackedExperts):
            return {role: self._pack_tensor(name, x) for role, x in experts.get_stacks().items()}
        stacks: Stacks = {}
        for key in get_experts_layout(experts).weight_keys:
            load = loaders.get(f"{name}.{key}", partial(experts.get_parameter, key))
            stacks |= packed.get(f"{name}.{key}") or self.pack_stacks(name, experts, key, load())
        return stacks

    def convert_layers(
        self,
        model: Any,
        selection: Selection,
        packed_weights: Mapping[str, Any] | None = None,
        weight_loaders: WeightLoaders | None = None,
    ) -> Any:
        """Replaces the selected layers, and sets `model.mmaops_summary`.

        Both mappings are keyed by a linear layer's name, or by a parameter's name for experts.

        Args:
            packed_weights: Results of `pack_weight` or `pack_stacks` that are already computed.
            weight_loaders: A function that reads the weight from its file.
        """
        from tqdm.auto import tqdm

        packed_weights, weight_loaders = packed_weights or {}, weight_loaders or {}
        summary = Summary(_count_parameter_bytes(model), skipped=dict(selection.skipped))
        summary.encoding = self.get_scheme().element.name if self.bits else ""
        layers = {name: model.get_submodule(name) for name in selection.layers}
        layers = {name: layer for name, layer in layers.items() if not get_experts_layout(layer)}
        weight_ids = {name: id(layer.weight) for name, layer in layers.items()}
        # Keyed by the dense weight's id, so that tied weights stay tied.
        packed_by_id = {weight_ids[k]: x for k, x in packed_weights.items() if k in weight_ids}
        ties = find_ties(model, layers)
        del layers  # It would keep the replaced layers' weights alive.
        pending_replacements = []
        for name, (names, is_head) in tqdm(
            selection.layers.items(),
            "Converting",
            unit="layer",
            leave=False,
            disable=not self.verbose,
        ):
            layer, weight_id = model.get_submodule(name), weight_ids.get(name)
            if weight_id is None:
                stacks = self._pack_experts(name, layer, packed_weights, weight_loaders)
                replace = partial(replace_experts, names=names, stacks=stacks)
            else:
                if weight_id not in packed_by_id:
                    # A tied head that is converted again has its exact values in the embedding.
                    weight = ties.get(name, layer.weight)
                    weight = weight_loaders[name]() if name in weight_loaders else weight
                    packed_by_id[weight_id] = self.pack_weight(name, layer, weight, is_head)
                    if name in ties:
                        packed_by_id[weight_id].packed_storage.tie(WriteDetector(ties[name]))
                replace = partial(replace_layer, names=names, weight=packed_by_id[weight_id])
            if self.bits is None:  # Packing is lossless, and deferring would double the memory.
                model = replace(model, options=self.options)
            else:
                pending_replacements.append(replace)
            summary.converted.append(name)
            release_free_memory()
        # Quantization is lossy, so no layer is replaced until all have succeeded.
        for replace in pending_replacements:
            model = replace(model, options=self.options)
        for name, reason in selection.skipped.items():
            if reason in (_CLASSIFIER_REASON, _ROUTER_REASON):  # 0.1.0 saved it quantized.
                model.get_submodule(name).register_load_state_dict_pre_hook(dequantize_saved_weight)
        finalize_model(model)

        summary.bytes_after = _count_parameter_bytes(model)
        model.mmaops_summary = summary
        if self.verbose:
            print(summary, file=sys.stderr)
        return model


def convert(
    model: Model,
    bits: Bits = AUTO,
    group_size: int | None = None,
    symmetric: bool = False,
    *,
    encoding: str = INTEGER_FAMILY,
    head_bits: int | None = 8,
    filter: Filter | None = None,
    options: Options | None = None,
    verbose: bool = True,
) -> Model:
    """Replaces every nn.Linear and GPT-2 Conv1D in `model` with a `Linear`, in place.

    The experts of transformers' mixtures become stacks, and their routers stay dense.

    Args:
        bits: By default the encoding's own, which is 4 for integers. None packs without quantizing.
        group_size: A multiple of 16, or -1 for one group per row; by default the encoding's own.
            The last group may be partial.
        encoding: As for `quantize`: "int", "fp8", "nvfp4", "mxfp4", "nf4" and so on.
        head_bits: The width of the output head's integers, if the model is quantized; None skips
            it. An embedding tied to the head keeps its own values, and the head follows its writes.
        filter: Called with a layer's name and module; returns False to skip the layer.
        verbose: Shows a progress bar and prints `model.mmaops_summary`.

    Returns:
        `model`; or, if that is itself a linear layer, its replacement.
    """
    check_type("model", model, nn.Module)
    converter = Converter(
        bits, group_size, symmetric, head_bits, filter, options, verbose, encoding
    )
    return converter.convert_layers(model, converter.select_layers(model))
