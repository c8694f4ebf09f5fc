import copy
import json
import re
from unittest.mock import Mock

import peft
import pytest
import safetensors.torch
import torch
import transformers
from reference import MODEL_TOLERANCE, assert_close, compute_relative_error, random_weight
from tiny_models import (
    ARCHITECTURES,
    INPUT_IDS,
    LAYER,
    Checkpoint,
    assert_reloads,
    compute_logits,
    create_tiny_model,
)

import torch_mmaops as mmaops
from torch_mmaops.integrations.transformers import saved_layers

COMPRESSED_TENSORS = "compressed-tensors"
# Older releases of transformers ignore this key of the config, which GPT-2 and Falcon need.
READS_DEQUANTIZE = hasattr(transformers.CompressedTensorsConfig(), "dequantize")


def read_saved_config(directory):
    return json.loads((directory / "config.json").read_text())


def assert_transformers_reads(directory, model):
    transformers_model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    error = compute_relative_error(compute_logits(transformers_model), compute_logits(model))
    assert error < MODEL_TOLERANCE[model.dtype]


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gpt_bigcode"])
def test_converted_model_reloads_exactly_and_in_transformers(tmp_path, architecture):
    model = mmaops.convert(create_tiny_model(architecture, tie_word_embeddings=True), group_size=64)
    loaded = assert_reloads(model, tmp_path, max_shard_size="60KB")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert read_saved_config(tmp_path)["quantization_config"]["quant_method"] == COMPRESSED_TENSORS
    if READS_DEQUANTIZE or architecture not in ("gpt2", "gpt_bigcode", "falcon", "mixtral"):
        assert_transformers_reads(tmp_path, model)
    elif architecture != "mixtral":
        with pytest.raises((AttributeError, RuntimeError)):  # Never wrong logits.
            assert_transformers_reads(tmp_path, model)


@pytest.mark.parametrize(
    "arguments",
    [
        {"group_size": 128},
        {"bits": 8, "group_size": -1, "symmetric": True},
        {"head_bits": None, "filter": lambda name, _: "1.mlp" not in name},
        {"bits": None},
        {"bits": 3},
        {"encoding": "fp8"},
    ],
    ids=["short groups", "int8", "partly dense", "only packed", "int3", "fp8"],
)
def test_transformers_reads_each_conversion(tmp_path, arguments):
    model = mmaops.convert(create_tiny_model(tie_word_embeddings=True), **arguments)
    assert_reloads(model, tmp_path)
    assert_transformers_reads(tmp_path, model)
    head_is_quantized = getattr(model.lm_head.weight, "bits", None) is not None
    assert read_saved_config(tmp_path)["tie_word_embeddings"] != head_is_quantized


@pytest.mark.parametrize(
    ("architecture", "arguments", "method"),
    [
        ("llama", {"encoding": "nvfp4"}, COMPRESSED_TENSORS),
        ("llama", {"encoding": "mxfp4"}, COMPRESSED_TENSORS),
        ("llama", {"encoding": "fp8", "group_size": 64}, COMPRESSED_TENSORS),
        ("llama", {"bits": 6, "group_size": 16, "head_bits": 5}, COMPRESSED_TENSORS),
        ("llama", {"encoding": "nf4"}, "bitsandbytes"),
        ("gpt2", {"encoding": "bnb_fp4", "group_size": 32}, "bitsandbytes"),
        ("gpt2", {"bits": 8, "group_size": -1, "symmetric": True}, COMPRESSED_TENSORS),
    ],
    ids=str,
)
def test_each_encoding_reloads_exactly(tmp_path, architecture, arguments, method):
    assert_reloads(mmaops.convert(create_tiny_model(architecture), **arguments), tmp_path)
    assert read_saved_config(tmp_path)["quantization_config"]["quant_method"] == method


