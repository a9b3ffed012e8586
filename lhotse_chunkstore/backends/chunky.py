"""``lilcom_chunky``: streams end to end in one file. A key is the first one's offset, and then each one's size."""

import os
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import BinaryIO

from ..storage.fetch import FileRange
from .arrays import OpenArray
from .base import ArrayReader
from .lilcom_array import LilcomStreams
from .lilcom_backend import FetchingStreams, LilcomBackend, streams_of_window
from .lilcom_windows import WindowStreams
from .outputs import FlatOutputFile

#: The rows in each stream but the last. The file does not say.
CHUNK_ROWS = 500


class _ChunkyOutput(FlatOutputFile):
    suffix = ".lca"

    def write(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> str:
        with self.appending() as file:
            numbers = [file.tell()]
            numbers += [file.write(stream) for stream in parts]
        return ",".join(map(str, numbers))


class LilcomChunky(LilcomBackend):
    is_lhotses = True
    stream_rows = CHUNK_ROWS
    output = _ChunkyOutput

    def streams(self, path: str, key: str, reader: ArrayReader) -> LilcomStreams:
        file = reader.file(path, lambda: open(path, "rb", buffering=0))  # noqa: SIM115
        offsets = _offsets(key)
        size = os.fstat(file.fileno()).st_size
        if offsets[-1] > size:
            raise EOFError(f"the file ends at byte {size}, but the array runs to byte {offsets[-1]}")
        return _StreamsInFile(file, offsets)

    def fetch_window(self, path: str, key: str, start: int, stop: int) -> FetchingStreams:
        wanted = streams_of_window(start, stop, CHUNK_ROWS)
        every_offset = _offsets(key)
        offsets = every_offset[wanted.start : wanted.stop + 1]
        if len(offsets) < 2:
            return WindowStreams([], 0)
        first, end = offsets[0], offsets[-1]
        data = memoryview((yield FileRange(path, first, end - first)))
        if len(data) < end - first:
            raise EOFError(f"the file ends before byte {end}, where the array's rows do")
        streams = [data[low - first : high - first] for low, high in pairwise(offsets)]
        streams_after = max(0, len(every_offset) - 1 - wanted.stop)
        return WindowStreams(streams, start % CHUNK_ROWS, wanted.start * CHUNK_ROWS, streams_after)


class _StreamsInFile(LilcomStreams):
    def __init__(self, file: BinaryIO, offsets: list[int]) -> None:
        self._file = file
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, first: int, end: int) -> list[bytes]:
        ranges = pairwise(self._offsets[first : end + 1])
        return [os.pread(self._file.fileno(), stop - start, start) for start, stop in ranges]

    def size(self) -> int:
        return self._offsets[-1] - self._offsets[0]


def _offsets(key: str) -> list[int]:
    """Returns where each stream starts, and where the last ends."""
    numbers = list(map(int, key.split(",")))
    if min(numbers) < 0:
        raise ValueError(f"the key {key[:80]!r} has a negative number")
    return list(accumulate(numbers))
