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
    """A backend whose path need not be a file's. With no ``reader_class``, it asks Lhotse for one when it needs it.

    Where a user's reader has taken one of Lhotse's names, its files are still those of the backend it ``replaces``.
    """

    def __init__(self, storage_type: str, reader_class: type | None = None, replaces: Backend | None = None) -> None:
        super().__init__(storage_type)
        self._reader_class = reader_class
        self._replaces = replaces
        self.shares_files = replaces is None or replaces.shares_files

    def __reduce__(self) -> tuple[Any, ...]:
        """Takes the reader's class along, since a worker may not have registered it."""
        return Registered, (self.storage_type, self.reader_class(), self._replaces)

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
        if self._replaces:
            return self._replaces.state(path, key, look_at)
        if not is_local_path(path):
            return FileState()
        for file in (os.path.join(path, key), path):
            if os.path.isfile(file):
                return look_at(file)._replace(shared=file == path)
        return FileState()

    def look_for(self, path: str, key: str, look_at: LookAt) -> Problem | None:
        if self._replaces:
            return self._replaces.look_for(path, key, look_at)
        if locate(path).mounted_path is not None and not os.path.exists(path):
            return Problem(Failure.MISSING, f"{path}: nothing is there")
        return super().look_for(path, key, look_at)

    def file_of(self, path: str, key: str) -> str:
        return self._replaces.file_of(path, key) if self._replaces else path

    def name_in(self, key: str) -> str:
        return self._replaces.name_in(key) if self._replaces else key

    def precision(self, path: str, key: str) -> tuple[str, int | None] | None:
        return self._replaces.precision(path, key) if self._replaces else None

    @property
    def is_lossy(self) -> bool:
        return self._replaces.is_lossy if self._replaces else self.storage_type == "memory_lilcom"

    def canonical_path(self, path: str) -> str:
        if self._replaces:
            return self._replaces.canonical_path(path)
        return super().canonical_path(path) if os.path.exists(path) else path

    def open(self, source: SourceArray, reader: ArrayReader) -> PlainArray:
        return PlainArray.of(np.asarray(self.reader_class()(source.path).read(source.key)))

    def start_read(self, window: Window) -> WindowRead:
        return _ReadThroughLhotse(window, is_users(self.reader_class()))


def is_users(reader_class: type) -> bool:
    """Returns whether a reader is not one of Lhotse's own."""
    return not reader_class.__module__.startswith("lhotse.")


class _ReadThroughLhotse(WindowRead):
    def __init__(self, window: Window, reader_is_users: bool) -> None:
        super().__init__(window)
        self._reader_is_users = reader_is_users

    def values(self) -> Array:
        return self.window.load(self.window.path)

    def may_be_the_data(self, error: Exception) -> bool:
        """Takes only a few errors from a user's reader for bad data, so that the fallback does not hide its bugs."""
        is_usual = isinstance(error, (OSError, EOFError, ImportError, ChunkStoreError, Damage))
        return is_usual or not self._reader_is_users
