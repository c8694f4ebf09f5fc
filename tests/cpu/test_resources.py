"""Threads, workspaces, large offsets, and the choice of instruction set."""

import mmap
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cpu.subprocess_backend import CXX, compile_kernels
from reference import assert_close, check_matmul, random_weight, reference
from subprocess_utils import run_in_subprocess

import torch_mmaops as mmaops
from torch_mmaops import Options
from torch_mmaops.layout.format import WeightFormat, parse_format
from torch_mmaops.runtime.cpu.backend import CpuBackend
from torch_mmaops.runtime.dispatch import raw_matmul
from torch_mmaops.schedule.call import encode_call
from torch_mmaops.schedule.problem import MAX_WORKSPACE_BYTES, Problem, Strided
from torch_mmaops.weights.elements import list_public_elements
from torch_mmaops.weights.encoding import Encoding


def create_operand_pairs():
    """Operands that reach every matmul kernel, each large enough for several threads."""
    x, w = torch.randn(100, 700), torch.randn(300, 700)
    weights = [random_weight(300, 700, bits, dtype=torch.float32).t() for bits in (4, 8, None)]
    pairs = [(x[:m], b) for m in (1, 9, 100) for b in (*weights, w.t(), w.t().contiguous())]
    return [*pairs, (x.flatten(), x.flatten()), (x.view(-1, 2, 2), x.view(-1, 2, 2))]


def test_result_is_independent_of_thread_count(native, set_threads):
    pairs, results = create_operand_pairs(), []
    for threads in (1, 2, 7):
        set_threads(threads)
        native.clear()
        outs = [mmaops.matmul(a, b) for a, b in pairs]
        results.append(
            [out for out, plan in zip(outs, native, strict=True) if plan.kernel != "library"]
        )
        assert max(plan.threads for plan in native) == threads
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_threads_stay_within_their_workspaces(plans, set_threads):
    set_threads(3)
    check_matmul(torch.randn(20, 900), random_weight(90, 900).t())
    assert plans[-1].threads == 3


def test_concurrent_calls_are_independent():
    pairs = create_operand_pairs()
    expected = [mmaops.matmul(a, b) for a, b in pairs]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda pair: mmaops.matmul(*pair), pairs * 3))
    torch.testing.assert_close(outs, expected * 3)


@pytest.mark.parametrize("parent_matmul", [torch.matmul, mmaops.matmul])
def test_forked_process_matches_parent(set_threads, parent_matmul):
    """Both our kernels and torch's ops use the parent's thread pool, which a fork does not copy."""
    set_threads(2)
    x, dense = torch.randn(64, 1024), torch.randn(256, 1024)

    def run_threaded_calls():
        torch.set_num_threads(2)
        layer = mmaops.Linear.from_linear(torch.nn.Linear(1024, 256))
        assert layer.state_dict()
        weight = mmaops.quantize(dense)
        library = mmaops.linear(x, weight, options=Options(kernel="library"))
        outs = (mmaops.linear(x, weight), weight.dequantize(), library)
        return [out.numpy().tobytes() for out in outs]

    expected = run_threaded_calls()
    parent_matmul(x, dense.t())
    assert run_in_subprocess(run_threaded_calls) == expected
    assert run_threaded_calls() == expected


@pytest.mark.parametrize("threads", [1, 64, 1000])
def test_workspace_is_capped(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    backend, dtype = CpuBackend(), torch.float16
    encodings = [Encoding(element, dtype) for element in list_public_elements()]
    encodings.append(Encoding.for_dense(dtype))
    for m, n, k in [(1, 8192, 28672), (10**7, 8192, 28672), (16, 16, 10**9), (10**5, 10**5, 64)]:
        weights = [WeightFormat("cpu", n, k, encoding) for encoding in encodings]
        for b in (*weights, Strided(dtype, k, 1), Strided(dtype, 1, n)):
            problem = Problem(m, n, k, Strided(dtype, k, 1), b, Strided(dtype, n, 1))
            for options in (Options(), Options(split_k=64), Options(batch_invariant=True)):
                program = backend.lower(problem, backend.plan(problem, options))
                assert program.workspace_bytes <= MAX_WORKSPACE_BYTES


def allocate_sparse_zeros(elements, dtype):
    """Zeros that take memory only where they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE, from Python 3.13.
    return torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize, flags), dtype=dtype)


def test_offsets_above_int32():
    storage = allocate_sparse_zeros(2**31 + 2**28, torch.bfloat16)
    matrix = storage.as_strided((34, 34), (2**26, 1)).copy_(torch.randn(34, 34))
    for a in (matrix, matrix.t()):
        for b in (matrix, matrix.t()):
            for kernel in ("matvec", "gemm"):
                check_matmul(a, b, Options(kernel=kernel), residual=a)
        check_matmul(a, random_weight(34, 34, group_size=32, act_order=True).t())
    check_matmul(matrix[:, None], matrix[..., None])


@pytest.mark.parametrize("bits", [4, None])
def test_packed_weight_larger_than_int32(bits):
    """Only its last 16 rows are written: reading the rest maps one page of zeros."""
    k, dtype = 2**15, torch.bfloat16
    last = random_weight(16, k, bits, -1, dtype=dtype)
    small = parse_format(last.spec)
    spec = replace(small, n=(2**32 if bits else 2**31) // k + 16)
    buffer = allocate_sparse_zeros(spec.nbytes, torch.uint8)
    for name, part in small.sections.items():
        end = spec.sections[name].end_bytes
        buffer[end - part.end_bytes + part.offset_bytes : end] = last.buffer[
            part.offset_bytes : part.end_bytes
        ]
    x = torch.randn(1, k).to(dtype)
    out = raw_matmul(x, buffer, None, None, None, encode_call(str(spec), None, ""))
    assert not out[:, :-16].any()
    assert_close(out[:, -16:], reference(x, last.t()))


def test_instruction_set_exports_only_its_table(tmp_path):
    """The linker would keep one copy of a shared function, perhaps an unsupported one."""
    compile_kernels([CXX, "-c"], "portable", tmp_path / "kernels.o")
    command = ["nm", "--demangle", "--defined-only", "--extern-only", tmp_path / "kernels.o"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split(maxsplit=2)[2] for line in lines] == ["mmaops::cpu::portable"]


def test_environment_selects_instruction_set(monkeypatch):
    monkeypatch.setenv("MMAOPS_CPU_ISA", "portable")
    assert CpuBackend().isa == "portable"
    monkeypatch.setenv("MMAOPS_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match=r"MMAOPS_CPU_ISA must be one of 'portable'.*'sse9'"):
        CpuBackend()
