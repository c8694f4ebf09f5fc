"""Loading and saving a mixture's experts. test_gguf.py has GGUF's."""

import copy
import re

import pytest
import safetensors.torch
import torch
import transformers
from op_recorders import PeakMemoryRecorder
from reference import assert_close
from tiny_models import Checkpoint, assert_reloads, compute_logits, create_tiny_model, read_json

import torch_mmaops as mmaops

SIZES = {
    "intermediate_size": 64,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts_per_tok": 2,
}
MIXTURES = {
    "mixtral": {"num_local_experts": 3},
    "qwen2_moe": {
        "num_experts": 3,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {"num_local_experts": 3},
    "granitemoe": {"num_local_experts": 3},
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 64},
}
EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3"
# Older releases of transformers cannot load quantized experts from compressed-tensors.
READS_EXPERTS = hasattr(transformers.CompressedTensorsConfig(), "dequantize")


def create_mixture(architecture="mixtral", **changes):
    model = create_tiny_model(architecture, **SIZES | MIXTURES[architecture] | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("_bias") or "router" in name:
            parameter.data.normal_(std=0.05)
    return model


def create_checkpoint(method, get_scheme=lambda name: (4, 32), act_order=False):
    """A Mixtral whose experts are stored one by one. A scheme of None leaves one dense."""
    checkpoint = Checkpoint(method, create_mixture(), act_order=act_order)
    tensors = checkpoint.tensors
    checkpoint.tensors = {
        k.replace(".mlp.", ".block_sparse_moe."): x
        for k, x in tensors.items()
        if "experts" not in k
    }
    for block, layer in enumerate(checkpoint.model.model.layers):
        gate, up = layer.mlp.experts.gate_up_proj.data.chunk(2, dim=1)
        for projection, stack in {
            "w1": gate,
            "w3": up,
            "w2": layer.mlp.experts.down_proj.data,
        }.items():
            for index, weight in enumerate(stack):
                name = f"model.layers.{block}.block_sparse_moe.experts.{index}.{projection}"
                parts = {"weight": weight.clone()}
                if scheme := get_scheme(name):
                    values, parts = checkpoint.create_layer(
                        *weight.shape, *scheme, act_order=act_order
                    )
                    weight.copy_(values)
                checkpoint.tensors |= {f"{name}.{suffix}": x for suffix, x in parts.items()}
    return checkpoint


def assert_loads(checkpoint, directory):
    model = mmaops.from_pretrained(checkpoint.write(directory))
    assert_close(compute_logits(model), compute_logits(checkpoint.model), quantized=True)
    actual, expected = copy.deepcopy(model).dequantize(), checkpoint.model
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    return model


def get_stack_bits(model, block):
    return [x.bits for x in model.model.layers[block].mlp.experts.get_stacks().values()]


@pytest.mark.parametrize(
    ("method", "act_order"), [("gptq", True), ("awq", False), ("compressed-tensors", False)]
)
def test_experts_load_and_save_exactly(tmp_path, method, act_order):
    model = assert_loads(create_checkpoint(method, act_order=act_order), tmp_path)
    assert get_stack_bits(model, 1) == [4, 4, 4]
    assert_reloads(model, tmp_path)
    assert not READS_EXPERTS or any(
        key.startswith(EXPERT)
        for key in safetensors.torch.load_file(tmp_path / "model.safetensors")
    )


def test_experts_may_differ_in_scheme_and_projections_may_be_dense(tmp_path):
    def get_scheme(name):
        is_dense = name.startswith("model.layers.0") or name.endswith("w2")
        return None if is_dense else (8, 64) if name == EXPERT else (4, 32)

    checkpoint = create_checkpoint("gptq", get_scheme)
    checkpoint.settings["dynamic"] = {EXPERT: {"bits": 8, "group_size": 64}}
    model = assert_loads(checkpoint, tmp_path)
    assert get_stack_bits(model, 1) == [4, 8, None]
    assert type(model.model.layers[0].mlp.experts.down_proj) is torch.nn.Parameter
    assert_reloads(model, tmp_path)


def test_drops_a_block_of_experts_that_the_model_declares_unused(tmp_path, monkeypatch):
    checkpoint = create_checkpoint("gptq")
    last_block = {key: x for key, x in checkpoint.tensors.items() if ".layers.1." in key}
    checkpoint.tensors |= {
        k.replace("layers.1", "layers.2"): x.clone() for k, x in last_block.items()
    }
    with pytest.raises(ValueError, match=r"unexpected tensors model\.layers\.2"):
        mmaops.from_pretrained(checkpoint.write(tmp_path))
    monkeypatch.setattr(
        type(checkpoint.model), "_keys_to_ignore_on_load_unexpected", [r"layers\.2\."]
    )
    assert_loads(checkpoint, tmp_path)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_error_names_missing_misshapen_or_extra_expert(tmp_path, is_quantized):
    checkpoint = create_checkpoint("gptq", lambda name: (4, 32) if is_quantized else None)
    intact, extra = checkpoint.tensors, EXPERT.replace(".2.", ".3.")
    expert = {key: x for key, x in intact.items() if key.startswith(EXPERT)}
    others = {key: x for key, x in intact.items() if key not in expert}
    for tensors, name in (
        (others, EXPERT),
        (others | {key: x[1:] for key, x in expert.items()}, EXPERT),
        (intact | {key.replace(EXPERT, extra): x.clone() for key, x in expert.items()}, extra),
        (intact | {f"{EXPERT}.bias": torch.ones(64)}, EXPERT),
    ):
        checkpoint.tensors = tensors
        with pytest.raises(ValueError, match=re.escape(name)):
            mmaops.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize("architecture", MIXTURES)
def test_quantizing_during_load_equals_convert(tmp_path, architecture):
    (dense := create_mixture(architecture)).save_pretrained(tmp_path)
    assert_close(compute_logits(mmaops.from_pretrained(tmp_path)), compute_logits(dense))
    actual, expected = mmaops.from_pretrained(tmp_path, bits=4), mmaops.convert(dense, bits=4)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_only_one_layers_experts_are_dense_at_a_time(tmp_path):
    dense = create_mixture(num_hidden_layers=12, num_local_experts=8)
    dense.save_pretrained(tmp_path)
    with PeakMemoryRecorder() as memory:
        mmaops.from_pretrained(tmp_path, bits=4)
    assert memory.peak_bytes < sum(x.nbytes for x in dense.parameters()) / 2


@pytest.mark.parametrize(
    ("architecture", "arguments", "transformers_loads"),
    [
        ("mixtral", {"group_size": 64}, True),
        ("qwen2_moe", {"bits": 8, "group_size": 32, "symmetric": True}, True),
        ("qwen2_moe", {"encoding": "fp8"}, True),
        ("llama4_text", {"group_size": 64}, True),
        ("mixtral", {"bits": 8, "group_size": -1}, False),
        ("mixtral", {"encoding": "nvfp4"}, False),
        ("mixtral", {"encoding": "nf4"}, False),
        ("granitemoe", {"group_size": 32}, False),
        ("gpt_oss", {"group_size": 32}, False),
    ],
    ids=str,
)
def test_converted_mixture_reloads_and_transformers_loads_it_or_raises(
    tmp_path, architecture, arguments, transformers_loads
):
    model = mmaops.convert(create_mixture(architecture), **arguments)
    loaded = assert_reloads(model, tmp_path)
    if arguments.get("encoding") != "nf4":  # Its groups are split where blocks would span rows.
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    if not READS_EXPERTS:
        return
    if transformers_loads:
        auto_class = transformers.AutoModelForCausalLM
        loaded, loading_info = auto_class.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(loading_info.values())
        assert_close(compute_logits(loaded), compute_logits(model), quantized=True)
    else:
        with pytest.raises((ImportError, RuntimeError)):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_gpt_oss_mxfp4_round_trips_and_errors_name_the_stack(tmp_path):
    model = create_mixture("gpt_oss", intermediate_size=96)  # A square down_proj hides a transpose.
    mmaops.convert(model, encoding="mxfp4", filter=lambda name, _: "experts" in name)
    assert_reloads(model, tmp_path)
    assert read_json(tmp_path / "config.json")["quantization_config"]["quant_method"] == "mxfp4"
    dense = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert_close(compute_logits(dense.float()), compute_logits(model), quantized=True)

    file, key = tmp_path / "model.safetensors", "model.layers.1.mlp.experts.down_proj_scales"
    intact = {name: x.clone() for name, x in safetensors.torch.load_file(file).items()}
    scales = intact.pop(key)
    for damaged in (
        {},
        {key: scales[:, 1:].clone()},
        {key: scales[0]},
        {key: torch.full_like(scales, 255)},
    ):
        safetensors.torch.save_file(intact | damaged, file)
        with pytest.raises(ValueError, match=re.escape(key)):
            mmaops.from_pretrained(tmp_path)
