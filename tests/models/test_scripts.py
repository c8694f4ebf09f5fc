"""The examples and the model benchmark, on a tiny local model."""

import io
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from tiny_models import save_chat_model

from torch_mmaops.__main__ import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    save_chat_model(tmp_path)

    def run_main(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), "--model", str(tmp_path)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run_main


def test_generate_streams_text_and_reports_its_speed(run_script):
    stdout = run_script("examples/generate.py", "hello", "--max-new-tokens", 4)
    assert re.search(r"\S.*for a prompt of 5\n3 more at [\d.]+ tokens/s", stdout, re.DOTALL)


def test_generate_command_continues_the_conversation(tmp_path, monkeypatch, capsys):
    save_chat_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for x in messages %}{{ x.content }}{% endfor %}"
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("hello\n\nbye\n"))
    assert main(["generate", str(tmp_path), "--bits", "4", "--max-new-tokens", "4"]) == 0
    pattern = r"prompt: (\d+) tokens, [\d.]+ tokens/s; reply: 4 tokens"
    first, second = map(int, re.findall(pattern, capsys.readouterr().out))
    assert first == 5 and second >= 5 + 4 + 3


def test_lora_lowers_the_loss_and_saves_an_adapter(run_script, tmp_path):
    stdout = run_script("examples/lora.py", "--steps", 2, "--save", tmp_path / "adapter")
    first, second = map(float, re.findall(r"loss (\S+)", stdout))
    assert second < first and (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_model_benchmark_merges_parts_into_one_file(run_script, tmp_path):
    file = tmp_path / "results.json"
    run_script("benchmarks/models.py", "kl", "--json", file)
    run_script("benchmarks/models.py", "eager", "profile", "--seconds", 0, "--json", file)
    results = json.loads(file.read_text())["results"][str(tmp_path)]
    assert 0 < results["kl"]["bfloat16"]["KL"] < results["kl"]["mmaops int4"]["KL"] < 0.01
    assert "decode / best peer" in results["eager"]["mmaops int4"]
    assert sum(results["profile"]["eager decode"].values()) == pytest.approx(100)
