import logging
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from reference import (
    ACTIVATIONS,
    TOLERANCE,
    assert_close,
    compute_relative_error,
    random_weight,
    reference,
)
from targets import override_target
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import torch_mmaops as mmaops
from torch_mmaops.integrations.inductor import LoweringPass, lowering
from torch_mmaops.schedule.call import CALL_VERSION

# Four roundings to bfloat16: what is compiled here chains several products.
CHAIN_TOLERANCE = 2 * TOLERANCE[torch.bfloat16]


@pytest.fixture(autouse=True)
def _reset_compiler(caplog):
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "torch_mmaops.compile")
    # A cached graph would skip the pass.
    with torch._inductor.config.patch(fx_graph_cache=False), torch.no_grad():
        yield


def randn(*shape):
    return torch.randn(shape).bfloat16()


def compile_and_run(function, *args, **options):
    """The compiled function's result, and the calls that its generated code makes."""
    compiled = torch.compile(function, backend="mmaops", fullgraph=True, **options)
    out, sources = run_and_get_code(compiled, *args)
    body = "".join(source.split("def call(")[1].split("\ndef ")[0] for source in sources)
    markers = ("torch.ops.mmaops.", "extern_kernels.", "cpp_fused")
    lines = [line for line in body.splitlines() if "#" not in line and "assert" not in line]
    return out, [line for line in lines if any(marker in line for marker in markers)]


def reads_plain_codes(line):
    """Whether a line of generated code calls the raw matmul with `scales`, which follows `call`."""
    return re.search(r"mmaops\._matmul.*', (?!None)\w", line) is not None


def run_in_float64(function, *args):
    return function(*(x.double() if x.is_floating_point() else x for x in args))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(64, 96, dtype=torch.bfloat16) for _ in range(2))
        self.down = nn.Linear(96, 64, dtype=torch.bfloat16)
        self.up.bias = None

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))

    def compute_reference(self, x):
        gate = reference(x, self.gate.weight.t(), self.gate.bias, activation="silu")
        hidden = reference(x, self.up.weight.t(), scale=gate)
        return reference(hidden, self.down.weight.t(), self.down.bias, residual=x)


def hand_written_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize("activation", [*ACTIVATIONS.values(), hand_written_gelu])
def test_full_epilogue_folds_into_one_call(activation):
    def function(x, w, scale, bias, residual):
        return residual + activation(F.linear(x, w) * scale + bias)

    args = randn(2, 3, 64), randn(40, 64) / 8, randn(40), randn(3, 1), randn(2, 3, 40)
    out, calls = compile_and_run(function, *args)
    assert len(calls) == 1 and "mmaops._matmul" in calls[0]
    assert_close(out, run_in_float64(function, *args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, y: torch.sigmoid(1.702 * (h := x @ w)) * h,  # Close to gelu, but not it.
        lambda x, w, y: F.silu(h := x @ w) + h,  # The product has another user.
        lambda x, w, y: (x @ w + y[0]) * y[1],  # Out of the epilogue's order.
        lambda x, w, y: x @ w + y,  # The addition broadcasts the product.
        lambda x, w, y: (2 - x @ w) / 4,
        lambda x, w, y: torch.addmm(y[0], x, w, alpha=0.5).t().relu().reshape(-1),
    ],
)
def test_unfoldable_epilogues_match_reference(function):
    args = torch.randn(4, 64), torch.randn(64, 8) / 8, torch.randn(2, 4, 8)
    assert_close(compile_and_run(function, *args)[0], run_in_float64(function, *args))


def test_broadcast_copy_is_eliminated():
    q, k = randn(2, 3, 4, 1, 32), randn(2, 3, 1, 50, 32)
    out, calls = compile_and_run(lambda q, k: q @ k.mT, q, k)
    assert len(calls) == 1 and "mmaops" in calls[0]
    assert_close(out, reference(q, k.mT))


@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_mlp_is_three_calls_and_reads_live_weights(target):
    model, x = MLP(), randn(2, 3, 64)
    with override_target(target):
        out, calls = compile_and_run(model, x)
        assert len(calls) == 3 and all("mmaops" in call for call in calls)
        assert compute_relative_error(out, model.compute_reference(x)) < CHAIN_TOLERANCE
        model.down.weight.data.mul_(-3)
        out = torch.compile(model, backend="mmaops", fullgraph=True)(x)
    assert compute_relative_error(out, model.compute_reference(x)) < CHAIN_TOLERANCE


