"""Turns an array into what a backend stores: its own lilcom streams, new ones, or plain values."""

import math
from collections.abc import Iterator

import numpy as np

from ..backends.sources import ChunkedArray, OpenArray
from ..codec.engine import ENGINE
from ..codec.layout import DTYPES, Array, for_a_kernel
from ..codec.lilcom_stream import METHODS, from_chunk, read_header
from ..features.precision import choose_tick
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
    """A chunk that suits the backend, and reads right in both of lilcom's arithmetics, goes there as it is."""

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
                stream, _ = from_chunk(chunk, math.prod(shape))
                header = read_header(stream)
                if not header.stable or header.shape != shape:
                    raise Unfit
                yield stream


class _NewStreams(Way):
    def __init__(self, array: OpenArray, target: Target, tick_power: int) -> None:
        super().__init__(array, target)
        self._tick_power = tick_power

    def parts(self) -> Iterator[bytes]:
        rows = self.target.chunk_rows or self.array.rows
        for block in self.array.blocks(multiple=rows):
            yield from (self._encode(block[start : start + rows]) for start in range(0, len(block), rows))

    def _encode(self, values: Array) -> bytes:
        """Each stream is decoded as Lhotse will decode it."""
        import lilcom

        tick = 2.0**self._tick_power
        if not np.abs(values).max() < _MOST_TICKS * tick:  # NaN fails this too
            raise Unfit
        stream = _stable_stream(values, self._tick_power)
        error = float(np.abs(lilcom.decompress(stream) - values).max())
        if not error <= _LARGEST_ERROR_IN_TICKS * tick:
            raise Unfit
        self.error = max(self.error, error)
        return stream


def _stable_stream(values: Array, tick_power: int) -> bytes:
    """Its coefficients add up to 1 at most, so that it reads right on x86 and on ARM. Stock lilcom's do not."""
    if values.ndim == 2:
        rows, cols = values.shape
        chunk, (size,) = ENGINE.kernel.encode(for_a_kernel(values), values.itemsize, rows, cols, rows, tick_power)
        if not size:
            raise Unfit
        return from_chunk(memoryview(chunk)[:size], values.size)[0]
    import lilcom_extension

    from_the_row_before = [256] + [0] * (values.ndim - 1)
    # It overwrites what it is given.
    return bytes(lilcom_extension.compress_float(values.copy(), [tick_power, *from_the_row_before]))


def ways_to_store(array: OpenArray, type_name: str | None, target: Target, tick_power: int | None) -> Iterator[Way]:
    """The best comes first, and the last cannot be unfit. A custom array has no ``type_name``."""
    is_floats = array.dtype == np.float32 and math.prod(array.shape) > 0
    own_tick = array.tick_power
    if target.is_lilcom and is_floats and 0 < len(array.shape) <= _MOST_AXES:
        keeps_its_tick = own_tick is not None and tick_power in (None, own_tick)
        if keeps_its_tick and isinstance(array, ChunkedArray) and _has_chunks_of(array, target.chunk_rows):
            yield _SameStreams(array, target)
        tick = choose_tick(tick_power, type_name, array.blocks, own_tick)
        if tick is not None:
            yield _NewStreams(array, target, tick)
    is_kaldi_matrix = not target.is_lilcom and is_floats and len(array.shape) == 2
    exact = target if target.stand_in is None or is_kaldi_matrix else TARGETS[target.stand_in]
    yield Way(array, exact if array.dtype.str in DTYPES else TARGETS["numpy_files"])  # HDF5 takes no text or dates


def _has_chunks_of(array: ChunkedArray, rows: int | None) -> bool:
    return array.layout.chunk_rows == rows or (array.layout.chunks == 1 and array.rows <= (rows or array.rows))
