"""Reads an array, or some of its rows, by key."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from ..codec.chunks import INDEX_ENTRY, SLACK, BadChunk, ByteRange, Bytes, ChunkFault, ChunkRun
from ..codec.decoding import decode_rows
from ..codec.encoding import slab_chunks
from ..codec.engine import ENGINE
from ..codec.layout import Allocator, Array, Layout
from ..errors import ChunkStoreError, UpgradeNeededError
from ..storage.interfaces import Source
from ..storage.locations import open_source
from . import diagnosis, format
from .format import FOOTER_SIZE, HEAD_SIZE, HEADER_SIZE
from .keys import Key, parse_key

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
    with open_source(path) as source:
        while isinstance(step, tuple):
            fetched[step] = source.read(*step)
            step = read_step(key, start, stop, fetched, allocate)
        if step is not None:
            return step
        return read_in_python(PartlyFetched(source, fetched), key, start, stop, allocate)


def read_in_python(source: Source, key: object, start: int | None, stop: int | None, allocate: Allocator) -> Array:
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

    def __init__(self, source: Source, fetched: dict[ByteRange, bytes]) -> None:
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
        raise diagnosis.malformed_key(path, key)
    return parsed


class StoredArray:
    """One record, with its header and descriptor checked against the key."""

    __slots__ = ("_chunks_at", "_head", "_index_at", "_source", "header", "key", "layout")

    def __init__(self, source: Source, key: Key, whole: bool = False) -> None:
        offset, size, rows, tag = key
        count = size if whole or size < HEAD_SIZE else HEAD_SIZE
        head = source.read(offset, count if count > HEADER_SIZE else HEADER_SIZE)
        header = format.parse_header(head, offset)
        if header is None or header.tag != tag or header.size != size:
            raise diagnosis.wrong_header(source, key, head)
        if len(head) < count:
            raise diagnosis.cut_short(source, key)
        try:
            self.layout: Layout = format.parse_layout(head, header)
        except (format.Malformed, format.TooNew) as problem:
            raise diagnosis.bad_record(source.path, key.offset, problem) from None
        if self.layout.rows != rows:
            raise diagnosis.wrong_header(source, key, head)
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
            raise diagnosis.bad_record(self._source.path, self.key.offset, BadChunk(first, ChunkFault.INDEX))
        # The footer is as long as the slack, so this stays inside the record.
        data = self._bytes(self._chunks_at + low, high - low + SLACK)
        return ChunkRun(data, offsets, self.key.tag, first)

    def _decode(self, run: ChunkRun, start: int, stop: int, allocate: Allocator) -> Array:
        try:
            return decode_rows(self.layout, run, start, stop, allocate)
        except BadChunk as problem:
            raise diagnosis.bad_record(self._source.path, self.key.offset, problem) from None

    def _bytes(self, at: int, count: int) -> Bytes:
        if at + count <= len(self._head):
            return memoryview(self._head)[at : at + count]
        data = self._source.read(self.key.offset + at, count)
        if len(data) < count:
            raise diagnosis.cut_short(self._source, self.key)
        return data


def open_bounded(source: Source, key: Key) -> StoredArray:
    """For going through a whole array: one read if it is small, and bounded memory if it is not."""
    return StoredArray(source, key, whole=key.size <= _SMALL_RECORD)


def is_sound(source: Source, key: Key) -> bool:
    """Whether the whole array reads."""
    return _succeeds(lambda: open_bounded(source, key).check())


def is_present(source: Source, key: Key) -> bool:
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
