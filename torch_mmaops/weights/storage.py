"""What the views of a PackedWeight share: its buffer and its format. A write may replace both."""

from typing import Any

import torch
from torch import Tensor

from torch_mmaops.layout.format import parse_format
from torch_mmaops.layout.packing import pack_buffer
from torch_mmaops.layout.unpacked import Unpacked
from torch_mmaops.weights.write_detector import WriteDetector


class Storage:
    buffer: Tensor  # uint8: see layout/format.py.
    spec: str  # The encoded format, as the raw ops take it.
    # If this is a copy of a slice: the slice as a view, through which writes reach the whole.
    parent_view: Any = None
    # If this is a copy of a parameter that another module still uses, such as a tied embedding.
    detector: WriteDetector | None = None
    # A compiled graph returns a view with a new Storage, which shares only the base's buffer.
    is_graph_output = False
    # Without a detector, it is true only in a trace of a weight whose `is_trainable_copy` is.
    is_tied = False

    def __init__(self, buffer: Tensor, spec: str) -> None:
        self.buffer, self.spec = buffer, spec

    def store_buffer(self, buffer: Tensor, spec: str) -> None:
        """Keeps the buffer's address, which a captured graph may hold, if the format is equal."""
        if spec == vars(self)["spec"]:
            vars(self)["buffer"].copy_(buffer)
        elif self.is_graph_output:
            raise NotImplementedError(
                "a write from a compiled function cannot change a packed weight's encoding: "
                "write it outside torch.compile"
            )
        else:
            self.buffer, self.spec = buffer, spec

    def store_unpacked(self, unpacked: Unpacked) -> None:
        layout, old_buffer = parse_format(vars(self)["spec"]).layout, vars(self)["buffer"]
        weight_format = unpacked.format(layout)
        with torch.inference_mode(old_buffer.is_inference()), torch.no_grad():
            buffer = pack_buffer(unpacked.to(old_buffer.device), weight_format)
            self.store_buffer(buffer, str(weight_format))

    def tie(self, detector: WriteDetector) -> None:
        """Makes this follow the detector's tensor, of whose present values it is a copy."""
        self.detector, self.__class__ = detector, TiedStorage

    def untie(self) -> None:
        self.synchronize()
        self.detector, self.__class__ = None, Storage

    def synchronize(self) -> None:
        """Applies the writes to the tensor that this is tied to."""


def _define_synchronized_attribute(name: str) -> Any:
    def get_value(storage: "TiedStorage") -> Any:
        if storage.detector.may_have_changed():  # It takes no lock.
            storage.synchronize()
        return vars(storage)[name]

    def set_value(storage: "TiedStorage", value: Any) -> None:
        vars(storage)[name] = value

    return property(get_value, set_value)


class TiedStorage(Storage):
    """Checks for a write on every read. A subclass, so that no other weight pays for the check."""

    detector: WriteDetector
    is_tied = True
    buffer = _define_synchronized_attribute("buffer")
    spec = _define_synchronized_attribute("spec")

    def synchronize(self) -> None:
        self.detector.handle_change(self._copy_source)

    def _copy_source(self) -> None:
        source, old_format = self.detector.tensor, parse_format(vars(self)["spec"])
        if source.shape != old_format.shape:
            raise ValueError(
                f"a packed weight of shape {list(old_format.shape)} is tied to a parameter "
                f"whose shape is now {list(source.shape)}: resize it before convert"
            )
        dtype = source.dtype if old_format.bits else old_format.dtype
        self.store_unpacked(Unpacked(source.detach().to(dtype)))
