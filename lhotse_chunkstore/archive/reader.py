"""Reads an array, or some of its rows, by key.

A read in two stages, so that the bytes of many can be fetched together before any is decoded.

Says why a key did not lead to its array. Only failed reads come here, so extra I/O is fine.
"""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from ..codec.chunks import INDEX_ENTRY, SLACK, BadChunk, ByteRange, Bytes, ChunkFault, ChunkRun
from ..codec.decoding import decode_rows
from ..codec.encoding import slab_chunks
from ..codec.engine import ENGINE
from ..codec.layout import Allocator, Array, Layout
from ..errors import ChunkStoreError, CorruptArchiveError, StaleKeyError, TruncatedArchiveError, UpgradeNeededError
from ..storage.fetch import Fetching, FileRange
from ..storage.files import ReadableFile
from ..storage.locations import FileByPath, open_for_reading
from . import format
from .format import FOOTER_SIZE, HEAD_SIZE, HEADER_SIZE, Key, parse_key
from .scan import ends_cleanly, has_file_header, is_unstarted, not_an_archive, too_new

#: A record of up to this many bytes is fetched in one read when all of it is wanted, and a larger one in slabs.
_SMALL_RECORD = 1 << 22


def read_array(
    path: str, key: object, start: int | None = None, stop: int | None = None, allocate: Allocator = np.empty
) -> Array:
    """Returns ``array[start:stop]``, in one read for a whole array and at most three for a part."""
    read_step = ENGINE.kernel.read_step
    fetched: dict[ByteRange, bytes] = {}
    step = read_step(key, start, stop, fetched, allocate)
    if step is None:
        checked_key(path, key)  # a malformed key is the fault, whatever the state of the file
    with open_for_reading(path) as source:
        while isinstance(step, tuple):
            fetched[step] = source.read(*step)
            step = read_step(key, start, stop, fetched, allocate)
        if step is not None:
            return step
        return read_in_python(PartlyFetched(source, fetched), key, start, stop, allocate)


def read_in_python(
    source: ReadableFile, key: object, start: int | None, stop: int | None, allocate: Allocator
) -> Array:
    """Reads any record, and says what is wrong with one that it cannot."""
    parsed = checked_key(source.path, key)
    low, high, _ = slice(start, stop).indices(parsed.rows)
    # Lhotse's rounding can ask for all but one frame of a whole array.
    record = StoredArray(source, parsed, whole=high - low >= parsed.rows - 1)
    if not record.layout.shape and (start or stop is not None):
        raise IndexError(f"{source.path}: the array with key {key} has no axes, so it cannot be sliced.")
    return record.rows(low, high, allocate)


class PartlyFetched:
    """A source that does not ask again for the ranges that have been read."""

    def __init__(self, source: ReadableFile, fetched: dict[ByteRange, bytes]) -> None:
        self.path = source.path
        self._source, self._fetched = source, fetched

    def size(self) -> int:
        return self._source.size()

    def read(self, offset: int, count: int) -> bytes:
        data = self._fetched.get((offset, count))
        return self._source.read(offset, count) if data is None else data


def checked_key(path: str, key: object) -> Key:
    parsed = parse_key(key)
    if parsed is None:
        raise malformed_key(path, key)
    return parsed


