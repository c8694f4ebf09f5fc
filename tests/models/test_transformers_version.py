"""transformers is optional, is imported lazily, and must be in the supported range."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from tiny_models import create_tiny_model

import torch_mmaops as mmaops
from torch_mmaops.integrations.transformers_version import MAX_VERSION, MIN_VERSION, REQUIREMENT

ROOT = Path(__file__).parents[2]


def run_program(source, directory):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_quantizer_is_registered_when_transformers_is_imported(tmp_path):
    source = """
        import sys, torch
        from torch_mmaops import *
        convert(torch.nn.Linear(32, 32))
        print("transformers" in sys.modules)
        import transformers.modeling_utils
        print("mmaops" in transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING)
    """
    assert run_program(source, tmp_path).split() == ["False", "True"]


def test_pickle_module_imports_before_transformers(tmp_path):
    source = """
        from torch_mmaops.integrations.saving import Saver
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
        print(issubclass(AUTO_QUANTIZER_MAPPING["mmaops"], Saver))
    """
    assert run_program(source, tmp_path).split() == ["True"]


def test_works_without_transformers(tmp_path):
    source = """
        import sys
        sys.modules["transformers"] = sys.modules["safetensors"] = None
        import pytest, torch, torch_mmaops as mmaops
        print(mmaops.convert(torch.nn.Linear(32, 32)).weight.bits)
        for function in (lambda: mmaops.MmaopsConfig, lambda: mmaops.from_pretrained(".")):
            with pytest.raises(ImportError, match="not installed: pip install"):
                function()
    """
    assert run_program(source, tmp_path).split() == ["4"]


@pytest.mark.parametrize("version", ["4.57.6", f"5.{MAX_VERSION[1] + 1}.0.dev0", "6.0.0"])
def test_unsupported_version_allows_only_convert(tmp_path, monkeypatch, version):
    dense = create_tiny_model()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    model = mmaops.convert(dense)
    assert model.lm_head.weight.bits == 8
    for function in (
        lambda: mmaops.MmaopsConfig,
        lambda: mmaops.from_pretrained(tmp_path),
        lambda: model.save_pretrained(tmp_path),
    ):
        with pytest.raises(ImportError, match=f"{REQUIREMENT}.*{version}"):
            function()
    assert not list(tmp_path.iterdir())


def test_package_metadata_and_ci_use_the_same_range():
    assert f'"{REQUIREMENT}"' in (ROOT / "pyproject.toml").read_text()
    major, minor = MIN_VERSION  # The test environment has the newest.
    assert f"test-transformers-version.sh {major}.{minor}." in (ROOT / ".ci/run").read_text()
