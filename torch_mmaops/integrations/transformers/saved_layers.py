"""Converts a model's quantized layers and experts to the first public format that is exact."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from torch_mmaops.checkpoints import WRITERS
from torch_mmaops.checkpoints.base import LayerFormat, Writer, get_name_in_block
from torch_mmaops.checkpoints.dequantized_head import get_metadata_key, write_head
from torch_mmaops.integrations.experts import find_experts_modules, get_experts_layout
from torch_mmaops.integrations.layers import find_linear_layers, is_conv1d, transpose_if_conv1d
from torch_mmaops.integrations.transformers.name_map import is_expert_converter
from torch_mmaops.integrations.transformers.stored_experts import EXPERT_KEY, PROJECTION_NAMES
from torch_mmaops.torch_internals import get_own_parameters
from torch_mmaops.weights.packed_weight import PackedWeight

_GROUP_ALIGNMENT = 32  # Every format can store rows of a multiple of this many columns.
_MAX_METADATA_BYTES = 90_000_000  # safetensors limits a header to 100 MB.
_CPU = torch.device("cpu")

Stacks = dict[str, dict[str, PackedWeight]]  # By the module's name, then by role.


class SerializedLayers(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


class StoredNames:
    """The names that a quantized model's tensors get in the file.

    This reverts transformers' renamings, but not its converters, which merge or split tensors: it
    cannot apply those to dense tensors as it loads a quantized checkpoint.
    """

    def __init__(self, model: Any, meta_model: Any, reverts_renamings: bool) -> None:
        mapping = get_model_conversion_mapping(meta_model, add_legacy=False)
        conversions = getattr(model, "_weight_conversions", None)
        if conversions is None:  # transformers reverts a change of prefix only if it made one.
            conversions = [x for x in mapping if type(x).__name__ != "PrefixChange"]
        renamings = [
            x for x in conversions if reverts_renamings and not isinstance(x, WeightConverter)
        ]
        self._experts_names = {
            x for names in find_experts_modules(meta_model).values() for x in names
        }
        self._reverse_renamings = [x.reverse_transform() for x in reversed(renamings)]
        self._reverse_converters = [
            x.reverse_transform() for x in mapping if is_expert_converter(x)
        ]

    def get_stored_key(self, key: str) -> str:
        match = EXPERT_KEY.fullmatch(key)
        if match and match["module"] in self._experts_names:  # A projection keeps its name.
            module = self.get_stored_key(f"{match['module']}.0.weight").removesuffix(".0.weight")
            return module + key.removeprefix(match["module"])
        for renaming in self._reverse_renamings:
            key, _ = renaming.rename_source_key(key)
        return key

    def list_aliases(self, name: str) -> list[str]:
        """Returns a layer's `name`, and its name in the file if different."""
        return list(
            dict.fromkeys([name, self.get_stored_key(f"{name}.weight").removesuffix(".weight")])
        )

    def find_merged_projection(self, stack_key: str, role: str) -> str | None:
        """Returns the name of the per-expert layers that transformers stacks, if it does."""
        for converter in self._reverse_converters:
            if converter.rename_source_key(stack_key)[1]:
                words = re.findall(r"\w+", " ".join(converter.target_patterns))
                return next((name for name in PROJECTION_NAMES[role] if name in words), None)
        return None


class _Layer(NamedTuple):
    weight: PackedWeight
    format: LayerFormat


def create_unrepresentable_error(reason: str) -> ValueError:
    return ValueError(
        f"no public format represents this quantized model exactly ({reason}). "
        f"Save its state_dict instead"
    )


def _split_stacks(stacks: Stacks, meta_model: nn.Module, names: StoredNames) -> dict[str, _Layer]:
    layers = {}
    for module_name, module_stacks in stacks.items():
        module = meta_model.get_submodule(module_name)
        class_name, layout = type(module).__name__, get_experts_layout(module)
        for role, stack in module_stacks.items():
            projection = names.find_merged_projection(
                f"{module_name}.{layout.projections[role].weight_key}", role
            )
            layer_format = LayerFormat(stack.format.expert_format, class_name, bool(projection))
            for index in range(len(stack)):
                name = f"{module_name}.{index}.{projection or PROJECTION_NAMES[role][0]}"
                layers[name] = _Layer(stack[index], layer_format)  # type: ignore[arg-type]
    return layers


def _list_dense_mixture_layers(meta_model: nn.Module, stacks: Stacks) -> list[str]:
    """Returns the routers and the dense experts, which other readers construct as linear layers."""
    names = []
    for name in (name for x in find_experts_modules(meta_model).values() for name in x):
        if name not in stacks:
            names.append(rf"re:{re.escape(name)}\..*" if stacks else r"re:.*\.experts\..*")
        parent_name = name.rpartition(".")[0]
        for child_name, child in meta_model.get_submodule(parent_name).named_children():
            weight = get_own_parameters(child).get("weight")
            if weight is not None and weight.ndim == 2 and not isinstance(child, nn.Linear):
                names.append(f"{parent_name}.{child_name}")
    return list(dict.fromkeys(names))


