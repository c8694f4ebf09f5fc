"""Registers a public op's kernels for autograd, torch.func and autocast."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_mmaops.op import library
from torch_mmaops.torch_internals import (
    AFTER_AUTOGRAD_KEYSET,
    AutoDispatchBelowAutograd,
    ExcludeDispatchKeyGuard,
    any_requires_grad,
    is_forward_ad_active,
    is_top_transform_differentiation,
)

_AUTOCAST_KEYS = torch.DispatchKeySet(torch.DispatchKey.AutocastCPU).add(
    torch.DispatchKey.AutocastCUDA
)


def exclude_autocast() -> Any:
    return ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


def register_transforms(
    op: Any,
    run_differentiable: Callable[..., Tensor],
    run_vmap: Callable[..., tuple[Tensor, int]],
    run_autocast: Callable[..., Tensor],
) -> None:
    """Each function takes the op's arguments; `run_autocast` takes the device type first."""
    functorch_fallback = torch.library.get_kernel(op, "FuncTorchDynamicLayerFrontMode")

    def dispatch_autograd(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        if (torch.is_grad_enabled() and any_requires_grad(*args)) or is_forward_ad_active():
            return run_differentiable(*args, **kwargs)
        with AutoDispatchBelowAutograd():
            return op.redispatch(keyset & AFTER_AUTOGRAD_KEYSET, *args, **kwargs)

    def dispatch_functorch(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        """torch.func.grad and jvp must see an autograd.Function before they unwrap its inputs."""
        if is_top_transform_differentiation():
            return run_differentiable(*args, **kwargs)
        return functorch_fallback.call_boxed(keyset, *args, **kwargs)

    library.impl(op, dispatch_functorch, "FuncTorchDynamicLayerFrontMode", with_keyset=True)
    library.impl(op, dispatch_autograd, "Autograd", with_keyset=True)
    library.impl(op, partial(run_autocast, "cpu"), "AutocastCPU")
    library.impl(op, partial(run_autocast, "cuda"), "AutocastCUDA")
    torch.library.register_vmap(op, run_vmap, lib=library)
