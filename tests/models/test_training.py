"""Full fine-tuning of an unquantized model, and peft on a quantized one."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from reference import MODEL_TOLERANCE, assert_close, compute_relative_error
from tiny_models import INPUT_IDS, compute_logits, convert_with_reference, create_tiny_model
from torch import nn

import torch_mmaops as mmaops


def create_models(architecture="llama", bits=4, **changes):
    model = create_tiny_model(architecture, num_hidden_layers=1, **changes)
    return convert_with_reference(model, bits=bits, verbose=False)


def assert_same_logits(actual, expected):
    error = compute_relative_error(compute_logits(actual), compute_logits(expected))
    assert error < MODEL_TOLERANCE[torch.float32]


def assert_trains_like(model, reference, labels=INPUT_IDS, optimizer_type=torch.optim.SGD):
    before, trained_names = compute_logits(reference), []
    for x in (model, reference):
        optimizer = optimizer_type([p for p in x.parameters() if p.requires_grad], lr=0.02)
        for _ in range(2):
            optimizer.zero_grad()
            x(INPUT_IDS, labels=labels).loss.backward()
            optimizer.step()
        trained_names.append({name for name, p in x.named_parameters() if p.grad is not None})
    assert trained_names[0] == trained_names[1]
    change = compute_relative_error(compute_logits(reference), before)
    assert change > 5 * MODEL_TOLERANCE[torch.float32]
    assert_same_logits(model, reference)


def add_adapter(model, config):
    torch.manual_seed(1)
    return peft.get_peft_model(model, copy.deepcopy(config)).eval()


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_unquantized_checkpoint_trains(tmp_path, architecture, is_tied):
    dense = create_tiny_model(architecture, num_hidden_layers=1, tie_word_embeddings=is_tied)
    dense.save_pretrained(tmp_path)
    model = mmaops.from_pretrained(tmp_path, verbose=False)
    assert_trains_like(model, dense)
    assert isinstance(model.lm_head.weight, mmaops.PackedWeight)


@pytest.mark.parametrize(
    "transform",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.half().float(),
        lambda x: torch.compile(x, fullgraph=True, backend="aot_eager"),
    ],
    ids=["deepcopy", "pickle", "cast", "compile"],
)
@pytest.mark.parametrize("arguments", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_unquantized_layer_trains_with_adamw(transform, arguments):
    dense, x = nn.Linear(32, 8).half().float(), torch.randn(4, 32)
    layer = transform(mmaops.Linear.from_linear(copy.deepcopy(dense), bits=None))
    for module in (layer, dense):
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.1, **arguments)
        for _ in range(2):
            optimizer.zero_grad()
            module(x).square().sum().backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
    assert_close(layer.weight.dequantize(), dense.weight)


def test_weight_that_a_parent_reads_gets_its_gradient():
    dense = nn.MultiheadAttention(32, 2)
    model, x = mmaops.convert(copy.deepcopy(dense), bits=None, verbose=False), torch.randn(3, 32)
    for module in (model, dense):
        (module(x, x, x)[0].sum() + module.out_proj.weight[1].norm()).backward()
    assert_close(model.out_proj.weight.grad, dense.out_proj.weight.grad)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x, w: x @ w.T,
        lambda x, w: torch.cat([w, w])[2:] @ x.t(),
        lambda x, w: mmaops.matmul(x, w.t()),
        lambda x, w: mmaops.linear(x, w),
        lambda x, w: nn.functional.linear(x, weight=w),
    ],
)
def test_gradient_of_a_tied_head_reaches_the_embedding(multiply):
    dense, x = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8)), torch.randn(3, 32)
    dense[1].weight = dense[0].weight
    model = mmaops.convert(copy.deepcopy(dense), bits=None, verbose=False)
    for module in (model, dense):
        multiply(x, module[1].weight).square().sum().backward()
    assert_close(model[0].weight.grad, dense[0].weight.grad)
    assert not multiply(x, model[1].weight.data).requires_grad


def test_unquantized_tied_model_compiles_and_exports():
    dense = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64))
    dense[1].weight = dense[0].weight
    model = mmaops.convert(copy.deepcopy(dense), bits=None, verbose=False)
    for module in (torch.compile(model, fullgraph=True, backend="aot_eager"), dense):
        module(INPUT_IDS).square().sum().backward()
    assert_close(model[0].weight.grad, dense[0].weight.grad)
    assert_close(torch.export.export(model, (INPUT_IDS,)).module()(INPUT_IDS), dense(INPUT_IDS))


def test_frozen_layer_stays_frozen_and_quantized_one_rejects_training():
    frozen = mmaops.convert(nn.Linear(32, 8).requires_grad_(False), bits=None, verbose=False)
    assert not frozen.weight.requires_grad
    with pytest.raises(ValueError, match="quantized, so it is frozen"):
        mmaops.Linear(32, 8, bias=False).requires_grad_()(torch.ones(32))


@pytest.mark.parametrize(
    "arguments",
    [
        {"use_dora": True, "init_lora_weights": False},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"modules_to_save": ["lm_head", "mlp"], "init_lora_weights": False},
    ],
    ids=str,
)
def test_lora_variant_trains_and_merges(arguments):
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], **arguments)
    model, reference = (add_adapter(x, config) for x in create_models())
    assert_trains_like(model, reference)
    merged = model.merge_and_unload()
    assert_same_logits(merged, reference)
    assert merged.model.layers[0].self_attn.k_proj.weight.bits == 4


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules="all-linear", init_lora_weights=False),
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False),
        peft.LoHaConfig(target_modules=["v_proj"], init_weights=False),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_merge_is_exact_and_reversible(config, safe_merge):
    base, reference = create_models()
    model = add_adapter(base, config)
    expected = copy.deepcopy(model)
    model.merge_adapter(safe_merge=safe_merge)
    assert_same_logits(model, expected)
    model.unmerge_adapter()
    assert_same_logits(model.unload(), reference)


@pytest.mark.parametrize(
    "arguments",
    [
        {"trainable_token_indices": [3, 17]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_adapted_embedding_reaches_the_tied_head(arguments):
    dense = create_tiny_model(num_hidden_layers=1, tie_word_embeddings=True)
    model = mmaops.convert(copy.deepcopy(dense), bits=None, verbose=False)
    config = peft.LoraConfig(target_modules=["v_proj"], **arguments)
    model, dense = (add_adapter(x, config) for x in (model, dense))
    assert_trains_like(model, dense)
    assert_same_logits(model.merge_and_unload(), dense)


def test_merged_model_saves_and_quantizes_again(tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    merged = add_adapter(create_models()[0], config).merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert_same_logits(mmaops.from_pretrained(tmp_path), merged)
    summary = mmaops.convert(merged, verbose=False).mmaops_summary
    assert summary.converted == ["model.layers.0.self_attn.v_proj"]


def test_adapter_with_a_saved_head_loads_into_dense_and_converted_models(tmp_path):
    base, reference = create_models()
    other = copy.deepcopy(base)
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"])
    model = add_adapter(base, config)
    model.get_base_model().lm_head.modules_to_save.default.weight.data.normal_()
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    for target in (other, reference):
        assert_same_logits(peft.PeftModel.from_pretrained(target, tmp_path), model)


def test_classifier_head_stays_dense_and_trains():
    config = create_tiny_model(num_hidden_layers=1, num_labels=3).config
    models = convert_with_reference(transformers.LlamaForSequenceClassification(config).eval())
    assert list(models[0].mmaops_summary.skipped) == ["score"]
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"])
    assert_trains_like(*(add_adapter(x, config) for x in models), labels=torch.tensor([2]))


def test_classifier_loads_a_state_dict_with_a_quantized_head():
    config = create_tiny_model(num_hidden_layers=1).config
    saved, model = (
        mmaops.convert(transformers.LlamaForSequenceClassification(config)) for _ in range(2)
    )
    saved.score = mmaops.Linear.from_linear(saved.score)
    model.load_state_dict(saved.state_dict())
    assert_same_logits(model, saved)


def test_prepare_for_kbit_training_enables_gradient_checkpointing():
    model, reference = (peft.prepare_model_for_kbit_training(x) for x in create_models())
    assert model.is_gradient_checkpointing and model.lm_head.weight.bits == 8
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    assert_trains_like(*(add_adapter(x, config).train() for x in (model, reference)))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "falcon"])
def test_dequantized_model_is_the_dense_one(tmp_path, architecture):
    model, reference = create_models(architecture, tie_word_embeddings=True)
    assert model.dequantize() is model
    model.tie_weights()
    assert list(map(type, model.modules())) == list(map(type, reference.modules()))
    assert_trains_like(model, reference)
    model.save_pretrained(tmp_path)
    assert_same_logits(type(model).from_pretrained(tmp_path), reference)


def test_model_loaded_by_transformers_dequantizes(tmp_path):
    dense = create_tiny_model(num_hidden_layers=1, tie_word_embeddings=True)
    dense.save_pretrained(tmp_path)
    model = type(dense).from_pretrained(tmp_path, quantization_config=mmaops.MmaopsConfig(None))
    model = model.dequantize(torch.bfloat16)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    torch.testing.assert_close(model.state_dict(), dense.bfloat16().state_dict(), rtol=0, atol=0)
    assert model.float().dtype == torch.float32


def test_trainer_trains_an_unquantized_model_under_autocast(tmp_path):
    dense = create_tiny_model(num_hidden_layers=1, tie_word_embeddings=True)
    dense.save_pretrained(tmp_path)
    model = type(dense).from_pretrained(tmp_path, quantization_config=mmaops.MmaopsConfig(None))
    arguments = transformers.TrainingArguments(
        tmp_path / "output", max_steps=2, learning_rate=0.01, bf16=True, use_cpu=True
    )
    samples = [{"input_ids": INPUT_IDS[0], "labels": INPUT_IDS[0]}]
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    saved = type(dense).from_pretrained(tmp_path / "output" / "checkpoint-2")
    torch.testing.assert_close(model.dequantize().state_dict(), saved.state_dict(), rtol=0, atol=0)
    for name, parameter in dense.named_parameters():
        assert not torch.equal(saved.get_parameter(name), parameter), name
