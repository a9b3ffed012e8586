"""A Rice payload in NumPy, as docs/rice.md gives it. It writes the same bytes as the C kernels, and shares no code.

Installs with no compiler use it, and so do the tests, as the reference. Invalid bytes raise ValueError.
"""

import itertools
import struct

import numpy as np

from . import rice_bits
from .layout import Array, divide_up

BLOCK_ROWS = 16
#: The most rows, and the most columns, in a chunk.
MAX_AXIS = (1 << 16) - 1

#: Raw bits, offset, the two coefficients, and the count of repeats.
_HEADER = struct.Struct("<BihhH")
_MAX_RAW_BITS = 16
_MAX_COEFFICIENT = (1 << 15) - 1
_MAX_TICKS = (1 << 31) - 1
#: The encoder's own choices, which csrc/rice_encoder.h explains.
_MIN_REPEAT_VALUES = 32
_SAMPLE_STEP, _MAX_SAMPLE_COLS, _MAX_SAMPLE_VALUES, _SAMPLE_BITS, _FIT_ROUNDS = 4, 32, 4096, 10, 2


def decode(payload: bytes, rows: int, cols: int) -> Array:
    """The chunk's values in ticks."""
    if len(payload) < _HEADER.size or max(rows, cols) > MAX_AXIS:
        raise ValueError("it is not a Rice payload")
    raw_bits, offset, up, left, repeats = _HEADER.unpack_from(payload)
    if raw_bits > _MAX_RAW_BITS or min(up, left) < -_MAX_COEFFICIENT:
        raise ValueError("its header is impossible")
    entries = np.frombuffer(payload, "<u2", 2 * repeats, _HEADER.size)
    is_stored = _stored_rows(entries.reshape(-1, 2).tolist(), rows)
    stored = int(is_stored.sum())
    numbers, raw = rice_bits.read(payload[_HEADER.size + entries.nbytes :], stored * cols, raw_bits)

    levels = np.empty((stored, cols), np.int16)
    levels.flat[_payload_order(stored, cols)] = ((numbers >> 1) ^ -(numbers & 1)).view(np.int16)
    for col in range(1, cols):
        levels[:, col] += _scale(levels[:, col - 1], left)
    for row in range(1, stored):
        levels[row] += _scale(levels[row - 1], up)
    ticks = ((levels.astype(np.int64) + offset) << raw_bits) + raw.reshape(stored, cols)
    return np.asarray(ticks.astype(np.int32)[is_stored.cumsum() - 1])


def encode(values: Array, tick_power: int) -> bytes:
    """Empty if a payload cannot hold the values."""
    with np.errstate(all="ignore"):
        exact = values.astype(np.float64) * 2.0**-tick_power
        if max(values.shape) > MAX_AXIS or not (np.abs(exact) <= _MAX_TICKS).all():
            return b""
    ticks = np.rint(exact).astype(np.int64)
    repeats = _find_repeats(ticks)
    ticks = ticks[_stored_rows(repeats, len(ticks))]

    least, most = int(ticks.min()), int(ticks.max())
    raw_bits = next(bits for bits in itertools.count() if (most >> bits) - (least >> bits) < 1 << 16)
    mean = int((ticks >> raw_bits).sum()) // ticks.size
    offset = min(max(mean, (most >> raw_bits) - (1 << 15) + 1), (least >> raw_bits) + (1 << 15))
    levels = ((ticks >> raw_bits) - offset).astype(np.int16)
    up, left = _fit(levels)

    residuals = levels.copy()
    residuals[1:] -= _scale(levels[:-1], up)
    residuals[:, 1:] -= _scale(residuals[:, :-1], left)
    numbers = ((residuals << 1) ^ (residuals >> 15)).view(np.uint16).ravel()[_payload_order(*ticks.shape)]
    header = _HEADER.pack(raw_bits, offset, up, left, len(repeats)) + np.array(repeats, "<u2").tobytes()
    return header + rice_bits.write(numbers, ticks.ravel(), raw_bits)


def _scale(levels: Array, coefficient: int) -> Array:
    return ((levels.astype(np.int32) * coefficient + (1 << 14)) >> 15).astype(np.int16)


def _payload_order(rows: int, cols: int) -> Array:
    """Where each of the payload's numbers lies in C order."""
    places = np.arange(rows * cols).reshape(rows, cols)
    return np.concatenate([places[row : row + BLOCK_ROWS].T.ravel() for row in range(0, rows, BLOCK_ROWS)])


def _stored_rows(repeats: list[list[int]], rows: int) -> Array:
    is_stored = np.ones(rows, bool)
    end = 0
    for first, count in repeats:
        if first <= end or first + count > rows:
            raise ValueError("its repeats are out of order")
        end = first + count
        is_stored[first:end] = False
    return is_stored


def _find_repeats(ticks: Array) -> list[list[int]]:
    rows, cols = ticks.shape
    originals = np.flatnonzero(np.append(True, (ticks[1:] != ticks[:-1]).any(axis=1)))
    copies = np.diff(originals, append=rows) - 1
    repeats = np.stack([originals + 1, copies], axis=1)
    return list(repeats[copies * cols >= _MIN_REPEAT_VALUES].tolist())


def _fit(levels: Array) -> tuple[int, int]:
    cols = levels.shape[1]
    step = max(_SAMPLE_STEP, divide_up(cols, _MAX_SAMPLE_COLS))
    reach = max(int(levels.max()), -1 - int(levels.min()))
    padded = np.pad(levels[: _MAX_SAMPLE_VALUES // divide_up(cols, step)], ((1, 0), (1, 0))).astype(np.int64)
    padded >>= (reach >> _SAMPLE_BITS).bit_length()
    neighbours = padded[1:, 1:], padded[:-1, 1:], padded[1:, :-1], padded[:-1, :-1]
    sample = np.stack([each[:, (cols - 1) % step :: step].ravel() for each in neighbours])
    sums: list[list[float]] = (sample @ sample.T).astype(np.float64).tolist()
    here, above, before, diagonal = range(4)

    def best(near: int, far: int, fixed: float) -> float:
        pull = sums[here][near] - fixed * (sums[here][diagonal] + sums[far][near] - fixed * sums[far][diagonal])
        curve = sums[near][near] - fixed * (2 * sums[near][diagonal] - fixed * sums[diagonal][diagonal])
        return min(max(pull / curve, -1), 1) if curve > 0 else 0

    up = left = 0.0
    for _ in range(_FIT_ROUNDS):
        up = best(above, before, left)
        left = best(before, above, up)
    return int(up * _MAX_COEFFICIENT), int(left * _MAX_COEFFICIENT)
