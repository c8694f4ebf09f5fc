"""Products over experts: their `call` string, argument checks, problem and plan.

`indexed_linear` is an up projection alone. `moe` adds a down projection, and may add a gate.
csrc/common/params.h defines pairs and rows.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch

from torch_mmaops.common import FLOAT_DTYPES, ceil_div, check_choice
from torch_mmaops.layout.format import WeightFormat, parse_format
from torch_mmaops.schedule.call import CALL_VERSION, Operand, Shape, check_buffer, split_call
from torch_mmaops.schedule.options import Options, parse_options
from torch_mmaops.schedule.problem import ACTIVATIONS, Plan, Problem, Strided

ID_DTYPES = (torch.int32, torch.int64)
PROJECTIONS = ("gate", "up", "down")  # In the order that they run.


class Gating(NamedTuple):
    """`activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`."""

    limit: float = math.inf
    alpha: float = 1.0  # SiLU is x * sigmoid(alpha * x).
    up_offset: float = 0.0


class ExpertCall(NamedTuple):
    """A call's arguments other than its tensors."""

    weights: Mapping[str, WeightFormat]  # By projection.
    activation: str | None
    gating: Gating
    options: Options
    widen: bool  # Return float32, unrounded.


def encode_expert_call(
    gate: str, up: str, down: str, activation: str | None, gating: str, options: str, widen: bool
) -> str:
    """From encoded formats ("" if absent), the fields of a Gating, and encoded options."""
    if activation is not None and activation not in ACTIVATIONS:
        check_choice("activation", activation, (None, *ACTIVATIONS))
    flag = "widen" if widen else ""
    return f"{CALL_VERSION};{gate};{up};{down};{activation or ''};{gating};{options};{flag}"


@lru_cache(maxsize=1024)
def parse_expert_call(text: str) -> ExpertCall:
    *formats, activation, gating, options, widen = split_call(
        text, *PROJECTIONS, "activation", "gating", "options", "widen"
    )
    check_choice("activation", activation or None, (None, *ACTIVATIONS))
    weights = {name: parse_format(x) for name, x in zip(PROJECTIONS, formats, strict=True) if x}
    parsed = Gating(*map(float, gating.split()))
    if not (parsed.limit > 0 and math.isfinite(parsed.alpha + parsed.up_offset)):
        raise ValueError(f"limit must be positive, and alpha and up_offset finite, got {parsed}")
    if "gate" not in weights and parsed != Gating():
        raise ValueError("limit, alpha and up_offset require a gate, got gate=None")
    if parsed.alpha != 1 and activation != "silu":
        raise ValueError(f"alpha requires activation='silu', got {activation or None!r}")
    return ExpertCall(weights, activation or None, parsed, parse_options(options), bool(widen))


def _check_shape(name: str, operand: Operand, shape: Shape, meaning: str) -> None:
    if len(operand.sizes) != len(shape) or operand.sizes != shape:
        raise ValueError(f"{name} must be {meaning} = {list(shape)}, got {list(operand.sizes)}")


def _check_projections(operands: Mapping[str, Operand], call: ExpertCall) -> None:
    is_moe, dtype, up = "down" in call.weights, operands["x"].dtype, call.weights["up"]
    shapes = {"up": up.shape, "gate": up.shape}
    if is_moe:
        shapes["down"] = (*up.shape[:1], call.weights["down"].n, up.n)
    for name in ("up", "gate", "down"):
        weight, bias = call.weights.get(name), operands.get(f"{name}_bias")
        label, bias_label = (name, f"{name}_bias") if is_moe else ("weight", "bias")
        if weight is None or name not in operands:
            if weight or bias or name in operands:
                raise ValueError(f"{bias_label} and a format require {label}, got {label}=None")
            continue
        if weight.experts is None:
            raise ValueError(f"{label} must be a stack [E, N, K], got shape {list(weight.shape)}")
        if weight.shape != shapes[name]:
            raise ValueError(
                f"{name} must have shape {list(shapes[name])}, for up {list(up.shape)}, "
                f"got {list(weight.shape)}"
            )
        check_buffer(operands[name], weight)
        if not weight.encoding.is_quantized and weight.dtype != dtype:
            raise ValueError(
                f"{label} is dense, so must have x's dtype, {dtype}, got {weight.dtype}"
            )
        if bias:
            check_choice(f"the dtype of {bias_label}", bias.dtype, FLOAT_DTYPES)
            _check_shape(bias_label, bias, weight.shape[:2], "[E, N]")


