"""The backends with a file for each array. The path is a folder or a URL, and the key a name in it."""

import io
import os
import tarfile
from typing import Any

import numpy as np

from ..codec.layout import Array
from ..failures import raise_unless_about_the_data
from ..storage.locations import locate
from .base import SMALL_ARRAY, FetchingStreams, Format, HeldStreams, LilcomFormat, LilcomStreams, Values, WindowStreams
from .files import OpenFile, file_on_disk


class _SingleFiles(Format):
    shares_files = False

    def file_of(self, path: str, key: str) -> str:
        return f"{path.rstrip('/')}/{key.removeprefix('/')}"

    def name_in(self, key: str) -> str:
        return key.partition("?")[0]  # at a URL, the rest may be a signature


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
        if locate(file).mounted_path != file or file_on_disk(file) != file:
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
    mounted_path = locate(file).mounted_path
    if mounted_path is None:
        return _read_url(file)
    if (tar := file_on_disk(mounted_path)) != mounted_path:
        return _read_member(tar, mounted_path.removeprefix(tar).lstrip("/"))
    with open(mounted_path, "rb") as stream:
        return stream.read()


def _read_url(url: str) -> bytes:
    """It is opened by Lhotse, whose settings and credentials wrote it."""
    from lhotse.serialization import open_best

    try:
        with open_best(url, "rb") as stream:
            return bytes(stream.read())
    except ValueError as error:
        raise_unless_about_the_data(error)
        raise (error.__context__ or error) from None  # Lhotse puts a ValueError in the place of any failure to open


def _read_member(path: str, name: str) -> bytes:
    with tarfile.open(path) as tar:
        member = next((tar.extractfile(each) for each in tar if each.name == name), None)
        if member is None:
            raise KeyError(f"{path} has no file {name!r}")
        return member.read()
