"""Opens arrays of any backend in one form, on a worker, each in the arithmetic that wrote it."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..archive.reader import StoredArray
from ..codec.chunks import Slab
from ..codec.encoding import RowReader, blocks_of, rows_from
from ..codec.layout import Array, Layout, divide_up
from ..codec.precision import largest_magnitude
from ..failures import Damage
from ..manifests.items import Item
from .arithmetic import Arithmetic, ArithmeticJudge, Readings
from .base import Format, LilcomStreams, Values
from .check import Contents, Declared, check
from .files import Links, OpenFile
from .lilcom_array import LilcomArray

_T = TypeVar("_T")
#: As an ``AskAudio``, for the features of a given cut.
AskCut = Callable[[Item, Readings], bool | None]

#: Bounds the work for a source whose arrays never settle the arithmetic.
_MOST_WITNESSES = 64
#: HDF5's caches grow with each array that an open file serves.
_ARRAYS_PER_OPENING = 256


class SourceArray(NamedTuple):
    """An array in any backend, with all that another process needs to open it."""

    format: Format
    path: str
    key: str

    @property
    def file(self) -> str:
        return self.format.file_of(self.path, self.key)


class Role(NamedTuple):
    """What the first cut that needs an array says of it."""

    cut_id: str
    declared: Declared
    #: That cut, where its audio may have to show which arithmetic wrote the array.
    cut: Item | None = None


class SourceGroup(NamedTuple):
    """The arrays of one task."""

    #: By numbers that rise in the order in which they are read.
    arrays: dict[int, SourceArray]
    #: The key of the largest array at each path, which shows best in which arithmetic lilcom wrote them all.
    largest_keys: dict[str, str]
    #: By the same numbers as the arrays.
    roles: dict[int, Role]


class OpenArray(ABC):
    """It can be read any number of times, until its reader opens another."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    #: What a record of it should be called.
    name: str
    links: Links
    #: The largest magnitude that has been read, with infinity for NaN.
    peak = 0.0

    @abstractmethod
    def size(self) -> int:
        """The bytes that it takes in its file."""

    @abstractmethod
    def reader(self, start: int, stop: int) -> RowReader:
        """Gives rows [start, stop) to consecutive requests, which count from ``start``."""

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def tick_power(self) -> int | None:
        """That at which it is stored. None if it is exact."""
        return None

    def blocks(self, multiple: int = 1, rows: range | None = None) -> Iterator[Array]:
        """All its values, or those of some ``rows``. Each block but the last has a multiple of ``multiple`` rows."""
        rows = rows or range(self.rows)
        shape = (len(rows), *self.shape[1:]) if self.shape else ()
        return blocks_of(shape, self.reader(rows.start, rows.stop), multiple) if math.prod(shape) else iter(())

    def contents(self) -> Contents:
        """Reads it through."""
        for _ in self.blocks():
            pass
        return Contents(self.shape, self.peak)

    def checked(self, parts: Iterator[_T], declared: Declared) -> Iterator[_T]:
        """Passes on parts that are read from this array. After the last, it raises if the array is damaged."""
        yield from parts
        self.raise_if_damaged(declared)

    def raise_if_damaged(self, declared: Declared) -> None:
        """Checks its shape, and the values read so far. Each cut's frames are checked when the cut is listed."""
        if damage := check(declared._replace(frames=None), Contents(self.shape, self.peak)):
            raise Damage(damage)

    def _noted(self, values: Array) -> Array:
        self.peak = max(self.peak, largest_magnitude(values))
        return values


class PlainArray(OpenArray):
    def __init__(self, values: Values) -> None:
        self.dtype, self.shape, self.values = values.dtype, values.shape, values

    def size(self) -> int:
        return self.values.size

    def reader(self, start: int, stop: int) -> RowReader:
        return lambda low, high: self._noted(self.values.read_rows(start + low, start + high))


