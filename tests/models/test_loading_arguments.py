"""`from_pretrained` treats each argument and file as transformers does, or rejects it by name."""

import copy
import sys

import peft
import pytest
import torch
import transformers
from reference import assert_close
from tiny_models import (
    INPUT_IDS,
    Checkpoint,
    compute_logits,
    convert_with_reference,
    create_tiny_model,
    update_json,
)
from torch import nn

import torch_mmaops as mmaops

REMOTE_SOURCE = """
from transformers import LlamaForCausalLM

class RemoteForCausalLM(LlamaForCausalLM):
    source_revision = {!r}
"""


def assert_same_logits(actual_model, expected_model):
    assert_close(compute_logits(actual_model), compute_logits(expected_model), quantized=True)


def test_packs_plain_checkpoint_and_forwards_transformers_arguments(tmp_path):
    dense = create_tiny_model()
    dense.generation_config.max_new_tokens = 3
    dense.save_pretrained(tmp_path / "sub")
    changes = {"attn_implementation": "flash_attention_2", "quantization_config": {}}
    update_json(tmp_path / "sub" / "config.json", **changes)
    options = mmaops.Options(batch_invariant=True)
    model = mmaops.from_pretrained(
        tmp_path, subfolder="sub", attn_implementation="eager", device_map="cpu", options=options
    )
    assert (model.lm_head.weight.bits, model.lm_head.options) == (None, options)
    assert (model.config._attn_implementation, model.name_or_path) == ("eager", str(tmp_path))
    assert torch.equal(model.generate(INPUT_IDS), dense.generate(INPUT_IDS))


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        ({"bits": 7}, ValueError, "bits"),
        ({"dtype": torch.int8}, ValueError, "dtype"),
        ({"device_map": {"a": 0, "b": 1}}, ValueError, "device_map"),
        ({"groupsize": 64}, TypeError, "groupsize"),
        ({"quantization_config": {"bits": 4}}, TypeError, "quantization_config"),
        ({"state_dict": {}}, TypeError, "state_dict"),
        ({"tp_plan": "auto"}, TypeError, "tp_plan"),
        ({"max_memory": {"cpu": "1GB"}}, TypeError, "max_memory"),
        ({"model_class": "llama"}, TypeError, "model_class"),
        ({"checkpoint_format": "gptq_v2"}, ValueError, "checkpoint_format"),
        ({"variant": "ema"}, ValueError, "variant='ema'"),
        ({"use_safetensors": False}, ValueError, "use_safetensors=False"),
        ({"num_hidden_layers": 10**7}, ValueError, "num_hidden_layers"),
    ],
)
def test_error_names_invalid_argument(tmp_path, arguments, error, pattern):
    create_tiny_model().save_pretrained(tmp_path)
    with pytest.raises(error, match=pattern):
        mmaops.from_pretrained(tmp_path, **arguments)


def test_selects_the_same_weights_as_transformers(tmp_path):
    create_tiny_model().save_pretrained(tmp_path)
    create_tiny_model().save_pretrained(tmp_path, variant="ema", max_shard_size="200KB")
    create_tiny_model().save_pretrained(tmp_path, variant="named")
    torch.save(create_tiny_model().state_dict(), tmp_path / "pytorch_model.bin")
    for arguments in ({}, {"variant": "ema"}, {"use_safetensors": False}, {"num_hidden_layers": 1}):
        expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **arguments)
        assert_same_logits(mmaops.from_pretrained(tmp_path, **arguments), expected)
    update_json(tmp_path / "config.json", transformers_weights="model.named.safetensors")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_logits(mmaops.from_pretrained(tmp_path), expected)


def test_honours_config_key_mapping_dtype_and_loading_info(tmp_path):
    checkpoint = Checkpoint("gptq")
    checkpoint.tensors = {k.replace(".mlp.", ".ffn."): x for k, x in checkpoint.tensors.items()}
    (checkpoint.write(tmp_path) / "config.json").rename(tmp_path / "other.json")
    for config in (
        tmp_path / "other.json",
        transformers.AutoConfig.from_pretrained(tmp_path / "other.json"),
    ):
        model, loading_info = mmaops.from_pretrained(
            tmp_path, config=config, key_mapping={"ffn": "mlp"}, output_loading_info=True
        )
        assert not loading_info["missing_keys"]
        assert_same_logits(model, checkpoint.model)
    arguments = {"config": config, "key_mapping": {"ffn": "mlp"}, "dtype": None}
    assert mmaops.from_pretrained(tmp_path, **arguments, torch_dtype="half").dtype == torch.half


