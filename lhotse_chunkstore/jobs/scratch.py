"""Somewhere for a command to keep what grows with the dataset.

A fair sample of a stream, in bounded memory.
"""

import contextlib
import random
import sqlite3
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from ..errors import ChunkStoreError


@contextlib.contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """Beyond a few megabytes it is an unnamed file in SQLite's temporary folder."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.OperationalError as error:
        raise ChunkStoreError(
            f"Cannot keep a temporary list: {error}. Set TMPDIR to a folder with free space."
        ) from error


def as_blob(text: str) -> bytes:
    """SQLite's text must be valid Unicode, and a file's name need not be."""
    return text.encode(errors="surrogatepass")


def from_blob(blob: bytes) -> str:
    return blob.decode(errors="surrogatepass")


_T = TypeVar("_T")


class Sample(Generic[_T]):
    """The same stream gives the same sample."""

    def __init__(self, size: int) -> None:
        self.members: list[_T] = []
        self.offered = 0
        self._size = size
        self._random = random.Random(0)

    def offer(self, make: Callable[[], _T]) -> None:
        """``make`` is called only for one that is taken."""
        self.offered += 1
        if len(self.members) < self._size:
            self.members.append(make())
        elif (place := self._random.randrange(self.offered)) < self._size:
            self.members[place] = make()
