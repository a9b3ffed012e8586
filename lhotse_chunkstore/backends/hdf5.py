"""The three HDF5 backends. A key is a dataset's name.

HDF5's caches grow for as long as a file is open. So a batch reads through the process's bounded pool, which opens a
file again after some reads, and an ``ArrayReader`` does the same for a command.
"""

import contextlib
import io
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from ..codec.layout import DTYPES, Array, divide_up
from ..codec.table import LOSSLESS
from ..storage.pool import POOL, Handle
from .arrays import SMALL_ARRAY, OpenArray, PlainArray
from .base import ArrayReader, Backend, SourceArray, Window, WindowRead
from .file_state import Links, look_at
from .lilcom_array import LilcomStreams
from .lilcom_backend import FetchingStreams, LilcomBackend, streams_of_window
from .lilcom_windows import WindowStreams
from .outputs import Encoding, OutputFile

#: The dataset in which ``chunked_lilcom_hdf5`` keeps the rows of each stream but the last.
CHUNK_ROWS_KEY = "__LHOTSE_INTERNAL_CHUNK_SIZE__"
#: Lhotse's default for those rows.
_USUAL_CHUNK_ROWS = 100
#: The streams that are fetched in one request, since each request to h5py is slow. They hold four minutes of speech.
_FEW_STREAMS = 256
#: The reads after which a pooled file is closed. HDF5 keeps some kilobytes for each dataset that it has served.
_READS_PER_OPENING = 64
#: The bytes of keys that one read pays for. A file loads all its keys at its first read, so one with many gets more.
_OPENING_BYTES_PER_READ = 4096
#: The most files that a dataset's links are followed to. With more it is read again in every run.
_MOST_LINKED_FILES = 16


# Writing


class _FileUnderHdf5(io.FileIO):
    """A file that keeps its failures from HDF5, which would meet one in a destructor, lose it, and go on."""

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


