"""Our own archives, in all three storage types. A key names a record."""

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from .. import storage_types
from ..archive.contents import record_at
from ..archive.format import parse_key, rows_in
from ..archive.names import settings_id_in
from ..archive.reader import StagedRead, StoredArray, checked_key, open_bounded
from ..codec.chunks import Slab
from ..codec.layout import Array
from ..codec.table import BY_NAME, LOSSLESS
from ..errors import ChunkStoreError
from ..failures import Damage, Failure, Problem
from ..storage.fetch import Fetching
from ..storage.locations import FileByPath, open_for_reading
from .arrays import ChunkedArray
from .base import ArrayReader, Backend, SourceArray, Window, WindowRead
from .check import Contents, missing_axis
from .file_state import FileState, LookAt, is_local_path


class ChunkStore(Backend):
    is_ours = True
    reads_any_axis = True

    def state(self, path: str, key: str, look_at: LookAt) -> FileState:
        """Adds the record's size from its key. The key holds a hash, so it is the stamp where the file gives none."""
        state = super().state(path, key, look_at)
        parsed = parse_key(key)
        if parsed is None:
            return state
        return state._replace(stamp=state.stamp if is_local_path(path) else key, size=parsed.size, shared=False)

    def look_for(self, path: str, key: str, look_at: LookAt) -> Problem | None:
        """Looks for the record itself, by its header and its footer."""
        try:
            with open_for_reading(path) as file:
                if not StoredArray(file, checked_key(path, key)).has_intact_footer():
                    return Problem(Failure.CORRUPT, f"{path}: the record with key {key} is damaged")
        except ChunkStoreError as error:
            return Problem(Failure.UNREADABLE, str(error).rstrip("."))
        return None

    def open(self, source: SourceArray, reader: ArrayReader) -> "ArchivedArray":
        return open_record(source.path, source.key)

    def offset_in(self, key: str) -> int | None:
        parsed = parse_key(key)
        return parsed.offset if parsed else None

    def stored_name(self, path: str, key: str) -> str | None:
        with contextlib.suppress(ChunkStoreError):
            return record_at(path, key).name
        return None

    def content_stamp(self, key: str) -> str:
        return key

    def settings_id(self, path: str) -> str:
        return settings_id_in(path)

    def precision(self, path: str, key: str) -> tuple[str, int | None] | None:
        if self.storage_type == storage_types.LOSSLESS:
            return LOSSLESS.name, None
        codec = next(codec for codec in BY_NAME.values() if codec.storage_type == self.storage_type)
        with contextlib.suppress(ChunkStoreError):
            if (tick_power := record_at(path, key).tick_power) is not None:
                return codec.name, tick_power
        return None

    @property
    def is_lossy(self) -> bool:
        return self.storage_type != storage_types.LOSSLESS

    def chunk_rows(self, path: str, key: str, reader: ArrayReader) -> int:
        """Returns 1 for a lossless record, any rows of which can be encoded again exactly."""
        layout = StoredArray(FileByPath(path), checked_key(path, key)).layout
        return layout.chunk_rows if layout.codec.lossy else 1

    def start_read(self, window: Window) -> WindowRead:
        return _RecordRead(window)


class ArchivedArray(ChunkedArray):
    """A record of an archive, as an open array."""

    def __init__(self, record: StoredArray) -> None:
        super().__init__(record.layout)
        self.name = record.name
        self._record = record

    def size(self) -> int:
        return self._record.key.size

    def slabs(self, chunks: range) -> Iterator[Slab]:
        for run, values in self._record.decoded_runs(chunks):
            self._noted(values)
            yield run.unsealed()

    def decoded(self, chunks: range) -> Iterator[Array]:
        return self._record.blocks(chunks)

    def contents(self) -> Contents:
        """Takes the values as they are decoded, which is faster than cutting them into blocks."""
        for values in self._record.blocks(range(self.layout.chunks)):
            self._noted(values)
        return Contents(self.users_shape, self.peak, self.time_axis)


def open_record(path: str, key: str) -> ArchivedArray:
    """Opens a record. It needs no ``ArrayReader``, since each read borrows the file from the pool."""
    return ArchivedArray(open_bounded(FileByPath(path), checked_key(path, key)))


class _RecordRead(WindowRead):
    """One record's chunks fill the lanes. So it is decoded last, and is still in the cache for its mix.

    A window along another axis than the record's time axis is cut from the whole array.
    """

    def __init__(self, window: Window) -> None:
        super().__init__(window)
        self._staged = StagedRead(window.path, window.key, window.start, window.stop)

    def fetch(self) -> Fetching:
        return self._staged.fetch()

    def values(self) -> Array:
        if self._staged.time_axis() != self.window.axis:
            return self._cut_from_whole()
        try:
            values = self._staged.decode(self._allocate)
        except IndexError:  # a scalar has no window
            return self._cut_from_whole()
        self.stored_rows = rows_in(self.window.key)
        return values

    def storage_error(self) -> float:
        return self._staged.layout().largest_error

    def may_be_the_data(self, error: Exception) -> bool:
        return isinstance(error, (ChunkStoreError, Damage))

    def _cut_from_whole(self) -> Array:
        window = self.window
        whole = self._staged.whole()
        if not whole.ndim and not window.out.ndim:
            return whole
        if window.axis >= whole.ndim:
            raise Damage(missing_axis(window.axis, whole.shape))
        self.stored_rows = whole.shape[window.axis]
        return whole.swapaxes(0, window.axis)[window.start : window.stop].swapaxes(0, window.axis).copy()

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Offers ``out``. With time on another axis than 0 the rows are copied to it, so it may then have gaps."""
        out = self.window.out
        fits = shape == out.shape and dtype == out.dtype and (self.window.axis or out.flags.c_contiguous)
        return out if fits else np.empty(shape, dtype)
