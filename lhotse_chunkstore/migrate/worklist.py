"""One run's arrays, each once, and what became of them. It is private to the run, and on disk to keep memory flat."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from .journal import Copy, connect

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE sources (
    id INTEGER PRIMARY KEY, type TEXT, path TEXT, witness TEXT DEFAULT '', witness_values INTEGER DEFAULT -1,
    UNIQUE (type, path));
CREATE TABLE arrays (
    id INTEGER PRIMARY KEY, source INTEGER, key TEXT, location TEXT, stamp TEXT, size INTEGER, line INTEGER,
    label TEXT, descriptions TEXT, step INTEGER, source_problem TEXT, problem TEXT, copy TEXT, UNIQUE (source, key));
CREATE INDEX by_source ON arrays (step, source) WHERE step;
CREATE TABLE script (source INTEGER, key TEXT, location TEXT, PRIMARY KEY (source, key)) WITHOUT ROWID;
CREATE TABLE seen (name TEXT PRIMARY KEY) WITHOUT ROWID;
"""

#: What a worker does for an array. Copies come first, so that a job that keeps being killed still gets on.
NOTHING, COPY, CHECK = range(3)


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
    #: Digests of what the manifest says of it, with spaces between.
    descriptions: str
    step: int
    #: Why the source cannot be read, if it is gone and its copy stands in.
    source_problem: str
    #: Why it has no copy that can be used.
    problem: str
    #: What the journal offers, and after the array's task what the output refers to.
    copy: Copy | None


class WorkList:
    def __init__(self, folder: str) -> None:
        path = os.path.join(folder, f".migration.work-{secrets.token_hex(8)}")
        try:
            self._db = connect(path)
            self._db.executescript(_SCHEMA)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)  # it lasts while it is open, so even a killed run leaves nothing

    def close(self) -> None:
        self._db.close()

    def source_id(self, storage_type: str, path: str) -> int:
        row = self._db.execute("SELECT id FROM sources WHERE type = ? AND path = ?", (storage_type, path)).fetchone()
        if row:
            return int(row[0])
        return self._db.execute("INSERT INTO sources (type, path) VALUES (?, ?)", (storage_type, path)).lastrowid or 0

    def source(self, source: int) -> tuple[str, str, str]:
        """Its type, its path and its witness."""
        kind, path, witness = self._db.execute(
            "SELECT type, path, witness FROM sources WHERE id = ?", (source,)
        ).fetchone()
        return kind, path, witness

    def offer_witness(self, source: int, key: str, values: int) -> None:
        self._db.execute(
            "UPDATE sources SET witness = ?, witness_values = ? WHERE id = ? AND witness_values < ?",
            (key, values, source, values),
        )

    def add(self, array: Listed) -> None:
        self._db.execute(
            f"INSERT INTO arrays VALUES ({', '.join('?' * len(array))})", (*array[:-1], _packed(array.copy))
        )

    def update(self, array: Listed) -> None:
        """Stores the fields that can change after listing."""
        self._db.execute(
            "UPDATE arrays SET descriptions = ?, problem = ?, copy = ? WHERE id = ?",
            (array.descriptions, storable(array.problem), _packed(array.copy), array.id),
        )

    def find(self, source: int, key: str) -> Listed | None:
        row = self._db.execute("SELECT * FROM arrays WHERE source = ? AND key = ?", (source, key)).fetchone()
        return _listed(row) if row else None

    def get(self, array: int) -> Listed:
        return _listed(self._db.execute("SELECT * FROM arrays WHERE id = ?", (array,)).fetchone())

    def pending(self) -> Iterator[Listed]:
        """Step by step and source by source, and within one in the manifest's order."""
        query = "SELECT * FROM arrays WHERE step AND problem = '' ORDER BY step, source, id"
        return map(_listed, self._db.execute(query))

    def count_gone(self) -> int:
        """Arrays whose copies stand in for their sources."""
        return int(
            self._db.execute("SELECT count(*) FROM arrays WHERE source_problem != '' AND problem = ''").fetchone()[0]
        )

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


def _packed(copy: Copy | None) -> str | None:
    return json.dumps(copy) if copy else None


def _listed(row: tuple[Any, ...]) -> Listed:
    return Listed._make((*row[:-1], Copy(*json.loads(row[-1])) if row[-1] else None))


def storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
