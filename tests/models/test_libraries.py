"""Converted models in accelerate, diffusers, sentence-transformers and the hub's mixin."""

import copy

import accelerate
import huggingface_hub
import pytest
import torch
import transformers
from reference import assert_close
from tiny_models import compute_logits, convert_with_reference, create_tiny_model, save_chat_model
from torch import nn

import torch_mmaops as mmaops

OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, "cpu"),
    "cpu, by block": lambda model, _: accelerate.cpu_offload(
        model, "cpu", preload_module_classes=["LlamaDecoderLayer"]
    ),
    "disk": lambda model, directory: accelerate.disk_offload(model, directory, "cpu"),
    "dispatch": lambda model, directory: accelerate.dispatch_model(
        model, {"model": "disk", "lm_head": "cpu"}, offload_dir=directory
    ),
}


def count_packed_layers(model):
    return sum(isinstance(module, mmaops.Linear) for module in model.modules())


@pytest.mark.parametrize("bits", [4, None])
@pytest.mark.parametrize("name", OFFLOADS)
def test_offloaded_model_gives_the_same_logits(tmp_path, name, bits):
    model = create_tiny_model(num_hidden_layers=1, tie_word_embeddings=True)
    expected = compute_logits(mmaops.convert(model, bits, verbose=False))
    OFFLOADS[name](model, tmp_path)
    for _ in range(2):
        assert_close(compute_logits(model), expected, quantized=True)
        assert model.model.layers[0].mlp.up_proj.weight.is_meta
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_close(compute_logits(model), expected, quantized=True)


def test_offloading_tells_shared_weights_from_others(tmp_path):
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), torch.randn(32)
    model[2].weight = model[0].weight
    expected = mmaops.convert(model, verbose=False)(x)
    accelerate.dispatch_model(model, {"0": "disk", "1": "disk", "2": "cpu"}, offload_dir=tmp_path)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("bits", [4, None])
def test_distributed_data_parallel_keeps_weights_packed(tmp_path, bits):
    model, x = mmaops.convert(nn.Sequential(nn.Linear(64, 8)), bits), torch.randn(3, 64)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model)(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert model[0].weight.bits == bits and torch.equal(model[0].bias.grad, torch.full((8,), 3.0))
    if bits is None:
        assert_close(model[0].weight.grad, x.sum(0).expand(8, 64))


class HubModel(nn.Sequential, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__(nn.Linear(64, 8))


class UnknownLibraryModel(nn.Sequential):
    def __init__(self):
        super().__init__(transformers.pytorch_utils.Conv1D(8, 64))

    def save_pretrained(self, directory):
        torch.save(self.state_dict(), directory / "model.pt")

    @classmethod
    def from_pretrained(cls, directory):
        model = cls()
        model.load_state_dict(torch.load(directory / "model.pt"), strict=False)
        return model


@pytest.mark.parametrize("model_class", [HubModel, UnknownLibraryModel])
def test_save_pretrained_of_any_class_round_trips(tmp_path, model_class):
    model, x = mmaops.convert(model_class(), verbose=False), torch.randn(3, 64)
    layer = model[0]
    model.save_pretrained(tmp_path)
    assert model[0] is layer
    assert_close(model_class.from_pretrained(tmp_path)(x), model(x), quantized=True)


def test_save_rejects_a_quantized_layer_that_would_load_tied(tmp_path):
    model = HubModel().append(nn.Embedding(8, 64))
    model[0].weight = model[1].weight
    with pytest.raises(ValueError, match="head_bits=None"):
        mmaops.convert(model, verbose=False).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_failed_save_restores_the_packed_layers(tmp_path):
    model = mmaops.convert(UnknownLibraryModel(), verbose=False)
    with pytest.raises(RuntimeError, match="does not exist"):
        model.save_pretrained(tmp_path / "missing")
    assert count_packed_layers(model) == 1


@torch.no_grad()
def test_diffusers_pipeline_with_a_converted_block_round_trips(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        block_out_channels=(32,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
    ).eval()
    dense_bytes = unet.get_memory_footprint()
    summary = mmaops.convert(unet.mid_block, verbose=False).mmaops_summary
    assert unet.get_memory_footprint() == dense_bytes - summary.bytes_saved
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    unet.save_pretrained(tmp_path / "alone")
    assert count_packed_layers(unet)
    x = torch.randn(1, 3, 4, 4)
    for name in ("unet", "alone"):
        loaded = diffusers.UNet2DModel.from_pretrained(tmp_path / name)
        assert_close(loaded(x, 3).sample, unet(x, 3).sample, quantized=True)


@torch.no_grad()
def test_diffusers_fuses_qkv_projections():
    processors = pytest.importorskip("diffusers.models.attention_processor")
    model, reference = convert_with_reference(processors.Attention(64, heads=2, dim_head=32))
    model.fuse_projections()
    model.set_processor(processors.FusedAttnProcessor2_0())
    x = torch.randn(1, 5, 64)
    assert_close(model(x), reference(x), quantized=True)


def test_sentence_transformer_round_trips(tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    save_chat_model(tmp_path)
    model = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")
    model.tokenizer.pad_token = "@"
    model.append(pytest.importorskip("sentence_transformers.base.modules").Dense(192, 32))
    expected = mmaops.convert(model, verbose=False).encode("hello", convert_to_tensor=True)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    loaded = sentence_transformers.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert_close(loaded.encode("hello", convert_to_tensor=True), expected, quantized=True)
    assert torch.equal(copy.deepcopy(model).encode("hello", convert_to_tensor=True), expected)
