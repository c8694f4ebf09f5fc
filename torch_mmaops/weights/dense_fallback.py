"""Runs any op that has no packed implementation on a PackedWeight's dequantized values.

    a read    returns plain tensors
    a view    returns a `DenseView`, which reads and writes the weight when it is used
    a write   changes the dequantized values, which the weight then stores exactly

So no write is discarded, and none is rounded to the weight's encoding.
"""

from typing import Any

import torch
from torch import Tensor

from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.torch_internals import (
    HAS_COMPATIBLE_DATA_OP,
    DisableTorchFunctionSubclass,
    exclude_from_dynamo,
    list_written_arguments,
    make_wrapper_subclass,
    shares_storage,
    tree_map_only,
)
from torch_mmaops.weights.packed_weight import (
    ANY_OTHER_OP,
    PackedWeight,
    register_handler,
    register_shortcut,
)
from torch_mmaops.weights.storage import Storage

aten = torch.ops.aten

_SCALING_OPS: dict[Any, Any] = {
    aten.mul_.Tensor: torch.mul,
    aten.mul_.Scalar: torch.mul,
    aten.div_.Tensor: torch.div,
    aten.div_.Scalar: torch.div,
}


def _convert_to_numpy(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    array = tensor.dequantize().numpy(*args, **kwargs)
    array.flags.writeable = False  # It is a copy, so a write would be discarded.
    return array


def _reject_memory_access(*args: Any, **kwargs: Any) -> None:
    raise BufferError("a packed weight has no strided memory; call .dequantize() first")


# Methods that access a tensor's memory without the dispatcher.
_HOST_CONVERSIONS: dict[Any, Any] = {
    **dict.fromkeys((Tensor.__dlpack__, Tensor.apply_, Tensor.map_), _reject_memory_access),
    Tensor.numpy: _convert_to_numpy,
    Tensor.__array__: lambda tensor, dtype=None: _convert_to_numpy(tensor).__array__(dtype),
    Tensor.tolist: lambda tensor: tensor.dequantize().tolist(),
}
for _method, _conversion in _HOST_CONVERSIONS.items():
    register_shortcut(_method)(_conversion)


class DenseView(Tensor):
    """A view of a PackedWeight that no encoding represents, such as `w[0]` or `w.view(-1)`.

    Its sizes, strides and offset index the weight's dequantized, untransposed values.
    """

    weight: PackedWeight

    def __new__(cls, weight: PackedWeight, geometry: Tensor) -> "DenseView":
        view = make_wrapper_subclass(
            cls,
            geometry.shape,
            geometry.stride(),
            geometry.storage_offset(),
            dtype=geometry.dtype,
            device=weight.device,
        )
        view.weight = weight
        return view

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return _select_view(_read_values(self.weight), self).to(dtype or self.dtype, copy=True)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dequantize())

    def __format__(self, format_spec: str) -> str:
        return format(self.dequantize(), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.dequantize()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["weight"], (self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, meta: Any, size: Any, stride: Any) -> "DenseView":
        weight, (offset, dtype) = inner["weight"], meta
        geometry = _create_meta_values(weight).view(-1).view(dtype).as_strided(size, stride, offset)
        return DenseView(weight, geometry)

    @classmethod
    @exclude_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                raise ValueError("cannot assign the data of a packed weight's view: use copy_")
            return _HOST_CONVERSIONS.get(func, func)(*args, **kwargs or {})

    @classmethod
    @exclude_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run_on_dense_values(func, *args, **kwargs or {})


_PACKED_TYPES: Any = (PackedWeight, DenseView)


def _get_weight(tensor: Any) -> PackedWeight:
    return tensor.weight if isinstance(tensor, DenseView) else tensor


def _read_values(weight: PackedWeight) -> Tensor:
    """Returns a new, contiguous tensor of the untransposed shape."""
    values = weight.dequantize()
    return (values.mT if weight.transposed else values).contiguous()


def _create_meta_values(weight: PackedWeight) -> Tensor:
    return torch.empty(weight.format.shape, dtype=weight.dtype, device="meta")


def _select_view(values: Tensor, tensor: Any) -> Tensor:
    """Returns the view of a weight's untransposed `values` that `tensor` is of the weight."""
    if isinstance(tensor, PackedWeight):
        return values.mT if tensor.transposed else values
    if tensor.dtype != values.dtype:
        values = values.view(-1).view(tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def create_dense_view(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    weight = _get_weight(tensor)
    geometries = func(_select_view(_create_meta_values(weight), tensor), *args, **kwargs)
    with torch.inference_mode(tensor.is_inference()):
        alias = weight.create_alias(transpose=weight.transposed)
        return tree_map_only(Tensor, lambda geometry: DenseView(alias, geometry), geometries)


def _check_not_traced(weight: PackedWeight, operation: Any) -> None:
    if type(weight.buffer) is not Tensor:
        raise NotImplementedError(
            f"a compiled graph cannot apply {operation} to a packed weight: write it in eager mode"
        )


def _find_exact_encoding(
    weight: PackedWeight, values: Tensor, func: Any, args: Any
) -> Unpacked | None:
    """Returns the weight's codes if they represent `values`, with scaled scales if need be."""
    unpacked, factor = weight.unpack(), args[1] if func in _SCALING_OPS else None
    if unpacked.scales is None:
        return None
    if isinstance(factor, int | float) and unpacked.scales.dtype in FLOAT_DTYPES:
        unpacked = unpacked._replace(scales=_SCALING_OPS[func](unpacked.scales, factor))
    return unpacked if values.is_meta or unpacked.dequantize(values.dtype).equal(values) else None


def _write_values(weight: PackedWeight, values: Tensor, func: Any, args: Any) -> None:
    storage, exact = weight.packed_storage, _find_exact_encoding(weight, values, func, args)
    # A collective may write back the values that it read, which is no reason to untie.
    if storage.detector is not None and not _read_values(weight).equal(values):
        storage.untie()
    storage.store_unpacked(Unpacked(values) if exact is None else exact)
    if storage.parent_view is not None:
        storage.parent_view.copy_(values)


@register_handler(ANY_OTHER_OP)
def _run_on_dense_values(func: Any, *args: Any, **kwargs: Any) -> Any:
    # Composite ops, such as `to`, arrive whole in inference mode.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if func.is_view and isinstance(args[0], _PACKED_TYPES):
        return create_dense_view(func, *args, **kwargs)
    # The schemas of collectives do not declare their writes.
    if func.namespace == "c10d" or torch.Tag.inplace_view in func.tags:
        raise NotImplementedError(
            f"a packed weight does not support {func}; call .dequantize() for a plain tensor"
        )
    targets = {
        weight.packed_storage: weight
        for weight in map(_get_weight, list_written_arguments(func, args, kwargs))
        if isinstance(weight, PackedWeight)
    }
    values: dict[Storage, Tensor] = {}
    for storage, weight in targets.items():
        _check_not_traced(weight, func)
        if storage.parent_view is not None:  # The whole may have changed since it was sliced.
            values[storage] = storage.parent_view.dequantize().contiguous()
    originals = {}

    def dequantize_operand(tensor: Any) -> Tensor:
        weight = _get_weight(tensor)
        if weight.packed_storage not in values:
            values[weight.packed_storage] = _read_values(weight)
        dense = _select_view(values[weight.packed_storage], tensor)
        originals[id(dense)] = tensor
        return dense

    dense_args, dense_kwargs = tree_map_only(_PACKED_TYPES, dequantize_operand, (args, kwargs))
    result = func(*dense_args, **dense_kwargs)
    for storage, weight in targets.items():
        if values[storage].shape != weight.format.shape:
            raise ValueError(f"{func} cannot resize a packed weight of shape {list(weight.shape)}")
        _write_values(weight, values[storage], func, args)
    if not targets:
        return result
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _can_replace_buffer(weight: PackedWeight, spec: str) -> bool:
    """A slice's buffer is a copy, unless it is still a part of its stack's."""
    view = weight.packed_storage.parent_view
    return view is None or (
        spec == weight.spec and shares_storage(weight.buffer, view.weight.buffer)
    )


@register_handler(aten.copy_.default)
def _copy_packed(func: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Gives `target` the codes of a packed `source`, where `copy_` of its values would not."""
    if not isinstance(source, PackedWeight):
        return NotImplemented
    if not isinstance(target, _PACKED_TYPES):
        return target.copy_(source.dequantize(torch.promote_types(target.dtype, torch.float32)))
    if (
        not isinstance(target, PackedWeight)
        or (target.shape, target.transposed) != (source.shape, source.transposed)
        or not _can_replace_buffer(target, source.spec)
        or (source.bits is None and source.dtype != target.dtype)
    ):
        return NotImplemented
    if source.spec == target.spec:
        target.packed_storage.store_buffer(source.buffer, source.spec)
    else:
        _check_not_traced(target, func)
        target.packed_storage.store_unpacked(source.unpack())
    return target


@register_shortcut(Tensor.data.__set__)  # type: ignore[attr-defined]
def _assign_data(weight: PackedWeight, data: Any) -> Tensor | None:
    """Rebinds `weight` and not its views, as for a plain tensor."""
    if not isinstance(data, Tensor):
        return None
    if data.ndim not in (2, 3) or data.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"the data of a packed weight must be a float16, bfloat16 or float32 matrix or stack, "
            f"got {data.dtype} of shape {list(data.shape)}"
        )
    detector = weight.packed_storage.detector
    if not isinstance(data, PackedWeight):
        data = PackedWeight.from_unpacked(Unpacked(data.detach().contiguous()))
    elif data.transposed and not weight.transposed:  # The kernels read only [N, K].
        data = PackedWeight.from_unpacked(Unpacked(data.dequantize()))
    elif detector is not None and (data.shape, data.bits) == (
        weight.shape,
        weight.bits,
    ):
        data = PackedWeight(data.buffer, data.spec, data.dtype, data.transposed)  # A move or cast.
        data.packed_storage.tie(detector)
    weight.data = data
    weight.packed_storage, weight.transposed = data.packed_storage, data.transposed
    return weight


def _has_compatible_data(target: Tensor, data: Tensor) -> bool:
    """`plain.data = packed` calls it, and would give `plain` the wrapper's null storage."""
    if isinstance(data, _PACKED_TYPES) and not isinstance(target, _PACKED_TYPES):
        raise TypeError(
            "a packed weight cannot be the data of a plain tensor: use copy_, or dequantize it"
        )
    return HAS_COMPATIBLE_DATA_OP.decompose(target, data)


_library = torch.library.Library("aten", "IMPL")
# Only tensor subclasses and dispatch modes have this key.
_library.impl(HAS_COMPATIBLE_DATA_OP, _has_compatible_data, "PythonTLSSnapshot")
