"""The backends with a file for each array. The path is a folder or a URL, and the key a name in it."""

import io
import os
from typing import Any

import numpy as np

from ..codec.layout import Array
from ..storage.locations import locate
from .base import SMALL_ARRAY, FetchingStreams, Format, HeldStreams, LilcomFormat, LilcomStreams, Values, WindowStreams
from .files import OpenFile


class _SingleFiles(Format):
    shares_files = False

    def file_of(self, path: str, key: str) -> str:
        return f"{path.rstrip('/')}/{key.removeprefix('/')}"


class LilcomFiles(_SingleFiles, LilcomFormat):
    """``lilcom_files`` and ``lilcom_url``: a file is one stream."""

    is_one_stream = True

    def open(self, path: str, key: str, open_file: OpenFile) -> LilcomStreams:
        return HeldStreams([_read_whole(self.file_of(path, key))])

    def fetch_window(self, path: str, key: str, start: int, stop: int) -> FetchingStreams:
        streams: list[bytes] = []
        yield lambda: streams.append(_read_whole(self.file_of(path, key)))
        return WindowStreams(streams, start)


class NumpyFiles(_SingleFiles):
    def open(self, path: str, key: str, open_file: OpenFile) -> Values:
        file = self.file_of(path, key)
        if locate(file).mounted_path is None:
            return Values.of(np.load(io.BytesIO(_read_whole(file))))
        size = os.path.getsize(file)
        if size <= SMALL_ARRAY:
            return Values.of(np.load(file))

        def read_rows(start: int, stop: int) -> Array:
            # Mapped anew for each block, or every page that was read would stay resident.
            return np.array(np.load(file, mmap_mode="r")[start:stop])

        mapped = np.load(file, mmap_mode="r")
        return Values(mapped.dtype, mapped.shape, read_rows, size)


def npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """With the bytes of the values after it, it makes a ``.npy`` file."""
    header = io.BytesIO()
    npy: Any = np.lib.format
    npy.write_array_header_1_0(header, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    return header.getvalue()


def _read_whole(file: str) -> bytes:
    """A URL is opened by Lhotse, whose settings and credentials wrote it."""
    opener: Any = open
    mounted_path = locate(file).mounted_path
    if mounted_path is None:
        from lhotse.serialization import open_best as opener  # type: ignore[no-redef]
    with opener(mounted_path or file, "rb") as stream:
        return bytes(stream.read())
