import pytest
import torch
from reference import check_matmul, create_random_parts, random_weight

import torch_mmaops as mmaops
from torch_mmaops.schedule.call import CALL_VERSION, encode_call, encode_dequantize_call

raw = torch.ops.mmaops._matmul
A, B = torch.ones(4, 64), torch.ones(64, 8)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(4, 63)}, r"last axis of a must have the 64 .* got 63"),
        ({"a": torch.ones(())}, "a and b must have at least one axis"),
        ({"a": A.double(), "b": B.double()}, "dtype of a must be one of .*float16"),
        ({"a": A.long()}, "dtype of a"),
        ({"b": B.half()}, "b .* must have a's dtype"),
        ({"a": A.expand(2, 4, 64), "b": B.expand(3, 64, 8)}, "batch axes"),
        ({"bias": torch.ones(7)}, r"bias must broadcast to .*\[4, 8\], got \[7\]"),
        ({"scale": torch.ones(1, 4, 8)}, "scale must broadcast"),
        ({"residual": torch.ones(8).int()}, "dtype of residual"),
        ({"activation": "gleu"}, "activation must be one of .* did you mean 'gelu'"),
    ],
)
def test_bad_value_names_the_argument(device, change, message):
    arguments = {"a": A, "b": B} | change
    arguments = {k: x.to(device) if torch.is_tensor(x) else x for k, x in arguments.items()}
    for matmul in (mmaops.matmul, torch.ops.mmaops.matmul):
        with pytest.raises(ValueError, match=message):
            matmul(**arguments)


@pytest.mark.parametrize(
    "change",
    [
        {"x": [1.0]},
        {"x": None},
        {"weight": None},
        {"bias": 1.0},
        {"options": {}},
        {"activation": torch.relu},
    ],
)
def test_wrong_type_names_the_argument(change):
    for weight in (B.t(), mmaops.pack(B.t())):
        with pytest.raises(TypeError, match=f"{next(iter(change))} must be of type"):
            mmaops.linear(**{"x": A, "weight": weight} | change)


def test_operands_on_two_devices():
    with pytest.raises(ValueError, match="bias must be on a's device"):
        mmaops.matmul(A, B, torch.ones(8, device="meta"))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("name", ["a", "b", "bias", "scale", "residual"])
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_operand_is_named(name, convert):
    arguments = {"a": A, "b": B}
    arguments[name] = convert(arguments.get(name, A @ B))
    for matmul in (mmaops.matmul, torch.ops.mmaops.matmul):
        with pytest.raises(ValueError, match=f"layout of {name} must be .*strided"):
            matmul(**arguments)


def test_oversized_result_raises_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        mmaops.matmul(A[:1].expand(2**29, 64), B[:, :1].expand(64, 2**29))


def test_only_b_may_be_packed():
    with pytest.raises(TypeError, match="a must be a plain tensor"):
        mmaops.matmul(mmaops.pack(A), B)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 9}, ValueError, "bits must be one of .*4, .*8, got 9"),
        ({"encoding": "itn"}, ValueError, "encoding must be one of .*did you mean 'int'"),
        ({"bits": 4.0}, TypeError, "bits"),
        ({"group_size": 40}, ValueError, "group_size must be a positive multiple of 16"),
        ({"group_size": 0}, ValueError, "group_size"),
        ({"codes": torch.full((8, 64), 16, dtype=torch.uint8)}, ValueError, "codes .* got 16"),
        ({"codes": torch.zeros(8, 64)}, ValueError, "dtype of codes"),
        ({"codes": torch.zeros(64, dtype=torch.uint8)}, ValueError, "codes must be a dense matrix"),
        ({"scales": torch.ones(2, 8)}, ValueError, r"scales must have shape \[8, 2\]"),
        ({"zeros": torch.ones(8, 1)}, ValueError, "zeros must have shape"),
        ({"zeros": 8}, TypeError, "zeros"),
        ({"g_idx": torch.zeros(64, dtype=torch.int32)}, ValueError, "g_idx must give each group"),
        ({"g_idx": torch.arange(64) // 32 + 1}, ValueError, "g_idx"),
    ],
)
def test_pack_quantized_rejects_invalid_argument(change, error, message):
    with pytest.raises(error, match=message):
        mmaops.pack_quantized(**create_random_parts(8, 64, 4, 32) | change)


def test_option_typos_offer_the_nearest_name():
    with pytest.raises(TypeError, match="did you mean 'split_k'"):
        mmaops.Options(splitk=2)
    with pytest.raises(TypeError, match="did you mean 'matrix_instr_nonkdim'"):
        mmaops.AmdOptions(matrix_instr_nonk_dim=16)
    with pytest.raises(ValueError, match="did you mean 'gemm'"):
        mmaops.Options(kernel="gem")


def test_raw_op_rejects_buffer_size_or_alignment(target):
    w = random_weight(32, 64)
    larger = torch.cat((w.buffer, w.buffer))
    for buffer in (
        w.buffer[:-16],
        larger,
        larger[1 : len(w.buffer) + 1],
        larger[::2],
        w.buffer.char(),
    ):
        with pytest.raises(ValueError, match=r"^b"):
            raw(A.half(), buffer, None, None, None, encode_call(w.spec, None, ""))
        with pytest.raises(ValueError, match=r"^b"):
            torch.ops.mmaops._dequantize(buffer, encode_dequantize_call(w.spec, torch.float16))


@pytest.mark.parametrize(
    "call",
    [
        "",
        "x;;;",
        "cpu -8 64 float32 none -1 none 0;;;",
        ";;x=1;",
        "y 8 64 float32 none -1 none 0;;;",
        "cpu 8 64 float32 4 32 uint8 0;;;",
        "cpu 8 64 int4 nn 32 none 0;;;",
        "cpu 8 64 signed_byte float32 32 none 0;;;",
    ],
)
def test_raw_op_rejects_malformed_call(call):
    with pytest.raises((ValueError, TypeError)):
        raw(A, B, None, None, None, f"{CALL_VERSION};{call}")


def test_arbitrary_buffer_contents_stay_in_bounds(target):
    w = random_weight(32, 64, 4, 32, act_order=True)
    noise = torch.randint_like(w.buffer, 256)
    assert raw(A.half(), noise, None, None, None, encode_call(w.spec, None, "")).shape == (4, 32)
    assert torch.ops.mmaops._dequantize(
        noise, encode_dequantize_call(w.spec, torch.float16)
    ).shape == (32, 64)


def test_weight_in_another_layout_is_rejected_until_repacked():
    w = random_weight(32, 64)
    with mmaops.testing.emulate("sm_90"):
        with pytest.raises(ValueError, match="repack"):
            mmaops.linear(A.half(), w)
        check_matmul(A.half(), mmaops.pack(w).t())
