"""The ``Kernel`` for installs with no compiler, which works through the ``lilcom`` package and NumPy."""

import math
import struct
from collections.abc import Callable, Container, Iterator, Sequence
from types import NotImplementedType

import google_crc32c
import lilcom
import lilcom_extension
import numpy as np

from . import lilcom_stream, powers, rice_numpy, stretching
from .chunks import (
    CHECKSUM_SIZE,
    CHUNK_OVERHEAD,
    ByteRange,
    Bytes,
    ChunkFault,
    ChunkMethod,
    ChunkRun,
    index_entry,
    join_chunks,
    make_chunk,
    payload_of,
)
from .filter_bank import FilterBank
from .layout import Allocator, Array, ExactDecoder, copy_overlap

#: The bound on values, in ticks. It keeps a code, which is the difference of two, far inside 32 bits.
_LARGEST_TICKS = 2**27
#: The fewest columns for which the fit gives each row a weight.
_MIN_WEIGHTED_COLS = 12

stream_header = lilcom_stream.read_header
exponentiate = powers.exponentiate
log_of_sum = powers.log_of_sum
stretch = stretching.stretch


def crc32c(data: Bytes) -> int:
    return int(google_crc32c.value(bytes(data)))


def check(data: Bytes, offsets: Bytes, tag: int, first: int) -> None:
    for number, (chunk, checksum) in enumerate(_checksums(ChunkRun(data, offsets, tag, first)), first):
        if chunk[-CHECKSUM_SIZE:] != checksum:
            raise ValueError(number, ChunkFault.CHECKSUM.value)


def seal(data: bytearray, offsets: Bytes, tag: int, first: int) -> None:
    for chunk, checksum in _checksums(ChunkRun(data, offsets, tag, first)):
        chunk[-CHECKSUM_SIZE:] = checksum


def decode(
    data: Bytes,
    offsets: Bytes,
    tag: int,
    first: int,
    rows: int,
    cols: int,
    chunk_rows: int,
    start: int,
    stop: int,
    out: Array,
) -> list[int]:
    run = ChunkRun(data, offsets, tag, first)
    return _decode_run(run, lilcom_stream.METHODS, _decode_chunk, (rows, cols, chunk_rows), range(start, stop), out)


def encode(
    values: Array, itemsize: int, rows: int, cols: int, chunk_rows: int, tick_power: int
) -> tuple[bytearray, list[int]]:
    starts = range(0, rows, chunk_rows)
    return join_chunks(_encode_chunk(values[start : start + chunk_rows], tick_power) for start in starts)


def fbank(samples: Array, bank: FilterBank, frames: int, out: Array) -> bool:
    """Leaves the work to Lhotse, whose torch is faster at it than NumPy."""
    return False


def restart_table(stream: Bytes, rows: int, cols: int) -> bytes:
    """Returns no table, since one is only a hint, and too slow to find in Python."""
    return b""


def rice_decode(
    data: Bytes,
    offsets: Bytes,
    tag: int,
    first: int,
    rows: int,
    cols: int,
    chunk_rows: int,
    start: int,
    stop: int,
    out: Array,
    itemsize: int,
    tick_power: int,
) -> list[int]:
    def decode_chunk(chunk: memoryview, rows: int, cols: int) -> Array:
        return rice_numpy.decode(bytes(payload_of(chunk)), rows, cols) * 2.0**tick_power

    run = ChunkRun(data, offsets, tag, first)
    native = out.view(f"f{itemsize}")
    return _decode_run(run, {ChunkMethod.RICE}, decode_chunk, (rows, cols, chunk_rows), range(start, stop), native)


def rice_encode(
    values: Array, itemsize: int, rows: int, cols: int, chunk_rows: int, tick_power: int
) -> tuple[bytearray, list[int]]:
    payloads = (
        rice_numpy.encode(values[start : start + chunk_rows], tick_power) for start in range(0, rows, chunk_rows)
    )
    return join_chunks(make_chunk(ChunkMethod.RICE, payload) if payload else b"" for payload in payloads)


def peak(values: Array) -> float:
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def next_range(key: object, start: int | None, stop: int | None, fetched: dict[ByteRange, bytes]) -> NotImplementedType:
    """Leaves every read to Python."""
    return NotImplemented  # type: ignore[no-any-return]  # mypy takes it for Any


def read_step(
    key: object,
    start: int | None,
    stop: int | None,
    fetched: dict[ByteRange, bytes],
    allocate: Allocator,
    decode_exact: ExactDecoder,
) -> None:
    """Leaves every read to Python."""


