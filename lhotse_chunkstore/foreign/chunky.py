"""``lilcom_chunky``: streams end to end in one file. A key is the first one's offset, and then each one's size."""

import os
from itertools import accumulate, pairwise
from typing import BinaryIO

from .base import Format, LilcomStreams
from .files import OpenFile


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


class LilcomChunky(Format):
    def open(self, path: str, key: str, open_file: OpenFile) -> LilcomStreams:
        file = open_file.get(path, lambda: open(path, "rb", buffering=0))  # noqa: SIM115
        numbers = [int(number) for number in key.split(",")]
        offsets = list(accumulate(numbers))
        size = os.fstat(file.fileno()).st_size
        if min(numbers) < 0 or offsets[-1] > size:
            raise EOFError(f"the file ends at byte {size}, and the array at byte {offsets[-1]}")
        return _Streams(file, offsets)
