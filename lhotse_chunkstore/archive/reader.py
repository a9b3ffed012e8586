"""Reading an array, or a window of it, by its key.

1. Fetch the record's head. For a whole array that is all of the record, and nothing more is fetched.
2. For a window, fetch its part of the index and then its chunks, unless the head has them.
3. Check and decode. The C kernel does that for an intact record with time on axis 0, and ``StoredArray`` for any other.
4. If that fails, find out why the key did not lead to its array. Only failed reads do this, so extra I/O is fine.

``read_array`` takes these steps at once. ``StagedRead`` stops after the second, so that the bytes of many arrays can be
fetched together before any is decoded. Both count ``start`` and ``stop`` along the record's time axis, and give the
axes in the user's order.
"""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from ..codec.chunks import INDEX_ENTRY, SLACK, BadChunk, ByteRange, Bytes, ChunkFault, ChunkRun
from ..codec.decoding import decode_rows
from ..codec.encoding import slab_chunks
from ..codec.engine import ENGINE
from ..codec.layout import Allocator, Array, Layout
from ..codec.lossless import decode_exact
from ..errors import ChunkStoreError, CorruptArchiveError, StaleKeyError, TruncatedArchiveError, UpgradeNeededError
from ..storage.fetch import Fetching, FileRange
from ..storage.files import ReadableFile
from ..storage.locations import FileByPath, open_for_reading
from . import format
from .format import FOOTER_SIZE, HEAD_SIZE, HEADER_SIZE, Header, Key, parse_key
from .scan import ends_cleanly, has_file_header, is_unstarted, not_an_archive, too_new

#: A record of up to this many bytes is fetched in one read when all of it is wanted, and a larger one in slabs.
_SMALL_RECORD = 1 << 22
#: The most ranges that an intact read takes: the head, a part of the index, and the chunks.
_MOST_RANGES = 3

_VERIFY = "Run `lhotse-chunkstore verify` on the manifest to list the cuts affected"
_REPAIR = "extract them again with `lhotse-chunkstore extract --missing-only`"


def read_array(
    path: str, key: object, start: int | None = None, stop: int | None = None, allocate: Allocator = np.empty
) -> Array:
    """Returns ``array[start:stop]``, in one read for a whole array and at most three for a window."""
    read_step = ENGINE.kernel.read_step
    fetched: dict[ByteRange, bytes] = {}
    step = read_step(key, start, stop, fetched, allocate, decode_exact)
    if step is None:
        checked_key(path, key)  # a malformed key is the fault, whatever the state of the file
    with open_for_reading(path) as file:
        while isinstance(step, tuple):
            fetched[step] = file.read(*step)
            step = read_step(key, start, stop, fetched, allocate, decode_exact)
        if step is not None:
            return step
        return _read_in_python(_PartlyFetched(file, fetched), key, start, stop, allocate)


class StagedRead:
    """A read in two stages, ``fetch`` and ``decode``, which gives and raises what ``read_array`` does."""

    __slots__ = ("_fetched", "_key", "_path", "_start", "_stop")

    def __init__(self, path: str, key: object, start: int, stop: int) -> None:
        self._path, self._key, self._start, self._stop = path, key, start, stop
        self._fetched: dict[ByteRange, bytes] = {}

    def fetch(self) -> Fetching:
        """Yields each range that the read needs, for ``fetch_together``."""
        for number in range(_MOST_RANGES):
            wanted = next_range(self._key, self._start, self._stop, self._fetched)
            if wanted is None:
                return
            self._fetched[wanted] = yield FileRange(self._path, *wanted)
            if number == 0 and wanted[1] != HEAD_SIZE:  # a head of any other size is the whole record
                return

    def decode(self, allocate: Allocator) -> Array:
        """Returns the rows, from the fetched bytes. It goes back to the file only to find out what is wrong."""
        step = ENGINE.kernel.read_step(self._key, self._start, self._stop, self._fetched, allocate, decode_exact)
        if step is None or isinstance(step, tuple):
            return _read_in_python(self._file(), self._key, self._start, self._stop, allocate)
        return step

    def whole(self) -> Array:
        """Returns the whole array instead. Any bytes that it then has to read are not kept."""
        return _read_in_python(self._file(), self._key, None, None, np.empty)

    def time_axis(self) -> int | None:
        """Returns the time axis that the fetched header claims, or None with no header. Only ``decode`` checks it."""
        head = next(iter(self._fetched.values()), b"")
        return head[format.FLAGS_AT] if len(head) >= HEADER_SIZE else None

    def layout(self) -> Layout:
        """Returns the layout of the whole array, from the fetched head."""
        key = checked_key(self._path, self._key)
        return StoredArray(self._file(), key, whole=(key.offset, key.size) in self._fetched).layout

    def _file(self) -> ReadableFile:
        return _PartlyFetched(FileByPath(self._path), self._fetched)


