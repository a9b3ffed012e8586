"""The writer of one archive. To append an array, it takes these steps:

1. Stage the chunks until the array's tag is known, since the tag seeds every checksum.
2. Look for the array among the latest ones and, if asked to, among the records from before the writer came.
3. If it is new, seal the chunks and write the record, all or nothing.
"""

import contextlib
import os
import struct
import tempfile
import threading
import weakref
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import xxhash

from ..codec.chunks import INDEX_ENTRY, Bytes, Slab, build_index
from ..codec.engine import ENGINE
from ..codec.layout import Array, Layout
from ..errors import ArchiveIOError, ChunkStoreError, UnsupportedArrayError, UnsupportedFormatError
from ..plurals import counted
from ..redaction import LOG, redact
from ..storage.disk_table import DiskTable
from ..storage.files import ReadableFile, restate
from ..storage.locations import locate
from . import format
from .format import MAX_OFFSET, MAX_RECORD_SIZE, Key
from .reader import StoredArray, is_intact
from .scan import Gap, RecordHead, ends_cleanly, has_file_header, is_unstarted, not_an_archive, scan

#: How many of the latest arrays are recognised when they come again. Their keys take under 2 MB.
RECENT_ARRAYS = 8192
#: The most bytes of an array that are staged in memory. It is about a quarter of an hour of 80-bin features, so that
#: utterances never touch a file.
_MEMORY_LIMIT = 1 << 23
#: The size up to which the parts of a record are joined, so that an utterance takes one system call.
_WRITE_SIZE = 1 << 20

_TAG_MASK = (1 << 64) - 1
_TAG = struct.Struct("<Q")
_OFFSET_AND_SIZE = struct.Struct("<QQ")

#: The writers of this process, which a forked child must let go of.
_WRITERS: "weakref.WeakSet[ArchiveWriter]" = weakref.WeakSet()


class Appended(NamedTuple):
    """The result of appending an array."""

    key: str
    #: The size of the record that was written, or None if the archive held the array already.
    written_bytes: int | None


