import json

import pytest
import torch
from reference import MODEL_TOLERANCE

from torch_mmaops.__main__ import main
from torch_mmaops.bench import Contender, Layer, Weight, mmaops, run_layer, torch_peers
from torch_mmaops.bench.contenders import prepare_rotation
from torch_mmaops.bench.harness import run_chain
from torch_mmaops.bench.report import create_json_record, table
from torch_mmaops.commands import bench

pytestmark = pytest.mark.usefixtures("tiny")
CPU = torch.device("cpu")
LAYER = Layer(32, 256)
SMALL = ["bench", "--device", "cpu", "--shapes", "32x256"]


def run(*contenders, layer=LAYER, rows=(1,)):
    return list(run_layer(layer, rows, contenders, CPU, seconds=0))


def dense(name, after=lambda out: out, dtypes=(torch.float32,), **kwargs):
    def prepare(weight, dtype):
        return prepare_rotation(weight, lambda x, w: after(x @ w.t()), weight.dense(dtype))

    return Contender(name, prepare, dtypes, **kwargs)


@pytest.mark.parametrize("bits", [4, 8, None])
def test_every_built_in_contender_computes_the_product(bits):
    ours = [mmaops(torch.float16), mmaops(torch.float32, "other", group_size=32, act_order=True)]
    contenders = [*ours, *torch_peers(bits, CPU)]
    for trial in run(*contenders, layer=Layer(1040, 256, bits, activations="swiglu"), rows=(1, 3)):
        assert [result.name for result in trial.results] == [c.name for c in contenders]
        assert all(
            0 < result.error < MODEL_TOLERANCE[torch.bfloat16] and not result.wrong
            for result in trial.results
        )


def test_weights_rotate_over_three_times_the_cache_at_distinct_addresses():
    addresses = set()

    def prepare(weight, dtype):
        def call(x, w):
            addresses.add(w.data_ptr())
            return x @ w.t()

        return prepare_rotation(weight, call, weight.dense(dtype))

    list(run_layer(Layer(8, 128), [1], [Contender("spy", prepare, [torch.float32])], CPU, 2))
    assert len(addresses) * 8 * 128 * 4 == 3 * 8 << 10


@pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (4, True), (8, True), (None, False)])
def test_chain_neither_underflows_nor_overflows(bits, symmetric):
    layer = Layer(1024, 1024, bits, symmetric=symmetric)
    x, weight = layer.create_inputs(1), Weight(layer, CPU, 0).dense(torch.float32)
    out = run_chain([lambda x: x @ weight.t()] * 40, x, between=False)
    assert 0.02 < out.norm() / x.norm() < 50


def test_peer_is_timed_in_its_fastest_dtype(tiny):
    tried = []

    def after(out):
        tried.append((out.dtype, len(out)))
        tiny.sleep({torch.float16: 9, torch.bfloat16: 2 / len(out), torch.float32: 1}[out.dtype])
        return out

    peer = dense("peer", after, [torch.float16, torch.bfloat16, torch.float32])
    chosen = [trial.results[0].dtype for trial in run(peer, rows=(1, 4))]
    assert chosen == [torch.float32, torch.bfloat16]
    assert (torch.float16, 4) not in tried


def test_speedup_is_over_the_best_correct_and_accurate_peer(tiny):
    def taking(seconds, factor=1):
        return lambda out: tiny.sleep(seconds - tiny.tick) or out * factor

    (trial,) = run(
        dense("mmaops", taking(1), ours=True),
        dense("slow", taking(8)),
        dense("best", taking(4)),
        dense("int8 activations", taking(2), accurate=False),
        dense("broken", taking(0.5, float("nan"))),
    )
    ours = trial.results[0]
    assert trial.speedup(ours) == pytest.approx(4)
    assert trial.speedup(ours, "int8 activations") == pytest.approx(2)
    assert trial.speedup(ours, "broken") is trial.speedup(ours, "absent") is None
    assert ours.bandwidth == pytest.approx(32 * 256 * 4)
    assert "nan WRONG" in table(trial)
    json.dumps(create_json_record({}, [trial]), allow_nan=False)


def create_raising_contender(name, error, **keywords):
    def raise_error(out):
        raise error

    return dense(name, raise_error, **keywords)


@pytest.mark.parametrize(
    "error", [NotImplementedError("reason\ndetails"), ModuleNotFoundError("reason", name="peer")]
)
def test_absent_or_refusing_peer_is_skipped(error):
    (trial,) = run(mmaops(torch.float32), create_raising_contender("peer", error))
    assert (trial.skipped, trial.failed, trial.is_valid) == ({"peer": "reason"}, {}, True)


@pytest.mark.parametrize(
    "error", [NameError("reason"), ModuleNotFoundError("reason", name="peer.submodule")]
)
def test_raising_peer_fails_the_benchmark(error, monkeypatch, capsys):
    monkeypatch.setattr(bench, "torch_peers", lambda *_: [create_raising_contender("peer", error)])
    assert main([*SMALL, "--quick"]) == 1
    assert f"peer FAILED: {type(error).__name__}: reason" in capsys.readouterr().out


def test_our_exception_propagates():
    with pytest.raises(NotImplementedError, match="no kernel"):
        run(create_raising_contender("mmaops", NotImplementedError("no kernel"), ours=True))


@pytest.mark.parametrize("bits", ["16", "0"])
def test_commands_agree_on_dense_bits(bits, capsys):
    assert main([*SMALL, "--quick", "--bits", bits]) == 0
    assert "32x256 dense" in capsys.readouterr().out
    assert main(["explain", "4096", "--target", "sm_90", "--bits", bits]) == 0
    assert capsys.readouterr().out.startswith("library")


def test_command_prints_a_table(capsys):
    assert main([*SMALL, "--quick"]) == 0
    text = capsys.readouterr().out
    for words in ("32x256 int4 group 128, m = 1", "GB/s", "of peak", "torch int4", "read only"):
        assert words in text


def test_commands_json_names_the_device_and_versions(capsys):
    assert main([*SMALL, "--json", "--rows", "2", "--bits", "8", "--dtype", "float16"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["device"]
    assert record["versions"]["torch"] == torch.__version__
    ((trial),) = record["trials"]
    assert (trial["m"], trial["bits"], trial["results"][0]["dtype"]) == (2, 8, "float16")
    assert set(trial["results"][0]["speedup"]) == {"torch dense", "torch int8"}


def test_command_fails_if_our_result_is_wrong(monkeypatch):
    slightly_off = dense("mmaops", lambda out: out * 1.001, ours=True)
    monkeypatch.setattr(bench, "mmaops", lambda *args, **kwargs: slightly_off)
    assert main([*SMALL, "--quick"]) == 1


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--shapes", "4096", "NxK"),
        ("--shapes", "0x8", "at least 1"),
        ("--rows", "two", "at least 1"),
        ("--dtype", "int8", "bfloat16"),
        ("--device", "cuda:99", "cpu"),
        ("--group-size", "40", "multiple of 16"),
    ],
)
def test_bad_argument_is_a_usage_error(capsys, flag, value, words):
    with pytest.raises(SystemExit, match="2"):
        main([*SMALL, flag, value])
    assert words in capsys.readouterr().err.splitlines()[-1]