def next_range(key: object, start: int | None, stop: int | None, fetched: dict[ByteRange, bytes]) -> ByteRange | None:
    """Returns the range of the archive that reading ``array[start:stop]`` needs next, after those in ``fetched``.

    Returns None if it needs no more, or if the key or the bytes are wrong. Decoding then says what is wrong.
    """
    wanted = ENGINE.kernel.next_range(key, start, stop, fetched)
    if wanted is NotImplemented:
        return _next_range_in_python(key, start, stop, fetched)
    return wanted


class StoredArray:
    """One record, with its header and descriptor checked against the key.

    With ``whole``, its first read takes all of the record.
    """

    __slots__ = ("_file", "_head", "header", "key", "layout")

    def __init__(self, file: ReadableFile, key: Key, whole: bool = False) -> None:
        offset, size, rows, tag = key
        count = _head_size(key, whole)
        head = file.read(offset, count)
        header = format.parse_header(head, offset)
        if header is None or header.tag != tag or header.size != size:
            raise _wrong_header(file, key, head)
        if len(head) < count:
            raise cut_short(file, key)
        try:
            self.layout: Layout = format.parse_layout(head, header)
        except (format.Malformed, format.TooNew) as problem:
            raise bad_record(file.path, key.offset, problem) from None
        if self.layout.rows != rows:
            raise _wrong_header(file, key, head)
        self._file, self._head, self.key, self.header = file, head, key, header

    @property
    def name(self) -> str:
        return format.parse_name(self._head, self.header, self.layout)

    def window(self, start: int, stop: int, allocate: Allocator = np.empty) -> Array:
        """Returns what ``rows`` does, with the axes in the user's order."""
        if not self.layout.time_axis:
            return self.rows(start, stop, allocate)
        values = np.moveaxis(self.rows(start, stop), 0, self.layout.time_axis)
        out = allocate(values.shape, values.dtype)
        out[...] = values
        return out

    def rows(self, start: int, stop: int, allocate: Allocator = np.empty) -> Array:
        """Returns rows [start, stop) as they are stored, with time first. Both must be within the array."""
        layout = self.layout
        if stop <= start or not layout.cols:
            return allocate((max(stop - start, 0), *layout.shape[1:]), layout.dtype)
        first, end = _chunks_holding(layout, start, stop)
        return self._decode(self._run(first, end), start, stop, allocate)

    def blocks(self, chunks: range) -> Iterator[Array]:
        """Yields the values of these chunks, a bounded number of rows at a time."""
        for _, values in self.decoded_runs(chunks):
            yield values

    def check(self) -> None:
        """Decodes all of the array, in bounded memory, and raises if it is damaged."""
        deque(self.decoded_runs(range(self.layout.chunks)), maxlen=0)

    def has_intact_footer(self) -> bool:
        """Returns whether the bytes that no read depends on are intact. In an empty array, they include the index."""
        expected = bytes(0 if self.layout.chunks else INDEX_ENTRY) + format.pack_footer(self.key.size)
        return self._bytes(self.key.size - len(expected), len(expected)) == expected

    def decoded_runs(self, chunks: range) -> Iterator[tuple[ChunkRun, Array]]:
        """Yields these chunks as they are stored, with their values, a bounded number at a time."""
        layout = self.layout
        step = slab_chunks(layout)
        for first in chunks[::step]:
            end = min(first + step, chunks.stop)
            run = self._run(first, end)
            start, stop = first * layout.chunk_rows, min(end * layout.chunk_rows, layout.rows)
            yield run, self._decode(run, start, stop, np.empty)

    def _run(self, first: int, end: int) -> ChunkRun:
        """Fetches chunks [first, end)."""
        offsets = self._bytes(*_index_part(self.header, first, end))
        chunks_part = _chunks_part(self.header, self.layout, offsets)
        if chunks_part is None:
            raise bad_record(self._file.path, self.key.offset, BadChunk(first, ChunkFault.INDEX))
        return ChunkRun(self._bytes(*chunks_part), offsets, self.key.tag, first)

    def _decode(self, run: ChunkRun, start: int, stop: int, allocate: Allocator) -> Array:
        try:
            return decode_rows(self.layout, run, start, stop, allocate)
        except BadChunk as problem:
            raise bad_record(self._file.path, self.key.offset, problem) from None

    def _bytes(self, at: int, count: int) -> Bytes:
        """Returns ``count`` bytes from ``at`` in the record, out of its head if they lie there."""
        if at + count <= len(self._head):
            return memoryview(self._head)[at : at + count]
        data = self._file.read(self.key.offset + at, count)
        if len(data) < count:
            raise cut_short(self._file, self.key)
        return data


