"""Pickles a PackedWeight as its saved form. Pickles name this module, so it must not move."""

import copyreg
from typing import Any

import torch
from torch import Tensor

from torch_mmaops.weights.packed_weight import PackedWeight
from torch_mmaops.weights.saved_form import export_state, import_state


def load_weight(state: dict[str, Tensor], transposed: bool, is_parameter: bool) -> Tensor:
    """The function that a pickle calls. Its name and arguments are part of the saved format."""
    weight: Tensor = import_state(state)
    weight = weight.mT if transposed else weight
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def _reduce_weight(weight: PackedWeight) -> tuple[Any, ...]:
    is_parameter = isinstance(weight, torch.nn.Parameter)
    return load_weight, (export_state(weight), weight.transposed, is_parameter)


copyreg.pickle(PackedWeight, _reduce_weight)
torch.serialization.add_safe_globals([load_weight])
