"""The `generate` of a compiled model.

Each call traces the first decode step of every decoder layer as it runs, and replays the rewritten
trace for the later steps. Nothing outlives the call, so nothing can go stale.
"""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch_mmaops.integrations.generation.kv_cache import MaskConverter
from torch_mmaops.integrations.generation.layer_trace import LayerTrace, NotFusable, trace_attention
from torch_mmaops.integrations.generation.module_state import ModuleState
from torch_mmaops.integrations.generation.trace import Replay
from torch_mmaops.torch_internals import (
    can_bypass_dispatcher,
    can_bypass_module_call,
    has_global_forward_hooks,
)

log = logging.getLogger("torch_mmaops.compile")
_CONSTANT_TYPES = (type(None), bool, int, float, str)
_MAX_TRACES = 8  # Of one layer in one call. Inputs that keep changing are not worth tracing.


def _flatten_arguments(values: Any, tensors: list[Tensor], signature: list[Any]) -> None:
    """Appends the tensors, and all else that a trace depends on but their shapes."""
    for value in values:
        if type(value) is Tensor:
            tensors.append(value)
            signature.append(value.dtype)
        elif type(value) is tuple:
            signature.append(len(value))
            _flatten_arguments(value, tensors, signature)
        else:
            signature.append(value)


class _FusedLayer:
    """One layer in one call of `generate`."""

    def __init__(self, layer: nn.Module, masks: MaskConverter) -> None:
        self._layer, self._masks = layer, masks
        self._forward = partial(type(layer).forward, layer)
        self._replay: Replay | None = None
        self._signature: list[Any] = []
        self._mask_index: int | None = None
        self._remaining_traces = _MAX_TRACES

    def _get_shapes(self, tensors: list[Tensor]) -> list[Any]:
        return [x.shape[:-1] if i == self._mask_index else x.shape for i, x in enumerate(tensors)]

    def __call__(self, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        signature: list[Any] = list(kwargs)
        _flatten_arguments((*args, *kwargs.values()), tensors, signature)
        is_decode = bool(tensors) and tensors[0].ndim == 3 and tensors[0].shape[1] == 1
        if not (is_decode and self._remaining_traces and can_bypass_dispatcher(tensors[0])):
            return self._forward(*args, **kwargs)
        if self._replay and self._signature == signature + self._get_shapes(tensors):
            return self._replay.run(tensors)

        caches = [x for x in signature if isinstance(x, Cache)]
        if reason := self._get_rejection_reason(tensors, signature, caches):
            self._reject(reason)
            return self._forward(*args, **kwargs)
        trace, state = LayerTrace(caches[0], tensors), ModuleState(self._layer)
        out = trace.run_forward(self._forward, args, kwargs)
        self._remaining_traces -= 1
        if state.has_changed():
            trace.rejection_reason = "its forward changes an attribute"
        elif not trace.rejection_reason and not state.owns_tensors(trace.list_constants()):
            trace.rejection_reason = "it uses a tensor that is neither its own nor a traced result"
        try:
            self._replay = trace.create_replay(self._masks)
        except NotFusable as error:
            self._reject(str(error))
        self._mask_index = trace.mask_input.index if trace.mask_input else None
        self._signature = signature + self._get_shapes(tensors)
        return out

    def _get_rejection_reason(
        self, tensors: list[Tensor], signature: list[Any], caches: list[Any]
    ) -> str | None:
        if not tensors[0].is_cpu:
            return "it is not on the CPU"
        if len(caches) != 1 or not all(
            isinstance(x, (*_CONSTANT_TYPES, torch.dtype, Cache)) for x in signature
        ):
            return "its arguments are not tensors, constants and one cache"
        if type(caches[0]) is not DynamicCache:
            return f"its cache is a {type(caches[0]).__name__}"
        if len(set(map(id, tensors))) < len(tensors):
            return "one tensor is two of its arguments"
        children = list(self._layer.modules())[1:]
        if has_global_forward_hooks() or not all(
            can_bypass_module_call(x, type(x)) for x in children
        ):
            return "a module in it has a hook"
        return None

    def _reject(self, reason: str) -> None:
        log.info("%s runs its own forward: %s", type(self._layer).__name__, reason)
        self._replay, self._remaining_traces = None, 0


_fused_layers: ContextVar[dict[nn.Module, _FusedLayer] | None] = ContextVar(
    "fused_layers", default=None
)
_install_lock = threading.Lock()
_install_counts: Counter[nn.Module] = Counter()  # Several threads may generate with one model.


def _forward_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    fused = None if torch.compiler.is_compiling() else (_fused_layers.get() or {}).get(layer)
    return fused(args, kwargs) if fused else type(layer).forward(layer, *args, **kwargs)


@contextmanager
def _intercept_layers(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Routes the decoder layers' forwards, and sdpa attention, through this module."""
    with _install_lock:
        layers: list[nn.Module] = [
            x
            for x in model.modules()
            if isinstance(x, GradientCheckpointingLayer)
            and ("forward" not in vars(x) or x in _install_counts)
        ]
        if ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward and layers:
            ALL_ATTENTION_FUNCTIONS["sdpa"] = trace_attention
        for layer in layers:
            _install_counts[layer] += 1
            vars(layer)["forward"] = partial(_forward_layer, layer)
    try:
        yield layers
    finally:
        with _install_lock:
            for layer in layers:
                _install_counts[layer] -= 1
                if not _install_counts[layer]:
                    del _install_counts[layer], vars(layer)["forward"]
            if not _install_counts and ALL_ATTENTION_FUNCTIONS["sdpa"] is trace_attention:
                del ALL_ATTENTION_FUNCTIONS["sdpa"]  # The override alone.


class FusedGenerate:
    """Stands in a model's `generate` attribute. It is copied and pickled with the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._override = vars(model).get("generate")  # As peft and remote code set one.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generate = self._override or partial(type(self.model).generate, self.model)  # type: ignore[attr-defined]
        if not next(self.model.parameters()).is_cpu:
            return generate(*args, **kwargs)
        with _intercept_layers(self.model) as layers:
            masks = MaskConverter()
            token = _fused_layers.set({layer: _FusedLayer(layer, masks) for layer in layers})
            try:
                return generate(*args, **kwargs)
            finally:
                _fused_layers.reset(token)