class ArchiveWriter:
    """A writer that appends records to one archive. Safe across threads.

    It takes the archive's lock at once, and changes nothing until ``begin``.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.begun = self.closed = False
        self._output = locate(path).open_for_writing()
        self._lock = threading.Lock()
        #: The keys of the latest arrays by their digests, oldest first.
        self._recent: OrderedDict[int, str] = OrderedDict()
        self._finds_repeats = False
        #: The records from before this writer, which are listed at the first append if it finds repeats.
        self._earlier: _EarlierRecords | None = None
        #: Where the last whole record ends. The file is longer only during a write, or after a failed one.
        self._intact_end = self._output.end
        _WRITERS.add(self)

    def __enter__(self) -> "ArchiveWriter":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.close(failed=kind is not None)

    def earlier_size(self) -> int | None:
        """Returns the size of what the path holds before ``begin``, or None if the store does not say."""
        return self._output.earlier_size()

    def keep_others(self) -> None:
        """Has ``close`` fail, and not replace an object that another writer has stored under the path meanwhile."""
        self._output.keep_others()

    def begin(self, keep: bool, find_repeats: bool = False) -> None:
        """Empties the archive, or with ``keep`` goes on after its last whole record. Only the first call counts.

        With ``find_repeats``, an array that the archive holds already gets its old key back.
        """
        with self._lock:
            if self.begun:
                return
            output = self._output
            if output.end and (earlier := output.read_back()):
                end = _resume_point(earlier, output.end) if keep else 0
                if end < output.end:
                    output.truncate(end)
                self._intact_end = end
                self._finds_repeats = find_repeats and end > format.FILE_HEADER_SIZE
            if not self._intact_end:
                self._write([format.pack_file_header()])
                output.sync()  # or a power cut could keep records without it, and the file would not pass for ours
            self.begun = True

    def append(self, name: str, layout: Layout, slabs: Iterable[Slab]) -> str:
        """Stores an array, and returns its key once the record is with the OS.

        After any error the archive is as it was.
        """
        with self.stage(layout, slabs) as staged:
            return self.append_staged(name, staged).key

    def stage(self, layout: Layout, slabs: Iterable[Slab]) -> "StagedArray":
        """Does the first half of ``append``, for a caller that needs the array's tag to decide on the second."""
        return StagedArray(layout, slabs, self._output.scratch_folder)

    def append_staged(self, name: str, staged: "StagedArray") -> Appended:
        """Does the second half of ``append``."""
        with self._lock:
            if self.closed:
                raise ValueError(f"{redact(self.path)}: this writer is closed. Open another with mode='a'.")
            known = self._recent.pop(staged.digest, None) or self._repeated(staged)
            start = self._intact_end
            key = known or self._store(name, staged)
            self._recent[staged.digest] = key
            if len(self._recent) > RECENT_ARRAYS:
                self._recent.popitem(last=False)
            return Appended(key, None if known else self._intact_end - start)

    def read_back(self, key: Key, time_axis: int) -> Array | None:
        """Returns the array that ``key`` names here, or None if it has another time axis or cannot be read now."""
        written = self._output.read_back()
        with contextlib.suppress(ChunkStoreError):
            if written and (record := StoredArray(written, key, whole=True)).layout.time_axis == time_axis:
                return record.window(0, key.rows)
        return None

    def write_back(self) -> None:
        """Lets the disk work meanwhile, so that ``close`` has less to wait for. It promises nothing."""
        with self._lock:
            self._output.write_back()

    def sync(self) -> None:
        """Makes the records so far durable. An object in a store is durable only once it is closed."""
        with self._lock:
            self._output.sync()

    def close(self, failed: bool = False) -> None:
        """Makes the archive durable, and lets go of it.

        An archive that was never begun stays as it was. So does an object in a store, if its job has ``failed``.
        """
        with self._lock:
            if not self.closed:
                self.closed = True
                self._recent.clear()
                if self._earlier:
                    self._earlier.close()
                if self.begun:
                    self._output.close(failed)
                else:
                    self._output.discard()

    def discard(self) -> None:
        """Closes without a sync, for an archive that is gone."""
        with self._lock:
            self.closed = True
            self._output.discard()

    def _store(self, name: str, staged: "StagedArray") -> str:
        descriptor = staged.packed_layout + format.pack_name(name)
        size = format.record_size(len(descriptor), staged.layout.chunks, staged.size)
        key = Key(self._intact_end, size, staged.layout.rows, staged.tag)
        if size > MAX_RECORD_SIZE:
            raise UnsupportedArrayError(f"{self.path}: a record is limited to 64 GiB. Split the array.")
        capacity = min(self._output.capacity, MAX_OFFSET)
        if key.offset + size > capacity:
            raise UnsupportedArrayError(
                f"{self.path}: it is full, since an archive here is limited to {capacity:,} bytes. Close "
                "this writer, which keeps its arrays, and start another archive."
            )

        def parts() -> Iterable[Bytes]:
            header = format.pack_header(key.offset, size, key.tag, descriptor, staged.layout.time_axis)
            yield header + descriptor + staged.index
            yield from staged.sealed_slabs()
            yield format.pack_footer(size)

        self._write(parts())
        return str(key)

    def _write(self, parts: Iterable[Bytes]) -> None:
        """Appends all of the parts or nothing. If even the undoing fails, the next write tries it again first."""
        output = self._output
        if output.end != self._intact_end:
            output.truncate(self._intact_end)
        try:
            batch: list[Bytes] = []
            for part in parts:
                batch.append(part)
                if sum(map(len, batch)) >= _WRITE_SIZE:
                    output.append(batch)
                    batch.clear()
            if batch:
                output.append(batch)
        except BaseException as error:
            # Ctrl-C can land between a write and the count of it.
            if output.end != self._intact_end or not isinstance(error, Exception):
                with contextlib.suppress(ArchiveIOError):
                    output.truncate(self._intact_end)
            if isinstance(error, OSError) and not isinstance(error, ArchiveIOError):
                raise restate(error, "read back a temporary file", self.path) from error
            raise
        self._intact_end = output.end

    def _repeated(self, staged: "StagedArray") -> str | None:
        """Returns the array's key, if it was in the archive before this writer came."""
        if self._finds_repeats and self._earlier is None and (written := self._output.read_back()):
            self._earlier = _EarlierRecords(written)
        return self._earlier.find(staged.tag, staged.layout.rows) if self._earlier else None


