"""Overrides the `forward` of another library's module, which stays an instance of its class."""

from functools import cache
from typing import Any

from torch import nn


class ModuleMixin(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return create_mixed_instance, type(self).__bases__, self.__getstate__()


@cache
def get_mixed_class(mixin: type[ModuleMixin], base: Any) -> Any:
    return type(base.__name__, (mixin, base), {})


def get_base_class(module: ModuleMixin) -> Any:
    return type(module).__bases__[1]


def create_mixed_instance(mixin: Any, base: Any) -> Any:
    """The constructor that pickles call, since a mixed class has no importable name."""
    return object.__new__(get_mixed_class(mixin, base))
