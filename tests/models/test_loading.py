import json
import re

import pytest
import torch
import transformers
from op_recorders import PeakMemoryRecorder
from reference import assert_close
from tiny_models import (
    ARCHITECTURES,
    INPUT_IDS,
    LAYER,
    Checkpoint,
    assert_loads,
    convert_with_reference,
    create_tiny_model,
    update_json,
)
from torch import nn

import torch_mmaops as mmaops

COMPRESSED_TENSORS = "compressed-tensors"
METHODS = ("gptq", "awq", COMPRESSED_TENSORS)


@pytest.mark.parametrize(
    ("method", "scheme"),
    [
        ("gptq", {"group_size": 64}),
        ("gptq", {"group_size": 64, "act_order": True}),
        ("gptq", {"bits": 8, "act_order": True}),
        ("gptq", {"group_size": -1, "symmetric": True}),
        ("gptq", {"bits": 2, "group_size": 16}),
        ("gptq", {"bits": 3, "act_order": True}),
        ("awq", {}),
        ("awq", {"group_size": -1}),
        (COMPRESSED_TENSORS, {"group_size": 64}),
        (COMPRESSED_TENSORS, {"bits": 8, "group_size": -1}),
        (COMPRESSED_TENSORS, {"act_order": True, "symmetric": True}),
        (COMPRESSED_TENSORS, {"bits": 5}),
    ],
    ids=str,
)
def test_scheme_loads_exactly_with_negative_scales_and_zero_points_of_0(tmp_path, method, scheme):
    checkpoint = Checkpoint(method, **scheme)
    assert_loads(checkpoint, checkpoint.write(tmp_path))


@pytest.mark.parametrize("architecture", ["qwen2", "gemma", "gpt_neox", "falcon", "gpt2"])
def test_loads_biases_and_tied_embeddings(tmp_path, architecture):
    checkpoint = Checkpoint("gptq", create_tiny_model(architecture))
    for key, tensor in checkpoint.tensors.items():
        if key.endswith(".bias"):
            tensor.normal_()
    model = assert_loads(checkpoint, checkpoint.write(tmp_path))
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("file", "shard_count"),
    [("model.safetensors", 3), ("pytorch_model.bin", 2), ("gptq_model-4bit-32g.safetensors", 1)],
)
def test_loads_layer_split_across_shards(tmp_path, file, shard_count):
    checkpoint = Checkpoint("gptq")
    assert_loads(checkpoint, checkpoint.write(tmp_path, file, shard_count))


@pytest.mark.parametrize("method", METHODS)
def test_loads_dense_layers_and_drops_zero_biases_and_legacy_buffers(tmp_path, method):
    checkpoint = Checkpoint(method)
    checkpoint.remove_weight(LAYER)
    checkpoint.layers.remove(LAYER)
    checkpoint.tensors[f"{LAYER}.weight"] = checkpoint.model.get_submodule(LAYER).weight.data
    checkpoint.tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(160)
    checkpoint.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    with pytest.warns(UserWarning, match="already quantized"):
        model = assert_loads(checkpoint, checkpoint.write(tmp_path), bits=4)
    assert model.model.layers[0].mlp.up_proj.bias is None


@pytest.mark.parametrize(
    ("method", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("awq", "quantize_config.json", {"Quant_Method": "AWQ", "group_size": 32}),
    ],
)
def test_reads_settings_from_separate_file(tmp_path, method, file, settings):
    checkpoint = Checkpoint(method)
    checkpoint.settings = None
    (tmp_path / file).write_text(json.dumps(settings), encoding="utf-8-sig")
    assert_loads(checkpoint, checkpoint.write(tmp_path))


def test_merges_config_files_and_rejects_conflict(tmp_path):
    checkpoint = Checkpoint("gptq")
    for name in checkpoint.layers:
        checkpoint.quantize_layer(name, version=2)
    (tmp_path / "quantize_config.json").write_text('{"format": "GPTQ_V2"}')
    assert_loads(checkpoint, checkpoint.write(tmp_path))
    checkpoint.settings["checkpoint_format"] = "gptq"
    with pytest.raises(ValueError, match=r"contradicts.*checkpoint_format"):
        mmaops.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("has_ordered_file", [False, True])
