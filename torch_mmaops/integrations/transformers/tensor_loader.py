"""Sorts a checkpoint's tensors into those to pack, and those that it has transformers load."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from torch_mmaops.checkpoints import is_quantized_key
from torch_mmaops.checkpoints.base import Reader, get_name_in_block, is_activation_parameter
from torch_mmaops.checkpoints.dequantized_head import get_metadata_key, read_head
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.integrations.embedding import get_embedding_rejection_reason
from torch_mmaops.integrations.experts import (
    find_experts_modules,
    get_experts_layout,
    get_experts_rejection_reason,
)
from torch_mmaops.integrations.layers import (
    find_linear_layers,
    get_rejection_reason,
    transpose_if_conv1d,
)
from torch_mmaops.integrations.transformers.files import Checkpoint
from torch_mmaops.integrations.transformers.name_map import NameMap
from torch_mmaops.integrations.transformers.placeholders import create_placeholder, get_tied_keys
from torch_mmaops.integrations.transformers.stored_experts import (
    StoredExperts,
    find_dense_stacks,
    find_stored_experts,
)
from torch_mmaops.layout.unpacked import Unpacked

# Buffers that older releases of transformers saved, and that models now compute.
_LEGACY_BUFFER = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|\.inv_freq$")
_MERGED_REASON = "transformers merges or splits its weight"
_MAX_LISTED_KEYS = 5


def _format_keys(keys: Iterable[str]) -> str:
    keys = sorted(keys)
    omitted_count = len(keys) - _MAX_LISTED_KEYS
    listed = ", ".join(keys[:_MAX_LISTED_KEYS])
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def check_no_missing_keys(keys: Iterable[str]) -> None:
    if keys := list(keys):
        raise ValueError(f"the checkpoint is missing {_format_keys(keys)}")


def check_no_unexpected_keys(keys: Iterable[str]) -> None:
    if keys := list(keys):
        raise ValueError(
            f"the checkpoint has the unexpected tensors {_format_keys(keys)}: ignoring them could "
            f"change the model's results"
        )


class TensorLoader:
    """A `deferred` dict maps the key of each weight that gets a placeholder to its stored key."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        meta_model: Any,
        model_kwargs: dict[str, Any],
        has_new_head: bool,
    ) -> None:
        """`model_kwargs` go to transformers. If `has_new_head`, the class is not the saved one."""
        self.checkpoint, self.tensors = checkpoint, checkpoint.unread_tensors
        self.meta_model, self.model_kwargs = meta_model, model_kwargs
        self.has_new_head = has_new_head
        self.names = NameMap(meta_model, model_kwargs.get("key_mapping"))
        self.modules, self.expected_state = self.names.modules, self.names.expected_state
        self.linear_names = {names[0] for names in find_linear_layers(meta_model).values()}
        self.loading_info: dict[str, Any] = {}
        self.experts_names = {
            names[0]: names
            for module, names in find_experts_modules(meta_model).items()
            if not get_experts_rejection_reason(module)
        }
        self.layouts: dict[str, Any] = {
            x: get_experts_layout(self.modules[x]) for x in self.experts_names
        }
        self.quantized_experts = self._merge_dense_experts()

    def _drop_empty_guards(self) -> None:
        """`save_pretrained` writes them so that transformers rejects what it would misread."""
        for stored_key in [key for key, stored in self.tensors.items() if stored.shape == [0]]:
            expected = self.expected_state.get(self.names.get_model_key(stored_key))
            if expected is None or expected.numel():
                del self.tensors[stored_key]

    def _merge_dense_experts(self) -> list[StoredExperts]:
        """Replaces dense experts by their stacks. Returns the modules that have quantized ones."""
        reader, quantized_experts = self.checkpoint.reader, []
        if reader is not None:
            self._drop_empty_guards()
            reader.split_stacks(self.tensors)
        is_quantized = is_quantized_key if reader is None else reader.get_layer_name
        for experts in find_stored_experts(self.tensors, self.layouts, self.names):
            experts.merge_dense_tensors("bias")
            if any(map(is_quantized, experts.keys)):
                quantized_experts.append(experts)
            else:
                experts.merge_dense_tensors("weight")
                self._check_experts_are_read(experts)
        return quantized_experts

    def _check_experts_are_read(self, experts: StoredExperts) -> None:
        """transformers would merge a remaining tensor into a stack."""
        check_no_unexpected_keys(x for x in experts.list_unread_keys() if not self._can_drop(x))
        for key in list(experts.list_unread_keys()):
            del self.tensors[key]

    def defer_experts(self, experts: StoredExperts) -> dict[str, str]:
        """Returns the entries of `deferred` for a module whose experts have all been read."""
        self._check_experts_are_read(experts)
        keys = experts.layout.weight_keys
        return {f"{experts.model_name}.{key}": f"{experts.stack_prefix}.{key}" for key in keys}

    def _get_rejection_reason(self, name: str) -> str | None:
        if isinstance(self.modules[name], nn.Embedding):
            return get_embedding_rejection_reason(self.modules[name])
        if name not in self.linear_names:
            return "it is not a linear layer or an embedding"
        return get_rejection_reason(self.modules[name])

    def _has_expected_shape(self, stored_key: str) -> bool:
        """Raises for a mismatch, unless the caller has passed ignore_mismatched_sizes."""
        stored = self.tensors[stored_key]
        expected = self.expected_state.get(self.names.get_model_key(stored_key))
        if expected is None or stored.shape == list(expected.shape):
            return True
        if self.checkpoint.arguments.ignore_mismatched_sizes:
            return False
        raise ValueError(
            f"{stored.location} must have shape {list(expected.shape)}, got {stored.shape}"
        )

    def _find_dense_weights(self) -> dict[str, str]:
        """Returns every module that could be packed, and whose `weight` is stored."""
        keys = {self.names.get_model_key(x): x for x in self.tensors if x.endswith(".weight")}
        return {
            name: stored_key.removesuffix(".weight")
            for key, stored_key in keys.items()
            if key in self.expected_state
            and (name := str(key).removesuffix(".weight")) in self.modules
            and not self._get_rejection_reason(name)
        }

    def find_plain_weights(self) -> dict[str, str]:
        """Returns the weights of a plain checkpoint that can be deferred."""
        for key in filter(is_quantized_key, self.tensors):
            if self.names.get_model_key(key) not in self.expected_state:
                raise ValueError(
                    f"the checkpoint has {self.tensors[key].location}, but neither a "
                    f"quantization_config in config.json nor a separate file of settings"
                )
        tied_keys = get_tied_keys(self.meta_model)
        weights = find_dense_stacks(self.tensors, self.layouts, self.names) | {
            f"{name}.weight": f"{stored_name}.weight"
            for name, stored_name in self._find_dense_weights().items()
            if name in self.linear_names
        }
        return {
            key: stored_key
            for key, stored_key in weights.items()
            if key not in tied_keys and self._has_expected_shape(stored_key)
        }

    def find_quantized_layers(self, reader: Reader) -> list[StoredLayer]:
        """Returns the layers that have quantized tensors, regardless of the config's lists."""
        expert_keys = {key for experts in self.quantized_experts for key in experts.keys}
        stored_names = {
            reader.get_layer_name(key): stored.location
            for key, stored in self.tensors.items()
            if key not in expert_keys
        }
        layers = []
        for stored_name, location in stored_names.items():
            if stored_name is None or self.names.is_unexpected(f"{stored_name}.weight"):
                continue  # Rejected later, unless the model declares that it ignores the key.
            name = (self.names.get_model_key(f"{stored_name}.weight") or "").removesuffix(".weight")
            if reason := self._get_rejection_reason(name) if name else _MERGED_REASON:
                raise ValueError(f"cannot load the quantized {location}: {reason}")
            module = self.modules[name]
            n, k = transpose_if_conv1d(module, module.weight).shape
            class_names = tuple(base.__name__ for base in type(module).__mro__)
            layers.append(StoredLayer(stored_name, name, class_names, n, k, self.tensors))
        return layers

    def find_dequantized_heads(self) -> dict[str, str]:
        """Returns the plain weights that `save_pretrained` wrote from quantized ones."""
        return {
            name: stored_name
            for name, stored_name in self._find_dense_weights().items()
            if get_metadata_key(name) in self.checkpoint.metadata
            and self._has_expected_shape(f"{stored_name}.weight")
        }

    def read_dequantized_head(self, name: str, stored_name: str) -> Unpacked | None:
        """Returns None, and leaves the tensor unread, if it was modified after it was saved."""
        stored_key, metadata_key = f"{stored_name}.weight", get_metadata_key(name)
        stored = self.tensors[stored_key]
        dense = transpose_if_conv1d(self.modules[name], self.read_dense_tensor(stored_key))
        try:
            weight = read_head(dense, self.checkpoint.metadata[metadata_key])
        except ValueError as error:
            raise ValueError(f"the metadata of {stored.location} is damaged: {error}") from None
        if weight is None:
            self.tensors[stored_key] = stored
        return weight

    def read_dense_tensor(self, stored_key: str) -> Tensor:
        stored, key = self.tensors.pop(stored_key), self.names.get_model_key(stored_key)
        if key in self.expected_state and self.expected_state[key].is_floating_point():
            return stored.read_float()
        tensor = stored.read()
        is_float8 = tensor.is_floating_point() and tensor.itemsize == 1
        return stored.read_float() if key is None and is_float8 else tensor

    def _can_drop(self, stored_key: str) -> bool:
        """Whether this tensor, which the model has no parameter for, cannot change its results."""
        if _LEGACY_BUFFER.search(stored_key) or self.names.is_ignored(stored_key):
            return True
        if self.checkpoint.reader is not None and is_activation_parameter(stored_key):
            return True
        return stored_key.endswith(".bias") and not self.tensors[stored_key].read().any()

    def _read_dense_state(self, deferred: dict[str, str]) -> dict[str, Tensor]:
        state, deferred_keys = {}, set(deferred.values())
        for stored_key in [key for key in self.tensors if key not in deferred_keys]:
            if self.names.is_unexpected(stored_key) and self._can_drop(stored_key):
                del self.tensors[stored_key]
            else:
                self._has_expected_shape(stored_key)
                state[stored_key] = self.read_dense_tensor(stored_key)
        for key, stored_key in deferred.items():
            shape, dtype = self.expected_state[key].shape, self.model_kwargs["dtype"]
            state[stored_key] = create_placeholder(shape, dtype)
        return state

    def _is_new_head_key(self, key: str) -> bool:
        has_head = self.meta_model.base_model is not self.meta_model
        is_head = has_head and not key.startswith(f"{self.meta_model.base_model_prefix}.")
        return self.has_new_head and (is_head or "pooler" in key.split("."))

    def _is_unused_module_key(self, key: str) -> bool:
        """A plain checkpoint may have any module that the model lacks; a quantized one, a head."""
        is_head = self.has_new_head and not get_name_in_block(key)
        module_name = re.sub(r"(\.weight\..*|\.[^.]*)$", "", key)
        return module_name not in self.modules and (is_head or self.checkpoint.reader is None)

    def build_model(self, deferred: dict[str, str]) -> Any:
        model, self.loading_info = type(self.meta_model).from_pretrained(
            None,
            state_dict=self._read_dense_state(deferred),
            output_loading_info=True,
            **self.model_kwargs,
        )
        self.names.record_expert_converters(model)
        unexpected_keys = self.loading_info["unexpected_keys"]
        missing_keys = self.loading_info["missing_keys"]
        check_no_unexpected_keys(x for x in unexpected_keys if not self._is_unused_module_key(x))
        check_no_missing_keys(x for x in missing_keys if not self._is_new_head_key(x))
        return model

    def list_initialized_layers(self) -> list[str]:
        """Returns the modules whose weight `build_model` has initialized randomly."""
        mismatched_keys = (key for key, *_ in self.loading_info["mismatched_keys"])
        keys = sorted({*self.loading_info["missing_keys"], *mismatched_keys})
        return [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]