def checked_key(path: str, key: object) -> Key:
    """Returns the parsed key. Raises StaleKeyError if it is malformed."""
    parsed = parse_key(key)
    if parsed is None:
        raise _malformed_key(path, key)
    return parsed


def open_bounded(file: ReadableFile, key: Key) -> StoredArray:
    """Opens an array for going through all of it: in one read if it is small, and in bounded memory if it is not."""
    return StoredArray(file, key, whole=key.size <= _SMALL_RECORD)


def is_intact(file: ReadableFile, key: Key) -> bool:
    """Returns whether the whole array reads."""
    return _succeeds(lambda: open_bounded(file, key).check())


def is_present(file: ReadableFile, key: Key) -> bool:
    """Returns whether the record's header is where the key says, and the file is long enough for the rest."""
    return _succeeds(lambda: StoredArray(file, key)) and file.size() >= key.offset + key.size


def bad_record(path: str, offset: int, problem: Exception) -> ChunkStoreError:
    """Returns the error for a record that is the one asked for, and cannot be decoded."""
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


def cut_short(file: ReadableFile, key: Key) -> TruncatedArchiveError:
    """Returns the error for a file that ends before the key's record does."""
    return TruncatedArchiveError(
        f"{file.path}: it ends at byte {file.size()}, but the record at byte {key.offset} runs to byte "
        f"{key.offset + key.size}. Finish or repeat the copy that made this file. {_VERIFY}."
    )


def _read_in_python(file: ReadableFile, key: object, start: int | None, stop: int | None, allocate: Allocator) -> Array:
    """Returns ``array[start:stop]`` for any record, or raises an error that says what is wrong with it."""
    parsed = checked_key(file.path, key)
    low, high, _ = slice(start, stop).indices(parsed.rows)
    record = StoredArray(file, parsed, _is_whole(parsed, low, high))
    if not record.layout.shape and (start or stop is not None):
        raise IndexError(f"{file.path}: the array with key {key} has no axes, so it cannot be sliced.")
    return record.window(low, high, allocate)


def _next_range_in_python(
    key_text: object, start: int | None, stop: int | None, fetched: dict[ByteRange, bytes]
) -> ByteRange | None:
    """Does the work of ``next_range`` for any record, with the ranges that ``StoredArray`` reads."""
    key = parse_key(key_text)
    if key is None:
        return None
    start, stop, _ = slice(start, stop).indices(key.rows)

    head_range = key.offset, _head_size(key, _is_whole(key, start, stop))
    if head_range not in fetched:
        return head_range
    head = fetched[head_range]
    is_cut_short = len(head) < head_range[1]
    if is_cut_short or len(head) >= key.size or stop <= start:
        return None
    header = format.parse_header(head, key.offset)
    if header is None or header.tag != key.tag or header.size != key.size:
        return None
    try:
        layout = format.parse_layout(head, header)
    except (format.Malformed, format.TooNew):
        return None
    if layout.rows != key.rows or not layout.cols:
        return None

    at, count = _index_part(header, *_chunks_holding(layout, start, stop))
    index_range = key.offset + at, count
    offsets = head[at : at + count] if at + count <= len(head) else fetched.get(index_range)
    if offsets is None:
        return index_range
    chunks_part = _chunks_part(header, layout, offsets) if len(offsets) == count else None
    if chunks_part is None:
        return None

    at, count = chunks_part
    chunks_range = key.offset + at, count
    return None if at + count <= len(head) or chunks_range in fetched else chunks_range