def check_expert_call(
    operands: Mapping[str, Operand], call: ExpertCall
) -> tuple[Shape, torch.dtype]:
    """Returns the output's shape and dtype, or raises ValueError. Sizes may be symbolic."""
    x, ids, is_moe = operands["x"], operands["ids"], "down" in call.weights
    if "up" not in call.weights or is_moe != ("routing_weights" in operands):
        raise ValueError("a call has an up projection, and routing_weights exactly if it has down")
    for name, operand in operands.items():
        if operand.device != x.device:
            raise ValueError(f"{name} must be on x's device, {x.device}, got {operand.device}")
    check_choice("the dtype of x", x.dtype, FLOAT_DTYPES)
    check_choice("the dtype of ids", ids.dtype, ID_DTYPES)
    if len(ids.sizes) != 2:
        raise ValueError(f"ids must be [T, top], got shape {list(ids.sizes)}")
    _check_projections(operands, call)

    (tokens, top), up = ids.sizes, call.weights["up"]
    if len(x.sizes) == 3 and not is_moe:
        _check_shape("x", x, (tokens, top, up.k), "[T, top, K]")
    else:
        _check_shape("x", x, (tokens, up.k), "[T, K]")
    dtype = torch.float32 if call.widen else x.dtype
    if not is_moe:
        return (tokens, top, up.n), dtype
    check_choice("the dtype of routing_weights", operands["routing_weights"].dtype, FLOAT_DTYPES)
    _check_shape("routing_weights", operands["routing_weights"], ids.sizes, "[T, top]")
    return (tokens, call.weights["down"].n), dtype


class ExpertProblem(NamedTuple):
    tokens: int
    top: int
    x: Strided  # [tokens, k], with the stride of a token's choices as its batch.
    ids: Strided
    routing_weights: Strided | None
    weights: Mapping[str, WeightFormat]  # By projection.
    biases: Mapping[str, Strided]  # [experts, n]
    activation: str | None
    gating: Gating
    out_dtype: torch.dtype

    @property
    def pairs(self) -> int:
        return self.tokens * self.top

    @property
    def experts(self) -> int:
        return self.weights["up"].experts or 0

    @property
    def last_projection(self) -> str:
        return "down" if "down" in self.weights else "up"

    @property
    def out_shape(self) -> tuple[int, int]:
        """Of the result as a matrix."""
        row_count = self.tokens if self.routing_weights else self.pairs
        return row_count, self.weights[self.last_projection].n

    @property
    def can_fuse_gate(self) -> bool:
        """Whether one kernel can read the gate and the up projection, on the same activations."""
        return self.weights.get("gate") == self.weights["up"]

    def get_matmul(self, name: str, m: int, a: Strided | None = None) -> Problem:
        """One expert's product with `m` rows, by default contiguous, for a matmul's planner."""
        weight = self.weights[name].expert_format
        a = a or Strided(self.x.dtype, weight.k, 1)
        return Problem(m, weight.n, weight.k, a, weight, Strided(torch.float32, weight.n, 1))

    def count_tiles(self, tile_rows: int) -> int:
        """An upper bound on the RowTiles of any ids."""
        return min(self.pairs, self.pairs // tile_rows + self.experts)

    def count_expected_rows(self) -> int:
        """Of an expert that has any, under uniform routing."""
        return ceil_div(self.pairs, max(self.experts, 1))


def create_expert_problem(
    operands: Mapping[str, Operand], call: ExpertCall, out_dtype: torch.dtype
) -> ExpertProblem:
    def to_strided(operand: Operand) -> Strided:
        strides = [x * (size > 1) for size, x in zip(operand.sizes, operand.strides, strict=True)]
        row, *batch, col = strides
        return Strided(operand.dtype, row, col, tuple(batch or [0]), operand.alignment)

    strided = {name: to_strided(x) for name, x in operands.items() if name not in PROJECTIONS}
    tokens, top = operands["ids"].sizes
    return ExpertProblem(
        tokens,
        top,
        x=strided["x"],
        ids=strided["ids"],
        routing_weights=strided.get("routing_weights"),
        weights=call.weights,
        biases={name: strided[f"{name}_bias"] for name in PROJECTIONS if f"{name}_bias" in strided},
        activation=call.activation,
        gating=call.gating,
        out_dtype=out_dtype,
    )


class ExpertPlan(NamedTuple):
    """A back end's decisions. They hold for any number of tokens, and any smaller weights."""

    plans: Mapping[str, Plan]  # Of each projection's product. If they are fused, "up" has none.
    tile_rows: int  # 0 if the pairs are not sorted, and each is a tile of its own.
    staged: frozenset[str]  # The projections whose activations are first gathered.
    hidden_dtype: torch.dtype  # Of the down projection's activations.
    reserved_bytes: int = 0  # At the start of the workspace, for the back end.

    @property
    def first(self) -> Plan:
        return next(iter(self.plans.values()))

    @property
    def fuses_gate(self) -> bool:
        return "up" not in self.plans
