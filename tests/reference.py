"""The one float64 reference and tolerance table, and random operands to try them on."""

import torch
import torch.nn.functional as F

import torch_mmaops as mmaops
from torch_mmaops.layout.random_weights import create_random_weight
from torch_mmaops.weights.elements import get_element
from torch_mmaops.weights.encoding import Encoding, parse_encoding

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 1e-5}
QUANTIZED_TOLERANCE = {**TOLERANCE, torch.float32: 1e-4}
# A whole model's logits, against another implementation's: every layer rounds its output.
MODEL_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1e-2, torch.float32: 1e-3}
# One element of a GPU kernel's activation function, in float32.
ACTIVATION_TOLERANCE = {"rtol": 2e-6, "atol": 1e-8}
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def get_exact_values(tensor):
    if isinstance(tensor, mmaops.PackedWeight):
        return tensor.dequantize(torch.float64).cpu()
    return tensor.cpu().double()


def reference(a, b, bias=None, scale=None, activation=None, residual=None):
    out = get_exact_values(a) @ get_exact_values(b)
    if scale is not None:
        out = out * get_exact_values(scale)
    if bias is not None:
        out = out + get_exact_values(bias)
    out = ACTIVATIONS[activation](out)
    return out if residual is None else out + get_exact_values(residual)


def compute_relative_error(out, expected):
    out, expected = get_exact_values(out.detach()), get_exact_values(expected.detach())
    return float((out - expected).norm() / expected.norm().clamp_min(1e-300))


def assert_close(out, expected, quantized=False):
    assert out.shape == expected.shape
    error = compute_relative_error(out, expected)
    tolerance = (QUANTIZED_TOLERANCE if quantized else TOLERANCE)[out.dtype]
    assert error <= tolerance, f"relative_error={error:.3g} exceeds tolerance={tolerance}"


def check_matmul(a, b, options=None, **epilogue):
    """Runs the op, checks it against the tolerance, and returns its result."""
    out = mmaops.matmul(a, b, **epilogue, options=options)
    assert out.dtype == a.dtype
    quantized = isinstance(b, mmaops.PackedWeight) and b.bits is not None
    assert_close(out, reference(a, b, **epilogue), quantized)
    return out


def create_random_parts(
    n, k, bits=4, group_size=128, dtype=torch.float16, zeros="int", act_order=False, encoding="int"
):
    """Arguments for pack_quantized. `zeros` is "int", "float" or None."""
    element = get_element(bits, encoding)
    zero_point_dtype = {"int": torch.uint8, "float": dtype, None: None}[zeros]
    stored = Encoding(element, dtype, group_size, zero_point_dtype if element.is_integer else None)
    weight = create_random_weight(n, k, stored, act_order=act_order)
    return {
        "codes": weight.values,
        "scales": weight.scales,
        "zeros": weight.zeros,
        "bits": bits,
        "group_size": group_size,
        "g_idx": weight.g_idx,
        "encoding": encoding,
    }


def random_weight(n, k, bits=4, *args, dtype=torch.float16, options=None, **kwargs):
    """A PackedWeight in the current target's layout; dense if `bits` is None."""
    if bits is None:
        dense = create_random_weight(n, k, Encoding.for_dense(dtype), std=1)
        return mmaops.pack(dense.values, options=options)
    parts = create_random_parts(n, k, bits, *args, dtype=dtype, **kwargs)
    return mmaops.pack_quantized(**parts, options=options)


def compute_indexed_reference(x, weight, ids, bias=None, activation=None):
    """`indexed_linear` in float64. It is differentiable in a float64 x and bias."""
    values, rows = get_exact_values(weight), x.cpu().double()
    rows = rows if rows.ndim == 3 else rows.unsqueeze(1).expand(*ids.shape, -1)
    out = rows.new_zeros(*ids.shape, weight.shape[1])
    for expert in range(len(values)):
        is_chosen = ids.cpu() == expert
        product = rows[is_chosen] @ values[expert].t()
        product = product if bias is None else product + bias[expert].cpu().double()
        out[is_chosen] = ACTIVATIONS[activation](product)
    return out


def compute_moe_reference(
    x, ids, routing_weights, up, down, gate=None, activation="silu", limit=torch.inf, **more
):
    """`moe` in float64."""
    hidden = compute_indexed_reference(x, up, ids, more.get("up_bias"))
    if gate is None:
        hidden = ACTIVATIONS[activation](hidden)
    else:
        gated = compute_indexed_reference(x, gate, ids, more.get("gate_bias")).clamp(max=limit)
        alpha = more.get("alpha", 1)
        gated = ACTIVATIONS[activation](alpha * gated) / alpha
        hidden = gated * (hidden.clamp(-limit, limit) + more.get("up_offset", 0))
    terms = compute_indexed_reference(hidden, down, ids, more.get("down_bias"))
    return (terms * routing_weights.cpu().double().unsqueeze(2)).sum(1)


def random_stack(expert_count, n, k, encoding="int4 float16 64 uint8", act_order=False):
    """Experts whose products are about as large as their inputs, in the current target's layout."""
    arguments = {"act_order": act_order, "std": max(k, 1) ** -0.5, "zero_mean": True}
    experts = (
        create_random_weight(n, k, parse_encoding(encoding), **arguments)
        for _ in range(expert_count)
    )
    return mmaops.PackedWeight.stack(list(map(mmaops.PackedWeight.from_unpacked, experts)))
