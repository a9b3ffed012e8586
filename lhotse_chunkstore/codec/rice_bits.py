"""The last four parts of a Rice payload in NumPy: the widths, the raw bits, the low bits and the unary part."""

import numpy as np

from .layout import Array, divide_up

_GROUP_VALUES = 256
#: A line is this many words, each of this many bits.
_LINE_WORDS = _WORD_BITS = 16
_HIGH_BITS = 6


def write(numbers: Array, raw: Array, raw_bits: int) -> bytes:
    """``numbers`` are 16 bits wide. Only the low ``raw_bits`` of ``raw`` are stored."""
    groups = [numbers[start : start + _GROUP_VALUES] for start in range(0, len(numbers), _GROUP_VALUES)]
    widths = [_choose_width(group) for group in groups]
    nibbles = np.array(widths + [0] * (len(widths) % 2), np.uint8)
    ones = np.cumsum((numbers >> np.repeat(widths, _GROUP_VALUES)[: len(numbers)]) + 1) - 1
    unary = np.zeros(ones[-1] + 1, np.uint8)
    unary[ones] = 1
    parts = [(nibbles[::2] | nibbles[1::2] << 4).tobytes(), _pack(raw, raw_bits), *map(_pack, groups, widths)]
    return b"".join([*parts, np.packbits(unary, bitorder="little").tobytes()])


def read(data: bytes, count: int, raw_bits: int) -> tuple[Array, Array]:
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
    """Value ``i`` goes to word ``i % 16`` of a line, and to the same word of the next line if that one is full."""
    fields = np.zeros(divide_up(len(values), _LINE_WORDS) * _LINE_WORDS, np.int64)
    fields[: len(values)] = values
    down = (fields.reshape(-1, _LINE_WORDS).T[:, :, None] >> np.arange(bits) & 1).reshape(_LINE_WORDS, -1)
    whole_words = np.zeros((_LINE_WORDS, divide_up(down.shape[1], _WORD_BITS) * _WORD_BITS), np.uint8)
    whole_words[:, : down.shape[1]] = down
    return np.packbits(whole_words, bitorder="little").view("<u2").reshape(_LINE_WORDS, -1).T.tobytes()


def _unpack(data: bytes, start: int, count: int, bits: int) -> tuple[Array, int]:
    """The reverse of ``_pack``. Also returns where the lines end."""
    depth = divide_up(count, _LINE_WORDS)
    if not bits:
        return np.zeros(count, np.int64), start
    words = np.frombuffer(data, "<u2", divide_up(depth * bits, _WORD_BITS) * _LINE_WORDS, start)
    by_word = np.ascontiguousarray(words.reshape(-1, _LINE_WORDS).T)
    down = np.unpackbits(by_word.view(np.uint8), axis=1, count=depth * bits, bitorder="little")
    fields = down.reshape(_LINE_WORDS, depth, bits) @ (1 << np.arange(bits))
    return fields.T.ravel()[:count], start + words.nbytes
