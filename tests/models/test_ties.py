"""A packed head follows the embedding that it is tied to."""

import copy
import pickle

import pytest
import torch
from reference import assert_close
from tiny_models import compute_logits, create_tiny_model
from torch import nn

import torch_mmaops as mmaops
from torch_mmaops.weights.write_detector import Fingerprint

EMBEDDING_KEY = "model.embed_tokens.weight"


def assign_and_tie(model, values):
    model.set_input_embeddings(nn.Embedding.from_pretrained(values))
    model.tie_weights()


WRITES = {
    "load": lambda model, x: model.load_state_dict({EMBEDDING_KEY: x}, strict=False),
    "copy": lambda model, x: model.get_parameter(EMBEDDING_KEY).detach().copy_(x),
    "one row of data": lambda model, x: model.get_parameter(EMBEDDING_KEY).data[7].copy_(x[7]),
    "assign data": lambda model, x: setattr(model.get_parameter(EMBEDDING_KEY), "data", x.clone()),
    "replace and tie": assign_and_tie,
}


def create_model(bits=4):
    model = create_tiny_model(num_hidden_layers=1, tie_word_embeddings=True)
    return mmaops.convert(model, bits, verbose=False)


def assert_head_equals_embedding(model, compiled=None):
    with torch.no_grad():
        hidden = model.model(torch.tensor([[1, 2]])).last_hidden_state
        actual = (model if compiled is None else compiled)(torch.tensor([[1, 2]])).logits
        assert_close(actual, hidden @ model.get_parameter(EMBEDDING_KEY).t(), quantized=True)


@pytest.mark.parametrize("bits", [4, None])
@pytest.mark.parametrize("name", WRITES)
def test_head_follows_writes(name, bits):
    model = create_model(bits)
    for _ in range(2):
        WRITES[name](model, torch.randn(64, 96))
        assert_head_equals_embedding(model)


def load_memory_mapped(model, directory):
    create_tiny_model(num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(directory)
    return mmaops.from_pretrained(directory, bits=4, verbose=False)


def load_into_meta_model(model, directory):
    with torch.device("meta"):
        empty = create_model()
    empty.load_state_dict(model.state_dict(), assign=True)
    empty.model.rotary_emb = model.model.rotary_emb
    empty.tie_weights()
    return empty


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, _: copy.deepcopy(model),
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: model.bfloat16().half().float(),
        lambda model, _: model.load_state_dict(create_model().state_dict()) and model,
        lambda model, _: model.get_parameter(EMBEDDING_KEY).data_ptr() and model,
        load_memory_mapped,
        load_into_meta_model,
    ],
    ids=["deepcopy", "pickle", "cast", "load all", "data_ptr", "from_pretrained", "meta"],
)
def test_head_stays_quantized_and_tied(transform, tmp_path):
    model = transform(create_model(), tmp_path)
    model.tie_weights()
    compute_logits(model)
    assert model.lm_head.weight.bits == 8
    WRITES["one row of data"](model, torch.randn(64, 96))
    assert_head_equals_embedding(model)


def test_write_before_a_cast_is_detected():
    model = create_model()
    WRITES["one row of data"](model, torch.randn(64, 96))
    assert_head_equals_embedding(model.bfloat16().float())


def test_reads_do_not_recompute_the_fingerprint():
    model = create_model()
    compute_logits(model.to("cpu"))
    model.model.embed_tokens.state_dict()
    assert not model.lm_head.weight.packed_storage.detector.may_have_changed()


def test_compiled_model_follows_writes():
    model = create_model()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(torch.tensor([[1, 2]]))
    for name in ("load", "assign data", "one row of data"):
        WRITES[name](model, torch.randn(64, 96))
        assert_head_equals_embedding(model, compiled)


def create_small_model(bits=4):
    model = nn.Sequential(nn.Embedding(64, 96), nn.Linear(96, 64, bias=False))
    model[1].weight = model[0].weight
    return mmaops.convert(model, bits, verbose=False)


def check_writes_are_followed(model, run_model):
    embedding, token_ids = model[0].weight, torch.tensor([1, 7])
    earlier_alias = embedding.data
    for write in (
        lambda: embedding.data[7].normal_(),
        lambda: earlier_alias[3].neg_(),
        lambda: embedding.detach().numpy()[5].fill(1),
    ):
        for _ in range(2):
            run_model(token_ids)
        write()
        assert_close(run_model(token_ids), embedding[token_ids] @ embedding.t(), quantized=True)


