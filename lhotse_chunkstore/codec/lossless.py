"""Exact chunks: pcodec, or the raw little-endian values when that is no smaller."""

from typing import Any

import numpy as np

from . import frames
from .layout import MAX_EXPANSION, Array

#: Level 8 saves under 1% more on log-mel features, and takes 60% longer.
_LEVEL = 6
#: A pcodec file's versions lie within this many bytes, and its number types count up to this.
_HEADER_SIZE, _NUMBER_TYPES = 17, 11


def encode_chunk(values: Array) -> bytes:
    """Returns an unsealed frame."""
    from pcodec import ChunkConfig, standalone

    flat = np.require(values, values.dtype.newbyteorder("<"), ["C", "A"]).reshape(-1)
    numbers = flat.view(_number_type(flat.dtype))
    config = ChunkConfig(compression_level=_LEVEL, delta_spec=_choose_delta(numbers), enable_8_bit=True)
    packed = standalone.simple_compress(numbers, config)
    if len(packed) < flat.nbytes <= len(packed) * MAX_EXPANSION:
        return frames.frame(frames.PCODEC, packed)
    return frames.frame(frames.RAW, flat.tobytes())


def decode_chunk(method: int, payload: memoryview, dtype: np.dtype[Any], count: int) -> Array | None:
    """Returns ``count`` values, or None if the payload does not hold exactly that."""
    dtype = dtype.newbyteorder("<")
    if method == frames.RAW:
        return np.frombuffer(payload, dtype) if len(payload) == count * dtype.itemsize else None
    from pcodec import standalone

    values = np.empty(count, dtype)
    numbers = values.view(_number_type(dtype))
    try:
        progress = standalone.simple_decompress_into(bytes(payload), numbers)
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException:  # a Rust panic is not an Exception
        return None
    return values if progress.finished and progress.n_processed == len(numbers) else None


def is_too_new(payload: memoryview) -> bool:
    """Whether a payload that did not decode names a later format than the installed pcodec writes."""
    from pcodec import ChunkConfig, standalone

    ours = standalone.simple_compress(np.zeros(0, np.float32), ChunkConfig())
    return payload[:4] == ours[:4] and _versions(bytes(payload[:_HEADER_SIZE])) > _versions(ours)


def _versions(file: bytes) -> bytes:
    """The version of a standalone pcodec file, then the major and minor versions of the format inside it.

    After the magic come the first version, a number type and a count, whose 6 low bits give its length less one.
    """
    if len(file) < 7 or file[5] > _NUMBER_TYPES:
        return file[4:5]
    count_size = (6 + (file[6] & 63) + 1 + 7) // 8
    return file[4:5] + file[6 + count_size : 8 + count_size]


def _number_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return np.dtype("u1" if dtype.kind == "b" else f"{dtype.kind}{dtype.itemsize}")


def _choose_delta(numbers: Array) -> Any:
    """For floats, pcodec's own search for a delta takes longer than the compression."""
    from pcodec import DeltaSpec

    if numbers.dtype.kind != "f" or len(numbers) < 1024:
        return DeltaSpec.auto()
    middle = len(numbers) // 2
    with np.errstate(all="ignore"):
        sample = numbers[middle - 256 : middle + 256].astype(np.float64)
        steps = sample[1:] - sample[:-1]
        smooth = np.square(steps).mean() < sample.var()
    return DeltaSpec.try_consecutive(1) if smooth else DeltaSpec.no_op()
