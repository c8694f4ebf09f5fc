"""Each instruction on the device against the emulator's model of it, register for register."""

import probes
import pytest
import torch

from torch_mmaops.layout.intrinsics import INTRINSICS
from torch_mmaops.runtime.gpu.compilers import compile_kernel
from torch_mmaops.runtime.gpu.emulator import EmulatorDriver

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
# Of x and y, which hold two floats of the dtype beside them.
ARITHMETIC = {
    "and_or": ("arch::and_or(x, 0x000F000F, y)", torch.float16),
    "permute_bytes": ("arch::permute_bytes(x, y, 0x7250)", torch.float16),
    "half_to_float": ("bit_cast<u32>(arch::half_to_float(x))", torch.float16),
    "float_to_half": ("arch::float_to_half(bit_cast<float>(x))", torch.bfloat16),
    "shuffle_xor": ("bit_cast<u32>(arch::shuffle_xor(bit_cast<float>(x), 19))", torch.bfloat16),
    # The decoder's FMA: subnormal codes times the largest power of two, less a zero point.
    "decode_half": ("arch::fma_pairs<Half>(x & 0xFF00FF, 0x78007800, 0xA400A400)", torch.float16),
}

NVIDIA_SELECT = {"select_bytes": ("arch::select_bytes<4>(x, y, y & 0x77777777)", torch.float16)}
AMD_SELECT = {"select_bytes": ("arch::select_bytes<8>(x, y, y & 0x07070707)", torch.float16)}
E4M3_CONVERSION = {"e4m3_to_halves": ("arch::e4m3_to_halves(x & 0xFEFE)", torch.float16)}
AMD_ARITHMETIC = {"add_pairs": ("arch::add_pairs<Half>(x, y)", torch.float16)}
FLOAT_PAIR = "bit_cast<float>(x), bit_cast<float>(y)"
MMA_SYNC_ARITHMETIC = {
    "round_half_pair": (f"arch::round_pair<Half>({FLOAT_PAIR})", torch.bfloat16),
    "round_bfloat_pair": (f"arch::round_pair<BFloat16>({FLOAT_PAIR})", torch.bfloat16),
    "decode_bfloat": (
        "arch::fma_pairs<BFloat16>(x & 0xFF00FF, 0x7F007F00, 0xBE00BE00)",
        torch.bfloat16,
    ),
}


class CompilingEmulator(EmulatorDriver):
    """Compares the model with itself, but shows that the probe builds for the chip."""

    def load(self, source, shared_bytes):
        compile_kernel(source)
        return super().load(source, shared_bytes)


def assert_same(gpu, probe, *tensors):
    """`probe(driver, *tensors)` gives the same on the device as on the emulator."""
    lanes = gpu.backend.target.subgroup_size
    driver = gpu.backend.driver if gpu.is_real else CompilingEmulator(lanes)
    on_device = probe(driver, *(x.to(gpu.device, copy=True) for x in tensors)).cpu()
    assert on_device.any()
    assert torch.equal(on_device, probe(EmulatorDriver(lanes), *tensors))


def create_integers(*shape, dtype):
    """Every product and sum of these is exact in float32."""
    return torch.randint(-8, 9, shape).to(dtype)


def skip_unless(condition, what):
    if not condition:
        pytest.skip(f"this GPU has no {what}")


