"""Traces one decode step of a decoder layer, and rewrites it with the fused ops."""

from collections import Counter
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from torch_mmaops.integrations.generation import patterns
from torch_mmaops.integrations.generation.kv_cache import (
    CachedAttention,
    MaskConverter,
    is_appendable,
)
from torch_mmaops.integrations.generation.trace import Node, Replay, Trace
from torch_mmaops.runtime.cpu.generation import MAX_HEAD_SIZE, AttentionCall
from torch_mmaops.runtime.dispatch import raw_matmul

# The keywords that change what sdpa_attention_forward computes for one query, besides `scaling`.
_UNSUPPORTED_KEYWORDS = (
    "dropout",
    "softcap",
    "position_bias",
    "s_aux",
    "head_mask",
    "output_attentions",
)
_current_trace: ContextVar["LayerTrace | None"] = ContextVar("current_trace", default=None)


class NotFusable(Exception):
    """The layer must run its own forward."""


def trace_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """transformers' "sdpa" attention, which the current trace, if any, records as one node."""
    trace, tensors = (
        None if torch.compiler.is_compiling() else _current_trace.get(),
        (query, key, value, attention_mask),
    )
    if trace is None:
        return sdpa_attention_forward(module, *tensors, **kwargs)
    out, weights = trace.call_untraced(sdpa_attention_forward, module, *tensors, **kwargs)
    if names := [x for x in _UNSUPPORTED_KEYWORDS if isinstance(y := kwargs.get(x), Tensor) or y]:
        trace.rejection_reason = f"attention has {names[0]}"
    trace.add_node(trace_attention, tensors, {"scaling": kwargs.get("scaling")}, out)
    return out, weights


def _update_cache(
    trace: "LayerTrace", key: Tensor, value: Tensor, layer_idx: int, *args: Any, **kwargs: Any
) -> Any:
    result = trace.call_untraced(trace.cache.update, key, value, layer_idx, *args, **kwargs)
    trace.add_node(_update_cache, (key, value, layer_idx), {}, result)
    return result


class _TracedCache(DynamicCache):
    """Stands in for the trace's cache, and records its update as one node."""

    def __init__(self, trace: "LayerTrace") -> None:
        object.__setattr__(self, "trace", trace)

    def __getattribute__(self, name: str) -> Any:
        trace = object.__getattribute__(self, "trace")
        if name == "update":
            return partial(_update_cache, trace)
        if name != "__class__":  # Which `isinstance` reads.
            trace.rejection_reason = f"the layer reads the cache's {name}"
        return getattr(trace.cache, name)

    def __setattr__(self, name: str, value: Any) -> None:
        trace = object.__getattribute__(self, "trace")
        trace.rejection_reason = f"the layer writes the cache's {name}"
        setattr(trace.cache, name, value)


