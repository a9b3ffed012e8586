"""The layout of an array: how it is cut into chunks, the limits on that, and how it lies in memory for a kernel."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .chunks import ChunkRun, Slab

Array = NDArray[Any]
#: A function that makes the C-contiguous array, of the given shape and dtype, that a read fills.
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Array]
#: A function that fills a C-contiguous array from a lossless chunk's method and payload, and says whether it could.
ExactDecoder = Callable[[int, bytes, Array], bool]

#: The most axes in an array, which is NumPy's own limit before version 2.
MAX_AXES = 32
#: The most rows in an array, for which a key has nine hex digits.
MAX_ROWS = (1 << 36) - 1
#: The most values in a row, which is the longest axis that the lilcom encoder takes.
_MAX_ROW_VALUES = (1 << 28) - 1
#: The most values in a chunk: three times ten hours of 80-bin features. A copy from ``lilcom_files`` is one chunk.
_MAX_CHUNK_VALUES = 1 << 30
#: The most values in an array. At 16 bytes per value, its size in bytes still fits in 64 bits.
_MAX_VALUES = (1 << 56) - 1
#: The powers of two that a tick can be, which are lilcom's own range.
TICK_POWERS = range(-20, 21)
#: The default tick's power, which is Lhotse's for its lilcom backends.
DEFAULT_TICK_POWER = -5

_KINDS = ["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
#: The dtypes that can be stored, by their ``str``.
DTYPES = {dtype.str: dtype for dtype in (np.dtype(order + kind) for order in "<>" for kind in _KINDS)}


class CodecId(IntEnum):
    """A descriptor's codec byte. These numbers are on disk: add, and never change."""

    LOSSLESS = 0
    LILCOM = 1
    LILCOM_FUSED = 2
    RICE = 3


@dataclass(frozen=True, slots=True, eq=False)
class Codec:
    """A way to store values, which is one row of ``table.CODECS``."""

    id: CodecId
    #: The name that ``Record.codec`` and the commands give.
    name: str
    #: What a manifest calls an array in this codec.
    storage_type: str
    #: Whether it rounds to a tick. If so it takes only float32 and float64.
    lossy: bool
    #: Given an array's rows and columns, both at least 1, how many rows to put in a chunk.
    chunk_rows: Callable[[int, int], int]
    #: Encodes a 2-D block of whole chunks. A chunk that it cannot hold gets size 0, and goes to the lossless codec.
    encode: Callable[["Layout", Array], Slab]
    #: ``decode(layout, run, rows, start, stop, out)`` checks a run of ``rows`` rows, and decodes its rows
    #: [start, stop) into ``out``. It returns the positions of the chunks that it left to the lossless decoder.
    decode: Callable[["Layout", ChunkRun, int, int, int, Array], Iterable[int]]
    #: Given a chunk that ``encode`` refused and the tick's power, the values to store exactly in its place.
    stand_in: Callable[[Array, int], Array] = lambda values, tick_power: values


@dataclass(slots=True)
class Layout:
    """An array seen as ``rows`` (axis 0) of ``cols`` values, ``chunk_rows`` rows to a chunk.

    ``shape`` is the stored one, with time first. The user has that axis at ``time_axis``.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    codec: Codec
    tick_power: int
    chunk_rows: int
    time_axis: int = 0
    rows: int = field(init=False)
    cols: int = field(init=False)
    chunks: int = field(init=False)

    def __post_init__(self) -> None:
        """Raises ValueError, with the reason, for a layout outside the limits."""
        shape = self.shape
        self.rows = rows = shape[0] if shape else 1
        self.cols = cols = math.prod(shape[1:])
        # An axis of length 0 must not hide the others from the limits.
        row_values = cols or math.prod(length or 1 for length in shape[1:])
        if len(shape) > MAX_AXES or rows > MAX_ROWS or row_values > _MAX_ROW_VALUES or rows * row_values > _MAX_VALUES:
            raise ValueError(f"shape {shape} is over the limit of {MAX_AXES} axes, 2^36 rows or 2^28 values a row")
        if not 0 < self.chunk_rows * (cols or 1) <= _MAX_CHUNK_VALUES:
            raise ValueError(f"a chunk of {self.chunk_rows} x {cols} values is empty or over the limit of 2^30")
        if self.codec.lossy and not (is_lossy_dtype(self.dtype) and self.tick_power in TICK_POWERS):
            raise ValueError(f"{self.codec.name} cannot hold {self.dtype} at tick_power {self.tick_power}")
        if self.time_axis and not 0 < self.time_axis < len(shape):
            raise ValueError(f"shape {shape} has no axis {self.time_axis} for time")
        self.chunks = divide_up(rows, self.chunk_rows) if cols else 0

    @property
    def users_shape(self) -> tuple[int, ...]:
        """Returns the shape of the array as it was given, and as it is read."""
        return move_axis(self.shape, 0, self.time_axis)

    @property
    def largest_error(self) -> float:
        """Returns the most that storing a value in this way moves it by."""
        return half_tick(self.tick_power) if self.codec.lossy else 0.0


def half_tick(tick_power: int) -> float:
    """Returns the largest error that rounding to this tick adds to a value."""
    return 2.0**tick_power / 2


def divide_up(total: int, step: int) -> int:
    return (total + step - 1) // step


def move_axis(shape: tuple[int, ...], source: int, destination: int) -> tuple[int, ...]:
    """Returns the shape that ``np.moveaxis`` gives. Neither axis may be negative."""
    others = shape[:source] + shape[source + 1 :]
    return others[:destination] + shape[source : source + 1] + others[destination:]


def is_lossy_dtype(dtype: np.dtype[Any]) -> bool:
    """Returns whether a lossy codec takes the dtype."""
    return dtype.char in "fd"


def check_tick_power(tick_power: int | None) -> int:
    """Returns a user's tick power as an int. Raises ValueError if it is not one of ``TICK_POWERS``."""
    if tick_power is None or tick_power not in TICK_POWERS:
        raise ValueError(f"tick_power must be a whole number from -20 to 20, not {tick_power!r}.")
    return int(tick_power)


def for_a_kernel(block: Array) -> Array:
    """Returns the block as C reads it: contiguous, aligned, and in this machine's byte order."""
    flags = block.flags
    if flags.c_contiguous and flags.aligned and block.dtype.isnative:
        return block
    return np.array(block, block.dtype.newbyteorder("="), order="C")


def copy_overlap(chunk_values: Array, chunk_start: int, out: Array, out_start: int) -> None:
    """Copies the rows that two 2-D parts of one array share. Each start is the part's first row in that array."""
    start = max(chunk_start, out_start)
    stop = min(chunk_start + len(chunk_values), out_start + len(out))
    out[start - out_start : stop - out_start] = chunk_values[start - chunk_start : stop - chunk_start]
