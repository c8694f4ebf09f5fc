"""`Linear`: nn.Linear over a PackedWeight. `IndexedLinear` is its counterpart for a stack."""

from collections.abc import Callable
from typing import Any, Final, Literal

import torch
from torch import Tensor, nn

from torch_mmaops.common import check_at_least, check_type
from torch_mmaops.expert_ops import IndexedArguments
from torch_mmaops.op import run_linear
from torch_mmaops.schedule.options import Options, encode_options
from torch_mmaops.torch_internals import apply_to_all_but_parameter
from torch_mmaops.weights.elements import INTEGER_FAMILY, get_element
from torch_mmaops.weights.packed_weight import PackedWeight, create_parameter
from torch_mmaops.weights.packers import pack, quantize
from torch_mmaops.weights.saved_form import KEYS, export_state, import_state

AUTO: Final = "auto"  # As `bits`: the encoding's own width, which is 4 for integers.
Bits = int | Literal["auto"] | None


def resolve_bits(bits: Bits, encoding: str) -> int | None:
    """Returns None, for packing without quantizing, only if neither argument asks to quantize."""
    if bits is None and encoding == INTEGER_FAMILY:
        return None
    return get_element(None if bits == AUTO else bits, encoding).bits


def pack_or_quantize(
    weight: Tensor,
    bits: Bits,
    group_size: int | None,
    symmetric: bool,
    encoding: str,
    options: Options | None,
) -> PackedWeight:
    if (bits := resolve_bits(bits, encoding)) is None:
        return pack(weight, options=options)
    return quantize(weight, bits, group_size, symmetric, encoding=encoding, options=options)


def pop_saved_form(state: dict[str, Any], name: str) -> dict[str, Tensor]:
    return {key: state.pop(f"{name}.{key}") for key in KEYS if f"{name}.{key}" in state}


class PackedModule(nn.Module):
    """Moves, copies, saves and loads a module whose parameter `weight` is packed."""

    weight: Any  # A PackedWeight; tensor parallelism wraps it.
    _is_dense_weight_transposed = False  # Whether the layer that this replaced stores [K, N].

    @property
    def options(self) -> Options | None:
        return self._options

    @options.setter
    def options(self, options: Options | None) -> None:
        self._encoded_options, self._options = encode_options(options), options

    def __getattr__(self, name: str) -> Any:
        """A compiled graph cannot reach a tied parameter from its copy, to give it the gradient."""
        weight = self._parameters.get(name) if name == "weight" else None
        if type(weight) is not PackedWeight:
            return super().__getattr__(name)
        if torch.compiler.is_compiling() and torch.is_grad_enabled() and weight.is_trainable_copy:
            return weight.tied_parameter
        return weight

    def _describe_encoding(self) -> str:
        if getattr(self.weight, "bits", None) is None:
            return "packed"
        weight, family = self.weight, self.weight.format.encoding.element.family
        text = f"bits={weight.bits}, group_size={weight.group_size}"
        return text if family == INTEGER_FAMILY else f"{text}, encoding={family!r}"

    def _replace_weight(self, new: Tensor) -> None:
        """Changes the weight in place, so that layers which share it keep sharing it."""
        weight = self.weight
        if weight.is_meta != new.is_meta or weight.is_inference() != new.is_inference():
            self.weight = create_parameter(new, weight.requires_grad)
            if (detector := weight.packed_storage.detector) and not new.is_meta:
                self.weight.packed_storage.tie(detector)
        else:
            weight.data = new

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # nn.Module would use swap_tensors, which refuses a weight that torch.compile has seen.
        weight = self.weight
        if type(weight) is not PackedWeight:
            return super()._apply(fn, recurse)
        with torch.no_grad():
            new = fn(weight)
            if new.device != weight.device and not new.is_meta and (self.options or weight.is_meta):
                new = pack(new, options=self.options)
            if new is not weight:
                gradient, weight.grad = weight.grad, None
                self._replace_weight(new)
                self.weight.grad = None if gradient is None else fn(gradient)
        apply_to_all_but_parameter(self, "weight", fn, recurse)
        return self

    # A pickled PackedWeight holds only values, so the module pickles the rest.

    def __getstate__(self) -> dict[str, Any]:
        state, weight = super().__getstate__(), self.weight
        if type(weight) is PackedWeight:
            state["_weight_state"] = weight.requires_grad, weight.packed_storage.detector
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        requires_grad, detector = state.pop("_weight_state", (False, None))
        super().__setstate__(state)
        if requires_grad:
            self.weight.requires_grad_()
        if detector is not None:
            self.weight.packed_storage.tie(detector)

    # A state_dict holds "weight.format", "weight.codes" and so on: see weights/saved_form.py.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if type(self.weight) is PackedWeight and not keep_vars:
            state = export_state(destination.pop(f"{prefix}weight"))
            destination.update({f"{prefix}weight.{key}": value for key, value in state.items()})

    def _pop_saved_weight(
        self, state: dict[str, Any], name: str, assign: bool
    ) -> PackedWeight | None:
        """Takes this layer's weight out of `state`, checked and packed."""
        parts = pop_saved_form(state, name)
        old = self.weight
        device = None if assign else old.device
        if parts:
            new = import_state(parts, device, self.options)
        elif name not in state:
            return None
        elif isinstance(state[name], PackedWeight) or old.bits is None:
            saved = state[name].to(device)
            is_transposed = self._is_dense_weight_transposed and type(saved) is not PackedWeight
            new = pack(saved.t() if is_transposed else saved, options=self.options)
        else:
            raise ValueError("a quantized layer cannot hold a plain weight: load, then convert")
        if new.shape != old.shape or new.transposed:
            raise ValueError(f"the saved weight must be {list(old.shape)}, got {list(new.shape)}")
        return new if assign else new.to(old.dtype)  # type: ignore[return-value]

    def _load_from_state_dict(
        self,
        state: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_messages: list[str],
    ) -> None:
        name, assign = f"{prefix}weight", metadata.get("assign_to_params_buffers", False)
        if type(self.weight) is PackedWeight:
            if f"{name}.format" in state and (detector := self.weight.packed_storage.detector):
                detector.handle_change()  # Ignores it: the state has this copy too.
            try:
                new = self._pop_saved_weight(state, name, assign)
            except (TypeError, ValueError) as error:
                error_messages.append(f"While loading {name}: {error}")
                return
            if new is not None:
                state[name] = create_parameter(new)  # Its format replaces the layer's.
                if new.bits:
                    self.weight.requires_grad_(False)
        super()._load_from_state_dict(
            state, prefix, metadata, strict, missing_keys, unexpected_keys, error_messages
        )