def test_one_graph_serves_every_batch_size():
    model, counter = MLP(), CompileCounterWithBackend("mmaops")
    model.up = mmaops.Linear.from_linear(model.up, group_size=32)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for rows in (5, 2, 16, 17, 64, 700):
        x = randn(rows, 64)
        assert compute_relative_error(compiled(x), model.compute_reference(x)) < CHAIN_TOLERANCE
    assert counter.frame_count == 1


def grouped(x, codes, scales, zeros):
    w = (codes.view(24, 4, 32).to(x.dtype) - zeros.unsqueeze(-1)) * scales.unsqueeze(-1)
    return F.linear(x, w.view(24, 128)).relu()


def repeated(x, codes, scales, zeros):
    w = scales.repeat_interleave(32, 1) * (codes - zeros.repeat_interleave(32, dim=1))
    return x @ w.t()


def summed_over_groups(x, codes, scales, zeros):
    w = (codes.reshape(24, 4, 32).float() - zeros[..., None].float()) * scales[..., None].float()
    return torch.einsum("bmgk,ngk->bmn", x.view(2, 3, 4, 32), w.to(x.dtype))


def a_row_per_group(x, codes, scales, zeros):
    w = (codes.view(-1, 32).to(x.dtype) - zeros.view(-1, 1)) * scales.view(-1, 1)
    return F.linear(x, w.view(24, 128))


def per_channel(x, codes, scales, zeros):
    return F.linear(x, codes.to(x.dtype) * scales[:, :1])


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (grouped, "sm_90"),
        *(
            (f, "cpu")
            for f in (grouped, repeated, summed_over_groups, a_row_per_group, per_channel)
        ),
    ],
)
def test_dequantize_then_matmul_is_one_kernel(function, target):
    codes = torch.randint(16, (24, 128), dtype=torch.uint8)
    args = randn(2, 3, 128), codes, randn(24, 4), (torch.rand(24, 4) * 15).bfloat16()
    with override_target(target):
        out, calls = compile_and_run(function, *args)
        assert len(calls) == 1 and reads_plain_codes(calls[0])
        assert_close(out, run_in_float64(function, *args))
        codes.random_(16)
        out = torch.compile(function, backend="mmaops", fullgraph=True)(*args)
    assert_close(out, run_in_float64(function, *args))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("cast", [lambda c: c.bfloat16().t(), lambda c: c.t().bfloat16()])
def test_codes_that_are_scaled_after_the_product_are_read_in_place(cast, target):
    x, codes, scales = randn(3, 64), torch.randint(-128, 128, (24, 64)).char(), randn(24)
    with override_target(target):
        out, calls = compile_and_run(
            lambda x, codes, scales: x @ cast(codes) * scales, x, codes, scales
        )
    assert reads_plain_codes(calls[-1])
    assert_close(out, reference(x, codes.t().float(), scale=scales))


def test_dequantize_with_a_constant_zero_point_and_symbolic_sizes():
    def function(x, codes, scales):
        return x @ ((codes.float() - 8) * scales).flatten(1).t()

    args = torch.randn(3, 64), torch.randint(16, (8, 2, 32)).byte(), torch.rand(8, 2, 1)
    out, calls = compile_and_run(function, *args, dynamic=True)
    assert reads_plain_codes(calls[-1])
    assert_close(out, function(*args).double(), quantized=True)


