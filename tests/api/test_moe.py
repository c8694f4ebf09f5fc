"""`indexed_linear` and `moe`, on the CPU and on emulated GPUs."""

from functools import partial

import pytest
import torch
from checked import create_checked_emulator
from reference import assert_close, compute_indexed_reference, compute_moe_reference, random_stack
from targets import override_target

import torch_mmaops as mmaops
from torch_mmaops.bench.layers import GGUF_ENCODINGS
from torch_mmaops.runtime import experts
from torch_mmaops.runtime.backends import override_backend

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E, HIDDEN, INNER, TOP = 5, 200, 88, 2
INT4, NVFP4 = "int4 float16 64 uint8", "nvfp4 float8_e4m3fn 16 none global"
MXFP4 = "mxfp4 float8_e8m0fnu 32 none"


def create_layer(encoding=INT4, expert_count=E, hidden=HIDDEN, inner=INNER, **keywords):
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {
        name: random_stack(expert_count, *x, encoding, **keywords) for name, x in shapes.items()
    }


def create_inputs(tokens, dtype=BF16, expert_count=E, hidden=HIDDEN):
    """Some ids repeat within a token, and some are out of range on either side."""
    ids = torch.randint(-1, expert_count + 1, (tokens, TOP))
    ids[:1, :1] = 0
    return torch.randn(tokens, hidden).to(dtype), ids, torch.rand(tokens, TOP)


def create_biases():
    sizes = {"gate_bias": INNER, "up_bias": INNER, "down_bias": HIDDEN}
    return {name: torch.randn(E, size).bfloat16() for name, size in sizes.items()}


def check_moe(*inputs, options=None, **layer):
    out = mmaops.moe(*inputs, **layer, options=options)
    assert out.dtype == inputs[0].dtype
    assert_close(out, compute_moe_reference(*inputs, **layer), quantized=True)
    return out


@pytest.mark.parametrize("tokens", [1, 7, 90])
def test_gated_layer_with_biases_and_clamp(target, tokens):
    gating = {"limit": 1.5, "alpha": 1.702, "up_offset": 1}
    check_moe(*create_inputs(tokens), **create_layer(), **create_biases(), **gating)


@pytest.mark.parametrize(
    ("target_name", "encoding", "dtype", "tokens"),
    [
        *(("cpu", x, BF16, 9) for x in (NVFP4, MXFP4, *GGUF_ENCODINGS.values())),
        ("cpu", "fp8 float32 -1 none", F32, 90),
        ("cpu", "nf4 float32 64 none", F16, 3),
        ("cpu", "bfloat16 none -1 none", BF16, 90),
        ("cpu", "float32 none -1 none", F32, 3),
        ("sm_90", NVFP4, F16, 3),
        ("sm_90", GGUF_ENCODINGS["Q4_K"], F32, 3),
        ("sm_90", "float16 none -1 none", F16, 90),
        ("gfx1100", MXFP4, BF16, 90),
    ],
)
def test_any_encoding(target_name, encoding, dtype, tokens):
    with override_target(target_name):
        layer = create_layer(encoding, hidden=600, inner=300)
        check_moe(*create_inputs(tokens, dtype, hidden=600), **layer, activation="gelu")


@pytest.mark.parametrize("target_name", ["cpu", "sm_90"])
@pytest.mark.parametrize("variant", ["act-order", "two formats", "no gate", "strided"])
def test_layer_variants(target_name, variant):
    x, ids, routing_weights = create_inputs(6)
    with override_target(target_name):
        layer = create_layer(act_order=variant == "act-order")
        if variant == "two formats":
            layer |= {
                "up": random_stack(E, INNER, HIDDEN, "int4 float16 64 none"),
                **create_biases(),
            }
        elif variant == "no gate":
            layer |= {"gate": None, "activation": "relu"}
        elif variant == "strided":
            x, ids, routing_weights = (
                y.t().contiguous().t() for y in (x, ids.int(), routing_weights)
            )
        check_moe(x, ids, routing_weights, **layer)


@pytest.mark.parametrize("tokens", [1, 90])
@pytest.mark.parametrize("has_row_per_id", [False, True])
def test_indexed_linear(target, has_row_per_id, tokens):
    x, ids, _ = create_inputs(tokens)
    x = torch.randn(tokens, TOP, HIDDEN).bfloat16() if has_row_per_id else x
    ids[-1, -1] = 2**32  # Its low half is in range.
    arguments = (x, random_stack(E, 37, HIDDEN), ids, torch.randn(E, 37), "gelu")
    out = torch.ops.mmaops.indexed_linear(*arguments)
    assert_close(out, compute_indexed_reference(*arguments), quantized=True)
    assert not out[(ids < 0) | (ids >= E)].any()


