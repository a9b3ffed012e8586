"""Another backend's lilcom array, whose streams are taken over as they are, and checked for values that blow up."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..codec.chunks import Slab, join_chunks
from ..codec.decoding import decode_slab
from ..codec.encoding import slab_chunks
from ..codec.engine import ENGINE
from ..codec.layout import Array, Layout
from ..codec.lilcom_stream import read_header, to_chunk
from ..codec.precision import largest_magnitude
from ..codec.table import LILCOM, LILCOM_FUSED
from .arrays import Arithmetic, ChunkedArray

#: The most values of a stream that fills lanes without a restart table, as those of ``chunked_lilcom_hdf5`` do.
_SHORT_STREAM = 1 << 13
#: A magnitude that no logarithm of an energy reaches. Larger values are looked at closely.
ORDINARY_PEAK = 1000
#: How many times their codes values have to be, to have blown up.
_BLOWN_UP = 200
#: The most values that are looked at of one long stream. An error grows down a stream, so they are its last.
_SAMPLE_VALUES = 1 << 20


class LilcomStreams:
    """The streams of one array, in order. These are in memory, and a subclass reads them as they are asked for."""

    def __init__(self, streams: list[bytes]) -> None:
        self._streams = streams

    def __len__(self) -> int:
        return len(self._streams)

    def read(self, first: int, end: int) -> list[bytes]:
        """Returns streams [first, end)."""
        return self._streams[first:end]

    def size(self) -> int:
        """Returns the bytes of all the streams."""
        return sum(map(len, self._streams))


class _Stream(NamedTuple):
    data: bytes
    restarts: bytes


class LilcomArray(ChunkedArray):
    """An array in lilcom streams. It can be sampled in either arithmetic, and is read in the one given to ``use``."""

    def __init__(self, streams: LilcomStreams) -> None:
        self._streams = streams
        count = len(streams)
        #: The header of the first stream.
        self.head = head = read_header(streams.read(0, 1)[0])
        last = head if count == 1 else read_header(streams.read(count - 1, count)[0])
        chunk_rows = head.shape[0]
        shape = (chunk_rows * (count - 1) + last.shape[0], *head.shape[1:])
        super().__init__(Layout(np.dtype(np.float32), shape, LILCOM, head.tick_power, chunk_rows))
        if self.layout.chunks != count:
            raise ValueError("its last chunk is longer than its first")

        self._fused = self._trusted = False
        self._step = slab_chunks(self.layout)
        self._first_slab = self._read_slab(0, min(self._step, count))
        # These two are by arithmetic: whether the first slab is intact, and the largest magnitude so far.
        self._starts_intact: dict[bool, bool] = {}
        self._peaks = {False: 0.0, True: 0.0}
        self._sample_rows = max(2, _SAMPLE_VALUES // self.layout.cols)
        #: The row of the array at which ``sample`` starts.
        self.sample_start = max(0, chunk_rows - self._sample_rows) if len(self._first_slab) == 1 else 0

    def sample(self, fused: bool) -> Array:
        """Returns the values of the first slab, or of the end of one very long chunk, in an arithmetic."""
        return self._decode(self._first_slab, 0, fused, self._sample_rows)

    def starts_intact(self, fused: bool) -> bool:
        """Returns whether the first slab reads without blowing up in an arithmetic."""
        if fused not in self._starts_intact:
            self._starts_intact[fused] = self._is_intact(self._first_slab, 0, fused)
        return self._starts_intact[fused]

    def use(self, arithmetic: Arithmetic, trusted: bool) -> None:
        """Sets the arithmetic in which it is read. Unless that is ``trusted``, values that blow up are an error."""
        self.arithmetic = arithmetic._replace(stable=self.head.stable)
        self._fused, self._trusted = arithmetic.fused, trusted
        if arithmetic.fused:
            self.layout = replace(self.layout, codec=LILCOM_FUSED)

    def size(self) -> int:
        return self._streams.size()

    def slabs(self, chunks: range) -> Iterator[Slab]:
        yield from self._checked_slabs(chunks)
        self.peak = max(self.peak, self._peaks[self._fused])

    def decoded(self, chunks: range) -> Iterator[Array]:
        for first, slab in zip(chunks[:: self._step], self._checked_slabs(chunks), strict=True):
            yield decode_slab(self.layout, slab, first)

    def _checked_slabs(self, chunks: range) -> Iterator[Slab]:
        for first in chunks[:: self._step]:
            end = min(first + self._step, chunks.stop)
            if end <= len(self._first_slab):
                streams = self._first_slab[first:end]
                is_intact = self.starts_intact(self._fused)
            else:
                streams = self._read_slab(first, end)
                is_intact = self._is_intact(streams, first, self._fused)
            if not is_intact and not self._trusted:
                raise ValueError("its values blow up, as they do after damage to a lilcom stream")
            yield _as_slab(streams, self._fused)

    def _read_slab(self, first: int, end: int) -> list[_Stream]:
        """Reads streams [first, end). Long ones get a restart table, which makes them fast to decode."""
        layout = self.layout
        is_long = len(layout.shape) == 2 and layout.chunk_rows * layout.cols > _SHORT_STREAM
        streams = []
        for number, data in enumerate(self._streams.read(first, end), first):
            rows = min(layout.chunk_rows, layout.rows - number * layout.chunk_rows)
            streams.append(_Stream(data, ENGINE.kernel.restart_table(data, rows, layout.cols) if is_long else b""))
        return streams

    def _decode(self, streams: list[_Stream], first: int, fused: bool, last_rows: int | None) -> Array:
        """Returns the streams' values. Of a lone stream, which can be too large to hold, only the ``last_rows``."""
        return decode_slab(self.layout, _as_slab(streams, fused), first, last_rows if len(streams) == 1 else None)

    def _is_intact(self, streams: list[_Stream], first: int, fused: bool) -> bool:
        peak = largest_magnitude(self._decode(streams, first, fused, self._sample_rows))
        self._peaks[fused] = max(self._peaks[fused], peak)
        if peak <= ORDINARY_PEAK:
            return True
        if peak == math.inf:
            return False
        return not any(
            _has_blown_up(stream.data, self._decode([stream], number, fused, None))
            for number, stream in enumerate(streams, first)
        )


def _as_slab(streams: list[_Stream], fused: bool) -> Slab:
    return join_chunks(to_chunk(stream.data, fused, stream.restarts) for stream in streams)


def _has_blown_up(stream: bytes, values: Array) -> bool:
    """Returns whether a prediction has run away. It then reaches large values without an encoder's large codes."""
    header = read_header(stream)
    if header.stable:
        return False
    values = values.reshape(header.shape)
    residuals = values.copy()
    with np.errstate(all="ignore"):
        for axis, coefficient in enumerate(header.coefficients):
            residuals.swapaxes(0, axis)[1:] -= values.swapaxes(0, axis)[:-1] * np.float32(coefficient / 256)
    return not largest_magnitude(values) <= _BLOWN_UP * largest_magnitude(residuals) < math.inf
