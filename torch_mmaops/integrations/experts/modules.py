"""Mixins for the classes of experts, each of which implements one signature of `forward`."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_mmaops.expert_ops import MoeArguments
from torch_mmaops.integrations.activations import get_module_activation
from torch_mmaops.integrations.experts.gating import PLAIN_GATING, Gating
from torch_mmaops.integrations.experts.layouts import ExpertsLayout
from torch_mmaops.integrations.mixins import ModuleMixin
from torch_mmaops.nn import IndexedLinear
from torch_mmaops.torch_internals import can_bypass_module_call
from torch_mmaops.weights.packed_weight import PackedWeight
from torch_mmaops.weights.packers import pack


def get_child_name(role: str) -> str:
    """It is no linear layer's name, so that peft's `target_modules` do not match it."""
    return f"{role}_stack"


class PackedExperts(ModuleMixin):
    """Has an `IndexedLinear` child for each projection, in place of the dense parameters."""

    _layout: ExpertsLayout
    _gating: Gating | None

    def get_layers(self) -> dict[str, Any]:
        return {role: self._modules[get_child_name(role)] for role in self._layout.projections}

    def get_stacks(self) -> dict[str, PackedWeight]:
        return {role: layer.weight for role, layer in self.get_layers().items()}

    def get_dense_weights(self, device: torch.device | None = None) -> dict[str, Tensor]:
        """Returns the dequantized weights, under the dense class's keys and in its layout."""
        return self._layout.merge_projections(self.get_stacks(), device)

    def get_dense_biases(self) -> dict[str, Tensor]:
        layers = self.get_layers().items()
        return self._layout.merge_projections({k: x.bias for k, x in layers if x.bias is not None})

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        """Also takes dense experts, exactly: 0.1.0 left them dense in a converted model."""
        layout, layers = self._layout, self.get_layers()
        dense = {key: state.pop(prefix + key) for key in layout.shapes if prefix + key in state}
        for key in dense.keys() & layout.weight_keys:
            for role, weight in layout.split_weight(key, dense[key]).items():
                packed = pack(weight, options=layers[role].options)
                state[f"{prefix}{get_child_name(role)}.weight"] = packed
        for role, projection in layout.projections.items():
            if projection.bias_key in dense:
                bias = projection.view_bias(dense[projection.bias_key]).contiguous()
                state[f"{prefix}{get_child_name(role)}.bias"] = bias
        super()._load_from_state_dict(state, prefix, *args)


class GroupedExperts(PackedExperts):
    """One projection, of rows that are sorted by expert."""

    def forward(self, inputs: Tensor, expert_size: Any) -> Tensor:
        counts = torch.as_tensor(expert_size, device=inputs.device)
        ids = torch.repeat_interleave(counts, output_size=inputs.shape[0])
        layer: Any = self.up_stack
        return layer(inputs, ids[:, None])[:, 0]