@pytest.mark.parametrize("target_name", ["cpu", "sm_90"])
@pytest.mark.parametrize("routing", ["one expert", "no expert", "512 experts"])
def test_extreme_routing(target_name, routing):
    expert_count = 512 if routing == "512 experts" else E
    x, ids, routing_weights = create_inputs(90, expert_count=expert_count, hidden=64)
    ids = {"one expert": ids * 0 + 3, "no expert": ids * 0 - 1}.get(routing, ids)
    with override_target(target_name):
        dense = torch.randn(3, expert_count, 64, 64) / 8
        gate, up, down = (mmaops.quantize(weight, group_size=64) for weight in dense)
        check_moe(x, ids, routing_weights, gate=gate, up=up, down=down)


@pytest.mark.parametrize("target_name", ["cpu", "sm_90"])
@pytest.mark.parametrize(("tokens", "top", "inner"), [(0, 2, 16), (3, 0, 16), (3, 2, 0)])
def test_empty_extents(target_name, tokens, top, inner):
    x, ids, routing_weights = create_inputs(tokens)
    with override_target(target_name):
        layer = create_layer(inner=inner) | {"down_bias": torch.randn(E, HIDDEN)}
        check_moe(x, ids[:, :top], routing_weights[:, :top], **layer)


@pytest.mark.parametrize("target_name", ["cpu", "sm_90"])
def test_tokens_are_divided_to_fit_the_workspace(target_name, monkeypatch):
    monkeypatch.setattr(experts, "_MAX_PAIRS", 10)
    with override_target(target_name):
        x, ids, routing_weights = create_inputs(13)
        layer = create_layer()
        check_moe(x, ids, routing_weights, **layer)
        assert_close(
            mmaops.indexed_linear(x, layer["up"], ids),
            compute_indexed_reference(x, layer["up"], ids),
        )


def test_token_bits_do_not_depend_on_the_batch(target):
    layer, (x, ids, routing_weights) = create_layer(), create_inputs(16)
    x[5] = torch.nan
    routing_weights[(ids < 0) | (ids >= E)] = torch.nan  # A masked choice may have any weight.
    ids[5] = ids[0]
    out = mmaops.moe(x, ids, routing_weights, **layer)
    assert out.isnan().any(1).nonzero().tolist() == [[5]]
    for token in (0, 9):
        rows = slice(token, token + 1)
        assert torch.equal(
            mmaops.moe(x[rows], ids[rows], routing_weights[rows], **layer), out[rows]
        )


@pytest.mark.parametrize("magnitude", [1e-3, 1e3])
@pytest.mark.parametrize("encoding", [INT4, "float16 none -1 none"])
def test_hidden_activations_may_leave_the_range_of_float16(encoding, magnitude):
    x, ids, routing_weights = create_inputs(3, F16)
    check_moe(x * magnitude, ids, routing_weights / magnitude**2, **create_layer(encoding))


@pytest.mark.parametrize("magnitude", [1e-3, 1e3])
@pytest.mark.parametrize("encoding", [INT4, "float16 none -1 none"])
def test_gradients_allow_hidden_activations_outside_float16_range(encoding, magnitude):
    (x, ids, routing_weights), layer = create_inputs(3, F16), create_layer(encoding)
    x, routing = (x * magnitude).requires_grad_(), (ids, routing_weights / magnitude**2)
    x_float64 = x.detach().double().requires_grad_()
    (actual,) = torch.autograd.grad(check_moe(x, *routing, **layer).sum(), x)
    loss = compute_moe_reference(x_float64, *routing, **layer).sum()
    (expected,) = torch.autograd.grad(loss, x_float64)
    assert_close(actual, expected, quantized=True)


def test_float16_double_backward_at_a_zero_gradient():
    weight, (x, ids, _) = random_stack(E, 37, HIDDEN), create_inputs(4, F16)
    function = partial(mmaops.indexed_linear, weight=weight, ids=ids)
    _, tangent = torch.autograd.functional.jvp(function, x, x)
    assert_close(tangent, compute_indexed_reference(x, weight, ids), quantized=True)


