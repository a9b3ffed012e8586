"""What every backend's format can do, and the two forms in which it gives an array."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..archive.reader import StoredArray
from ..codec.chunks import Bytes
from ..codec.encoding import RowReader, rows_of
from ..codec.layout import Array
from ..storage.fetch import Request
from ..storage.locations import locate
from .files import FileState, Links, LookAt, OpenFile, file_on_disk

#: An array of up to this many bytes is read in one go, which is faster, and a larger one a block at a time.
SMALL_ARRAY = 1 << 23


class LilcomStreams(Protocol):
    """An array as lilcom streams that split it along axis 0."""

    def __len__(self) -> int: ...

    def read(self, first: int, end: int) -> list[bytes]: ...

    def size(self) -> int:
        """Of all the streams, in bytes."""


class HeldStreams:
    """``LilcomStreams`` that are in memory."""

    def __init__(self, streams: list[bytes]) -> None:
        self._streams = streams

    def __len__(self) -> int:
        return len(self._streams)

    def read(self, first: int, end: int) -> list[bytes]:
        return self._streams[first:end]

    def size(self) -> int:
        return sum(map(len, self._streams))


class Values(NamedTuple):
    """An array as plain values."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read_rows: RowReader
    #: The bytes that it takes in its file.
    size: int
    #: Whether the file holds it in fewer bits than its dtype has.
    compressed: bool = False

    @classmethod
    def of(cls, array: Array) -> "Values":
        return cls(array.dtype, array.shape, rows_of(array), array.nbytes)


class Format(ABC):
    """How one backend keeps arrays. ``path`` and ``key`` are a manifest's. It can be pickled for a worker."""

    #: Whether one file holds many arrays.
    shares_files = True

    @abstractmethod
    def open(self, path: str, key: str, open_file: OpenFile) -> LilcomStreams | Values | StoredArray:
        """The result can be read until ``open_file`` moves on. A failure is any exception of the backend's library."""

    def file_of(self, path: str, key: str) -> str:
        return path

    def name_in(self, key: str) -> str:
        """What to call the array."""
        return key

    def chunk_rows(self, path: str, key: str, open_file: OpenFile) -> int | None:
        """An exact copy of a part starts and stops at multiples of so many rows. None if it must be of the whole."""
        return 1

    def canonical_path(self, path: str) -> str:
        """One spelling for each path, which also works from a worker's directory."""
        return locate(path).canonical()

    def state(self, path: str, key: str, look_at: LookAt) -> FileState:
        if not is_lookable(path):
            return FileState()
        return look_at(file_on_disk(self.file_of(path, key)))._replace(shared=self.shares_files)

    def links(self, path: str, key: str, open_file: OpenFile) -> Links:
        """Ask before reading the array, so that a change meanwhile is seen next time."""
        return {}

    def find_reader(self) -> None:  # noqa: B027
        """Call it before ``open`` and before pickling. It raises if this process cannot read the format."""


class WindowStreams(NamedTuple):
    """The streams that hold some rows of an array."""

    streams: Sequence[Bytes]
    #: The rows of the first that come before those.
    skipped: int
    #: The rows of the array before the first stream, and the streams after the last.
    rows_before: int = 0
    streams_after: int = 0


#: As a ``Fetching``, with a result.
FetchingStreams = Generator[Request, bytes, WindowStreams]


class LilcomFormat(Format):
    """A backend that keeps lilcom streams, which a batch can read in place."""

    #: Whether any row costs the reading of the whole array.
    is_one_stream = False

    def chunk_rows(self, path: str, key: str, open_file: OpenFile) -> int | None:
        return None

    @abstractmethod
    def fetch_window(self, path: str, key: str, start: int, stop: int) -> FetchingStreams:
        """Fetches the streams that Lhotse would decode for rows [start, stop). Either may lie past the end."""


def streams_of_window(start: int, stop: int, chunk_rows: int) -> slice:
    return slice(start // chunk_rows, -(-stop // chunk_rows))


def is_command(path: str) -> bool:
    """In Kaldi's notation, as in ``gunzip -c feats.ark.gz |``."""
    return path.rstrip().endswith("|")


def is_lookable(path: str) -> bool:
    """Whether the operating system can say if it has changed."""
    return locate(path).mounted_path is not None and not is_command(path)