@pytest.mark.parametrize("encoding", ["int", "nf4"])
def test_layers_that_fit_no_format_are_saved_dequantized(tmp_path, encoding):
    model = mmaops.convert(create_tiny_model(intermediate_size=75), encoding=encoding)
    assert_reloads(model, tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert stored[f"{LAYER}.weight"].equal(model.get_submodule(LAYER).weight.dequantize())


def test_avoids_a_format_from_which_transformers_would_not_load_the_experts(tmp_path):
    sizes = {"intermediate_size": 64, "intermediate_size_mlp": 64, "num_local_experts": 2}
    model = create_tiny_model("llama4_text", **sizes, num_key_value_heads=1, head_dim=32)
    assert_reloads(mmaops.convert(model, filter=lambda name, _: "attn" in name), tmp_path)
    assert read_saved_config(tmp_path)["quantization_config"]["quant_method"] == "gptq"


def test_transformers_loads_saved_model_with_new_head(tmp_path):
    model = mmaops.convert(create_tiny_model(), bits=8, filter=lambda name, _: "down" in name)
    mmaops.convert(model, bits=4, filter=lambda name, _: "down" not in name).save_pretrained(
        tmp_path
    )
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert classifier(INPUT_IDS).logits.isfinite().all()
    assert classifier.score.weight.requires_grad and not hasattr(classifier.score, "weight_scale")
    assert_close(classifier.model(INPUT_IDS)[0], model.model(INPUT_IDS)[0], quantized=True)


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_decoder_with_quantized_head_reloads(tmp_path, model_type):
    sizes = {"vocab_size": 64, "d_model": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {
        "t5": {"d_ff": 96, "d_kv": 32, "num_decoder_layers": 1},
        "bart": {"encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "decoder_layers": 1},
    }[model_type]
    auto_class = transformers.AutoModelForSeq2SeqLM
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).eval()
    loaded_models = [assert_reloads(mmaops.convert(model), tmp_path)]
    if READS_DEQUANTIZE:
        loaded_models.append(auto_class.from_pretrained(tmp_path))
    for loaded in loaded_models:
        actual, expected = (x(INPUT_IDS, decoder_input_ids=INPUT_IDS)[0] for x in (loaded, model))
        assert_close(actual, expected, quantized=True)


def test_saving_computes_the_conversion_mapping_once(tmp_path, monkeypatch):
    """It traverses the whole model, so one call per layer would take quadratic time."""
    get_mapping = Mock(wraps=saved_layers.get_model_conversion_mapping)
    monkeypatch.setattr(saved_layers, "get_model_conversion_mapping", get_mapping)
    mmaops.convert(create_tiny_model()).save_pretrained(tmp_path)
    assert get_mapping.call_count == 1


def test_config_ignores_dense_experts_and_routers(tmp_path):
    model = mmaops.convert(create_tiny_model("mixtral"), filter=lambda name, _: "attn" in name)
    assert_reloads(model, tmp_path)
    assert_transformers_reads(tmp_path, model)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    dense = [key.removesuffix(".weight") for key in stored if "_moe." in key]
    assert dense
    for name in dense:
        assert any(re.fullmatch(entry.removeprefix("re:"), name) for entry in ignored), name


def test_saves_mixed_bits_and_group_sizes(tmp_path):
    model = mmaops.convert(create_tiny_model(), 8, -1, filter=lambda name, _: "down" in name)
    mmaops.convert(model, 4, -1, symmetric=True, filter=lambda name, _: "up" in name)
    assert_reloads(mmaops.convert(model, 4, 64), tmp_path)
    transformers_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(compute_logits(transformers_model), compute_logits(model), quantized=True)


@pytest.mark.parametrize(("zeros", "stored"), [(None, torch.bfloat16), ("int", torch.float32)])
def test_head_is_saved_dequantized_and_reloads_exactly(tmp_path, zeros, stored):
    model = mmaops.convert(create_tiny_model().bfloat16())
    head = random_weight(64, 96, 8, 32, dtype=torch.bfloat16, zeros=zeros, act_order=True)
    model.lm_head = mmaops.Linear.from_weight(head)
    model.save_pretrained(tmp_path)
    assert torch.equal(mmaops.from_pretrained(tmp_path).lm_head.weight.buffer, head.buffer)

    file = tmp_path / "model.safetensors"
    with safetensors.safe_open(file, "pt", backend="pread") as old:
        tensors, metadata = {key: old.get_tensor(key) for key in old.offset_keys()}, old.metadata()
    assert torch.equal(tensors["lm_head.weight"], head.dequantize(stored))
    edited = tensors["lm_head.weight"].normal_().bfloat16()
    safetensors.torch.save_file(tensors, file, metadata)
    assert torch.equal(mmaops.from_pretrained(tmp_path).lm_head.weight, edited)


def test_packed_conv1d_is_saved_in_original_orientation(tmp_path):
    dense = create_tiny_model("gpt2")
    mmaops.convert(copy.deepcopy(dense), bits=None).save_pretrained(tmp_path)
    transformers_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(transformers_model.state_dict(), dense.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["gptq", "awq", COMPRESSED_TENSORS])
def test_saves_repeatedly_into_source_directory(tmp_path, method):
    checkpoint = Checkpoint(method)
    (tmp_path / "quantize_config.json").write_text(json.dumps(checkpoint.settings))
    model = mmaops.from_pretrained(checkpoint.write(tmp_path))
    for _ in range(2):
        assert_reloads(model, tmp_path)
    assert_transformers_reads(tmp_path, checkpoint.model)


@pytest.mark.parametrize("symmetric", [False, True])
def test_act_order_is_saved_as_gptq(tmp_path, symmetric):
    checkpoint = Checkpoint("gptq", group_size=64, act_order=True, symmetric=symmetric)
    if not symmetric:
        checkpoint.settings["checkpoint_format"] = "gptq_v2"
        for name in checkpoint.layers:
            checkpoint.quantize_layer(name, group_size=64, act_order=True, version=2)
    mmaops.from_pretrained(checkpoint.write(tmp_path)).save_pretrained(tmp_path / "out")
    written = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(written, checkpoint.tensors, rtol=0, atol=0)
    assert read_saved_config(tmp_path / "out")["quantization_config"].items() >= (
        checkpoint.settings.items()
    )


def test_unrepresentable_weight_raises_before_writing(tmp_path):
    model = mmaops.convert(create_tiny_model())
    weight = random_weight(160, 96, zeros="float")
    model.model.layers[0].mlp.up_proj = mmaops.Linear.from_weight(weight)
    with pytest.raises(ValueError, match="up_proj has zero points"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_partially_converted_model_saves_in_public_format(tmp_path):
    model = create_tiny_model()
    mmaops.convert(model.model.layers[0])
    assert_reloads(model, tmp_path)


def test_peft_model_saves_only_its_adapter(tmp_path):
    model = mmaops.convert(create_tiny_model())
    model.save_pretrained(tmp_path / "base")
    wrapped = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    wrapped.save_pretrained(tmp_path / "adapter")
    base = mmaops.from_pretrained(tmp_path / "base")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(compute_logits(loaded), compute_logits(wrapped), quantized=True)
    with pytest.raises(ValueError, match="base_layer"):
        model.save_pretrained(tmp_path / "whole")


def test_saving_preserves_shared_config_and_supports_deepcopy(tmp_path):
    original = create_tiny_model(tie_word_embeddings=True)
    model = mmaops.convert(type(original)(original.config))
    model.save_pretrained(tmp_path / "first")
    assert original.config.tie_word_embeddings
    assert not hasattr(original.config, "quantization_config")
    assert_reloads(copy.deepcopy(model).bfloat16(), tmp_path / "copy")
    assert model.dtype == torch.float32
