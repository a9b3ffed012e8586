"""The half of a backend that ``export`` uses: how an array becomes bytes, and the new file that takes them."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO

from .arrays import OpenArray


class CannotEncode(Exception):
    """An ``Encoding`` does not suit its array, as has shown only while its parts were taken."""


class Encoding:
    """One way to turn an array into the bytes that a backend stores. This one gives the plain values."""

    #: The most that it has moved a value by, in the parts taken so far.
    error = 0.0

    def __init__(self, array: OpenArray) -> None:
        self.array = array

    def description(self) -> bytes:
        """Returns what the parts do not say of themselves. It goes into the array's digest, and not into the file."""
        return f"{self.array.dtype.str} {tuple(self.array.shape)}".encode()

    def parts(self) -> Iterator[bytes]:
        """Yields the bytes of whole rows, in order, as it reads the array. A subclass may raise CannotEncode."""
        for block in self.array.blocks():
            yield block.tobytes()


class OutputFile(ABC):
    """A new file or folder that takes any number of arrays, as Lhotse's writer would, but a part at a time.

    It is written under a temporary name, and renamed after ``close``. So nothing in it may hold its own path.
    """

    #: The ending of its name.
    suffix = ""

    @abstractmethod
    def __init__(self, path: str) -> None:
        """Creates it."""

    @abstractmethod
    def write(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> str:
        """Adds an array under a name that is new in this file, and returns its *place* there.

        That is its key, unless ``path_and_key`` has to put a part of it, such as an offset, into the path.
        ``parts`` are those of the array's ``Encoding``. Taking one may raise, and then nothing of the array may stay.
        """

    @abstractmethod
    def close(self) -> None:
        """Makes it durable, and closes it."""

    @staticmethod
    def path_and_key(path: str, place: str) -> tuple[str, str]:
        """Returns a manifest's ``storage_path`` and ``storage_key``, given the file's path and an array's place."""
        return path, place


class FlatOutputFile(OutputFile):
    """An ``OutputFile`` that has its arrays end to end. A subclass needs only ``write``."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "xb")  # noqa: SIM115

    @contextlib.contextmanager
    def appending(self) -> Iterator[IO[bytes]]:
        """Gives the file, at its end. If the block raises, what it wrote is taken back."""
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
