"""A Rice payload (docs/internals/rice.md) in NumPy. It writes the same bytes as the C kernels, and shares no code.

Installs with no compiler use it, and so do the tests, as the reference. Invalid bytes raise ValueError.
"""

import itertools
import struct

import numpy as np

from .layout import Array, divide_up

BLOCK_ROWS = 16
#: The most rows, and the most columns, in a chunk.
MAX_AXIS = (1 << 16) - 1

#: A payload's header: its raw bits, its offset, the two coefficients, and the count of repeats.
_HEADER = struct.Struct("<BihhH")
_MAX_RAW_BITS = 16
_MAX_COEFFICIENT = (1 << 15) - 1
_MAX_TICKS = (1 << 31) - 1
_GROUP_VALUES = 256
#: A line is this many words, each of this many bits.
_LINE_WORDS = _WORD_BITS = 16
_HIGH_BITS = 6

#: The encoder's own choices, which csrc/rice_encoder.h explains.
_MIN_REPEAT_VALUES = 32
_SAMPLE_STEP = 4
_MAX_SAMPLE_COLS = 32
_MAX_SAMPLE_VALUES = 4096
_SAMPLE_BITS = 10
_FIT_ROUNDS = 2


def decode(payload: bytes, rows: int, cols: int) -> Array:
    """Returns the chunk's values, in ticks."""
    if len(payload) < _HEADER.size or max(rows, cols) > MAX_AXIS:
        raise ValueError("it is not a Rice payload")
    raw_bits, offset, up, left, repeats = _HEADER.unpack_from(payload)
    if raw_bits > _MAX_RAW_BITS or min(up, left) < -_MAX_COEFFICIENT:
        raise ValueError("its header is impossible")
    entries = np.frombuffer(payload, "<u2", 2 * repeats, _HEADER.size)
    is_stored = _stored_rows(entries.reshape(-1, 2).tolist(), rows)
    stored = int(is_stored.sum())
    numbers, raw = _read_bits(payload[_HEADER.size + entries.nbytes :], stored * cols, raw_bits)

    levels = np.empty((stored, cols), np.int16)
    levels.flat[_payload_order(stored, cols)] = ((numbers >> 1) ^ -(numbers & 1)).view(np.int16)
    for col in range(1, cols):
        levels[:, col] += _scale(levels[:, col - 1], left)
    for row in range(1, stored):
        levels[row] += _scale(levels[row - 1], up)
    ticks = ((levels.astype(np.int64) + offset) << raw_bits) + raw.reshape(stored, cols)
    return np.asarray(ticks.astype(np.int32)[is_stored.cumsum() - 1])


def encode(values: Array, tick_power: int) -> bytes:
    """Returns the payload for a chunk's values. It is empty if a payload cannot hold them."""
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
    # Between these two offsets, every level fits in 16 bits.
    lowest = (most >> raw_bits) - (1 << 15) + 1
    highest = (least >> raw_bits) + (1 << 15)
    offset = min(max(mean, lowest), highest)
    levels = ((ticks >> raw_bits) - offset).astype(np.int16)
    up, left = _fit(levels)

    residuals = levels.copy()
    residuals[1:] -= _scale(levels[:-1], up)
    residuals[:, 1:] -= _scale(residuals[:, :-1], left)
    folded = ((residuals << 1) ^ (residuals >> 15)).view(np.uint16)
    numbers = folded.ravel()[_payload_order(*ticks.shape)]
    header = _HEADER.pack(raw_bits, offset, up, left, len(repeats)) + np.array(repeats, "<u2").tobytes()
    return header + _write_bits(numbers, ticks.ravel(), raw_bits)


def _scale(levels: Array, coefficient: int) -> Array:
    return ((levels.astype(np.int32) * coefficient + (1 << 14)) >> 15).astype(np.int16)


def _payload_order(rows: int, cols: int) -> Array:
    """Returns where each of the payload's numbers lies in C order."""
    places = np.arange(rows * cols).reshape(rows, cols)
    return np.concatenate([places[row : row + BLOCK_ROWS].T.ravel() for row in range(0, rows, BLOCK_ROWS)])


