"""The variants of each safetensors format but GPTQ and AWQ, from reference packers."""

import json
import re
from functools import partial

import pytest
import torch
from tiny_models import (
    LAYER,
    Checkpoint,
    assert_loads,
    assert_reloads,
    create_tiny_model,
    pack_words,
    update_json,
)

import torch_mmaops as mmaops
from torch_mmaops.weights.elements import ELEMENTS

E4M3 = torch.float8_e4m3fn
E2M1_VALUES = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
PER_TENSOR, PER_CHANNEL = (1024, 1024), (1, 1024)  # As blocks: no layer is this large.


def expand_blocks(parameters, block, n, k):
    return parameters.float()[torch.arange(n) // block[0]][:, torch.arange(k) // block[1]]


def create_scales(n, k, block, dtype):
    """Returns one scale for each block, and their [n, k] values."""
    shape = -(-n // block[0]), -(-k // block[1])
    if dtype == torch.uint8:
        exponents = torch.randint(118, 122, shape, dtype=dtype)
        return exponents, expand_blocks(2.0 ** (exponents - 127.0), block, n, k)
    scales = ((1 + torch.rand(shape)) / (1 if dtype == E4M3 else 128)).to(dtype)
    return scales, expand_blocks(scales, block, n, k)


def pack_fp8(n, k, block, suffix="weight_scale", dtype=torch.float32, reshape=torch.clone):
    codes, (scales, factors) = (2 * torch.randn(n, k)).to(E4M3), create_scales(n, k, block, dtype)
    tensors = {"weight": codes, suffix: reshape(scales), "input_scale": torch.ones(())}
    return codes.float() * factors, tensors


def pack_fp4(n, k, suffix="weight", **global_scale):
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    block, dtype = ((1, 16), E4M3) if global_scale else ((1, 32), torch.uint8)
    scales, factors = create_scales(n, k, block, dtype)
    tensors = {suffix: codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    tensors |= {key: torch.tensor(value) for key, value in global_scale.items()}
    multiplier = tensors.get("weight_scale_2", 1) / tensors.get("weight_global_scale", 1)
    return E2M1_VALUES[codes.long()] * factors * multiplier, tensors


def create_integers(n, k, block, bits, signed=True):
    """Returns the values, and the codes, scales and zero points that give them."""
    low = -(2 ** (bits - 1)) if signed else 0
    scales, factors = create_scales(n, k, block, torch.float16)
    codes, zeros = (torch.randint(low, low + 2**bits, shape) for shape in ((n, k), scales.shape))
    values = (codes - expand_blocks(zeros, block, n, k)) * factors / 2 ** (bits - 2)
    return values, codes, scales / 2 ** (bits - 2), zeros


def pack_int8(n, k, block, bits=8):
    values, codes, scales, zeros = create_integers(n, k, block, bits)
    tensors = {"weight": codes.char(), "weight_scale": scales, "weight_zero_point": zeros.char()}
    return values, tensors


def pack_nibbles(fields, interleaved):
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[1] % 8)).unflatten(1, (-1, 8))
    return pack_words(
        fields[..., [0, 2, 4, 6, 1, 3, 5, 7] if interleaved else ...].flatten(1), 4, 1
    )


def pack_quark(n, k, block, dtype, interleaved=True):
    values, codes, scales, zeros = create_integers(n, k, block, int(dtype[-1]), dtype[0] == "i")
    pack = partial(pack_nibbles, interleaved=interleaved)
    if dtype[-1] == "8":
        pack = partial(torch.Tensor.to, dtype=getattr(torch, dtype))
    return values, {
        "weight": pack(codes if block[1] > k else codes.t()),
        "weight_scale": scales.t().squeeze(0),
        "weight_zero_point": pack(zeros.t()).squeeze(0),
    }


def pack_gptq_layout(n, k, bits, zero_point_offset):
    values, codes, scales, zeros = create_integers(n, k, (1, 32), bits, signed=False)
    values -= zero_point_offset * expand_blocks(scales, (1, 32), n, k)
    tensors = {"qweight": pack_words(codes.t(), bits, 0), "qzeros": pack_words(zeros.t(), bits, 1)}
    return values, tensors | {"scales": scales.t()}


def pack_awq_layout(n, k, signed=False):
    values, tensors = pack_quark(n, k, (1, 32), "int4" if signed else "uint4")
    return values, dict(zip(("qweight", "scales", "qzeros"), tensors.values(), strict=True))


def pack_bitsandbytes(n, k, quant_type, block_size, nested=False, storage=torch.uint8):
    table = torch.tensor(ELEMENTS["nf4" if quant_type == "nf4" else "bnb_fp4"].lookup_table)
    codes, block_count = torch.randint(16, (n * k,), dtype=torch.uint8), -(-n * k // block_size)
    scales, state = torch.rand(block_count) / 16, {"shape": [n, k], "blocksize": block_size}
    tensors = {"absmax": scales, "quant_map": table}
    if nested:
        indices, factors = (
            torch.randint(256, (block_count,)),
            torch.rand(-(-block_count // 256)) / 16,
        )
        nested_table = torch.linspace(-1, 1, 256) ** 3
        scales = nested_table[indices] * factors[torch.arange(block_count) // 256] + 0.03
        tensors |= {
            "absmax": indices.byte(),
            "nested_absmax": factors,
            "nested_quant_map": nested_table,
        }
        state |= {"nested_blocksize": 256, "nested_offset": 0.03}
    state_bytes = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    tensors[f"quant_state.bitsandbytes__{quant_type}"] = state_bytes
    values = table[codes.long()] * scales[torch.arange(n * k) // block_size]
    packed = (codes[::2] << 4 | codes[1::2]).view(storage).unsqueeze(1)
    return values.view(n, k), {"weight": packed} | {
        f"weight.{key}": x for key, x in tensors.items()
    }


def describe_compressed_tensors(format_name, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": {"num_bits": 8}}
    settings = {"format": format_name, "config_groups": {"g": group}, "kv_cache_scheme": weights}
    return "compressed-tensors", settings


def describe_quark(dtype, qscheme, pack_method="reorder", **weight):
    weight = {"dtype": dtype, "qscheme": qscheme, "ch_axis": -1 if weight else 0, **weight}
    weight["symmetric"] = "int" not in dtype
    return "quark", {
        "layer_quant_config": {"*_proj": {"weight": weight}},
        "export": {"pack_method": pack_method},
    }


QUARK_NVFP4 = [
    {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "ch_axis": -1},
    {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True},
]
# Each is the quant_method and other settings, and a function from n and k to values and tensors.
VARIANTS = {
    "fp8 partial blocks": (
        ("fp8", {"weight_block_size": [128, 64]}),
        partial(pack_fp8, block=(128, 64), suffix="weight_scale_inv"),
    ),
    "fp8 e8m0 blocks": (
        ("fp8", {"scale_fmt": "ue8m0"}),
        partial(pack_fp8, block=(128, 128), suffix="weight_scale_inv", dtype=torch.uint8),
    ),
    "fp8 tensor": (("fp8", {}), partial(pack_fp8, block=PER_TENSOR, reshape=torch.squeeze)),
    "compressed-tensors fp8 tensor": (
        describe_compressed_tensors("naive-quantized", type="float"),
        partial(pack_fp8, block=PER_TENSOR, dtype=torch.bfloat16, reshape=torch.flatten),
    ),
    "compressed-tensors fp8 blocks": (
        describe_compressed_tensors(
            "float-quantized", type="float", strategy="block", block_structure=[64, 64]
        ),
        partial(pack_fp8, block=(64, 64)),
    ),
    "compressed-tensors mxfp8": (
        describe_compressed_tensors("mxfp8-quantized", type="float", group_size=32),
        partial(pack_fp8, block=(1, 32), dtype=torch.uint8),
    ),
    "compressed-tensors int8 tensor": (
        describe_compressed_tensors("int-quantized", symmetric=False),
        partial(pack_int8, block=PER_TENSOR),
    ),
    "compressed-tensors unpacked int4": (
        describe_compressed_tensors("int-quantized", num_bits=4, group_size=32, symmetric=False),
        partial(pack_int8, block=(1, 32), bits=4),
    ),
    "compressed-tensors nvfp4": (
        describe_compressed_tensors(
            "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
        ),
        partial(pack_fp4, suffix="weight_packed", weight_global_scale=[123.4]),
    ),
    "compressed-tensors mxfp4": (
        describe_compressed_tensors(
            "mxfp4-pack-quantized", type="float", num_bits=4, group_size=32
        ),
        partial(pack_fp4, suffix="weight_packed"),
    ),
    "modelopt fp8": (
        ("modelopt", {"quant_algo": "FP8"}),
        partial(pack_fp8, block=PER_TENSOR, reshape=torch.squeeze),
    ),
    "modelopt fp8 blocks": (
        ("modelopt", {"quant_algo": "FP8_PB_WO", "group_size": 64}),
        partial(pack_fp8, block=(64, 64), reshape=lambda x: x[:, None, :, None]),
    ),
    # No float32 has this reciprocal, so compressed-tensors cannot store it.
    "modelopt nvfp4": (
        ("modelopt", {"quant_algo": "NVFP4"}),
        partial(pack_fp4, weight_scale_2=0.0075),
    ),
    "quark fp8 channel": (
        describe_quark("fp8_e4m3", "per_channel"),
        partial(pack_fp8, block=PER_CHANNEL, reshape=torch.flatten),
    ),
    "quark nvfp4": (
        ("quark", {"global_quant_config": {"weight": QUARK_NVFP4}}),
        partial(pack_fp4, weight_scale_2=0.01),
    ),
    "quark uint4 in order": (
        describe_quark("uint4", "per_group", "order", group_size=32),
        partial(pack_quark, block=(1, 32), dtype="uint4", interleaved=False),
    ),
    "quark int4 channel": (
        describe_quark("int4", "per_channel"),
        partial(pack_quark, block=PER_CHANNEL, dtype="int4"),
    ),
    "quark int8 tensor": (
        describe_quark("int8", "per_tensor"),
        partial(pack_quark, block=PER_TENSOR, dtype="int8"),
    ),
    "quark signed awq": (
        ("awq", {"group_size": 32, "zero_point": False, "pack_method": "reorder"}),
        partial(pack_awq_layout, signed=True),
    ),
    "auto-round int3": (
        ("auto-round", {"bits": 3, "group_size": 32, "packing_format": "auto_round"}),
        partial(pack_gptq_layout, bits=3, zero_point_offset=0),
    ),
    "auto-round awq": (
        ("auto-round", {"bits": 4, "group_size": 32, "packing_format": "auto_round:auto_awq"}),
        pack_awq_layout,
    ),
    "nf4 nested, blocks across rows": (
        ("bitsandbytes", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        partial(pack_bitsandbytes, quant_type="nf4", block_size=64, nested=True),
    ),
    "fp4 stored as bfloat16": (
        ("bitsandbytes", {"load_in_4bit": True}),
        partial(pack_bitsandbytes, quant_type="fp4", block_size=128, storage=torch.bfloat16),
    ),
}


def create_checkpoint(description, pack_layer):
    checkpoint = Checkpoint(description[0])
    checkpoint.settings |= description[1]
    for name in checkpoint.layers:
        checkpoint.store_layer(name, *pack_layer(*checkpoint.get_weight(name).shape))
    return checkpoint


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_loads_and_saves_exactly(tmp_path, variant):
    checkpoint = create_checkpoint(*VARIANTS[variant])
    assert_reloads(assert_loads(checkpoint, checkpoint.write(tmp_path)), tmp_path)


@pytest.mark.parametrize(
    "variant",
    [
        "fp8 e8m0 blocks",
        "compressed-tensors nvfp4",
        "quark int4 channel",
        "nf4 nested, blocks across rows",
    ],
)
def test_error_names_file_and_tensor_that_is_missing_misshapen_or_nan(tmp_path, variant):
    checkpoint = create_checkpoint(*VARIANTS[variant])
    intact = checkpoint.tensors
    for key in [key for key in intact if key.startswith(LAYER) and "input_scale" not in key]:
        tensor, pattern = intact[key], rf"{re.escape(key)} in .*model\.safetensors"
        damaged_tensors = [torch.cat([tensor, tensor])]
        if tensor.is_floating_point():
            damaged_tensors.append(torch.full_like(tensor, torch.nan))
        elif variant.startswith("fp8"):
            damaged_tensors.append(torch.full_like(tensor, 255))
        for damaged in damaged_tensors:
            checkpoint.tensors = intact | {key: damaged}
            with pytest.raises(ValueError, match=pattern):
                mmaops.from_pretrained(checkpoint.write(tmp_path))
        checkpoint.tensors = {name: x for name, x in intact.items() if name != key}
        with pytest.raises(ValueError, match=LAYER):
            mmaops.from_pretrained(checkpoint.write(tmp_path))


def test_auto_round_mixes_widths_by_name_and_pattern(tmp_path):
    extra_config = {r"layers\.1\.mlp": {"bits": 2}, LAYER: {"bits": 8}, "lm_head": {"bits": 16}}
    description = "auto-round", {"bits": 4, "group_size": 32, "extra_config": extra_config}
    checkpoint = create_checkpoint(
        description, partial(pack_gptq_layout, bits=4, zero_point_offset=1)
    )
    for name in filter(re.compile(r".*1\.mlp").match, checkpoint.layers):
        n, k = checkpoint.get_weight(name).shape
        checkpoint.store_layer(name, *pack_gptq_layout(n, k, 8 if name == LAYER else 2, 1))
    assert_loads(checkpoint, checkpoint.write(tmp_path))


def test_modelopt_mixes_algorithms_in_its_own_file(tmp_path):
    checkpoint = create_checkpoint(*VARIANTS["modelopt fp8"])
    checkpoint.store_layer(LAYER, *pack_fp4(96, 160, weight_scale_2=2**-7))
    checkpoint.tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    checkpoint.settings = None
    layers = {x: {"quant_algo": "NVFP4" if x == LAYER else "FP8"} for x in checkpoint.layers}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    update_json(tmp_path / "hf_quant_config.json", quantization=settings)
    assert_reloads(assert_loads(checkpoint, checkpoint.write(tmp_path)), tmp_path)


def test_compressed_tensors_embedding_stays_quantized_and_tied(tmp_path):
    checkpoint = Checkpoint("compressed-tensors", create_tiny_model(tie_word_embeddings=True))
    checkpoint.settings["config_groups"]["group_0"]["targets"].append("Embedding")
    checkpoint.quantize_layer("model.embed_tokens")
    checkpoint.layers += ["model.embed_tokens", "lm_head"]
    model = assert_loads(checkpoint, checkpoint.write(tmp_path))
    for x in (model, assert_reloads(model, tmp_path)):
        assert x.lm_head.weight is x.model.embed_tokens.weight