def test_overlapping_patterns_load_after_transformers_sorted_them(
    tmp_path, method, has_ordered_file
):
    checkpoint = Checkpoint(method)
    for name in filter(re.compile(".*mlp").match, checkpoint.layers):
        checkpoint.quantize_layer(name, group_size=-1 if "up" in name else 64)
    dynamic = {"+:.*up_proj": {"group_size": -1}, "+:.*mlp": {"group_size": 64}}
    checkpoint.settings["dynamic"] = dict(sorted(dynamic.items()))
    if has_ordered_file:
        update_json(tmp_path / "quantize_config.json", dynamic=dynamic)
    assert_loads(checkpoint, checkpoint.write(tmp_path))


@pytest.mark.parametrize("method", METHODS)
def test_accepts_integral_floats_and_integers_for_booleans(tmp_path, method):
    checkpoint = Checkpoint(method)
    text = json.dumps(checkpoint.settings).replace("false", "0").replace("true", "1")
    checkpoint.settings = json.loads(re.sub(r": (4|32)\b", r": \1.0", text))
    assert_loads(checkpoint, checkpoint.write(tmp_path))


def test_loads_transforms_that_are_fused_into_the_weights(tmp_path):
    checkpoint = Checkpoint(COMPRESSED_TENSORS)
    targets = [{"targets": ["Linear"], "location": x} for x in ("weight_input", "weight_output")]
    checkpoint.settings["transform_config"] = {"config_groups": {"R1": {"apply": targets}}}
    assert_loads(checkpoint, checkpoint.write(tmp_path))
    targets[1]["location"] = "input"
    with pytest.raises(ValueError, match=r"transform_config.*location.*'input'"):
        mmaops.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("architecture", "activation"), [("falcon", "act"), ("bloom", "gelu_impl")]
)
def test_awq_activation_scales_divide_the_activation(tmp_path, architecture, activation):
    checkpoint = Checkpoint("awq", create_tiny_model(architecture))
    name, scales = f"transformer.h.1.mlp.{activation}", 0.5 + torch.rand(384).half()
    checkpoint.tensors[f"{name}.scales"] = scales
    checkpoint.model.get_submodule(name).register_forward_hook(lambda _, x, y: y / scales)
    model = assert_loads(checkpoint, checkpoint.write(tmp_path))
    with pytest.raises(ValueError, match=f"{name} has AWQ's activation scales"):
        model.save_pretrained(tmp_path / "saved")
    for invalid in (scales[1:], scales * 0):
        checkpoint.tensors[f"{name}.scales"] = invalid
        with pytest.raises(ValueError, match=f"{name}.scales in"):
            mmaops.from_pretrained(checkpoint.write(tmp_path))


def test_loads_bin_file_in_legacy_format(tmp_path):
    checkpoint = Checkpoint("gptq")
    file = checkpoint.write(tmp_path, "pytorch_model.bin") / "pytorch_model.bin"
    torch.save(torch.load(file), file, _use_new_zipfile_serialization=False)
    assert_loads(checkpoint, tmp_path)


