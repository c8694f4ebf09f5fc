"""The public products: the ops, with `Options`."""

from torch import Tensor

from torch_mmaops.expert_ops import IndexedArguments, MoeArguments
from torch_mmaops.op import Arguments, check_types, run_linear, run_matmul
from torch_mmaops.schedule.options import Options, encode_options


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    *,
    options: Options | None = None,
) -> Tensor:
    """`activation((a @ b) * scale + bias) + residual`, by torch.matmul's rules, rounded once.

    b may be `w.t()` for a PackedWeight w. The other operands broadcast to the result, and may be
    of any float dtype. `activation` is "relu", "gelu", "gelu_tanh" or "silu".
    """
    call = Arguments(a, b, bias, scale, activation, residual, encode_options(options))
    check_types(call)
    return run_matmul(call)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    *,
    options: Options | None = None,
) -> Tensor:
    """`matmul(x, weight.t(), ...)` for an [N, K] weight, packed or plain."""
    encoded_options = "" if options is None else encode_options(options)
    return run_linear(x, weight, bias, scale, activation, residual, encoded_options)


def indexed_linear(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    options: Options | None = None,
) -> Tensor:
    """`y[t, j] = activation(x[t] @ weight[e].t() + bias[e])`, where `e = ids[t, j]`.

    Args:
        x: [T, K], or [T, top, K] for a row of its own with each id.
        weight: A PackedWeight [E, N, K].
        ids: [T, top], int32 or int64. An id outside [0, E) gives zeros.
        bias: [E, N].
    """
    encoded_options = "" if options is None else encode_options(options)
    return IndexedArguments(x, weight, ids, bias, activation, encoded_options).run()


def moe(
    x: Tensor,
    ids: Tensor,
    routing_weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    gate: Tensor | None = None,
    activation: str | None = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    options: Options | None = None,
) -> Tensor:
    """`y[t] = sum(routing_weights[t, j] * down_e(activation(gate_e(x[t])) * up_e(x[t])))`.

    The sum is over j, with `e = ids[t, j]`; an id outside [0, E) adds nothing. With no gate, each
    term has `down_e(activation(up_e(x[t])))`.

    Args:
        x: [T, K].
        ids, routing_weights: [T, top].
        gate, up, down: PackedWeights [E, I, K], [E, I, K] and [E, N, I], of any encodings.
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, N].
        limit: Clamps the gate from above, and the up projection from both sides.
        alpha: Makes SiLU `gate * sigmoid(alpha * gate)`.
        up_offset: Is added to the clamped up projection.
    """
    weights, biases = (up, down, gate), (gate_bias, up_bias, down_bias)
    gating = (None if limit is None else float(limit), float(alpha), float(up_offset))
    encoded_options = "" if options is None else encode_options(options)
    call = MoeArguments(
        x, ids, routing_weights, *weights, activation, *biases, *gating, encoded_options
    )
    return call.run()