def _is_patched(module: nn.Module, quant_method: str) -> bool:
    """Whether transformers loads this module as linear layers, as it does Llama 4's experts."""
    patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
    return patch is not None and quant_method in patch["quantization_methods"]


def _create_stack_guards(
    meta_model: nn.Module, stacks: Stacks, names: StoredNames, quant_method: str
) -> dict[str, Tensor]:
    """Returns an empty tensor for each stack that transformers cannot load, so that it raises.

    It would otherwise initialize that stack randomly.
    """
    guards: dict[str, Tensor] = {}
    for module, (name, *_) in find_experts_modules(meta_model).items():
        if name not in stacks and _is_patched(module, quant_method):
            raise ValueError(f"transformers would not load the dense {name} from it")
        if name in stacks and not _is_patched(module, quant_method) and quant_method != "mxfp4":
            for role, projection in get_experts_layout(module).projections.items():
                if not names.find_merged_projection(key := f"{name}.{projection.weight_key}", role):
                    guards[key] = torch.empty(0)
    return guards


def _write_layers(writer: Writer, layers: dict[str, _Layer]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, (weight, _) in layers.items():
        unpacked = weight.unpack().to(_CPU).merge_super_groups()
        parts = writer.write_layer(name, unpacked) if weight.bits else {"weight": unpacked.values}
        tensors |= {f"{name}.{suffix}": x.contiguous() for suffix, x in parts.items()}
    return writer.join_stacks(tensors)


def _serialize_in_first_format(
    weights: dict[str, PackedWeight], stacks: Stacks, meta_model: nn.Module, names: StoredNames
) -> SerializedLayers:
    layers, dense_names = {}, _list_dense_mixture_layers(meta_model, stacks)
    for module, module_names in find_linear_layers(meta_model).items():
        for name in module_names:
            if name in weights:
                class_name = "Conv1D" if is_conv1d(module) else "Linear"
                layers[name] = _Layer(weights[name], LayerFormat(weights[name].format, class_name))
            else:
                dense_names.append(name)
    layers |= _split_stacks(stacks, meta_model, names)
    dense_names += [name for name, layer in layers.items() if not layer.weight.bits]
    dense_names = [
        alias
        for name in dense_names
        for alias in ([name] if name.startswith("re:") else names.list_aliases(name))
    ]
    formats = {
        alias: layer.format
        for name, layer in layers.items()
        for alias in names.list_aliases(name)
        if layer.weight.bits
    }
    reasons = []
    for writer_type in WRITERS:
        try:
            writer = writer_type(formats, dense_names)
            tensors = _create_stack_guards(meta_model, stacks, names, writer.config["quant_method"])
            tensors |= _write_layers(writer, layers)
            return SerializedLayers(writer.config, tensors, dict(writer.metadata))
        except ValueError as error:
            reasons.append(f"{writer_type.format_name}: {error}")
    raise create_unrepresentable_error("; ".join(reasons))


def serialize_layers(
    weights: dict[str, PackedWeight], stacks: Stacks, meta_model: nn.Module, names: StoredNames
) -> SerializedLayers:
    """Those of `weights` that are outside the blocks, or fit no format, are dequantized."""
    linear_names = [name for x in find_linear_layers(meta_model).values() for name in x]
    linear_weights = {name: weights[name] for name in linear_names if name in weights}
    block_weights = {name: x for name, x in linear_weights.items() if get_name_in_block(name)}
    if not block_weights and not stacks and not (block_weights := linear_weights):
        raise create_unrepresentable_error("only its embeddings are quantized")
    try:
        result = _serialize_in_first_format(block_weights, stacks, meta_model, names)
    except ValueError:  # A vision tower's layers may have sizes that no format does.
        aligned = {
            name: x for name, x in block_weights.items() if x.shape[1] % _GROUP_ALIGNMENT == 0
        }
        if len(aligned) == len(block_weights) or not (aligned or stacks):
            raise
        block_weights = aligned
        result = _serialize_in_first_format(block_weights, stacks, meta_model, names)
    for name in sorted(weights.keys() - block_weights.keys()):
        unpacked = weights[name].unpack().to(_CPU)
        dense, result.metadata[get_metadata_key(name)] = write_head(unpacked, weights[name].dtype)
        dense = transpose_if_conv1d(meta_model.get_submodule(name), dense)
        result.tensors[f"{name}.weight"] = dense.contiguous()
        if sum(map(len, result.metadata.values())) > _MAX_METADATA_BYTES:
            raise create_unrepresentable_error(f"{name} has too many scales for a file's metadata")
    return result
