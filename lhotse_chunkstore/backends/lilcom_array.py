"""Takes over the lilcom streams of another backend's array as they are, and checks them."""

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
from .base import LilcomStreams

#: Streams of up to this many values, as the 100 frames of ``chunked_lilcom_hdf5`` are, fill lanes without a table.
_SHORT_STREAM = 1 << 13
#: No logarithm of an energy is this large, so larger values are looked at closely.
ORDINARY_PEAK = 1000
#: They have blown up if they are this many times their codes.
_BLOWN_UP = 200
#: The most values that are looked at of one long stream. An error grows down a stream, so they are its last.
_SAMPLE_VALUES = 1 << 20


class _Stream(NamedTuple):
    data: bytes
    restarts: bytes


class LilcomArray:
    """``fused`` says in which arithmetic to read it."""

    def __init__(self, streams: LilcomStreams) -> None:
        self._streams = streams
        count = len(streams)
        #: The header of the first stream.
        self.head = head = read_header(streams.read(0, 1)[0])
        last = head if count == 1 else read_header(streams.read(count - 1, count)[0])
        chunk_rows = head.shape[0]
        shape = (chunk_rows * (count - 1) + last.shape[0], *head.shape[1:])
        self._layout = Layout(np.dtype(np.float32), shape, LILCOM, head.tick_power, chunk_rows)
        if self._layout.chunks != count:
            raise ValueError("its last chunk is longer than its first")
        self._step = slab_chunks(self._layout)
        self._first_slab = self._read_slab(0, min(self._step, count))
        self._starts_sound: dict[bool, bool] = {}
        #: The largest magnitude so far, for each arithmetic.
        self.peaks = {False: 0.0, True: 0.0}
        self._sample_rows = max(2, _SAMPLE_VALUES // self._layout.cols)
        #: The row of the array at which ``sample`` starts.
        self.sample_start = max(0, chunk_rows - self._sample_rows) if len(self._first_slab) == 1 else 0

    def layout(self, fused: bool) -> Layout:
        return replace(self._layout, codec=LILCOM_FUSED) if fused else self._layout

    def sample(self, fused: bool) -> Array:
        """The first slab, or the end of one very long chunk."""
        return self._decode(self._first_slab, 0, fused, self._sample_rows)

    def starts_sound(self, fused: bool) -> bool:
        if fused not in self._starts_sound:
            self._starts_sound[fused] = self._is_sound(self._first_slab, 0, fused)
        return self._starts_sound[fused]

    def slabs(self, chunks: range, fused: bool, trusted: bool) -> Iterator[Slab]:
        """Each is decoded once to check it. Unless ``trusted``, values that blow up are an error."""
        for first in chunks[:: self._step]:
            end = min(first + self._step, chunks.stop)
            if end <= len(self._first_slab):
                streams, is_sound = self._first_slab[first:end], self.starts_sound(fused)
            else:
                streams = self._read_slab(first, end)
                is_sound = self._is_sound(streams, first, fused)
            if not is_sound and not trusted:
                raise ValueError("its values blow up, as they do after damage to a lilcom stream")
            yield _as_slab(streams, fused)

    def blocks(self, chunks: range, fused: bool, trusted: bool) -> Iterator[Array]:
        for first, slab in zip(chunks[:: self._step], self.slabs(chunks, fused, trusted), strict=True):
            yield decode_slab(self._layout, slab, first)

    def _read_slab(self, first: int, end: int) -> list[_Stream]:
        """Long streams get a restart table, which makes them fast to read."""
        layout = self._layout
        is_long = len(layout.shape) == 2 and layout.chunk_rows * layout.cols > _SHORT_STREAM
        streams = []
        for number, data in enumerate(self._streams.read(first, end), first):
            rows = min(layout.chunk_rows, layout.rows - number * layout.chunk_rows)
            streams.append(_Stream(data, ENGINE.kernel.restart_table(data, rows, layout.cols) if is_long else b""))
        return streams

    def _decode(self, streams: list[_Stream], first: int, fused: bool, last_rows: int | None) -> Array:
        """``last_rows`` applies to a lone stream, which can be too large to hold."""
        return decode_slab(self._layout, _as_slab(streams, fused), first, last_rows if len(streams) == 1 else None)

    def _is_sound(self, streams: list[_Stream], first: int, fused: bool) -> bool:
        peak = largest_magnitude(self._decode(streams, first, fused, self._sample_rows))
        self.peaks[fused] = max(self.peaks[fused], peak)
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
    """An encoder needs large codes to reach large values. A prediction that has run away does not."""
    header = read_header(stream)
    if header.stable:
        return False
    values = values.reshape(header.shape)
    residuals = values.copy()
    with np.errstate(all="ignore"):
        for axis, coefficient in enumerate(header.coefficients):
            residuals.swapaxes(0, axis)[1:] -= values.swapaxes(0, axis)[:-1] * np.float32(coefficient / 256)
    return not largest_magnitude(values) <= _BLOWN_UP * largest_magnitude(residuals) < math.inf
