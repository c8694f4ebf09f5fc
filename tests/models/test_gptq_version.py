"""A GPTQ checkpoint's version is decided by its data, or rejected where they are ambiguous."""

import pytest
import torch
from tiny_models import Checkpoint, assert_loads, create_tiny_model

import torch_mmaops as mmaops

FORMATS = {1: "gptq", 2: "gptq_v2"}


def create_checkpoint(bits, get_version, stated_version, model=None, mean_steps=0.0):
    """Quantizes Gaussian weights to each group's range, as GPTQ's quantizers do."""
    checkpoint = Checkpoint("gptq", model, bits=bits)
    checkpoint.settings["checkpoint_format"] = FORMATS[stated_version]
    for name in checkpoint.layers:
        groups = torch.randn_like(checkpoint.get_weight(name)).unflatten(1, (-1, 32)) / 200
        scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half()
        steps = groups / scales[..., None] + mean_steps
        zeros = (-steps.amin(2)).round().clamp(1, 2**bits - 1)
        codes = (steps + zeros[..., None]).round().clamp(0, 2**bits - 1)
        values = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        g_idx = torch.arange(values.shape[1]) // 32
        tensors = checkpoint.pack_tensors(
            codes.flatten(1), scales, zeros, g_idx, bits, get_version(name)
        )
        checkpoint.store_layer(name, values, tensors)
    return checkpoint


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.filterwarnings("error:.*checkpoint_format")
def test_data_confirm_or_correct_the_stated_version(tmp_path, bits, version):
    # An 8-bit step is so small that only a larger model determines its mean weight.
    model = create_tiny_model(intermediate_size=2048 if bits == 8 else 160)
    checkpoint = create_checkpoint(bits, lambda name: version, version, model)
    assert_loads(checkpoint, checkpoint.write(tmp_path))
    checkpoint.settings["checkpoint_format"] = FORMATS[3 - version]
    with pytest.warns(UserWarning, match=f"checkpoint_format='{FORMATS[version]}'"):
        assert_loads(checkpoint, checkpoint.write(tmp_path))


def test_symmetric_checkpoint_loads_with_either_stated_version(tmp_path):
    checkpoint = Checkpoint("gptq", symmetric=True)
    checkpoint.settings["checkpoint_format"] = "gptq_v2"
    assert_loads(checkpoint, checkpoint.write(tmp_path))


def test_rejects_layers_of_both_versions(tmp_path):
    checkpoint = create_checkpoint(4, lambda name: 1 if "down" in name else 2, stated_version=2)
    with pytest.raises(ValueError, match=r"checkpoint_format in .*config\.json"):
        mmaops.from_pretrained(checkpoint.write(tmp_path))


def test_caller_decides_what_the_data_do_not(tmp_path):
    checkpoint = create_checkpoint(4, lambda name: 2, stated_version=2, mean_steps=1.5)
    with pytest.raises(ValueError, match="pass checkpoint_format="):
        mmaops.from_pretrained(checkpoint.write(tmp_path))
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq"}')
    assert_loads(checkpoint, tmp_path, checkpoint_format="gptq_v2")


def test_own_checkpoint_is_not_corrected_for_its_mean_weight(tmp_path):
    checkpoint = create_checkpoint(4, lambda name: 2, stated_version=2, mean_steps=1.0)
    model = mmaops.from_pretrained(checkpoint.write(tmp_path), checkpoint_format="gptq_v2")
    layer = model.get_submodule(name := checkpoint.layers[0])
    codes, scales, zeros, *_ = layer.weight.unpack()
    g_idx = torch.arange(codes.shape[1]).flip(0) // 32  # Act-order is saved as GPTQ.
    weight = mmaops.pack_quantized(codes, scales, zeros, group_size=32, g_idx=g_idx)
    model.set_submodule(name, mmaops.Linear.from_weight(weight))
    checkpoint.get_weight(name).copy_(weight.dequantize(torch.float32))
    model.save_pretrained(tmp_path)
    assert_loads(checkpoint, tmp_path)