@torch.no_grad()
def test_writes_are_followed_under_inductor(monkeypatch):
    model = create_small_model()
    compiled = torch.compile(model, fullgraph=True)
    compiled(torch.tensor([1, 7]))
    with monkeypatch.context() as patch:
        patch.delattr(Fingerprint, "compute")  # A call that follows no write reads no embedding.
        compiled(torch.tensor([1, 7]))
        compiled(torch.tensor([1, 7]))
    assert model[1].weight.bits == 8
    check_writes_are_followed(model, compiled)
    torch.compile(lambda weight: weight.data.mul_(3), fullgraph=True)(model[0].weight)
    assert torch.equal(model[1].weight, model[0].weight)


@torch.no_grad()
def test_writes_are_followed_in_shared_memory():
    model = create_small_model().share_memory()
    model(torch.tensor([1]))
    assert model[1].weight.bits == 8
    check_writes_are_followed(model, model)
    assert mmaops.convert(model, verbose=False)[0].weight.is_shared()


@pytest.mark.parametrize("is_attribute", [True, False])
@pytest.mark.parametrize(
    "use_weight",
    [
        lambda x, weight: x @ torch.cat([weight.t(), weight.t()], 1),
        lambda x, weight: x @ weight.T + weight[3].sum(),
        lambda x, weight: nn.functional.linear(x, weight),
        lambda x, weight: mmaops.matmul(x[:, :64], weight),
    ],
)
def test_compiled_gradient_includes_a_directly_read_head(use_weight, is_attribute):
    torch.compiler.reset()
    model, token_ids = create_small_model(None), torch.tensor([1, 7])
    embedding = model[0].weight

    def compute_loss(weight):
        weight = model[1].weight if weight is None else weight
        return use_weight(model[0](token_ids), weight).square().sum()

    compiled = torch.compile(compute_loss, fullgraph=is_attribute, backend="aot_eager")
    (actual,) = torch.autograd.grad(compiled(None if is_attribute else model[1].weight), embedding)
    assert_close(actual, *torch.autograd.grad(compute_loss(embedding), embedding))


def test_written_head_keeps_its_values_and_the_embedding_its_own():
    model, values = create_model(None), torch.randn(64, 96)
    embedding = model.get_parameter(EMBEDDING_KEY).detach().clone()
    model.lm_head.weight.data.copy_(values)
    hidden = torch.randn(2, 96)
    assert_close(model.lm_head(hidden), hidden @ values.t())
    assert torch.equal(model.get_parameter(EMBEDDING_KEY), embedding)


def test_resized_model_is_tied_and_reloads(tmp_path):
    model = create_model()
    model.resize_token_embeddings(64)
    assert model.lm_head.weight.bits == 8 and model.lm_head.weight.tied_parameter is not None
    for size in (72, 48):
        model.resize_token_embeddings(size)
        assert model.lm_head.weight is model.get_parameter(EMBEDDING_KEY)
        assert len(model.lm_head.weight) == model.config.vocab_size == size
    model.save_pretrained(tmp_path)
    assert_head_equals_embedding(mmaops.from_pretrained(tmp_path))


def test_sizes_count_packed_bytes_and_a_tied_head_once():
    dense, model = create_tiny_model(num_hidden_layers=1, tie_word_embeddings=True), create_model()
    for exclude_embeddings in (False, True):
        counts = {x.num_parameters(exclude_embeddings=exclude_embeddings) for x in (dense, model)}
        assert len(counts) == 1
    assert create_model(None).num_parameters(True) == dense.num_parameters(True)
    assert model.get_memory_footprint(return_buffers=False) == model.mmaops_summary.bytes_after


def test_tie_weights_follows_the_config():
    model = create_model()
    head = model.lm_head = nn.Linear(96, 64, bias=False)
    model.config.tie_word_embeddings = False
    model.tie_weights()
    assert head.weight is not model.get_parameter(EMBEDDING_KEY)


def test_head_that_shares_only_its_data_follows_writes():
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8))
    model[1].weight.data = model[0].weight.data
    mmaops.convert(model, verbose=False)[0].weight.data.normal_()
    assert torch.equal(model[1].weight, model[0].weight)
