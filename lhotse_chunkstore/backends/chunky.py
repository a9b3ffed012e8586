"""``lilcom_chunky``: streams end to end in one file. A key is the first one's offset, and then each one's size."""

import os
from itertools import accumulate, pairwise
from typing import BinaryIO

from ..storage.fetch import FileRange
from .base import FetchingStreams, LilcomFormat, LilcomStreams, WindowStreams, streams_of_window
from .files import OpenFile

#: The rows in each stream but the last. The file does not say.
CHUNK_ROWS = 500


class _Streams:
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


class LilcomChunky(LilcomFormat):
    def open(self, path: str, key: str, open_file: OpenFile) -> LilcomStreams:
        file = open_file.get(path, lambda: open(path, "rb", buffering=0))  # noqa: SIM115
        offsets = _offsets(key)
        size = os.fstat(file.fileno()).st_size
        if offsets[-1] > size:
            raise EOFError(f"the file ends at byte {size}, and the array at byte {offsets[-1]}")
        return _Streams(file, offsets)

    def chunk_rows(self, path: str, key: str, open_file: OpenFile) -> int:
        return CHUNK_ROWS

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
        after = max(0, len(every_offset) - 1 - wanted.stop)
        return WindowStreams(streams, start % CHUNK_ROWS, wanted.start * CHUNK_ROWS, after)


def _offsets(key: str) -> list[int]:
    """Where each stream starts, and where the last ends."""
    numbers = list(map(int, key.split(",")))
    if min(numbers) < 0:
        raise ValueError(f"the key {key[:80]!r} has a negative number")
    return list(accumulate(numbers))
