"""Every kernel against float64, through the first-use check."""

import pytest
import torch
from reference import assert_close, check_matmul, random_weight

import torch_mmaops as mmaops
from torch_mmaops.bench.bandwidth import create_read_kernel
from torch_mmaops.bench.contenders import pack_weight
from torch_mmaops.bench.layers import LLAMA_LAYERS, Layer, Weight
from torch_mmaops.commands.families import list_families
from torch_mmaops.planning import get_backend_by_name
from torch_mmaops.runtime.backends import get_backend, get_best_device
from torch_mmaops.runtime.direct_launch import run_program

H100 = get_backend_by_name("sm_90")
HERE = get_backend(get_best_device()) if torch.cuda.is_available() else H100
Slot = mmaops._C.Slot


def is_emulated(family):
    """Each kernel, weight format and variant, and each dtype; not every pair of them."""
    pairs = {"int4": torch.bfloat16, "int8": torch.float16, "packed": torch.float32}
    if family.variant in ("wgmma", "mma.sync"):
        return (family.weights, family.dtype) == ("int4", torch.bfloat16)
    return family.variant or family.dtype == pairs.get(family.weights)


def check_family(gpu, family):
    arguments, expected = family.prepare_operands(gpu.device)
    out = mmaops.matmul(**arguments)
    assert_close(out, expected, quantized=family.weights not in ("packed", "plain"))
    assert torch.equal(out, mmaops.matmul(**arguments))


@pytest.mark.parametrize("family", list(list_families(HERE)), ids=str)
def test_family_is_accurate_and_deterministic(real_gpu, family):
    check_family(real_gpu, family)


@pytest.mark.parametrize("family", list(filter(is_emulated, list_families(H100))), ids=str)
def test_family_passes_its_check_when_emulated(emulated_gpu, family):
    check_family(emulated_gpu, family)
    assert emulated_gpu.passes


def check_layer(gpu, n, k, rows, options=None):
    weight = Weight(Layer(n, k), gpu.device, footprint_bytes=0)
    w = pack_weight(weight, torch.bfloat16)
    for m in rows:
        x = weight.layer.create_inputs(m).to(gpu.device, torch.bfloat16)
        out = mmaops.linear(x, w, options=options)
        assert_close(out, weight.compute_reference(x), quantized=True)
        # A race shows as bits that move, once the chip is full.
        for _ in range(20 if gpu.is_real else 1):
            assert torch.equal(mmaops.linear(x, w, options=options), out)


@pytest.mark.parametrize(("n", "k"), LLAMA_LAYERS)
def test_llama_layer_is_accurate_and_deterministic(real_gpu, n, k):
    check_layer(real_gpu, n, k, rows=(1, 7, 16, 33, 128, 300))


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (11008, 4096), (1280, 8192)])
def test_wgmma_with_many_tiles_per_workgroup(real_gpu, n, k):
    if not real_gpu.backend.target.wgmma:
        pytest.skip("needs sm_90")
    options = mmaops.Options(kernel="gemm", nvidia=mmaops.NvidiaOptions(wgmma=True))
    check_layer(real_gpu, n, k, (32, 100, 2048), options)


def test_small_layer_when_emulated(emulated_gpu):
    check_layer(emulated_gpu, 136, 1072, rows=(1, 72))


def test_decode_is_batch_invariant(gpu):
    w = random_weight(4096 if gpu.is_real else 136, 1072, dtype=torch.bfloat16).to(gpu.device)
    x = torch.randn(16, 1072).to(gpu.device, torch.bfloat16)
    together = check_matmul(x, w.t())
    assert torch.equal(together[3:4], mmaops.linear(x[3:4], w))


def test_gradients_pass_through_a_packed_weight(gpu):
    w = random_weight(136, 1072, dtype=torch.bfloat16).to(gpu.device)
    x = torch.randn(5, 1072).to(gpu.device, torch.bfloat16).requires_grad_()
    grad = torch.randn(5, 136).to(x)
    mmaops.linear(x, w).backward(grad)
    assert_close(x.grad, grad.double() @ w.dequantize(torch.float64), quantized=True)


def test_bandwidth_kernel_reads_every_word(gpu):
    program, nbytes = create_read_kernel(gpu.backend, 3 << 20, per_unit=1)
    data = torch.randint(1 << 31, (nbytes // 4,), dtype=torch.int32)
    out = torch.zeros(1 << 20, dtype=torch.int32, device=gpu.device)
    run_program(program, {Slot.A: data.to(gpu.device), Slot.OUT: out})
    parities = [[int((x >> bit & 1).sum() % 2) for bit in range(31)] for x in (data, out)]
    assert parities[0] == parities[1]
