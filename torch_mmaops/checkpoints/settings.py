"""A checkpoint's JSON settings, validated as they are read. Errors name the file and the key."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch_mmaops.common import check_choice

# The key aliases of AutoAWQ, AutoGPTQ, GPTQModel and transformers.
_KEY_ALIASES = {
    "w_bit": "bits",
    "wbits": "bits",
    "num_bits": "bits",
    "q_group_size": "group_size",
    "groupsize": "group_size",
    "checkpoint_format": "format",
    "method": "quant_method",
}
_TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "a JSON object"}
_MAX_INTEGER = 2**31 - 1


class Entry(NamedTuple):
    """A JSON value and its location."""

    file: str
    path: str  # Such as "quantization_config.bits"; empty for the whole file.
    value: Any

    def __str__(self) -> str:
        return f"{self.path} in {self.file}" if self.path else self.file

    def get_child(self, key: str | int) -> "Entry":
        return Entry(self.file, f"{self.path}.{key}".removeprefix("."), self.value[key])

    def check_type(self, expected_type: type) -> Any:
        """Returns the value."""
        if not isinstance(self.value, (list, tuple) if expected_type is list else expected_type):
            raise ValueError(f"{self} must be {_TYPE_NAMES[expected_type]}, got {self.value!r}")
        return self.value

    def list_items(self) -> list["Entry"]:
        return [self.get_child(index) for index in range(len(self.check_type(list)))]

    def parse_integer(self) -> int:
        """Accepts 32.0 for 32, as transformers does."""
        value = self.value
        if type(value) not in (int, float) or not abs(value) <= _MAX_INTEGER or value % 1:
            raise ValueError(f"{self} must be a 32-bit integer, got {value!r}")
        return int(value)


def _fold_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class Settings:
    """The union of several JSON objects, which must agree on every key that is read.

    A key whose value is null is absent.
    """

    def __init__(self, *sources: Entry) -> None:
        self.sources = sources
        self._entries: dict[str, list[Entry]] = {}
        for source in sources:
            for key, value in source.check_type(dict).items():
                if value is not None:
                    name = _KEY_ALIASES.get(_fold_case(key), _fold_case(key))
                    self._entries.setdefault(name, []).append(source.get_child(key))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get_entry(self, *names: str, default: Any = None) -> Entry:
        """Returns the last source's entry for any of `names`."""
        entries = [entry for name in names for entry in self._entries.get(name, ())]
        if not entries:
            file, path, _ = self.sources[0]
            return Entry(file, path, {names[0]: default}).get_child(names[0])
        if any(_fold_case(entry.value) != _fold_case(entries[0].value) for entry in entries):
            conflict = ", but ".join(f"{entry} is {entry.value!r}" for entry in entries)
            raise ValueError(f"the quantization config contradicts itself: {conflict}")
        return entries[-1]

    def get(self, name: str) -> Any:
        """Returns the value without validation, in lower case if it is a string."""
        return _fold_case(self.get_entry(name).value)

    def get_choice(
        self, name: str, choices: Collection[Any], default: Any = None, *, alias: str = ""
    ) -> Any:
        """Accepts 4.0 for 4, 0 for false, and any letter case."""
        entry = self.get_entry(name, alias, default=default)
        value = _fold_case(entry.value)
        for choice in choices:
            if value == choice and (isinstance(choice, bool) or not isinstance(value, bool)):
                return choice
        return check_choice(str(entry), value, choices)

    def get_bool(self, name: str, default: bool) -> bool:
        return self.get_choice(name, (True, False), default)

    def get_integer(self, name: str, default: int | None = None) -> int:
        return self.get_entry(name, default=default).parse_integer()

    def get_string(self, name: str) -> str | None:
        return self.get_entry(name).check_type(str) if name in self else None

    def get_strings(self, name: str) -> list[Entry]:
        """Returns the items of a list of strings. One string is a list of one."""
        entry = self.get_entry(name, default=[])
        items = [entry] if isinstance(entry.value, str) else entry.list_items()
        for item in items:
            item.check_type(str)
        return items

    def get_section(self, name: str) -> "Settings":
        return Settings(self.get_entry(name, default={}))

    def get_members(self, name: str) -> Mapping[str, Entry]:
        """Returns a JSON object's members, in the last source's order."""
        entry = self.get_entry(name, default={})
        return {key: entry.get_child(key) for key in entry.check_type(dict)}

    def check_unset(self, name: str, feature: str) -> None:
        """Rejects a setting that enables the unsupported `feature`."""
        entry = self.get_entry(name)
        if entry.value:
            raise ValueError(f"cannot read a checkpoint with {feature}: {entry} is {entry.value!r}")
