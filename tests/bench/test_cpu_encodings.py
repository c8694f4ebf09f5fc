"""The `encodings` part of benchmarks/cpu_goals.py."""

import json

import cpu_encodings
import cpu_goals
import gguf
import pytest
import torch
from cpu_gguf_blocks import encode_blocks
from reference import compute_relative_error

from torch_mmaops.bench import Layer, Weight
from torch_mmaops.bench.harness import PEER_TOLERANCE
from torch_mmaops.bench.layers import GGUF_ENCODINGS


@pytest.mark.parametrize("encoding", [*GGUF_ENCODINGS, "mxfp4"])
def test_llama_cpp_receives_our_weight(encoding):
    weight = Weight(Layer(3, 512, encoding=encoding), torch.device("cpu"), 1)
    blocks, _ = encode_blocks(weight.unpack(), encoding.upper())
    values = gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType[encoding.upper()])
    error = compute_relative_error(torch.from_numpy(values), weight.dense(torch.float64))
    assert error < PEER_TOLERANCE


@pytest.mark.usefixtures("tiny")
def test_script_reports_each_encoding(tmp_path, monkeypatch):
    layers = {name: cpu_encodings.LAYERS[name] for name in ("int4", "Q4_K", "nf4", "dense")}
    monkeypatch.setattr(cpu_encodings, "LAYERS", layers)
    monkeypatch.setattr(cpu_encodings, "PEERS", [])
    arguments = ["--only", "encodings", "--shapes", "32x256", "--seconds", "0"]
    assert cpu_goals.main([*arguments, "--out", str(tmp_path)]) == 0
    (path,) = tmp_path.iterdir()
    metrics = {x["name"]: x["values"] for x in json.loads(path.read_text())["metrics"]}
    assert list(metrics["Q4_K, of read bandwidth"]) == ["1x32x256 bfloat16", "1x32x256 float32"]
    assert set(metrics["int4, time over int4's"].values()) == {1}
    assert "512x32x256 bfloat16" in metrics["nf4, time over packed dense's"]
