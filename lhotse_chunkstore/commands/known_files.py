"""The files that one run of a command has met, each of which has one number however it is spelt."""

import functools
import itertools
import sqlite3
from typing import NamedTuple

from ..jobs.databases import DiskDict
from ..storage.locations import locate

#: The number of paths whose answers are also kept in memory.
MOST_CACHED_PATHS = 4096


class KnownFile(NamedTuple):
    """A file that has been met."""

    #: A number that no other file has, which keeps the rows about its arrays short.
    number: int
    #: Its path, as it was first spelt.
    path: str


class KnownFiles:
    """The list of those files. It is on disk, since a corpus can have a file for each cut."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._files: DiskDict[KnownFile] = DiskDict(database)
        self._numbers = itertools.count()
        #: The function that returns the archive at a path.
        self.archive = functools.lru_cache(MOST_CACHED_PATHS)(self._archive)

    def file(self, identity: object, path: str) -> KnownFile:
        """Returns the file that ``identity`` names. If it is new, it is known by ``path`` from now on."""
        known = self._files.get(identity)
        if known is None:
            known = self._files[identity] = KnownFile(next(self._numbers), path)
        return known

    def _archive(self, path: str) -> KnownFile:
        return self.file(locate(path).canonical(), path)