class RoutedExperts(PackedExperts):
    """The interface of transformers' `use_experts_implementation`."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        children: Any = self._modules
        gate, up, down = children.get("gate_stack"), children["up_stack"], children["down_stack"]
        gating = self._get_fused_gating()
        if not (
            gating is not None
            and can_bypass_module_call(up, IndexedLinear)
            and can_bypass_module_call(down, IndexedLinear)
            and (gate is None or can_bypass_module_call(gate, IndexedLinear))
        ):
            return self._run_unfused(hidden_states, top_k_index, top_k_weights)
        activation, limit, alpha, up_offset = gating
        gate_weight, gate_bias = (None, None) if gate is None else gate.get_operands()
        (up_weight, up_bias), (down_weight, down_bias) = up.get_operands(), down.get_operands()
        return MoeArguments(
            hidden_states,
            top_k_index,
            top_k_weights,
            up_weight,
            down_weight,
            gate_weight,
            activation,
            gate_bias,
            up_bias,
            down_bias,
            limit,
            alpha,
            up_offset,
            up._encoded_options,
        ).run()

    def _get_activation_module(self) -> Any:
        return self._modules.get("act_fn") or self.act_fn

    def _get_fused_gating(self) -> tuple[str, float | None, float, float] | None:
        """Returns `moe`'s activation, limit, alpha and up_offset, if it computes this module."""
        gating = self._gating
        if gating is None:
            return None
        activation = gating.activation
        if activation is None:
            module = self._get_activation_module()
            activation = get_module_activation(module)
            if activation is None or not can_bypass_module_call(module, type(module)):
                return None
        limit = None if gating.limit is None else getattr(self, gating.limit)
        if gating.clamps_activation and limit not in (None, math.inf):
            return None
        alpha = 1.0 if gating.alpha is None else float(getattr(self, gating.alpha))
        return activation, None if limit is None else float(limit), alpha, gating.up_offset

    def _compute_hidden(self, x: Tensor, ids: Tensor) -> Tensor:
        module: Any = self
        up = module.up_stack(x, ids)
        if "gate" not in self._layout.projections:
            return self._get_activation_module()(up)
        gate = module.gate_stack(x, ids)
        if self._gating == PLAIN_GATING or not hasattr(self, "_apply_gate"):
            return self._get_activation_module()(gate) * up
        is_interleaved = self._layout.projections["up"].rows.step is not None
        gate_up = torch.stack([gate, up], -1 if is_interleaved else -2).flatten(2)
        return module._apply_gate(gate_up.flatten(0, 1)).reshape(up.shape)

    def _run_unfused(self, x: Tensor, ids: Tensor, routing_weights: Tensor) -> Tensor:
        module: Any = self
        outputs = module.down_stack(self._compute_hidden(x, ids), ids)
        if getattr(self, "has_post_expert_norm", False):
            valid_ids = ids.clamp(0, self._layout.expert_count - 1)
            if hasattr(self, "_apply_post_expert_norm"):
                rows = module._apply_post_expert_norm(outputs.flatten(0, 1), valid_ids.flatten())
            else:  # In earlier releases.
                rows = module.post_expert_norm(outputs.flatten(0, 1))
            outputs = rows.view(outputs.shape) * (valid_ids == ids)[..., None]
        return (outputs * routing_weights.float()[..., None]).sum(1).to(x.dtype)


class DbrxExperts(RoutedExperts):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, -2)
        output = super().forward(tokens, top_k_index, top_k_weights)
        return output.view(hidden_states.shape[0], -1, tokens.shape[1])

    def _get_activation_module(self) -> Any:
        mlp: Any = self.mlp
        return mlp.activation_fn


class LongcatExperts(RoutedExperts):
    """An id past the stack selects the identity."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        is_identity = top_k_index >= self._layout.expert_count
        identity = hidden_states * (top_k_weights * is_identity).sum(1, keepdim=True)
        output = super().forward(hidden_states, top_k_index, top_k_weights)
        return output + identity.to(output.dtype)


class SharedExperts(RoutedExperts):
    """Every token uses every expert."""

    def forward(self, hidden_states: Tensor, gammas: Tensor) -> Tensor:  # type: ignore[override]
        tokens = hidden_states.flatten(0, -2)
        ids = torch.arange(self._layout.expert_count, device=tokens.device)
        ids = ids.expand(tokens.shape[0], -1)
        return super().forward(tokens, ids, gammas.reshape(ids.shape)).view(hidden_states.shape)


class Llama4Experts(RoutedExperts):
    """Each row has one expert. By default, the rows are divided evenly among them, in order."""

    def forward(self, hidden_states: Tensor, ids: Tensor | None = None) -> Tensor:  # type: ignore[override]
        rows, expert_count = hidden_states.flatten(0, -2), self._layout.expert_count
        if ids is None:
            ids = torch.arange(expert_count, device=rows.device)
            ids = ids.repeat_interleave(rows.shape[0] // expert_count)
        return super().forward(rows, ids.reshape(-1, 1), rows.new_ones(rows.shape[0], 1))


class Llama4Block(ModuleMixin):
    """Runs only the chosen experts. The dense block runs them all, the others on zeros."""

    def forward(self, hidden_states: Tensor) -> Any:
        block: Any = self
        if not isinstance(block.experts, Llama4Experts):
            return super().forward(hidden_states)
        tokens = hidden_states.flatten(0, -2)
        scores, logits = block.router(tokens)
        ids = logits.topk(block.router.top_k, dim=1).indices
        inputs = tokens[:, None] * scores.gather(1, ids)[..., None]
        routed = block.experts(inputs, ids).view(inputs.shape).sum(1)
        return block.shared_expert(tokens) + routed, logits
