"""PackedWeight: an [n, k] weight or a stack of them in a device's layout, as a tensor subclass."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from torch_mmaops.common import FLOAT_DTYPES, check_choice, check_type
from torch_mmaops.layout.format import WeightFormat, parse_format
from torch_mmaops.layout.packing import allocate_buffer, clone_buffer, pack_buffer, view_experts
from torch_mmaops.layout.stacking import (
    convert_to_format,
    find_common_format,
    map_experts,
    unpack_weight,
)
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.runtime.backends import get_backend
from torch_mmaops.schedule.call import CALL_VERSION
from torch_mmaops.schedule.options import Options
from torch_mmaops.torch_internals import (
    DisableTorchFunctionSubclass,
    any_requires_grad,
    exclude_from_dynamo,
    make_wrapper_subclass,
    mark_as_parameter,
)
from torch_mmaops.weights.storage import Storage

ANY_OTHER_OP = "any other op"  # The key of the handler that `__torch_dispatch__` falls back to.
_TRANSPOSE_GETTERS = (Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_HANDLERS: dict[Any, Callable[..., Any]] = {}
_SHORTCUTS: dict[Any, Callable[..., Any]] = {}


def _create_registrar(registry: dict[Any, Any], keys: tuple[Any, ...]) -> Callable[[Any], Any]:
    def register_function(function: Any) -> Any:
        registry.update(dict.fromkeys(keys, function))
        return function

    return register_function


def register_handler(*ops: Any) -> Callable[[Any], Any]:
    """Decorates `handler(op, *args, **kwargs)`, which implements `ops` in `__torch_dispatch__`.

    It returns NotImplemented to have the op run on the dequantized values.
    """
    return _create_registrar(_HANDLERS, ops)


def register_shortcut(*functions: Any) -> Callable[[Any], Any]:
    """Decorates a `__torch_function__` override, which returns None to defer to the dispatcher."""
    return _create_registrar(_SHORTCUTS, functions)


def _define_storage_attribute(name: str) -> Any:
    def set_value(weight: "PackedWeight", value: Any) -> None:
        setattr(weight.packed_storage, name, value)

    return property(attrgetter(f"packed_storage.{name}"), set_value)


@torch.no_grad()
def pack_for_device(unpacked: Unpacked, options: Options | None) -> tuple[Tensor, WeightFormat]:
    backend = get_backend(unpacked.values.device)
    layout = backend.select_layout(unpacked.encoding.dtype, unpacked.bits, options or Options())
    weight = unpacked.format(layout)
    return pack_buffer(unpacked, weight), weight


class PackedWeight(Tensor):
    """A weight made by `pack`, `quantize` or `pack_quantized`: [N, K], or a stack [E, N, K].

    Products, transposes, moves, casts, copies and slices work on the packed buffer. Any other op
    reads the dequantized values. A write is stored exactly, which in general makes the weight
    dense. A quantized weight's dtype is nominal: it multiplies activations of any dtype, and
    casting it leaves its scales as they are.
    """

    packed_storage: Storage
    transposed: bool  # Whether the last two axes are swapped.
    buffer = _define_storage_attribute("buffer")
    spec = _define_storage_attribute("spec")

    def __new__(
        cls,
        buffer: Tensor,
        spec: str | None = None,
        dtype: torch.dtype | None = None,
        transposed: bool = False,
        *,
        requires_grad: bool = False,
    ) -> "PackedWeight":
        if spec is None:  # Libraries rebuild a parameter as `type(old)(data, requires_grad=...)`.
            return create_parameter(buffer, requires_grad)
        weight_format = parse_format(spec)
        n, k = weight_format.n, weight_format.k
        shape: tuple[int, ...] = (k, n) if transposed else (n, k)
        strides: tuple[int, ...] = (1, k or 1) if transposed else (k or 1, 1)
        if weight_format.experts is not None:
            shape, strides = (weight_format.experts, *shape), ((n or 1) * (k or 1), *strides)
        weight = make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=buffer.device)
        weight.packed_storage, weight.transposed = Storage(buffer, spec), transposed
        return weight

    def create_alias(self, transpose: bool = False) -> "PackedWeight":
        """Returns a weight with the same storage, of which autograd does not know."""
        alias = PackedWeight(self.buffer, self.spec, self.dtype, self.transposed != transpose)
        alias.packed_storage = self.packed_storage
        return alias

    @classmethod
    def from_unpacked(
        cls, unpacked: Unpacked, dtype: torch.dtype | None = None, options: Options | None = None
    ) -> "PackedWeight":
        """Packs tensors that are known to be valid, for the device that they are on."""
        buffer, weight = pack_for_device(unpacked, options)
        return cls(buffer, str(weight), dtype or weight.dtype)

    @classmethod
    def from_buffers(
        cls, buffers: Tensor, weight: WeightFormat, dtype: torch.dtype, transposed: bool = False
    ) -> "PackedWeight":
        """Takes one buffer of this format, or [experts, bytes] for a stack."""
        if buffers.ndim == 2:
            buffers, weight = buffers.flatten(), replace(weight, experts=len(buffers))
        return cls(buffers.detach(), str(weight), dtype, transposed)

    @classmethod
    def stack(cls, weights: Iterable["PackedWeight"]) -> "PackedWeight":
        """Copies [N, K] weights of one element and group size into an [E, N, K] stack, exactly."""
        weights = list(weights)
        if not weights:
            raise ValueError("weights must hold at least one expert, got none")
        for index, weight in enumerate(weights):
            check_type(f"expert {index}", weight, PackedWeight)
            if weight.ndim != 2 or weight.transposed or weight.device != weights[0].device:
                raise ValueError(
                    f"expert {index} must be an [N, K] weight on {weights[0].device}, not a stack "
                    f"or a transpose, got {weight!r}"
                )
        common = find_common_format([weight.format for weight in weights])
        buffers = allocate_buffer(weights[0].buffer, len(weights) * common.nbytes)
        buffers = view_experts(buffers, replace(common, experts=len(weights)))
        for index, weight in enumerate(weights):
            if weight.format == common:
                buffers[index] = weight.buffer
            else:
                buffers[index] = pack_buffer(convert_to_format(weight.unpack(), common), common)
        dtype = reduce(torch.promote_types, (weight.dtype for weight in weights))
        return cls.from_buffers(buffers, common, dtype)

    def transform(self, function: Callable[[Unpacked], list[Unpacked]]) -> list["PackedWeight"]:
        """Packs the parts that `function` makes of each matrix, in this layout and orientation."""

        def pack_parts(matrix: Unpacked) -> list[tuple[Tensor, WeightFormat]]:
            parts = [(part, part.format(self.format.layout)) for part in function(matrix)]
            return [(pack_buffer(part, weight), weight) for part, weight in parts]

        parts = map_experts(pack_parts, self.buffer, self.format)
        return [self.from_buffers(*part, self.dtype, self.transposed) for part in parts]

    def repack(self, dtype: torch.dtype, options: Options | None = None) -> "PackedWeight":
        """Returns a copy in the layout for its device and `options`. Dense values are cast."""

        def pack_matrix(matrix: Unpacked) -> tuple[Tensor, WeightFormat]:
            matrix = matrix if matrix.bits else Unpacked(matrix.values.to(dtype))
            return pack_for_device(matrix, options)

        packed = map_experts(pack_matrix, self.buffer, self.format)
        return self.from_buffers(*packed, dtype, self.transposed)

    @property
    def format(self) -> WeightFormat:
        return parse_format(self.spec)

    @property
    def bits(self) -> int | None:
        return self.format.bits

    @property
    def group_size(self) -> int:
        return self.format.group_size

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The size of the packed buffer."""
        return self.format.nbytes

    @property
    def tied_parameter(self) -> Tensor | None:
        """The parameter whose writes this weight follows, such as a head's tied embedding."""
        detector = self.packed_storage.detector
        return None if detector is None else detector.tensor

    @property
    def is_trainable_copy(self) -> bool:
        """Whether `tied_parameter` has the same values, and takes this weight's gradient."""
        detector = self.packed_storage.detector
        if detector is None:  # An exported program runs its ops on the real weight.
            return self.packed_storage.is_tied and not torch.compiler.is_exporting()
        # `.data` is detached, and is not a parameter.
        return detector.tensor.requires_grad and not self.bits and isinstance(self, nn.Parameter)

    @property
    def needs_gradient(self) -> bool:
        """`requires_grad`, without the cost of `__torch_function__`; or `is_trainable_copy`."""
        is_traced = torch.compiler.is_dynamo_compiling()  # Dynamo cannot trace the shortcut.
        requires_grad = self.requires_grad if is_traced else any_requires_grad(self)
        return requires_grad or (self.packed_storage.is_tied and self.is_trainable_copy)

    def unpack(self) -> Unpacked:
        """Returns the untransposed weight's values, scales, zeros, g_idx, bits and group_size."""
        return unpack_weight(self.buffer, self.format)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the values that this weight represents, as a plain tensor of its shape."""
        if dtype is not None:
            check_choice("dtype", dtype, (*FLOAT_DTYPES, torch.float64))
        dense = map_experts(lambda x: x.dequantize(dtype or self.dtype), self.buffer, self.format)
        return dense.mT if self.transposed else dense

    def share_memory_(self) -> "PackedWeight":
        self.buffer.share_memory_()  # The wrapper's own storage is null.
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        name = self.format.encoding.element.name
        encoding = f"{name}, group_size={self.group_size}" if self.bits else "dense"
        return (
            f"PackedWeight({list(self.shape)}, {encoding}, dtype={self.dtype}, "
            f"device='{self.device}', layout='{self.format.layout}')"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        result = PackedWeight(clone_buffer(self.buffer), self.spec, self.dtype, self.transposed)
        result.__dict__ = {**self.__dict__, "packed_storage": result.packed_storage}
        if detector := self.packed_storage.detector:
            result.packed_storage.tie(copy.deepcopy(detector, memo))
        return result.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    # torch.compile and torch.export trace the buffer. serialization.py registers the pickler.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["buffer"], (self.spec, self.dtype, self.transposed, self.is_trainable_copy)

    @staticmethod
    def __tensor_unflatten__(inner: Any, meta: Any, size: Any, stride: Any) -> "PackedWeight":
        *arguments, is_trainable_copy = meta
        weight = PackedWeight(inner["buffer"], *arguments)
        weight.packed_storage.is_tied = is_trainable_copy
        weight.packed_storage.is_graph_output = True
        return weight

    def _stable_hash_for_caching(self) -> str:
        return f"{CALL_VERSION} {self.spec} {self.dtype} {self.transposed} {self.device}"

    @classmethod
    @exclude_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        shortcut = _SHORTCUTS.get(func)
        # Decode: this shortcut checks for a trainable copy itself, and needs no guard.
        is_linear = func is linear and len(types) == 1
        if is_linear and shortcut and (result := shortcut(*args, **kwargs)) is not None:
            return result
        with DisableTorchFunctionSubclass():
            if shortcut is None or (result := shortcut(*args, **kwargs)) is None:
                result = func(*args, **kwargs)
            if (
                torch.is_grad_enabled()
                and (_has_trainable_copy(args) or (kwargs and _has_trainable_copy(kwargs.values())))
                and _is_differentiable(func, kwargs, result)
            ):
                # Only its result tells a computation from a query such as `stride`.
                kwargs = {name: replace_trainable_copies(x) for name, x in kwargs.items()}
                return func(*replace_trainable_copies(args), **kwargs)
            return result

    @classmethod
    @exclude_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        handler = _HANDLERS.get(func)
        if handler and (result := handler(func, *args, **kwargs)) is not NotImplemented:
            return result
        return _HANDLERS[ANY_OTHER_OP](func, *args, **kwargs)


def _has_trainable_copy(values: Any) -> bool:
    for value in values:
        if type(value) is PackedWeight:
            if value.packed_storage.is_tied and value.is_trainable_copy:
                return True
        elif type(value) in (list, tuple) and _has_trainable_copy(value):
            return True
    return False


def replace_trainable_copies(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(replace_trainable_copies, value))
    if type(value) is not PackedWeight or not value.is_trainable_copy:
        return value
    if value.tied_parameter is None:  # torch.compile then runs the op eagerly.
        raise NotImplementedError(
            "a compiled graph cannot pass a packed head's gradient to its tied embedding: read "
            "the weight as the attribute `layer.weight` inside the compiled function"
        )
    return value.tied_parameter


def _is_differentiable(func: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Whether the call computed tensors, and neither wrote nor detached any."""
    first = result[0] if isinstance(result, list | tuple) and len(result) > 0 else result
    if not isinstance(first, Tensor) or "out" in kwargs:
        return False
    name = func.__name__
    if name in ("__get__", "__set__"):
        return func in _TRANSPOSE_GETTERS
    return name != "detach" and name.endswith("_") == name.endswith("__")


def create_parameter(weight: Tensor, requires_grad: bool = False) -> Any:
    """Returns a parameter that shares `weight`, unless that is a slice of another."""
    if not isinstance(weight, PackedWeight):
        return nn.Parameter(weight, requires_grad)
    # nn.Parameter would make a view, which keeps the old buffer alive once the layer has moved.
    is_slice = weight.packed_storage.parent_view is not None
    buffer = clone_buffer(weight.buffer) if is_slice else weight.buffer
    parameter = PackedWeight(buffer, weight.spec, weight.dtype, weight.transposed)
    if not is_slice:
        parameter.packed_storage = weight.packed_storage
    mark_as_parameter(parameter)
    return parameter.requires_grad_(requires_grad)
