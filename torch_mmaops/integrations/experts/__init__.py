"""The experts of transformers' mixtures, as stacked weights."""

from torch_mmaops.integrations.experts.layouts import ExpertsLayout, Projection
from torch_mmaops.integrations.experts.modules import PackedExperts
from torch_mmaops.integrations.experts.replacement import (
    create_dense_experts,
    find_experts_modules,
    get_experts_layout,
    get_experts_rejection_reason,
    replace_experts,
)

__all__ = [
    "ExpertsLayout",
    "PackedExperts",
    "Projection",
    "create_dense_experts",
    "find_experts_modules",
    "get_experts_layout",
    "get_experts_rejection_reason",
    "replace_experts",
]
