import peft
import pytest
import torch
from reference import assert_close
from tiny_models import INPUT_IDS, compute_logits, convert_with_reference, create_tiny_model
from torch import nn
from torch.nn.utils import parametrizations

import torch_mmaops as mmaops


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma", "falcon", "gpt2"])
@pytest.mark.parametrize("bits", [4, None])
def test_converts_every_layer_and_keeps_tied_embedding(architecture, bits):
    model, reference = convert_with_reference(
        create_tiny_model(architecture, tie_word_embeddings=True), bits=bits
    )
    model.tie_weights()
    assert not model.mmaops_summary.skipped
    assert not any(type(m).__name__ == "Conv1D" or type(m) is nn.Linear for m in model.modules())
    assert model.lm_head.weight.bits == (bits and 8)
    assert torch.equal(model.get_input_embeddings().weight, reference.get_input_embeddings().weight)
    assert_close(compute_logits(model), compute_logits(reference), quantized=True)
    assert torch.equal(*(m.generate(INPUT_IDS, max_new_tokens=3) for m in (model, reference)))


class DoublingLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_summary_reports_saved_bytes_and_skip_reasons(capsys):
    layers = {
        "plain": nn.Linear(128, 64),
        "filtered": nn.Linear(4, 4),
        "custom": DoublingLinear(4, 4),
        "normed": parametrizations.weight_norm(nn.Linear(4, 4)),
        "float64": nn.Linear(4, 4).double(),
        "lazy": nn.LazyLinear(4),
        "converted": mmaops.Linear(32, 4),
    }
    model = mmaops.convert(nn.ModuleDict(layers), filter=lambda name, _: name != "filtered")
    summary = model.mmaops_summary
    assert summary.converted == ["plain"]
    assert summary.bytes_saved == 128 * 64 * 4 - model["plain"].weight.nbytes
    reasons = ["filter", "forward", "computed", "float64", "Uninitialized", "already"]
    for (name, reason), keyword in zip(summary.skipped.items(), reasons, strict=True):
        assert keyword in reason and model[name] is layers[name]
    stderr = capsys.readouterr().err
    assert "Converting" in stderr and str(summary) in stderr
    mmaops.convert(model, verbose=False)
    assert not capsys.readouterr().err


def test_summary_lists_unknown_experts():
    model = nn.ModuleDict({"experts": nn.ParameterList([torch.ones(2, 8, 32)])})
    assert "unknown class" in mmaops.convert(model).mmaops_summary.skipped["experts"]


def test_preserves_sharing_hooks_modes_and_attributes():
    shared, tied = nn.Linear(32, 32), nn.Linear(32, 32).eval()
    tied.weight, tied.note = shared.weight, "kept"
    tied.bias.requires_grad_(False)
    callers = []
    handle = tied.register_forward_hook(lambda module, *_: callers.append(module))
    model = mmaops.convert(nn.Sequential(shared, shared, tied))
    assert model[0] is model[1] and model[0].weight is model[2].weight
    assert [(m.training, m.bias.requires_grad) for m in model[1:]] == [(True, True), (False, False)]
    assert model[2].note == "kept" and type(shared.weight) is nn.Parameter
    model(torch.ones(32))
    handle.remove()
    model(torch.ones(32))
    assert callers == [model[2]]


def test_moves_accelerate_hook_to_replacement_layer():
    from accelerate import hooks

    model = nn.Sequential(nn.Linear(32, 32))
    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook("cpu"))
    x = torch.randn(32)
    mmaops.convert(model)
    assert torch.equal(model(x), mmaops.linear(x, model[0].weight, model[0].bias))
    assert model[0]._hf_hook.execution_device == "cpu"


def test_root_layer_quantizes_identically_after_packing():
    dense = nn.Linear(64, 8)
    converted = mmaops.convert(mmaops.convert(dense, bits=None))
    assert type(converted) is mmaops.Linear
    assert torch.equal(converted.weight.buffer, mmaops.quantize(dense.weight).buffer)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_parent_that_reads_weight_directly_matches_reference(mode):
    block = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True).eval()
    block, reference = convert_with_reference(block)
    x = torch.randn(2, 5, 64)
    with mode():
        assert_close(block(x), reference(x), quantized=True)
    assert type(block.self_attn.out_proj) is mmaops.Linear


