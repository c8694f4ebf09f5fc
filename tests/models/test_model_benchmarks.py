"""The benchmarks of encodings and of generation, on tiny models."""

import re

import encoding_kl
import generation
import pytest
from tiny_models import save_chat_model


def test_kl_divergence_grows_as_integers_narrow(tmp_path, capsys):
    save_chat_model(tmp_path)
    encoding_kl.main(["--model", str(tmp_path)])
    rows = re.findall(r"int(\d), groups of 64 +(\S+) +(\S+)", capsys.readouterr().out)
    assert all(int(bits) < float(size) < int(bits) + 0.5 for bits, size, _ in rows)
    divergences = [float(divergence) for _, _, divergence in rows]
    assert len(rows) == 6 and divergences == sorted(divergences)


@pytest.mark.parametrize("expert_count", [0, 8])
def test_generation_benchmark_runs_its_own_gguf_file(expert_count, monkeypatch, capsys):
    shape = generation.ModelShape(1, 64, 64, 64, 2, 1, 32, expert_count)
    monkeypatch.setattr(generation, "SHAPES", {"tiny": shape})
    generation.main(["--prompt", "4", "--tokens", "3", "--rounds", "1"])
    assert re.search(r"prefill tokens/s\nmmaops.compile +\d.*\nmmaops +\d", capsys.readouterr().out)