def _is_whole(key: Key, start: int, stop: int) -> bool:
    """Returns whether a window is read as the whole array. Lhotse's rounding can ask for all but one frame of one."""
    return stop - start >= key.rows - 1


def _head_size(key: Key, whole: bool) -> int:
    """Returns how many bytes of a record to read first. They cover a header, whatever size the key claims."""
    size = key.size if whole or key.size < HEAD_SIZE else HEAD_SIZE
    return size if size > HEADER_SIZE else HEADER_SIZE


def _chunks_holding(layout: Layout, start: int, stop: int) -> tuple[int, int]:
    """Returns the chunks [first, end) that hold rows [start, stop)."""
    return start // layout.chunk_rows, (stop - 1) // layout.chunk_rows + 1


def _index_part(header: Header, first: int, end: int) -> ByteRange:
    """Returns where the index entries of chunks [first, end) lie, from the start of their record."""
    return HEADER_SIZE + header.descriptor_size + first * INDEX_ENTRY, (end - first + 1) * INDEX_ENTRY


def _chunks_part(header: Header, layout: Layout, offsets: Bytes) -> ByteRange | None:
    """Returns where the chunks with these index entries lie, from the start of their record.

    Returns None if the entries are impossible.
    """
    chunks_at = HEADER_SIZE + header.descriptor_size + (layout.chunks + 1) * INDEX_ENTRY
    low = int.from_bytes(offsets[:INDEX_ENTRY], "little")
    high = int.from_bytes(offsets[-INDEX_ENTRY:], "little")
    if not low < high <= header.size - FOOTER_SIZE - chunks_at:
        return None
    # The footer is as long as the slack, so this stays inside the record.
    return chunks_at + low, high - low + SLACK


class _PartlyFetched:
    """A ``ReadableFile`` that does not ask again for the ranges that have been read."""

    def __init__(self, file: ReadableFile, fetched: dict[ByteRange, bytes]) -> None:
        self.path = file.path
        self._file, self._fetched = file, fetched

    def size(self) -> int:
        return self._file.size()

    def read(self, offset: int, count: int) -> bytes:
        data = self._fetched.get((offset, count))
        return self._file.read(offset, count) if data is None else data


def _succeeds(read: Callable[[], object]) -> bool:
    try:
        read()
    except UpgradeNeededError:  # which says nothing against the record
        raise
    except ChunkStoreError:
        return False
    return True


def _malformed_key(path: str, key: object) -> StaleKeyError:
    return StaleKeyError(
        f"{path}: {repr(key)[:80]} is not a chunkstore key. Use the key that write() returned, and check the "
        "manifest's storage_type; `lhotse-chunkstore ls` lists an archive's keys."
    )


def _wrong_header(file: ReadableFile, key: Key, head: bytes) -> ChunkStoreError:
    """Returns the error for a key whose offset holds ``head``, and not the header that the key names."""
    header = format.parse_header(head, key.offset)
    if header is None:
        is_archive = has_file_header(file)
        if len(head) < HEADER_SIZE:
            size = file.size()
            if not is_archive and not is_unstarted(file, size):
                return not_an_archive(file.path)
            if not ends_cleanly(file, size):
                return cut_short(file, key)
        elif _has_traces(file, key, head[:HEADER_SIZE]):
            return bad_record(file.path, key.offset, format.Malformed("its header fails its checksum"))
        elif not is_archive:
            return not_an_archive(file.path)
    return StaleKeyError(
        f"{file.path}: it does not hold the array with key {key} at byte {key.offset}. The archive was "
        "overwritten or cut short after the manifest was made, or the manifest belongs to another archive. "
        f"{_VERIFY}, then {_REPAIR}."
    )


def _has_traces(file: ReadableFile, key: Key, header: bytes) -> bool:
    """Returns whether the record was here and has been damaged, rather than replaced by another."""
    footer = file.read(key.offset + max(key.size - FOOTER_SIZE, 0), FOOTER_SIZE)
    footer_is_left = footer == format.pack_footer(key.size)
    tag_is_left = key.tag.to_bytes(8, "little") in header
    was_zeroed = not any(header)
    return footer_is_left or tag_is_left or was_zeroed
