"""What a module holds. A replay runs no Python, so it must not change while a layer runs."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torch_mmaops.weights.packed_weight import PackedWeight

_CONTAINERS = (list, dict, set)


def _list_attributes(module: nn.Module) -> Iterator[Any]:
    for child in module.modules():
        yield from vars(child).values()
    yield from module.parameters()
    yield from module.buffers()


def _get_address(tensor: Tensor) -> int:
    return (
        (tensor.buffer if isinstance(tensor, PackedWeight) else tensor).untyped_storage().data_ptr()
    )


class ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, list(_list_attributes(module))  # Keeps their ids.
        self._signature = self._get_signature(self._attributes)

    @staticmethod
    def _get_signature(attributes: list[Any]) -> list[Any]:
        return [(id(x), isinstance(x, _CONTAINERS) and len(x)) for x in attributes]

    def has_changed(self) -> bool:
        return self._get_signature(list(_list_attributes(self._module))) != self._signature

    def owns_tensors(self, tensors: Iterator[Tensor]) -> bool:
        addresses = {_get_address(x) for x in self._attributes if isinstance(x, Tensor)}
        return all(_get_address(x) in addresses for x in tensors)
