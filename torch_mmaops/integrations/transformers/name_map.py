"""`NameMap`: from a checkpoint's names to a model's, by transformers' own conversions."""

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


def is_expert_converter(conversion: Any) -> bool:
    """Whether it stacks the tensors of each expert into one parameter."""
    is_merging = isinstance(conversion, WeightConverter) and len(conversion.target_patterns) == 1
    return is_merging and "*" in conversion.source_patterns[0]


class NameMap:
    def __init__(self, meta_model: Any, key_mapping: dict[str, str] | None) -> None:
        self.expected_state = meta_model.state_dict()
        self.modules = dict(meta_model.named_modules(remove_duplicate=False))
        self._prefix = meta_model.base_model_prefix
        self._ignored_patterns = meta_model._keys_to_ignore_on_load_unexpected or ()
        mapping = get_model_conversion_mapping(meta_model, key_mapping)
        self._renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]

    def get_model_key(self, stored_key: str) -> str | None:
        """Returns None for a tensor that transformers converts, as by merging or splitting it."""
        key, converter_pattern = rename_source_key(
            stored_key, self._renamings, self._converters, self._prefix, self.expected_state
        )
        if key not in self.expected_state:
            return stored_key if stored_key in self.expected_state else key
        return None if converter_pattern else key

    def is_unexpected(self, stored_key: str) -> bool:
        key = self.get_model_key(stored_key)
        return key is not None and key not in self.expected_state

    def is_ignored(self, stored_key: str) -> bool:
        """Whether the model declares it unused, as DeepSeek does its block for further tokens."""
        key = self.get_model_key(stored_key) or ""
        return any(re.search(pattern, key) for pattern in self._ignored_patterns)

    def _find_module(self, name: str) -> str | None:
        prefix = f"{self._prefix}."
        candidates = name, prefix + name, name.removeprefix(prefix)
        return next((x for x in candidates if x in self.modules), None)

    def get_module_name(self, stored_name: str, suffix: str) -> tuple[str, bool]:
        """Returns the model's name of the module that has the tensor `{stored_name}.{suffix}`.

        The flag is whether transformers' renamings give that name, and not only a converter.
        """
        key, _ = rename_source_key(f"{stored_name}.0.weight", self._renamings, [])
        if name := self._find_module(key.removesuffix(".0.weight")):
            return name, True
        converters = [x for x in self._converters if len(x.target_patterns) == 1]
        key, pattern = rename_source_key(f"{stored_name}.{suffix}", self._renamings, converters)
        if pattern and (name := self._find_module(key.rpartition(".")[0])):
            return name, False
        return stored_name, True

    def is_transposed_if_needed(self, key: str) -> bool:
        """Whether the converter of this parameter only transposes a tensor of the wrong shape."""
        converter = next((x for x in self._converters if x.rename_source_key(key)[1]), None)
        operations = converter.operations if converter else []
        return [getattr(operation, "check_dims", False) for operation in operations] == [True]

    def record_expert_converters(self, model: Any) -> None:
        """transformers saves by reverting the conversions that it used. These were done for it."""
        used = vars(model).get("_weight_conversions") or []
        used_patterns = [conversion.source_patterns for conversion in used]
        converters = filter(is_expert_converter, self._converters)
        model._weight_conversions = used + [
            x for x in converters if x.source_patterns not in used_patterns
        ]
