"""Saving over another model leaves the old one, the new one, or a directory that is rejected."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
from tiny_models import Checkpoint, assert_reloads, compute_logits, create_tiny_model, update_json

import torch_mmaops as mmaops


def list_filenames(directory):
    return sorted(file.name for file in directory.iterdir())


@pytest.mark.parametrize(
    ("old_file", "old_shard_count", "max_shard_size"),
    [
        ("model.safetensors", 1, "50KB"),
        ("model.safetensors", 3, "1GB"),
        ("pytorch_model.bin", 2, "50KB"),
        ("gptq_model-4bit-32g.safetensors", 1, "1GB"),
    ],
)
def test_saving_removes_every_file_of_the_old_model(
    tmp_path, old_file, old_shard_count, max_shard_size
):
    checkpoint, (old, fresh) = Checkpoint("gptq"), (tmp_path / "old", tmp_path / "fresh")
    for directory in (old, fresh):
        directory.mkdir()
        (directory / "tokenizer.json").write_text("{}")
    checkpoint.write(old, old_file, old_shard_count)
    update_json(old / "quantize_config.json", **checkpoint.settings)
    model = mmaops.from_pretrained(old)
    assert_reloads(model, old, max_shard_size=max_shard_size)
    model.save_pretrained(fresh, max_shard_size=max_shard_size)
    assert list_filenames(old) == list_filenames(fresh)


def test_no_intermediate_state_mixes_two_models(tmp_path, monkeypatch):
    directory, snapshots = tmp_path / "model", []
    old, new, stale = (mmaops.convert(create_tiny_model(rms_norm_eps=x)) for x in (1e-6, 1e-3, 1.0))
    old.save_pretrained(directory, max_shard_size="100KB")
    stale.save_pretrained(tmp_path / "stale")
    with (directory / "pytorch_model.bin").open("wb") as file:  # The index takes precedence.
        torch.save(safetensors.torch.load_file(tmp_path / "stale" / "model.safetensors"), file)

    def snapshot_before(function):
        def run(path, *args, **kwargs):
            if path.exists():
                snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
            return function(path, *args, **kwargs)

        return run

    with monkeypatch.context() as patches:
        for name in ("unlink", "replace"):
            patches.setattr(Path, name, snapshot_before(getattr(Path, name)))
        new.save_pretrained(directory, max_shard_size="100KB")

    def identify_model(snapshot):
        try:
            logits = compute_logits(mmaops.from_pretrained(snapshot))
        except ValueError:
            return None
        return next((x for x in (old, new) if compute_logits(x).equal(logits)), "a mix")

    assert list(dict.fromkeys(map(identify_model, [*snapshots, directory]))) == [old, None, new]
    assert_reloads(new, snapshots[0])  # Over what a killed save leaves.
    assert list_filenames(snapshots[0]) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]


def test_failed_write_leaves_the_directory_unchanged(tmp_path, monkeypatch):
    Checkpoint("gptq").write(tmp_path)
    contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", Mock(side_effect=OSError))
    with pytest.raises(OSError):
        mmaops.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == contents


def test_rejects_files_that_would_load_with_the_new_model(tmp_path):
    model = mmaops.convert(create_tiny_model())
    create_tiny_model().save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match=r"has model\.safetensors, another variant"):
        model.save_pretrained(tmp_path / "plain", variant="int4")
    for variant in (None, "ema"):
        model.save_pretrained(tmp_path / "same", variant=variant)
    update_json(tmp_path / "same" / "adapter_config.json")
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        model.save_pretrained(tmp_path / "same")


def test_rejects_state_dict_that_would_be_ignored(tmp_path):
    model, other = (mmaops.convert(create_tiny_model()) for _ in range(2))
    assert_reloads(model, tmp_path, state_dict=model.state_dict())
    with pytest.raises(ValueError, match="state_dict differs"):
        model.save_pretrained(tmp_path, state_dict=other.state_dict())
