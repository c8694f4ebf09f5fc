"""A GGUF file's metadata and tensor table.

`gguf.GGUFReader` is not used: it loops without end on a damaged array length, and takes seconds
to wrap each token of a vocabulary in arrays. Every size here is checked against the file's.
"""

import math
import os
import re
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from torch import Tensor

_MAGIC, _VERSIONS = b"GGUF", (2, 3)
_MAX_DIMENSIONS = 4
_SCALAR_FORMATS: dict[int, str] = {
    GGUFValueType[name]: character
    for name, character in {
        **{"UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i"},
        **{"UINT64": "Q", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?"},
    }.items()
}
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class GgufTensor(NamedTuple):
    path: str
    name: str
    type_name: str
    shape: list[int]  # Slowest axis first, as in torch.
    offset_bytes: int
    nbytes: int

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    def select_expert(self, index: int, rows: range) -> "GgufTensor":
        """Returns these rows of one matrix of a stack."""
        row_bytes = self.nbytes // (self.shape[0] * self.shape[1])
        return self._replace(
            name=f"expert {index} of {self.name}",
            shape=[len(rows), *self.shape[2:]],
            offset_bytes=self.offset_bytes + (index * self.shape[1] + rows.start) * row_bytes,
            nbytes=len(rows) * row_bytes,
        )

    def read_rows(self) -> Tensor:
        """Returns its bytes as [shape[0], bytes per row]."""
        content = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset_bytes)
        return torch.from_numpy(content).view(self.shape[0], -1)


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


class _HeaderParser:
    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path, self.file, self.location = path, file, "the header"
        self.remaining_bytes = self.file_bytes = os.fstat(file.fileno()).st_size

    def _create_error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path} is damaged or incomplete: {self.location} {problem}")

    def _check_remaining(self, nbytes: int) -> None:
        if nbytes > self.remaining_bytes:
            raise self._create_error(f"needs {nbytes} bytes, but {self.remaining_bytes} remain")

    def _read_bytes(self, nbytes: int) -> bytes:
        self._check_remaining(nbytes)
        self.remaining_bytes -= nbytes
        return self.file.read(nbytes)

    def _read_scalars(self, character: str, count: int = 1) -> tuple[Any, ...]:
        content = self._read_bytes(count * struct.calcsize(character))
        return struct.unpack(f"<{count}{character}", content)

    def _read_count(self) -> int:
        """Reads the length of a sequence whose items have at least a byte each."""
        (count,) = self._read_scalars("Q")
        self._check_remaining(count)
        return count

    def _read_string(self) -> str:
        return self._read_bytes(self._read_count()).decode(errors="replace")

    def _read_values(self, value_type: int, count: int) -> list[Any]:
        if value_type == GGUFValueType.STRING:
            return [self._read_string() for _ in range(count)]
        if value_type not in _SCALAR_FORMATS:
            raise self._create_error(f"has the unsupported value type {value_type}")
        return list(self._read_scalars(_SCALAR_FORMATS[value_type], count))

    def _read_metadata(self, count: int) -> dict[str, Any]:
        metadata = {}
        for _ in range(count):
            key = self._read_string()
            if not key or key in metadata:
                raise self._create_error(f"is followed by the empty or repeated key {key!r}")
            self.location, (value_type,) = key, self._read_scalars("I")
            if value_type == GGUFValueType.ARRAY:
                (item_type,) = self._read_scalars("I")
                metadata[key] = self._read_values(item_type, self._read_count())
            else:
                (metadata[key],) = self._read_values(value_type, 1)
        return metadata

    def _read_tensor_entry(self) -> GgufTensor:
        self.location = "the tensor table"
        self.location = name = self._read_string()
        (dimension_count,) = self._read_scalars("I")
        if not 1 <= dimension_count <= _MAX_DIMENSIONS:
            raise self._create_error(f"has {dimension_count} dimensions")
        shape = list(reversed(self._read_scalars("Q", dimension_count)))
        (type_id,), (offset_bytes,) = self._read_scalars("I"), self._read_scalars("Q")
        if type_id not in GGML_QUANT_SIZES:
            raise ValueError(f"{name} in {self.path} has the unknown type {type_id}")
        block_size, block_bytes = GGML_QUANT_SIZES[type_id]
        type_name = GGMLQuantizationType(type_id).name
        if 0 in shape or shape[-1] % block_size:
            raise self._create_error(f"has shape {shape}, which is not whole {type_name} blocks")
        nbytes = math.prod(shape) // block_size * block_bytes
        return GgufTensor(self.path, name, type_name, shape, offset_bytes, nbytes)

    def _locate_tensors(self, entries: list[GgufTensor], alignment: Any) -> list[GgufTensor]:
        """Makes the offsets relative to the file, and checks that each tensor has its own bytes."""
        self.location = "general.alignment"
        if type(alignment) is not int or alignment < 1:
            raise self._create_error(f"must be a positive integer, got {alignment!r}")
        end_bytes = self.file_bytes - self.remaining_bytes
        data_offset, tensors = end_bytes + -end_bytes % alignment, list[GgufTensor]()
        for entry in sorted(entries, key=lambda entry: entry.offset_bytes):
            self.location, start_bytes = entry.name, data_offset + entry.offset_bytes
            if start_bytes < end_bytes:
                raise self._create_error(f"overlaps {tensors[-1].name}")
            if (end_bytes := start_bytes + entry.nbytes) > self.file_bytes:
                raise self._create_error(f"ends at byte {end_bytes} of {self.file_bytes}")
            tensors.append(entry._replace(offset_bytes=start_bytes))
        return tensors

    def parse(self) -> GgufHeader:
        magic, (version,) = self._read_bytes(len(_MAGIC)), self._read_scalars("I")
        if magic != _MAGIC or version not in _VERSIONS:
            raise ValueError(
                f"{self.path} must be a little-endian GGUF file of version 2 or 3, got "
                f"magic={magic!r} and version={version}"
            )
        tensor_count, key_count = self._read_count(), self._read_count()
        metadata = self._read_metadata(key_count)
        entries = [self._read_tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        return GgufHeader(metadata, self._locate_tensors(entries, alignment))


def read_header(path: str) -> GgufHeader:
    with open(path, "rb") as file:
        return _HeaderParser(path, file).parse()


def list_split_filenames(filename: str) -> list[str]:
    """Returns the names of all the files of the model that `filename` is any one of."""
    if not (match := _SPLIT_NAME.fullmatch(filename)) or not int(match[2]):
        return [filename]
    return [f"{match[1]}-{index + 1:05}-of-{match[2]}.gguf" for index in range(int(match[2]))]


def read_split_headers(paths: list[str]) -> GgufHeader:
    """Returns the first file's metadata, and the tensors of all."""
    headers, tensors = list(map(read_header, paths)), dict[str, GgufTensor]()
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        stated = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if stated != (index, len(paths)):
            raise ValueError(
                f"{path} has split.no and split.count {stated}, but its name implies "
                f"{index, len(paths)}: split files must be named NAME-00001-of-0000N.gguf"
            )
        for tensor in header.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ValueError(f"{tensor} repeats {tensors[tensor.name]}")
    return GgufHeader(headers[0].metadata, list(tensors.values()))
