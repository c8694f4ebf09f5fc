"""Unpacks selected rows of a packed buffer, in time proportional to those rows and with no sync."""

import torch
from torch import Tensor

from torch_mmaops.layout.bit_fields import merge_planes
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.packing import assemble_weight, view_planes, view_section, view_tiles
from torch_mmaops.layout.swizzle import Swizzle
from torch_mmaops.layout.unpacked import Unpacked


def _get_field_positions(weight: WeightFormat, tiling: Swizzle, device: torch.device) -> Tensor:
    """Returns, as [tile n, tile k], the index of each element among a tile's stored fields."""
    positions = torch.empty(weight.tile, dtype=torch.int64, device=device)
    stored_order = view_tiles(positions, tiling)
    stored_order.copy_(torch.arange(positions.numel(), device=device).view(stored_order.shape))
    return positions


def gather_rows(buffer: Tensor, weight: WeightFormat, indices: Tensor) -> Unpacked:
    """Returns the rows of a quantized weight at the 1-D `indices`."""
    # Rejects what indexing would accept: a negative index, or one in the padding.
    indices = torch.arange(weight.n, device=buffer.device).index_select(0, indices)
    (tile_n, tile_k), (n, k) = weight.tile, weight.padded
    tile_indices, rows_in_tile = indices // tile_n, indices % tile_n
    tiles = tile_indices[:, None] * (k // tile_k) + torch.arange(k // tile_k, device=buffer.device)
    planes = []
    for stored, bits, tiling in view_planes(buffer, weight):
        bit_offsets = _get_field_positions(weight, tiling, buffer.device)[rows_in_tile, None] * bits
        fields = stored[tiles[..., None], bit_offsets // 8] >> (bit_offsets % 8).to(torch.uint8)
        planes.append(fields.bitwise_and_(2**bits - 1).flatten(1))
    codes = merge_planes(planes, weight.encoding.element.planes)[:, : weight.k]
    parameters = {
        name: view_section(buffer, weight, name).view(n // tile_n, -1, tile_n)[
            tile_indices, :, rows_in_tile
        ]
        for name in weight.encoding.stored_parameters
    }
    return assemble_weight(buffer, weight, codes, parameters)