@pytest.mark.parametrize("method", ["gptq", COMPRESSED_TENSORS])
def test_loads_per_layer_schemes(tmp_path, method):
    checkpoint = Checkpoint(method, create_tiny_model(tie_word_embeddings=True))
    checkpoint.model.lm_head.weight = nn.Parameter(torch.empty(64, 96))
    checkpoint.layers.append("lm_head")
    for name in (LAYER, "lm_head"):
        checkpoint.quantize_layer(name, bits=8, group_size=64)
    if method == "gptq":
        changes = {"bits": 8, "group_size": 64}
        checkpoint.settings["dynamic"] = {"-:x": {}, r"+:.*\.1\..*down": changes, "lm_": changes}
    else:
        weights = checkpoint.weight_settings | {"num_bits": 8, "group_size": 64}
        group = {"targets": [r"re:.*\.1\..*down", "lm_head"], "weights": weights}
        checkpoint.settings["config_groups"]["group_1"] = group
    assert_loads(checkpoint, checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("method", "changes", "pattern"),
    [
        ("gptq", {"bits": 5}, "bits.*5"),
        ("gptq", {"bits": None}, "bits"),
        ("gptq", {"bits": 8}, "qweight.*model.safetensors"),
        ("gptq", {"group_size": 24}, "group_size.*24"),
        ("gptq", {"group_size": 64}, "scales"),
        ("gptq", {"sym": "false"}, "sym"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format.*marlin"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"dynamic": {".*down": {"bits": 7}}}, "bits.*7"),
        ("gptq", {"quant_method": "hqq"}, "quant_method in .*config.json.*hqq"),
        ("gptq", {"quant_method": "mxfp4"}, "no gate_up_proj_blocks"),
        ("gptq", {"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ("gptq", {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "w4a16_awq"),
        ("gptq", {"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type"),
        ("gptq", {"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ("gptq", {"quant_method": ["gptq"]}, "quant_method in"),
        ("gptq", {"bits": True}, "bits in .*config.json"),
        ("gptq", {"group_size": "32"}, "group_size in .*config.json"),
        ("gptq", {"group_size": 32.5}, "group_size in .*config.json"),
        ("gptq", {"group_size": 2**70}, "group_size in .*config.json"),
        ("gptq", {"dynamic": ["+:x"]}, "dynamic in .*config.json"),
        ("gptq", {"dynamic": {"x": 8}}, r"dynamic\.x in .*config.json"),
        ("gptq", {"dynamic": {"(": {}}}, "dynamic.*invalid"),
        ("gptq", {"dynamic": {"((x{999}){999}){999}": {}}}, "dynamic.*repetitions"),
        ("gptq", {"dynamic": {r"(.|.)*[A-Z]": {}}}, "dynamic.*timed out"),
        ("gptq", {"model_file_base_name": 1}, "model_file_base_name in"),
        ("gptq", {"quant_method": "awq"}, "qweight"),
        ("awq", {"version": "GEMV"}, "gemv"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        (COMPRESSED_TENSORS, {"format": "marlin-24"}, "marlin-24"),
        (COMPRESSED_TENSORS, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (COMPRESSED_TENSORS, {"config_groups": ["g"]}, "config_groups in"),
        (COMPRESSED_TENSORS, {"config_groups": {"g": {"weights": 4}}}, r"g\.weights in"),
        (COMPRESSED_TENSORS, {"config_groups": {"g": {"weights": {"type": "codebook"}}}}, "type"),
        (COMPRESSED_TENSORS, {"config_groups": {"g": {"weights": {"strategy": "block"}}}}, "block"),
        (COMPRESSED_TENSORS, {"config_groups": {"g": {"weights": {"group_size": 32}}}}, "targets"),
        (COMPRESSED_TENSORS, {"config_groups": {"g": {"weights": {}, "targets": [1]}}}, "targets"),
    ],
    ids=str,
)
def test_error_names_unsupported_setting(tmp_path, method, changes, pattern):
    checkpoint = Checkpoint(method)
    checkpoint.settings.update(changes)
    with pytest.raises(ValueError, match=pattern):
        mmaops.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize("method", METHODS)
def test_error_names_missing_or_malformed_tensor(tmp_path, method):
    checkpoint = Checkpoint(method, act_order=method != "awq")
    intact = checkpoint.tensors
    for key in [key for key in intact if key.startswith((LAYER, "model.norm", "lm_head"))]:
        others = {name: tensor for name, tensor in intact.items() if name != key}
        for damaged in ({}, {key: intact[key][1:]}, {key: intact[key].to(torch.uint8)}):
            checkpoint.tensors = others | damaged
            with pytest.raises(ValueError, match=re.escape(key)):
                mmaops.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        (f"{LAYER}.bias", torch.ones(96)),
        (f"{LAYER}.weight", torch.ones(96, 160)),
        (f"{LAYER}.pre_quant_scale", torch.ones(1)),
        (f"{LAYER}.scales", torch.full((5, 96), torch.nan)),
        (f"{LAYER}.g_idx", torch.arange(160).int() % 4),
        ("model.layers.0.mlp.act_fn.scales", torch.rand(160)),
        ("model.layers.2.mlp.down_proj.qweight", torch.ones(20, 96).int()),
        ("model.embed_tokens.qweight", torch.ones(8, 96).int()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejects_unexpected_or_invalid_tensor(tmp_path, key, tensor):
    checkpoint = Checkpoint("gptq")
    checkpoint.tensors[key] = tensor
    with pytest.raises(ValueError, match=re.escape(key.rpartition(".")[0])):
        mmaops.from_pretrained(checkpoint.write(tmp_path))


def test_rejects_quantized_head_without_its_tied_embedding(tmp_path):
    checkpoint = Checkpoint("gptq", create_tiny_model(tie_word_embeddings=True))
    checkpoint.quantize_layer("lm_head")
    del checkpoint.tensors["model.embed_tokens.weight"]
    with pytest.raises(ValueError, match=r"missing model\.embed_tokens\.weight"):
        mmaops.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"num_hidden_layers": 10**7}, "num_hidden_layers in .*config.json"),
        ({"num_hidden_layers": 5000}, "num_hidden_layers in .*config.json"),
        ({"text_config": {"n_layer": 10**9}}, r"text_config\.n_layer in"),
        ({"vocab_size": 10**12}, r"weight in .*model\.safetensors must have shape"),
        ({"num_attention_heads": 0}, r"config\.json"),
        ({"hidden_size": "96"}, r"config\.json"),
        ({"architectures": [1]}, "architectures"),
        ({"auto_map": []}, "auto_map in"),
        ({"dtype": "half-precision"}, "dtype in"),
        ({"quantization_config": "gptq"}, "quantization_config in"),
        ({"fusion_config": {"patch_embeddings": True}}, "fusion_config in"),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights in"),
    ],
    ids=str,
)
def test_error_names_invalid_model_setting(tmp_path, changes, pattern):
    update_json(Checkpoint("gptq").write(tmp_path) / "config.json", **changes)
    with pytest.raises(ValueError, match=pattern):
        mmaops.from_pretrained(tmp_path)


def test_rejects_index_that_is_malformed_or_names_outside_files(tmp_path):
    (directory := tmp_path / "inner").mkdir()
    checkpoint = Checkpoint("gptq")
    outside_file = checkpoint.write(tmp_path) / "model.safetensors"
    index = checkpoint.write(directory, shard_count=2) / "model.safetensors.index.json"
    for filename in ("../model.safetensors", str(outside_file), 1):
        update_json(index, weight_map=dict.fromkeys(checkpoint.tensors, filename))
        with pytest.raises(ValueError, match=rf"weight_map.*index\.json.*{filename}"):
            mmaops.from_pretrained(directory)
    for weight_map in (None, ["0-model.safetensors"]):
        update_json(index, weight_map=weight_map)
        with pytest.raises(ValueError, match=r"weight_map in .*index\.json"):
            mmaops.from_pretrained(directory)


def test_error_names_each_truncated_file(tmp_path):
    Checkpoint("gptq").write(tmp_path, "pytorch_model.bin", shard_count=2)
    update_json(tmp_path / "quantize_config.json", bits=4)
    update_json(tmp_path / "generation_config.json", max_length=9)
    for file in list(tmp_path.iterdir()):
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2])
        with pytest.raises(ValueError, match=re.escape(str(file))):
            mmaops.from_pretrained(tmp_path)
        file.write_bytes(content)


def test_error_names_missing_or_truncated_shard(tmp_path):
    checkpoint = Checkpoint("gptq")
    shard = checkpoint.write(tmp_path, shard_count=2) / "1-model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"1-model\.safetensors is damaged.* at model\."):
        mmaops.from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(ValueError, match=r"missing 1-model\.safetensors"):
        mmaops.from_pretrained(tmp_path)
    checkpoint.settings = None
    with pytest.raises(ValueError, match="quantization_config"):
        mmaops.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_quantizing_during_load_equals_convert(tmp_path, architecture):
    dense = create_tiny_model(architecture)
    dense.save_pretrained(tmp_path)
    scheme = {"encoding": "nf4"} if architecture == "qwen2" else {"bits": 4, "group_size": 64}
    arguments = scheme | {"filter": lambda name, _: ".0." not in name}
    loaded = mmaops.from_pretrained(tmp_path, **arguments)
    mmaops.convert(dense, **arguments)
    torch.testing.assert_close(loaded.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert loaded.mmaops_summary == dense.mmaops_summary


def test_encoder_decoder_loads_as_declared_class(tmp_path):
    sizes = {"vocab_size": 64, "d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1}
    dense = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    dense.save_pretrained(tmp_path)
    model = mmaops.from_pretrained(tmp_path, bits=8)
    _, reference = convert_with_reference(dense, bits=8)
    actual, expected = (
        m(INPUT_IDS, decoder_input_ids=INPUT_IDS).logits for m in (model, reference)
    )
    assert type(model) is type(dense)
    assert_close(actual, expected, quantized=True)


@pytest.mark.parametrize("method", [*METHODS, None])
def test_peak_memory_is_below_dense_model_size(tmp_path, method):
    checkpoint = Checkpoint(method or "awq", create_tiny_model(num_hidden_layers=4))
    quantized_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    checkpoint.write(tmp_path) if method else checkpoint.model.save_pretrained(tmp_path)
    with PeakMemoryRecorder() as memory:
        mmaops.from_pretrained(tmp_path, bits=None if method else 4)
    dense_bytes = sum(tensor.nbytes for tensor in checkpoint.model.parameters())
    assert memory.peak_bytes < (1.3 * quantized_bytes + 96 * 160 * 4 if method else dense_bytes / 2)