def test_bits_do_not_depend_on_the_thread_count():
    layer, inputs = create_layer(hidden=1040, inner=520), create_inputs(3, hidden=1040)
    thread_count, results = torch.get_num_threads(), []
    for count in (1, 5, thread_count):
        torch.set_num_threads(count)
        results.append(mmaops.moe(*inputs, **layer))
    assert torch.equal(results[0], results[1])


def test_first_use_check_passes_for_experts():
    with override_backend(create_checked_emulator("sm_90")):
        check_moe(*create_inputs(1), **create_layer())
        check_moe(*create_inputs(90), **create_layer(act_order=True))


@pytest.mark.parametrize("target_name", ["cpu", "sm_90"])
def test_gradients_match_reference(target_name):
    (x, ids, routing_weights), biases = create_inputs(7, F32), create_biases()
    with override_target(target_name):
        layer, grad = create_layer() | {"limit": 1.5, "alpha": 1.702}, torch.randn(7, HIDDEN)

        def compute_gradients(function, dtype):
            inputs = [y.to(dtype).requires_grad_() for y in (x, routing_weights, *biases.values())]
            out = function(
                inputs[0], ids, inputs[1], **layer, **dict(zip(biases, inputs[2:], strict=True))
            )
            return out, *torch.autograd.grad(out, inputs, grad.to(dtype))

        expected = compute_gradients(compute_moe_reference, torch.float64)
        for actual, each in zip(compute_gradients(mmaops.moe, F32), expected, strict=True):
            assert_close(actual, each, quantized=True)


def test_function_transforms_and_autocast():
    weight, (x, ids, _) = random_stack(E, 37, HIDDEN), create_inputs(4, F32)

    def compute_loss(function, x):
        return function(x, weight, ids, activation="silu").square().sum()

    def compute_hessian_product(function, x):
        gradient = torch.func.grad(lambda x: compute_loss(function, x))
        return torch.func.jvp(gradient, (x,), (torch.ones_like(x),))[1]

    expected = compute_hessian_product(compute_indexed_reference, x.double())
    assert_close(compute_hessian_product(mmaops.indexed_linear, x), expected, quantized=True)
    mapped = torch.vmap(lambda x: mmaops.indexed_linear(x, weight, ids))(torch.stack([x, 2 * x]))
    assert torch.equal(mapped[1], mmaops.indexed_linear(2 * x, weight, ids))
    with torch.autocast("cpu", BF16):
        assert mmaops.indexed_linear(x, weight, ids).dtype == BF16


@pytest.mark.parametrize("requires_grad", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_token_count(requires_grad):
    torch.compiler.reset()
    layer, keywords = create_layer(), {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
    function = torch.compile(partial(mmaops.moe, **layer), **keywords)
    for tokens in (6, 3, 40):
        x, *routing = create_inputs(tokens, F32)
        out = function(x.requires_grad_(requires_grad), *routing)
        expected = compute_moe_reference(x, *routing, **layer)
        assert_close(out, expected, quantized=True)
        if requires_grad:
            actual_grad, expected_grad = (
                torch.autograd.grad(y.sum(), x)[0] for y in (out, expected)
            )
            assert_close(actual_grad, expected_grad, quantized=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(3, 7)}, r"x must be \[T, K\]"),
        ({"ids": torch.ones(3, TOP)}, "the dtype of ids"),
        ({"ids": torch.ones(3).long()}, r"ids must be \[T, top\]"),
        ({"routing_weights": torch.ones(3, 5)}, "routing_weights must be"),
        ({"routing_weights": None}, "routing_weights"),
        ({"up": torch.ones(E, INNER, HIDDEN)}, "up must be a PackedWeight"),
        ({"up": mmaops.quantize(torch.ones(INNER, HIDDEN))}, "up must be a stack"),
        ({"down": mmaops.quantize(torch.ones(E, HIDDEN, 16))}, "down must have shape"),
        ({"up_bias": torch.ones(INNER)}, r"up_bias must be \[E, N\]"),
        ({"gate": None, "limit": 7}, "require a gate"),
        ({"activation": "swish"}, "activation must be"),
        ({"options": mmaops.Options(kernel="library")}, "kernel='library'"),
    ],
)
def test_bad_argument_is_named(change, message):
    inputs = dict(zip(("x", "ids", "routing_weights"), create_inputs(3), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        mmaops.moe(**inputs | create_layer() | change)
