"""The members of Shar's tar files. ``manifests/shar.py`` gives cuts their references to these."""

import io
import os

import numpy as np

from .arrays import OpenArray, PlainArray
from .base import ArrayReader, Backend, SourceArray
from .lilcom_array import LilcomStreams
from .lilcom_backend import open_streams


class SharMembers(Backend):
    """A path is a tar file, and a key is ``OFFSET,SIZE,NAME``. A member is a lilcom stream or a ``.npy`` file."""

    may_hold_lilcom = True

    def open(self, source: SourceArray, reader: ArrayReader) -> OpenArray:
        def streams_at(key: str) -> LilcomStreams:
            return LilcomStreams([_read_member(source.path, key, reader)])

        if source.key.endswith(".llc"):
            return open_streams(source, reader, streams_at)
        return PlainArray.of(np.load(io.BytesIO(_read_member(source.path, source.key, reader))))

    def name_in(self, key: str) -> str:
        return os.path.splitext(key.split(",", 2)[-1])[0]

    def chunk_rows(self, path: str, key: str, reader: ArrayReader) -> int | None:
        return None if key.endswith(".llc") else 1


def _read_member(path: str, key: str, reader: ArrayReader) -> bytes:
    offset, size, _ = key.split(",", 2)
    file = reader.file(path, lambda: open(path, "rb"))  # noqa: SIM115
    file.seek(int(offset))
    return bytes(file.read(int(size)))
