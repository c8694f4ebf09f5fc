"""The real compilers' output for every target: the intended instruction, wide loads, no spills."""

from dataclasses import replace

import pytest
import torch
from disassembly import count, count_early_barriers, count_wgmma_hazards, disassemble
from emulation import GEMM, LIBRARY, MMA_SYNC, WGMMA

import torch_mmaops as mmaops
from torch_mmaops.bench import Layer
from torch_mmaops.planning import create_linear_problem, create_weight_problem, get_backend_by_name
from torch_mmaops.runtime.gpu.experts import list_expert_launches
from torch_mmaops.runtime.gpu.launches import list_kernel_sources
from torch_mmaops.schedule.experts import ExpertProblem, Gating
from torch_mmaops.schedule.gpu.planner import list_candidate_plans
from torch_mmaops.schedule.gpu.targets import TARGETS
from torch_mmaops.schedule.problem import Quantization, Strided
from torch_mmaops.weights.encoding import Encoding

DEFAULT = mmaops.Options()
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
WIDE_LOAD = r"LDG(STS)?\..*128|UBLKCP|LDSM|global_load_(dwordx4|b128)"
ANY_MATRIX = "HG?MMA|v_mfma|v_wmma"
ONE_OF_EACH = ("sm_90", "gfx942", "gfx1100")


def create_problem(name, m, dtype, bits, options=DEFAULT, n=4096, k=4096):
    return create_linear_problem(get_backend_by_name(name), m, n, k, dtype, bits, None, options)


def get_mnemonic(intrinsic):
    """The pattern of an intrinsic's instruction in a listing."""
    stem, _, dtype = intrinsic.rpartition("_")
    if intrinsic == "fma":
        return "FFMA|v_(pk_|dual_)?fma"
    if stem.startswith(("mfma", "wmma")):
        return f"v_{stem[:4]}_f32_{stem.rpartition('_')[2]}_?{dtype}"
    shape = r"HMMA\.16816" if stem.startswith("mma") else rf"HGMMA\.64x{stem[10:-3]}x16"
    return shape + (r"\.F32\.BF16$" if dtype == "bf16" else r"\.F32$")


def check_plan(name, problem, plan):
    """Compiles all of a plan's kernels, and returns the listing of the one that multiplies."""
    return check_sources(list_kernel_sources(TARGETS[name], problem, plan), plan)


def check_sources(sources, plan):
    product = None
    for source in sources:
        compiled = disassemble(source)
        assert compiled.spill_bytes == 0, source.name
        assert "warning" not in compiled.log
        assert "(C75" not in compiled.log, "ptxas has serialised wgmmas, or added a wait"
        assert compiled.wgmma_hazards == 0, source.name
        assert count(compiled.instructions, "flat_") == 0, "such a load waits on shared memory too"
        assert compiled.early_barriers == 0, "another wave could read a stage before it is written"
        if plan.schedule and plan.schedule.dependent:
            before = compiled.instructions[: compiled.instructions.index("ACQBULK")]
            assert count(before, "LDG|STG") == 0, "the previous kernel may still be running"
            assert count(compiled.instructions, "LDG.*CONSTANT") == 0, "it may pass the wait"
        if source.name.split("_")[1] in ("matvec", "gemm", "wgmma", "indexed"):
            product = compiled
    if product:
        assert count(product.main_loop, get_mnemonic(plan.intrinsic)) > 0
        assert count(product.main_loop, ANY_MATRIX) == 0 or plan.intrinsic != "fma"
    return product


def check(name, problem, options=DEFAULT):
    plan = get_backend_by_name(name).plan(problem, options)
    return plan, check_plan(name, problem, plan)


@pytest.mark.parametrize(
    ("m", "dtype", "bits", "options"),
    [(1, BF16, 4, DEFAULT), (16, F16, 8, DEFAULT), (64, F16, 4, DEFAULT), (4096, BF16, None, GEMM)],
)
@pytest.mark.parametrize("name", TARGETS)
def test_decode_and_gemm_on_every_target(name, m, dtype, bits, options):
    plan, compiled = check(name, create_problem(name, m, dtype, bits), options)
    if plan.intrinsic.startswith("wgmma"):  # The producer's loads are in a loop of their own.
        assert count(compiled.main_loop, r"LDS\.128") > 0
        assert count(compiled.instructions, r"LDGSTS\..*128") > 0
    else:
        assert count(compiled.main_loop, WIDE_LOAD) > 0
    if plan.kernel == "matvec":
        assert count(compiled.main_loop, r"BAR\.|s_barrier") == 0


@pytest.mark.parametrize(
    ("wait", "found"),
    [("", 1), ("s_waitcnt lgkmcnt(1)", 1), ("s_waitcnt lgkmcnt(0)", 0), ("s_wait_dscnt 0x0", 0)],
)
def test_store_that_reaches_a_barrier_by_the_back_edge_is_seen(wait, found):
    loop = [".Lloop:", wait, "s_barrier", "ds_write_b32 v0, v1", "s_cbranch_scc1 .Lloop"]
    assert count_early_barriers("\n".join([*loop, "s_endpgm"])) == found


