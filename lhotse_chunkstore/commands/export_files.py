"""Writes the files of Lhotse's backends, as its writers would, but a part of an array at a time."""

import contextlib
import io
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from ..backends.hdf5 import CHUNK_ROWS_KEY
from ..backends.single_files import npy_header
from ..codec.layout import divide_up

#: Lhotse's default for ``chunked_lilcom_hdf5``.
HDF5_CHUNK_ROWS = 100


class Payload(NamedTuple):
    """An array on its way out. Its source is read as ``parts`` are taken, which may raise."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    #: Lilcom streams, or else the bytes of whole rows.
    parts: Iterator[bytes]


class Output(ABC):
    """A new file or folder, which takes any number of arrays."""

    #: Of its name.
    suffix = ""

    @abstractmethod
    def __init__(self, path: str) -> None: ...

    @abstractmethod
    def write(self, name: str, payload: Payload) -> str:
        """Returns what tells a reader where the array is. If the payload raises, nothing of it stays."""

    @abstractmethod
    def close(self) -> None:
        """Makes it durable."""

    @staticmethod
    def path_and_key(path: str, place: str) -> tuple[str, str]:
        """For a manifest, from what ``write`` returned."""
        return path, place


class _Folder(Output):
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
            _sync(os.path.join(self._path, name))


class LilcomFiles(_Folder):
    def write(self, name: str, payload: Payload) -> str:
        return self._write_file(f"{name}.llc", b"", payload.parts)


class NumpyFiles(_Folder):
    def write(self, name: str, payload: Payload) -> str:
        return self._write_file(f"{name}.npy", npy_header(payload.dtype, payload.shape), payload.parts)


class _FlatFile(Output):
    def __init__(self, path: str) -> None:
        self._file = open(path, "xb")  # noqa: SIM115

    @contextlib.contextmanager
    def _appending(self) -> Iterator[IO[bytes]]:
        start = self._file.tell()
        try:
            yield self._file
        except Exception:
            self._file.seek(start)
            self._file.truncate()
            raise

    def close(self) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())


class LilcomChunky(_FlatFile):
    suffix = ".lca"

    def write(self, name: str, payload: Payload) -> str:
        with self._appending() as file:
            return ",".join(map(str, [file.tell(), *map(file.write, payload.parts)]))


class KaldiArk(_FlatFile):
    """Uncompressed matrices of float32. A manifest names each by its location, as after ``lhotse kaldi import``."""

    suffix = ".ark"

    def write(self, name: str, payload: Payload) -> str:
        rows, columns = payload.shape
        with self._appending() as file:
            file.write(f"{name} ".encode())
            offset = file.tell()
            file.write(b"\0BFM " + struct.pack("<bibi", 4, rows, 4, columns))  # each number follows its size
            file.writelines(payload.parts)
        return f"{offset} {name}"

    @staticmethod
    def path_and_key(path: str, place: str) -> tuple[str, str]:
        offset, name = place.split(" ", 1)
        return f"{path}:{offset}", name


class _FileUnderHdf5(io.FileIO):
    """Keeps a failure from HDF5, which would meet it in a destructor, lose it, and go on with a broken file."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._keeping_failure():
            while rest:
                rest = rest[super().write(rest) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._keeping_failure():
            super().truncate(size)
        return size or 0

    @contextlib.contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error


class _Hdf5(Output):
    suffix = ".h5"

    def __init__(self, path: str) -> None:
        import h5py

        self._bytes = _FileUnderHdf5(path, "x+")
        self._file = h5py.File(self._bytes, "w")

    def write(self, name: str, payload: Payload) -> str:
        try:
            self._fill(name, payload)
        except Exception:
            if name in self._file:
                del self._file[name]
            raise
        if self._bytes.failure:
            raise self._bytes.failure
        return name

    @abstractmethod
    def _fill(self, name: str, payload: Payload) -> None: ...

    def close(self) -> None:
        with self._bytes:
            self._file.close()
            if self._bytes.failure:
                raise self._bytes.failure
            os.fsync(self._bytes.fileno())


class LilcomHdf5(_Hdf5):
    def _fill(self, name: str, payload: Payload) -> None:
        (stream,) = payload.parts
        self._file.create_dataset(name, data=np.void(stream))


class ChunkedLilcomHdf5(_Hdf5):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._file.create_dataset(CHUNK_ROWS_KEY, data=HDF5_CHUNK_ROWS)

    def _fill(self, name: str, payload: Payload) -> None:
        import h5py

        count = divide_up(payload.shape[0], HDF5_CHUNK_ROWS)
        dataset = self._file.create_dataset(name, (count,), h5py.vlen_dtype(np.dtype(np.uint8)))
        for number, stream in enumerate(payload.parts):
            dataset[number] = np.frombuffer(stream, np.uint8)


class NumpyHdf5(_Hdf5):
    def _fill(self, name: str, payload: Payload) -> None:
        dataset, start = self._file.create_dataset(name, payload.shape, payload.dtype), 0
        for part in payload.parts:
            block = np.frombuffer(part, payload.dtype).reshape(-1, *payload.shape[1:])
            dataset[slice(start, start + len(block)) if payload.shape else ()] = block if payload.shape else block[0]
            start += len(block)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