class _Hdf5Output(OutputFile):
    suffix = ".h5"

    def __init__(self, path: str) -> None:
        import h5py

        self._bytes = _FileUnderHdf5(path, "x+")
        self._file = h5py.File(self._bytes, "w")

    def write(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> str:
        try:
            self._fill(name, array, parts)
        except Exception:
            if name in self._file:
                del self._file[name]
            raise
        if self._bytes.failure:
            raise self._bytes.failure
        return name

    @abstractmethod
    def _fill(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> None:
        """Creates the array's dataset, and fills it."""

    def close(self) -> None:
        with self._bytes:
            self._file.close()
            if self._bytes.failure:
                raise self._bytes.failure
            os.fsync(self._bytes.fileno())


class _LilcomOutput(_Hdf5Output):
    def _fill(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> None:
        (stream,) = parts
        self._file.create_dataset(name, data=np.void(stream))


class _ChunkedLilcomOutput(_Hdf5Output):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._file.create_dataset(CHUNK_ROWS_KEY, data=_USUAL_CHUNK_ROWS)

    def _fill(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> None:
        import h5py

        count = divide_up(array.shape[0], _USUAL_CHUNK_ROWS)
        dataset = self._file.create_dataset(name, (count,), h5py.vlen_dtype(np.dtype(np.uint8)))
        for number, stream in enumerate(parts):
            dataset[number] = np.frombuffer(stream, np.uint8)


class _NumpyOutput(_Hdf5Output):
    def _fill(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> None:
        dataset, start = self._file.create_dataset(name, array.shape, array.dtype), 0
        for part in parts:
            block = np.frombuffer(part, array.dtype).reshape(-1, *array.shape[1:])
            if array.shape:
                dataset[start : start + len(block)] = block
            else:
                dataset[()] = block[0]
            start += len(block)


# The backends


class _Hdf5(Backend):
    is_lhotses = True
    #: Whether its datasets can be virtual, or keep their values in raw files. Those of bytes never do.
    _may_be_virtual = False

    def links(self, path: str, key: str, reader: ArrayReader) -> Links:
        return _stamp_links(_open(path, reader), key, self._may_be_virtual)


class LilcomHdf5(_Hdf5, LilcomBackend):
    """``lilcom_hdf5``: a dataset is one stream."""

    output = _LilcomOutput
    stand_in = "numpy_hdf5"

    def streams(self, path: str, key: str, reader: ArrayReader) -> LilcomStreams:
        return LilcomStreams([_opaque_bytes(_open(path, reader), key)])

    def fetch_window(self, path: str, key: str, start: int, stop: int) -> FetchingStreams:
        yield from ()  # h5py makes one read at a time, so it has no requests to share
        with _pooled(path) as file:
            return WindowStreams([_opaque_bytes(file, key)], start)


class ChunkedLilcomHdf5(_Hdf5, LilcomBackend):
    """``chunked_lilcom_hdf5``: a dataset has a stream in each row."""

    stream_rows = _USUAL_CHUNK_ROWS
    output = _ChunkedLilcomOutput
    stand_in = "numpy_hdf5"

    def streams(self, path: str, key: str, reader: ArrayReader) -> LilcomStreams:
        dataset = _open(path, reader)[key]
        if len(dataset) <= _FEW_STREAMS:
            return LilcomStreams([row.tobytes() for row in dataset[()]])
        return _DatasetStreams(dataset)

    def chunk_rows(self, path: str, key: str, reader: ArrayReader) -> int:
        return int(_open(path, reader)[CHUNK_ROWS_KEY][()])

    def fetch_window(self, path: str, key: str, start: int, stop: int) -> FetchingStreams:
        yield from ()
        with _pooled(path) as file:
            chunk_rows = int(file[CHUNK_ROWS_KEY][()])
            dataset, wanted = file[key], streams_of_window(start, stop, chunk_rows)
            streams = [row.tobytes() for row in dataset[wanted]]
            streams_after = max(0, len(dataset) - wanted.stop)
        return WindowStreams(streams, start % chunk_rows, wanted.start * chunk_rows, streams_after)


class NumpyHdf5(_Hdf5):
    """``numpy_hdf5``: a dataset is the array itself."""

    _may_be_virtual = True
    reads_any_axis = True
    output = _NumpyOutput

    def open(self, source: SourceArray, reader: ArrayReader) -> PlainArray:
        dataset = _open(source.path, reader)[source.key]
        if dataset.nbytes <= SMALL_ARRAY:
            return PlainArray.of(np.asarray(dataset[()]))
        return PlainArray(dataset.dtype, dataset.shape, lambda start, stop: dataset[start:stop], dataset.nbytes)

    def precision(self, path: str, key: str) -> tuple[str, None]:
        return LOSSLESS.name, None

    def start_read(self, window: Window) -> WindowRead:
        return _DatasetRead(window)

    def encodings(
        self, array: OpenArray, tick_power: int | None, choose_tick: Callable[[], int | None]
    ) -> Iterator[Encoding]:
        if array.dtype.str in DTYPES:  # HDF5 takes no text or dates
            yield Encoding(array)


# Reading


class _DatasetRead(WindowRead):
    """Uses h5py's low-level calls, since making and slicing a ``Dataset`` takes longer than reading a small one."""

    def values(self) -> Array:
        from h5py import h5d, h5s

        window, axis = self.window, self.window.axis
        with _pooled(window.path) as file:
            dataset = h5d.open(file.id, window.key.encode())
            part = dataset.get_space()
            shape, dtype = list(part.shape), dataset.dtype
            if axis < len(shape):  # if not, it is a scalar, or its shape will show what is wrong
                self.stored_rows = shape[axis]
                rows, corner = range(shape[axis])[window.start : window.stop], [0] * len(shape)
                corner[axis], shape[axis] = rows.start, len(rows)
                part.select_hyperslab(tuple(corner), tuple(shape))
            out = window.out
            if list(out.shape) != shape or out.dtype != dtype or not out.flags.c_contiguous:
                out = np.empty(shape, dtype)
            if dataset.get_offset() is None:  # it may have parts that were never written, which HDF5 can pass over
                out[...] = 0
            dataset.read(h5s.create_simple(tuple(shape)), part, out)
        return out


class _DatasetStreams(LilcomStreams):
    """The streams of a dataset that is too long to hold."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        #: The size of each row, or -1 until it has been read. HDF5 gives a row's size only with the row.
        self._sizes = np.full(len(dataset), -1)

    def __len__(self) -> int:
        return len(self._sizes)

    def read(self, first: int, end: int) -> list[bytes]:
        streams = [row.tobytes() for row in self._dataset[first:end]]
        self._sizes[first:end] = [len(stream) for stream in streams]
        return streams

    def size(self) -> int:
        for first in range(0, len(self), _FEW_STREAMS):
            if self._sizes[first : first + _FEW_STREAMS].min() < 0:
                self.read(first, first + _FEW_STREAMS)
        return int(self._sizes.sum())


def _open(path: str, reader: ArrayReader) -> Any:
    import h5py

    return reader.file(path, lambda: h5py.File(path, "r"))


def _opaque_bytes(file: Any, key: str) -> bytes:
    """Returns ``file[key][()].tobytes()``, faster. That takes as long as decoding the bytes does."""
    from h5py import h5d, h5s, h5t

    dataset = h5d.open(file.id, key.encode())
    datatype = dataset.get_type()
    if datatype.get_class() != h5t.OPAQUE or dataset.get_space().get_simple_extent_npoints() != 1:
        return bytes(file[key][()].tobytes())
    data = np.empty((), f"V{datatype.get_size()}")
    dataset.read(h5s.ALL, h5s.ALL, data, datatype)
    return data.tobytes()


class _Hdf5Handle(Handle):
    def __init__(self, path: str, identity: object) -> None:
        import h5py

        self.file = h5py.File(path, "r")
        self.identity = identity
        self._reads_left: int | None = None

    def count_read(self) -> bool:
        """Counts a read that has ended, and returns whether the file has served enough."""
        if self._reads_left is None:
            _, _, cached_bytes, _ = self.file.id.get_mdc_size()
            self._reads_left = max(_READS_PER_OPENING, cached_bytes // _OPENING_BYTES_PER_READ)
        self._reads_left -= 1
        return self._reads_left <= 0

    def close(self) -> None:
        self.file.close()


@contextlib.contextmanager
def _pooled(path: str) -> Iterator[Any]:
    """Borrows the ``h5py.File`` for a ``with`` block."""
    name, status = f"HDF5 {path}", os.stat(path)
    # HDF5 would go on serving what it has cached of a file that was written again.
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    handle = POOL.borrow(name, identity)
    if not isinstance(handle, _Hdf5Handle):
        limit = POOL.make_room()
        handle = POOL.adopt(name, _Hdf5Handle(path, identity), limit)
    try:
        yield handle.file
        if handle.count_read():
            POOL.discard(name)
    except OSError:  # a stale NFS handle never recovers
        POOL.discard(name)
        raise
    finally:
        POOL.release(handle)


# Links: the other files that a dataset's values are in, which can change while the file that names them does not


def _stamp_links(file: Any, key: str, may_be_virtual: bool) -> Links:
    """Returns the stamps of the dataset's other files, or None when its links cannot be followed.

    Without ``may_be_virtual``, a plain link settles it, which saves opening the dataset.
    """
    from h5py import h5l

    try:
        if not may_be_virtual and "/" not in key and file.id.links.get_info(key.encode()).type == h5l.TYPE_HARD:
            return {}
        paths = list(islice(_files_behind(file, key), _MOST_LINKED_FILES + 1))
    except (OSError, KeyError, RuntimeError, ValueError):
        return None
    if len(paths) > _MOST_LINKED_FILES:
        return None
    stamps = {path: look_at(path).stamp for path in paths}
    return stamps if all(stamps.values()) else None


def _files_behind(node: Any, name: str) -> Iterator[str]:
    import h5py

    node = node.file if name.startswith("/") else node
    for part in filter(None, name.split("/")):
        link = node.get(part, getlink=True)
        if isinstance(link, h5py.SoftLink):
            yield from _files_behind(node, link.path)
        elif isinstance(link, h5py.ExternalLink):
            yield from _other_file(node.file, link.filename, link.path)
        node = node[part]
    if isinstance(node, h5py.Dataset):
        for source in node.virtual_sources() if node.is_virtual else ():
            yield from _other_file(node.file, source.file_name, source.dset_name)
        yield from (os.path.abspath(raw) for raw, _, _ in node.external or ())


def _other_file(parent: Any, filename: str, name: str) -> Iterator[str]:
    """Yields a linked file, and those behind it. HDF5 looks beside the parent, and then in the working directory."""
    import h5py

    if filename == ".":
        yield from _files_behind(parent, name)
        return
    beside = os.path.join(os.path.dirname(parent.filename), filename)
    path = os.path.abspath(beside if os.path.exists(beside) else filename)
    yield path
    with h5py.File(path, "r") as other:
        yield from _files_behind(other, name)