def instructions_per_weight(plan, compiled):
    schedule = plan.schedule
    block_count = schedule.passes if schedule.async_copy else schedule.stages  # Per iteration.
    return (
        len(compiled.main_loop) * schedule.lanes / (plan.tile[1] * schedule.block_k * block_count)
    )


@pytest.mark.parametrize("n", [4096, 11008])
@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize(
    ("name", "dtype", "limit"),
    [("sm_90", F16, 3), ("sm_90", BF16, 3), ("gfx942", F16, 2.5), ("gfx942", BF16, 3)],
)
def test_int4_decode_instructions_per_weight(name, limit, dtype, m, n):
    figure = instructions_per_weight(*check(name, create_problem(name, m, dtype, 4, n=n)))
    print(f"{name} {dtype} {m}x{n}x4096: {figure:.2f} instructions per weight")
    assert 1 < figure < limit


# Each limit is on instructions per weight at one row, in bfloat16: on sm_90, and on gfx942.
@pytest.mark.parametrize(
    ("encoding", "limits"),
    [
        ("fp8", (3.8, 4.3)),
        ("nvfp4", (3.8, 5.8)),
        ("mxfp4", (3.8, 4.8)),
        ("nf4", (6.3, 7.3)),
        ("Q4_K", (4.4, 6.3)),
        ("Q6_K", (5.6, 8.2)),
    ],
)
@pytest.mark.parametrize("name", ONE_OF_EACH[:2])
def test_other_encodings_instructions_per_weight(name, encoding, limits):
    stored = Layer(4096, 4096, encoding=encoding).get_encoding(BF16)
    problem = create_weight_problem(get_backend_by_name(name), 1, 4096, 4096, BF16, stored, DEFAULT)
    figure = instructions_per_weight(*check(name, problem))
    print(f"{name} {encoding}: {figure:.2f} instructions per weight")
    assert 1 < figure < limits[ONE_OF_EACH.index(name)]


@pytest.mark.parametrize(
    ("name", "encoding", "dtype", "m"),
    [
        ("sm_90", "nvfp4", F16, 256),
        ("sm_90", "mxfp4", BF16, 256),
        ("sm_90", "nf4", F16, 256),
        ("sm_90", "Q2_K", F16, 16),
        ("sm_89", "fp8", F16, 64),
        ("sm_75", "nvfp4", F16, 1),
        ("gfx90a", "nvfp4", F16, 64),
        ("gfx1100", "Q6_K", F16, 16),
        ("gfx1201", "IQ4_XS", BF16, 64),
    ],
)
def test_other_encodings_compile_without_spills(name, encoding, dtype, m):
    stored = Layer(4096, 4096, encoding=encoding).get_encoding(dtype)
    backend = get_backend_by_name(name)
    check(name, create_weight_problem(backend, m, 4096, 4096, dtype, stored, DEFAULT))


@pytest.mark.parametrize("name", ONE_OF_EACH[:2])
@pytest.mark.parametrize("bits", [4, None])
def test_every_candidate_gemm_tile(name, bits):
    problem, options = create_problem(name, 256, BF16, bits), replace(MMA_SYNC, split_k=1)
    for _, plan in list_candidate_plans(TARGETS[name], problem, options):
        assert count(check_plan(name, problem, plan).main_loop, WIDE_LOAD) > 0


@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize(("m", "dtype"), [(1, F16), (64, BF16)])
def test_mfma_32(name, m, dtype):
    options = mmaops.Options(amd=mmaops.AmdOptions(matrix_instr_nonkdim=32))
    plan, _ = check(name, create_problem(name, m, dtype, 4, options), options)
    assert "32x32" in plan.intrinsic


def test_waves_per_eu_bounds_the_registers():
    options = mmaops.Options(kernel="gemm", amd=mmaops.AmdOptions(waves_per_eu=4))
    problem = create_problem("gfx942", 4096, BF16, None)
    assert check("gfx942", problem, GEMM)[1].registers > 512 // 4
    assert check("gfx942", problem, options)[1].registers <= 512 // 4


