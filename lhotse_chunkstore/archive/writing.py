"""Appends records to one archive."""

import contextlib
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple

from ..codec.chunks import Bytes, Slab
from ..codec.layout import Array, Layout
from ..errors import ArchiveIOError, ChunkStoreError, UnsupportedArrayError, UnsupportedFormatError
from ..redaction import LOG, redact
from ..storage.interfaces import Source
from ..storage.locations import locate
from ..storage.oserrors import restate
from . import format, scanning
from .keys import MAX_OFFSET, MAX_RECORD_SIZE, Key
from .reading import StoredArray
from .repeats import EarlierRecords
from .staging import StagedArray

#: How many of the latest arrays are recognised when they come again. Their keys take under 2 MB.
RECENT_ARRAYS = 8192
#: Parts of a record are joined up to this size, so that an utterance takes one system call.
_WRITE_SIZE = 1 << 20


class Appended(NamedTuple):
    key: str
    #: False if the archive held the array already.
    is_new: bool


class ArchiveWriter:
    """Takes the archive's lock at once, and changes nothing until ``begin``. Safe across threads."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.begun = self.closed = False
        self._sink = locate(path).open_sink()
        self._lock = threading.Lock()
        #: Keys by digest, oldest first.
        self._recent: OrderedDict[int, str] = OrderedDict()
        self._finds_repeats = False
        #: Listed at the first append, if it finds repeats.
        self._earlier: EarlierRecords | None = None
        self._sound_end = self._sink.end
        _WRITERS.add(self)

    def __enter__(self) -> "ArchiveWriter":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.close(failed=kind is not None)

    def earlier_size(self) -> int | None:
        """The size of what the path holds before ``begin``. None if the store does not say."""
        return self._sink.earlier_size()

    def begin(self, keep: bool, find_repeats: bool = False) -> None:
        """Empties the archive, or with ``keep`` goes on after its last whole record. Only the first call counts.

        With ``find_repeats``, an array that the archive holds already gets its old key back.
        """
        with self._lock:
            if self.begun:
                return
            sink = self._sink
            if sink.end and (earlier := sink.read_back()):
                end = _resume_point(earlier, sink.end) if keep else 0
                if end < sink.end:
                    sink.truncate(end)
                self._sound_end = end
                self._finds_repeats = find_repeats and end > format.FILE_HEADER_SIZE
            if not self._sound_end:
                self._write([format.pack_file_header()])
                sink.sync()  # or a power cut could keep records without it, and the file would not pass for ours
            self.begun = True

    def append(self, name: str, layout: Layout, slabs: Iterable[Slab]) -> str:
        """Returns the key once the record is with the OS. After any error the archive is as it was."""
        with self.stage(layout, slabs) as staged:
            return self.append_staged(name, staged).key

    def stage(self, layout: Layout, slabs: Iterable[Slab]) -> StagedArray:
        """The first half of ``append``, for a caller that needs the array's tag to decide on the second."""
        return StagedArray(layout, slabs, self._sink.scratch_folder)

    def append_staged(self, name: str, staged: StagedArray) -> Appended:
        with self._lock:
            if self.closed:
                raise ValueError(f"{redact(self.path)}: this writer is closed. Open another with mode='a'.")
            known = self._recent.pop(staged.digest, None) or self._repeated(staged)
            self._recent[staged.digest] = key = known or self._store(name, staged)
            if len(self._recent) > RECENT_ARRAYS:
                self._recent.popitem(last=False)
            return Appended(key, is_new=not known)

    def read_back(self, key: Key) -> Array | None:
        """The array that ``key`` names in this archive, if it can be read now."""
        written = self._sink.read_back()
        with contextlib.suppress(ChunkStoreError):
            return StoredArray(written, key, whole=True).rows(0, key.rows) if written else None
        return None

    def write_back(self) -> None:
        """Lets the disk work meanwhile, so that ``close`` has less to wait for. It promises nothing."""
        with self._lock:
            self._sink.write_back()

    def sync(self) -> None:
        with self._lock:
            self._sink.sync()

    def close(self, failed: bool = False) -> None:
        """An archive that was never begun stays as it was. So does an object in a store, if its job has ``failed``."""
        with self._lock:
            if not self.closed:
                self.closed = True
                self._recent.clear()
                if self._earlier:
                    self._earlier.close()
                if self.begun:
                    self._sink.close(failed)
                else:
                    self._sink.discard()

    def discard(self) -> None:
        """Closes without a sync, for an archive that is gone."""
        with self._lock:
            self.closed = True
            self._sink.discard()

    def _store(self, name: str, staged: StagedArray) -> str:
        descriptor = staged.packed_layout + format.pack_name(name)
        size = format.record_size(len(descriptor), staged.layout.chunks, staged.size)
        key = Key(self._sound_end, size, staged.layout.rows, staged.tag)
        if size > MAX_RECORD_SIZE:
            raise UnsupportedArrayError(f"{self.path}: a record is limited to 64 GiB. Split the array.")
        capacity = min(self._sink.capacity, MAX_OFFSET)
        if key.offset + size > capacity:
            raise UnsupportedArrayError(
                f"{self.path}: it is full, since an archive here is limited to {capacity:,} bytes. Close "
                "this writer, which keeps its arrays, and start another archive."
            )

        def parts() -> Iterable[Bytes]:
            yield format.pack_header(key.offset, size, key.tag, descriptor) + descriptor + staged.index
            yield from staged.sealed_slabs()
            yield format.pack_footer(size)

        self._write(parts())
        return str(key)

    def _write(self, parts: Iterable[Bytes]) -> None:
        """All or nothing. If even the undoing fails, the next write tries it again first."""
        sink = self._sink
        if sink.end != self._sound_end:
            sink.truncate(self._sound_end)
        try:
            batch: list[Bytes] = []
            for part in parts:
                batch.append(part)
                if sum(map(len, batch)) >= _WRITE_SIZE:
                    sink.append(batch)
                    batch.clear()
            if batch:
                sink.append(batch)
        except BaseException as error:
            # Ctrl-C can land between a write and the count of it.
            if sink.end != self._sound_end or not isinstance(error, Exception):
                with contextlib.suppress(ArchiveIOError):
                    sink.truncate(self._sound_end)
            if isinstance(error, OSError) and not isinstance(error, ArchiveIOError):
                raise restate(error, "read back a temporary file", self.path) from error
            raise
        self._sound_end = sink.end

    def _repeated(self, staged: StagedArray) -> str | None:
        """Returns the array's key, if it was in the archive before this writer came."""
        if self._finds_repeats and self._earlier is None and (written := self._sink.read_back()):
            self._earlier = EarlierRecords(written)
        return self._earlier.find(staged.tag, staged.layout.rows) if self._earlier else None


def check_appendable(path: str) -> None:
    if not locate(path).appendable:
        raise UnsupportedFormatError(
            f"{path}: an object in a store cannot be appended to. Write to a new path with mode='w' "
            "(overwrite=True in compute_and_store_features_batch), or to a local archive that you upload."
        )


def _resume_point(archive: Source, size: int) -> int:
    """Where appending goes on. Only an unfinished record is dropped: damage may yet be repaired."""
    if scanning.is_unstarted(archive, size):
        return 0
    if not scanning.has_file_header(archive):
        raise scanning.not_an_archive(archive.path)
    if scanning.ends_cleanly(archive, size):
        return size
    (last,) = deque(scanning.scan(archive), maxlen=1)
    if isinstance(last, scanning.Gap) and last.unfinished:
        LOG.info("%s: dropping an unfinished record of %d bytes at its end.", archive.path, last.size)
        return last.offset
    return size


_WRITERS: "weakref.WeakSet[ArchiveWriter]" = weakref.WeakSet()


def _close_inherited() -> None:
    for writer in list(_WRITERS):
        writer._lock, writer.closed = threading.Lock(), True
        writer._sink.abandon()


os.register_at_fork(after_in_child=_close_inherited)
