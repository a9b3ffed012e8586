"""The lilcom codec: how long its chunks are, and the calls to the kernel that encodes and decodes them."""

import numpy as np

from .chunks import ChunkRun, Slab
from .engine import ENGINE
from .layout import Array, Layout, divide_up, for_a_kernel

#: The widest kernel, AVX-512, works on this many chunks at once.
LANES = 16
#: 15 frames of 80 bins. docs/lilcom.md says why chunks are this short.
_CHUNK_VALUES = 1200
#: Cepstra have up to this many columns. They gain little from our fit, so their chunks are twice as long where that
#: still fills the lanes. Otherwise the chunks' headers would make them larger than in ``lilcom_chunky``.
_CEPSTRAL_COLS = 40
#: A chunk's first row has nothing above it to predict from, so chunks of fewer rows cost bits.
_FEWEST_ROWS = 8
#: Very wide rows get fewer than that, to keep a chunk within 16 MB of float32.
_MOST_VALUES = 1 << 22

_FLOAT32 = np.dtype(np.float32)


def chunk_rows(rows: int, cols: int) -> int:
    """Short chunks, in a number that fills the widest kernel's lanes."""
    usual = max(_CHUNK_VALUES // cols, min(_FEWEST_ROWS, _MOST_VALUES // cols), 1)
    groups = max(1, rows // (LANES * usual * (2 if cols <= _CEPSTRAL_COLS else 1)))
    filling_the_lanes = divide_up(rows, LANES * groups)
    shortest = divide_up(usual * 4, 5)  # a short array leaves lanes empty rather than pay for more first rows
    return max(filling_the_lanes, shortest)


def encode(layout: Layout, block: Array) -> Slab:
    shape = len(block), layout.cols, layout.chunk_rows
    return Slab(*ENGINE.kernel.encode(for_a_kernel(block), block.itemsize, *shape, layout.tick_power))


def decode(layout: Layout, run: ChunkRun, rows: int, start: int, stop: int, out: Array) -> list[int]:
    floats = out if layout.dtype == _FLOAT32 else np.zeros(out.shape, _FLOAT32)
    data, offsets, tag, first = run
    exact = ENGINE.kernel.decode(data, offsets, tag, first, rows, layout.cols, layout.chunk_rows, start, stop, floats)
    if floats is not out:
        out[...] = floats
    return exact
