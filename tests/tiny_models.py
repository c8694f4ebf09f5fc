"""Tiny random transformers models, and their checkpoints, packed by a reference implementation."""

import copy
import json

import safetensors.torch
import tokenizers
import torch
import transformers
from reference import assert_close, create_random_parts
from torch import nn

import torch_mmaops as mmaops
from torch_mmaops.integrations.experts import PackedExperts

INPUT_IDS = torch.tensor([[5, 17, 3, 60, 41, 8]])
ARCHITECTURES = {
    # 96 and 160 do not divide by 64 or 128.
    "llama": {"intermediate_size": 160, "num_key_value_heads": 1},
    "qwen2": {"intermediate_size": 160, "num_key_value_heads": 1},
    "gemma": {"intermediate_size": 160, "num_key_value_heads": 1, "head_dim": 32},
    "mixtral": {"intermediate_size": 64, "num_key_value_heads": 1, "num_local_experts": 2},
    "gpt_neox": {"intermediate_size": 160},
    "falcon": {},
    "gpt2": {},
}
LAYER = "model.layers.1.mlp.down_proj"


def create_tiny_model(architecture="llama", **changes):
    sizes = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3, "vocab_size": 64}
    token_ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        architecture, **sizes | token_ids | ARCHITECTURES.get(architecture, {}) | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def compute_logits(model):
    return model(INPUT_IDS).logits


def pack_words(fields, bits, dim):
    """Packs a matrix along `dim` into one bit stream, first field lowest."""
    stream = (fields.long().movedim(dim, 1)[..., None] >> torch.arange(bits) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 32))
    words = (stream.unflatten(1, (-1, 32)) << torch.arange(32)).sum(2)
    return words.movedim(1, dim).int().contiguous()


def _pack_gptq(codes, scales, zeros, g_idx, bits, version=1):
    words = pack_words(zeros.t(), bits, 1)
    if version == 1 and bits == 3:
        words = pack_words(zeros.t().long() - 1, bits, 1)
    elif version == 1:
        words -= pack_words(torch.ones(1, 32), bits, 1)[0, 0]
    return {
        "qweight": pack_words(codes.t(), bits, 0),
        "qzeros": words,
        "scales": scales.t(),
        "g_idx": g_idx.int(),
    }


def _pack_awq(codes, scales, zeros, g_idx, bits):
    order = [8 * c + i for c in range(len(codes) // 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    return {
        "qweight": pack_words(codes[order].t(), 4, 1),
        "qzeros": pack_words(zeros[order].t(), 4, 1),
        "scales": scales.t(),
    }


def _pack_compressed_tensors(codes, scales, zeros, g_idx, bits):
    tensors = {
        "weight_packed": pack_words(codes, bits, 1),
        "weight_zero_point": pack_words(zeros, bits, 0),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape),
    }
    return tensors if (g_idx.diff() >= 0).all() else {**tensors, "weight_g_idx": g_idx.int()}


_PACKERS = {"gptq": _pack_gptq, "awq": _pack_awq, "compressed-tensors": _pack_compressed_tensors}


