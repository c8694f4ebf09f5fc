"""Weights of stride 0, which transformers loads in place of those that are packed separately."""

import torch
from torch import Tensor
from transformers.modeling_utils import PreTrainedModel


def create_placeholder(
    shape: torch.Size, dtype: torch.dtype, device: torch.device | None = None
) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.ndim >= 2 and not any(tensor.stride())


def get_tied_keys(model: PreTrainedModel) -> set[str]:
    """Returns the parameters that cannot be placeholders, since transformers ties them."""
    return {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
