"""A read in two stages, so that the bytes of many can be fetched together before any is decoded."""

from numpy.typing import DTypeLike

from ..codec.chunks import ByteRange
from ..codec.engine import ENGINE
from ..codec.layout import Allocator, Array, Layout
from ..errors import ChunkStoreError
from ..storage.fetching import Fetching, FileRange
from ..storage.locations import PathSource
from .reading import PartlyFetched, StoredArray, checked_key, read_in_python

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
        return PartlyFetched(PathSource(self._path), self._fetched)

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
