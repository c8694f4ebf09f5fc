"""Every encoding, through packing, the kernels, slicing and the saved form."""

import math
import pickle
from statistics import NormalDist

import pytest
import torch
from reference import assert_close, check_matmul, compute_relative_error, reference
from targets import override_target

import torch_mmaops as mmaops
from torch_mmaops.layout.random_weights import create_random_weight
from torch_mmaops.weights.elements import list_public_elements
from torch_mmaops.weights.encoding import parse_encoding

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
N, K = 37, 589  # Neither is a multiple of a tile or of a group.


def add_negatives(magnitudes):
    return [*magnitudes, *(-x for x in magnitudes)]


def list_small_floats(exponent_bits, mantissa_bits):
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    return add_negatives(
        [
            (bool(exponent) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
            for exponent in range(2**exponent_bits)
            for mantissa in range(steps)
        ]
    )


def list_normal_quantiles():
    """QLoRA's definition of NF4."""
    quantile, last = NormalDist().inv_cdf, 0.9677083
    negative = [-quantile(last - (last - 0.5) * i / 7) for i in range(7)]
    positive = [quantile(0.5 + (last - 0.5) * i / 8) for i in range(9)]
    return [x / quantile(last) for x in (*negative, *positive)]


# One row per element: (encoding, bits) -> the value of each code.
CODE_VALUES = {
    **{("int", x): range(-(2 ** (x - 1)), 2 ** (x - 1)) for x in (2, 3, 4, 5, 6, 8)},
    ("fp8", 8): [math.nan if abs(x) > 448 else x for x in list_small_floats(4, 3)],
    ("nvfp4", 4): list_small_floats(2, 1),
    ("mxfp4", 4): list_small_floats(2, 1),
    ("nf4", 4): list_normal_quantiles(),
    ("bnb_fp4", 4): add_negatives([x / 12 for x in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]),
    ("iq4", 4): [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
}

# The encodings of public formats, with the bits that a weight takes in their files.
FORMATS = {
    "Q2_K": ("int2 int8 16 int8 offsets", 2.625),
    "Q3_K": ("int3 int8 16 none", 3.4375),
    "Q4_K": ("int4 int8 32 int8 offsets", 4.5),
    "Q5_1": ("int5 float16 32 float16 offsets", 6),
    "Q6_K": ("int6 int8 16 none", 6.5625),
    "IQ4_XS": ("iq4 int8 32 none", 4.25),
    "GPTQ 3-bit": ("int3 float16 128 uint8", 3 + 19 / 128),
    "block FP8": ("fp8 float32 128 none", 8),
    "NVFP4": ("nvfp4 float8_e4m3fn 16 none global", 4.5),
    "MXFP4": ("mxfp4 float8_e8m0fnu 32 none", 4.25),
    "nested NF4": ("nf4 float32 64 none", 4.125),
    "bitsandbytes FP4": ("bnb_fp4 float32 64 none", 4.5),
}

each_element = pytest.mark.parametrize(("encoding", "bits"), CODE_VALUES)
each_format = pytest.mark.parametrize("name", FORMATS)


def create_weight(name, n=N, k=K):
    """Returns a PackedWeight, and its float64 values by the formula of the manual."""
    unpacked = create_random_weight(n, k, parse_encoding(FORMATS[name][0]))
    codes, parameters = unpacked.values, unpacked.parameters
    arguments = {"bits": unpacked.bits, "group_size": unpacked.group_size}
    weight = mmaops.pack_quantized(codes, **parameters, **arguments, encoding=unpacked.family)

    def expand(name, default):
        size = 256 if "super" in name else k if name == "global_scale" else unpacked.group_size
        found = parameters.get(name)
        return default if found is None else found.double().repeat_interleave(size, 1)[:, :k]

    values = codes.double() - expand("zeros", 0 if "offsets" in parameters else 2**weight.bits / 2)
    if table := weight.format.encoding.element.lookup_table:
        values = torch.tensor(table, dtype=torch.float64)[codes.long()]
    values *= expand("scales", 1) * expand("super_scales", 1) * expand("global_scale", 1)
    return weight, values + expand("offsets", 0) * expand("super_offsets", 1)


def test_every_registered_element_has_a_row():
    assert {(x.family, x.bits) for x in list_public_elements()} == set(CODE_VALUES)


@each_element
def test_every_code_has_its_value(encoding, bits):
    expected = torch.tensor(CODE_VALUES[encoding, bits], dtype=torch.float64)
    codes = torch.arange(2**bits)[~expected.isnan()].view(1, -1)
    arguments = {"bits": bits, "group_size": -1, "encoding": encoding}
    weight = mmaops.pack_quantized(codes.byte(), torch.ones(1, 1), **arguments)
    assert_close(weight.dequantize(), expected[codes])
    assert_close(mmaops.linear(torch.eye(codes.numel()), weight).t(), expected[codes])


@each_format
def test_dequantize_is_exact(target, name):
    weight, expected = create_weight(name)
    assert torch.equal(weight.dequantize(torch.float64), expected)


@each_format
def test_size_is_within_12_percent_of_the_files(target, name):
    weight, _ = create_weight(name, 32, 4096)
    assert weight.nbytes == 32 * weight.format.encoding.get_row_bytes(4096)
    assert 8 * weight.nbytes / weight.numel() <= 1.12 * FORMATS[name][1]


# Each format meets every target, and the cases rotate so that it also meets every dtype and kernel.
TARGETS = ("cpu", "sm_90", "gfx942", "gfx1100")
PRODUCT_CASES = ((1, BF16), (40, F16), (3, F32), (40, BF16), (16, F16))


@each_format
@pytest.mark.parametrize("target_name", TARGETS)
def test_product_matches_reference(target_name, name):
    index = list(FORMATS).index(name) + TARGETS.index(target_name)
    row_count, dtype = PRODUCT_CASES[index % len(PRODUCT_CASES)]
    with override_target(target_name):
        weight, _ = create_weight(name)
        # Activations of one sign, and a residual that cancels the product, expose a rounded weight.
        x = torch.rand(row_count, K).to(dtype)
        residual = None if dtype == F32 else -0.9 * reference(x, weight.t()).float()
        check_matmul(x, weight.t(), residual=residual)


@each_format
def test_gradient_matches_reference(name):
    weight, values = create_weight(name)
    x, grad = torch.randn(3, K, requires_grad=True), torch.randn(3, N)
    mmaops.linear(x, weight).backward(grad)
    assert_close(x.grad, reference(grad, values), quantized=True)


@each_format
@pytest.mark.parametrize("start", [16, 256])
def test_slice_is_exact_and_stays_packed(name, start):
    weight, values = create_weight(name)
    part = weight[3:, start:-5]
    assert part.bits == weight.bits
    assert torch.equal(part.dequantize(torch.float64), values[3:, start:-5])


@each_format
def test_pickle_round_trip_is_exact(name):
    weight, _ = create_weight(name)
    loaded = pickle.loads(pickle.dumps(weight))
    assert loaded.spec == weight.spec and torch.equal(loaded.buffer, weight.buffer)


@each_element
def test_quantize_picks_the_nearest_code(encoding, bits):
    dense = torch.randn(N, K)
    weight = mmaops.quantize(dense, bits, symmetric=True, encoding=encoding)
    unpacked = weight.unpack()
    scales = unpacked.scales.float() * unpacked.parameters.get("global_scale", 1)
    scales = scales.repeat_interleave(weight.group_size % (K + 1), dim=1)[:, :K]
    candidates = scales.unsqueeze(2) * torch.tensor(CODE_VALUES[encoding, bits]).nan_to_num(0)
    least_errors = (candidates - dense.unsqueeze(2)).abs().amin(2)
    assert_close((weight.dequantize() - dense).abs(), least_errors, quantized=True)


@pytest.mark.parametrize("encoding", ["nvfp4", "mxfp4", "nf4"])
@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_quantize_beats_scaling_by_the_largest_magnitude(encoding, magnitude):
    dense = torch.randn(N, 512) * magnitude
    weight = mmaops.quantize(dense, encoding=encoding)
    table = torch.tensor(CODE_VALUES[encoding, 4], dtype=torch.float64)
    groups = dense.double().view(N, -1, weight.group_size, 1)
    scales = groups.abs().amax(2, keepdim=True) / table.max()
    scales = scales.log2().ceil().exp2() if encoding == "mxfp4" else scales
    baseline = (scales * table - groups).abs().amin(3).norm() / groups.norm()
    assert compute_relative_error(weight, dense) < baseline


@pytest.mark.parametrize("encoding", ["fp8", "nvfp4", "mxfp4", "nf4"])
def test_quantize_keeps_zeros_and_rejects_nan(encoding):
    assert not mmaops.quantize(torch.zeros(3, 70), encoding=encoding).dequantize().any()
    with pytest.raises(ValueError, match="finite"):
        mmaops.quantize(torch.full((3, 70), torch.nan), encoding=encoding)


@each_element
def test_plan_accepts_encoding(target, encoding, bits):
    assert mmaops.plan(1, 4096, 4096, dtype=F16, bits=bits, encoding=encoding).kernel == "matvec"


def fill_bytes(value, *shape, dtype=torch.uint8):
    return torch.full(shape, value, dtype=torch.uint8).view(dtype)


ONES, SUPER = torch.ones(2, 2), torch.ones(2, 1, dtype=F16)
SUB_SCALES = {"scales": ONES.char(), "super_scales": SUPER}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"encoding": "fp4"}, "encoding must be"),
        ({"encoding": "nf4", "bits": 8}, "bits of encoding='nf4'"),
        ({"encoding": "fp8", "codes": fill_bytes(0x7F, 2, 64)}, "codes must not be NaN"),
        ({"encoding": "fp8", "codes": fill_bytes(0xFF, 2, 64)}, "codes must not be NaN"),
        ({"scales": fill_bytes(255, 2, 2)}, "scales .* must not be NaN"),
        ({"scales": fill_bytes(127, 2, 2, dtype=torch.float8_e4m3fn)}, "scales .* not be NaN"),
        ({"encoding": "nf4", "zeros": ONES}, "zeros and offsets must be None"),
        ({"zeros": ONES, "offsets": ONES}, "zeros must be None if there are offsets"),
        ({"global_scale": math.inf}, "global_scale must be finite"),
        ({"global_scale": torch.ones(3)}, "global_scale must have 1 element or N = 2"),
        ({"super_scales": SUPER}, "scales must be int8"),
        ({**SUB_SCALES, "offsets": ONES}, "the dtype of offsets"),
        (
            {**SUB_SCALES, "bits": 2, "offsets": 16 * ONES.char(), "super_offsets": SUPER},
            "offsets must be from 0 to 15",
        ),
    ],
)
def test_invalid_parameters_are_rejected_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        mmaops.pack_quantized(
            **{"codes": fill_bytes(1, 2, 64), "scales": ONES} | arguments, group_size=32
        )
