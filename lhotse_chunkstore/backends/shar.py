"""TODO"""

import io
import os

import numpy as np

from .base import Format, HeldStreams, LilcomStreams, Values
from .files import OpenFile


class SharMembers(Format):
    """The path is a tar file, and a key ``OFFSET,SIZE,NAME``."""

    def open(self, path: str, key: str, open_file: OpenFile) -> LilcomStreams | Values:
        offset, size, name = key.split(",", 2)
        file = open_file.get(path, lambda: open(path, "rb"))  # noqa: SIM115
        file.seek(int(offset))
        data = file.read(int(size))
        return HeldStreams([data]) if name.endswith(".llc") else Values.of(np.load(io.BytesIO(data)))

    def chunk_rows(self, path: str, key: str, open_file: OpenFile) -> int | None:
        return None if key.endswith(".llc") else 1

    def name_in(self, key: str) -> str:
        return os.path.splitext(key.split(",", 2)[-1])[0]
