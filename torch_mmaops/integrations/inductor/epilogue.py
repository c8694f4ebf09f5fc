"""Finds the products of a graph, and folds the pointwise ops that follow each into it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torch_mmaops.autograd import ACTIVATIONS
from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.integrations.inductor.nodes import (
    CONVERT,
    RESHAPES,
    aten,
    find_source_with_shape,
    get_first_input,
    get_named_arguments,
    get_value,
    have_same_sizes,
    is_call,
    is_contiguous,
    is_number,
)
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.op import matmul_op
from torch_mmaops.runtime.dispatch import raw_matmul
from torch_mmaops.schedule.call import parse_call
from torch_mmaops.schedule.options import Options, parse_options
from torch_mmaops.torch_internals import disable_current_modes

STAGES = ("scale", "bias", "activation", "residual")


@dataclass(frozen=True)
class Product:
    """One call of the op, which computes the node `result`."""

    result: Node
    a: Node
    b: Node
    bias: Any = None  # Each operand is a node or a number.
    scale: Any = None
    activation: str | None = None
    residual: Any = None
    scales: Node | None = None  # Set if b is plain codes.
    zeros: Node | None = None
    weight: WeightFormat | None = None  # The format of b, if packed.
    options: Options | None = None  # None if the node is an ATen op.
    widen: bool = False
    has_offsets: bool = False  # `zeros` holds offsets.

    @property
    def epilogue(self) -> list[str]:
        return [stage for stage in STAGES if getattr(self, stage) is not None]

    def can_fold(self, stage: str) -> bool:
        """Whether this stage and all later ones are unset."""
        return all(getattr(self, later) is None for later in STAGES[STAGES.index(stage) :])


def match_product(node: Node) -> Product | None:
    args: Any = node.args
    if is_call(node, aten.mm.default, aten.bmm.default):
        return Product(node, a=args[0], b=args[1])
    if is_call(node, aten.addmm.default, aten.baddbmm.default):
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        if is_number(alpha) and is_number(beta) and alpha != 0 and beta in (0, 1):
            bias, a, b = args
            scale = None if alpha == 1 else alpha
            return Product(node, a, b, bias=bias if beta else None, scale=scale)
    if is_call(node, matmul_op):
        arguments = get_named_arguments(node)
        return Product(node, options=parse_options(arguments.pop("options")), **arguments)
    if is_call(node, raw_matmul):
        arguments = get_named_arguments(node)
        if arguments["scales"] is None:  # Only this pass passes plain codes, already folded.
            return Product(node, **parse_call(arguments.pop("call"))._asdict(), **arguments)
    return None


# An activation arrives decomposed, differently in each torch, or written out by hand. A function
# made of these ops alone is analytic, so agreement at many points identifies it.
_ANALYTIC_OPS = {
    CONVERT,
    aten.add.Tensor,
    aten.mul.Tensor,
    aten.div.Tensor,
    aten.neg.default,
    aten.exp.default,
    aten.erf.default,
    aten.tanh.default,
    aten.sigmoid.default,
    aten.pow.Tensor_Scalar,
}
_MAX_ACTIVATION_NODES = 16  # Nodes. gelu_tanh takes 11.


def _has_no_outside_users(start: Node, end: Node) -> bool:
    """Whether nothing but `end` uses `start` or the nodes between them."""
    between, frontier = set(), [end]
    while frontier:
        node = frontier.pop()
        between.add(node)
        frontier += [x for x in node.all_input_nodes if x is not start and x not in between]
    return all(between.issuperset(node.users) for node in (between - {end}) | {start})


def _match_activation(start: Node, dtypes: tuple[torch.dtype, ...]) -> tuple[str, Node] | None:
    """The activation that is all that uses `start`, and the node in which it ends."""
    if len(start.users) == 1 and is_call(user := next(iter(start.users)), aten.relu.default):
        return "relu", user
    with disable_current_modes():
        probe = torch.linspace(-4, 4, 64, dtype=torch.float64, device="cpu").sinh()
        values = {start: probe}
        frontier = list(start.users)
        while frontier and len(values) <= _MAX_ACTIVATION_NODES:
            node: Any = frontier.pop(0)
            inputs = node.all_input_nodes
            if (
                node in values
                or not is_call(node, *_ANALYTIC_OPS)
                or not values.keys() >= set(inputs)
            ):
                continue
            if get_value(node).dtype not in dtypes:
                continue
            args = map_arg(node.args, values.__getitem__)
            values[node] = args[0] if node.target is CONVERT else node.target(*args, **node.kwargs)
            frontier += node.users
            for name in ("silu", "gelu", "gelu_tanh"):
                if torch.allclose(values[node], ACTIVATIONS[name](probe), rtol=1e-7, atol=1e-7):
                    return (name, node) if _has_no_outside_users(start, node) else None
    return None


def _fold_reshape(product: Product, reshape: Node) -> Product | None:
    """Undoes torch.matmul's flattening of batch axes, and with it any copy made to broadcast."""
    shape, old = get_value(reshape).shape, get_value(product.result).shape
    a, b = get_value(product.a), get_value(product.b)
    operands = [get_value(x) for x in (product.scale, product.bias, product.residual)]
    if any(getattr(x, "ndim", 0) > 1 for x in operands) or not have_same_sizes(
        shape[-1:], old[-1:]
    ):
        return None
    if a.ndim < 2 or (b.ndim < 2 and not product.weight):
        return None
    new_a = find_source_with_shape(product.a, (*shape[:-1], a.shape[-1]))
    new_b: Node | None = product.b
    if b.ndim > 2:
        if not have_same_sizes(shape[-2:], old[-2:]) or not have_same_sizes(
            a.shape[:-2], b.shape[:-2]
        ):
            return None
        new_b = find_source_with_shape(product.b, (*shape[:-2], *b.shape[-2:]))
    return replace(product, result=reshape, a=new_a, b=new_b) if new_a and new_b else None


