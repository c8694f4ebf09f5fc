"""`mmaops.compile` against the same model's own `generate`."""

import copy
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from reference import assert_close
from tiny_models import INPUT_IDS, create_tiny_model

import torch_mmaops as mmaops
from torch_mmaops.integrations.generation import kv_cache

NEW_TOKENS = 6
SIZES = {"intermediate_size": 160, "num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2}
FUSED_MODELS = {
    "llama": {},
    "qwen2": {},
    "qwen3": SIZES,
    "mistral": SIZES | {"sliding_window": 4},
    "gemma": {"head_dim": 20},
    "gemma3_text": SIZES
    | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"intermediate_size": 160, "partial_rotary_factor": 0.5},
    "gpt_neox": {},
    "mixtral": {},
    "qwen3_moe": SIZES | EXPERTS,
}
PADDED = {
    "input_ids": torch.tensor([[0, 0, 0, 9, 4, 7], [5, 17, 3, 60, 41, 8]]),
    "attention_mask": torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6]),
}


def create_model(architecture="llama", dtype=torch.float32, **changes):
    """Returns a converted model whose norms have weights other than 1."""
    model = create_tiny_model(architecture, initializer_range=0.1, **changes).to(dtype)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    mmaops.convert(model, bits=8, verbose=False)
    return model


def generate(model, count=NEW_TOKENS, **arguments):
    torch.manual_seed(0)
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(**{"input_ids": INPUT_IDS} | lengths | outputs | arguments)


def assert_same_output(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), quantized=True)


def assert_generates_as_before(model, **arguments):
    expected = generate(model, **arguments)
    assert_same_output(generate(mmaops.compile(model), **arguments), expected)


@pytest.fixture
def attention_calls(monkeypatch):
    calls, attend = [], kv_cache.raw_attend
    monkeypatch.setattr(kv_cache, "raw_attend", lambda *x: calls.append(x) or attend(*x))
    return calls


@pytest.mark.parametrize("inputs", [{}, PADDED], ids=["single", "padded"])
@pytest.mark.parametrize("architecture", FUSED_MODELS)
def test_fused_steps_give_the_same_logits(architecture, inputs, attention_calls):
    assert_generates_as_before(create_model(architecture, **FUSED_MODELS[architecture]), **inputs)
    # The first token comes from prefill, and the second from the traced step.
    assert len(attention_calls) == 2 * (NEW_TOKENS - 2)


@pytest.mark.parametrize(
    "arguments",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 2},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"input_ids": INPUT_IDS[:, :1]},
        {"input_ids": torch.arange(250).view(1, -1) % 61 + 3, "count": 10},  # The cache grows.
    ],
    ids=lambda x: "-".join(x),
)
def test_every_decoding_mode_gives_the_same_tokens(arguments):
    assert_generates_as_before(create_model(), **arguments)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("gpt2", {}), ("falcon", {}), ("gemma2", SIZES), ("cohere", SIZES), ("bloom", {})],
)
def test_other_architectures_give_the_same_logits(architecture, changes):
    assert_generates_as_before(create_model(architecture, **changes), **PADDED)


def test_an_encoder_decoder_gives_the_same_logits():
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "vocab_size": 64}
    config = transformers.BartConfig(**sizes, encoder_ffn_dim=64, decoder_ffn_dim=64, init_std=0.2)
    assert_generates_as_before(transformers.BartForConditionalGeneration(config).eval(), **PADDED)


def test_bfloat16_is_as_close_to_float32_as_before():
    model = create_model(dtype=torch.bfloat16)
    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [3 + len(ids)]}

    def get_logits(model):
        return torch.stack(generate(model, 12, **forced).logits)

    exact, before = get_logits(copy.deepcopy(model).float()), get_logits(model)
    assert (get_logits(mmaops.compile(model)) - exact).norm() <= (before - exact).norm()


def test_a_second_turn_reuses_the_cache_and_leaves_earlier_views_alone():
    def run_two_turns(model):
        first = generate(model)
        view = first.past_key_values.layers[0].keys
        saved, prompt = view.clone(), torch.cat([first.sequences, INPUT_IDS], 1)
        second = generate(model, input_ids=prompt, past_key_values=first.past_key_values)
        assert torch.equal(view, saved)
        return second

    model = create_model()
    expected = run_two_turns(model)
    assert_same_output(run_two_turns(mmaops.compile(model)), expected)


def test_changed_weights_and_adapters_are_seen(attention_calls):
    model = mmaops.compile(create_model())
    generate(model)
    model.model.layers[0].input_layernorm.weight.data *= 2
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    attention_calls.clear()
    actual = generate(adapted)
    assert attention_calls
    del model.generate
    assert_same_output(actual, generate(adapted))


def test_a_hook_runs_at_every_step(caplog):
    model, calls = mmaops.compile(create_model()), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(None))
    with caplog.at_level(logging.INFO, "torch_mmaops.compile"):
        generate(model)
    assert len(calls) == NEW_TOKENS
    assert "a module in it has a hook" in caplog.text


class Counting(torch.nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return x * self.count


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Untraced(torch.nn.Module):
    """Like a C++ extension, which a trace does not see."""

    def __init__(self, fills_output):
        super().__init__()
        self.fills_output = fills_output

    def forward(self, x):
        out = torch.empty_like(x) if self.fills_output else None
        with torch._C.DisableTorchFunction():
            return torch.sin(x, out=out)


@pytest.mark.parametrize(
    "mlp",
    [Counting(), Branching(), Untraced(False), Untraced(True)],
    ids=lambda x: type(x).__name__,
)
def test_a_layer_that_a_replay_would_change_runs_its_own_forward(mlp, attention_calls):
    model = create_model()
    model.model.layers[0].mlp = mlp
    expected = generate(copy.deepcopy(model))
    assert_same_output(generate(mmaops.compile(model)), expected)
    assert len(attention_calls) == NEW_TOKENS - 2


def test_a_forward_that_torch_compiled_stays_one_graph():
    model = create_model()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert_generates_as_before(model, count=3, cache_implementation="static")


def test_hidden_states_are_still_returned():
    model = create_model()
    expected = generate(model, output_hidden_states=True).hidden_states[-1]
    actual = generate(mmaops.compile(model), output_hidden_states=True).hidden_states[-1]
    assert_close(torch.stack(actual), torch.stack(expected), quantized=True)


def test_copies_and_threads_generate_independently():
    model = create_model()
    expected = generate(model)
    mmaops.compile(model)
    models = [model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with ThreadPoolExecutor(len(models)) as pool:
        for actual in pool.map(generate, models):
            assert_same_output(actual, expected)
    assert models[2].generate.model is models[2]
    assert not any("forward" in vars(layer) for layer in model.model.layers)


def test_a_module_without_generate_is_rejected():
    with pytest.raises(TypeError, match="model must be a module with `generate`, got Linear"):
        mmaops.compile(torch.nn.Linear(2, 2))
