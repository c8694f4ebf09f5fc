"""Public checkpoint formats: converts between their tensors and an `Unpacked` weight.

Each format has a `Reader`, constructed from the checkpoint's settings. This package depends on
neither a packed layout nor transformers.
"""

from torch_mmaops.checkpoints import (
    auto_round,
    awq,
    bitsandbytes,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    quark,
)
from torch_mmaops.checkpoints.base import Reader, Writer
from torch_mmaops.checkpoints.compressed_tensors.reader import CompressedTensorsReader
from torch_mmaops.checkpoints.compressed_tensors.writer import CompressedTensorsWriter
from torch_mmaops.checkpoints.settings import Settings

READERS: dict[str, type[Reader]] = {  # By quant_method.
    "gptq": gptq.GptqReader,
    "awq": awq.AwqReader,
    "auto-round": auto_round.AutoRoundReader,
    "intel/auto-round": auto_round.AutoRoundReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": fp8.Fp8Reader,
    "modelopt": modelopt.ModelOptReader,
    "modelopt_fp4": modelopt.ModelOptReader,
    "mxfp4": mxfp4.Mxfp4Reader,
    "quark": quark.QuarkReader,
    "bitsandbytes": bitsandbytes.BitsAndBytesReader,
}
WRITERS: tuple[type[Writer], ...] = (  # In order of preference.
    mxfp4.Mxfp4Writer,
    CompressedTensorsWriter,
    gptq.GptqWriter,
    bitsandbytes.BitsAndBytesWriter,
    modelopt.ModelOptWriter,
)
_MARKERS = tuple(f".{suffix}" for reader in READERS.values() for suffix in reader.marker_suffixes)


def _get_method(settings: Settings) -> str:
    default = "bitsandbytes" if "load_in_4bit" in settings else None  # Its early configs have none.
    return settings.get_choice("quant_method", READERS, default)


def create_reader(settings: Settings, checkpoint_format: str | None = None) -> Reader:
    """`checkpoint_format` is the caller's GPTQ version."""
    reader_type = READERS[_get_method(settings)]
    if reader_type is gptq.GptqReader:
        return gptq.GptqReader(settings, checkpoint_format)
    return reader_type(settings)


def is_quantized_key(key: str) -> bool:
    """Whether `key` names a tensor that only a quantized layer has."""
    return key.endswith(_MARKERS)
