import copy
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from reference import assert_close, random_weight, reference
from torch import nn

import torch_mmaops as mmaops

N, K = 40, 160
FORMATS = {
    "int4": {"group_size": 64},
    "symmetric int8": {"bits": 8, "group_size": -1, "zeros": None},
    "act-order, float zeros": {"group_size": 32, "zeros": "float", "act_order": True},
    "dense": {"bits": None},
}


def create_layer(format_name="int4", dtype=torch.float32):
    weight = random_weight(N, K, dtype=dtype, **FORMATS[format_name])
    return mmaops.Linear.from_weight(weight, torch.randn(N, dtype=dtype))


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def round_trip_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def round_trip_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_forward_applies_the_whole_epilogue(format_name, mode):
    layer, x = create_layer(format_name), torch.randn(2, 3, K)
    epilogue = {"scale": torch.randn(N), "activation": "silu", "residual": torch.randn(2, 3, N)}
    with mode():
        out = layer(x, **epilogue)
    assert_close(out, reference(x, layer.weight.t(), layer.bias, **epilogue), quantized=True)


def test_constructor_matches_nn_linear():
    torch.manual_seed(1)
    dense = nn.Linear(K, N)
    torch.manual_seed(1)
    layer = mmaops.Linear(K, N, bits=8, group_size=32)
    assert isinstance(layer, nn.Linear) and isinstance(layer.weight, nn.Parameter)
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (False, True)
    assert "bits=8, group_size=32" in repr(layer)
    assert_same_state(layer, mmaops.Linear.from_linear(dense, 8, 32))
    layer.reset_parameters()
    assert layer.weight.bits == 8 and not torch.equal(layer.bias, dense.bias)


def test_gradients_reach_the_input_and_the_bias():
    layer, x = mmaops.Linear(K, N), torch.randn(3, K, requires_grad=True)
    layer(x).sum().backward()
    assert_close(x.grad, reference(torch.ones(3, N), layer.weight), quantized=True)
    assert torch.equal(layer.bias.grad, torch.full((N,), 3.0))


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda: mmaops.Linear(K, N, bits=9), ValueError, "bits"),
        (lambda: mmaops.Linear(-1, N), ValueError, "in_features"),
        (lambda: mmaops.Linear(K, N, options={}), TypeError, "options"),
        (lambda: mmaops.Linear.from_weight(torch.ones(N, K)), TypeError, "weight"),
        (lambda: mmaops.Linear.from_weight(random_weight(N, K).t()), ValueError, "transpose"),
        (lambda: mmaops.Linear.from_weight(random_weight(N, K), torch.ones(K)), ValueError, "bias"),
    ],
)
def test_bad_arguments_are_named(create, error, message):
    with pytest.raises(error, match=message):
        create()


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("round_trip", [round_trip_safetensors, round_trip_torch])
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trips_bit_for_bit(format_name, round_trip, assign):
    saved, x = create_layer(format_name), torch.randn(2, K)
    state = saved.state_dict()
    assert all(type(tensor) is torch.Tensor for tensor in state.values())
    loaded = mmaops.Linear(K, N, device="meta" if assign else "cpu")
    loaded.load_state_dict(round_trip(state), assign=assign)
    assert_same_state(loaded, saved)
    assert isinstance(loaded.weight, nn.Parameter)
    assert torch.equal(loaded(x), saved(x))


@pytest.mark.parametrize("format_name", FORMATS)
def test_state_dict_is_the_same_from_every_layout_and_loads_into_any(format_name):
    first = saved = create_layer(format_name, torch.float16)
    mfma32 = mmaops.Options(amd=mmaops.AmdOptions(matrix_instr_nonkdim=32))
    layouts = {first.weight.format.layout}
    for target, options in [("sm_90", None), ("gfx942", mfma32), ("gfx1100", None)]:
        with mmaops.testing.emulate(target):
            layer = mmaops.Linear(K, N, dtype=torch.float16, options=options)
            layer.load_state_dict(round_trip_safetensors(saved.state_dict()))
        assert_same_state(layer, first)
        layouts.add(layer.weight.format.layout)
        saved = layer
    assert len(layouts) == 4


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_save_model_takes_a_layer_whose_tiles_are_padded(bits, tmp_path):
    saved, loaded = (mmaops.Linear(128, 3, bits=bits) for _ in range(2))
    safetensors.torch.save_model(saved, tmp_path / "layer")
    safetensors.torch.load_model(loaded, tmp_path / "layer")
    assert_same_state(loaded, saved)


