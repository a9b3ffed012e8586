"""Any other backend, through the reader that was registered with Lhotse."""

import os
from typing import Any

import numpy as np

from ..errors import ChunkStoreError
from .base import Format, Values, is_lookable
from .files import FileState, LookAt, OpenFile


class Registered(Format):
    """Its path need not be a file's. It carries the reader's class, which a worker may not have registered."""

    def __init__(self, storage_type: str) -> None:
        self._storage_type = storage_type
        self._reader: Any = None

    def find_reader(self) -> None:
        from lhotse.features.io import get_reader

        self._reader = self._reader or get_reader(self._storage_type)
        if self._reader is None:
            raise ChunkStoreError(
                f"No reader is registered for storage_type {self._storage_type!r}. Install its package, and import "
                "its module first, or name it with --import."
            )

    def open(self, path: str, key: str, open_file: OpenFile) -> Values:
        return Values.of(np.asarray(self._reader(path).read(key)))

    def canonical_path(self, path: str) -> str:
        return super().canonical_path(path) if os.path.exists(path) else path

    def state(self, path: str, key: str, look_at: LookAt) -> FileState:
        """Most backends have a file for each key in a folder, or one file for all."""
        if not is_lookable(path):
            return FileState()
        file = next(filter(os.path.isfile, (os.path.join(path, key), path)), None)
        return look_at(file)._replace(shared=file == path) if file else FileState()
