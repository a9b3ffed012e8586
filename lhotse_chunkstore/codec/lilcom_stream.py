"""Reads a lilcom chunk in Python: its header cheaply, and its values slowly, in either arithmetic.

docs/lilcom.md describes the stream. Invalid bytes raise ValueError.
"""

import functools
import math
from collections.abc import Iterator
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np

from .frames import Bytes
from .layout import TICK_POWERS, Array


class StreamHeader(NamedTuple):
    tick_power: int
    shape: tuple[int, ...]
    coefficients: tuple[int, ...]  # in 256ths

    @property
    def stable(self) -> bool:
        """Whether a rounding difference stays small, so that the arithmetic hardly matters."""
        return len(self.shape) == 1 or sum(map(abs, self.coefficients)) <= 256


class _Numbers:
    def __init__(self, chunk: Bytes) -> None:
        if chunk[:2] != b"L\0":
            raise ValueError("it is not a lilcom chunk")
        self.chunk, self.bit = chunk, 16

    def take(self, count: int) -> int:
        byte, shift = divmod(self.bit, 8)
        self.bit += count
        if self.bit > 8 * len(self.chunk):
            raise ValueError("its lilcom stream ends early")
        return int.from_bytes(self.chunk[byte : byte + 5], "little") >> shift & (1 << count) - 1

    def __iter__(self) -> Iterator[int]:
        width = self.take(5)
        before = width = width + (self.take(1) if width == 31 else 0)
        while width <= 32:
            if width == 0:
                z = 0
                while not self.take(1):
                    z += 1
                    if z > 31:
                        raise ValueError("its lilcom stream has an impossible run")
                yield from repeat(0, (1 << z) + self.take(z))
                before, width = 0, 1
                continue
            after = width + (2 * self.take(1) - 1 if self.take(1) else 0)
            implied = max(before, after) <= width
            number = self.take(width - implied) | implied << width - 1
            yield number >> 1 ^ -(number & 1)
            before, width = width, after
        raise ValueError("its lilcom stream has an impossible width")


def _take_header(numbers: Iterator[int]) -> StreamHeader:
    axes, tick_power = islice(numbers, 2)
    if 0 < axes < 16 and tick_power in TICK_POWERS:
        fields = tuple(islice(numbers, 2 * axes))
        if min(fields[::2]) > 0 and max(map(abs, fields[1::2])) <= 256:
            return StreamHeader(tick_power, fields[::2], fields[1::2])
    raise ValueError("its lilcom header is impossible")


def read_header(chunk: Bytes) -> StreamHeader:
    return _take_header(iter(_Numbers(chunk)))


def decode(chunk: Bytes, fused: bool) -> Array:
    stream = _Numbers(chunk)
    numbers = iter(stream)
    tick_power, shape, coefficients = _take_header(numbers)
    count = math.prod(shape)
    values = np.fromiter(numbers, np.int32, count).astype(np.float32) * np.float32(2.0**tick_power)
    if (stream.bit + 7) // 8 != len(chunk):
        raise ValueError("its lilcom stream has bytes left over")

    # Elements whose indexes have the same sum do not depend on each other.
    indexes = np.indices(shape, np.int32).reshape(len(shape), count)
    levels = indexes.sum(axis=0)
    last = len(shape) - 1
    with np.errstate(all="ignore"):
        for places in np.split(np.argsort(levels), np.bincount(levels).cumsum()[:-1]):
            total = np.zeros(len(places), np.float32)
            for axis in (last, *(axis for axis in range(last) if coefficients[axis])):
                inner = indexes[axis, places] > 0
                previous = values[places[inner] - math.prod(shape[axis + 1 :])]
                factor = np.float32(coefficients[axis] / 256)
                if fused and axis != last:
                    total[inner] = _multiply_add(previous, factor, total[inner])
                else:
                    total[inner] += previous * factor
            values[places] += total
    return values.reshape(shape)


def _multiply_add(a: Array, b: np.float32, c: Array) -> Array:
    """a * b + c with one float32 rounding. Rounding the float64 sum to odd makes the second harmless."""
    product, addend = a.astype(np.float64) * float(b), c.astype(np.float64)
    total = product + addend
    part = total - product
    lost = (product - (total - part)) + (addend - part)
    nudge = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(np.float32)


@functools.cache
def machine_is_fused() -> bool:
    """The arithmetic of the ``lilcom`` package that is installed here, found by trying it."""
    import lilcom
    import lilcom_extension

    values = np.sin(np.arange(144, dtype=np.float32)).reshape(12, 12)
    chunk = lilcom_extension.compress_float(values, [-5, 251, 191])
    return not np.array_equal(lilcom.decompress(chunk), decode(chunk, fused=False))
