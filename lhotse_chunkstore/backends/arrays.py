"""An open array: the one form in which a command gets an array, whatever backend holds it.

It is read a block at a time, so it may be larger than memory. A ``PlainArray`` has only values. A ``ChunkedArray``
also has compressed chunks, which can be copied into a record without being encoded again.

Its rows go along axis 0, or in a record of ours along the time axis. ``along`` gives the rows of any axis.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..codec.chunks import Slab
from ..codec.encoding import RowReader, blocks_of, rows_from, rows_of
from ..codec.layout import Array, Layout, divide_up, move_axis
from ..codec.lilcom_stream import machine_is_fused
from ..codec.precision import largest_magnitude
from ..failures import Damage
from .check import Contents, Declared, check, missing_axis
from .file_state import Links
from .transposed import Transposed

_Part = TypeVar("_Part")

#: The bytes up to which an array is read in one go, which is faster. A larger one is read a block at a time.
SMALL_ARRAY = 1 << 23


class Arithmetic(NamedTuple):
    """Which of lilcom's two arithmetics wrote an array (docs/internals/lilcom.md)."""

    fused: bool
    #: Whether the two readings differ by over a tick, while the evidence is weak or at odds.
    doubtful: bool = False
    #: Whether the array reads right in both, as ours do.
    stable: bool = False

    @property
    def is_foreign(self) -> bool:
        """Whether it is not this machine's."""
        return self.fused != machine_is_fused()


class OpenArray(ABC):
    """An array that can be read any number of times, until its ``ArrayReader`` opens another."""

    dtype: np.dtype[Any]
    #: The shape of its rows together. The user has their axis at ``time_axis``.
    shape: tuple[int, ...]
    time_axis = 0
    #: What a record of it should be called. If the backend gives none, the reader takes it from the key.
    name: str | None = None
    #: The other files that its values are in. The reader sets it.
    links: Links = None
    #: The largest magnitude that has been read so far, with infinity for NaN.
    peak = 0.0
    #: The arithmetic that wrote it, if it is another backend's lilcom.
    arithmetic: Arithmetic | None = None
    #: Whether its file holds it in fewer bits than its dtype has, in a form that cannot be copied.
    grows_when_copied = False
    #: What ``along`` made last, with its axis. It is kept, or each span would read all of the array again.
    _transposed: tuple[int, Transposed] | None = None

    @abstractmethod
    def size(self) -> int:
        """Returns the bytes that it takes in its file."""

    @abstractmethod
    def row_reader(self, start: int, stop: int) -> RowReader:
        """Returns a function that gives rows [start, stop) to consecutive requests, which count from ``start``."""

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def users_shape(self) -> tuple[int, ...]:
        """The shape that a manifest declares."""
        return move_axis(self.shape, 0, self.time_axis)

    @property
    def tick_power(self) -> int | None:
        """The tick power at which it is stored, or None if it is exact."""
        return None

    def window(self, start: int, stop: int) -> Array:
        """Returns rows [start, stop), or as many of them as it has."""
        count = min(stop, self.rows) - start
        if count <= 0:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return self.row_reader(start, start + count)(0, count)

    def blocks(self, multiple: int = 1, rows: range | None = None) -> Iterator[Array]:
        """Yields its values, or those of some ``rows``. Each block but the last has a multiple of ``multiple`` rows."""
        rows = rows or range(self.rows)
        shape = (len(rows), *self.shape[1:]) if self.shape else ()
        if math.prod(shape):
            yield from blocks_of(shape, self.row_reader(rows.start, rows.stop), multiple)

    def along(self, axis: int) -> "OpenArray":
        """Returns the array with the user's ``axis`` first. With 0, that is the user's order.

        Another axis than its own takes a pass over all of it, now. Raises Damage if it has no such axis.
        """
        if axis == self.time_axis:
            return self
        if axis >= len(self.shape):
            raise Damage(missing_axis(axis, self.users_shape))
        if self._transposed is None or self._transposed[0] != axis:
            self._transposed = axis, Transposed(self.dtype, self.users_shape, self.blocks(), self.time_axis, axis)
        return _View(self, move_axis(self.users_shape, axis, 0), axis, self._transposed[1].rows, self.size())

    def part(self, start: int, stop: int) -> "OpenArray":
        """Returns rows [start, stop) as an array of their own. Both must be within this one, which must have rows."""
        shape, size = (stop - start, *self.shape[1:]), self.size() * (stop - start) // self.rows
        return _View(self, shape, self.time_axis, lambda low, high: self.window(start + low, start + high), size)

    def contents(self) -> Contents:
        """Reads it through, and returns what ``check`` needs to know of it."""
        for _ in self.blocks():
            pass
        return Contents(self.users_shape, self.peak)

    def checked(self, parts: Iterator[_Part], declared: Declared) -> Iterator[_Part]:
        """Passes on parts that are read from this array. After the last, it raises if the array is damaged."""
        yield from parts
        self.raise_if_damaged(declared)

    def raise_if_damaged(self, declared: Declared) -> None:
        """Checks its shape, and the values read so far. Each cut's frames are checked when the cut is listed."""
        if problem := check(declared._replace(frames=None), Contents(self.users_shape, self.peak)):
            raise Damage(problem)

    def _noted(self, values: Array) -> Array:
        """Returns the values, and counts them in ``peak``."""
        self.peak = max(self.peak, largest_magnitude(values))
        return values


