"""Turns an array into what a backend stores: its own lilcom streams, new ones, or plain values."""

import math
from collections.abc import Iterator

import numpy as np

from ..codec.layout import DEFAULT_TICK_POWER, DTYPES, Array
from ..codec.lilcom_stream import METHODS, from_chunk, machine_is_fused, read_header
from ..codec.precision import describe_loss
from ..foreign.sources import ChunkedArray, OpenArray
from .targets import TARGETS, Target

#: Lilcom's own limit.
_MOST_AXES = 15
#: Float32 has no steps as fine as a tick beyond this many of them.
_MOST_TICKS = 2.0**23
#: Lilcom's float32 arithmetic can pass half a tick by a rounding.
_LARGEST_ERROR_IN_TICKS = 0.505


class Unfit(Exception):
    """The array cannot be stored in this way, as has shown only while its parts were taken."""


class Way:
    """One way to store an array. This one is as plain values."""

    #: The most that it has moved a value by, in the parts taken so far.
    error = 0.0

    def __init__(self, array: OpenArray, target: Target) -> None:
        self.array, self.target = array, target

    def parts(self) -> Iterator[bytes]:
        return (block.tobytes() for block in self.array.blocks())


class _SameStreams(Way):
    """A chunk that was copied from such a backend, or happens to suit it, goes back as it is."""

    array: ChunkedArray

    def parts(self) -> Iterator[bytes]:
        layout, done = self.array.layout, 0
        for slab in self.array.slabs(range(layout.chunks)):
            data = memoryview(slab.data)
            for size in slab.sizes:
                chunk, data = data[:size], data[size:]
                shape = (min(layout.chunk_rows, layout.rows - done), *layout.shape[1:])
                done += shape[0]
                if chunk[0] not in METHODS:
                    raise Unfit
                stream, fused = from_chunk(chunk, math.prod(shape))
                if fused != machine_is_fused() or read_header(stream).shape != shape:
                    raise Unfit
                yield stream


class _NewStreams(Way):
    """``was_exact`` says that its owner chose no tick for it, so that this one may ruin it."""

    def __init__(self, array: OpenArray, target: Target, tick_power: int, was_exact: bool) -> None:
        super().__init__(array, target)
        self._tick_power, self._was_exact = tick_power, was_exact

    def parts(self) -> Iterator[bytes]:
        rows = self.target.chunk_rows or self.array.rows
        for number, block in enumerate(self.array.blocks(multiple=rows)):
            if number == 0 and self._was_exact and describe_loss(block, self._tick_power):
                raise Unfit
            yield from (self._encode(block[start : start + rows]) for start in range(0, len(block), rows))

    def _encode(self, values: Array) -> bytes:
        """Each stream is decoded as Lhotse will decode it."""
        import lilcom

        tick = 2.0**self._tick_power
        if not np.abs(values).max() < _MOST_TICKS * tick:  # NaN fails this too
            raise Unfit
        stream: bytes = lilcom.compress(values.copy(), tick_power=self._tick_power)  # it overwrites what it is given
        error = float(np.abs(lilcom.decompress(stream) - values).max())
        if not error <= _LARGEST_ERROR_IN_TICKS * tick:
            raise Unfit
        self.error = max(self.error, error)
        return stream


def ways_to_store(array: OpenArray, is_features: bool, target: Target, tick_power: int | None) -> Iterator[Way]:
    """The best comes first, and the last cannot be unfit. With no ``tick_power``, a lossy array keeps its own."""
    is_floats = array.dtype == np.float32 and math.prod(array.shape) > 0
    if target.is_lilcom and is_floats and 0 < len(array.shape) <= _MOST_AXES:
        if isinstance(array, ChunkedArray) and array.layout.codec.lossy:
            own_tick = array.layout.tick_power
            if tick_power in (None, own_tick) and _has_chunks_of(array, target.chunk_rows):
                yield _SameStreams(array, target)
            tick = own_tick if tick_power is None else tick_power
            yield _NewStreams(array, target, tick, was_exact=False)
        elif is_features:
            tick = DEFAULT_TICK_POWER if tick_power is None else tick_power
            yield _NewStreams(array, target, tick, was_exact=tick_power is None)
    is_kaldi_matrix = not target.is_lilcom and is_floats and len(array.shape) == 2
    exact = target if target.stand_in is None or is_kaldi_matrix else TARGETS[target.stand_in]
    yield Way(array, exact if array.dtype.str in DTYPES else TARGETS["numpy_files"])  # HDF5 takes no text or dates


def _has_chunks_of(array: ChunkedArray, rows: int | None) -> bool:
    return array.layout.chunk_rows == rows or (array.layout.chunks == 1 and array.rows <= (rows or array.rows))
