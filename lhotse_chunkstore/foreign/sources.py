"""Opens arrays of any backend in one form, on a worker, each in the arithmetic that wrote it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..archive.reading import StoredArray
from ..codec.chunks import Slab
from ..codec.encoding import RowReader, blocks_of, rows_from
from ..codec.layout import Array, Layout, divide_up
from .arithmetic import Arithmetic, ArithmeticJudge
from .base import Format, LilcomStreams, Values
from .files import Links, OpenFile
from .lilcom_array import LilcomArray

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


class SourceGroup(NamedTuple):
    """The arrays of one task."""

    #: By numbers that rise in the order in which they are read.
    arrays: dict[int, SourceArray]
    #: The key of the largest array at each path, which shows best in which arithmetic lilcom wrote them all.
    largest_keys: dict[str, str]


class OpenArray(ABC):
    """It can be read any number of times, until its reader opens another."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    #: What a record of it should be called.
    name: str
    links: Links

    @abstractmethod
    def size(self) -> int:
        """The bytes that it takes in its file."""

    @abstractmethod
    def reader(self, start: int, stop: int) -> RowReader:
        """Gives rows [start, stop) to consecutive requests, which count from ``start``."""

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    def blocks(self, multiple: int = 1) -> Iterator[Array]:
        """All its values. Each block but the last has a multiple of ``multiple`` rows."""
        return blocks_of(self.shape, self.reader(0, self.rows), multiple) if math.prod(self.shape) else iter(())


class PlainArray(OpenArray):
    def __init__(self, values: Values) -> None:
        self.dtype, self.shape, self.values = values.dtype, values.shape, values

    def size(self) -> int:
        return self.values.size

    def reader(self, start: int, stop: int) -> RowReader:
        return lambda low, high: self.values.read_rows(start + low, start + high)


class ChunkedArray(OpenArray):
    """Its chunks can go into a record as they are."""

    def __init__(self, layout: Layout) -> None:
        self.dtype, self.shape, self.layout = layout.dtype, layout.shape, layout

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

        return rows_from(from_start(self.decoded(self.chunks_with(start, stop))))


class ArchivedArray(ChunkedArray):
    def __init__(self, stored: StoredArray) -> None:
        super().__init__(stored.layout)
        self.stored = stored

    def size(self) -> int:
        return self.stored.key.size

    def slabs(self, chunks: range) -> Iterator[Slab]:
        return self.stored.slabs(chunks)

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
        return self._array.slabs(chunks, self.arithmetic.fused, self._trusted)

    def decoded(self, chunks: range) -> Iterator[Array]:
        return self._array.blocks(chunks, self.arithmetic.fused, self._trusted)


class SourceReader:
    """``fused`` is the user's word on the arithmetic of lilcom sources. None finds it for each."""

    def __init__(self, group: SourceGroup, open_file: OpenFile, fused: bool | None = None) -> None:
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
        return StreamedArray(streams, array, self._judges[path].judge(array), trusted=False)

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