class Checkpoint:
    """A quantized checkpoint to edit and write. `model` is dense, and has the same values."""

    def __init__(
        self, method, model=None, *, bits=4, group_size=32, symmetric=False, act_order=False
    ):
        self.model = model or create_tiny_model()
        self.pack_tensors = _PACKERS.get(method)
        self.tensors = dict(self.model.state_dict())
        if self.model.config.tie_word_embeddings:
            del self.tensors["lm_head.weight"]
        self.layers = [
            name
            for name, module in self.model.named_modules()
            if type(module).__name__.endswith(("Linear", "Conv1D")) and name != "lm_head"
        ]
        self.settings = {"quant_method": method}
        if method not in _PACKERS:  # The test calls `store_layer`, and completes the settings.
            return
        for name in self.layers:
            self.quantize_layer(name, bits, group_size, symmetric, act_order)
        self.weight_settings = {
            "num_bits": bits,
            "strategy": "channel" if group_size == -1 else "group",
            "group_size": group_size,
            "symmetric": symmetric,
            "actorder": "group" if act_order else None,
        }
        self.settings |= {
            "gptq": {
                "bits": bits,
                "group_size": group_size,
                "sym": symmetric,
                "desc_act": act_order,
            },
            "awq": {"bits": bits, "group_size": group_size, "version": "gemm", "zero_point": True},
            "compressed-tensors": {
                "format": "pack-quantized",
                "config_groups": {
                    "group_0": {"targets": ["Linear"], "weights": self.weight_settings}
                },
                "ignore": ["lm_head"],
            },
        }[method]

    def quantize_layer(self, name, *args, **kwargs):
        self.store_layer(name, *self.create_layer(*self.get_weight(name).shape, *args, **kwargs))

    def create_layer(
        self, n, k, bits=4, group_size=32, symmetric=False, act_order=False, **arguments
    ):
        """Returns random values, and the tensors that store them."""
        parts = create_random_parts(n, k, bits, group_size)
        scales = parts["scales"] * 0.1 * torch.randn(parts["scales"].shape).sign().half()
        zeros = torch.full_like(parts["zeros"], 2 ** (bits - 1)) if symmetric else parts["zeros"]
        g_idx = (torch.randperm(k) if act_order else torch.arange(k)) // (
            k if group_size == -1 else group_size
        )
        values = (parts["codes"].float() - zeros[:, g_idx]) * scales[:, g_idx]
        return values, self.pack_tensors(parts["codes"], scales, zeros, g_idx, bits, **arguments)

    def get_weight(self, name):
        """Returns the dense model's weight as [n, k]."""
        layer = self.model.get_submodule(name)
        return layer.weight.data.t() if type(layer).__name__ == "Conv1D" else layer.weight.data

    def store_layer(self, name, values, tensors):
        """Replaces a layer's stored weight with `tensors`, which represent `values`."""
        self.get_weight(name).copy_(values)
        self.remove_weight(name)
        self.tensors.update({f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()})

    def remove_weight(self, name):
        for key in [key for key in self.tensors if key.rpartition(".")[0] == name]:
            if not key.endswith(".bias"):
                del self.tensors[key]

    def write(self, directory, file="model.safetensors", shard_count=1):
        config = json.loads(self.model.config.to_json_string()) | {"dtype": "float32"}
        if self.settings:
            config["quantization_config"] = self.settings
        (directory / "config.json").write_text(json.dumps(config))
        weight_map = {
            key: file if shard_count == 1 else f"{index % shard_count}-{file}"
            for index, key in enumerate(self.tensors)
        }
        save = torch.save if file.endswith(".bin") else safetensors.torch.save_file
        for shard in set(weight_map.values()):
            part = {
                key: x.contiguous() for key, x in self.tensors.items() if weight_map[key] == shard
            }
            save(part, directory / shard)
        if shard_count > 1:
            (directory / f"{file}.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return directory


def assert_loads(checkpoint, directory, **kwargs):
    """Checks that each weight equals the checkpoint's, and is packed if it was quantized there."""
    model = mmaops.from_pretrained(directory, **kwargs)
    assert type(model) is type(checkpoint.model) and not model.training
    for name, expected in checkpoint.model.named_parameters(remove_duplicate=False):
        actual, owner = model.get_parameter(name), name.removesuffix(".weight")
        assert isinstance(actual, mmaops.PackedWeight) == (owner in checkpoint.layers), name
        if owner in checkpoint.layers:
            actual, expected = actual.dequantize(torch.float32), checkpoint.get_weight(owner)
        assert torch.equal(actual, expected), name
    assert_close(compute_logits(model), compute_logits(checkpoint.model), quantized=True)
    return model


def assert_reloads(model, directory, **arguments):
    model.save_pretrained(directory, **arguments)
    loaded = mmaops.from_pretrained(directory)
    for name, expected in model.named_parameters(remove_duplicate=False):
        actual = loaded.get_parameter(name)
        if isinstance(expected, mmaops.PackedWeight):
            assert actual.bits == expected.bits
            actual, expected = actual.dequantize(torch.float64), expected.dequantize(torch.float64)
        assert torch.equal(actual, expected), name
    return loaded


def read_json(file):
    return json.loads(file.read_text())


def update_json(file, **changes):
    file.write_text(json.dumps((read_json(file) if file.exists() else {}) | changes))


def save_chat_model(directory):
    """A tiny Llama with a tokenizer of single letters."""
    vocabulary = {chr(code): index for index, code in enumerate(range(64, 128))}
    letter_tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="@"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letter_tokenizer)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(directory)
    create_tiny_model(hidden_size=192, intermediate_size=128, eos_token_id=None).save_pretrained(
        directory
    )


def convert_with_reference(model, **arguments):
    """Returns the converted model, and a dense copy with its dequantized weights."""
    reference = copy.deepcopy(model)
    mmaops.convert(model, **arguments)
    for name, layer in model.named_modules():
        if isinstance(layer, mmaops.Linear):
            dense, values = reference.get_submodule(name), layer.weight.dequantize()
            dense.weight = nn.Parameter(values if isinstance(dense, nn.Linear) else values.t())
        elif isinstance(layer, PackedExperts):
            for key, values in layer.get_dense_weights().items():
                reference.get_parameter(f"{name}.{key}").data = values
    return model, reference
