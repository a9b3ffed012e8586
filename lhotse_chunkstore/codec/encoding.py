"""Turns an array into framed chunks, a bounded slab at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from . import engine, lossless
from .frames import Bytes, Slab, join_frames
from .layout import LOSSLESS, MAX_EXPANSION, Array, Layout

_SLAB_VALUES = 1 << 20

#: Gives rows [start, stop) of an array that may be too large to hold.
RowReader = Callable[[int, int], Array]


def slab_chunks(layout: Layout) -> int:
    """How many chunks to handle at once: about 4 MB of float32, in whole groups of lanes."""
    count = max(1, _SLAB_VALUES // (layout.chunk_rows * max(1, layout.cols)))
    return count - count % 16 or count


def rows_of(array: Array) -> RowReader:
    return lambda start, stop: array[start:stop] if array.ndim else array


def rows_from(blocks: Iterator[Array]) -> RowReader:
    """Serves consecutive requests from consecutive blocks of other lengths."""
    held: list[Array] = []

    def read(start: int, stop: int) -> Array:
        while sum(map(len, held)) < stop - start:
            held.append(np.atleast_1d(next(blocks)))
        rows = held[0] if len(held) == 1 else np.concatenate(held)
        held[:] = [rows[stop - start :]]
        return rows[: stop - start]

    return read


def encode_array(
    layout: Layout, read_rows: RowReader, on_refused: Callable[[Array], None] | None = None
) -> Iterator[Slab]:
    """``on_refused`` sees each chunk of a lossy array that had to be stored exactly."""
    step = slab_chunks(layout) * layout.chunk_rows
    for start in range(0, layout.rows if layout.chunks else 0, step):
        stop = min(start + step, layout.rows)
        block = read_rows(start, stop).reshape(stop - start, layout.cols)
        if layout.codec == LOSSLESS:
            tops = range(0, len(block), layout.chunk_rows)
            yield join_frames(lossless.encode_chunk(block[top : top + layout.chunk_rows]) for top in tops)
        else:
            yield _encode_lossy(layout, block, on_refused)


def _encode_lossy(layout: Layout, block: Array, on_refused: Callable[[Array], None] | None) -> Slab:
    if not (block.flags.c_contiguous and block.flags.aligned and block.dtype.isnative):
        block = np.array(block, block.dtype.newbyteorder("="), order="C")
    rows = layout.chunk_rows
    data, sizes = engine.encode(block, block.itemsize, len(block), layout.cols, rows, layout.tick_power)
    smallest = block[:rows].nbytes / MAX_EXPANSION
    if min(sizes) >= smallest:
        return Slab(data, sizes)
    mended: list[Bytes] = []
    offset = 0
    for place, size in enumerate(sizes):
        if size >= smallest:
            mended.append(data[offset : offset + size])
        else:
            chunk = block[place * rows : (place + 1) * rows]
            mended.append(lossless.encode_chunk(chunk))
            if on_refused:
                on_refused(chunk)
        offset += size
    return join_frames(mended)
