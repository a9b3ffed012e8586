"""The C codec. ``fallback`` has the same first six functions.

A *run* is ``data`` (framed chunks), ``index`` (their offsets, and the end of the last), the array's
``tag``, and the number of the ``first`` chunk. A bad chunk raises ``ValueError(number, reason)``,
where the reason is "index", "checksum" or "stream".
"""

from typing import Any

from numpy.typing import NDArray

_Bytes = bytes | bytearray | memoryview

def crc32c(data: _Bytes, /) -> int: ...
def check(data: _Bytes, index: _Bytes, tag: int, first: int, /) -> None:
    """Checks a run's checksums."""

def seal(data: bytearray, index: _Bytes, tag: int, first: int, /) -> None:
    """Fills in a run's checksums."""

def decode(
    data: _Bytes,
    index: _Bytes,
    tag: int,
    first: int,
    rows: int,
    cols: int,
    chunk_rows: int,
    start: int,
    stop: int,
    out: NDArray[Any],
    /,
) -> list[int]:
    """Checks a run of ``rows`` x ``cols`` values, and decodes rows [start, stop) into float32 ``out``.

    Returns the places in the run of the chunks that are not lilcom, whose rows it leaves alone.
    """

def encode(
    values: NDArray[Any], itemsize: int, rows: int, cols: int, chunk_rows: int, tick_power: int, /
) -> tuple[bytearray, list[int]]:
    """Returns unsealed frames and their sizes. A chunk that lilcom cannot hold has size 0."""

def restart_table(stream: _Bytes, rows: int, cols: int, /) -> bytes:
    """The table for a lilcom stream. Empty if there is none to give, as for an invalid stream."""

def kernels() -> list[str]:
    """The kernels that this processor can run, fastest first."""

def use_kernel(name: str, /) -> None: ...