class StoredArray:
    """One record, with its header and descriptor checked against the key."""

    __slots__ = ("_chunks_at", "_head", "_index_at", "_source", "header", "key", "layout")

    def __init__(self, source: ReadableFile, key: Key, whole: bool = False) -> None:
        offset, size, rows, tag = key
        count = size if whole or size < HEAD_SIZE else HEAD_SIZE
        head = source.read(offset, count if count > HEADER_SIZE else HEADER_SIZE)
        header = format.parse_header(head, offset)
        if header is None or header.tag != tag or header.size != size:
            raise wrong_header(source, key, head)
        if len(head) < count:
            raise cut_short(source, key)
        try:
            self.layout: Layout = format.parse_layout(head, header)
        except (format.Malformed, format.TooNew) as problem:
            raise bad_record(source.path, key.offset, problem) from None
        if self.layout.rows != rows:
            raise wrong_header(source, key, head)
        self._source, self._head, self.key, self.header = source, head, key, header
        self._index_at = HEADER_SIZE + header.descriptor_size
        self._chunks_at = self._index_at + (self.layout.chunks + 1) * INDEX_ENTRY

    @property
    def name(self) -> str:
        return format.parse_name(self._head, self.header, self.layout)

    def rows(self, start: int, stop: int, allocate: Allocator = np.empty) -> Array:
        """``start`` and ``stop`` are within the array."""
        layout = self.layout
        if stop <= start or not layout.cols:
            return allocate((max(stop - start, 0), *layout.shape[1:]), layout.dtype)
        first = start // layout.chunk_rows
        last = (stop - 1) // layout.chunk_rows
        return self._decode(self._run(first, last + 1), start, stop, allocate)

    def blocks(self, chunks: range) -> Iterator[Array]:
        """The values of these chunks, a bounded number of rows at a time."""
        for _, values in self.decoded_runs(chunks):
            yield values

    def check(self) -> None:
        """Decodes all of it, in bounded memory."""
        deque(self.decoded_runs(range(self.layout.chunks)), maxlen=0)

    def has_sound_footer(self) -> bool:
        """Checks the bytes that no read depends on. In an empty array, they include the index."""
        expected = bytes(0 if self.layout.chunks else INDEX_ENTRY) + format.pack_footer(self.key.size)
        return self._bytes(self.key.size - len(expected), len(expected)) == expected

    def decoded_runs(self, chunks: range) -> Iterator[tuple[ChunkRun, Array]]:
        """These chunks as they are stored, with their values, a bounded number at a time."""
        layout = self.layout
        step = slab_chunks(layout)
        for first in chunks[::step]:
            end = min(first + step, chunks.stop)
            run = self._run(first, end)
            start, stop = first * layout.chunk_rows, min(end * layout.chunk_rows, layout.rows)
            yield run, self._decode(run, start, stop, np.empty)

    def _run(self, first: int, end: int) -> ChunkRun:
        """Fetches chunks [first, end)."""
        offsets = self._bytes(self._index_at + first * INDEX_ENTRY, (end - first + 1) * INDEX_ENTRY)
        low = int.from_bytes(offsets[:INDEX_ENTRY], "little")
        high = int.from_bytes(offsets[-INDEX_ENTRY:], "little")
        if not low < high <= self.key.size - FOOTER_SIZE - self._chunks_at:
            raise bad_record(self._source.path, self.key.offset, BadChunk(first, ChunkFault.INDEX))
        # The footer is as long as the slack, so this stays inside the record.
        data = self._bytes(self._chunks_at + low, high - low + SLACK)
        return ChunkRun(data, offsets, self.key.tag, first)

    def _decode(self, run: ChunkRun, start: int, stop: int, allocate: Allocator) -> Array:
        try:
            return decode_rows(self.layout, run, start, stop, allocate)
        except BadChunk as problem:
            raise bad_record(self._source.path, self.key.offset, problem) from None

    def _bytes(self, at: int, count: int) -> Bytes:
        if at + count <= len(self._head):
            return memoryview(self._head)[at : at + count]
        data = self._source.read(self.key.offset + at, count)
        if len(data) < count:
            raise cut_short(self._source, self.key)
        return data


def open_bounded(source: ReadableFile, key: Key) -> StoredArray:
    """For going through a whole array: one read if it is small, and bounded memory if it is not."""
    return StoredArray(source, key, whole=key.size <= _SMALL_RECORD)


def is_intact(source: ReadableFile, key: Key) -> bool:
    """Whether the whole array reads."""
    return _succeeds(lambda: open_bounded(source, key).check())


def is_present(source: ReadableFile, key: Key) -> bool:
    """Whether the record's header is where the key says, and the file is long enough for the rest."""
    return _succeeds(lambda: StoredArray(source, key)) and source.size() >= key.offset + key.size


def _succeeds(read: Callable[[], object]) -> bool:
    try:
        read()
    except UpgradeNeededError:  # which says nothing against the record
        raise
    except ChunkStoreError:
        return False
    return True


#: A sound read takes no more: the head, a part of the index, and the chunks.
_MOST_RANGES = 3


class _Stop(Exception):
    """Ends a rehearsal of the read. Its arguments are the range that was missing, if one was."""


class _NoFile:
    """The source of a rehearsal."""

    def __init__(self, path: str) -> None:
        self.path = path

    def size(self) -> int:
        raise _Stop

    def read(self, offset: int, count: int) -> bytes:
        raise _Stop(offset, count)