def decode_streams(streams: Sequence[lilcom_stream.LooseStream], cols: int, fused: bool) -> list[float | None]:
    peaks: list[float | None] = []
    for data, rows, start, stop, out in streams:
        try:
            values = _decode_stream(bytes(data), rows, cols, fused).reshape(rows, cols)
        except ValueError:
            peaks.append(None)
        else:
            out.reshape(-1, cols)[:] = values[start:stop]
            peaks.append(float(np.abs(values).max()))
    return peaks


def _checksums(run: ChunkRun) -> Iterator[tuple[memoryview, bytes]]:
    """Yields each chunk, with the checksum that it should end in."""
    origin = index_entry(run.offsets, 0)
    for position in range(run.length):
        number = run.first + position
        start, end = index_entry(run.offsets, position), index_entry(run.offsets, position + 1)
        if end < start + CHUNK_OVERHEAD or end - origin > len(run.data):
            raise ValueError(number, ChunkFault.INDEX.value)
        chunk = run.chunk(position)
        checksum = crc32c(struct.pack("<QQ", run.tag, number) + chunk[:-CHECKSUM_SIZE])
        yield chunk, struct.pack("<I", checksum)


def _decode_run(
    run: ChunkRun,
    methods: Container[int],
    decode_chunk: Callable[[memoryview, int, int], Array],
    shape: tuple[int, int, int],
    window: range,
    out: Array,
) -> list[int]:
    """Checks a run, and decodes the window's rows from the chunks of these methods. Returns the others' positions."""
    check(*run)
    rows, cols, chunk_rows = shape
    others = []
    for position, chunk_start in enumerate(range(0, rows, chunk_rows)):
        chunk = run.chunk(position)
        chunk_stop = min(chunk_start + chunk_rows, rows)
        if chunk[0] not in methods:
            others.append(position)
        elif chunk_start < window.stop and chunk_stop > window.start:
            try:
                values = decode_chunk(chunk, chunk_stop - chunk_start, cols)
            except ValueError:
                raise ValueError(run.first + position, ChunkFault.STREAM.value) from None
            copy_overlap(values.reshape(-1, cols), chunk_start, out.reshape(-1, cols), window.start)
    return others


def _decode_chunk(chunk: memoryview, rows: int, cols: int) -> Array:
    stream, fused = lilcom_stream.from_chunk(chunk, rows * cols)
    return _decode_stream(stream, rows, cols, fused)


def _decode_stream(stream: bytes, rows: int, cols: int, fused: bool) -> Array:
    shape = lilcom_stream.read_header(stream).shape
    if (shape[0], math.prod(shape[1:])) != (rows, cols):
        raise ValueError
    if fused != lilcom_stream.machine_is_fused():
        return lilcom_stream.decode(stream, fused)
    return np.asarray(lilcom.decompress(stream))


def _encode_chunk(values: Array, tick_power: int) -> bytes:
    """Returns a lilcom chunk. It is empty if lilcom cannot hold the values to within half a tick."""
    tick = 2.0**tick_power
    limit = _LARGEST_TICKS * tick
    if not -limit < float(values.min()) <= float(values.max()) < limit:
        return b""
    exact = values.astype(np.float64)
    for coefficients in (_fit(exact, tick), (0, 0)):
        # astype copies, which matters: lilcom overwrites its input.
        stream = lilcom_extension.compress_float(values.astype(np.float32), [tick_power, *coefficients])
        if np.abs(lilcom.decompress(stream) - exact).max() <= tick / 2:
            return lilcom_stream.to_chunk(stream, lilcom_stream.machine_is_fused())
    return b""


def _fit(values: Array, tick: float) -> tuple[int, int]:
    """Returns the least-squares coefficients of the value above and of the one to the left, in 256ths.

    The rows are weighted as in csrc/lilcom_scalar.h.
    """
    padded = np.pad(values, [(int(len(values) == 1), 0), (1, 0)])
    terms = np.stack([padded[1:, 1:], padded[:-1, 1:], padded[1:, :-1]])
    if values.shape[1] >= _MIN_WEIGHTED_COLS:
        terms /= np.sqrt(np.square(terms[0] - terms[1]).mean(axis=1, keepdims=True) + tick**2)
    fit = np.linalg.lstsq(terms[1:].reshape(2, -1).T, terms[0].ravel(), rcond=None)[0]
    # Their magnitudes add up to 1 at most, so that a rounding difference cannot grow.
    up, left = (round(256 * each) for each in fit / max(1, np.abs(fit).sum()))
    room = 256 - abs(up)
    return up, max(-room, min(room, left))
