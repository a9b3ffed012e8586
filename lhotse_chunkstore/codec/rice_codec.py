"""The Rice codec: how long its chunks are, and the calls to the kernel that encodes and decodes them."""

import numpy as np

from .chunks import ChunkRun, Slab
from .engine import ENGINE
from .layout import Array, Layout, for_a_kernel
from .rice_numpy import BLOCK_ROWS, MAX_AXIS

#: 64 frames of 80 bins. Their scratch fits in a first-level cache, and twice as many save 0.01 bits a value.
_CHUNK_VALUES = 5120
#: The kernel works on four blocks at once.
_ROW_STEP = 4 * BLOCK_ROWS
#: Wide rows get one block, to keep a window from decoding far more than it needs.
_WIDE = 512


def chunk_rows(rows: int, cols: int) -> int:
    if cols > MAX_AXIS:
        return 1  # stored by the lossless codec, for which one such row is long enough
    if cols > _WIDE:
        return BLOCK_ROWS
    return _ROW_STEP * max(1, _CHUNK_VALUES // (_ROW_STEP * cols))


def encode(layout: Layout, block: Array) -> Slab:
    shape = len(block), layout.cols, layout.chunk_rows
    return Slab(*ENGINE.kernel.rice_encode(for_a_kernel(block), block.itemsize, *shape, layout.tick_power))


def decode(layout: Layout, run: ChunkRun, rows: int, start: int, stop: int, out: Array) -> list[int]:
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
    """What a Rice chunk would give back, for values that it cannot hold. NaN and infinity keep their bits."""
    tick = values.dtype.type(2.0**tick_power)
    rounded = values.copy()
    with np.errstate(all="ignore"):
        # From this size on, floats are a tick or more apart, and dividing one could overflow.
        small = np.abs(values) < tick / np.finfo(values.dtype).eps
        rounded[small] = np.rint(values[small] / tick) * tick + 0  # adding 0 turns -0 into 0
    return rounded