def _stop_before_decoding(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    raise _Stop


class StagedRead:
    """Gives what ``read_array`` gives for the same arguments, and raises what it raises."""

    __slots__ = ("_fetched", "_key", "_path", "_start", "_stop")

    def __init__(self, path: str, key: object, start: int, stop: int) -> None:
        self._path, self._key, self._start, self._stop = path, key, start, stop
        self._fetched: dict[ByteRange, bytes] = {}

    def fetch(self) -> Fetching:
        while len(self._fetched) < _MOST_RANGES and (wanted := self._rehearse()):
            self._fetched[wanted] = yield FileRange(self._path, *wanted)

    def decode(self, allocate: Allocator) -> Array:
        """It goes back to the file only to find out what is wrong."""
        step = ENGINE.kernel.read_step(self._key, self._start, self._stop, self._fetched, allocate)
        if step is None or isinstance(step, tuple):
            return read_in_python(self._source(), self._key, self._start, self._stop, allocate)
        return step

    def layout(self) -> Layout:
        key = checked_key(self._path, self._key)
        return StoredArray(self._source(), key, whole=(key.offset, key.size) in self._fetched).layout

    def _source(self) -> PartlyFetched:
        return PartlyFetched(FileByPath(self._path), self._fetched)

    def _rehearse(self) -> ByteRange | None:
        """Takes the read as far as the fetched bytes allow, and returns the range that it needs next."""
        try:
            step = ENGINE.kernel.read_step(self._key, self._start, self._stop, self._fetched, _stop_before_decoding)
            if isinstance(step, tuple):
                return step
            source = PartlyFetched(_NoFile(self._path), self._fetched)
            read_in_python(source, self._key, self._start, self._stop, _stop_before_decoding)
        except _Stop as stop:
            return stop.args or None
        except ChunkStoreError:  # decode raises it again
            pass
        return None


_VERIFY = "Run `lhotse-chunkstore verify` on the manifest to list the cuts affected"
_REPAIR = "extract them again with `lhotse-chunkstore extract --missing-only`"


def malformed_key(path: str, key: object) -> StaleKeyError:
    return StaleKeyError(
        f"{path}: {repr(key)[:80]} is not a chunkstore key. Use the key that write() returned, and check the "
        "manifest's storage_type; `lhotse-chunkstore ls` lists an archive's keys."
    )


def bad_record(path: str, offset: int, problem: Exception) -> ChunkStoreError:
    """For a record that is the one asked for, and cannot be decoded."""
    if isinstance(problem, format.TooNew):
        return too_new(path, f"{problem} at byte {offset}")
    if isinstance(problem, BadChunk) and problem.fault is ChunkFault.UNKNOWN_METHOD:
        return too_new(path, f"a codec, in chunk {problem.number} of the record at byte {offset}")
    if isinstance(problem, BadChunk) and problem.fault is ChunkFault.LATER_PCODEC:
        what = f"a version of pcodec's format, in chunk {problem.number} of the record at byte {offset}"
        return too_new(path, what, "lhotse-chunkstore and pcodec")
    return CorruptArchiveError(
        f"{path}: the record at byte {offset} is damaged: {problem}. {_VERIFY}, then restore the file, run the "
        f"command that made it again, or {_REPAIR}."
    )


def cut_short(source: ReadableFile, key: Key) -> TruncatedArchiveError:
    return TruncatedArchiveError(
        f"{source.path}: it ends at byte {source.size()}, but the record at byte {key.offset} runs to byte "
        f"{key.offset + key.size}. Finish or repeat the copy that made this file. {_VERIFY}."
    )


def wrong_header(source: ReadableFile, key: Key, head: bytes) -> ChunkStoreError:
    """``head`` is what the file holds at the key's offset, and is not the header that the key names."""
    header = format.parse_header(head, key.offset)
    if header is None:
        is_archive = has_file_header(source)
        if len(head) < format.HEADER_SIZE:
            size = source.size()
            if not is_archive and not is_unstarted(source, size):
                return not_an_archive(source.path)
            if not ends_cleanly(source, size):
                return cut_short(source, key)
        elif _has_traces(source, key, head[: format.HEADER_SIZE]):
            return bad_record(source.path, key.offset, format.Malformed("its header fails its checksum"))
        elif not is_archive:
            return not_an_archive(source.path)
    return StaleKeyError(
        f"{source.path}: it does not hold the array with key {key} at byte {key.offset}. The archive was "
        "overwritten or cut short after the manifest was made, or the manifest belongs to another archive. "
        f"{_VERIFY}, then {_REPAIR}."
    )


def _has_traces(source: ReadableFile, key: Key, header: bytes) -> bool:
    """Whether the record was here and has been damaged, rather than replaced by another."""
    footer = source.read(key.offset + max(key.size - format.FOOTER_SIZE, 0), format.FOOTER_SIZE)
    footer_is_left = footer == format.pack_footer(key.size)
    tag_is_left = key.tag.to_bytes(8, "little") in header
    was_zeroed = not any(header)
    return footer_is_left or tag_is_left or was_zeroed
