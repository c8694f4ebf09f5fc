"""A sample of the sweep in tests/architectures.py."""

import random

import pytest
import torch
from architectures import build_model, compute_conversion_error
from reference import MODEL_TOLERANCE
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# Each reads, concatenates or rescales the weights of its layers.
WEIGHT_USERS = ["wavlm", "rwkv", "mobilebert", "mamba", "xlm"]
SAMPLE_SIZE = 8


def check_architecture(model_type):
    """Returns whether it builds from a small config."""
    built = build_model(model_type)
    if built is not None:
        assert compute_conversion_error(*built) < MODEL_TOLERANCE[torch.float32], model_type
    return built is not None


@pytest.mark.parametrize("model_type", WEIGHT_USERS)
def test_architecture_that_uses_its_weights(model_type):
    assert check_architecture(model_type)


def test_seeded_sample():
    model_types = random.Random(0).sample(sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), SAMPLE_SIZE)
    assert sum(map(check_architecture, model_types)) > SAMPLE_SIZE // 2
