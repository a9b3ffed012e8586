"""The C kernels. ``engine.Kernel`` describes all the functions but the last two."""

from collections.abc import Sequence
from types import NotImplementedType

from .chunks import ByteRange, Bytes
from .filter_bank import FilterBank
from .layout import Allocator, Array, ExactDecoder
from .lilcom_stream import LooseStream
from .powers import Term

def crc32c(data: Bytes, /) -> int: ...
def check(data: Bytes, offsets: Bytes, tag: int, first: int, /) -> None: ...
def seal(data: bytearray, offsets: Bytes, tag: int, first: int, /) -> None: ...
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
    /,
) -> list[int]: ...
def encode(
    values: Array, itemsize: int, rows: int, cols: int, chunk_rows: int, tick_power: int, /
) -> tuple[bytearray, list[int]]: ...
def restart_table(stream: Bytes, rows: int, cols: int, /) -> bytes: ...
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
    /,
) -> list[int]: ...
def rice_encode(
    values: Array, itemsize: int, rows: int, cols: int, chunk_rows: int, tick_power: int, /
) -> tuple[bytearray, list[int]]: ...
def peak(values: Array, /) -> float: ...
def next_range(
    key: object, start: int | None, stop: int | None, fetched: dict[ByteRange, bytes], /
) -> ByteRange | NotImplementedType | None: ...
def read_step(
    key: object,
    start: int | None,
    stop: int | None,
    fetched: dict[ByteRange, bytes],
    allocate: Allocator,
    decode_exact: ExactDecoder,
    /,
) -> ByteRange | Array | None: ...
def stream_header(stream: Bytes, /) -> tuple[int, tuple[int, ...], tuple[int, ...]]: ...
def decode_streams(streams: Sequence[LooseStream], cols: int, fused: bool, /) -> list[float | None]: ...
def exponentiate(values: Array, /) -> float: ...
def log_of_sum(terms: Sequence[Term], least: float, out: Array, /) -> None: ...
def stretch(values: Array, cols: int, out: Array, /) -> None: ...
def fbank(samples: Array, bank: FilterBank, frames: int, out: Array, /) -> bool: ...
def kernels() -> list[str]:
    """Returns the names of the kernels that this processor can run, fastest first."""

def use_kernel(name: str, /) -> None:
    """Makes the functions above use the kernel of this name."""
