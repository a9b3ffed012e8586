"""Any other storage type, through the reader that is registered with Lhotse. Arrays in memory are among them."""

import os
from typing import Any

import numpy as np

from ..codec.layout import Array
from ..errors import ChunkStoreError
from ..failures import Damage, Failure, Problem
from ..storage.locations import locate
from .arrays import PlainArray
from .base import ArrayReader, Backend, SourceArray, Window, WindowRead
from .file_state import FileState, LookAt, is_local_path


class Registered(Backend):
    """A backend whose path need not be a file's. With no ``reader_class``, it asks Lhotse for one when it needs it."""

    def __init__(self, storage_type: str, reader_class: type | None = None) -> None:
        super().__init__(storage_type)
        self._reader_class = reader_class

    def __reduce__(self) -> tuple[Any, ...]:
        """Takes the reader's class along, since a worker may not have registered it."""
        return Registered, (self.storage_type, self.reader_class())

    def reader_class(self) -> Any:
        """Returns the ``FeaturesReader`` class, or raises ChunkStoreError."""
        from lhotse.features.io import get_reader

        reader_class = self._reader_class or get_reader(self.storage_type)
        if reader_class is None:
            raise ChunkStoreError(
                f"No reader is registered for storage_type {self.storage_type!r}. Install its package, and import "
                "its module first, or name it with --import."
            )
        return reader_class

    def check_registered(self) -> None:
        self.reader_class()

    def state(self, path: str, key: str, look_at: LookAt) -> FileState:
        """Looks for a file for each key in a folder, and then for one file for all, as most backends have."""
        if not is_local_path(path):
            return FileState()
        for file in (os.path.join(path, key), path):
            if os.path.isfile(file):
                return look_at(file)._replace(shared=file == path)
        return FileState()

    def look_for(self, path: str, key: str, look_at: LookAt) -> Problem | None:
        if locate(path).mounted_path is not None and not os.path.exists(path):
            return Problem(Failure.MISSING, f"{path}: nothing is there")
        return super().look_for(path, key, look_at)

    def canonical_path(self, path: str) -> str:
        return super().canonical_path(path) if os.path.exists(path) else path

    def open(self, source: SourceArray, reader: ArrayReader) -> PlainArray:
        return PlainArray.of(np.asarray(self.reader_class()(source.path).read(source.key)))

    def start_read(self, window: Window) -> WindowRead:
        return _ReadersRead(self.reader_class(), window)


def is_users(reader_class: type) -> bool:
    """Returns whether a reader is not one of Lhotse's own."""
    return not reader_class.__module__.startswith("lhotse.")


class _ReadersRead(WindowRead):
    """Asks the reader for the rows, as ``Features.load`` does."""

    def __init__(self, reader_class: Any, window: Window) -> None:
        super().__init__(window)
        self._reader_class = reader_class

    def values(self) -> Array:
        path, key, start, stop = self.window[:4]
        return np.asarray(self._reader_class(path).read(key, left_offset_frames=start, right_offset_frames=stop))

    def may_be_the_data(self, error: Exception) -> bool:
        """Takes only a few errors from a user's reader for bad data, so that the fallback does not hide its bugs."""
        is_usual = isinstance(error, (OSError, EOFError, ImportError, ChunkStoreError, Damage))
        return is_usual or not is_users(self._reader_class)