def unpack_words(words, dim):
    """The 4-bit fields of int32 `words`, in order along `dim`."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32).view([8, 1] if dim == 0 else [8])
    return (words.unsqueeze(dim + 1) >> shifts & 15).flatten(dim, dim + 1)


def to_float8(codes):
    return (codes.float() - 7.5).to(torch.float8_e4m3fn)


# Each takes codes [64, 128], words [64, 16], and scales and zeros [64, 2], and gives b [128, 64].
WEIGHT_PATTERNS = {
    "offsets": lambda q, w, s, z: (z[..., None] + q.view(64, 2, 64) * s[..., None]).flatten(1).t(),
    "zeros and offsets": lambda q, w, s, z: ((q.float() - 8) * s[:, :1] - z[:, :1]).t(),
    "wrapped bytes": lambda q, w, s, z: ((q - 8).float() * s[:, :1]).t(),
    "[K, N] per channel": lambda q, w, s, z: q.view(128, 64).float() * s[:, 0],
    "[K, N] in groups": lambda q, w, s, z: (
        (q.view(2, 64, 64) - z.view(2, 1, 64)) * s.view(2, 1, 64)
    ).view(128, 64),
    "words along K": lambda q, w, s, z: ((unpack_words(w, 1) - 8) * s.repeat_interleave(64, 1)).t(),
    "words grouped after the zero point": lambda q, w, s, z: (
        ((unpack_words(w, 1) - 8).view(64, 2, 64) * s[..., None]).view(64, 128).t()
    ),
    "GPTQ words": lambda q, w, s, z: (
        (unpack_words(w.view(16, 64), 0).view(2, 64, 64) - z.view(2, 1, 64)) * s.view(2, 1, 64)
    ).view(128, 64),
    "float8 per tensor": lambda q, w, s, z: (to_float8(q).float() * s[0, 0]).t(),
    "float8 in blocks": lambda q, w, s, z: (
        (to_float8(q).float().view(2, 32, 2, 64) * s[:2].view(2, 1, 2, 1)).view(64, 128).t()
    ),
    "float8 scales": lambda q, w, s, z: (q.float() * to_float8(z[:, :1]).float()).t(),
}


@pytest.mark.parametrize("name", WEIGHT_PATTERNS)
def test_weight_pattern_reads_codes(name):
    weight, x = WEIGHT_PATTERNS[name], torch.randn(3, 128)
    codes, words = torch.randint(16, (64, 128)).byte(), torch.randint(2**31, (64, 16)).int()
    operands = codes, words * 2, torch.randn(64, 2), torch.rand(64, 2) * 15
    lowered = []
    after = [LoweringPass(), lambda graph: lowered.extend(graph.nodes)]
    options = {"post_grad_custom_pre_pass": LoweringPass(after=after)}
    out = torch.compile(lambda x, *rest: x @ weight(*rest), options=options)(x, *operands)
    (call,) = (node for node in lowered if node.target is torch.ops.mmaops._matmul.default)
    assert call.args[1].meta["val"].itemsize == 1
    assert_close(out, reference(x, weight(*operands)), quantized=True)


def test_data_dependent_sizes_compile():
    def multiply_selected(a, b, mask):
        indices = mask.nonzero()[:, 0]
        return torch.bmm(a[indices], b[indices]), a[0, :, indices] @ b[0, indices]

    args = torch.randn(4, 3, 64), torch.randn(4, 64, 8), torch.tensor([1, 0, 1, 1])
    actual = torch.compile(multiply_selected, backend="mmaops", fullgraph=True)(*args)
    for out, expected in zip(actual, run_in_float64(multiply_selected, *args), strict=True):
        assert_close(out, expected)


@pytest.mark.parametrize(
    "weight",
    [
        lambda codes, s: ((codes.int() << 6 & 511) * s).flatten(1).t(),  # Nine bits.
        lambda codes, s: (codes.float() * s).flatten(1),  # The sum runs across the groups.
        lambda codes, s: (codes.float() * s).transpose(1, 2).reshape(64, 64).t(),
    ],
)
def test_near_miss_dequantize_patterns_are_not_matched(weight):
    args = torch.randn(3, 64), torch.randint(16, (64, 2, 32)).byte(), torch.rand(64, 2, 1)
    out, calls = compile_and_run(lambda x, codes, s: x @ weight(codes, s), *args)
    assert not any(map(reads_plain_codes, calls))
    assert_close(out, reference(args[0], weight(*args[1:])))


def test_frozen_weights_are_packed_and_never_served_from_another_model(caplog):
    x = randn(3, 64)
    with torch._inductor.config.patch(
        {"freezing": True, "fx_graph_cache": True, "cpp.weight_prepack": False}
    ):
        for model in (MLP(), MLP()):
            torch.compiler.reset()
            out = torch.compile(model, backend="mmaops")(x)
            assert compute_relative_error(out, model.compute_reference(x)) < CHAIN_TOLERANCE
    assert caplog.text.count("frozen weight packed") == 6


def test_log_gives_rejection_reason(caplog):
    x = torch.randn(4, 8, dtype=torch.float64)
    compile_and_run(lambda x: x @ x.t(), x)
    assert "left alone: there is no kernel for torch.float64" in caplog.text


def test_pass_works_in_plain_inductor_after_another_pass():
    seen = []
    model, x = MLP(), randn(3, 64)
    options = {"post_grad_custom_pre_pass": LoweringPass(after=seen.append)}
    out, (code,) = run_and_get_code(torch.compile(model, options=options), x)
    assert "mmaops._matmul" in code and len(seen) == 1
    assert compute_relative_error(out, model.compute_reference(x)) < CHAIN_TOLERANCE


@pytest.mark.parametrize("backend", ["inductor", "mmaops"])
def test_packed_weight_compiles_through_every_interface(backend):
    w, x = random_weight(64, 64, 4, 32, dtype=torch.bfloat16), randn(3, 2, 64).transpose(0, 1)

    def function(x):
        options = mmaops.Options(batch_invariant=True)
        return (
            F.linear(x, w),
            x @ w.T,
            torch.ops.mmaops.matmul(x, w.t()),
            mmaops.matmul(x, w.t()),
            mmaops.linear(x, w, options=options),
        )

    for out in torch.compile(function, backend=backend, fullgraph=True, mode="reduce-overhead")(x):
        assert_close(out, reference(x, w.t()))


def test_rows_may_depend_on_data():
    w, x, bias = random_weight(32, 64, dtype=torch.bfloat16), randn(9, 64), randn(1, 32)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        out, _ = compile_and_run(lambda x, rows: mmaops.linear(x[rows], w, bias), x, x[:, 0] > 0)
    assert_close(out, reference(x[x[:, 0] > 0], w.t(), bias))


def test_compiled_training_step():
    w = random_weight(32, 64, 4, 32, dtype=torch.float32)
    x, down = torch.randn(5, 64), (torch.randn(64, 64) / 8).requires_grad_()
    with torch.enable_grad():
        step = torch.compile(
            lambda x: mmaops.linear(x @ down, w, activation="silu"),
            backend="mmaops",
            fullgraph=True,
        )
        (grad,) = torch.autograd.grad(step(x).sum(), down)
        loss = reference(x @ down, w.t(), activation="silu").sum()
        assert_close(grad, torch.autograd.grad(loss, down)[0], quantized=True)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict, tmp_path):
    model = MLP()
    model.up = mmaops.Linear.from_linear(model.up, group_size=32)
    rows = {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(model, (randn(4, 64),), dynamic_shapes=(rows,), strict=strict)
    assert "mmaops" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    x = randn(33, 64)
    for variant in (
        program,
        program.run_decompositions(),
        torch.export.load(tmp_path / "model.pt2"),
    ):
        assert (
            compute_relative_error(variant.module()(x), model.compute_reference(x))
            < CHAIN_TOLERANCE
        )


def export_mlp(model):
    model.up = mmaops.Linear.from_linear(model.up, group_size=32)
    rows = {0: torch.export.Dim("rows", min=2)}
    return torch.export.export(model, (randn(4, 64),), dynamic_shapes=(rows,))


def test_aot_inductor_package_runs_packed_weights(tmp_path):
    model, path = MLP(), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(export_mlp(model), package_path=path)
    loaded, x = torch._inductor.aoti_load_package(path), randn(33, 64)
    assert compute_relative_error(loaded(x), model.compute_reference(x)) < CHAIN_TOLERANCE


def test_exported_program_of_another_call_version_is_rejected():
    module = export_mlp(MLP()).run_decompositions().module()
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.mmaops._matmul.default)
    node.args = tuple(x.replace(CALL_VERSION, "v1") if isinstance(x, str) else x for x in node.args)
    module.recompile()
    with pytest.raises(ValueError, match="export or compile the program again"):
        module(randn(4, 64))


def test_uuid_covers_options_and_every_source_file(tmp_path, monkeypatch):
    package = tmp_path / "package"
    ignored = shutil.ignore_patterns("csrc", "__pycache__", "*.so")
    shutil.copytree(lowering._PACKAGE_DIRECTORY, package, ignore=ignored)
    monkeypatch.setattr(lowering, "_PACKAGE_DIRECTORY", package)
    uuids = [LoweringPass(mmaops.Options(batch_invariant=True)).uuid(), LoweringPass().uuid()]
    assert LoweringPass().uuid() == uuids[-1]

    paths = [*package.rglob("*.py"), package / "_C.abi3.so"]
    assert package / "schedule/gpu/planner.py" in paths
    for path in paths:
        with path.open("a") as file:
            file.write("#")
        lowering._compute_source_digest.cache_clear()
        uuids.append(LoweringPass().uuid())
    assert len(set(uuids)) == len(uuids)


def test_backend_needs_no_import():
    program = "import torch; print(torch._dynamo.lookup_backend('mmaops').__module__)"
    assert "torch_mmaops" in subprocess.check_output([sys.executable, "-c", program], text=True)
