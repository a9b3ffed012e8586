"""The functions of ``_native.pyi`` through the ``lilcom`` package, for installs with no compiler."""

import math
import struct
from collections.abc import Iterator

import google_crc32c
import lilcom
import lilcom_extension
import numpy as np

from . import frames, lilcom_stream
from .frames import Bytes
from .layout import Array


def crc32c(data: Bytes) -> int:
    return int(google_crc32c.value(bytes(data)))


def _checksums(data: Bytes, index: Bytes, tag: int, first: int) -> Iterator[tuple[memoryview, bytes]]:
    for place in range(len(index) // frames.INDEX_ENTRY - 1):
        start, end = frames.index_entry(index, place), frames.index_entry(index, place + 1)
        if end < start + frames.FRAME_OVERHEAD or end - frames.index_entry(index, 0) > len(data):
            raise ValueError(first + place, "index")
        frame = frames.frame_at(data, index, place)
        yield frame, struct.pack("<I", crc32c(struct.pack("<QQ", tag, first + place) + frame[:-4]))


def check(data: Bytes, index: Bytes, tag: int, first: int) -> None:
    for number, (frame, checksum) in enumerate(_checksums(data, index, tag, first), first):
        if frame[-4:] != checksum:
            raise ValueError(number, "checksum")


def seal(data: bytearray, index: Bytes, tag: int, first: int) -> None:
    for frame, checksum in _checksums(data, index, tag, first):
        frame[-4:] = checksum


def decode(
    data: Bytes,
    index: Bytes,
    tag: int,
    first: int,
    rows: int,
    cols: int,
    chunk_rows: int,
    start: int,
    stop: int,
    out: Array,
) -> list[int]:
    check(data, index, tag, first)
    others = []
    for place, low in enumerate(range(0, rows, chunk_rows)):
        frame, high = frames.frame_at(data, index, place), min(low + chunk_rows, rows)
        if frame[0] not in frames.METHODS[frames.LILCOM_PLAIN :]:
            others.append(place)
        elif low < stop and high > start:
            try:
                values = _decode_chunk(frame, high - low, cols)
            except ValueError:
                raise ValueError(first + place, "stream") from None
            wanted = values.reshape(-1, cols)[max(start - low, 0) : stop - low]
            out.reshape(-1, cols)[max(low - start, 0) : high - start] = wanted
    return others


def _decode_chunk(frame: memoryview, rows: int, cols: int) -> Array:
    entries = (rows * cols - 1) // frames.SEGMENT if frame[0] >= frames.PLAIN_WITH_RESTARTS else 0
    chunk = bytes(frame[1 : -4 - entries * frames.RESTART_ENTRY])
    fused = frame[0] in (frames.LILCOM_FUSED, frames.FUSED_WITH_RESTARTS)
    shape = lilcom_stream.read_header(chunk).shape
    if (shape[0], math.prod(shape[1:])) != (rows, cols):
        raise ValueError
    if fused != lilcom_stream.machine_is_fused():
        return lilcom_stream.decode(chunk, fused)
    return np.asarray(lilcom.decompress(chunk))


def restart_table(stream: Bytes, rows: int, cols: int) -> bytes:
    return b""


def encode(
    values: Array, itemsize: int, rows: int, cols: int, chunk_rows: int, tick_power: int
) -> tuple[bytearray, list[int]]:
    tops = range(0, rows, chunk_rows)
    return frames.join_frames(_encode_chunk(values[top : top + chunk_rows], tick_power) for top in tops)


def _encode_chunk(values: Array, tick_power: int) -> bytes:
    tick = 2.0**tick_power
    if not -(2**27) * tick < float(values.min()) <= float(values.max()) < 2**27 * tick:
        return b""
    exact = values.astype(np.float64)
    for coefficients in (_fit(exact), (0, 0)):
        # astype copies, which matters: lilcom overwrites its input.
        chunk = lilcom_extension.compress_float(values.astype(np.float32), [tick_power, *coefficients])
        if np.abs(lilcom.decompress(chunk) - exact).max() <= tick / 2:
            return frames.lilcom_frame(chunk, lilcom_stream.machine_is_fused())
    return b""


def _fit(values: Array) -> tuple[int, int]:
    """Least-squares coefficients of the value above and the one to the left, in 256ths."""
    padded = np.pad(values, [(int(length == 1), 0) for length in values.shape])
    neighbours = np.stack([padded[:-1, 1:].ravel(), padded[1:, :-1].ravel()], axis=1)
    fit = np.linalg.lstsq(neighbours, padded[1:, 1:].ravel(), rcond=None)[0]
    up, left = (round(256 * each) for each in fit / max(1, np.abs(fit).sum()))
    room = 256 - abs(up)
    return up, max(-room, min(room, left))
