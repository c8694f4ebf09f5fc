"""`Embedding`: nn.Embedding over a quantized weight, of which it dequantizes only the rows used."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_mmaops.layout.format import parse_format
from torch_mmaops.layout.row_gather import gather_rows
from torch_mmaops.nn import PackedModule
from torch_mmaops.schedule.options import Options
from torch_mmaops.torch_internals import copy_module_state
from torch_mmaops.weights.packed_weight import PackedWeight, register_handler


@torch.library.custom_op("mmaops::dequantize_rows", mutates_args=())
def _dequantize_rows(buffer: Tensor, spec: str, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return gather_rows(buffer, parse_format(spec), indices).dequantize(dtype)


@_dequantize_rows.register_fake
def _create_fake_rows(buffer: Tensor, spec: str, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return buffer.new_empty(indices.shape[0], parse_format(spec).k, dtype=dtype)


@register_handler(torch.ops.aten.embedding.default)
def _look_up_rows(func: Any, weight: PackedWeight, indices: Tensor, *backward_args: Any) -> Tensor:
    if not isinstance(weight, PackedWeight) or not weight.bits or weight.transposed:
        return NotImplemented
    rows = _dequantize_rows(weight.buffer, weight.spec, indices.flatten(), weight.dtype)
    return rows.view(*indices.shape, weight.shape[1])


class Embedding(PackedModule, nn.Embedding):
    """`replace_embedding` creates it."""

    is_scaled = False  # Whether it multiplies by `embed_scale`, as Gemma's embedding does.

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input)
        if not self.is_scaled:
            return rows
        scale: Any = self.embed_scale
        return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={getattr(self.weight, 'bits', None)}"


def _is_scaled_embedding(layer: nn.Module) -> bool:
    layer_type = type(layer)
    is_transformers_class = layer_type.__module__.startswith("transformers.")
    return is_transformers_class and layer_type.__name__.endswith("ScaledWordEmbedding")


def get_embedding_rejection_reason(layer: Any) -> str | None:
    """Returns why an `Embedding` cannot replace `layer`, or None if it can."""
    if type(layer).forward is not nn.Embedding.forward and not _is_scaled_embedding(layer):
        return f"this {type(layer).__name__} overrides forward"
    return None if layer.max_norm is None else "it has a max_norm, so it rewrites its weight"


def replace_embedding(
    model: nn.Module, names: list[str], weight: PackedWeight, options: Options | None
) -> None:
    """Sets one `Embedding`, whose parameter is `weight`, at all of `names`."""
    layer, replacement = model.get_submodule(names[0]), Embedding.__new__(Embedding)
    copy_module_state(layer, replacement, {"weight": weight})
    replacement.options, replacement.is_scaled = options, _is_scaled_embedding(layer)
    vars(replacement)["_dense_type"] = type(layer)  # What `dequantize` restores.
    for name in names:
        model.set_submodule(name, replacement)