def _fold_binary_op(product: Product, node: Node) -> Product | None:
    """Folds in a multiplication, division, addition or subtraction."""
    left, right = node.args
    other: Any = right if left is product.result else left
    if node.kwargs or other is product.result:
        return None
    if node.target in (aten.div.Tensor, aten.sub.Tensor):
        if not is_number(right) or right == 0:
            return None
        other = 1 / other if node.target is aten.div.Tensor else -other
    operand, result = get_value(other), get_value(product.result)
    if not is_number(other) and not (
        isinstance(operand, torch.Tensor)
        and operand.dtype in FLOAT_DTYPES
        and operand.device == result.device
        and have_same_sizes(get_value(node).shape, result.shape)
    ):
        return None
    multiplies = node.target in (aten.mul.Tensor, aten.div.Tensor)
    for stage in ("scale",) if multiplies else ("bias", "residual"):
        if product.can_fold(stage):
            return replace(product, result=node, **{stage: other})
    return None


def _fold_next(product: Product) -> Product | None:
    dtypes = (get_value(product.a).dtype, torch.float32)  # Casts between these only round.
    if product.can_fold("activation") and (found := _match_activation(product.result, dtypes)):
        return replace(product, activation=found[0], result=found[1])
    if len(product.result.users) != 1:
        return None
    (user,) = product.result.users
    if is_call(user, CONVERT) and get_value(user).dtype in dtypes:
        return replace(product, result=user)
    if is_call(user, *RESHAPES) and get_first_input(user) is product.result:
        return _fold_reshape(product, user)
    if is_call(user, aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor):
        return _fold_binary_op(product, user) if get_value(user).dtype in dtypes else None
    return None


def fold_epilogue(product: Product) -> Product:
    """The longest extension of the product that still ends in a tensor which the op can write."""
    dtype = get_value(product.result).dtype
    best = product
    while longer := _fold_next(product):
        product, result = longer, get_value(longer.result)
        if result.dtype == dtype and is_contiguous(result):
            best = product
    return best