@pytest.mark.parametrize(("suffix", "unit"), [("f16", 1), ("bf16", 1), ("f16", 2**-17)])
def test_matrix_instructions(gpu, suffix, unit):
    """The decoders of fp8 and fp4 rely on subnormal float16 inputs, which the small unit makes."""
    target = gpu.backend.target
    skip_unless(unit == 1 or not target.flushes_subnormals, "subnormal matrix inputs")
    skip_unless(target.mmas[0].stem, "matrix instruction")
    for _, stem in target.mmas:
        intrinsic = INTRINSICS[f"{stem}_{suffix}"]
        layouts = (intrinsic.a, intrinsic.b, intrinsic.c)
        a, b, c = (
            create_integers(intrinsic.lanes, len(layout.list_coordinates(0)), dtype=dtype)
            for layout, dtype in zip(layouts, [DTYPES[suffix]] * 2 + [torch.float32], strict=True)
        )
        a, c = a * unit, c * unit
        if "rdna3" in stem:  # Both halves of the wave must hold the same operands.
            a[16:], b[16:] = a[:16], b[:16]

        def probe(driver, *operands, stem=stem):
            accumulators = probes.mma(driver, target.name, stem, *operands) / unit
            # RDNA3 can miss the last bits of a sum even where the exact one would fit.
            return accumulators.round() if "rdna3" in stem else accumulators

        assert_same(gpu, probe, a, b, c)


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(gpu, transposed):
    target = gpu.backend.target
    skip_unless(not target.is_amd and target.mmas[0].stem, "ldmatrix")
    rows = torch.arange(256, dtype=torch.int16).view(32, 8)
    assert_same(gpu, lambda d, x: probes.load_matrices(d, target.name, x, transposed), rows)


def test_arithmetic_and_shuffles(gpu):
    target = gpu.backend.target
    cases = ARITHMETIC | (AMD_SELECT if target.is_amd else NVIDIA_SELECT)
    if target.converts_e4m3:
        cases |= E4M3_CONVERSION
    if target.mmas[0].stem:
        cases |= AMD_ARITHMETIC if target.is_amd else MMA_SYNC_ARITHMETIC

    def words(dtype):
        """From float16's subnormals to its largest values, and past them if the dtype reaches."""
        exponents = torch.randint(-26, 13 if dtype == torch.float16 else 18, (256, 2))
        return (torch.randn(256, 2) * 2.0**exponents).to(dtype).view(torch.int32)

    xs, ys = (torch.cat([words(dtype) for _, dtype in cases.values()], dim=1) for _ in range(2))
    count = len(cases)
    lines = [f"auto xs = registers<{count}>(p.a), ys = registers<{count}>(p.b);"]
    for i, (expression, _) in enumerate(cases.values()):
        lines.append(f"{{ const u32 x = xs[{i}], y = ys[{i}]; (void)y; xs[{i}] = {expression}; }}")
    body = "\n".join([*lines, "report(p.out, xs);"])

    def probe(driver, x, y):
        return probes.run_kernel(driver, target.name, body, torch.zeros_like(x), x, y, threads=256)

    assert_same(gpu, probe, xs, ys)


def test_async_copies_and_cluster_loads(gpu):
    skip_unless(gpu.backend.target.dependent_launch, "clusters")
    body = """
      const int rank = arch::workgroup_y(), at = 16 * (32 * rank + thread);
      arch::wait_for_previous_kernel();
      arch::start_async_copy(16 * thread, p.a.data + at, thread % 3);
      arch::commit_copies();
      arch::wait_for_copies<0>();
      arch::sync_cluster();
      arch::store<16>(p.out.data + at, arch::load_cluster<16>((rank + 1) % 4, 16 * (thread ^ 7)));
      arch::sync_cluster();"""
    geometry = {"threads": 32, "shared_bytes": 512, "grid": (1, 4, 1), "cluster": (1, 4, 1)}

    def probe(driver, x):
        out = torch.full_like(x, -1)
        return probes.run_kernel(driver, gpu.backend.name, body, out, x, **geometry, dependent=True)

    assert_same(gpu, probe, torch.arange(512, dtype=torch.int32))


@pytest.mark.parametrize(("suffix", "columns", "step"), [("f16", 32, 0), ("bf16", 128, 3)])
def test_wgmma(gpu, suffix, columns, step):
    skip_unless(gpu.backend.target.wgmma, "wgmma")
    a, shared = (
        create_integers(*shape, dtype=DTYPES[suffix]) for shape in ((128, 8), (columns, 64))
    )
    descriptor = 1 << 62 | 64 << 32 | 1 << 16 | 2 * step  # The kernel's: the 128-byte swizzle.
    assert_same(gpu, lambda d, *x: probes.wgmma(d, *x, descriptor, columns), a, shared)
