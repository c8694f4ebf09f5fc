"""Two real gloo processes. Each scenario runs on both; one launch serves them all."""

import itertools
import json
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from reference import TOLERANCE, assert_close, random_weight, reference
from targets import override_target
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_mmaops as mmaops

op = torch.ops.mmaops.matmul
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@scenario
def every_placement_of_dense_operands(mesh):
    for a_shape, b_shape in [
        ((2, 5, 8), (8, 7)),
        ((8,), (3, 8, 4)),
        ((2, 1, 4, 8), (3, 8, 4)),
        ((4, 8), (8,)),
    ]:
        a, b = torch.randn(a_shape), torch.randn(b_shape)
        bias, residual = torch.randn((a @ b).shape[-1]), torch.randn((a @ b).shape)
        expected = reference(a, b, bias, None, "silu", residual)
        bias, residual = (distribute_tensor(x, mesh, [Shard(0)]) for x in (bias, residual))
        choices = ([Replicate(), *map(Shard, range(x.ndim))] for x in (a, b))
        for of_a, of_b in itertools.product(*choices):
            x, y = distribute_tensor(a, mesh, [of_a]), distribute_tensor(b, mesh, [of_b])
            assert_close(op(x, y).full_tensor(), reference(a, b))
            assert_close(op(x, y, bias, None, "silu", residual).full_tensor(), expected)


@scenario
def matching_placements_need_no_communication(mesh):
    a, b = torch.randn(4, 8), torch.randn(8, 6)
    for of_a, of_b, of_out in [
        (Replicate(), Shard(1), Shard(1)),
        (Shard(0), Replicate(), Shard(0)),
        (Shard(1), Shard(0), Partial()),
    ]:
        x, y = distribute_tensor(a, mesh, [of_a]), distribute_tensor(b, mesh, [of_b])
        with CommDebugMode() as communication:
            assert op(x, y).placements == (of_out,)
        assert communication.get_total_counts() == 0


@scenario
def dense_gradients(mesh):
    a, b, bias = (torch.randn(shape, requires_grad=True) for shape in [(2, 4, 8), (8, 6), (6,)])
    expected_grads = torch.autograd.grad(
        reference(a, b, bias, activation="gelu").sum(), (a, b, bias)
    )
    placed = [
        distribute_tensor(x, mesh, [p])
        for x, p in [(a, Shard(2)), (b, Shard(0)), (bias, Replicate())]
    ]
    grads = torch.autograd.grad(op(*placed, activation="gelu").full_tensor().sum(), placed)
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert_close(grad.full_tensor(), expected_grad)


def create_layer(n, k, **quantization):
    weight = random_weight(n, k, dtype=torch.float32, **quantization)
    return mmaops.Linear.from_weight(weight, torch.randn(n))


def check_mlp(mesh, hidden, first, second, **settings):
    model = nn.Sequential(
        create_layer(hidden, 128, **first), nn.ReLU(), create_layer(48, hidden, **second)
    )
    x = torch.randn(3, 128, requires_grad=True)
    inner = reference(x, model[0].weight.t(), model[0].bias, activation="relu")
    expected = reference(inner, model[2].weight.t(), model[2].bias)
    unsharded_bytes = [model[i].weight.nbytes for i in (0, 2)]

    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, **settings)
    for i, nbytes in zip((0, 2), unsharded_bytes, strict=True):
        local = model[i].weight._local_tensor
        assert local.buffer.untyped_storage().nbytes() < 0.7 * nbytes
    # Before torch 2.13, DTensor.from_local fails in inference mode on an input that requires grad.
    for mode, model_input in ((torch.no_grad, x), (torch.inference_mode, x.detach())):
        with mode():
            assert_close(model(model_input), expected, quantized=True)
    (grad,) = torch.autograd.grad(model(x).sum(), x)
    assert_close(grad, torch.autograd.grad(expected.sum(), x)[0], quantized=True)
    return model, x, expected


@scenario
def packed_layers_hold_only_their_shards(mesh):
    check_mlp(mesh, 512, {"group_size": 32, "act_order": True}, {})
    check_mlp(mesh, 512, {"bits": None}, {"bits": 8, "group_size": -1}, src_data_rank=None)


@scenario
def packed_layers_on_an_emulated_gpu(mesh):
    with override_target("sm_90"):
        check_mlp(mesh, 512, {}, {})


@scenario
def packed_layers_compile(mesh):
    model, x, expected = check_mlp(mesh, 512, {}, {})
    with torch.no_grad():
        out = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    assert_close(out, expected, quantized=True)


@scenario
def split_through_a_group_is_exact(mesh):
    check_mlp(mesh, 640, {}, {"group_size": 128, "zeros": "float"})


@scenario
def uneven_columns_sharded_in_inference_mode(mesh):
    with torch.inference_mode():
        model, x = create_layer(33, 64), torch.randn(2, 64)
        expected = reference(x, model.weight.t(), model.bias)
        parallelize_module(model, mesh, ColwiseParallel(output_layouts=Replicate()))
        assert_close(model(x), expected, quantized=True)


@scenario
def inexact_splits_are_rejected(mesh):
    with pytest.raises(ValueError, match="act-order"):
        parallelize_module(create_layer(8, 256, act_order=True), mesh, RowwiseParallel())
    with pytest.raises(ValueError, match="group_size=32"):
        parallelize_module(create_layer(8, 80, group_size=32), mesh, RowwiseParallel())


@scenario
def plain_tensor_among_dtensors_is_rejected(mesh):
    x = distribute_tensor(torch.ones(4, 4), mesh)
    with pytest.raises(ValueError, match="bias must be a DTensor"):
        op(x, x, torch.ones(4))


def run_rank(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    mesh, failures = init_device_mesh("cpu", (2,)), {}
    for name, function in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            function(mesh)
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    Path(directory, f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    directory, tests = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[1]
    program = (
        "import runpy, sys; sys.path.append(sys.argv[1]);"
        "runpy.run_path(sys.argv[2])['run_rank'](int(sys.argv[3]), sys.argv[4])"
    )
    ranks = [
        subprocess.Popen([sys.executable, "-c", program, tests, __file__, rank, directory])
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(failures, name):
    for rank_failures in failures:
        assert not rank_failures[name], rank_failures[name]


def test_rule_loads_when_dtensor_is_imported_second():
    program = (
        "import sys, torch_mmaops; assert 'torch.distributed.tensor' not in sys.modules;"
        "import torch.distributed.tensor; assert 'torch_mmaops.integrations.dtensor' in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_torchrun_example():
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    output = subprocess.check_output([*torchrun, "--local-addr=127.0.0.1", example], text=True)
    differences = re.findall(r"50% of each weight, relative difference (\d\.\de[-+]\d\d)", output)
    assert len(differences) == 2
    assert all(float(x) <= TOLERANCE[torch.bfloat16] for x in differences)
