"""Detects writes to a plain matrix, in constant time while there is none.

A tensor's version counter misses writes through `.data`. So the matrix's storage is also marked
copy-on-write, with no other owner: any mutable access clears the mark, and copies nothing. A move,
a cast or `data_ptr()` clears it too, so a fingerprint then decides whether the values changed.

Shared memory cannot be marked, and other processes may write it, so every check reads the matrix.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from torch_mmaops.runtime.dispatch import raw_matmul
from torch_mmaops.schedule.call import encode_call
from torch_mmaops.torch_internals import (
    disable_current_modes,
    get_storage_id,
    get_version,
    is_copy_on_write,
    is_read_only_in_graph,
    mark_copy_on_write,
)

_BLOCK_ELEMENTS = 1 << 18  # Converted to float32 at a time, so that they stay in cache.
_SUMMATION_TOLERANCE = 2e-6  # Relative to a row's norm. Devices sum a row in different orders.
_CAST_TOLERANCE_ULPS = 4
_LOCK = threading.RLock()
_DETECTORS: "WeakSet[WriteDetector]" = WeakSet()


@cache
def _draw_vector(length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(length, generator=generator, dtype=torch.float32, device="cpu")


@torch.no_grad()
def _compute_checksums(matrix: Tensor) -> Tensor:
    """Returns an int32 for each row. Unlike a fingerprint, it takes one pass at full bandwidth."""
    vector, call = _draw_vector(matrix.shape[1]).to(matrix), encode_call("", None, "", True)
    return raw_matmul(vector, matrix.detach().t(), None, None, None, call).view(torch.int32)


class Fingerprint(NamedTuple):
    rows: Tensor  # [2, rows]: each row's norm, and its product with a fixed random vector.
    dtype: torch.dtype
    column_count: int

    @classmethod
    def compute(cls, matrix: Tensor) -> "Fingerprint":
        column_count = matrix.shape[1]
        vector, parts = _draw_vector(column_count).to(matrix.device), []
        for block in matrix.detach().split(max(1, _BLOCK_ELEMENTS // max(1, column_count))):
            block = block.float()
            parts.append(torch.stack([block.norm(dim=1), (block * vector).sum(1)]))
        return cls(torch.cat(parts, dim=1).cpu(), matrix.dtype, column_count)

    def matches(self, new: "Fingerprint") -> bool:
        """Whether the values are equal, except for the rounding of a cast."""
        rows = self.rows.cpu()  # `torch.load` may have mapped it to another device.
        norms, tolerance = rows[0], _SUMMATION_TOLERANCE
        if new.dtype != self.dtype:
            limits = torch.finfo(new.dtype)
            tolerance += _CAST_TOLERANCE_ULPS * limits.eps
            norms = norms + limits.smallest_normal * self.column_count**0.5
        return bool(((new.rows - rows).abs() <= tolerance * norms).all())


class WriteDetector:
    def __init__(self, tensor: Tensor) -> None:
        self.__setstate__({"tensor": tensor, "_fingerprint": Fingerprint.compute(tensor)})
        if not self._mark_storage() and not (tensor.is_cpu and tensor.is_shared()):
            # A memory-mapped file cannot be marked.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()
            self._mark_storage()
        self._storage_id: int | None = get_storage_id(tensor)  # The one that was last checked.

    def __getstate__(self) -> dict[str, Any]:
        return {"tensor": self.tensor, "_fingerprint": self._fingerprint}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.tensor: Tensor = state["tensor"]
        self._fingerprint: Fingerprint = state["_fingerprint"]
        self._storage_id = None
        self._checksums: Tensor | None = None  # If the storage could not be marked.
        self._reader_count = self._version_before_reads = 0
        with _LOCK:
            _DETECTORS.add(self)

    def _mark_storage(self) -> bool:
        with suppress(RuntimeError):  # Only the default allocators' storages can be marked.
            mark_copy_on_write(self.tensor)
        return is_copy_on_write(self.tensor)

    def may_have_changed(self) -> bool:
        tensor = self.tensor
        if get_storage_id(tensor) != self._storage_id:
            return True
        return not (is_copy_on_write(tensor) or self._reader_count)

    def handle_change(self, callback: Callable[[], None] = lambda: None) -> None:
        """Calls `callback` if the values have changed. Other threads wait until it returns."""
        tensor = self.tensor
        with _LOCK, disable_current_modes():
            if tensor.is_meta or not self.may_have_changed():
                return
            self._storage_id = None  # Until `callback` has succeeded.
            old, new = self._checksums, None if self._mark_storage() else _compute_checksums(tensor)
            if old is None or new is None or not old.equal(new):
                self._compare_fingerprints(callback)
            self._mark_storage()  # Reading may have cleared the mark.
            self._storage_id, self._checksums = get_storage_id(tensor), new

    def _compare_fingerprints(self, callback: Callable[[], None]) -> None:
        old, new = self._fingerprint, Fingerprint.compute(self.tensor)
        has_changed = old.rows.shape != new.rows.shape or not old.matches(new)
        if has_changed:
            callback()
        if has_changed or new.dtype != old.dtype:  # Otherwise small changes could add up.
            self._fingerprint = new

    @contextmanager
    def ignore_pointer_access(self) -> Iterator[None]:
        """For code that clears the mark, but only reads."""
        with _LOCK:
            is_unchanged = not self.may_have_changed()
            if is_unchanged:
                if not self._reader_count:
                    self._version_before_reads = get_version(self.tensor)
                self._reader_count += 1
                self.tensor.data_ptr()  # Clearing the mark is not thread-safe.
        try:
            yield
        finally:
            with _LOCK:
                self._reader_count -= is_unchanged
                is_last = is_unchanged and not self._reader_count
                if is_last and get_version(self.tensor) == self._version_before_reads:
                    mark_copy_on_write(self.tensor)


def run_inductor_graph(run_graph: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    """Wraps a graph's call. Its kernels take a mutable pointer even to an input that they read."""
    if not _DETECTORS:
        return run_graph(*args, **kwargs)
    with _LOCK:
        detectors = list(_DETECTORS)
    with ExitStack() as stack:
        for detector in detectors:
            if is_read_only_in_graph(detector.tensor, graph, *args, **kwargs):
                stack.enter_context(detector.ignore_pointer_access())
        return run_graph(*args, **kwargs)
