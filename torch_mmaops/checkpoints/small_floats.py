"""The tensors of fp8 and fp4 layers, which every format stores in the same way under its own names.

codes   float8_e4m3fn [n, k], or uint8 [n, k / 2] with the first e2m1 value in the low bits
scales  [ceil(n / block_rows), groups]
"""

import torch
from torch import Tensor

from torch_mmaops.checkpoints.scheme import MXFP4, NVFP4, Scheme
from torch_mmaops.checkpoints.stored_layer import StoredLayer
from torch_mmaops.common import FLOAT_DTYPES, ceil_div
from torch_mmaops.layout.bit_fields import unpack_fields
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.elements import E4M3, E8M0

_SCALE_DTYPES = {
    "fp8": (*FLOAT_DTYPES, E8M0),
    "nvfp4": (E4M3, *FLOAT_DTYPES),
    "mxfp4": (E8M0, *FLOAT_DTYPES),
}
FP4_SCHEMES = {scheme.family: scheme for scheme in (NVFP4, MXFP4)}


def _read_codes(layer: StoredLayer, scheme: Scheme, suffix: str) -> Tensor:
    if scheme.bits == 4:
        shape, dtypes = [layer.n, ceil_div(layer.k, 2)], (torch.uint8, torch.float4_e2m1fn_x2)
        return unpack_fields(layer.read_tensor(suffix, shape, dtypes).view(torch.uint8), 4, layer.k)
    codes = layer.read_tensor(suffix, [layer.n, layer.k], (E4M3,)).view(torch.uint8)
    if (codes & 0x7F).max() == 0x7F:
        raise ValueError(f"{layer.describe(suffix)} must be finite, got NaN")
    return codes


def read_float_weight(
    layer: StoredLayer,
    scheme: Scheme,
    code_suffix: str = "weight",
    scale_suffix: str = "weight_scale",
) -> Unpacked:
    codes = _read_codes(layer, scheme, code_suffix)
    scales = layer.read_block_parameters(scale_suffix, scheme, _SCALE_DTYPES[scheme.family])
    return scheme.create_weight(codes, scales)


def read_global_scale(layer: StoredLayer, suffix: str) -> Tensor:
    """Returns it as float32 [n, 1]."""
    return layer.read_parameters(suffix, [1, 1]).float().expand(layer.n, 1)


def check_standard_fp4(name: str, weight: WeightFormat) -> None:
    """NVFP4 and MXFP4 define their groups and the dtype of their scales."""
    element, encoding = weight.encoding.element, weight.encoding
    group_size, scale_dtype = element.default_group_size, element.scale_dtype
    if (encoding.group_size, encoding.scale_dtype) != (group_size, scale_dtype):
        raise ValueError(f"{name} does not have {scale_dtype} scales with group_size={group_size}")
    if weight.k % group_size:
        raise ValueError(f"{name} has in_features={weight.k}, not a multiple of {group_size}")


def get_global_scale(name: str, weight: Unpacked) -> Tensor:
    """Returns the one global scale of an NVFP4 weight, with shape [1]."""
    scales = torch.ones(1) if weight.global_scale is None else weight.global_scale.unique()
    if len(scales) > 1:
        raise ValueError(f"{name} has a global scale that differs between rows")
    return scales
