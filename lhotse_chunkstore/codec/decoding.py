"""Checks a run of framed chunks and turns it back into values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import engine, frames, lossless
from .frames import INDEX_ENTRY, Bytes, Slab
from .layout import LOSSLESS, MAX_EXPANSION, Array, Layout

#: Makes the C-contiguous array, of the given shape and dtype, that a read fills.
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Array]

_FLOAT32 = np.dtype(np.float32)
_REASONS = {
    "index": "has an impossible entry in the index",
    "checksum": "fails its checksum",
    "stream": "does not decode to its shape",
    "size": f"claims over {MAX_EXPANSION} times its stored size",
    "method": "uses an unknown codec",
    "version": "uses a later version of pcodec's format",
}


class BadChunk(Exception):
    def __init__(self, number: int, reason: str) -> None:
        super().__init__(number, reason)
        self.number, self.reason = number, reason

    def __str__(self) -> str:
        return f"chunk {self.number} {_REASONS[self.reason]}"


def decode_rows(
    layout: Layout,
    data: Bytes,
    index: Bytes,
    tag: int,
    first: int,
    start: int,
    stop: int,
    allocate: Allocator = np.empty,
) -> Array:
    """Returns the array's rows [start, stop), which lie in the run that starts at chunk ``first``."""
    chunk_rows, cols, dtype = layout.chunk_rows, layout.cols, layout.dtype
    count = len(index) // INDEX_ENTRY - 1
    top = first * chunk_rows
    rows = min(count * chunk_rows, layout.rows - top)
    if rows * cols * dtype.itemsize > len(data) * MAX_EXPANSION:
        raise BadChunk(first, "size")
    shape = (stop - start, *layout.shape[1:]) if layout.shape else ()
    out = allocate(shape, dtype)
    start, stop = start - top, stop - top
    try:
        if layout.codec == LOSSLESS:
            engine.check(data, index, tag, first)
            exact = list(range(count))
        else:
            floats = out if dtype == _FLOAT32 else np.zeros(shape, _FLOAT32)
            exact = engine.decode(data, index, tag, first, rows, cols, chunk_rows, start, stop, floats)
            if floats is not out:
                out[...] = floats
    except ValueError as error:
        raise BadChunk(*error.args) from None
    for place in exact:
        low = place * chunk_rows
        high = min(low + chunk_rows, rows)
        if low < stop and high > start:
            values = _decode_exact(frames.frame_at(data, index, place), first + place, dtype, (high - low) * cols)
            wanted = values.reshape(-1, cols)[max(start - low, 0) : stop - low]
            out.reshape(-1, cols)[max(low - start, 0) : high - start] = wanted
    return out


def decode_slab(layout: Layout, slab: Slab, first: int, last_rows: int | None = None) -> Array:
    """Decodes frames that have not been stored yet, and start at chunk ``first``.

    ``last_rows`` keeps only so many rows, for one chunk that is too large to hold.
    """
    data, index = slab.data + bytes(frames.SLACK), frames.build_index(slab.sizes)
    engine.seal(data, index, 0, first)
    start = first * layout.chunk_rows
    stop = min(start + len(slab.sizes) * layout.chunk_rows, layout.rows)
    return decode_rows(layout, data, index, 0, first, max(start, stop - (last_rows or stop)), stop)


def _decode_exact(frame: memoryview, number: int, dtype: np.dtype[Any], count: int) -> Array:
    method = frame[0]
    if method not in frames.METHODS:
        raise BadChunk(number, "method")
    values = lossless.decode_chunk(method, frame[1:-4], dtype, count) if method <= frames.PCODEC else None
    if values is None:
        too_new = method == frames.PCODEC and lossless.is_too_new(frame[1:-4])
        raise BadChunk(number, "version" if too_new else "stream")
    return values
