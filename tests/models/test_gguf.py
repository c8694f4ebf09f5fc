"""GGUF files that the `gguf` package writes, against the values that it dequantizes."""

import copy
import pickle
import re
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers
from op_recorders import PeakMemoryRecorder
from reference import assert_close
from tiny_models import INPUT_IDS, assert_reloads, compute_logits, create_tiny_model

import torch_mmaops as mmaops

TYPES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"),
]
# The byte offsets of a block's float16 fields, where they are not at its start.
FLOAT_OFFSETS = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "shortconv.l_cache": "conv_L_cache",
}


LFM2_CONFIG = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
QWEN35_CONFIG = {
    "head_dim": 256,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 32,
}
QWEN35_METADATA = {
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.group_count": 2,
    "ssm.state_size": 16,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 192,
}
QWEN_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 32}
GPT_OSS_METADATA = {
    "rope.freq_base": 1.5e5,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}
GEMMA4_CONFIG = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 32,
}
GEMMA4_METADATA = {
    "attention.key_length": 64,
    "attention.key_length_swa": 32,
    "attention.sliding_window_pattern": [True, False],
    "embedding_length_per_layer_input": 32,
    "rope.freq_base": 1e6,
}


def create_random_blocks(n, k, type_name):
    """Returns [n, bytes per row]. Every bit is random, but for the magnitude of the scales."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks = torch.randint(256, (n, k // block_size, block_bytes), dtype=torch.uint8)
    if type_name == "MXFP4":
        blocks[..., 0] = 118 + blocks[..., 0] % 4
    else:
        count = 2 if type_name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
        is_small = block_size == 256 or type_name in ("Q8_0", "IQ4_NL")
        scales = torch.randn(*blocks.shape[:2], count) * (5e-5 if is_small else 3e-3)
        start = FLOAT_OFFSETS.get(type_name, 0)
        blocks[..., start : start + 2 * count] = scales.half().view(torch.uint8)
    return blocks.flatten(1)


def convert_tensor(architecture, name, tensor, config):
    """Applies what llama.cpp's converter does."""
    if architecture == "llama" and re.search(r"attn_[qk]\.", name):
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if architecture == "bloom" and "attn_qkv" in name:
        return tensor.unflatten(0, (config.n_head, 3, -1)).transpose(0, 1).flatten(0, 2)
    if architecture == "falcon" and "attn_qkv" in name:
        groups = tensor.unflatten(0, (config.num_kv_heads, -1, config.head_dim))
        return torch.cat(
            [x.flatten(0, 2) for x in (groups[:, :-2], groups[:, -2:-1], groups[:, -1:])]
        )
    if architecture == "qwen35" and (
        match := re.search(r"attn_(qkv|gate)|ssm_(?!norm)(\w+)", name)
    ):
        dim, count = int(match[2] == "out"), config.linear_num_key_heads
        start = 2 * count * config.linear_key_head_dim * bool(re.search("qkv|conv", name))
        rows = (-tensor.exp() if match[2] == "a" else tensor).movedim(dim, 0)
        heads = rows[start:].unflatten(0, (count, config.linear_num_value_heads // count, -1))
        return torch.cat([rows[:start], heads.transpose(0, 1).flatten(0, 2)]).movedim(0, dim)
    is_offset = architecture in ("gemma2", "gemma3", "qwen35") and re.search(r"(?<!ssm_)norm", name)
    return tensor + 1 if is_offset else tensor


def list_converter_tensors(model):
    """Yields views of the model's tensors, under the names that llama.cpp's converter maps."""
    is_gpt_oss = model.config.model_type == "gpt_oss"
    scalars = [(key, x) for key, x in model.named_buffers() if "layer_scalar" in key]
    for key, parameter in [*model.named_parameters(), *scalars]:
        key, tensor = (
            key.replace(".dt_bias", ".dt_proj.bias").replace("proj_bias", "proj.bias"),
            parameter.data,
        )
        key += ".weight" if key.endswith(("layer_scalar", "sinks", "_proj")) else ""
        tensor = tensor.mT if is_gpt_oss and tensor.ndim == 3 else tensor
        if "experts.gate_up" in key:
            gate, up = (tensor[:, ::2], tensor[:, 1::2]) if is_gpt_oss else tensor.chunk(2, 1)
            yield from ((key.replace("gate_up", "gate"), gate), (key.replace("gate_up", "up"), up))
        else:
            yield key, tensor


def write_gguf(file, model, get_type=lambda name: "Q4_0", metadata=(), tensors=(), **arguments):
    """Writes random weights, and assigns their values to `model`."""
    config = model.config
    architecture = config.model_type.removesuffix("_text").replace("_", "")
    architecture = {"mixtral": "llama", "gptoss": "gpt-oss"}.get(architecture, architecture)
    writer = gguf.GGUFWriter(file, architecture, **arguments)
    values = {key: getattr(config, x, None) for key, x in KEYS.items() if key not in metadata}
    values |= dict(metadata)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_token_list(["a", "b"])
    architecture_id = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(architecture_id, config.num_hidden_layers)
    for key, weight in list_converter_tensors(model):
        names = (name_map.get_name(x, [".weight", ".bias"]) for x in (key, key.partition(".")[2]))
        name = next(filter(None, names))
        if architecture == "gpt2" and name.startswith("blk") and weight.ndim == 2:
            weight = weight.t()
        quantization_type = None
        if re.search("conv1d|conv.conv|A_log|gate_inp|exps.bias", key + name):
            stored = weight.squeeze()
        elif weight.ndim == 1:
            stored = weight.copy_(torch.randint(32, 96, weight.shape) / 64 - ("bias" in key) * 1.0)
        elif get_type(name) == "F16":
            stored = weight.copy_(weight.half()).half()
        else:
            stored = create_random_blocks(weight[..., 0].numel(), weight.shape[-1], get_type(name))
            stored = stored.unflatten(0, weight.shape[:-1])
            quantization_type = gguf.GGMLQuantizationType[get_type(name)]
            weight.copy_(torch.from_numpy(gguf.dequantize(stored.numpy(), quantization_type)))
        stored = convert_tensor(architecture, name, stored, config).contiguous()
        writer.add_tensor(name, stored.numpy(), raw_dtype=quantization_type)
    for name, (array, raw_dtype) in dict(tensors).items():
        writer.add_tensor(name, array, raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def assert_loads(file, dense, **arguments):
    model = mmaops.from_pretrained(file.parent, gguf_file=file.name, **arguments)
    assert type(model) is type(dense)
    dequantized = copy.deepcopy(model).dequantize()
    for name, expected in dense.named_parameters(remove_duplicate=False):
        actual = dequantized.get_parameter(name)
        assert torch.allclose(actual, expected) if "A_log" in name else actual.equal(expected), name
    assert_close(compute_logits(model), compute_logits(dense), quantized=True)
    return model


@pytest.mark.parametrize("type_name", TYPES)
def test_type_loads_exactly_at_its_own_size(tmp_path, type_name):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    dense = create_tiny_model(**sizes, num_attention_heads=4, num_key_value_heads=2)
    file = write_gguf(tmp_path / "model.gguf", dense, lambda name: type_name)
    model = assert_loads(file, dense)
    weights = [x for x in model.parameters() if x.ndim == 2]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    assert all(x.nbytes <= 1.12 * x.numel() / block_size * block_bytes for x in weights)
    if type_name in ("Q4_0", "Q5_0", "Q8_0", "Q3_K", "Q6_K", "MXFP4"):
        assert_reloads(model, tmp_path / "saved")
    else:
        with pytest.raises(ValueError, match="no public format"):
            model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize(
    ("architecture", "changes", "metadata"),
    [
        ("llama", {"head_dim": 64, "attention_bias": True, "tie_word_embeddings": True}, {}),
        ("qwen2", {}, {}),
        ("qwen3", {"head_dim": 64}, {}),
        ("phi3", {"sliding_window": 4, "partial_rotary_factor": 0.5}, {"rope.dimension_count": 16}),
        ("gemma2", {"head_dim": 32, "sliding_window": 4, "attn_logit_softcapping": 0.5}, {}),
        ("gemma3_text", {"head_dim": 32, "num_hidden_layers": 6}, {"rope.freq_base": 1e6}),
        ("stablelm", {"use_qkv_bias": True}, {"rope.dimension_count": 8}),
        ("starcoder2", {}, {}),
        (
            "falcon",
            {"new_decoder_architecture": True, "num_attention_heads": 6, "num_kv_heads": 2},
            {"attention.head_count_kv": 2, "feed_forward_length": 384},
        ),
        (
            "lfm2",
            LFM2_CONFIG,
            {
                "attention.head_count_kv": [0, 1],
                "rope.freq_base": 1e6,
                "attention.layer_norm_rms_epsilon": 1e-5,
            },
        ),
        ("qwen3_5_text", QWEN35_CONFIG, QWEN35_METADATA),
        ("gemma4_text", GEMMA4_CONFIG, GEMMA4_METADATA),
        ("gpt2", {"max_position_embeddings": 32}, {"feed_forward_length": 384}),
        ("bloom", {}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_architecture_loads_with_quantized_embedding(tmp_path, architecture, changes, metadata):
    if architecture not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {architecture}")
    is_legacy = architecture in ("gpt2", "bloom", "falcon")
    sizes = {} if is_legacy else {"intermediate_size": 160, "num_key_value_heads": 1}
    dense = create_tiny_model(architecture, **sizes | changes)
    get_type = lambda name: "F16" if name.startswith("blk.1.") else "Q4_0"  # noqa: E731
    divisors = np.array([1] * 8 + [1e30] * 24, np.float32)
    tensors = {"rope_freqs.weight": (divisors, None)} if architecture == "gemma4_text" else {}
    model = assert_loads(
        write_gguf(tmp_path / "model.gguf", dense, get_type, metadata, tensors), dense
    )
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert embedding.bits == 4 and (head is embedding) == dense.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("architecture", "changes", "metadata"),
    [
        ("mixtral", {"num_local_experts": 3}, {"rope.freq_base": 1e6}),
        ("qwen2_moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}, {}),
        ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}, {}),
        ("gpt_oss", {"num_local_experts": 3, "sliding_window": 4}, GPT_OSS_METADATA),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mixture_loads_stacks_of_different_types(tmp_path, architecture, changes, metadata):
    sizes = {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
    dense = create_tiny_model(architecture, **sizes, num_experts_per_tok=2, **changes)
    for name, parameter in dense.named_parameters():
        if re.search(r"proj_bias|router|mlp\.gate\.", name):
            parameter.data.normal_(std=0.05)

    def get_type(name):
        return "F16" if "blk.0" in name else "Q5_1" if "down_exps" in name else "MXFP4"

    metadata = metadata | {"expert_count": 3, "expert_used_count": 2}
    model = assert_loads(write_gguf(tmp_path / "model.gguf", dense, get_type, metadata), dense)
    assert [x.bits for x in model.model.layers[1].mlp.experts.get_stacks().values()] == [4, 4, 5]


LLAMA_3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear"},
        {"rope_type": "yarn", "original_max_position_embeddings": 4096},
        {"rope_type": "llama3", **LLAMA_3},
        {"rope_type": "llama3", **LLAMA_3, "original_max_position_embeddings": 64},
    ],
    ids=str,
)
def test_rotary_scaling_is_kept(tmp_path, scaling):
    parameters = {"rope_theta": 5e5, "factor": 8.0} | scaling
    dense = create_tiny_model(rope_parameters=parameters, max_position_embeddings=32768)
    metadata, tensors, expected = {"rope.freq_base": 5e5}, {}, dense.model.rotary_emb
    if scaling["rope_type"] == "llama3":
        divisors = 5e5 ** -(torch.arange(16) / 16) / expected.inv_freq
        tensors["rope_freqs.weight"] = divisors.numpy(), None
    else:
        metadata["rope.scaling.type"], metadata["rope.scaling.factor"] = scaling["rope_type"], 8.0
        metadata["rope.scaling.original_context_length"] = 4096
    file = write_gguf(tmp_path / "model.gguf", dense, metadata=metadata, tensors=tensors)
    actual = assert_loads(file, dense).model.rotary_emb
    assert_close(actual.inv_freq / expected.inv_freq, torch.ones(16))


def test_split_files_load_from_any_part_and_must_be_complete(tmp_path):
    dense = create_tiny_model()
    write_gguf(tmp_path / "model.gguf", dense, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert_loads(first, dense)
    assert mmaops.from_pretrained(third, dtype="bfloat16").dtype == torch.bfloat16
    second.unlink()
    with pytest.raises(ValueError, match=second.name):
        mmaops.from_pretrained(first)
    with pytest.raises(ValueError, match=r"split\.count"):
        mmaops.from_pretrained(first.rename(tmp_path / "renamed.gguf"))


def test_dense_file_is_quantized_as_it_loads(tmp_path):
    dense = create_tiny_model()
    file = write_gguf(tmp_path / "model.gguf", dense, lambda name: "F16")
    actual, expected = mmaops.from_pretrained(file, bits=4), mmaops.convert(dense, bits=4)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_tied_quantized_embedding_survives_model_methods(tmp_path):
    dense = create_tiny_model(
        "gemma2", tie_word_embeddings=True, head_dim=32, intermediate_size=64, num_key_value_heads=1
    )
    model = mmaops.from_pretrained(write_gguf(tmp_path / "model.gguf", dense))
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.bits
    assert model.num_parameters() == dense.num_parameters()
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model).dequantize()):
        assert other.lm_head.weight is other.model.embed_tokens.weight
        assert_close(compute_logits(other), compute_logits(dense), quantized=True)
    model.resize_token_embeddings(72, mean_resizing=False)
    assert_close(compute_logits(model)[..., :64], compute_logits(dense), quantized=True)


def test_dense_embedding_and_model_are_never_in_memory(tmp_path):
    dense = create_tiny_model(vocab_size=4096, tie_word_embeddings=True)
    file = write_gguf(tmp_path / "model.gguf", dense)
    with PeakMemoryRecorder() as memory:
        mmaops.from_pretrained(file).model(INPUT_IDS)
    assert memory.peak_bytes < dense.lm_head.weight.nbytes


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"metadata": {"block_count": 10**7}}, "block_count in"),
        ({"metadata": {"block_count": 1}}, r"no parameter for blk\.1\."),
        ({"metadata": {"attention.head_count": 0}}, "head_count in"),
        ({"metadata": {"attention.key_length": 24}}, r"attn_q\.weight in .* must have shape"),
        ({"metadata": {"embedding_length": "96"}}, "embedding_length in"),
        ({"metadata": {"rope.scaling.yarn_log_multiplier": 0.1}}, "yarn_log_multiplier in"),
        (
            {"tensors": {"x": (np.zeros((1, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)}},
            "IQ2_XXS",
        ),
        (
            {"tensors": {"blk.0.ffn_up_exps.weight": (np.zeros((2, 2, 2), np.float32), None)}},
            "ffn_up_exps",
        ),
        ({"endianess": gguf.GGUFEndian.BIG}, "little-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_unsupported_setting_or_tensor(tmp_path, arguments, pattern):
    file = write_gguf(tmp_path / "model.gguf", create_tiny_model(), **arguments)
    with pytest.raises(ValueError, match=pattern) as error:
        mmaops.from_pretrained(file)
    assert str(file) in str(error.value)


def test_error_names_damaged_file_and_tensor(tmp_path):
    file = write_gguf(tmp_path / "model.gguf", create_tiny_model())
    content, reader, huge = file.read_bytes(), gguf.GGUFReader(file), struct.pack("<Q", 2**60)
    tensor, tokens = reader.tensors[1], reader.fields["tokenizer.ggml.tokens"]

    def overwrite(offset, replacement):
        return content[:offset] + replacement + content[offset + len(replacement) :]

    for damaged, name in (
        (content[:0], "header"),
        (content[:-64], reader.tensors[-1].name),
        (overwrite(8, huge), "header"),
        (overwrite(tokens.offset + len(tokens.name) + 16, huge), tokens.name),
        (overwrite(tensor.field.offset + len(tensor.name) + 12, huge), tensor.name),
        (overwrite(tensor.data_offset, struct.pack("<e", torch.nan)), tensor.name),
    ):
        (damaged_file := tmp_path / "damaged.gguf").write_bytes(damaged)
        with pytest.raises(ValueError, match=re.escape(name)) as error:
            mmaops.from_pretrained(damaged_file)
        assert str(damaged_file) in str(error.value)
