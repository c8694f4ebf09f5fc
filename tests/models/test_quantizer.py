"""`MmaopsConfig`, through transformers' own `from_pretrained` and `pipeline`."""

import json
import pickle

import peft
import pytest
import torch
import transformers
from op_recorders import OpRecorder, PeakMemoryRecorder
from reference import assert_close
from tiny_models import (
    ARCHITECTURES,
    INPUT_IDS,
    Checkpoint,
    compute_logits,
    create_tiny_model,
    save_chat_model,
)
from torch import nn
from transformers import AutoModelForCausalLM

import torch_mmaops as mmaops


def load_quantized(directory, model_class=AutoModelForCausalLM, config=None, **kwargs):
    quantization_config = mmaops.MmaopsConfig(**config or {})
    return model_class.from_pretrained(directory, quantization_config=quantization_config, **kwargs)


def assert_same_model(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert actual.mmaops_summary == expected.mmaops_summary
    assert torch.equal(compute_logits(actual), compute_logits(expected))


@pytest.fixture
def directory(tmp_path):
    create_tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("is_tied", [False, True])
def test_equals_from_pretrained(tmp_path, architecture, is_tied):
    create_tiny_model(architecture, tie_word_embeddings=is_tied).save_pretrained(tmp_path)
    model = load_quantized(tmp_path)
    model.tie_weights()
    assert model.get_output_embeddings().weight.bits == 8 and not model.training
    assert_same_model(model, mmaops.from_pretrained(tmp_path, bits=4))


@pytest.mark.parametrize(
    "config",
    [
        {"bits": None},
        {"bits": 8, "group_size": -1, "symmetric": True},
        {"bits": 4, "group_size": 32, "head_bits": 4},
        {"bits": 4, "head_bits": None, "filter": lambda name, _: ".0." not in name},
        {"bits": 4, "options": mmaops.Options(batch_invariant=True)},
    ],
    ids=["packed", "int8", "int4 head", "filter", "options"],
)
def test_applies_convert_arguments(directory, config):
    model = load_quantized(directory, config=config)
    assert_same_model(model, mmaops.from_pretrained(directory, **config))
    assert model.model.layers[1].mlp.up_proj.options == config.get("options")
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert is_tied == (config.get("head_bits", 8) is None)


@pytest.mark.parametrize(
    "arguments",
    [{"dtype": torch.bfloat16}, {"dtype": "float16", "device_map": "cpu"}, {"device_map": "auto"}],
    ids=str,
)
def test_applies_dtype_and_device_map(directory, arguments):
    actual = load_quantized(directory, **arguments)
    assert_same_model(actual, mmaops.from_pretrained(directory, bits=4, **arguments))


def test_loads_sharded_encoder_decoder_with_float32_modules(tmp_path):
    sizes = {"vocab_size": 64, "d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1}
    dense = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    dense.save_pretrained(tmp_path, max_shard_size="60KB")
    actual = load_quantized(tmp_path, type(dense), dtype=torch.float16)
    expected = mmaops.convert(type(dense).from_pretrained(tmp_path, dtype=torch.float16))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_auto_device_map_uses_quantized_size(tmp_path):
    dense = create_tiny_model(num_hidden_layers=4)
    dense.save_pretrained(tmp_path)
    max_memory = {"cpu": dense.get_memory_footprint() // 2}
    model = load_quantized(tmp_path, device_map="auto", max_memory=max_memory)
    assert not model.mmaops_summary.skipped


def test_rejects_offloading(directory):
    device_map = {"model": "cpu", "lm_head": "disk"}
    with pytest.raises(ValueError, match=r"device_map.*disk"):
        load_quantized(directory, device_map=device_map, offload_folder=directory / "offload")


def test_peak_memory_is_below_dense_model_size(tmp_path):
    dense = create_tiny_model(num_hidden_layers=4)
    dense.save_pretrained(tmp_path)
    with PeakMemoryRecorder() as memory:
        load_quantized(tmp_path, dtype=torch.bfloat16)
    # A memory-mapped file is one storage, of which only the pages in use are resident.
    file_bytes = (tmp_path / "model.safetensors").stat().st_size
    mapped_bytes = file_bytes if memory.peak_bytes > file_bytes else 0
    assert memory.peak_bytes - mapped_bytes < 0.75 * dense.bfloat16().get_memory_footprint()


def test_pipeline_generates_with_fused_mlps(tmp_path):
    save_chat_model(tmp_path)
    model_kwargs = {"quantization_config": mmaops.MmaopsConfig(bits=4)}
    actual = transformers.pipeline("text-generation", str(tmp_path), model_kwargs=model_kwargs)
    model = mmaops.from_pretrained(tmp_path, bits=4)
    expected = transformers.pipeline("text-generation", model, tokenizer=str(tmp_path))
    arguments = {"max_new_tokens": 4, "do_sample": False}
    with OpRecorder() as recorder:
        text = actual("hello", **arguments)
    assert text == expected("hello", **arguments) and "aten::silu" not in recorder.names
    assert actual.model.mmaops_summary == model.mmaops_summary


@pytest.mark.parametrize("bits", [4, None])
def test_saved_model_reloads(directory, bits):
    model = load_quantized(directory, config={"bits": bits})
    model.save_pretrained(directory / "saved")
    assert "mmaops" not in (directory / "saved" / "config.json").read_text()
    assert torch.equal(
        compute_logits(mmaops.from_pretrained(directory / "saved")), compute_logits(model)
    )
    reloaded = AutoModelForCausalLM.from_pretrained(directory / "saved")
    assert_close(compute_logits(reloaded), compute_logits(model), quantized=True)


def test_filter_is_called_once_per_layer_and_model_pickles(directory):
    names = []
    model = load_quantized(directory, config={"filter": lambda name, _: not names.append(name)})
    assert names == model.mmaops_summary.converted
    assert_same_model(pickle.loads(pickle.dumps(model)), model)
    assert json.loads(model.config.to_json_string())["quantization_config"]["bits"] == 4


def test_loads_adapter_directory_and_trains(directory):
    config = peft.LoraConfig(init_lora_weights=False)
    adapted = peft.get_peft_model(load_quantized(directory), config)
    adapted(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    assert all(p.grad.any() for p in adapted.parameters() if p.requires_grad)
    adapted.save_pretrained(directory / "adapter")
    loaded = load_quantized(directory / "adapter")
    assert_close(compute_logits(loaded), compute_logits(adapted), quantized=True)


def test_newly_initialized_layer_stays_trainable(directory):
    model = load_quantized(directory, transformers.AutoModelForSequenceClassification)
    assert type(model.score) is nn.Linear and model.score.weight.requires_grad
    assert list(model.mmaops_summary.skipped) == ["score"]


def test_rejects_shape_mismatch(directory):
    with pytest.raises((RuntimeError, ValueError), match=r"mismatch|must have shape"):
        load_quantized(directory, intermediate_size=128)


def test_error_names_non_finite_layer(tmp_path):
    dense = create_tiny_model()
    dense.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    dense.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj.*finite"):
        load_quantized(tmp_path)


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
@pytest.mark.parametrize("has_config", [True, False])
def test_rejects_quantized_checkpoint(tmp_path, method, has_config):
    checkpoint = Checkpoint(method)
    if not has_config:
        checkpoint.settings = None
    with pytest.raises(ValueError, match=r"already quantized.*mmaops\.from_pretrained"):
        load_quantized(checkpoint.write(tmp_path))


@pytest.mark.parametrize("method", ["unknown", "mmaops"])
def test_rejects_unreadable_quant_method(directory, method):
    file = directory / "config.json"
    config = json.loads(file.read_text()) | {"quantization_config": {"quant_method": method}}
    file.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"quant_method='{method}'"):
        load_quantized(directory)


def test_config_round_trips_through_json(directory):
    options = mmaops.Options(split_k=2, amd=mmaops.AmdOptions(waves_per_eu=2))
    config = mmaops.MmaopsConfig(8, 64, options=options)
    values = json.loads(config.to_json_string())
    assert mmaops.MmaopsConfig.from_dict(values) == config != mmaops.MmaopsConfig()
    model = AutoModelForCausalLM.from_pretrained(directory, quantization_config=values)
    assert model.model.layers[0].mlp.up_proj.weight.bits == 8


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [("bits", 7, ValueError), ("group_size", 24, ValueError), ("filter", "lm_head", TypeError)],
)
def test_error_names_invalid_argument(name, value, error):
    with pytest.raises(error, match=name):
        mmaops.MmaopsConfig(**{name: value})
