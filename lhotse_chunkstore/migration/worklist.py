"""One run's arrays, each once, in a scratch database so that memory stays flat."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from .journal import connect

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE arrays (
    id INTEGER PRIMARY KEY, source INTEGER, key TEXT, location TEXT, stamp TEXT, size INTEGER, line INTEGER,
    label TEXT, pending INTEGER, problem TEXT, UNIQUE (source, key));
CREATE INDEX by_source ON arrays (source) WHERE pending;
CREATE TABLE script (source INTEGER, key TEXT, location TEXT, PRIMARY KEY (source, key)) WITHOUT ROWID;
CREATE TABLE seen (name TEXT PRIMARY KEY) WITHOUT ROWID;
"""


class Listed(NamedTuple):
    id: int | None
    source: int
    key: str
    location: str
    stamp: str
    #: In values, by the manifest.
    size: int
    #: Where the manifest first refers to it.
    line: int
    label: str
    pending: bool
    problem: str


class WorkList:
    def __init__(self, path: str) -> None:
        self._path = path
        self._remove()
        self._db = connect(path)
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()
        self._remove()

    def _remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._path)

    def add(self, array: Listed) -> None:
        self._db.execute("INSERT INTO arrays VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", array)

    def find(self, source: int, key: str) -> Listed | None:
        row = self._db.execute("SELECT * FROM arrays WHERE source = ? AND key = ?", (source, key)).fetchone()
        return Listed(*row) if row else None

    def get(self, array: int) -> Listed:
        return Listed(*self._db.execute("SELECT * FROM arrays WHERE id = ?", (array,)).fetchone())

    def set_problem(self, array: int, problem: str) -> None:
        self._db.execute("UPDATE arrays SET problem = ? WHERE id = ?", (storable(problem), array))

    def pending(self) -> Iterator[Listed]:
        """Source by source, and within one in the manifest's order."""
        return map(Listed._make, self._db.execute("SELECT * FROM arrays WHERE pending ORDER BY source, id"))

    def first_sight(self, name: str) -> bool:
        return self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (name,)).rowcount == 1

    def script_location(self, source: int, path: str, key: str) -> str | None:
        """Where a Kaldi script file says that ``key`` is. The file is read once, into the database."""
        if self.first_sight(f"script {source}"):
            with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as lines:
                fields = (line.strip().split(maxsplit=1) for line in lines)
                rows = ((source, *each) for each in fields if len(each) == 2)
                self._db.executemany("INSERT OR IGNORE INTO script VALUES (?, ?, ?)", rows)
        row = self._db.execute("SELECT location FROM script WHERE source = ? AND key = ?", (source, key)).fetchone()
        return row[0] if row else None


def storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
