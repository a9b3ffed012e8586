"""The two lossy codecs, lilcom and Rice: how long their chunks are, and their calls to the kernel."""

import numpy as np

from .chunks import ChunkRun, Slab
from .engine import ENGINE
from .layout import Array, Layout, divide_up, for_a_kernel
from .rice_numpy import BLOCK_ROWS, MAX_AXIS

#: The number of lilcom chunks that the widest kernel, AVX-512, works on at once.
LANES = 16
#: The usual size of a lilcom chunk: 15 frames of 80 bins. docs/internals/lilcom.md says why it is this short.
_LILCOM_CHUNK_VALUES = 1200
#: The most columns that cepstra have. They gain little from our fit, so their lilcom chunks are twice as long where
#: that still fills the lanes. Otherwise the chunks' headers would make them larger than in ``lilcom_chunky``.
_CEPSTRAL_COLS = 40
#: The fewest rows in a lilcom chunk. Its first row has nothing above it to predict from, so fewer cost bits.
_FEWEST_ROWS = 8
#: The most values in a lilcom chunk, which are 16 MB of float32. Very wide rows get fewer rows, to keep within it.
_MOST_VALUES = 1 << 22

#: The usual size of a Rice chunk: 64 frames of 80 bins. Their scratch fits in a first-level cache, and twice as many
#: save 0.01 bits a value.
_RICE_CHUNK_VALUES = 5120
#: The rows of four blocks, which the kernel works on at once.
_RICE_ROW_STEP = 4 * BLOCK_ROWS
#: The width above which a Rice chunk gets one block, to keep a window from decoding far more than it needs.
_RICE_WIDE_COLS = 512

_FLOAT32 = np.dtype(np.float32)


def lilcom_chunk_rows(rows: int, cols: int) -> int:
    """Returns the rows in a lilcom chunk: few, and so that the chunks fill the widest kernel's lanes."""
    usual = max(_LILCOM_CHUNK_VALUES // cols, min(_FEWEST_ROWS, _MOST_VALUES // cols), 1)
    preferred = 2 * usual if cols <= _CEPSTRAL_COLS else usual
    groups = max(1, rows // (LANES * preferred))
    filling_the_lanes = divide_up(rows, LANES * groups)
    shortest = divide_up(usual * 4, 5)  # a short array leaves lanes empty rather than pay for more first rows
    return max(filling_the_lanes, shortest)


def lilcom_encode(layout: Layout, block: Array) -> Slab:
    """Does the work of ``Codec.encode`` for lilcom."""
    shape = len(block), layout.cols, layout.chunk_rows
    return Slab(*ENGINE.kernel.encode(for_a_kernel(block), block.itemsize, *shape, layout.tick_power))


def lilcom_decode(layout: Layout, run: ChunkRun, rows: int, start: int, stop: int, out: Array) -> list[int]:
    """Does the work of ``Codec.decode`` for lilcom, whose kernel gives only float32."""
    floats = out if layout.dtype == _FLOAT32 else np.zeros(out.shape, _FLOAT32)
    data, offsets, tag, first = run
    exact = ENGINE.kernel.decode(data, offsets, tag, first, rows, layout.cols, layout.chunk_rows, start, stop, floats)
    if floats is not out:
        out[...] = floats
    return exact


def rice_chunk_rows(rows: int, cols: int) -> int:
    """Returns the rows in a Rice chunk, which are whole blocks."""
    if cols > MAX_AXIS:
        return 1  # stored by the lossless codec, for which one such row is long enough
    if cols > _RICE_WIDE_COLS:
        return BLOCK_ROWS
    return _RICE_ROW_STEP * max(1, _RICE_CHUNK_VALUES // (_RICE_ROW_STEP * cols))


def rice_encode(layout: Layout, block: Array) -> Slab:
    """Does the work of ``Codec.encode`` for Rice."""
    shape = len(block), layout.cols, layout.chunk_rows
    return Slab(*ENGINE.kernel.rice_encode(for_a_kernel(block), block.itemsize, *shape, layout.tick_power))


def rice_decode(layout: Layout, run: ChunkRun, rows: int, start: int, stop: int, out: Array) -> list[int]:
    """Does the work of ``Codec.decode`` for Rice."""
    data, offsets, tag, first = run
    exact = ENGINE.kernel.rice_decode(
        data,
        offsets,
        tag,
        first,
        rows,
        layout.cols,
        layout.chunk_rows,
        start,
        stop,
        out,
        out.itemsize,
        layout.tick_power,
    )
    if not layout.dtype.isnative:
        out.byteswap(inplace=True)
    return exact


def nearest_multiples(values: Array, tick_power: int) -> Array:
    """Returns what a Rice chunk would give back, for values that it cannot hold. NaN and infinity keep their bits."""
    tick = values.dtype.type(2.0**tick_power)
    rounded = values.copy()
    with np.errstate(all="ignore"):
        # From this size on, floats are a tick or more apart, and dividing one could overflow.
        small = np.abs(values) < tick / np.finfo(values.dtype).eps
        rounded[small] = np.rint(values[small] / tick) * tick + 0  # adding 0 turns -0 into 0
    return rounded