def create_variants(problem):
    """The awkward kinds of one int4 problem."""
    k, weight = problem.k, problem.b
    codes = Quantization(
        Encoding.for_plain_codes(torch.int8, BF16, 128), Strided(BF16, k // 128, 1), None
    )
    transposed, loose = Strided(BF16, 1, 4096, (4096 * k,)), Strided(BF16, k + 1, 1, (1,), 2)
    batched = problem._replace(batch=(2,), out=problem.out._replace(batch=(problem.m * problem.n,)))
    return {
        "float zeros": problem._replace(
            b=replace(
                weight, encoding=replace(weight.encoding, group_size=32, zero_point_dtype=F32)
            )
        ),
        "act-order": problem._replace(b=replace(weight, act_order=True)),
        "dense packed": problem._replace(b=replace(weight, encoding=Encoding.for_dense(BF16))),
        "float32": problem._replace(a=Strided(F32, k, 1), out=Strided(F32, problem.n, 1)),
        "codes": problem._replace(b=Strided(torch.int8, k, 1, quantization=codes)),
        "transposed": batched._replace(a=transposed, b=transposed),
        "misaligned": batched._replace(a=loose, b=loose),
    }


@pytest.mark.parametrize("variant", create_variants(create_problem("sm_90", 8, BF16, 4)))
@pytest.mark.parametrize(("m", "options"), [(8, DEFAULT), (1024, GEMM)])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_irregular_traits(name, m, options, variant):
    check(name, create_variants(create_problem(name, m, BF16, 4))[variant], options)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_library_helper_kernels(name):
    problem = create_problem(name, 4096, BF16, 4)._replace(activation="gelu")
    plan, _ = check(name, problem, LIBRARY)
    dequantize, _ = list_kernel_sources(TARGETS[name], problem, plan)
    instructions = disassemble(dequantize).instructions
    assert count(instructions, WIDE_LOAD) and count(
        instructions, r"STG.*128|global_store_.*(x4|128)"
    )


@pytest.mark.parametrize(
    ("tokens", "act_order"), [(1, False), (16, False), (512, False), (2, True)]
)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_expert_kernels(name, tokens, act_order):
    def create_stack(n, k):
        return replace(
            create_problem(name, 1, BF16, 4, n=n, k=k).b, experts=128, act_order=act_order
        )

    up, ids = create_stack(768, 2048), Strided(torch.int64, 8, 1)
    weights = {"gate": up, "up": up, "down": create_stack(2048, 768)}
    operands = (Strided(BF16, 2048, 1, (0,)), ids, ids._replace(dtype=F32), weights, {})
    problem = ExpertProblem(tokens, 8, *operands, "silu", Gating(), BF16)
    plan = get_backend_by_name(name).plan_experts(problem, DEFAULT)
    launches = list_expert_launches(TARGETS[name], problem, plan)
    assert plan.fuses_gate != act_order
    assert tokens > 1 or len(launches) == 3, "gate and up; down; the weighted sum"
    product = check_sources(dict.fromkeys(launch.source for launch in launches), plan.first)
    assert count(product.main_loop, WIDE_LOAD) > 0


def test_hoppers_decode_prefetches_waits_and_only_then_loads():
    _, compiled = check("sm_90", create_problem("sm_90", 1, BF16, 4))
    wait = compiled.instructions.index("ACQBULK")
    before = compiled.instructions[:wait]
    assert count(before, "PREEXIT") and count(before, r"UBLKPF\.L2")
    assert compiled.registers <= 128, "the next kernel must fit beside this one"


def test_hoppers_cluster_needs_no_second_launch():
    problem = create_problem("sm_90", 1, BF16, 4, n=512, k=8192)
    plan = get_backend_by_name("sm_90").plan(problem, DEFAULT)
    (source,) = list_kernel_sources(TARGETS["sm_90"], problem, plan)
    assert plan.schedule.split > 1 and disassemble(source).spill_bytes == 0
    assert count(disassemble(source).instructions, "UCGABAR_WAIT") == 2


@pytest.mark.parametrize(("dtype", "bits", "split_k"), [(BF16, 4, 1), (F16, 8, 2), (F16, None, 1)])
def test_wgmma_at_every_tile(dtype, bits, split_k):
    problem, options = create_problem("sm_90", 128, dtype, bits), replace(WGMMA, split_k=split_k)
    for _, plan in list_candidate_plans(TARGETS["sm_90"], problem, options):
        compiled = check_plan("sm_90", problem, plan)
        assert count(compiled.instructions, "USETMAXREG") == 2
        assert compiled.registers == 168, "with fewer, setmaxnreg.inc would never return"
        assert count(compiled.instructions, "UBLKCP") == 1
        # One fence for each step: the compiler has not serialised the instructions.
        assert count(compiled.main_loop, r"WARPGROUP\.ARRIVE") == 2


def test_bfloat16_is_rounded_in_hardware():
    for m in (1, 64):
        _, compiled = check("sm_90", create_problem("sm_90", m, BF16, 4))
        assert count(compiled.instructions, r"F2FP\.BF16") > 0


def test_write_to_a_fragment_in_flight_is_a_hazard():
    multiply = "/*0010*/ HGMMA.64x32x16.F32 R24, R64, gdesc[UR8], R24, gsb0 ;\n"
    load, wait = "/*0020*/ LDS.128 R64, [R2] ;\n", "/*0030*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;\n"
    assert count_wgmma_hazards(multiply + load + wait) == 1
    assert count_wgmma_hazards(multiply + wait + load) == 0
