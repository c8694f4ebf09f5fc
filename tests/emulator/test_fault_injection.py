"""The emulator can fail: it reports faults injected into the real kernels and into small ones."""

from dataclasses import dataclass, replace

import pytest
import torch
from emulation import MATVEC, MMA_SYNC, WGMMA
from probes import run_kernel
from reference import check_matmul, random_weight

from torch_mmaops.runtime.backends import override_backend
from torch_mmaops.runtime.gpu.driver import SOURCE_ROOT
from torch_mmaops.runtime.gpu.emulator import EmulatedBackend, EmulatorDriver
from torch_mmaops.schedule.gpu.targets import TARGETS


@dataclass(frozen=True)
class FaultInjectingDriver(EmulatorDriver):
    """Builds kernels from a copy of csrc/gpu in which one piece of text is replaced."""

    file: str
    original: str
    wrong: str

    def _inline_headers(self, text, seen):
        lines = []
        for line in text.splitlines():
            name = line.removeprefix('#include "gpu/').removesuffix('"')
            if not line.startswith('#include "gpu/') or name.startswith("arch/"):
                lines.append(line.replace("#pragma once", ""))
            elif name not in seen:
                seen.add(name)
                header = (SOURCE_ROOT / "gpu" / name).read_text()
                if name == self.file:
                    assert self.original in header
                    header = header.replace(self.original, self.wrong, 1)
                lines.append(self._inline_headers(header, seen))
        return "\n".join(lines)

    def load(self, source, shared_bytes):
        return super().load(
            replace(source, text=self._inline_headers(source.text, set())), shared_bytes
        )


def run_with_fault(name, options, *fault):
    target = TARGETS[name]
    with override_backend(
        EmulatedBackend(target, FaultInjectingDriver(target.subgroup_size, *fault))
    ):
        check_matmul(torch.randn(13, 2632).half(), random_weight(40, 2632).t(), options)


MATVEC_KERNEL, ASYNC_MATVEC = ("sm_90", MATVEC, "matvec.h"), ("sm_80", MATVEC, "matvec_loops.h")
AMD_GEMM, ASYNC_GEMM = (
    (name, replace(MMA_SYNC, split_k=1), "gemm.h") for name in ("gfx942", "sm_90")
)
CLUSTER = ("sm_90", replace(MMA_SYNC, split_k=2), "epilogue.h")
WARPGROUP = ("sm_90", replace(WGMMA, split_k=1), "wgmma.h")
PIPELINE = ("sm_90", replace(WGMMA, split_k=1), "pipeline.h")
BARRIER = "arch::sync_workgroup();"
# The kernel and file, the text, its replacement, and the report.
FAULTS = [
    (MATVEC_KERNEL, f"{BARRIER}\n  if constexpr (C::kGated)", "if constexpr (C::kGated)", "race"),
    (MATVEC_KERNEL, "wait_for_operands<C>();", "", "before the previous kernel has ended"),
    (ASYNC_MATVEC, "arch::sync_subgroup();", "", "read-after-write race"),
    (ASYNC_MATVEC, "C::kHasRemainderK>", "false>", "reads 16 bytes out of bounds"),
    (AMD_GEMM, BARRIER, "", "race"),
    (
        AMD_GEMM,
        f"{BARRIER}\n    accumulators.template",
        "accumulators.template",
        "write-after-read race",
    ),
    (ASYNC_GEMM, "copies<C::kStages - 2>", "copies<C::kStages - 1>", "before the wait for its"),
    (CLUSTER, "arch::sync_cluster();", "", "race"),
    (CLUSTER, "(C::kCluster) arch::sync_cluster();", "(false) {}", "begun to exit"),
    (WARPGROUP, "pipeline.wait_until_full();", "", "before the wait|no bulk copy|race"),
    (WARPGROUP, "pipeline.wait_until_empty();", "", "one arrival too many|in flight"),
    (WARPGROUP, "arch::wgmma_fence();", "", "no wgmma fence"),
    (WARPGROUP, "arch::wgmma_commit();", "", "not committed"),
    (WARPGROUP, "  arch::wgmma_wait();", "", "in flight"),
    (PIPELINE, "phase_ ^ 1", "phase_", "deadlock"),
]


@pytest.mark.parametrize(("where", "original", "wrong", "report"), FAULTS)
def test_fault_is_reported(where, original, wrong, report):
    with pytest.raises(RuntimeError, match=f"^mmaops_.*({report})"):
        run_with_fault(*where, original, wrong)


@pytest.mark.parametrize(
    ("name", "original", "wrong"),
    [
        ("sm_90", "k_lane(lane) + i % 2", "k_lane(lane) + 1 - i % 2"),
        ("gfx1201", "WmmaLanes, T, 4, 8>", "WmmaLanes, T, 4, 1>"),
    ],
)
def test_wrong_lane_map_gives_a_wrong_result(name, original, wrong):
    with pytest.raises(AssertionError, match="relative_error="):
        run_with_fault(name, MATVEC, "mma.h", original, wrong)


def test_element_left_unwritten_is_nan():
    with pytest.raises(AssertionError, match="relative_error=nan"):
        run_with_fault(
            "sm_90", MATVEC, "matvec.h", "item = thread; item <", "item = thread + 1; item <"
        )


def run_body(body, **launch):
    out = torch.zeros(64)
    return run_kernel(
        EmulatorDriver(32), "host", body, out, torch.zeros(64), **{"threads": 64, **launch}
    )


def test_shared_memory_starts_as_nan():
    assert run_body("report(p.out, arch::load_shared<4>(0));", shared_bytes=4).isnan().all()


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("if (thread < 32) arch::sync_workgroup();", "deadlock"),
        ("if (thread % 2) arch::shuffle_xor(1, 1);", "deadlock"),
        ("arch::store<4>(p.out.data + 4 * thread + 4, {});", "writes 4 bytes out of bounds"),
        ("arch::store<4>(p.a.data + 4 * thread, {});", "writes 4 bytes out of bounds"),
        ("arch::load<16>(p.a.data + 8);", "misaligned"),
        ("arch::load_shared<4>(4 * thread + 4);", "shared memory out of bounds"),
        ("arch::store_shared<4>(0, {});", "write-after-write"),
        ("if (thread == 0) arch::start_async_copy(0, p.a.data, true);", "exits with async work"),
    ],
)
def test_small_kernels_fault_is_reported(body, report):
    with pytest.raises(RuntimeError, match=report):
        run_body(body, shared_bytes=256)


@pytest.mark.parametrize(
    "launch",
    [{"threads": 512}, {"grid": (1, 65536, 1)}, {"grid": (1, 3, 1), "cluster": (1, 2, 1)}],
)
def test_invalid_launch_is_rejected(launch):
    with pytest.raises(RuntimeError, match="cannot be launched"):
        run_body("", **launch)
