"""A checkpoint's directory, or its repository on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from transformers.utils import cached_file

from torch_mmaops.checkpoints.settings import Entry


class Repository:
    def __init__(self, name: str, hub_options: dict[str, Any]) -> None:
        self.name, self.hub_options = name, hub_options
        self._paths: dict[str, str | None] = {}

    def resolve_file(self, filename: str) -> str | None:
        """Returns its local path, after downloading it if necessary; None if it does not exist."""
        if filename not in self._paths:
            self._paths[filename] = cached_file(
                self.name, filename, **self.hub_options, _raise_exceptions_for_missing_entries=False
            )
        return self._paths[filename]

    def resolve_listed_file(self, entry: Entry) -> str:
        """Resolves a filename that another of the checkpoint's files contains."""
        filename = entry.check_type(str)
        paths = PurePosixPath(filename), PureWindowsPath(filename)
        if any(path.anchor or ".." in path.parts for path in paths):
            raise ValueError(f"{entry} must name a file inside the checkpoint, got {filename!r}")
        if (path := self.resolve_file(filename)) is None:
            raise ValueError(f"{self.name} is missing {filename}, which {entry} names")
        return path

    def read_json(self, filename: str) -> Entry | None:
        path = self.resolve_file(filename)
        return None if path is None else read_json_object(path)


def read_json_object(path: str | Path) -> Entry:
    try:
        entry = Entry(str(path), "", json.loads(Path(path).read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    entry.check_type(dict)
    return entry


@contextmanager
def attribute_errors_to(file: str) -> Iterator[None]:
    """For transformers' code, which raises any type of error for an invalid setting of `file`."""
    try:
        yield
    except (OSError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"cannot load {file}: {type(error).__name__}: {error}") from error
