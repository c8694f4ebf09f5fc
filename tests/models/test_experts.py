"""`convert` on mixtures of experts."""

import copy
import importlib
import inspect
import pickle
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from reference import MODEL_TOLERANCE, compute_relative_error
from tiny_models import INPUT_IDS, compute_logits, convert_with_reference, create_tiny_model
from torch import nn

import torch_mmaops as mmaops
from torch_mmaops.integrations.conversion import Converter
from torch_mmaops.integrations.experts import PackedExperts, find_experts_modules
from torch_mmaops.integrations.experts.modules import RoutedExperts

EXPERT_COUNT, HIDDEN_SIZE = 4, 96
# No size is a multiple of the default group size.
SIZES = {"num_hidden_layers": 1, "num_key_value_heads": 1, "intermediate_size": 160}
ROUTING = {"num_local_experts": EXPERT_COUNT, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": SIZES | ROUTING,
    "gpt_oss": SIZES | ROUTING | {"head_dim": 32},
    "llama4_text": SIZES | ROUTING | {"head_dim": 32, "intermediate_size_mlp": 64},
    "granitemoe": SIZES | ROUTING,
    "jetmoe": SIZES | ROUTING | {"kv_channels": 32, "num_attention_heads": 2},
    "qwen2_moe": SIZES
    | {"num_experts": EXPERT_COUNT, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    | {"shared_expert_intermediate_size": 64},
    "dbrx": {
        "d_model": HIDDEN_SIZE,
        "num_hidden_layers": 1,
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": HIDDEN_SIZE, "moe_num_experts": 4, "moe_top_k": 2},
    },
}
EXPERTS = "model.layers.0.mlp.experts"


@cache
def _create_mixture(architecture):
    model = create_tiny_model(architecture, **MIXTURES[architecture])
    for experts in find_experts_modules(model):
        for parameter in experts.parameters():
            nn.init.normal_(parameter, std=0.1)  # The experts then dominate the logits.
    return model


def create_mixture(architecture="mixtral"):
    return copy.deepcopy(_create_mixture(architecture))


def create_models(architecture="mixtral", **arguments):
    return convert_with_reference(create_mixture(architecture), verbose=False, **arguments)


def assert_matches(actual, expected):
    assert compute_relative_error(actual, expected) < MODEL_TOLERANCE[torch.float32]


def assert_same_logits(model, reference):
    assert_matches(compute_logits(model), compute_logits(reference))


@pytest.mark.parametrize("architecture", MIXTURES)
def test_converted_mixture_equals_its_dense_twin(architecture):
    model, reference = create_models(architecture)
    assert_same_logits(model, reference)
    assert_same_logits(pickle.loads(pickle.dumps(model)), reference)
    assert all(isinstance(experts, PackedExperts) for experts in find_experts_modules(model))
    assert model.num_parameters() == create_mixture(architecture).num_parameters()
    summary = model.mmaops_summary
    assert model.get_memory_footprint(return_buffers=False) == summary.bytes_after
    assert summary.bytes_after < summary.bytes_before / 3
    assert set(summary.skipped.values()) <= {"it is a mixture's router"}
    dense_state = model.dequantize().state_dict()
    assert dense_state.keys() == reference.state_dict().keys()
    assert_same_logits(model, reference)


def list_experts_classes():
    """Those with the registry's signature, except any that adds nothing to Mixtral's."""
    pattern = re.compile(r"^(@use_experts_impl.*\n)?class (\w+Experts)\(.*\n((?:\n| .*\n)+)", re.M)
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        text = file.read_text()
        for decorator, name, body in pattern.findall(text) if "Experts(" in text else ():
            if "(" in decorator or "def _apply_" in body or "zero_expert" in body:
                yield pytest.param(
                    f"transformers.models.{file.parent.name}.{file.stem}", name, id=name
                )


class ExpertsConfig(SimpleNamespace):
    """Answers each name by which a class of experts reads its sizes."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        patterns = {
            "implementation": "eager",
            "zero_expert": 1,
            "latent": None,
            "limit_list|limits": [1.5],
            "experts": EXPERT_COUNT,
            "intermediate|ffn": 80,
            "hidden_size": HIDDEN_SIZE,
            "act": "silu",
            "eps": 1e-6,
        }
        return next((x for pattern, x in patterns.items() if re.search(pattern, name)), 1.5)


@pytest.mark.parametrize(("module_name", "class_name"), list(list_experts_classes()))
def test_class_of_experts_equals_its_own_forward(module_name, class_name):
    experts_class = getattr(importlib.import_module(module_name), class_name)
    has_layer_index = "layer_idx" in inspect.signature(experts_class.__init__).parameters
    dense = experts_class(ExpertsConfig(), *[0] * has_layer_index).requires_grad_(False)
    for parameter in dense.parameters():
        parameter.normal_(std=0.2)
    packed = mmaops.convert(copy.deepcopy(dense), None, verbose=False)
    assert isinstance(packed, RoutedExperts) and isinstance(packed, experts_class)
    id_count = getattr(dense, "total_experts", EXPERT_COUNT)
    inputs = torch.randn(9, HIDDEN_SIZE), torch.rand(9, id_count).topk(2).indices, torch.rand(9, 2)
    assert_matches(packed(*inputs), dense(*inputs))
    for name in ("limit", "swiglu_limit"):
        vars(dense)[name] = vars(packed)[name] = 0.5
    assert_matches(packed(*inputs), dense(*inputs))
    shapes = []
    packed.up_stack.register_forward_hook(lambda layer, args, output: shapes.append(output.shape))
    assert_matches(packed(*inputs), dense(*inputs))
    assert shapes == [(9, 2, 80)]


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_experts_are_one_op_in_a_full_graph(architecture):
    model, reference = create_models(architecture)
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    block = find_block(model)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=record_graph)
    for token_count in (2, 7):
        x = torch.randn(1, token_count, HIDDEN_SIZE)
        assert_matches(compiled(x.clone())[0], find_block(reference)(x)[0])
    (graph,) = graphs
    targets = [str(node.target) for node in graph.graph.nodes]
    assert [name for name in targets if re.search("mmaops.(moe|indexed)", name)] == [
        "mmaops.moe.default"
    ]


def find_block(model):
    (names,) = find_experts_modules(model).values()
    return model.get_submodule(names[0].removesuffix(".experts"))


def test_generates():
    model, reference = create_models("gpt_oss")
    outputs = [x.generate(INPUT_IDS, max_new_tokens=3, do_sample=False) for x in (model, reference)]
    assert torch.equal(*outputs)


def test_routers_stay_dense():
    model = mmaops.convert(create_mixture("qwen2_moe"), verbose=False)
    block = model.model.layers[0].mlp
    assert type(block.shared_expert_gate) is nn.Linear
    assert type(block.shared_expert.gate_proj) is mmaops.Linear


@pytest.mark.parametrize("encoding", ["mxfp4", "fp8"])
def test_encoding_applies_to_experts(encoding):
    model, reference = create_models("gpt_oss", encoding=encoding)
    stacks = model.get_submodule(EXPERTS).get_stacks().values()
    assert {stack.format.encoding.element.name for stack in stacks} == {encoding}
    assert_same_logits(model, reference)


@pytest.mark.parametrize(
    "layer_filter", [lambda name, _: "experts" not in name, lambda _, x: x.in_features > 0]
)
def test_filter_skips_experts(layer_filter):
    model, _ = create_models(filter=layer_filter)
    assert model.mmaops_summary.skipped == {EXPERTS: "the filter left it out"}
    assert mmaops.convert(model, 8, verbose=False).mmaops_summary.converted == [EXPERTS]


def test_unquantized_experts_are_packed_only_if_frozen():
    model, reference = create_models(bits=None)
    assert EXPERTS in model.mmaops_summary.skipped
    assert model.get_parameter(f"{EXPERTS}.down_proj").requires_grad
    mmaops.convert(model.requires_grad_(False), None, verbose=False)
    assert model.mmaops_summary.converted == [EXPERTS]
    assert_same_logits(model, reference)
    for bits in (8, 4):
        mmaops.convert(model, bits, verbose=False)
        assert model.get_submodule(EXPERTS).down_stack.weight.bits == bits


def test_failed_conversion_replaces_nothing():
    model = create_mixture()
    model.get_parameter(f"{EXPERTS}.down_proj").data[2, 1, 0] = torch.nan
    with pytest.raises(ValueError, match=rf"{EXPERTS}\.down_proj.*finite"):
        mmaops.convert(model, verbose=False)
    assert not any(isinstance(x, mmaops.PackedWeight) for x in model.parameters())


def test_state_dict_round_trips():
    model, reference = create_models("gpt_oss")
    with torch.device("meta"):
        empty = mmaops.convert(create_tiny_model("gpt_oss", **MIXTURES["gpt_oss"]), verbose=False)
    empty.load_state_dict(model.state_dict(), assign=True)
    empty.model.rotary_emb = model.model.rotary_emb
    assert_same_logits(empty, reference)


def test_state_dict_with_dense_experts_loads():
    old, reference = create_models("gpt_oss", filter=lambda name, _: name != EXPERTS)
    model, _ = create_models("gpt_oss")
    model.get_submodule(EXPERTS).up_stack.bias.data.zero_()
    model.load_state_dict(old.state_dict())
    assert_same_logits(model, reference)


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])
def test_quantization_config_packs_experts_while_loading(architecture, tmp_path, monkeypatch):
    create_mixture(architecture).save_pretrained(tmp_path)
    strides, convert_layers = [], Converter.convert_layers

    def record_strides(converter, model, *args, **kwargs):
        strides.append(model.get_parameter(f"{EXPERTS}.gate_up_proj").stride())
        return convert_layers(converter, model, *args, **kwargs)

    monkeypatch.setattr(Converter, "convert_layers", record_strides)
    config = mmaops.MmaopsConfig(verbose=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert strides == [(0, 0, 0)]  # A placeholder: the dense experts were not kept.
    assert torch.equal(compute_logits(model), compute_logits(create_models(architecture)[0]))


def test_offloaded_experts_run():
    accelerate = pytest.importorskip("accelerate")
    model, reference = create_models("gpt_oss")
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert model.get_submodule(EXPERTS).up_stack.weight.is_meta
    assert_same_logits(model, reference)


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss", "llama4_text", "jetmoe"])
def test_gradients_pass_through_frozen_experts(architecture):
    gradients = []
    for model in create_models(architecture):
        model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
        names = ("embed_tokens.weight", "gate.weight", "router.weight", "router.layer.weight")
        gradients.append([x.grad for name, x in model.named_parameters() if name.endswith(names)])
    assert len(gradients[0]) > 1
    for actual, expected in zip(*gradients, strict=True):
        assert_matches(actual, expected)


def train_adapters(models, **targets):
    """Returns the models with LoRA, after one step."""
    adapted_models = []
    for model in models:
        torch.manual_seed(1)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **targets))
        before = compute_logits(adapted)
        adapted(INPUT_IDS, labels=INPUT_IDS).loss.backward()
        torch.optim.SGD([x for x in adapted.parameters() if x.requires_grad], lr=1).step()
        change = compute_relative_error(compute_logits(adapted), before)
        assert change > 5 * MODEL_TOLERANCE[torch.float32]
        adapted_models.append(adapted)
    return adapted_models


def test_lora_trains_through_packed_experts():
    model, reference = create_models()
    peft.prepare_model_for_kbit_training(model.train())
    assert_same_logits(*train_adapters((model, reference), target_modules=["q_proj", "v_proj"]))
    assert isinstance(model.get_submodule(EXPERTS), PackedExperts)


def test_lora_of_all_linear_layers_leaves_experts_packed():
    model, _ = create_models("qwen2_moe")
    train_adapters([model], target_modules="all-linear")
    assert isinstance(model.get_submodule(EXPERTS), PackedExperts)


def test_lora_of_experts_dequantizes_them(tmp_path):
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "down_proj"]}
    with pytest.warns(UserWarning, match="dequantized"):
        model, reference = train_adapters(create_models(), **targets)
        reference.save_pretrained(tmp_path)
        loaded = peft.PeftModel.from_pretrained(create_models()[0], tmp_path)
    assert_same_logits(model, reference)
    assert_same_logits(mmaops.convert(loaded, verbose=False), reference)
