"""The three HDF5 backends. A key is a dataset's name."""

from typing import Any

import numpy as np

from ..codec.layout import Array
from .base import (
    SMALL_ARRAY,
    FetchingStreams,
    Format,
    HeldStreams,
    LilcomFormat,
    LilcomStreams,
    Values,
    WindowStreams,
    streams_of_window,
)
from .files import Links, OpenFile
from .hdf5_links import stamp_links
from .hdf5_pool import pooled_hdf5

#: Each request to h5py is slow, so this many streams, four minutes of speech, are fetched in one.
_FEW_STREAMS = 256
#: The dataset in which ``chunked_lilcom_hdf5`` keeps the rows of each stream but the last.
CHUNK_ROWS_KEY = "__LHOTSE_INTERNAL_CHUNK_SIZE__"


class _Hdf5(Format):
    #: Whether its datasets can be virtual, or keep their values in raw files. Those of bytes never do.
    _may_be_virtual = False

    def links(self, path: str, key: str, open_file: OpenFile) -> Links:
        return stamp_links(_open(path, open_file), key, self._may_be_virtual)


class LilcomHdf5(_Hdf5, LilcomFormat):
    """A dataset is one stream."""

    is_one_stream = True

    def open(self, path: str, key: str, open_file: OpenFile) -> LilcomStreams:
        return HeldStreams([_opaque_bytes(_open(path, open_file), key)])

    def fetch_window(self, path: str, key: str, start: int, stop: int) -> FetchingStreams:
        yield from ()  # h5py makes one read at a time, so it has no requests to share
        with pooled_hdf5(path) as file:
            return WindowStreams([_opaque_bytes(file, key)], start)


class ChunkedLilcomHdf5(_Hdf5, LilcomFormat):
    """A dataset has a stream in each row."""

    def open(self, path: str, key: str, open_file: OpenFile) -> LilcomStreams:
        dataset = _open(path, open_file)[key]
        if len(dataset) <= _FEW_STREAMS:
            return HeldStreams([row.tobytes() for row in dataset[()]])
        return _DatasetStreams(dataset)

    def chunk_rows(self, path: str, key: str, open_file: OpenFile) -> int:
        return int(_open(path, open_file)[CHUNK_ROWS_KEY][()])

    def fetch_window(self, path: str, key: str, start: int, stop: int) -> FetchingStreams:
        yield from ()
        with pooled_hdf5(path) as file:
            chunk_rows = int(file[CHUNK_ROWS_KEY][()])
            dataset, wanted = file[key], streams_of_window(start, stop, chunk_rows)
            rows, after = dataset[wanted], max(0, len(dataset) - wanted.stop)
        return WindowStreams([row.tobytes() for row in rows], start % chunk_rows, wanted.start * chunk_rows, after)


class NumpyHdf5(_Hdf5):
    _may_be_virtual = True

    def open(self, path: str, key: str, open_file: OpenFile) -> Values:
        dataset = _open(path, open_file)[key]
        if dataset.nbytes <= SMALL_ARRAY:
            return Values.of(np.asarray(dataset[()]))
        return Values(dataset.dtype, dataset.shape, lambda start, stop: dataset[start:stop], dataset.nbytes)


def read_rows(path: str, key: str, start: int, stop: int) -> tuple[Array, int]:
    """Returns some rows of a ``numpy_hdf5`` array, through the pool, and how many it has."""
    with pooled_hdf5(path) as file:
        dataset = file[key]
        return np.asarray(dataset[start:stop]), len(dataset)


class _DatasetStreams:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        #: HDF5 gives a row's size only with the row. -1 stands for one that has not been read.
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


def _open(path: str, open_file: OpenFile) -> Any:
    import h5py

    return open_file.get(path, lambda: h5py.File(path, "r"))


def _opaque_bytes(file: Any, key: str) -> bytes:
    """``file[key][()].tobytes()``, which takes as long as decoding the bytes does."""
    from h5py import h5d, h5s, h5t

    dataset = h5d.open(file.id, key.encode())
    datatype = dataset.get_type()
    if datatype.get_class() != h5t.OPAQUE or dataset.get_space().get_simple_extent_npoints() != 1:
        return bytes(file[key][()].tobytes())
    data = np.empty((), f"V{datatype.get_size()}")
    dataset.read(h5s.ALL, h5s.ALL, data, datatype)
    return data.tobytes()
