"""The private torch names that this package uses. A new torch release is checked against this file.

Names on the call path are aliases, not wrappers: an alias adds no Python frame, and Dynamo
recognizes the function that it refers to. Inductor takes seconds to import, so its names load on
first access.

Not here, because they must be spelled in their class: the private methods that `Linear` and
`PackedWeight` override, and `self._parameters` or `self._modules` in a module's own methods.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_exporting
from torch.nn.modules import module as torch_module
from torch.utils import _python_dispatch, _pytree

# Dispatcher state.

any_requires_grad = torch._C._any_requires_grad
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
AFTER_AUTOGRAD_KEYSET = torch._C._after_autograd_keyset
AutoDispatchBelowAutograd = torch._C._AutoDispatchBelowAutograd
ExcludeDispatchKeyGuard = torch._C._ExcludeDispatchKeyGuard
PLAIN_TENSOR_TYPES = (Tensor, nn.Parameter)


def can_bypass_dispatcher(*tensors: Any) -> bool:
    """Whether a call involves no gradient, autocast, torch.func, export or tensor subclass."""
    if (
        is_any_autocast_enabled()
        or are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_exporting()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TENSOR_TYPES or (tensor.requires_grad and is_grad_enabled())
        ):
            return False
    return True


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def is_top_transform_differentiation() -> bool:
    """Whether the innermost active torch.func transform is `grad` or `jvp`."""
    functorch = torch._C._functorch
    transforms = functorch.TransformType
    return functorch.peek_interpreter_stack().key() in (transforms.Grad, transforms.Jvp)


# Tensor subclasses.

DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
disable_current_modes = _python_dispatch._disable_current_modes
make_wrapper_subclass = Tensor._make_wrapper_subclass
return_and_correct_aliasing = _python_dispatch.return_and_correct_aliasing
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
PIN_MEMORY_OP = torch.ops.aten._pin_memory.default
TO_COPY_OP = torch.ops.aten._to_copy.default
UNSAFE_VIEW_OP = torch.ops.aten._unsafe_view.default


def exclude_from_dynamo(function: Any) -> Any:
    """After a graph break, runs `function` and its callees eagerly. Dynamo may still inline it."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def mark_as_parameter(tensor: Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true for an instance of a Tensor subclass."""
    tensor._is_param = True  # type: ignore[attr-defined]


# Also valid for fake tensors, which have no data pointer.
get_storage_id: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def shares_storage(first: Tensor, second: Tensor) -> bool:
    return get_storage_id(first) == get_storage_id(second)


# Writes.

is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
HAS_COMPATIBLE_DATA_OP = torch.ops.aten._has_compatible_shallow_copy_type.default


def mark_copy_on_write(tensor: Tensor) -> None:
    torch._lazy_clone(tensor.detach())


def get_version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def list_written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Returns the tensors that a call of `op` mutates, according to its schema."""
    written = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return _pytree.tree_leaves(written)


# nn.Module.


def get_own_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the module's mutable parameter dict, which includes entries that are None."""
    return module._parameters


def get_children(module: nn.Module) -> dict[str, Any]:
    """Returns the module's mutable submodule dict, which includes duplicates."""
    return module._modules


def replace_children(module: nn.Module, children: dict[str, Any]) -> None:
    """Gives a shallow copy a submodule dict of its own."""
    module._modules = children


def apply_to_all_but_parameter(module: nn.Module, name: str, fn: Any, recurse: bool) -> None:
    """`nn.Module._apply`, except to the parameter `name`, which other threads can still read."""
    others = nn.Module()
    others._parameters = {key: x for key, x in module._parameters.items() if key != name}
    others._buffers, others._modules = module._buffers, module._modules
    module._parameters.update(others._apply(fn, recurse)._parameters)


def can_bypass_module_call(module: Any, expected_type: Any) -> bool:
    """Whether it has exactly `expected_type`, no hook, and no instance-level forward."""
    return type(module) is expected_type and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_global_forward_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def copy_module_state(source: nn.Module, target: nn.Module, parameters: dict[str, Any]) -> None:
    """Copies all attributes but the parameter dict and the call that `source.compile()` bound."""
    vars(target).update(vars(source), _parameters=parameters, _compiled_call_impl=None)


# DTensor.


def get_local_tensor(tensor: Any) -> Tensor:
    """Returns a DTensor's shard, without the autograd node that `to_local` adds."""
    return tensor._local_tensor


def register_dtensor_handler(op: Any, handler: Callable[..., Any]) -> None:
    from torch.distributed.tensor import DTensor

    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    handlers[op] = handler


# torch's own quantized kernels, which are benchmark baselines.

convert_weight_to_int4pack = torch._convert_weight_to_int4pack
convert_weight_to_int4pack_for_cpu = torch._convert_weight_to_int4pack_for_cpu
weight_int4pack_mm = torch._weight_int4pack_mm
weight_int4pack_mm_for_cpu = torch._weight_int4pack_mm_for_cpu
weight_int8pack_mm = torch._weight_int8pack_mm

# Inductor.

TorchCompileInductorWrapper = torch._TorchCompileInductorWrapper
INDUCTOR_GRAPH_MODULE = "torch._inductor.output_code"
INDUCTOR_GRAPH_CALL = "CompiledFxGraph.__call__"


def is_read_only_in_graph(tensor: Tensor, graph: Any, inputs: list[Any]) -> bool:
    """Whether a call of Inductor's `graph` may read `tensor`, and does not mutate it."""
    if any(inputs[index] is tensor for index in graph.mutated_input_idxs):
        return False
    return bool(graph.frozen_param_names) or id(tensor) in map(id, inputs)


if TYPE_CHECKING:
    from torch._inductor import config as inductor_config  # noqa: F401
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files  # noqa: F401
    from torch._inductor.freezing_utils import is_frozen_param  # noqa: F401
    from torch._inductor.virtualized import V as inductor_context  # noqa: F401
else:
    _INDUCTOR_NAMES = {
        "inductor_config": ("torch._inductor", "config"),
        "inductor_context": ("torch._inductor.virtualized", "V"),
        "CustomGraphPass": ("torch._inductor.custom_graph_pass", "CustomGraphPass"),
        "get_hash_for_files": ("torch._inductor.custom_graph_pass", "get_hash_for_files"),
        "is_frozen_param": ("torch._inductor.freezing_utils", "is_frozen_param"),
    }

    def __getattr__(name: str) -> Any:
        if name not in _INDUCTOR_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, attribute = _INDUCTOR_NAMES[name]
        return getattr(importlib.import_module(module), attribute)
