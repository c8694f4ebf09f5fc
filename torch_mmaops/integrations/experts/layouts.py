"""Where each class of experts in transformers stores its gate, up and down projections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALL_ROWS = slice(None)


class Projection(NamedTuple):
    """The part of a dense module's parameters that becomes one stack."""

    weight_key: str
    bias_key: str | None
    is_transposed: bool  # Whether the parameter stores an expert as [K, N].
    rows: slice  # Of N, if gate and up share a parameter.
    shape: tuple[int, int, int]

    def view_weight(self, parameter: Tensor) -> Tensor:
        """Returns [E, N, K]."""
        expert_count = self.shape[0]
        if parameter.ndim == 2:
            parameter = parameter.unflatten(0, (expert_count, -1))
        return (parameter.mT if self.is_transposed else parameter)[:expert_count, self.rows]

    def view_bias(self, parameter: Tensor) -> Tensor:
        return parameter[:, self.rows]


@dataclass(frozen=True)
class ExpertsLayout:
    projections: dict[str, Projection]  # By role: "gate", "up" or "down".
    shapes: dict[str, torch.Size]  # Of the dense weights and biases, by key.

    @property
    def expert_count(self) -> int:
        return self.projections["up"].shape[0]

    @property
    def weight_keys(self) -> list[str]:
        return list(dict.fromkeys(x.weight_key for x in self.projections.values()))

    def split_weight(self, key: str, parameter: Tensor) -> dict[str, Tensor]:
        """Returns the projections in the dense weight `key`, by role."""
        if parameter.shape != self.shapes[key]:
            raise ValueError(
                f"{key} must have shape {list(self.shapes[key])}, got {list(parameter.shape)}"
            )
        projections = self.projections.items()
        return {role: x.view_weight(parameter) for role, x in projections if x.weight_key == key}

    def merge_projections(
        self, tensors: Mapping[str, Tensor], device: torch.device | None = None
    ) -> dict[str, Tensor]:
        """Returns the dense parameters that hold these weights, or these biases, by key."""
        parameters: dict[str, Tensor] = {}
        for role, tensor in tensors.items():
            projection, is_bias = self.projections[role], tensor.ndim == 2
            key: Any = projection.bias_key if is_bias else projection.weight_key
            if key not in parameters:
                parameters[key] = torch.zeros(
                    self.shapes[key], dtype=tensor.dtype, device=device or tensor.device
                )
            view = projection.view_bias if is_bias else projection.view_weight
            view(parameters[key]).copy_(tensor.detach())
        return parameters


class _Source(NamedTuple):
    key: str
    is_transposed: bool = False
    rows: slice = _ALL_ROWS


def _create_layout(module: Any, expert_count: int, **sources: _Source) -> ExpertsLayout:
    projections, shapes = {}, dict[str, torch.Size]()
    parameters = dict(module.named_parameters())
    for role, (key, is_transposed, rows) in sources.items():
        bias_key = f"{key}_bias" if vars(module).get("has_bias") else None
        shape = parameters[key].shape
        stored = shape[1:] if len(shape) == 3 else (shape[0] // expert_count, shape[1])
        n, k = stored[::-1] if is_transposed else stored
        stack_shape = (expert_count, len(range(n)[rows]), k)
        projections[role] = Projection(key, bias_key, is_transposed, rows, stack_shape)
        shapes |= {name: parameters[name].shape for name in filter(None, (key, bias_key))}
    return ExpertsLayout(projections, shapes)


def describe_fused_gate_up(module: Any, is_transposed: bool = False) -> ExpertsLayout:
    """`gate_up_proj`, or `up_proj` if there is no gate, and `down_proj`."""
    attributes = vars(module)
    is_transposed = attributes.get("is_transposed", is_transposed)
    down, expert_count = _Source("down_proj", is_transposed), len(module.down_proj)
    if not attributes.get("has_gate", True):
        return _create_layout(module, expert_count, up=_Source("up_proj", is_transposed), down=down)
    size = module.down_proj.shape[1 if is_transposed else 2]
    rows = (slice(size), slice(size, None))
    # Early releases have no flag.
    if not attributes.get("is_concatenated", type(module).__name__ != "GptOssExperts"):
        rows = (slice(0, None, 2), slice(1, None, 2))
    gate, up = (_Source("gate_up_proj", is_transposed, part) for part in rows)
    return _create_layout(module, expert_count, gate=gate, up=up, down=down)


def describe_separate_gate_up(module: Any) -> ExpertsLayout:
    sources = {role: _Source(f"{role}_proj") for role in ("gate", "up", "down")}
    return _create_layout(module, len(module.down_proj), **sources)


def describe_single_stack(module: Any, is_transposed: bool = False) -> ExpertsLayout:
    return _create_layout(module, len(module.weight), up=_Source("weight", is_transposed))


def describe_dbrx(module: Any) -> ExpertsLayout:
    """Early releases store each expert transposed, and differ from later ones in nothing else."""
    is_transposed = "T" not in type(module.mlp).forward.__code__.co_names
    gate, up = (_Source(key, is_transposed) for key in ("mlp.w1", "mlp.v1"))
    down = _Source("mlp.w2", not is_transposed)
    return _create_layout(module, module.num_experts, gate=gate, up=up, down=down)