def _stored_rows(repeats: list[list[int]], rows: int) -> Array:
    """Returns whether each row is stored, and is not a repeat of the one before it."""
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
    """Returns the coefficients of the level above and of the one to the left."""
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


def _write_bits(numbers: Array, raw: Array, raw_bits: int) -> bytes:
    """Returns the last four parts of a payload: the widths, the raw bits, the low bits and the unary part.

    ``numbers`` are 16 bits wide. Only the low ``raw_bits`` of ``raw`` are stored.
    """
    groups = [numbers[start : start + _GROUP_VALUES] for start in range(0, len(numbers), _GROUP_VALUES)]
    widths = [_choose_width(group) for group in groups]
    nibbles = np.array(widths + [0] * (len(widths) % 2), np.uint8)
    highs = numbers >> np.repeat(widths, _GROUP_VALUES)[: len(numbers)]
    ones = np.cumsum(highs + 1) - 1
    unary = np.zeros(ones[-1] + 1, np.uint8)
    unary[ones] = 1
    parts = [(nibbles[::2] | nibbles[1::2] << 4).tobytes(), _pack(raw, raw_bits), *map(_pack, groups, widths)]
    return b"".join([*parts, np.packbits(unary, bitorder="little").tobytes()])


def _read_bits(data: bytes, count: int, raw_bits: int) -> tuple[Array, Array]:
    """Returns ``count`` numbers, and as many raw fields. Raises ValueError unless ``data`` holds just those."""
    starts = range(0, count, _GROUP_VALUES)
    nibbles = np.frombuffer(data, np.uint8, divide_up(len(starts), 2))
    widths = np.stack([nibbles & 15, nibbles >> 4], axis=1).ravel()[: len(starts)]
    raw, used = _unpack(data, len(nibbles), count, raw_bits)
    lows = []
    for start, width in zip(starts, widths.tolist(), strict=True):
        low, used = _unpack(data, used, min(_GROUP_VALUES, count - start), width)
        lows.append(low)
    ones = np.flatnonzero(np.unpackbits(np.frombuffer(data[used:], np.uint8), bitorder="little"))
    if len(ones) != count or not data[-1]:
        raise ValueError("its unary part does not end with its last number")
    highs = (np.diff(ones, prepend=-1) - 1) % (1 << _HIGH_BITS)
    numbers = highs << np.repeat(widths, _GROUP_VALUES)[:count] | np.concatenate(lows)
    return numbers.astype(np.uint16), raw


def _choose_width(group: Array) -> int:
    mean = int(group.sum()) // len(group)
    return max(mean.bit_length() - 1, int(group.max()).bit_length() - _HIGH_BITS, 0)


def _pack(values: Array, bits: int) -> bytes:
    """Returns the low ``bits`` of each value, packed in lines.

    Value ``i`` goes to word ``i % 16`` of a line, and to the same word of the next line if that one is full.
    """
    fields = np.zeros(divide_up(len(values), _LINE_WORDS) * _LINE_WORDS, np.int64)
    fields[: len(values)] = values
    down = (fields.reshape(-1, _LINE_WORDS).T[:, :, None] >> np.arange(bits) & 1).reshape(_LINE_WORDS, -1)
    whole_words = np.zeros((_LINE_WORDS, divide_up(down.shape[1], _WORD_BITS) * _WORD_BITS), np.uint8)
    whole_words[:, : down.shape[1]] = down
    return np.packbits(whole_words, bitorder="little").view("<u2").reshape(_LINE_WORDS, -1).T.tobytes()


def _unpack(data: bytes, start: int, count: int, bits: int) -> tuple[Array, int]:
    """Reverses ``_pack``. Returns the values, and where their lines end."""
    depth = divide_up(count, _LINE_WORDS)
    if not bits:
        return np.zeros(count, np.int64), start
    words = np.frombuffer(data, "<u2", divide_up(depth * bits, _WORD_BITS) * _LINE_WORDS, start)
    by_word = np.ascontiguousarray(words.reshape(-1, _LINE_WORDS).T)
    down = np.unpackbits(by_word.view(np.uint8), axis=1, count=depth * bits, bitorder="little")
    fields = down.reshape(_LINE_WORDS, depth, bits) @ (1 << np.arange(bits))
    return fields.T.ravel()[:count], start + words.nbytes