def test_generation_settings_fall_back_to_config_json(tmp_path):
    create_tiny_model().save_pretrained(tmp_path)
    update_json(tmp_path / "config.json", repetition_penalty=1.5)
    for arguments in ({}, {"generation_config": transformers.GenerationConfig(max_length=7)}, {}):
        expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **arguments)
        actual = mmaops.from_pretrained(tmp_path, **arguments)
        assert actual.generation_config == expected.generation_config
        (tmp_path / "generation_config.json").unlink(missing_ok=True)
    assert actual.generation_config.repetition_penalty == 1.5


def test_remote_code_follows_trust_revision_and_code_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    repository = tmp_path / "models--example--remote"
    (repository / "refs").mkdir(parents=True)
    for revision, commit_hash in (("v1", "a" * 40), ("main", "b" * 40)):
        (repository / "refs" / revision).write_text(commit_hash)
        create_tiny_model().save_pretrained(snapshot := repository / "snapshots" / commit_hash)
        (snapshot / "remote.py").write_text(REMOTE_SOURCE.format(revision))
        auto_map = {"AutoModelForCausalLM": "remote.RemoteForCausalLM"}
        update_json(snapshot / "config.json", auto_map=auto_map)
    for arguments, expected_revision in (
        ({"revision": "v1"}, None),
        ({"trust_remote_code": True}, "main"),
        ({"trust_remote_code": True, "revision": "v1"}, "v1"),
        ({"trust_remote_code": True, "revision": "v1", "code_revision": "main"}, "main"),
    ):
        model = mmaops.from_pretrained(
            "example/remote", cache_dir=tmp_path, local_files_only=True, **arguments
        )
        assert getattr(model, "source_revision", None) == expected_revision


@pytest.mark.parametrize("adapter_directory", [".", "adapter"])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_applies_adapter_beside_the_model_or_to_its_base(tmp_path, adapter_directory, is_quantized):
    if is_quantized:
        (checkpoint := Checkpoint("gptq")).write(tmp_path)
        base, arguments = checkpoint.model, {}
    else:
        (dense := create_tiny_model()).save_pretrained(tmp_path)
        (_, base), arguments = convert_with_reference(dense, bits=4), {"bits": 4}
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    adapted, directory = (
        peft.get_peft_model(copy.deepcopy(base), config),
        tmp_path / adapter_directory,
    )
    adapted.save_pretrained(directory)
    update_json(directory / "adapter_config.json", base_model_name_or_path=str(tmp_path))
    model = mmaops.from_pretrained(directory, adapter_name="tuned", **arguments)
    assert model.active_adapters() == ["tuned"]
    assert model.model.layers[0].mlp.up_proj.base_layer.weight.bits == 4
    assert_same_logits(model, adapted)
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(mmaops.from_pretrained(tmp_path / "again", **arguments), adapted)


@pytest.mark.skipif(transformers.__version__.startswith("5.0."), reason="it omits modules_to_save")
def test_adapter_supplies_the_new_head(tmp_path):
    (checkpoint := Checkpoint("gptq")).write(tmp_path)
    base = transformers.LlamaForSequenceClassification(checkpoint.model.config).eval()
    base.model = checkpoint.model.model
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    (adapted := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "adapter")
    update_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(tmp_path))
    assert_same_logits(
        mmaops.from_pretrained(tmp_path / "adapter", model_class=type(base)), adapted
    )


@pytest.mark.parametrize("is_quantized", [False, True])
def test_new_head_is_initialized_dense_and_trainable(tmp_path, is_quantized):
    dense = create_tiny_model()
    model, reference = convert_with_reference(copy.deepcopy(dense), bits=4)
    (model if is_quantized else dense).save_pretrained(tmp_path)
    for arguments in (
        {"model_class": transformers.AutoModelForSequenceClassification},
        {"architectures": ["LlamaForSequenceClassification"]},
    ):
        bits = None if is_quantized else 4
        classifier = mmaops.from_pretrained(tmp_path, bits=bits, num_labels=3, **arguments)
        assert type(classifier.score) is nn.Linear
        classifier(INPUT_IDS, labels=torch.tensor([2])).loss.backward()
        assert classifier.score.weight.grad.any()
        actual, expected = (x.model(INPUT_IDS)[0] for x in (classifier, reference))
        assert_close(actual, expected, quantized=True)

    classifier.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"score\.weight"):
        mmaops.from_pretrained(tmp_path, num_labels=5)
    resized = mmaops.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert resized(INPUT_IDS).logits.shape == (1, 5)
    base = mmaops.from_pretrained(tmp_path, model_class=transformers.AutoModel)
    assert_close(base(INPUT_IDS)[0], expected, quantized=True)
