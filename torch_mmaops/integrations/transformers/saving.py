"""`save_pretrained` of a model with packed layers: writes a public format without loss, or raises.

transformers gets the tensors to save from the model's `hf_quantizer`, before it writes any file.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.configuration_utils import PreTrainedConfig
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_mmaops.integrations.experts import PackedExperts
from torch_mmaops.integrations.layers import transpose_if_conv1d
from torch_mmaops.integrations.transformers.config import QUANT_METHOD
from torch_mmaops.integrations.transformers.saved_layers import (
    StoredNames,
    create_unrepresentable_error,
    serialize_layers,
)
from torch_mmaops.integrations.transformers.scaled_activation import ScaledActivation
from torch_mmaops.weights.packed_weight import PackedWeight


class SavedConfig(QuantizationConfigMixin):
    """A `quantization_config` dict as an object, which transformers and peft expect."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)

    to_diff_dict = QuantizationConfigMixin.to_dict  # `repr` calls it, and 5.0 lacks it.


def _is_quantized(weight: Tensor) -> bool:
    return isinstance(weight, PackedWeight) and weight.format.encoding.is_quantized


def _unshare_config(model: nn.Module) -> None:
    """Copies the model's config before it is modified, since another model may refer to it."""
    memo: dict[int, Any] = {}
    owners = [m for m in model.modules() if isinstance(vars(m).get("config"), PreTrainedConfig)]
    for module in owners:
        module.config = copy.deepcopy(module.config, memo)


def _find_packed_experts(model: nn.Module) -> dict[str, PackedExperts]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, PackedExperts)}


def _get_dense_state(model: PreTrainedModel, meta_model: nn.Module) -> dict[str, Tensor]:
    """Returns all but the quantized weights, in the architecture's orientation."""
    expected_state, state = meta_model.state_dict(), {}
    tensors = model.state_dict(keep_vars=True)
    for name, experts in _find_packed_experts(model).items():
        layers = set(experts.get_layers().values())
        for child_name in (key for key, x in experts.named_children() if x in layers):
            for suffix in ("weight", "bias"):
                tensors.pop(f"{name}.{child_name}.{suffix}", None)
        dense = experts.get_dense_biases()
        if not any(map(_is_quantized, experts.get_stacks().values())):
            dense |= experts.get_dense_weights()
        tensors |= {f"{name}.{key}": x for key, x in dense.items()}
    for key, tensor in tensors.items():
        if type(tensor) in (Tensor, nn.Parameter):
            state[key] = tensor.detach()
        elif type(tensor) is not PackedWeight:
            raise ValueError(f"cannot save {key}, which is a {type(tensor).__name__}")
        elif key not in expected_state or expected_state[key].numel() != tensor.numel():
            raise ValueError(f"cannot save {key}: the model's config describes no such weight")
        elif not _is_quantized(tensor):
            layer = meta_model.get_submodule(key.removesuffix(".weight"))
            state[key] = transpose_if_conv1d(layer, tensor.dequantize())
    return state


def _find_intact_ties(
    ties: dict[str, str], state: dict[str, Tensor], weights: dict[str, PackedWeight]
) -> set[str]:
    """Returns the keys that need not be written, since transformers restores them by tying."""

    def is_intact(target: str, source: str) -> bool:
        if target in state and source in state:
            return state[target].equal(state[source])
        layers = [weights.get(key.removesuffix(".weight")) for key in (target, source)]
        return layers[0] is layers[1] is not None

    return {target for target, source in ties.items() if is_intact(target, source)}


def _serialize_model(
    model: PreTrainedModel, reverts_renamings: bool
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and metadata, and updates the model's config to describe them."""
    for name, module in model.named_modules():
        if isinstance(module, ScaledActivation):
            raise create_unrepresentable_error(f"{name} has AWQ's activation scales")
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype  # transformers' last save has left a string.
    with torch.device("meta"):
        meta_model = type(model)(config)
    state, ties = _get_dense_state(model, meta_model), meta_model.all_tied_weights_keys
    parameters: Any = model.named_parameters(remove_duplicate=False)
    weights = {
        key.removesuffix(".weight"): x for key, x in parameters if _is_quantized(x) and x.ndim == 2
    }
    stacks = {name: x.get_stacks() for name, x in _find_packed_experts(model).items()}
    stacks = {name: x for name, x in stacks.items() if any(map(_is_quantized, x.values()))}
    tied_keys = _find_intact_ties(ties, state, weights)
    # An encoder-decoder's flag also ties its embeddings, and can scale its output. transformers
    # does not tie a head whose values differ in the file.
    must_untie = len(tied_keys) < len(ties) and not model.config.is_encoder_decoder
    tied_keys = set() if must_untie else tied_keys
    weights = {name: x for name, x in weights.items() if f"{name}.weight" not in tied_keys}
    names = StoredNames(model, meta_model, reverts_renamings)
    layers = serialize_layers(weights, stacks, meta_model, names) if weights or stacks else None

    _unshare_config(model)
    vars(model.config).pop("quantization_config", None)
    if layers:
        model.config.quantization_config = SavedConfig(**layers.config)
    if must_untie:
        model.config.tie_word_embeddings = False
        model.config.get_text_config(decoder=True).tie_word_embeddings = False
    state = {key: tensor for key, tensor in state.items() if key not in tied_keys}
    # A shared tensor that the config does not tie must be written under each of its keys.
    key_by_address = {tensor.data_ptr(): key for key, tensor in state.items()}
    state = {k: x if key_by_address[x.data_ptr()] == k else x.clone() for k, x in state.items()}
    if layers is None:
        return state, {}
    state |= layers.tensors
    return {names.get_stored_key(key): state[key] for key in sorted(state)}, layers.metadata


class SavingQuantizer(HfQuantizer):
    """The part of the `HfQuantizer` interface that saving, training and compiling use."""

    is_trainable = is_compileable = True
    # False if the model also has another quantizer's layers, a mix that no format represents.
    # Stored pickles contain this attribute's name.
    is_alone = True
    reverts_renamings = True  # The caller's save_original_format.

    def prepare_arguments(self, model: PreTrainedModel, arguments: dict[str, Any]) -> None:
        """Takes over `save_pretrained`'s renaming of a quantized model: see `StoredNames`."""
        if any(map(_is_quantized, model.parameters())):
            self.reverts_renamings = arguments.get("save_original_format", True)
            arguments["save_original_format"] = False

    def is_serializable(self) -> bool:
        return self.is_alone

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> Any:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return model.state_dict(keep_vars=True), {}
        return _serialize_model(model, self.reverts_renamings)


def attach_saving_quantizer(model: PreTrainedModel) -> None:
    previous = getattr(model, "hf_quantizer", None)
    if not isinstance(previous, SavingQuantizer):
        quantizer = SavingQuantizer(SavedConfig(quant_method=QUANT_METHOD))
        quantizer.is_alone = previous is None
        vars(model)["hf_quantizer"] = quantizer
