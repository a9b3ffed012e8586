"""Decoding a run of chunks back into values, in any codec, after checking it."""

import numpy as np

from . import lossless
from .chunks import MAX_EXPANSION, SLACK, BadChunk, ChunkFault, ChunkRun, Slab, build_index
from .engine import ENGINE
from .layout import Allocator, Array, Layout, copy_overlap


def decode_rows(layout: Layout, run: ChunkRun, start: int, stop: int, allocate: Allocator = np.empty) -> Array:
    """Returns the array's rows [start, stop), which lie in ``run``. Raises BadChunk."""
    chunk_rows, cols, dtype = layout.chunk_rows, layout.cols, layout.dtype
    run_start = run.first * chunk_rows
    run_rows = min(run.length * chunk_rows, layout.rows - run_start)
    if run_rows * cols * dtype.itemsize > len(run.data) * MAX_EXPANSION:
        raise BadChunk(run.first, ChunkFault.SIZE)
    out = allocate((stop - start, *layout.shape[1:]) if layout.shape else (), dtype)
    try:
        exact = layout.codec.decode(layout, run, run_rows, start - run_start, stop - run_start, out)
    except ValueError as error:
        number, fault = error.args
        raise BadChunk(number, ChunkFault(fault)) from None
    for position in exact:
        number = run.first + position
        chunk_start = number * chunk_rows
        chunk_stop = min(chunk_start + chunk_rows, layout.rows)
        if start <= chunk_start and chunk_stop <= stop:
            part = out.reshape(-1)[(chunk_start - start) * cols : (chunk_stop - start) * cols]
            lossless.decode_chunk(run.chunk(position), number, part)
        elif chunk_start < stop and chunk_stop > start:
            values = np.empty((chunk_stop - chunk_start) * cols, dtype)
            lossless.decode_chunk(run.chunk(position), number, values)
            copy_overlap(values.reshape(-1, cols), chunk_start, out.reshape(-1, cols), start)
    return out


def decode_slab(layout: Layout, slab: Slab, first: int, last_rows: int | None = None) -> Array:
    """Decodes chunks that have not been stored yet, and start at chunk number ``first``.

    ``last_rows`` keeps only so many rows, for one chunk that is too large to hold.
    """
    data = slab.data + bytes(SLACK)
    run = ChunkRun(data, build_index(slab.sizes), tag=0, first=first)
    ENGINE.kernel.seal(data, run.offsets, run.tag, first)
    start = first * layout.chunk_rows
    stop = min(start + run.length * layout.chunk_rows, layout.rows)
    if last_rows:
        start = max(start, stop - last_rows)
    return decode_rows(layout, run, start, stop)
