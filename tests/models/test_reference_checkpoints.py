"""Tiny models that each format's own tool wrote, against that tool's logits."""

import pytest
import torch
from conformance_data import reference_path
from reference import MODEL_TOLERANCE, compute_relative_error
from tiny_models import assert_reloads, read_json

import torch_mmaops as mmaops

DIRECTORIES = sorted(
    file.parent
    for name in ("checkpoints", "formats")
    for file in reference_path(name).glob("*/expected.json")
)


def load_model(directory, **arguments):
    gguf_file = next((file.name for file in sorted(directory.glob("*.gguf"))), None)
    return mmaops.from_pretrained(directory, gguf_file=gguf_file, **arguments)


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)
@pytest.mark.filterwarnings("error:.*checkpoint_format")
def test_logits_match_and_saving_is_exact_or_rejected(directory, tmp_path):
    expected = read_json(directory / "expected.json")
    for dtype in ("auto", torch.float32):
        model = load_model(directory, dtype=dtype)
        actual = model(torch.tensor(expected["input_ids"])).logits[0]
        error = compute_relative_error(actual, torch.tensor(expected["logits"]))
        assert error < MODEL_TOLERANCE[model.dtype]
    if any(getattr(x, "bits", None) and x.format.encoding.offset_dtype for x in model.parameters()):
        with pytest.raises(ValueError, match="has offsets"):
            model.save_pretrained(tmp_path)
    else:
        assert_reloads(model, tmp_path)
