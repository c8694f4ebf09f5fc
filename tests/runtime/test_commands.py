"""`check` and `precompile`."""

import re

import pytest
import torch
from faulty_families import CrashingFamily, HangingFamily

import torch_mmaops as mmaops
from torch_mmaops.__main__ import main
from torch_mmaops.commands import check, families
from torch_mmaops.planning import get_backend_by_name
from torch_mmaops.runtime.backends import override_backend
from torch_mmaops.runtime.gpu import compilers
from torch_mmaops.runtime.gpu.backend import GpuBackend
from torch_mmaops.runtime.program import Program
from torch_mmaops.schedule.gpu.targets import TARGETS

PRECOMPILE = ["precompile", "--target", "sm_80", "--shapes", "256x512", "--dtype", "float16"]


def test_check_passes_every_family_on_the_cpu(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    count = report.count("  ok\n")
    assert count >= 36
    assert report.endswith(f"{count} of {count} passed\n")
    assert f"torch {torch.__version__}" in report


def test_check_emulates_a_target(capsys):
    assert main(["check", "--emulate", "gfx942", "--only", "matvec mfma 32"]) == 0
    report = capsys.readouterr().out
    assert "target gfx942, emulated" in report
    assert "1 of 1 passed" in report


def test_check_reports_each_failure_and_continues(capsys, monkeypatch):
    def broken(**arguments):
        if arguments["options"].kernel == "matvec":
            raise RuntimeError("an illegal instruction")
        return real(**arguments) * (1.01 if arguments["options"].kernel == "gemm" else 1)

    real = families.matmul
    monkeypatch.setattr(families, "matmul", broken)
    assert main(["check", "--device", "cpu", "--only", "int8 float32"]) == 1
    matvec, gemm, library, _, total = capsys.readouterr().out.splitlines()[-5:]
    assert matvec.endswith("FAILED: RuntimeError: an illegal instruction")
    assert gemm.endswith("1.0e-02 of 1e-04  FAILED")
    assert (library[-2:], total) == ("ok", "1 of 3 passed")


def test_check_includes_wgmma_unless_it_selects_only_wgmma():
    hopper = get_backend_by_name("sm_90")
    all_families = list(families.list_families(hopper))
    wgmma_families = list(families.list_families(hopper, wgmma=True))
    assert wgmma_families == [family for family in all_families if family.variant == "wgmma"]
    assert 0 < len(wgmma_families) < len(all_families)


def test_check_names_families_that_hang_or_crash_in_a_worker(capfd, monkeypatch):
    def create_families(backend, wgmma):
        yield HangingFamily("matvec", "int4", torch.float16)
        yield CrashingFamily("gemm", "int4", torch.float16)
        yield families.Family("gemm", "int16", torch.float16)  # Raises ValueError.
        yield families.Family("gemm", "int8", torch.float16)

    monkeypatch.setattr(check, "list_families", create_families)
    assert main(["check", "--device", "cpu", "--jobs", "2", "--timeout", "5"]) == 1
    report, tracebacks = capfd.readouterr()
    assert re.search(r"matvec int4 float16 +FAILED: timeout: the task .* in 5 s\n", report)
    assert re.search(r"gemm int4 float16 +FAILED: crash: .* code 7\n", report)
    assert re.search(r"gemm int16 float16 +FAILED: ValueError", report)
    assert re.search(r"gemm int8 float16 .* ok\n", report)
    assert report.endswith("1 of 4 passed\n")
    assert re.search(r"faulty_families.py\", line \d+ in compute_error", tracebacks)


def test_after_precompile_a_call_compiles_nothing(cache, monkeypatch):
    class Compiling(GpuBackend):
        def create_program(self, sequence):
            compiled.extend(compilers.compile_kernel(x.source) for x in sequence if x.source)
            return Program(())

    assert main([*PRECOMPILE, "--rows", "1", "1000"]) == 0
    compiled = []
    monkeypatch.delattr(compilers._Compiler, "compile")
    with override_backend(Compiling(TARGETS["sm_80"], None)):
        for symmetric in (False, True):
            weight = mmaops.quantize(torch.randn(256, 512).half(), symmetric=symmetric)
            for m in (1, 1000):
                mmaops.linear(torch.zeros(m, 512).half(), weight)
                mmaops.linear(torch.zeros(m, 512).half(), weight, activation="silu")
    assert len(compiled) >= 6


def test_precompile_fails_with_unwritable_cache(cache, capsys):
    cache.write_text("a file, where the directory should be")
    with pytest.raises(SystemExit, match="2"):
        main([*PRECOMPILE, "--rows", "4096", "--bits", "16"])
    assert "set MMAOPS_CACHE_DIR" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["precompile", "--target", "sm90"], "did you mean 'sm_90'"),
        (["precompile", "--target", "sm_90", "--group-size", "7"], "multiple of 16"),
        (["check", "--emulate", "gfx9422"], "did you mean 'gfx942'"),
        (["check", "--device", "cpu", "--only", "nothing"], "no family"),
        (["check", "--emulate", "sm_80", "--wgmma"], "needs sm_90"),
        (["check", "--jobs", "-1"], "at least 0"),
        ([], "required"),
    ],
)
def test_bad_argument_is_a_usage_error(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert words in capsys.readouterr().err
