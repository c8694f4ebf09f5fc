"""Converts between a weight's plain tensors and its packed buffer, on any device.

Nothing here knows a layout or an element: the format's swizzles give the order of a tile, and its
encoding gives the bit planes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_mmaops._C import cpu
from torch_mmaops.layout.bit_fields import merge_planes, pack_fields, split_planes, unpack_fields
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.layout.swizzle import Swizzle
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.torch_internals import are_functorch_transforms_active
from torch_mmaops.weights.encoding import get_group_count


def view_section(buffer: Tensor, weight: WeightFormat, name: str) -> Tensor:
    section = weight.sections[name]
    return buffer[section.offset_bytes : section.end_bytes].view(section.dtype)


def view_experts(buffer: Tensor, weight: WeightFormat) -> Tensor:
    """Returns a stack's buffer as [experts, one expert's bytes]."""
    expert_bytes = weight.expert_format.nbytes  # If it is 0, `view` would give a stride of 1.
    return buffer.as_strided((weight.shape[0], expert_bytes), (expert_bytes, 1))


def view_planes(buffer: Tensor, weight: WeightFormat) -> Iterator[tuple[Tensor, int, Swizzle]]:
    """Yields each bit plane's storage, as [tiles, one tile's plane], with its width and swizzle."""
    element, (tile_n, tile_k), (n, k) = weight.encoding.element, weight.tile, weight.padded
    lengths = [tile_n * tile_k * bits // (8 * element.dtype.itemsize) for bits in element.planes]
    tiles = view_section(buffer, weight, "tiles").view(n * k // (tile_n * tile_k), sum(lengths))
    yield from zip(tiles.split(lengths, dim=1), element.planes, weight.tilings, strict=True)


def view_tiles(matrix: Tensor, tiling: Swizzle) -> Tensor:
    """Returns a view of a padded [n, k] matrix whose axes are in stored order."""
    rows, columns = tiling.expand
    tiles_n, tiles_k = (size // tiling.get_extent(dim) for dim, size in enumerate(matrix.shape))
    inner = [axis + (1 if axis < len(rows) else 2) for axis in tiling.permutation]
    return matrix.view(tiles_n, *rows, tiles_k, *columns).permute(0, len(rows) + 1, *inner)


def _view_groups(parameters: Tensor, weight: WeightFormat) -> Tensor:
    """Returns a view of padded [n, groups] parameters whose axes are in stored order."""
    tile_n = weight.tile[0]
    return parameters.view(len(parameters) // tile_n, tile_n, parameters.shape[1]).transpose(1, 2)


def pad_matrix(matrix: Tensor, row_count: int, column_count: int) -> Tensor:
    """Pads with zero bytes, which e8m0 has no value for."""
    padding = (0, column_count - matrix.shape[1], 0, row_count - matrix.shape[0])
    if any(padding):
        bits = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
        matrix = pad(bits, padding).view(matrix.dtype)
    return matrix.contiguous()


def advise_huge_pages(tensor: Tensor) -> Tensor:
    """Takes a new tensor. Decode streams huge pages faster."""
    if tensor.is_cpu and type(tensor) is Tensor and not are_functorch_transforms_active():
        cpu.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def allocate_buffer(like: Tensor, nbytes: int) -> Tensor:
    return advise_huge_pages(like.new_empty(nbytes, dtype=torch.uint8))


def clone_buffer(buffer: Tensor) -> Tensor:
    return allocate_buffer(buffer, len(buffer)).copy_(buffer)


def pack_buffer(unpacked: Unpacked, weight: WeightFormat) -> Tensor:
    """Packs a matrix or a stack."""
    buffer = allocate_buffer(unpacked.values, weight.nbytes).zero_()
    if weight.experts is None:
        _pack_matrix(buffer, unpacked, weight)
    elif not buffer.is_meta:
        for index, expert in enumerate(view_experts(buffer, weight)):
            _pack_matrix(expert, unpacked.get_expert(index), weight.expert_format)
    return buffer


def _pack_matrix(buffer: Tensor, unpacked: Unpacked, weight: WeightFormat) -> None:
    values, element = unpacked.values, weight.encoding.element
    if unpacked.g_idx is not None:
        # Sorting the columns makes each group contiguous; the kernels gather activations to match.
        order = unpacked.g_idx.argsort(stable=True)
        view_section(buffer, weight, "order")[: weight.k] = order
        values = values.gather(1, order.expand_as(values))

    planes = split_planes(pad_matrix(values, *weight.padded), element.planes)
    for plane, (stored, bits, tiling) in zip(planes, view_planes(buffer, weight), strict=True):
        tiles = view_tiles(plane, tiling)
        if element.is_quantized:
            while tiles.shape[-1] * bits < 8:  # The last axis must fill whole bytes.
                tiles = tiles.flatten(-2)
            tiles = pack_fields(tiles, bits)
        stored.view(tiles.shape).copy_(tiles)

    parameters = unpacked.parameters
    if weight.encoding.has_nibble_parameters:
        parameters["scales"] = parameters["scales"] | parameters.pop("offsets") << 4
    for name, x in parameters.items():
        groups = _view_groups(pad_matrix(x, weight.padded[0], x.shape[1]), weight)
        view_section(buffer, weight, name).view(groups.shape).copy_(groups)


def _unpack_values(buffer: Tensor, weight: WeightFormat) -> Tensor:
    element, planes = weight.encoding.element, []
    for stored, bits, tiling in view_planes(buffer, weight):
        fields = unpack_fields(stored, bits) if element.is_quantized else stored
        planes.append(stored.new_empty(weight.padded))
        tiles = view_tiles(planes[-1], tiling)
        tiles.copy_(fields.view(tiles.shape))
    values = merge_planes(planes, element.planes)
    if values.shape == (weight.n, weight.k):
        return values
    # Not a view: the padding would be saved with it.
    return values[: weight.n, : weight.k].clone(memory_format=torch.contiguous_format)


def _unpack_group_parameters(buffer: Tensor, weight: WeightFormat, name: str) -> Tensor:
    stored = view_section(buffer, weight, name)
    group_count = get_group_count(weight.k, weight.encoding.parameters[name].group_size)
    parameters = stored.new_empty(weight.padded[0], group_count)
    groups = _view_groups(parameters, weight)
    groups.copy_(stored.view(groups.shape))
    return parameters[: weight.n].clone()


def assemble_weight(
    buffer: Tensor, weight: WeightFormat, values: Tensor, parameters: dict[str, Tensor]
) -> Unpacked:
    """Takes any rows' values in stored column order, and those rows' stored parameters."""
    g_idx = None
    if weight.act_order:
        positions = view_section(buffer, weight, "order")[: weight.k].argsort()
        values = values.gather(1, positions.expand_as(values))
        g_idx = (positions // weight.group_size).int()
    if weight.encoding.has_nibble_parameters:
        pairs = parameters["scales"]
        parameters = parameters | {"scales": pairs & 15, "offsets": pairs >> 4 & 15}
    return Unpacked.from_encoding(weight.encoding, values, g_idx=g_idx, **parameters)


def unpack_buffer(buffer: Tensor, weight: WeightFormat) -> Unpacked:
    """Unpacks a matrix. For a stack, see `stacking`."""
    names = weight.encoding.stored_parameters
    parameters = {name: _unpack_group_parameters(buffer, weight, name) for name in names}
    return assemble_weight(buffer, weight, _unpack_values(buffer, weight), parameters)