def test_loading_the_same_format_keeps_the_buffers_address():
    layer, saved = create_layer(), create_layer()
    address = layer.weight.buffer.data_ptr()
    layer.load_state_dict(saved.state_dict())
    assert layer.weight.buffer.data_ptr() == address
    assert_same_state(layer, saved)


def test_an_empty_layer_can_be_filled():
    saved = create_layer()
    layer = mmaops.Linear(K, N, device="meta").to_empty(device="cpu")
    layer.load_state_dict(saved.state_dict())
    assert_same_state(layer, saved)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: state["weight.format"][0].fill_(99), "version"),
        (lambda state: state.pop("weight.zeros"), "tensors"),
        (lambda state: state.update({"weight.scales": torch.ones(N, 1)}), "scales"),
        (lambda state: state.update(mmaops.Linear(K + 1, N).state_dict()), "161"),
        (lambda state: (state.clear(), state.update(nn.Linear(K, N).state_dict())), "convert"),
    ],
)
def test_corrupt_state_is_rejected_without_side_effects(corrupt, message):
    layer, state = create_layer(), create_layer().state_dict()
    before = copy.deepcopy(layer)
    corrupt(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_same_state(layer, before)


def test_missing_and_unexpected_keys_are_reported():
    model = nn.Sequential(create_layer())
    result = model.load_state_dict({"0.weight.extra": torch.ones(1)}, strict=False)
    assert result == (["0.weight", "0.bias"], ["0.weight.extra"])


@pytest.mark.parametrize("format_name", ["int4", "dense"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_equal_and_independent(format_name, clone):
    layer = create_layer(format_name)
    layer.options = mmaops.Options(batch_invariant=True)
    duplicate = clone(layer)
    assert_same_state(duplicate, layer)
    assert isinstance(duplicate.weight, nn.Parameter) and duplicate.options == layer.options
    assert duplicate.weight.buffer.data_ptr() != layer.weight.buffer.data_ptr()


@pytest.mark.parametrize("format_name", ["int4", "dense"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_cast_rounds_dense_weight_but_not_scales(format_name, mode):
    with mode():
        layer = create_layer(format_name)
    values = layer.weight.dequantize(torch.float32)
    old_buffer = weakref.ref(layer.weight.buffer)
    layer.to(torch.bfloat16)
    assert layer.weight.dtype == layer.bias.dtype == torch.bfloat16
    assert old_buffer() is None or old_buffer() is layer.weight.buffer
    expected = values if layer.weight.bits else values.bfloat16().float()
    assert torch.equal(layer.weight.dequantize(torch.float32), expected)
    assert layer.to("meta")(torch.empty(2, K, dtype=torch.bfloat16, device="meta")).shape == (2, N)


def test_share_memory_moves_the_buffer():
    assert create_layer().share_memory().weight.buffer.is_shared()


def test_a_shared_weight_stays_shared():
    first = create_layer()
    model = nn.Sequential(first, mmaops.Linear.from_weight(first.weight)).half()
    assert model[0].weight is model[1].weight
    duplicate = copy.deepcopy(model)
    assert duplicate[0].weight is duplicate[1].weight


def test_compiled_layer_reads_reloaded_weight():
    layer, x = create_layer(), torch.randn(3, K)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for other in (create_layer(), create_layer("symmetric int8")):
            compiled(x)
            layer.load_state_dict(other.state_dict())
            assert torch.equal(compiled(x), other(x))
        layer.half()
        assert torch.equal(compiled(x.half()), layer(x.half()))


def test_layer_exports():
    layer, x = create_layer(), torch.randn(3, K)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("m")}])
    x = torch.randn(5, K)
    assert torch.equal(program.module()(x), layer(x))


def test_weight_is_readable_throughout_a_move():
    """Another thread may run a forward at any point of `to`."""
    layer, x = create_layer(), torch.randn(2, K)
    expected, outputs = layer(x), []
    layer._apply(lambda tensor: (outputs.append(layer(x)), tensor.to("cpu"))[1])
    assert len(outputs) == 2 and all(torch.equal(output, expected) for output in outputs)