class PlainArray(OpenArray):
    """An array that is stored as plain values, and takes ``size`` bytes in its file."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], read_rows: RowReader, size: int) -> None:
        self.dtype, self.shape = dtype, shape
        self._read_rows, self._size = read_rows, size

    @classmethod
    def of(cls, array: Array) -> "PlainArray":
        """Wraps an array that is in memory."""
        return cls(array.dtype, array.shape, rows_of(array), array.nbytes)

    def size(self) -> int:
        return self._size

    def row_reader(self, start: int, stop: int) -> RowReader:
        return lambda low, high: self._noted(self._read_rows(start + low, start + high))

    def window(self, start: int, stop: int) -> Array:
        return self._read_rows(start, stop)


class _View(PlainArray):
    """Values of another open array, in a new order or in part."""

    def __init__(
        self, source: OpenArray, shape: tuple[int, ...], time_axis: int, read_rows: RowReader, size: int
    ) -> None:
        super().__init__(source.dtype, shape, read_rows, size)
        self.time_axis = time_axis
        self.name, self.links, self.arithmetic = source.name, source.links, source.arithmetic
        self.grows_when_copied = source.grows_when_copied
        self._tick_power = source.tick_power

    @property
    def tick_power(self) -> int | None:
        return self._tick_power


class ChunkedArray(OpenArray):
    """An array whose chunks can go into a record as they are."""

    def __init__(self, layout: Layout) -> None:
        self.dtype, self.shape, self.layout = layout.dtype, layout.shape, layout
        self.time_axis = layout.time_axis
        self._only_chunk: Array | None = None

    @abstractmethod
    def slabs(self, chunks: range) -> Iterator[Slab]:
        """Yields these chunks as they are stored. Each is decoded once, to check it."""

    @abstractmethod
    def decoded(self, chunks: range) -> Iterator[Array]:
        """Yields the values of these chunks, a slab at a time."""

    @property
    def tick_power(self) -> int | None:
        return self.layout.tick_power if self.layout.codec.lossy else None

    def chunks_with(self, start: int, stop: int) -> range:
        """Returns the chunks that hold rows [start, stop)."""
        step = self.layout.chunk_rows
        return range(start // step, min(divide_up(stop, step), self.layout.chunks))

    def row_reader(self, start: int, stop: int) -> RowReader:
        if self.layout.chunks != 1:
            return rows_from(map(self._noted, self._blocks_from(start, stop)))
        if self._only_chunk is None:  # kept, or each span of a long recording would decode all of it again
            self._only_chunk = np.atleast_1d(self._noted(next(self.decoded(range(1)))))
        return rows_from(iter([self._only_chunk[start:stop]]))

    def _blocks_from(self, start: int, stop: int) -> Iterator[Array]:
        blocks = self.decoded(self.chunks_with(start, stop))
        yield np.atleast_1d(next(blocks))[start % self.layout.chunk_rows :]
        yield from blocks
