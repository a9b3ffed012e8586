"""A lilcom stream in Python: as a chunk's payload, its header cheaply, and its values slowly, in either arithmetic.

docs/internals/lilcom.md describes the stream, and explains its numbers. Invalid bytes raise ValueError.
"""

import functools
import math
from collections.abc import Iterator
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np

from .chunks import Bytes, ChunkMethod, make_chunk, payload_of
from .layout import TICK_POWERS, Array

#: The values in a segment. A restart table has an entry of 4 bytes after each segment but the last.
_SEGMENT_VALUES = 512
_RESTART_ENTRY = 4


class _Form(NamedTuple):
    """The kind of lilcom chunk that a method stands for."""

    fused: bool
    has_restarts: bool


#: The methods of lilcom chunks.
METHODS: dict[int, _Form] = {
    ChunkMethod.LILCOM_PLAIN: _Form(fused=False, has_restarts=False),
    ChunkMethod.LILCOM_FUSED: _Form(fused=True, has_restarts=False),
    ChunkMethod.LILCOM_PLAIN_WITH_RESTARTS: _Form(fused=False, has_restarts=True),
    ChunkMethod.LILCOM_FUSED_WITH_RESTARTS: _Form(fused=True, has_restarts=True),
}
_METHOD_OF = {form: method for method, form in METHODS.items()}


class StreamHeader(NamedTuple):
    """The fields that a stream starts with."""

    tick_power: int
    shape: tuple[int, ...]
    coefficients: tuple[int, ...]  # in 256ths

    @property
    def stable(self) -> bool:
        """Returns whether a rounding difference stays small, so that the arithmetic hardly matters."""
        return len(self.shape) == 1 or sum(map(abs, self.coefficients)) <= 256


class LooseStream(NamedTuple):
    """A stream that is in no chunk, as in another backend's file, and the rows of it that are wanted."""

    data: Bytes
    rows: int
    start: int
    stop: int
    #: The float32 array that gets rows [start, stop).
    out: Array


def to_chunk(stream: bytes, fused: bool, restarts: bytes = b"") -> bytes:
    """Returns the unsealed chunk that holds a stream, and its restart table if it has one."""
    return make_chunk(_METHOD_OF[_Form(fused, bool(restarts))], stream + restarts)


def from_chunk(chunk: memoryview, values: int) -> tuple[bytes, bool]:
    """Returns the stream in a chunk of so many values, and whether its arithmetic is the fused one."""
    fused, has_restarts = METHODS[chunk[0]]
    payload = payload_of(chunk)
    table_size = (values - 1) // _SEGMENT_VALUES * _RESTART_ENTRY if has_restarts else 0
    return bytes(payload[: max(0, len(payload) - table_size)]), fused


def read_header(stream: Bytes) -> StreamHeader:
    """Returns the header at the start of a stream."""
    return _take_header(iter(_Numbers(stream)))


def decode(stream: Bytes, fused: bool) -> Array:
    """Returns all of a stream's values, in the fused arithmetic or the plain one."""
    reader = _Numbers(stream)
    numbers = iter(reader)
    tick_power, shape, coefficients = _take_header(numbers)
    count = math.prod(shape)
    values = np.fromiter(numbers, np.int32, count).astype(np.float32) * np.float32(2.0**tick_power)
    if (reader.bits_read + 7) // 8 != len(stream):
        raise ValueError("its lilcom stream has bytes left over")

    # Elements whose indexes have the same sum lie on a diagonal, and do not depend on each other.
    indexes = np.indices(shape, np.int32).reshape(len(shape), count)
    sums = indexes.sum(axis=0)
    diagonals = np.split(np.argsort(sums), np.bincount(sums).cumsum()[:-1])
    last = len(shape) - 1
    axes = [last, *(axis for axis in range(last) if coefficients[axis])]
    with np.errstate(all="ignore"):
        for diagonal in diagonals:
            prediction = np.zeros(len(diagonal), np.float32)
            for axis in axes:
                inner = indexes[axis, diagonal] > 0
                previous = values[diagonal[inner] - math.prod(shape[axis + 1 :])]
                factor = np.float32(coefficients[axis] / 256)
                if fused and axis != last:
                    prediction[inner] = _multiply_add(previous, factor, prediction[inner])
                else:
                    prediction[inner] += previous * factor
            values[diagonal] += prediction
    return values.reshape(shape)


@functools.cache
def machine_is_fused() -> bool:
    """Returns whether the ``lilcom`` package that is installed here has the fused arithmetic, found by trying it."""
    import lilcom
    import lilcom_extension

    values = np.sin(np.arange(144, dtype=np.float32)).reshape(12, 12)
    # Coefficients as large as those that lilcom fits to speech, under which the two arithmetics soon part.
    stream = lilcom_extension.compress_float(values, [-5, 251, 191])
    return not np.array_equal(lilcom.decompress(stream), decode(stream, fused=False))


class _Numbers:
    """The signed numbers in a stream, from its start."""

    def __init__(self, stream: Bytes) -> None:
        if stream[:2] != b"L\0":
            raise ValueError("it is not a lilcom chunk")
        self._stream = stream
        self.bits_read = 16

    def _take(self, count: int) -> int:
        """Returns the next ``count`` bits. Up to 32 of them, from any bit of a byte, lie within 5 bytes."""
        byte, shift = divmod(self.bits_read, 8)
        self.bits_read += count
        if self.bits_read > 8 * len(self._stream):
            raise ValueError("its lilcom stream ends early")
        bits = int.from_bytes(self._stream[byte : byte + 5], "little") >> shift
        return bits & ((1 << count) - 1)

    def _take_zero_run(self) -> int:
        power = 0
        while not self._take(1):
            power += 1
            if power > 31:
                raise ValueError("its lilcom stream has an impossible run")
        return (1 << power) + self._take(power)

    def __iter__(self) -> Iterator[int]:
        width = self._take(5)
        if width == 31:
            width += self._take(1)
        previous_width = width
        while width <= 32:
            if width == 0:
                yield from repeat(0, self._take_zero_run())
                previous_width, width = 0, 1
                continue
            next_width = width
            if self._take(1):
                next_width += 1 if self._take(1) else -1
            if max(previous_width, next_width) > width:
                folded = self._take(width)
            else:  # no neighbour forced this width, so the top bit is 1, and is left out
                folded = self._take(width - 1) | (1 << (width - 1))
            yield (folded >> 1) ^ -(folded & 1)
            previous_width, width = width, next_width
        raise ValueError("its lilcom stream has an impossible width")


def _take_header(numbers: Iterator[int]) -> StreamHeader:
    axes, tick_power = islice(numbers, 2)
    if 0 < axes < 16 and tick_power in TICK_POWERS:
        fields = tuple(islice(numbers, 2 * axes))
        shape, coefficients = fields[::2], fields[1::2]
        if min(shape) > 0 and max(map(abs, coefficients)) <= 256:
            return StreamHeader(tick_power, shape, coefficients)
    raise ValueError("its lilcom header is impossible")


def _multiply_add(a: Array, b: np.float32, c: Array) -> Array:
    """Returns a * b + c with one float32 rounding. Rounding the float64 sum to odd makes the second harmless."""
    product, addend = a.astype(np.float64) * float(b), c.astype(np.float64)
    total = product + addend
    part = total - product
    lost = (product - (total - part)) + (addend - part)
    is_even = (total.view(np.int64) & 1) == 0
    nudge = np.isfinite(total) & (lost != 0) & is_even
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(np.float32)
