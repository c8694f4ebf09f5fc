"""The compressed-tensors formats. A scale covers a block of the weight, which `strategy` gives.

pack-quantized: signed integers plus 2^(bits - 1), as fields of int32 words
    weight_packed      [n, ceil(k * bits / 32)]
    weight_zero_point  [ceil(n * bits / 32), groups], packed along n; int8 for blocks and tensors
    weight_scale       [n / block_rows, groups]
    weight_shape       int64 [2]
    weight_g_idx       int32 [k], if act-order, which recent releases dropped
int-quantized: weight int8 [n, k], with weight_scale and an int8 weight_zero_point
float-quantized, mxfp8-quantized: weight and weight_scale, as in small_floats.py
nvfp4-pack-quantized, mxfp4-pack-quantized: the same with weight_packed; weight_global_scale divides

The format stores a weight in its module's orientation. So a Conv1D is [k, n], and its groups are
blocks of [group_size, 1].

transformers reads all of a mixture's experts with one scheme, and without zero points. So integer
experts are written symmetric, with as many bits as that takes. Their original zero points, uint8
[n, groups], are stored too, so that the reader restores the same codes. No value needs them.
"""

# transformers discards this tensor beside `weight_packed`. Its releases that cannot read quantized
# experts, and would initialize them randomly, raise on its shape.
SOURCE_ZERO_POINT_SUFFIX = "weight"
