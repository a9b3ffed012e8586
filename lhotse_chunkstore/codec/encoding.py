"""Encoding an array into chunks, in any codec, a bounded block of rows at a time."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from . import lossless
from .chunks import MAX_EXPANSION, Bytes, Slab, join_chunks
from .layout import Array, Layout
from .lossy import LANES

#: The values in a slab, 4 MB of float32: little memory, and enough work that Python's share of the time is small.
_SLAB_VALUES = 1 << 20

#: A function that gives rows [start, stop) of an array that may be too large to hold.
RowReader = Callable[[int, int], Array]
#: A function that is shown each chunk of a lossy array that had to go to the lossless codec.
OnRefused = Callable[[Array], None]


def encode_array(layout: Layout, read_rows: RowReader, on_refused: OnRefused | None = None) -> Iterator[Slab]:
    """Yields the array's chunks, unsealed, a slab at a time."""
    return (_encode_block(layout, block, on_refused) for block in _row_blocks(layout, read_rows))


def slab_chunks(layout: Layout) -> int:
    """Returns how many chunks to handle at once, in whole groups of lanes where they fit."""
    count = max(1, _SLAB_VALUES // (layout.chunk_rows * max(1, layout.cols)))
    return count if count < LANES else count - count % LANES


def rows_of(array: Array) -> RowReader:
    """Returns a ``RowReader`` for an array that is in memory."""
    return lambda start, stop: array[start:stop] if array.ndim else array


def rows_from(blocks: Iterator[Array]) -> RowReader:
    """Returns a ``RowReader`` that serves consecutive requests from consecutive blocks of other lengths."""
    held: list[Array] = []

    def read(start: int, stop: int) -> Array:
        while sum(map(len, held)) < stop - start:
            held.append(np.atleast_1d(next(blocks)))
        rows = held[0] if len(held) == 1 else np.concatenate(held, dtype=held[0].dtype)  # keeps the byte order
        held[:] = [rows[stop - start :]]
        return rows[: stop - start]

    return read


def blocks_of(shape: tuple[int, ...], read_rows: RowReader, multiple: int = 1) -> Iterator[Array]:
    """Yields an array of any shape, some megabytes at a time.

    Each block but the last has a multiple of ``multiple`` rows.
    """
    rows = shape[0] if shape else 1
    cols = max(1, math.prod(shape[1:]))
    step = max(1, _SLAB_VALUES // (cols * multiple)) * multiple
    for start in range(0, rows, step):
        yield read_rows(start, min(start + step, rows))


def _row_blocks(layout: Layout, read_rows: RowReader) -> Iterator[Array]:
    """Yields the array as 2-D blocks, each the rows of one slab. There are none if it has no values."""
    step = slab_chunks(layout) * layout.chunk_rows
    for start in range(0, layout.rows if layout.chunks else 0, step):
        stop = min(start + step, layout.rows)
        yield read_rows(start, stop).reshape(stop - start, layout.cols)


def _encode_block(layout: Layout, block: Array, on_refused: OnRefused | None = None) -> Slab:
    """Returns the chunks of one block.

    A lossy chunk goes to the lossless codec if its own refused it, or made it smaller than a reader accepts.
    """
    slab = layout.codec.encode(layout, block)
    rows = layout.chunk_rows
    smallest = min(rows, len(block)) * layout.cols * block.itemsize / MAX_EXPANSION
    if not layout.codec.lossy or min(slab.sizes) >= smallest:
        return slab
    mended: list[Bytes] = []
    offset = 0
    for position, size in enumerate(slab.sizes):
        if size >= smallest:
            mended.append(slab.data[offset : offset + size])
        else:
            values = block[position * rows : (position + 1) * rows]
            mended.append(lossless.encode_chunk(layout.codec.stand_in(values, layout.tick_power)))
            if on_refused:
                on_refused(values)
        offset += size
    return join_chunks(mended)
