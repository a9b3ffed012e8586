"""Opens the arrays of other backends, without Lhotse's caches, and without decoding lilcom."""

import contextlib
import io
import os
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from .. import storage_types
from ..archive.paths import is_remote
from ..archive.reading import StoredArray, checked_key, open_bounded
from ..codec.encoding import RowReader, rows_of
from ..codec.layout import Array
from ..storage.handles import PathSource
from .links import HDF5, stamp_links
from .locating import KALDI, file_of, kaldi_file
from .tasks import Wanted

_SMALL_FILE = 1 << 23


class Chunks(NamedTuple):
    """Lilcom chunks that split an array along axis 0."""

    number: int
    read: Callable[[int, int], list[bytes]]


class Values(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read_rows: RowReader
    source_bytes: int
    compressed: bool = False


def whole(array: Array) -> Values:
    return Values(array.dtype, array.shape, rows_of(array), array.nbytes)


class Sources(contextlib.ExitStack):
    """Holds one file open at a time. It lasts for one task, since HDF5's caches grow while a file is open."""

    def __init__(self, readers: dict[str, Any]) -> None:
        super().__init__()
        self._readers = readers
        self._path: str | None = None
        self._file: Any = None

    def open(self, wanted: Wanted) -> Chunks | Values | StoredArray:
        kind, path, key = wanted.storage_type, wanted.path, wanted.key
        if kind in storage_types.OURS:
            return open_bounded(PathSource(path), checked_key(path, key))
        if kind in ("lilcom_files", "lilcom_url"):
            return _one_chunk(_read_file(file_of(kind, path, key)))
        if kind == "numpy_files":
            return _numpy_file(file_of(kind, path, key))
        if kind == "lilcom_chunky":
            return self._chunky(path, key)
        if kind in HDF5:
            return self._hdf5(kind, path, key)
        if kind == KALDI:
            return _kaldi(wanted.location or path)
        return whole(np.asarray(self._readers[kind](path).read(key)))

    def links(self, wanted: Wanted) -> str | None:
        """Ask before reading the array, so that a change meanwhile is seen next time."""
        if wanted.storage_type not in HDF5:
            return ""
        return stamp_links(self._hdf5_file(wanted.path), wanted.key, wanted.storage_type != "numpy_hdf5")

    def _held(self, path: str, opener: Callable[[], Any]) -> Any:
        if path != self._path:
            self._path = None
            self.close()
            self._file, self._path = self.enter_context(opener()), path
        return self._file

    def _chunky(self, path: str, key: str) -> Chunks:
        file = self._held(path, lambda: open(path, "rb", buffering=0))  # noqa: SIM115
        numbers = [int(number) for number in key.split(",")]
        offsets, size = list(accumulate(numbers)), os.fstat(file.fileno()).st_size
        if min(numbers) < 0 or offsets[-1] > size:
            raise EOFError(f"the file ends at byte {size}, and the array at byte {offsets[-1]}")

        def read(first: int, end: int) -> list[bytes]:
            return [os.pread(file.fileno(), high - low, low) for low, high in pairwise(offsets[first : end + 1])]

        return Chunks(len(offsets) - 1, read)

    def _hdf5_file(self, path: str) -> Any:
        import h5py

        return self._held(path, lambda: h5py.File(path, "r"))

    def _hdf5(self, kind: str, path: str, key: str) -> Chunks | Values:
        file = self._hdf5_file(path)
        if kind == "lilcom_hdf5":
            return _one_chunk(_opaque_bytes(file, key))
        dataset = file[key]
        if kind == "numpy_hdf5":
            if dataset.nbytes <= _SMALL_FILE:
                return whole(np.asarray(dataset[()]))
            return Values(dataset.dtype, dataset.shape, lambda start, stop: dataset[start:stop], dataset.nbytes)
        count = len(dataset)
        rows = dataset[()] if count <= 256 else dataset  # each request to h5py is slow
        return Chunks(count, lambda first, end: [row.tobytes() for row in rows[first:end]])


def _one_chunk(chunk: bytes) -> Chunks:
    return Chunks(1, lambda first, end: [chunk])


def _opaque_bytes(file: Any, key: str) -> bytes:
    """``file[key][()].tobytes()``, which takes as long as decoding the bytes does."""
    from h5py import h5d, h5s, h5t

    dataset = h5d.open(file.id, key.encode())
    kind = dataset.get_type()
    if kind.get_class() != h5t.OPAQUE or dataset.get_space().get_simple_extent_npoints() != 1:
        return bytes(file[key][()].tobytes())
    data = np.empty((), f"V{kind.get_size()}")
    dataset.read(h5s.ALL, h5s.ALL, data, kind)
    return data.tobytes()


def _read_file(path: str) -> bytes:
    opener: Any = open
    if is_remote(path):
        from lhotse.serialization import open_best as opener  # type: ignore[no-redef]
    with opener(path, "rb") as file:
        return bytes(file.read())


def _numpy_file(path: str) -> Values:
    if is_remote(path):
        return whole(np.load(io.BytesIO(_read_file(path))))
    size = os.path.getsize(path)
    if size <= _SMALL_FILE:
        return whole(np.load(path))
    mapped = np.load(path, mmap_mode="r")
    # Mapped anew for each block, or every page that was read would stay resident.
    return Values(mapped.dtype, mapped.shape, lambda a, b: np.array(np.load(path, mmap_mode="r")[a:b]), size)


def _kaldi(location: str) -> Values:
    try:
        import kaldi_native_io
    except ImportError:
        raise ImportError("Kaldi archives need `pip install kaldi_native_io`") from None
    matrix = kaldi_native_io.FloatMatrix.read(location)
    values = whole(np.array(matrix.numpy()))
    path, offset = kaldi_file(location)
    if os.path.isfile(path):
        with open(path, "rb") as file:
            form = os.pread(file.fileno(), 5, offset)
        if form.startswith(b"\0BCM"):
            return values._replace(source_bytes=values.source_bytes // (2 if form[4:] == b"2" else 4), compressed=True)
    return values