class ChunkedArray(OpenArray):
    """Its chunks can go into a record as they are."""

    def __init__(self, layout: Layout) -> None:
        self.dtype, self.shape, self.layout = layout.dtype, layout.shape, layout
        self._only_chunk: Array | None = None

    @property
    def tick_power(self) -> int | None:
        return self.layout.tick_power if self.layout.codec.lossy else None

    @abstractmethod
    def slabs(self, chunks: range) -> Iterator[Slab]:
        """Each is decoded once to check it."""

    @abstractmethod
    def decoded(self, chunks: range) -> Iterator[Array]: ...

    def chunks_with(self, start: int, stop: int) -> range:
        """Those that hold rows [start, stop)."""
        step = self.layout.chunk_rows
        return range(start // step, min(divide_up(stop, step), self.layout.chunks))

    def reader(self, start: int, stop: int) -> RowReader:
        def from_start(blocks: Iterator[Array]) -> Iterator[Array]:
            yield np.atleast_1d(next(blocks))[start % self.layout.chunk_rows :]
            yield from blocks

        if self.layout.chunks != 1:
            return rows_from(map(self._noted, from_start(self.decoded(self.chunks_with(start, stop)))))
        if self._only_chunk is None:  # kept, or each span of a long recording would decode all of it again
            self._only_chunk = np.atleast_1d(self._noted(next(self.decoded(range(1)))))
        return rows_from(iter([self._only_chunk[start:stop]]))


class ArchivedArray(ChunkedArray):
    def __init__(self, stored: StoredArray) -> None:
        super().__init__(stored.layout)
        self.stored = stored

    def size(self) -> int:
        return self.stored.key.size

    def slabs(self, chunks: range) -> Iterator[Slab]:
        for run, values in self.stored.decoded_runs(chunks):
            self._noted(values)
            yield run.unsealed()

    def decoded(self, chunks: range) -> Iterator[Array]:
        return self.stored.blocks(chunks)


class StreamedArray(ChunkedArray):
    """Another backend's lilcom streams. Unless the arithmetic is ``trusted``, values that blow up are an error."""

    def __init__(self, streams: LilcomStreams, array: LilcomArray, arithmetic: Arithmetic, trusted: bool) -> None:
        super().__init__(array.layout(arithmetic.fused))
        self.head, self.arithmetic = array.head, arithmetic
        self._streams, self._array, self._trusted = streams, array, trusted

    def size(self) -> int:
        return self._streams.size()

    def slabs(self, chunks: range) -> Iterator[Slab]:
        yield from self._array.slabs(chunks, self.arithmetic.fused, self._trusted)
        self.peak = max(self.peak, self._array.peaks[self.arithmetic.fused])

    def decoded(self, chunks: range) -> Iterator[Array]:
        return self._array.blocks(chunks, self.arithmetic.fused, self._trusted)


class SourceReader:
    """``fused`` is the user's word on the arithmetic of lilcom sources. None finds it for each."""

    def __init__(
        self, group: SourceGroup, open_file: OpenFile, ask_cut: AskCut | None, fused: bool | None = None
    ) -> None:
        self._ask_cut = ask_cut
        self._group = group
        self._open_file = open_file
        self._fused = fused
        self._judges: dict[str, ArithmeticJudge] = {}
        self._openings = 0
        self._latest: tuple[SourceArray, OpenArray] | None = None

    def open(self, number: int) -> OpenArray:
        """A failure, here or in reading, is any exception of the backend's library."""
        form, path, key = source = self._group.arrays[number]
        if self._latest and self._latest[0] == source:  # another span of it
            return self._latest[1]
        self._latest = None
        self._openings += 1
        if self._openings % _ARRAYS_PER_OPENING == 0:
            self._open_file.let_go()
        links = form.links(path, key, self._open_file)
        opened = form.open(path, key, self._open_file)
        array: OpenArray
        if isinstance(opened, StoredArray):
            array = ArchivedArray(opened)
        else:
            array = PlainArray(opened) if isinstance(opened, Values) else self._from_streams(number, opened)
        array.name = opened.name if isinstance(opened, StoredArray) else form.name_in(key)
        array.links = links
        self._latest = source, array
        return array

    def _from_streams(self, number: int, streams: LilcomStreams) -> OpenArray:
        if not len(streams):
            return PlainArray(Values.of(np.array([])))  # what Lhotse's readers return
        array = LilcomArray(streams)
        if self._fused is not None:
            return StreamedArray(streams, array, Arithmetic(self._fused), trusted=True)
        path = self._group.arrays[number].path
        if path not in self._judges:
            self._judges[path] = ArithmeticJudge(self._witnesses(number))
        cut = self._group.roles[number].cut
        ask_audio = functools.partial(self._ask_cut, cut) if cut and self._ask_cut else None
        return StreamedArray(streams, array, self._judges[path].judge(array, ask_audio), trusted=False)

    def _witnesses(self, number: int) -> Iterator[LilcomArray]:
        """The largest array at the same path, then those that the manifest lists after this one."""
        form, path, own_key = self._group.arrays[number]
        later = (each.key for other, each in self._group.arrays.items() if each.path == path and other > number)
        for key in islice(dict.fromkeys([self._group.largest_keys[path], *later]), _MOST_WITNESSES):
            if key == own_key:
                continue
            try:
                opened = form.open(path, key, self._open_file)
                if isinstance(opened, (Values, StoredArray)):
                    continue
                witness = LilcomArray(opened)
            except Exception:  # reported when its own turn comes
                continue
            yield witness
