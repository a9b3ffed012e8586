"""Takes over lilcom chunks as they are, in the arithmetic that wrote them (docs/lilcom.md)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..codec import engine, frames
from ..codec.decoding import decode_slab
from ..codec.encoding import slab_chunks
from ..codec.frames import Slab
from ..codec.layout import LILCOM, LILCOM_FUSED, Array, Layout
from ..codec.lilcom_stream import machine_is_fused, read_header
from .sources import Chunks

#: The wrong arithmetic is believed to have blown up when its peak is this many times the other's.
_BLOWN_UP = 2
#: No sound chunk gets this many ticks from zero, in powers of two. Codes have 32 bits.
_IMPOSSIBLE_TICKS = 44
_SHORT_CHUNK = 1 << 13


class LilcomArray:
    def __init__(self, chunks: Chunks) -> None:
        self._chunks, count = chunks, chunks.number
        head = read_header(chunks.read(0, 1)[0])
        last = head if count == 1 else read_header(chunks.read(count - 1, count)[0])
        shape = (head.shape[0] * (count - 1) + last.shape[0], *head.shape[1:])
        self._layout = Layout(np.dtype(np.float32), shape, LILCOM, head.tick_power, head.shape[0])
        if self._layout.chunks != count:
            raise ValueError("its last chunk is longer than its first")
        self._step = slab_chunks(self._layout)
        self._first_slab = self._with_restarts(0)
        self._first_peaks: dict[bool, float] = {}
        self.source_bytes = 0

    def layout(self, fused: bool) -> Layout:
        return replace(self._layout, codec=LILCOM_FUSED) if fused else self._layout

    def first_peak(self, fused: bool) -> float:
        """The largest magnitude in the first slab."""
        if fused not in self._first_peaks:
            self._first_peaks[fused] = self._peak(_framed(self._first_slab, fused), 0)
        return self._first_peaks[fused]

    def slabs(self, fused: bool, trusted: bool) -> Iterator[Slab]:
        """Each is decoded once to check it. Unless ``trusted``, values that blow up are an error."""
        for first, slab in self._slabs(fused):
            self._check(self._peak(slab, first) if first else self.first_peak(fused), trusted)
            yield slab

    def blocks(self, fused: bool, trusted: bool) -> Iterator[Array]:
        for first, slab in self._slabs(fused):
            values = decode_slab(self._layout, slab, first)
            self._check(_magnitude(values), trusted)
            yield values

    def _slabs(self, fused: bool) -> Iterator[tuple[int, Slab]]:
        for first in range(0, self._layout.chunks, self._step):
            chunks = self._with_restarts(first) if first else self._first_slab
            self.source_bytes += sum(len(stream) for stream, _ in chunks)
            yield first, _framed(chunks, fused)

    def _with_restarts(self, first: int) -> list[tuple[bytes, bytes]]:
        """A slab's streams. Those of long chunks get a restart table, which makes them fast to read."""
        layout, result = self._layout, []
        wanted = len(layout.shape) == 2 and layout.chunk_rows * layout.cols > _SHORT_CHUNK
        for number, stream in enumerate(self._chunks.read(first, min(first + self._step, layout.chunks)), first):
            rows = min(layout.chunk_rows, layout.rows - number * layout.chunk_rows)
            result.append((stream, engine.restart_table(stream, rows, layout.cols) if wanted else b""))
        return result

    def _peak(self, slab: Slab, first: int) -> float:
        # An error grows down a chunk, so its last rows tell as much as all of it, in little memory.
        return _magnitude(decode_slab(self._layout, slab, first, 64 if len(slab.sizes) == 1 else None))

    def _check(self, peak: float, trusted: bool) -> None:
        if not trusted and peak > 2.0 ** (self._layout.tick_power + _IMPOSSIBLE_TICKS):
            raise ValueError(f"its values blow up to {peak:.3g}, as they do after damage to a lilcom stream")


def _framed(chunks: list[tuple[bytes, bytes]], fused: bool) -> Slab:
    return frames.join_frames(frames.lilcom_frame(stream, fused, restarts) for stream, restarts in chunks)


def _magnitude(values: Array) -> float:
    peak = max(float(values.max()), -float(values.min()))
    return math.inf if math.isnan(peak) else peak


class ArithmeticJudge:
    """Finds the arithmetic of each array of one source, which may have been written on several machines."""

    def __init__(self, open_witness: Callable[[], LilcomArray]) -> None:
        self._open_witness: Callable[[], LilcomArray] | None = open_witness
        self._fused = machine_is_fused()
        #: The largest peak of an array that settled the matter. None until one has.
        self._sound_peak: float | None = None

    def is_fused(self, array: LilcomArray) -> bool:
        if self._sound_peak is not None and array.first_peak(self._fused) <= _BLOWN_UP * self._sound_peak:
            return self._fused
        if not self._settle(array) and self._sound_peak is None and self._open_witness:
            # Too short to blow up. Failing a verdict from the witness, it reads as it does on this machine.
            open_witness, self._open_witness = self._open_witness, None
            try:
                self._settle(open_witness())
            except Exception:  # reported when the witness's own turn comes
                return self._fused
        return self._fused

    def _settle(self, array: LilcomArray) -> bool:
        for fused in (False, True):
            if array.first_peak(not fused) > _BLOWN_UP * array.first_peak(fused):
                self._fused, self._sound_peak = fused, max(self._sound_peak or 0, array.first_peak(fused))
                return True
        return False
