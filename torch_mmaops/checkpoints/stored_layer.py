"""Validated access to the tensors of one quantized layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torch_mmaops.checkpoints.scheme import Scheme
from torch_mmaops.common import FLOAT_DTYPES, check_choice, get_dtype_name
from torch_mmaops.weights.elements import E8M0
from torch_mmaops.weights.encoding import get_group_count

INDEX_DTYPES = (torch.int32, torch.int64)
Dtypes = tuple[torch.dtype, ...]


class StoredTensor(NamedTuple):
    location: str  # Such as "lm_head.weight in model.safetensors", for error messages.
    shape: list[int]
    read: Callable[[], Tensor]

    def read_float(self) -> Tensor:
        if (tensor := self.read()).dtype not in (*FLOAT_DTYPES, torch.float64):
            raise ValueError(
                f"{self.location} is {get_dtype_name(tensor.dtype)}, but is missing its scales: "
                f"it must be a plain float tensor"
            )
        return tensor


@dataclass(frozen=True)
class StoredLayer:
    """An [n, k] layer whose tensors are named `{name}.{suffix}`."""

    name: str  # In the checkpoint.
    model_name: str  # In the model, which may rename it.
    class_names: tuple[str, ...]  # Of its module and that module's bases.
    n: int
    k: int
    tensors: Mapping[str, StoredTensor]  # All of the checkpoint's.
    read_keys: set[str] = field(default_factory=set)

    @property
    def names(self) -> tuple[str, str]:
        """A config may use either."""
        return self.name, self.model_name

    def has_tensor(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.tensors

    def _get_stored(self, suffix: str) -> StoredTensor:
        if not self.has_tensor(suffix):
            raise ValueError(f"the checkpoint is missing {self.name}.{suffix}")
        return self.tensors[f"{self.name}.{suffix}"]

    def describe(self, suffix: str) -> str:
        return self._get_stored(suffix).location

    def get_shape(self, suffix: str) -> list[int]:
        return self._get_stored(suffix).shape

    def read_unchecked(self, suffix: str) -> Tensor:
        self.read_keys.add(f"{self.name}.{suffix}")
        return self._get_stored(suffix).read()

    def check_shape(
        self, suffix: str, expected: list[int], actual: list[int] | None = None
    ) -> None:
        """`actual` is by default the stored shape."""
        if (actual := self.get_shape(suffix) if actual is None else actual) != expected:
            raise ValueError(
                f"{self.describe(suffix)} must have shape {expected} for a [{self.n}, {self.k}] "
                f"layer with the config's bits and group_size, got {actual}"
            )

    def check_tensor(self, suffix: str, tensor: Tensor, shape: list[int], dtypes: Dtypes) -> Tensor:
        self.check_shape(suffix, shape, list(tensor.shape))
        check_choice(f"the dtype of {self.describe(suffix)}", tensor.dtype, dtypes)
        return tensor

    def check_finite(self, suffix: str, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and not tensor.float().isfinite().all():
            raise ValueError(f"{self.describe(suffix)} must be finite, got NaN or infinity")
        return tensor

    def read_tensor(self, suffix: str, shape: list[int], dtypes: Dtypes) -> Tensor:
        return self.check_tensor(suffix, self.read_unchecked(suffix), shape, dtypes)

    def read_parameters(
        self, suffix: str, shape: list[int], dtypes: Dtypes = FLOAT_DTYPES
    ) -> Tensor:
        """Reads finite scales or zero points. Tools disagree on axes of size 1, so those may vary.

        If `dtypes` has E8M0, uint8 is its bits.
        """
        tensor = self.read_unchecked(suffix)
        if list(tensor.squeeze().shape) == [size for size in shape if size != 1]:
            tensor = tensor.reshape(shape)
        if tensor.dtype == torch.uint8 and E8M0 in dtypes:
            tensor = tensor.view(E8M0)
        return self.check_finite(suffix, self.check_tensor(suffix, tensor, shape, dtypes))

    def read_block_parameters(
        self, suffix: str, scheme: Scheme, dtypes: Dtypes = FLOAT_DTYPES
    ) -> Tensor:
        """Reads one parameter for each of the scheme's blocks, and returns them as [n, groups]."""
        block_count = get_group_count(self.n, scheme.block_rows)
        blocks = self.read_parameters(suffix, [block_count, scheme.get_group_count(self.k)], dtypes)
        if block_count == 1:
            return blocks.expand(self.n, -1)
        return blocks.repeat_interleave(scheme.block_rows, dim=0)[: self.n]