class LayerTrace(Trace):
    def __init__(self, cache: Any, inputs: list[Tensor]) -> None:
        super().__init__()
        self.cache = cache
        self.inputs = [self.add_node(None, (), {}, tensor) for tensor in inputs]
        self.mask_input: Node | None = (
            None  # Set if only attention reads it, so its length may vary.
        )

    def call_untraced(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        self.is_paused = True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_paused = False

    def run_forward(self, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def replace_cache(value: Any) -> Any:
            return _TracedCache(self) if value is self.cache else value

        token = _current_trace.set(self)
        try:
            with self:
                out = forward(
                    *map(replace_cache, args), **{x: replace_cache(y) for x, y in kwargs.items()}
                )
        finally:
            _current_trace.reset(token)
        self.output = self.to_nodes(out)
        return out

    def _list_outputs(self) -> list[Node]:
        outputs = self.output if type(self.output) is tuple else (self.output,)
        if not all(x is None or isinstance(x, Node) for x in outputs):
            raise NotFusable("the layer returns something other than tensors")
        return [x for x in outputs if x]

    def _count_users(self) -> Counter[Node]:
        return Counter(
            [*(x for node in self.nodes for x in node.list_inputs()), *self._list_outputs()]
        )

    def _replace_call(self, node: Node, function: Any, args: tuple[Any, ...]) -> bool:
        """Unless an in-place op comes between the new call and its inputs, which it reads later."""
        first = min(x.index for x in args if isinstance(x, Node))
        if any(x.mutates for x in self.nodes[first + 1 : node.index]):
            return False
        node.set_call(function, args)
        return True

    def _find_attention(self, users: Counter[Node]) -> tuple[Node, Node]:
        """The cache's update, and the attention that alone reads its growing results."""
        nodes = [x for x in self.nodes if x.function in (_update_cache, trace_attention)]
        if [x.function for x in nodes] != [_update_cache, trace_attention]:
            raise NotFusable("the layer must update the cache once, and then call sdpa attention")
        update, attention = nodes
        keys, values = self.nodes[update.index + 1 : update.index + 3]
        is_private = all(users[x] == 1 and not x.is_inspected for x in (keys, values))
        if not is_private or attention.args[1] is not keys or attention.args[2] is not values:
            raise NotFusable("something other than attention reads the cache")
        if not is_appendable(self.cache, update.args[2]):
            raise NotFusable("the cache's update does more than append")
        mask = attention.args[3]
        if mask is not None:
            is_input = (
                any(mask is x for x in self.inputs) and users[mask] == 1 and not mask.is_inspected
            )
            if not is_input or mask.value.shape[1:3] != (1, 1) or mask.value.ndim != 4:
                raise NotFusable("the mask is not an input that is the same for every head")
            self.mask_input = mask
        return update, attention

    def _fuse_attention(self, users: Counter[Node], masks: MaskConverter) -> None:
        update, attention = self._find_attention(users)
        query, (key, value, layer_index) = attention.args[0], update.args
        views = [patterns.find_view(x) for x in (query, key, value)]
        rotations = [patterns.match_rotation(x) for x in (query, key) if isinstance(x, Node)]
        if (
            len(rotations) == 2
            and rotations[0]
            and rotations[1]
            and rotations[0][1:] == rotations[1][1:]
        ):
            views = [rotations[0].x, rotations[1].x, views[2], *rotations[0][1:]]
        operands = [view for view in views if view]
        if len(operands) < len(views) or operands[1].shape != operands[2].shape:
            raise NotFusable("the heads are not float vectors of one size")
        sequence_count, head_count, _, head_size = operands[0].shape
        layer = self.cache.layers[layer_index]
        dtypes = {x.dtype for x in (layer.keys, layer.values, attention.value)}
        if (
            head_size > MAX_HEAD_SIZE
            or len(dtypes) > 1
            or operands[1].shape[::2] != (sequence_count, 1)
            or operands[0].shape[2:] != operands[1].shape[2:]
        ):
            raise NotFusable(
                f"no kernel takes queries of shape {list(operands[0].shape)} with this cache"
            )

        scale = attention.kwargs["scaling"]
        rotary_size = operands[-1].shape[-1] if len(operands) > 3 else 0
        layouts = tuple(x.get_head_layout() for x in operands)
        call = AttentionCall(
            head_size**-0.5 if scale is None else float(scale), head_count, rotary_size, layouts
        )
        bases = [*(x.base for x in operands), None, None][:5]
        if not self._replace_call(
            attention, CachedAttention(layer, call.encode(), masks), (*bases, attention.args[3])
        ):
            raise NotFusable("an in-place op comes between the projections and attention")

    def _remove_unused(self) -> list[Node]:
        used, kept = set(self._list_outputs()), []
        for node in reversed(self.nodes):
            is_replaced = node.function in (raw_matmul, _update_cache)
            if node in used or not (
                is_replaced or (node.name in patterns.PURE_CALLS and not node.mutates)
            ):
                used.update(node.list_inputs())
                kept.append(node)
        return kept[::-1]

    def create_replay(self, masks: MaskConverter) -> Replay:
        """Raises NotFusable unless it would do what the layer does on all inputs of its shapes."""
        if self.rejection_reason:
            raise NotFusable(self.rejection_reason)
        users = self._count_users()
        self._fuse_attention(users, masks)
        for node in reversed(self.nodes):  # The last node of a pattern comes first.
            if match := patterns.match_residual(node, users) or patterns.match_norm(node):
                self._replace_call(node, *match)
        return Replay(self._remove_unused(), self.output)
