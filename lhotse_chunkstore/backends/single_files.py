"""The backends with a file for each array. A path is a folder or a URL, and a key is a name in it."""

import io
import os
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..codec.layout import Array
from ..codec.table import LOSSLESS
from ..failures import raise_unless_about_the_data
from ..storage.locations import locate
from .arrays import SMALL_ARRAY, OpenArray, PlainArray
from .base import ArrayReader, Backend, SourceArray
from .file_state import file_on_disk
from .lilcom_array import LilcomStreams
from .lilcom_backend import FetchingStreams, LilcomBackend
from .lilcom_windows import WindowStreams
from .outputs import OutputFile


class _OutputFolder(OutputFile):
    def __init__(self, path: str) -> None:
        self._path = path
        os.mkdir(path)

    def _write_file(self, name: str, header: bytes, parts: Iterable[bytes]) -> str:
        path = os.path.join(self._path, name)
        with open(path, "xb") as file:
            try:
                file.write(header)
                file.writelines(parts)
            except Exception:
                os.remove(path)
                raise
        return name

    def close(self) -> None:
        for name in [*os.listdir(self._path), "."]:
            descriptor = os.open(os.path.join(self._path, name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class _LilcomFolder(_OutputFolder):
    def write(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> str:
        return self._write_file(f"{name}.llc", b"", parts)


class _NumpyFolder(_OutputFolder):
    def write(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> str:
        return self._write_file(f"{name}.npy", npy_header(array.dtype, array.shape), parts)


class _SingleFiles(Backend):
    is_lhotses = True
    shares_files = False

    def file_of(self, path: str, key: str) -> str:
        return f"{path.rstrip('/')}/{key.removeprefix('/')}"

    def name_in(self, key: str) -> str:
        return key.partition("?")[0]  # at a URL, the rest may be a signature


class LilcomFiles(_SingleFiles, LilcomBackend):
    """``lilcom_files`` and ``lilcom_url``: a file is one stream."""

    output = _LilcomFolder

    def streams(self, path: str, key: str, reader: ArrayReader) -> LilcomStreams:
        return LilcomStreams([_read_whole(self.file_of(path, key))])

    def fetch_window(self, path: str, key: str, start: int, stop: int) -> FetchingStreams:
        streams: list[bytes] = []
        yield lambda: streams.append(_read_whole(self.file_of(path, key)))
        return WindowStreams(streams, start)


class NumpyFiles(_SingleFiles):
    """``numpy_files``: a file is a ``.npy``. It holds any array, so it is the last stand-in of every export."""

    opens_on_threads = True
    output = _NumpyFolder

    def open(self, source: SourceArray, reader: ArrayReader) -> PlainArray:
        file = source.file
        if locate(file).mounted_path != file or file_on_disk(file) != file:
            return PlainArray.of(np.load(io.BytesIO(_read_whole(file))))
        size = os.path.getsize(file)
        if not size:  # NumPy 1.23 would take it for a pickle
            raise EOFError("the file is empty")
        if size <= SMALL_ARRAY:
            return PlainArray.of(np.load(file))

        def read_rows(start: int, stop: int) -> Array:
            # It is mapped anew for each block, or every page that was read would stay resident.
            return np.array(np.load(file, mmap_mode="r")[start:stop])

        mapped = np.load(file, mmap_mode="r")
        return PlainArray(mapped.dtype, mapped.shape, read_rows, size)

    def precision(self, path: str, key: str) -> tuple[str, None]:
        return LOSSLESS.name, None


def npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Returns the start of a ``.npy`` file, which the bytes of the values complete."""
    header = io.BytesIO()
    npy: Any = np.lib.format
    npy.write_array_header_1_0(header, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    return header.getvalue()


def _read_whole(file: str) -> bytes:
    """Returns the bytes of a local file, a member of a tar file, or a URL."""
    mounted_path = locate(file).mounted_path
    if mounted_path is None:
        return _read_url(file)
    if (tar := file_on_disk(mounted_path)) != mounted_path:
        return _read_member(tar, mounted_path.removeprefix(tar).lstrip("/"))
    with open(mounted_path, "rb") as stream:
        return stream.read()


def _read_url(url: str) -> bytes:
    """Reads it through Lhotse, whose settings and credentials wrote it."""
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
