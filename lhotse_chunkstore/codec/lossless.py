"""The lossless codec: pcodec, or the raw little-endian values when that is no smaller."""

import functools
from typing import Any

import numpy as np

from .chunks import (
    MAX_EXPANSION,
    BadChunk,
    Bytes,
    ChunkFault,
    ChunkMethod,
    ChunkRun,
    Slab,
    join_chunks,
    make_chunk,
    payload_of,
)
from .engine import ENGINE
from .layout import Array, Layout

#: The compression level of pcodec. Level 8 saves under 1% more on log-mel features, and takes 60% longer.
_LEVEL = 6
#: The usual size of a chunk: 256 frames of 80 bins. Each chunk pays for pcodec's header and tables, and a window
#: decodes whole chunks.
_CHUNK_VALUES = 20480
#: The bytes at the start of a pcodec file within which its versions lie.
_HEADER_SIZE = 17
#: The highest code of a number type in pcodec 1.0.
_NUMBER_TYPES = 11
#: The fewest values in a float chunk for which we choose the delta, from half as many in its middle.
_DELTA_SAMPLE = 1024

_KNOWN_METHODS = frozenset(ChunkMethod)


def chunk_rows(rows: int, cols: int) -> int:
    """Returns the rows in a lossless chunk."""
    return max(1, _CHUNK_VALUES // cols)


def encode(layout: Layout, block: Array) -> Slab:
    """Does the work of ``Codec.encode`` for the lossless codec."""
    starts = range(0, len(block), layout.chunk_rows)
    return join_chunks(encode_chunk(block[start : start + layout.chunk_rows]) for start in starts)


def check_run(layout: Layout, run: ChunkRun, rows: int, start: int, stop: int, out: Array) -> range:
    """Does the work of ``Codec.decode``, by checking the checksums alone.

    It leaves every chunk to ``decode_chunk``, which also serves the exact chunks of lossy arrays.
    """
    ENGINE.kernel.check(*run)
    return range(run.length)


def encode_chunk(values: Array) -> bytes:
    """Returns the unsealed chunk that holds the values exactly."""
    from pcodec import ChunkConfig, standalone

    flat = np.require(values, values.dtype.newbyteorder("<"), ["C", "A"]).reshape(-1)
    numbers = flat.view(_number_type(flat.dtype))
    config = ChunkConfig(compression_level=_LEVEL, delta_spec=_choose_delta(numbers), enable_8_bit=True)
    packed = standalone.simple_compress(numbers, config)
    if len(packed) < flat.nbytes <= len(packed) * MAX_EXPANSION:
        return make_chunk(ChunkMethod.PCODEC, packed)
    return make_chunk(ChunkMethod.RAW, flat.tobytes())


def decode_chunk(chunk: memoryview, number: int, out: Array) -> None:
    """Fills a flat, contiguous array with the chunk's values. Raises BadChunk unless it holds exactly that many."""
    method, payload = chunk[0], payload_of(chunk)
    if decode_exact(method, payload, out):
        return
    if method == ChunkMethod.PCODEC and _is_too_new(payload):
        raise BadChunk(number, ChunkFault.LATER_PCODEC)
    raise BadChunk(number, ChunkFault.STREAM if method in _KNOWN_METHODS else ChunkFault.UNKNOWN_METHOD)


def decode_exact(method: int, payload: Bytes, out: Array) -> bool:
    """Fills a contiguous array from a chunk's payload, and returns whether that held exactly so many values."""
    flat = out.reshape(-1)
    if method == ChunkMethod.PCODEC:
        return _decompress(payload, flat)
    if method != ChunkMethod.RAW or len(payload) != flat.nbytes:
        return False
    flat[:] = np.frombuffer(payload, flat.dtype.newbyteorder("<"))
    return True


def _decompress(payload: Bytes, out: Array) -> bool:
    """Decodes a pcodec payload into ``out``, and returns whether it held exactly that many values."""
    decompress_into, numbers = _decompressor(), out.view(_number_type(out.dtype))
    try:
        progress = decompress_into(bytes(payload), numbers)
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException:  # a Rust panic is not an Exception
        return False
    if not out.dtype.isnative:
        out.byteswap(inplace=True)
    return bool(progress.finished and progress.n_processed == len(numbers))


@functools.cache  # an import for each chunk would slow small arrays down
def _decompressor() -> Any:
    from pcodec import standalone

    return standalone.simple_decompress_into


def _is_too_new(payload: memoryview) -> bool:
    """Returns whether a payload that did not decode names a later format than the installed pcodec writes."""
    from pcodec import ChunkConfig, standalone

    ours = standalone.simple_compress(np.zeros(0, np.float32), ChunkConfig())
    same_magic = payload[:4] == ours[:4]
    return same_magic and _versions(bytes(payload[:_HEADER_SIZE])) > _versions(ours)


def _versions(file: bytes) -> bytes:
    """Returns the version of a standalone pcodec file, then the major and minor versions of the format inside it.

    After the 4-byte magic come the first version, a number type and a count, whose 6 low bits give its length less one.
    """
    standalone_version = file[4:5]
    if len(file) < 7 or file[5] > _NUMBER_TYPES:
        return standalone_version
    count_bits = 6 + (file[6] & 63) + 1
    after_count = 6 + (count_bits + 7) // 8
    return standalone_version + file[after_count : after_count + 2]


@functools.cache  # a record has one of a few dtypes
def _number_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return np.dtype("u1" if dtype.kind == "b" else f"{dtype.kind}{dtype.itemsize}")


def _choose_delta(numbers: Array) -> Any:
    """Returns pcodec's ``DeltaSpec``. For floats, its own search for one takes longer than the compression."""
    from pcodec import DeltaSpec

    if numbers.dtype.kind != "f" or len(numbers) < _DELTA_SAMPLE:
        return DeltaSpec.auto()
    middle, reach = len(numbers) // 2, _DELTA_SAMPLE // 4
    with np.errstate(all="ignore"):
        sample = numbers[middle - reach : middle + reach].astype(np.float64)
        steps = sample[1:] - sample[:-1]
        smooth = np.square(steps).mean() < sample.var()
    return DeltaSpec.try_consecutive(1) if smooth else DeltaSpec.no_op()
