"""A GGUF model's metadata, validated as it is read."""

import math

from torch_mmaops.checkpoints.gguf.container import GgufHeader
from torch_mmaops.checkpoints.settings import Entry, Settings


class Metadata:
    """Keys are given without the architecture's prefix."""

    def __init__(self, header: GgufHeader, file: str, architecture: str) -> None:
        prefix, items = f"{architecture}.", header.metadata.items()
        self.values = {key.removeprefix(prefix): x for key, x in items if key.startswith(prefix)}
        self.settings = Settings(Entry(file, architecture, self.values))
        self.architecture = architecture
        self.tensors = {tensor.name: tensor for tensor in header.tensors}
        self.block_count = self.get_count("block_count")
        if self.block_count > len(self.tensors):
            entry = self.settings.get_entry("block_count")
            raise ValueError(f"{entry} is {entry.value}, more than the file has tensors for")
        self.hidden_size = self.get_count("embedding_length")
        self.head_count = self.get_count("attention.head_count")
        self.kv_head_counts = self.get_per_block("attention.head_count_kv", self.head_count)
        default_head_dim = self.hidden_size // self.head_count
        if architecture == "llama":
            default_head_dim = self.get_count("rope.dimension_count", default_head_dim)
        self.head_dim = self.get_count("attention.key_length", default_head_dim)

    def get_count(self, key: str, default: int | None = None) -> int:
        if (count := self.settings.get_integer(key, default)) < 1:
            raise ValueError(f"{self.settings.get_entry(key)} must be positive, got {count}")
        return count

    def get_number(self, key: str, default: float | None = None) -> float | None:
        entry = self.settings.get_entry(key, default=default)
        is_number = type(entry.value) in (int, float) and math.isfinite(entry.value)
        if entry.value is not None and not is_number:
            raise ValueError(f"{entry} must be a finite number, got {entry.value!r}")
        return entry.value

    def get_per_block(self, key: str, default: int | None = None) -> list[int]:
        """Returns one integer for each block, whether the file has a list or one for all."""
        entry = self.settings.get_entry(key, default=default)
        if not isinstance(entry.value, list):
            return [entry.parse_integer()] * self.block_count
        if len(entry.value) != self.block_count:
            raise ValueError(f"{entry} must have {self.block_count} items, got {len(entry.value)}")
        return [
            int(x.value) if type(x.value) is bool else x.parse_integer() for x in entry.list_items()
        ]

    def has_block_tensor(self, name: str, index: int = 0) -> bool:
        return f"blk.{index}.{name}" in self.tensors