def test_quantization_error_leaves_model_unchanged():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="cannot convert 1"):
        mmaops.convert(model)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("bits", 7, ValueError),
        ("group_size", 24, ValueError),
        ("encoding", "fp6", ValueError),
        ("head_bits", 16, ValueError),
        ("filter", "lm_head", TypeError),
        ("options", {}, TypeError),
        ("model", {}, TypeError),
    ],
)
def test_error_names_invalid_argument(name, value, error):
    with pytest.raises(error, match=name):
        mmaops.convert(**{"model": nn.ReLU(), name: value})


@pytest.mark.parametrize("targets", [["q_proj"], "all-linear"])
def test_lora_gradients_match_reference(targets):
    gradients = []
    for model in convert_with_reference(create_tiny_model()):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert_close(*gradients, quantized=True)


def test_adapters_are_not_quantized():
    model = mmaops.convert(peft.get_peft_model(create_tiny_model(), peft.LoraConfig()))
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    assert (type(layer.base_layer), type(layer.lora_A.default)) == (mmaops.Linear, nn.Linear)


def test_converted_model_compiles_with_fullgraph():
    model = mmaops.convert(create_tiny_model(num_hidden_layers=1))
    assert torch.equal(
        compute_logits(torch.compile(model, fullgraph=True, backend="aot_eager")),
        compute_logits(model),
    )


def test_summary_has_one_line_per_reason():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(210)))
    lines = str(mmaops.convert(model, filter=lambda *_: False).mmaops_summary).splitlines()
    assert lines[1:] == ["Skipped 0, 1, 2 and 207 more: the filter left it out"]


def test_quantized_model_converts_to_other_bits():
    model = mmaops.convert(nn.Sequential(nn.Linear(64, 8), nn.Linear(64, 8)))
    expected = mmaops.quantize(model[0].weight.dequantize(), bits=8)
    assert mmaops.convert(model, bits=8).mmaops_summary.converted == ["0", "1"]
    assert torch.equal(model[0].weight.buffer, expected.buffer)
    assert not mmaops.convert(model, bits=8).mmaops_summary.converted
    assert not mmaops.convert(model).mmaops_summary.converted


def test_later_call_keeps_the_layers_of_a_filtered_call():
    model = nn.Sequential(nn.Linear(64, 8), nn.Linear(64, 8))
    mmaops.convert(mmaops.convert(model, bits=8, filter=lambda name, _: name == "0"), bits=4)
    assert [layer.weight.bits for layer in model] == [8, 4]


@pytest.mark.parametrize("encoding", ["int", "fp8", "nvfp4", "mxfp4", "nf4"])
def test_encoding_supplies_the_default_bits_and_group_size(encoding):
    dense = create_tiny_model(num_hidden_layers=1).bfloat16()
    layer = dense.model.layers[0].mlp.up_proj
    expected = mmaops.quantize(layer.weight, encoding=encoding)
    model = mmaops.convert(dense, encoding=encoding)
    for actual in (
        model.model.layers[0].mlp.up_proj,
        mmaops.Linear.from_linear(layer, encoding=encoding),
    ):
        assert actual.weight.dtype == torch.bfloat16
        assert torch.equal(actual.weight.buffer, expected.buffer)
    assert (
        mmaops.Linear(96, 160, dtype=torch.bfloat16, encoding=encoding).weight.spec == expected.spec
    )
    assert (model.lm_head.weight.bits, model.lm_head.weight.group_size) == (8, 128)
    assert f"layers to {encoding}" in str(model.mmaops_summary)
    config = mmaops.MmaopsConfig(encoding=encoding)
    assert (config.bits, config.group_size) == (expected.bits, expected.group_size)
    assert compute_logits(model).isfinite().all()


def test_packed_conv1d_loads_a_dense_state_dict():
    model, other = (create_tiny_model("gpt2", num_hidden_layers=1) for _ in range(2))
    mmaops.convert(model, bits=None).load_state_dict(other.state_dict())
    assert_close(compute_logits(model), compute_logits(other))