class StagedArray:
    """An array's chunks on their way to an archive, with its index and its tag.

    Chunks beyond a few megabytes wait in an unnamed file in ``folder``, until its ``with`` block ends.
    """

    def __init__(self, layout: Layout, slabs: Iterable[Slab], folder: str | None) -> None:
        self.layout = layout
        self.packed_layout = format.pack_layout(layout)
        #: The size of the chunks, in bytes.
        self.size = 0
        self._folder = folder
        self._slabs: list[_HeldSlab] = []
        self._file: IO[bytes] | None = None
        try:
            self._fill(slabs)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> "StagedArray":
        return self

    def __exit__(self, *details: object) -> None:
        if self._file:
            self._file.raw.close()  # type: ignore[attr-defined]  # drops what a failed write left buffered

    def _fill(self, slabs: Iterable[Slab]) -> None:
        """Takes all the chunks, and sets ``index``, ``digest`` and ``tag``."""
        hasher = xxhash.xxh3_128(self.packed_layout, seed=self.layout.time_axis)
        sizes = array("Q")
        for slab in slabs:
            hasher.update(slab.data)
            sizes.extend(slab.sizes)
            self._hold(slab)
        if len(sizes) != self.layout.chunks:
            raise ValueError(f"{counted(len(sizes), 'chunk[s] [was|were]')} given for an array of {self.layout.chunks}")
        self.index = build_index(sizes)
        hasher.update(self.index)
        self.digest = hasher.intdigest()
        self.tag = self.digest & _TAG_MASK

    def sealed_slabs(self) -> Iterator[bytearray]:
        """Yields the chunks in order, with their checksums filled in."""
        if self._file:
            self._file.seek(0)
        first = 0
        for data, size, chunks in self._slabs:
            if data is None:
                assert self._file
                data = bytearray(self._file.read(size))
            offsets = self.index[first * INDEX_ENTRY : (first + chunks + 1) * INDEX_ENTRY]
            ENGINE.kernel.seal(data, offsets, self.tag, first)
            first += chunks
            yield data

    def _hold(self, slab: Slab) -> None:
        self.size += len(slab.data)
        in_memory = self.size <= _MEMORY_LIMIT
        if not in_memory:
            try:
                self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                self._file.write(slab.data)
                self._file.flush()
            except OSError as error:
                raise restate(error, "write a temporary file", self._folder or tempfile.gettempdir()) from error
        self._slabs.append(_HeldSlab(slab.data if in_memory else None, len(slab.data), len(slab.sizes)))


def check_appendable(path: str) -> None:
    """Raises UnsupportedFormatError if the path is of an object in a store."""
    if not locate(path).appendable:
        raise UnsupportedFormatError(
            f"{path}: an object in a store cannot be appended to. Write to a new path with mode='w' "
            "(overwrite=True in compute_and_store_features_batch), or to a local archive that you upload."
        )


class _HeldSlab(NamedTuple):
    """A slab of a staged array."""

    #: Its bytes, or None when they are in the temporary file.
    data: bytearray | None
    size: int
    chunks: int


class _EarlierRecords:
    """The records that an archive had before its writer opened it.

    Their tags wait in a temporary file, so that memory does not grow with the archive.
    """

    def __init__(self, archive: ReadableFile) -> None:
        self._archive = archive
        self._by_tag = DiskTable()
        heads = (each for each in scan(archive) if isinstance(each, RecordHead))
        for header, _ in heads:
            self._by_tag.add(_TAG.pack(header.tag), _OFFSET_AND_SIZE.pack(header.offset, header.size))

    def find(self, tag: int, rows: int) -> str | None:
        """Returns the key of an intact record with this tag, if there is one."""
        for place in self._by_tag.values(_TAG.pack(tag)):
            offset, size = _OFFSET_AND_SIZE.unpack(place)
            key = Key(offset, size, rows, tag)
            if is_intact(self._archive, key):
                return str(key)
        return None

    def close(self) -> None:
        self._by_tag.close()


def _resume_point(archive: ReadableFile, size: int) -> int:
    """Returns where appending goes on. Only an unfinished record is dropped: damage may yet be repaired."""
    if is_unstarted(archive, size):
        return 0
    if not has_file_header(archive):
        raise not_an_archive(archive.path)
    if ends_cleanly(archive, size):
        return size
    (last,) = deque(scan(archive), maxlen=1)
    if isinstance(last, Gap) and last.unfinished:
        LOG.info("%s: dropping an unfinished record of %s at its end.", archive.path, counted(last.size, "byte[s]"))
        return last.offset
    return size


def _close_inherited() -> None:
    """Closes a forked child's copies of its parent's writers."""
    for writer in list(_WRITERS):
        writer._lock, writer.closed = threading.Lock(), True
        writer._output.abandon()


os.register_at_fork(after_in_child=_close_inherited)
