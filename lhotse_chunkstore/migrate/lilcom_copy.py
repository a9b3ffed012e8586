"""Takes over the lilcom chunks of one source array as they are, and checks them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..codec import engine, frames
from ..codec.decoding import decode_slab
from ..codec.encoding import slab_chunks
from ..codec.frames import Slab
from ..codec.layout import LILCOM, LILCOM_FUSED, Array, Layout
from ..codec.lilcom_stream import read_header
from .sources import Chunks

#: A stream and its restart table.
_Chunk = tuple[bytes, bytes]

_SHORT_CHUNK = 1 << 13
#: Larger values are looked at closely. They have blown up if they are this many times their codes.
_ORDINARY_PEAK, _BLOWN_UP = 1000, 200


class LilcomArray:
    def __init__(self, chunks: Chunks) -> None:
        self._chunks, count = chunks, chunks.number
        self.head = head = read_header(chunks.read(0, 1)[0])
        last = head if count == 1 else read_header(chunks.read(count - 1, count)[0])
        shape = (head.shape[0] * (count - 1) + last.shape[0], *head.shape[1:])
        self._layout = Layout(np.dtype(np.float32), shape, LILCOM, head.tick_power, head.shape[0])
        if self._layout.chunks != count:
            raise ValueError("its last chunk is longer than its first")
        self._step = slab_chunks(self._layout)
        self._first_slab = self._with_restarts(0)
        self._starts_sound: dict[bool, bool] = {}
        self.source_bytes = 0

    def layout(self, fused: bool) -> Layout:
        return replace(self._layout, codec=LILCOM_FUSED) if fused else self._layout

    def sample(self, fused: bool) -> Array:
        """The first slab, or the end of one very long chunk."""
        return self._decode(self._first_slab, 0, fused, max(2, (1 << 20) // self._layout.cols))

    def starts_sound(self, fused: bool) -> bool:
        if fused not in self._starts_sound:
            self._starts_sound[fused] = self._is_sound(self._first_slab, 0, fused)
        return self._starts_sound[fused]

    def slabs(self, fused: bool, trusted: bool) -> Iterator[Slab]:
        """Each is decoded once to check it. Unless ``trusted``, values that blow up are an error."""
        for first in range(0, self._layout.chunks, self._step):
            chunks = self._with_restarts(first) if first else self._first_slab
            self.source_bytes += sum(len(stream) for stream, _ in chunks)
            if not (self._is_sound(chunks, first, fused) if first else self.starts_sound(fused)) and not trusted:
                raise ValueError("its values blow up, as they do after damage to a lilcom stream")
            yield _framed(chunks, fused)

    def blocks(self, fused: bool, trusted: bool) -> Iterator[Array]:
        for number, slab in enumerate(self.slabs(fused, trusted)):
            yield decode_slab(self._layout, slab, number * self._step)

    def _with_restarts(self, first: int) -> list[_Chunk]:
        """A slab's streams. Those of long chunks get a restart table, which makes them fast to read."""
        layout, result = self._layout, []
        wanted = len(layout.shape) == 2 and layout.chunk_rows * layout.cols > _SHORT_CHUNK
        for number, stream in enumerate(self._chunks.read(first, min(first + self._step, layout.chunks)), first):
            rows = min(layout.chunk_rows, layout.rows - number * layout.chunk_rows)
            result.append((stream, engine.restart_table(stream, rows, layout.cols) if wanted else b""))
        return result

    def _decode(self, chunks: list[_Chunk], first: int, fused: bool, last_rows: int | None) -> Array:
        """``last_rows`` applies to a lone chunk, which can be too large to hold."""
        return decode_slab(self._layout, _framed(chunks, fused), first, last_rows if len(chunks) == 1 else None)

    def _is_sound(self, chunks: list[_Chunk], first: int, fused: bool) -> bool:
        # An error grows down a chunk, so its last rows show it.
        peak = _peak(self._decode(chunks, first, fused, 64))
        if peak <= _ORDINARY_PEAK or peak == math.inf:
            return peak != math.inf
        decoded = ((chunk[0], self._decode([chunk], number, fused, None)) for number, chunk in enumerate(chunks, first))
        return not any(_has_blown_up(stream, values) for stream, values in decoded)


def _framed(chunks: list[_Chunk], fused: bool) -> Slab:
    return frames.join_frames(frames.lilcom_frame(stream, fused, restarts) for stream, restarts in chunks)


def _peak(values: Array) -> float:
    peak = max(float(values.max()), -float(values.min()))
    return math.inf if math.isnan(peak) else peak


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
    return not _peak(values) <= _BLOWN_UP * _peak(residuals) < math.inf
