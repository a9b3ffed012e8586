"""How one array is cut into chunks, and the limits on that."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UnsupportedArrayError

Array = NDArray[Any]

LOSSLESS, LILCOM, LILCOM_FUSED = range(3)
CODEC_NAMES = ("lossless", "lilcom", "lilcom-fused")

MAX_AXES = 32
MAX_ROWS = (1 << 36) - 1
MAX_ROW_VALUES = (1 << 28) - 1
MAX_CHUNK_VALUES = 1 << 30
#: A chunk decodes to at most this many times its size, so a small file cannot ask for much memory.
MAX_EXPANSION = 1 << 16
TICK_POWERS = range(-20, 21)

_KINDS = ["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
DTYPES = {dtype.str: dtype for order in "<>" for kind in _KINDS for dtype in [np.dtype(order + kind)]}

_LANES = 16
_LILCOM_CHUNK_VALUES = 1200
_LOSSLESS_CHUNK_VALUES = 20480


@dataclass(slots=True)
class Layout:
    """An array seen as ``rows`` (axis 0) of ``cols`` values, ``chunk_rows`` rows to a chunk."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    codec: int
    tick_power: int
    chunk_rows: int
    rows: int = field(init=False)
    cols: int = field(init=False)
    chunks: int = field(init=False)

    def __post_init__(self) -> None:
        """Raises ValueError, with the reason, for a layout outside the limits."""
        shape = self.shape
        self.rows = rows = shape[0] if shape else 1
        self.cols = cols = math.prod(shape[1:])
        spread = cols or math.prod(length or 1 for length in shape[1:])
        if len(shape) > MAX_AXES or rows > MAX_ROWS or spread > MAX_ROW_VALUES or rows * spread >> 56:
            raise ValueError(f"shape {shape} is over the limit of {MAX_AXES} axes, 2^36 rows or 2^28 values a row")
        if not 0 < self.chunk_rows * (cols or 1) <= MAX_CHUNK_VALUES:
            raise ValueError(f"a chunk of {self.chunk_rows} x {cols} values is empty or over the limit of 2^30")
        if self.codec != LOSSLESS and not (is_lossy_dtype(self.dtype) and self.tick_power in TICK_POWERS):
            raise ValueError(f"lilcom cannot hold {self.dtype} at tick_power {self.tick_power}")
        self.chunks = -(-rows // self.chunk_rows) if cols else 0


def is_lossy_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.char in "fd"


def check_tick_power(tick_power: int) -> int:
    if tick_power not in TICK_POWERS:
        raise ValueError(f"tick_power must be a whole number from -20 to 20, not {tick_power!r}.")
    return int(tick_power)


def plan(dtype: np.dtype[Any], shape: tuple[int, ...], tick_power: int | None) -> Layout:
    """The layout for a new array. With no ``tick_power`` it is lossless."""
    if dtype.str not in DTYPES:
        raise UnsupportedArrayError(
            f"dtype {dtype} cannot be stored. Convert it to booleans, integers, or floating-point or "
            "complex numbers of up to 64 bits a part."
        )
    dtype = DTYPES[dtype.str]
    rows, cols = max(1, shape[0] if shape else 1), max(1, math.prod(shape[1:]))
    try:
        if tick_power is None or not is_lossy_dtype(dtype):
            return Layout(dtype, shape, LOSSLESS, 0, max(1, _LOSSLESS_CHUNK_VALUES // cols))
        return Layout(dtype, shape, LILCOM, tick_power, _lilcom_chunk_rows(rows, cols))
    except ValueError as error:
        raise UnsupportedArrayError(f"{error}. Split the array, or reshape it.") from None


def _lilcom_chunk_rows(rows: int, cols: int) -> int:
    """Short chunks, in a number that fills the widest kernel's lanes.

    A chunk's first row has nothing above it to predict from, so very short chunks cost bits.
    """
    usual = max(_LILCOM_CHUNK_VALUES // cols, min(8, (1 << 22) // cols), 1)
    groups = max(1, rows // (_LANES * usual))
    return max(-(-rows // (_LANES * groups)), -(-usual * 4 // 5))
