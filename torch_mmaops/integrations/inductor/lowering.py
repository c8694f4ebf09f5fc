"""The pass that replaces a graph's products by the raw ops. It logs each decision at INFO."""

import hashlib
import logging
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.integrations.inductor.dequantize import is_dequantized, match_dequantized
from torch_mmaops.integrations.inductor.epilogue import Product, fold_epilogue, match_product
from torch_mmaops.integrations.inductor.nodes import (
    emit_call,
    emit_number,
    get_static_sizes,
    get_value,
    have_same_sizes,
    is_number,
)
from torch_mmaops.runtime.backends import get_backend
from torch_mmaops.runtime.dispatch import raw_matmul
from torch_mmaops.schedule.call import Call, Operand, Operands, check_call
from torch_mmaops.schedule.indexing import create_problems
from torch_mmaops.schedule.options import Options, encode_options, parse_options
from torch_mmaops.torch_internals import (
    CustomGraphPass,
    disable_current_modes,
    inductor_config,
    inductor_context,
    is_frozen_param,
)
from torch_mmaops.weights.packers import pack

log = logging.getLogger("torch_mmaops.compile")
_PACKAGE_DIRECTORY = Path(__file__).parents[2]


@cache
def _compute_source_digest(directory: Path) -> str:
    """Hashes every Python file and the extension: planners and layouts also affect a graph."""
    digest = hashlib.sha256()
    for path in sorted([*directory.rglob("*.py"), *directory.glob("_C.*.so")]):
        digest.update(f"{path.relative_to(directory)} {path.stat().st_size} ".encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _get_static_kernel(product: Product, options: Options) -> str | None:
    """The kernel that will run a plain product, or None if that depends on a dynamic size."""
    factors = []
    for tensor in (get_value(product.a), get_value(product.b)):
        sizes, strides = get_static_sizes(tensor.shape), get_static_sizes(tensor.stride())
        if sizes is None or strides is None:
            return None
        factors.append(Operand(sizes, strides, tensor.dtype, tensor.device))
    operands, call = Operands(*factors), Call(None, None, options, widen=False)
    shape, dtype = check_call(operands, call)
    if not all(shape):
        return "library"
    problem = next(create_problems(operands, call, shape, dtype))
    return get_backend(operands.a.device).plan(problem, call.options).kernel


def _get_frozen_weight(graph: Graph, b: Node) -> torch.Tensor | None:
    """b's value, if it is a matrix that Inductor's freezing has made a constant."""
    if not inductor_config.freezing or b.op != "get_attr":
        return None
    tensor = getattr(graph.owning_module, str(b.target), None)
    return tensor if tensor is not None and is_frozen_param(tensor) and tensor.ndim == 2 else None


class LoweringPass(CustomGraphPass):
    """Rewrites mm, addmm, bmm and their pointwise epilogues as `torch.ops.mmaops` calls.

    For plain Inductor, give it as the option `post_grad_custom_pre_pass`. `after` is whatever
    that option held, and runs first.
    """

    def __init__(self, options: Options | None = None, after: Any = None) -> None:
        self.options = parse_options(encode_options(options))  # Validated, and never None.
        self.earlier = list(after) if isinstance(after, list | tuple) else [after] if after else []

    def uuid(self) -> Any:
        earlier = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self.earlier]
        # The cache does not key on frozen values, so it would serve another model's packed weights.
        if inductor_config.freezing or None in earlier:
            return None
        key = (encode_options(self.options), earlier, _compute_source_digest(_PACKAGE_DIRECTORY))
        return hashlib.sha256(repr(key).encode()).digest()

    def __call__(self, graph: Graph) -> None:
        for earlier in self.earlier:
            earlier(graph)
        for node in list(graph.nodes):
            if node.users and (product := match_product(node)):
                try:
                    log.info("%s: %s", node.name, self._lower_product(graph, product))
                except RuntimeError as error:  # Such as a guard on a size that depends on data.
                    # Only the last step of a rewrite changes a user, so the new nodes are dead.
                    log.info("%s: left alone: %s", node.name, error)
        graph.eliminate_dead_code()

    def _lower_product(self, graph: Graph, found: Product) -> str:
        """Rewrites one product if that is profitable, and returns the log message."""
        a = get_value(found.a)
        if a.dtype not in FLOAT_DTYPES or a.device.type not in ("cpu", "cuda"):
            return f"left alone: there is no kernel for {a.dtype} on {a.device.type}"
        product = found if found.widen else fold_epilogue(found)
        options = self.options if product.options is None else product.options
        notes = product.epilogue

        with graph.inserting_before(product.result):
            quantized = None if product.weight else match_dequantized(product.b)
            if quantized and not have_same_sizes(
                get_value(product.a).shape[:-1], get_value(product.result).shape[:-1]
            ):
                quantized = None
            if quantized:
                notes.append(f"dequantizing in groups of {quantized.k // quantized.groups}")
                codes, scales, zeros = quantized.emit_operands(graph)
                product = replace(
                    product,
                    b=codes,
                    scales=scales,
                    zeros=zeros,
                    has_offsets=bool(quantized.offsets),
                )
                self._replace_product(graph, product, options)
                return f"lowered with {', '.join(notes)}"

            if is_dequantized(product.b):
                log.info(
                    "%s: dequantizing left alone: it takes a contiguous [N, K] or [K, N] weight in "
                    "whole groups of a multiple of 32 along K",
                    product.b.name,
                )

            if not product.weight:
                kernel = _get_static_kernel(product, options)
                # On a GPU, Inductor fuses the epilogue into cuBLAS or into the next kernel.
                if kernel == "library" and product.options is None and (a.is_cuda or not notes):
                    return "left alone: the plan for this shape is torch's own BLAS"
                # A GPU's BLAS would have to unpack the weight again for a large batch.
                weight = _get_frozen_weight(graph, product.b)
                if weight is not None and kernel != "library" and (kernel or not a.is_cuda):
                    notes.append("its frozen weight packed")
                    product = self._pack_frozen_weight(graph, product, weight, options)
            self._replace_product(graph, product, options)
        return f"lowered with {', '.join(notes) or 'no epilogue'}"

    def _pack_frozen_weight(
        self, graph: Graph, product: Product, b: torch.Tensor, options: Options
    ) -> Product:
        with disable_current_modes():
            weight = pack(b.t(), options=options)
        name = f"_mmaops_{product.result.name}"
        assert graph.owning_module is not None
        graph.owning_module.register_buffer(name, weight.buffer)
        node = graph.get_attr(name)
        node.meta["val"] = inductor_context.fake_mode.from_tensor(weight.buffer, static_shapes=True)
        return replace(product, b=node, weight=weight.format)

    def _replace_product(self, graph: Graph, product: Product, options: Options) -> None:
        device = get_value(product.a).device
        bias, scale, residual = (
            emit_number(graph, x, device) if is_number(x) else x
            for x in (product.bias, product.scale, product.residual)
        )
        call = Call(
            product.weight, product.activation, options, product.widen, product.has_offsets
        ).encode()
        arguments = (product.a, product.b, bias, scale, residual, call)
        node = emit_call(graph, raw_matmul, *arguments, product.scales, product.zeros)
        if product.scales:  # Otherwise Inductor may give codes that it computes any strides.
            node.meta["eager_input_vals"] = (map_arg(node.args, get_value), {})
        product.result.replace_all_uses_with(node)
