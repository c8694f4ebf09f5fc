"""RMSNorm and one token's attention, on each instruction set, against float64."""

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close

from torch_mmaops.common import FLOAT_DTYPES
from torch_mmaops.runtime.cpu.generation import (
    AttentionCall,
    HeadLayout,
    encode_norm_call,
    raw_attend,
    raw_rms_norm,
)


def rotate(x, cos, sin):
    rotated, rest = x.double().split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    low, high = rotated.chunk(2, -1)
    return torch.cat([rotated * cos + torch.cat([-high, low], -1) * sin, rest], -1)


def create_attention(heads, kv_heads, head_size, rotary_size, capacity, dtype):
    """Returns the tensors before the mask, for two sequences, and the call."""
    shapes = [(heads, 1, head_size), *[(kv_heads, 1, head_size)] * 2, *[(1, 1, rotary_size)] * 2]
    shapes += [(kv_heads, capacity, head_size)] * 2
    tensors = [torch.randn(2, *shape).to(dtype) for shape in shapes]
    layouts = tuple(HeadLayout(0, *x.stride()[:2]) for x in tensors[:5])
    return tensors, AttentionCall(head_size**-0.5, heads, rotary_size, layouts).encode()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("columns", [1, 100, 2500])
def test_rms_norm(native, columns, dtype):
    x, weight = torch.randn(3, columns).to(dtype), torch.randn(columns).to(dtype)
    out = raw_rms_norm(x, weight, encode_norm_call(1e-3, 1.0, dtype))
    assert_close(out, F.rms_norm(x.double(), [columns], weight.double() + 1, 1e-3))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sizes", "begin", "position"),
    [((7, 1, 64, 64), 0, 0), ((4, 2, 20, 6), 5, 170), ((2, 2, 256, 128), 0, 9000)],
)
def test_attention_reads_only_the_filled_positions(native, sizes, begin, position, dtype):
    tensors, call = create_attention(*sizes, position + 40, dtype)
    query, key, value, cos, sin, keys, values = tensors
    for cache in (keys, values):
        cache[:, :, :begin] = cache[:, :, position:] = torch.nan
    mask = torch.zeros(2, position + 1 - begin)
    mask[1, : position // 2] = -torch.inf
    out = raw_attend(*tensors, mask, begin, position, call)

    assert_close(keys[:, :, position, None], rotate(key, cos, sin))
    assert torch.equal(values[:, :, position, None], value)
    filled = (x[:, :, begin : position + 1].double() for x in (keys, values))
    expected = F.scaled_dot_product_attention(
        rotate(query, cos, sin), *filled, mask[:, None, None].double(), enable_gqa=True
    )
    assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize(("begin", "position"), [(-1, 2), (3, 2), (0, 8)])
def test_a_position_outside_the_cache_is_rejected(begin, position):
    tensors, call = create_attention(2, 1, 16, 16, 8, torch.float32)
    with pytest.raises((ValueError, RuntimeError), match="within the capacity"):
        raw_attend(*tensors, None, begin, position, call)
