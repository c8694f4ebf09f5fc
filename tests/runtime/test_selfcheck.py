"""The first-use check, on the emulator. tests/gpu takes every family of kernels through it."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from checked import create_checked_emulator, store_passes_in
from reference import check_matmul, random_weight
from torch.utils._python_dispatch import TorchDispatchMode

import torch_mmaops as mmaops
from torch_mmaops import _C
from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.runtime.backends import override_backend
from torch_mmaops.runtime.check.samples import create_sample_problems
from torch_mmaops.runtime.check.selfcheck import CheckedBackend, KernelCheckError
from torch_mmaops.runtime.gpu.emulator import EmulatorDriver
from torch_mmaops.runtime.gpu.launches import list_kernel_sources
from torch_mmaops.schedule.call import encode_call
from torch_mmaops.schedule.gpu.planner import plan_gpu
from torch_mmaops.schedule.gpu.targets import TARGETS
from torch_mmaops.schedule.problem import Problem, Quantization, Strided
from torch_mmaops.weights.elements import get_element
from torch_mmaops.weights.encoding import Encoding


@pytest.fixture
def passes(monkeypatch):
    return store_passes_in({}, monkeypatch)


@pytest.fixture
def checks(monkeypatch):
    """An entry for each check that runs."""
    log, real = [], CheckedBackend._find_fault
    monkeypatch.setattr(CheckedBackend, "_find_fault", lambda *args: log.append(1) or real(*args))
    return log


def operands(m=2, k=1072):
    weight = random_weight(136, k, dtype=torch.bfloat16)
    return torch.randn(m, k).bfloat16(), weight.t()


@dataclass(frozen=True)
class FaultyDriver(EmulatorDriver):
    """Compiles kernels with one function of the arch interface replaced."""

    function: str = ""
    replacement: str = ""

    def load(self, source, shared_bytes):
        fault = (
            '#include "gpu/arch/arch.h"\n'
            f"namespace mmaops::gpu::arch {{ {self.replacement} }}\n"
            f"#define {self.function} faulty\n"
        )
        return super().load(replace(source, text=fault + source.text), shared_bytes)


FAULTS = {
    "wrong lanes": (
        "mma",
        "template <Instruction I, class T, class C, class A, class B> void faulty(C& c, A a, B b) {"
        " mma<I, T>(c, a, B{b[1], b[0]}); }",
    ),
    "no result": ("store", "template <int N> void faulty(char*, Bytes<N>) {}"),
    "a crash": (
        "store",
        "template <int N> void faulty(char* to, Bytes<N> x) { store<N>(to + (1ll << 40), x); }",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_injected_fault_fails_every_call_and_names_alternative(passes, fault):
    with override_backend(create_checked_emulator("sm_90", FaultyDriver(32, *FAULTS[fault]))):
        for _ in range(2):
            with pytest.raises(KernelCheckError) as error:
                mmaops.matmul(*operands())
            error.match(r"(?s)mmaops_matvec_bfloat16_int4\w+ on sm_90 failed .*kernel='gemm'")
    assert not passes


def test_faulty_kernel_fails_check_with_empty_k(passes):
    backend = create_checked_emulator("sm_90", FaultyDriver(32, *FAULTS["wrong lanes"]))
    with override_backend(backend), pytest.raises(KernelCheckError):
        mmaops.linear(torch.ones(1, 8).half()[:, :0], mmaops.pack(torch.ones(8, 0).half()))


def test_kernels_around_the_library_are_checked_too(passes):
    with override_backend(create_checked_emulator("sm_90", FaultyDriver(32, *FAULTS["no result"]))):
        a, b = operands()
        with pytest.raises(KernelCheckError, match=r"mmaops_dequantize\w+ on sm_90"):
            mmaops.matmul(a, b, options=mmaops.Options(kernel="library"))
        with pytest.raises(KernelCheckError, match=r"mmaops_dequantize\w+ on sm_90"):
            mmaops.matmul(a[:, :136], b.t())
    assert not passes


def test_pass_is_kept_on_disk_for_that_kernel_and_device(checks, tmp_path, monkeypatch):
    def in_new_process(*sizes, model="H100"):
        _C.clear_launch_cache()
        with override_backend(create_checked_emulator("sm_90", model=model)):
            for m, k in sizes:
                check_matmul(*operands(m, k))
        return len(checks)

    with mmaops.testing.emulate("sm_90"):
        check_matmul(*operands())  # The emulator itself need not be built in the cold cache.
    monkeypatch.setenv("MMAOPS_CACHE_DIR", str(tmp_path))
    assert in_new_process((2, 1072), (3, 1072), (2, 1200)) == 1
    assert in_new_process((2, 1072)) == 1
    assert in_new_process((2, 1072), model="H200") == 2
    assert in_new_process((2, 1024)) == 3


def test_check_neither_sees_nor_changes_the_callers_state(passes, checks):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.namespace)
            return func(*args, **(kwargs or {}))

    seen = []
    with override_backend(create_checked_emulator("sm_90")):
        a, b = operands()
        call, state = encode_call(b.spec, None, ""), torch.get_rng_state()
        torch.set_default_dtype(torch.float16)
        try:
            with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"), Recorder():
                torch.ops.mmaops._matmul(a, b.buffer, None, None, None, call)
        finally:
            torch.set_default_dtype(torch.float32)
    assert len(checks) == len(passes) == 1
    assert seen == ["mmaops"]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("dtype", "zeros"), [(torch.int8, False), (torch.uint8, True)])
def test_check_passes_for_plain_codes(passes, dtype, zeros):
    codes = torch.randint(100, (24, 192)).to(dtype)
    scales = torch.rand(24, 3).half() / 100
    points = torch.rand(24, 3).half() * 50 if zeros else None
    with override_backend(create_checked_emulator("gfx942")):
        a = torch.randn(2, 192).half()
        torch.ops.mmaops._matmul(
            a, codes, None, None, None, encode_call("", None, ""), scales, points
        )
    assert len(passes) == 1


def random_problem(rng, target):
    m, n = rng.choice([1, 7, 16, 40, 64, 1000]), rng.choice([1, 100, 4096])
    k, dtype = rng.choice([0, 1, 96, 128, 1000, 1001, 4096, 12288]), rng.choice(FLOAT_DTYPES)
    batch = rng.choice([(), (), (3,)])

    def create_strided(dtype, rows):
        strides = rng.choice([(k, 1), (k, 1), (1, rows), (2 * k, 2)])
        return Strided(dtype, *strides, (2 * rows * k,) * len(batch), rng.choice([16, 16, 4]))

    form, b = rng.choice(["plain", "dense", "quantized", "codes"]), None
    group_size, layout = rng.choice([-1, 32, 96, 128, 1024]), target.mmas[0].layout
    zeros = rng.choice([None, torch.uint8, dtype])
    if form == "dense":
        b = WeightFormat(layout, n, k, Encoding.for_dense(dtype))
    elif form == "quantized":
        encoding = Encoding(get_element(rng.choice([4, 8])), dtype, group_size, zeros)
        b = WeightFormat(layout, n, k, encoding, rng.random() < 0.3)
    elif form == "codes" and k and k % 32 == 0:
        b = Strided(torch.uint8, k, 1, (0,) * len(batch), rng.choice([16, 1]))
        group_size = group_size if group_size > 0 and k % group_size == 0 else k
        encoding = Encoding.for_plain_codes(b.dtype, dtype, group_size, zeros)
        b = b._replace(
            quantization=Quantization(
                encoding, Strided(dtype, 1, 1), zeros and Strided(zeros, 1, 1)
            )
        )
    out = Strided(dtype, n, 1, (m * n,) * len(batch))
    activation = rng.choice([None, "relu"])
    a, b = create_strided(dtype, m), b or create_strided(dtype, n)
    return Problem(m, n, k, a, b, out, batch, activation=activation)


@pytest.mark.parametrize("name", ["sm_75", "sm_90", "gfx942", "gfx1100"])
def test_sample_problems_use_the_same_kernels(name):
    rng, target = random.Random(name), TARGETS[name]
    for _ in range(300):
        problem = random_problem(rng, target)
        nvidia = mmaops.NvidiaOptions(wgmma=target.wgmma and rng.random() < 0.3)
        kernel = rng.choice([None, None, "matvec", "gemm", "library"])
        plan = plan_gpu(target, problem, mmaops.Options(kernel=kernel, nvidia=nvidia))
        smalls = create_sample_problems(target, problem, plan)
        covered = {
            source for small in smalls for source in list_kernel_sources(target, small, plan)
        }
        assert covered == set(list_kernel_sources(target, problem, plan)), (problem, plan)
        assert all(small.n * small.k < 2e6 and (small.k or not problem.k) for small in smalls)