class Linear(PackedModule, nn.Linear):
    """nn.Linear with a packed weight and a fused epilogue. A quantized weight is frozen.

    The constructor draws a random weight as nn.Linear does; give it `device="meta"` to skip that
    before `load_state_dict(..., assign=True)`. `bits=None` packs without quantizing; otherwise
    the arguments are those of `quantize`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bits: Bits = AUTO,
        group_size: int | None = None,
        symmetric: bool = False,
        encoding: str = INTEGER_FAMILY,
        options: Options | None = None,
    ) -> None:
        check_at_least("in_features", in_features, 0)
        check_at_least("out_features", out_features, 0)
        dense = nn.Linear(in_features, out_features, bias, device, dtype)
        weight = pack_or_quantize(dense.weight, bits, group_size, symmetric, encoding, options)
        self._initialize_layer(create_parameter(weight, not weight.bits), dense.bias, options)

    def _initialize_layer(
        self, weight: PackedWeight, bias: Tensor | None, options: Options | None
    ) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.options = options
        self.weight = weight if isinstance(weight, nn.Parameter) else create_parameter(weight)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)

    @classmethod
    def from_weight(
        cls, weight: PackedWeight, bias: Tensor | None = None, *, options: Options | None = None
    ) -> "Linear":
        """A layer that shares this [N, K] weight and this bias."""
        check_type("weight", weight, PackedWeight)
        if weight.transposed or weight.ndim != 2:
            got = "its transpose" if weight.transposed else f"a stack {list(weight.shape)}"
            raise ValueError(f"weight must be [N, K] as it was packed, got {got}")
        if bias is not None:
            check_type("bias", bias, Tensor)
            if bias.shape != weight.shape[:1]:
                raise ValueError(f"bias must be [{weight.shape[0]}], got {list(bias.shape)}")
        layer = cls.__new__(cls)
        layer._initialize_layer(weight, bias, options)
        return layer

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        bits: Bits = AUTO,
        group_size: int | None = None,
        symmetric: bool = False,
        *,
        encoding: str = INTEGER_FAMILY,
        options: Options | None = None,
    ) -> "Linear":
        """A quantized copy of `linear`, which shares its bias."""
        check_type("linear", linear, nn.Linear)
        weight = pack_or_quantize(linear.weight, bits, group_size, symmetric, encoding, options)
        weight = create_parameter(weight, linear.weight.requires_grad and not weight.bits)
        return cls.from_weight(weight, linear.bias, options=options).train(linear.training)

    def forward(
        self,
        input: Tensor,
        *,
        scale: Tensor | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`activation((input @ weight.t()) * scale + bias) + residual`, rounded once."""
        parameters: Any = self._parameters
        try:  # nn.Module.__getattr__ costs as much as a small product.
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:  # One is computed, as by a parametrization.
            weight, bias = self.weight, self.bias
        return run_linear(input, weight, bias, scale, activation, residual, self._encoded_options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._describe_encoding()}"

    def reset_parameters(self) -> None:
        old = self.weight
        dense = nn.Linear(
            self.in_features, self.out_features, self.bias is not None, old.device, old.dtype
        )
        family = old.format.encoding.element.family or INTEGER_FAMILY
        self._replace_weight(
            pack_or_quantize(dense.weight, old.bits, old.group_size, False, family, self.options)
        )
        if self.bias is not None:
            self.bias.detach().copy_(dense.bias.detach())


class IndexedLinear(PackedModule):
    """`indexed_linear` with a frozen [E, N, K] weight: one projection of a mixture's experts."""

    def __init__(
        self, weight: PackedWeight, bias: nn.Parameter | None, options: Options | None
    ) -> None:
        super().__init__()
        self.options, self.weight = options, create_parameter(weight)
        self.register_parameter("bias", bias)

    def get_operands(self) -> tuple[Any, Any]:
        """Returns the weight and the bias, without the cost of nn.Module.__getattr__."""
        parameters = self._parameters
        return parameters["weight"], parameters["bias"]

    def forward(self, input: Tensor, ids: Tensor) -> Tensor:
        weight, bias = self.get_operands()
        return IndexedArguments(input, weight, ids, bias, None, self._encoded_options).run()

    def extra_repr(self) -> str:
        shape, has_bias = list(self.weight.shape), self.bias is not None
        return f"{shape}, bias={has_bias}, {self._describe_encoding()}"
