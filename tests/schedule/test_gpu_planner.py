"""The GPU planner's choices and refusals. Nothing here compiles."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from emulation import GEMM, MMA_SYNC, WGMMA

import torch_mmaops as mmaops
from torch_mmaops import AmdOptions, NvidiaOptions, Options
from torch_mmaops.layout.intrinsics import INTRINSICS
from torch_mmaops.planning import create_linear_problem, get_backend_by_name
from torch_mmaops.runtime.gpu.launches import list_kernel_sources, list_launches
from torch_mmaops.schedule.gpu.deduction import is_distributable
from torch_mmaops.schedule.gpu.gemm import GemmSchedule
from torch_mmaops.schedule.gpu.matvec import MatvecSchedule
from torch_mmaops.schedule.gpu.planner import list_candidate_plans, list_tiles, plan_gpu
from torch_mmaops.schedule.gpu.targets import TARGETS, DeviceProperties, GemmSeed, get_device_target
from torch_mmaops.schedule.gpu.traits import Access, KernelTraits
from torch_mmaops.schedule.problem import MAX_WORKSPACE_BYTES, Strided
from torch_mmaops.weights.elements import ELEMENTS, list_public_elements
from torch_mmaops.weights.encoding import Encoding, parse_encoding

BF16 = torch.bfloat16
LLAMA_7B = [(4096, 4096), (11008, 4096), (4096, 11008)]
LLAMA_8B = [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)]


def plan(m, n=4096, k=4096, target="sm_90", **kwargs):
    return mmaops.plan(m, n, k, target=target, **{"dtype": BF16, "bits": 4, **kwargs})


def create_problem(name, m, n, k, bits=4, dtype=BF16):
    return create_linear_problem(get_backend_by_name(name), m, n, k, dtype, bits, None, Options())


@pytest.mark.parametrize("name", TARGETS)
def test_plans_fit_their_target(name):
    target = TARGETS[name]
    for m in (1, 16, 17, 1000):
        for bits, dtype in [(4, BF16), (8, torch.half), (None, BF16), (4, torch.float32)]:
            for kernel in ("matvec", "gemm"):
                problem = create_problem(name, m, 576, 1536, bits, dtype)
                for _, x in list_candidate_plans(target, problem, Options(kernel=kernel)):
                    assert x.kernel == kernel and x.shared_bytes <= target.shared_bytes
                    assert x.threads % target.subgroup_size == 0 and x.threads <= 512
                    assert x.intrinsic in {"fma", *INTRINSICS}


@pytest.mark.parametrize("name", TARGETS)
def test_all_traits_have_a_legal_schedule(name):
    target, plain = TARGETS[name], (Access.K_MAJOR, Access.MN_MAJOR, Access.STRIDED)
    for dtype, a, mma in product((BF16, torch.float32), plain, target.mmas):
        kinds = [
            KernelTraits(dtype, a, b, Encoding.for_dense(dtype)) for b in (*plain, Access.PACKED)
        ]
        packed = product([Access.PACKED], list_public_elements())
        for b, element in (*packed, *product(plain[::2], [ELEMENTS["unsigned_byte"]])):
            zero_point_dtype = torch.float32 if element.is_integer else None
            encoding = Encoding(element, torch.float32, element.min_group_size, zero_point_dtype)
            kinds.append(KernelTraits(dtype, a, b, encoding))
        two_levels = ("int2 int8 16 int8 offsets", "int8 int8 16 int8 offsets")
        for text in (*two_levels, "nvfp4 float8_e4m3fn 16 none global"):
            kinds.append(KernelTraits(dtype, a, Access.PACKED, parse_encoding(text)))
        mmas = (mma._replace(stem=None) if dtype == torch.float32 else mma,)
        for traits, family in product(kinds, (MatvecSchedule, GemmSchedule)):
            assert list_tiles(target, family, mmas, traits).schedules, (traits, family, mma)


@pytest.mark.parametrize("name", TARGETS)
def test_decode_slices_follow_from_n_and_k_alone(name):
    for n, k in [*LLAMA_7B, (256, 16384), (128256, 4096), (1, 1)]:
        assert len({plan(m, n, k, name).split_k for m in (None, 1, 2, 8, 9, 16)}) == 1
        invariant = Options(batch_invariant=True)
        plans = [plan(m, n, k, name, options=invariant) for m in (None, 1, 16, 17, 300, 9000)]
        assert len({(x.kernel, x.intrinsic, x.split_k, x.tile[2]) for x in plans}) == 1


def test_more_columns_take_fewer_slices_and_few_take_several_workgroups():
    assert plan(None, 11008).split_k < plan(None, 4096).split_k < plan(None, 256, 16384).split_k
    assert plan(None, 4096).schedule.split == 1 < plan(None, 256, 16384).schedule.split


def test_device_overrides_the_row():
    small = get_device_target(DeviceProperties("sm_90", 16, 48 << 10, 32, 6 << 20))
    problem = create_problem("sm_90", 1, 4096, 4096)
    assert plan_gpu(small, problem, Options()).split_k < plan(1).split_k
    assert plan_gpu(small, problem._replace(m=128), Options()).shared_bytes <= 48 << 10


def test_4096_columns_spread_evenly_over_an_h100():
    (launch,) = list_launches(TARGETS["sm_90"], create_problem("sm_90", 1, 4096, 4096), plan(1))
    assert launch.grid == (128, 1, 1) and launch.dependent and launch.workspace_bytes == 0


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("layers", [LLAMA_7B, LLAMA_8B])
def test_model_swept_over_m_needs_at_most_20_kernels(name, layers):
    sources = set()
    for m in (*range(1, 33), *range(33, 300, 8), 512, 1024, 4096):
        for n, k in layers:
            problem = create_problem(name, m, n, k)._replace(activation="silu")
            chosen = get_backend_by_name(name).plan(problem, Options())
            sources.update(list_kernel_sources(TARGETS[name], problem, chosen))
    assert len(sources) <= 20


@pytest.mark.parametrize("options", [Options(batch_invariant=True), replace(WGMMA, split_k=4)])
def test_workspace_is_capped(options):
    problem = create_problem("sm_90", 100_000, 1024, 8192)
    options = replace(options, nvidia=replace(options.nvidia, cluster_split_k=False))
    sequence = list_launches(
        TARGETS["sm_90"], problem, plan_gpu(TARGETS["sm_90"], problem, options)
    )
    assert (
        MAX_WORKSPACE_BYTES // 4 < max(x.workspace_bytes for x in sequence) <= MAX_WORKSPACE_BYTES
    )


def test_192_wide_tile_on_128_threads_is_rejected():
    traits = KernelTraits(
        torch.half, Access.K_MAJOR, Access.MN_MAJOR, Encoding.for_dense(torch.half)
    )
    # Three tiles to a subgroup are all that divide these 768 columns and fit.
    row = replace(TARGETS["gfx942"], shared_bytes=30_000, gemm_seeds=(GemmSeed(16, 768, 4, 32),))
    schedules, rejected = list_tiles(row, GemmSchedule, row.mmas[:1], traits)
    assert any("192-wide" in reason for reason in rejected)
    assert all(is_distributable(x.tile[1], 16, x.threads) for x in schedules)

    wide = GemmSchedule(mma=row.mmas[0], tiles_m=1, tiles_n=6, block_k=64, stages=2, subgroups_n=2)
    assert "192-wide tile do not divide over 128 threads" in wide.get_rejection_reason(
        TARGETS["gfx942"], traits
    )
    assert wide.get_rejection_reason(TARGETS["gfx942"], traits._replace(b=Access.K_MAJOR)) is None


def test_library_is_default_for_large_m_unless_inaccurate():
    kernels = [plan(m, target="sm_80").kernel for m in (16, 17, 256, 257)]
    assert kernels == ["matvec", "gemm", "gemm", "library"]
    assert [plan(m, bits=None).kernel for m in (64, 65)] == ["gemm", "library"]
    assert plan(4096, options=Options(batch_invariant=True)).kernel == "gemm"
    half = create_problem("sm_80", 4096, 4096, 4096, dtype=torch.half)
    for risky in (
        half._replace(scale=Strided(torch.float32, 0, 0)),
        half._replace(
            b=replace(half.b, encoding=replace(half.b.encoding, scale_dtype=torch.float32))
        ),
    ):
        assert plan_gpu(TARGETS["sm_80"], risky, Options()).kernel == "gemm"


def test_wgmma_is_the_default_for_large_layers_from_17_to_256_rows():
    for m in (17, 32, 256):
        assert plan(m).intrinsic.startswith("wgmma")
    assert plan(257).kernel == "library"
    assert plan(32, 1024, 4096).intrinsic == "mma_m16n8k16_bf16"
    assert plan(16).intrinsic == "mma_m16n8k16_bf16"
    assert plan(128, options=MMA_SYNC).intrinsic == "mma_m16n8k16_bf16"


@pytest.mark.parametrize(
    ("target", "options"), [("sm_90", GEMM), ("sm_90", MMA_SYNC), ("gfx942", GEMM)]
)
def test_k_can_be_split_by_3_5_and_6(target, options):
    candidates = list_candidate_plans(
        TARGETS[target], create_problem(target, 32, 2048, 8192), options
    )
    assert {3, 5, 6} <= {candidate.plan.split_k for candidate in candidates}


@pytest.mark.parametrize("split_k", [1, 3, 8, 11, 12, 64])
@pytest.mark.parametrize("m", [1, 64])
def test_split_k_is_taken_as_given(m, split_k):
    assert plan(m, options=Options(split_k=split_k)).split_k == split_k


def test_other_vendors_options_are_ignored():
    amd, nvidia = AmdOptions(32, 99), NvidiaOptions(True, True, True, True)
    for m in (1, 64, 4096):
        assert plan(m, options=Options(amd=amd)) == plan(m)
        assert plan(m, target="gfx942", options=Options(nvidia=nvidia)) == plan(m, target="gfx942")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "gfx1100", "options": Options(amd=AmdOptions(32))}, "matrix_instr_nonkdim=32"),
        ({"target": "gfx942", "options": Options(amd=AmdOptions(None, 9))}, "waves_per_eu.* 8"),
        ({"target": "sm_100", "options": WGMMA}, "wgmma=True needs sm_90"),
        ({"target": "sm_80", "options": Options(nvidia=NvidiaOptions(True))}, "dependent_launch"),
        ({"options": Options(nvidia=NvidiaOptions(False, True))}, "prefetch=True"),
        ({"options": Options(split_k=1_000_003)}, "split_k"),
        ({"target": "gfx94"}, "target.*did you mean"),
        ({"n": -1}, "n must be"),
        ({"bits": 7}, "bits"),
        ({"bits": None, "group_size": 64}, "group_size"),
        ({"dtype": torch.float64}, "dtype"),
    ],
)
def test_impossible_requests_are_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(1, **arguments)


def test_default_target_is_the_emulated_one():
    assert plan(1, target="cpu").target == "cpu"
    with mmaops.testing.emulate("gfx950"):
        assert plan(1, target=None) == plan(1, target="gfx950")
