"""One run's arrays, each once, and what became of them. It is private to the run, and on disk to keep memory flat."""

import contextlib
import functools
import json
import os
import pickle
import secrets
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from ..failures import Problem
from ..manifests.references import Address
from .job import WHOLE, ArrayId
from .journal import JournalEntry, connect, span_columns, span_from

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE sources (id INTEGER PRIMARY KEY, type TEXT, path TEXT, UNIQUE (type, path));
CREATE TABLE arrays (
    id INTEGER PRIMARY KEY, source INTEGER, key TEXT, start INTEGER, stop INTEGER, stamp TEXT, size INTEGER,
    manifest INTEGER, line INTEGER, label TEXT, step INTEGER, lost_source BLOB, descriptions TEXT, problem BLOB,
    entry TEXT, first_span INTEGER, UNIQUE (source, key, start, stop));
CREATE INDEX by_source ON arrays (step, manifest, source, first_span);
CREATE TABLE files (device TEXT, inode TEXT, PRIMARY KEY (device, inode)) WITHOUT ROWID;
"""


class Step(IntEnum):
    """What a worker does for an array. Making comes first, so that a job that keeps being killed still gets on."""

    NOTHING = 0
    MAKE = 1
    CHECK = 2


class Amount(NamedTuple):
    arrays: int
    values: int


class ManifestLine(NamedTuple):
    """A line that needs an array."""

    #: Its position among the job's manifests.
    manifest: int
    line: int
    label: str


class WorkItem(NamedTuple):
    array: ArrayId
    #: Of its source, now.
    stamp: str
    values: int
    first_mention: ManifestLine
    step: Step
    #: Why the source cannot be read, if it is gone and an earlier result stands in.
    lost_source: Problem | None
    #: Digests of what the manifests say of it.
    descriptions: tuple[str, ...]
    #: Why there is no array for the cuts to use.
    problem: Problem | None
    #: What the journal offers, and after the array's task what the outputs refer to, or None if it was not needed.
    entry: JournalEntry | None
    #: Set by the list.
    id: int = 0


class WorkList:
    def __init__(self, folder: str) -> None:
        path = os.path.join(folder, f".migration.work-{secrets.token_hex(8)}")
        try:
            #: The job adds tables of its own.
            self.database = connect(path)
            self.database.executescript(_SCHEMA)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)  # it lasts while it is open, so even a killed run leaves nothing
        self._spans = 0
        self._source_id = functools.lru_cache(1024)(self._add_source)
        self._source = functools.lru_cache(1024)(self._get_source)

    def close(self) -> None:
        self.database.close()

    def add(self, item: WorkItem) -> None:
        manifest, line, label = item.first_mention
        mention = manifest, line, label.encode(errors="backslashreplace").decode()  # SQLite takes only valid Unicode
        fixed = *self._columns(item.array), item.stamp, item.values, *mention, int(item.step), _pack(item.lost_source)
        row = *fixed, *_changing_columns(item), self._first_span(item.array)
        self.database.execute(f"INSERT INTO arrays VALUES (NULL{', ?' * len(row)})", row)

    def update(self, item: WorkItem) -> None:
        """Stores the fields that can change after listing."""
        statement = "UPDATE arrays SET descriptions = ?, problem = ?, entry = ? WHERE id = ?"
        self.database.execute(statement, (*_changing_columns(item), item.id))

    def find(self, array: ArrayId) -> WorkItem | None:
        query = "SELECT * FROM arrays WHERE source = ? AND key = ? AND start = ? AND stop = ?"
        row = self.database.execute(query, self._columns(array)).fetchone()
        return self._item(row) if row else None

    def get(self, item_id: int) -> WorkItem:
        return self._item(self.database.execute("SELECT * FROM arrays WHERE id = ?", (item_id,)).fetchone())

    def pending(self, step: Step) -> Iterator[WorkItem]:
        """By the manifest that first needs them, then file by file, with the spans of each array together."""
        query = "SELECT * FROM arrays WHERE step = ? AND problem IS NULL ORDER BY manifest, source, first_span, id"
        return map(self._item, self.database.execute(query, (int(step),)))

    def amount(self, step: Step) -> Amount:
        """Of what ``pending`` gives."""
        query = "SELECT count(*), total(size) FROM arrays WHERE step = ? AND problem IS NULL"
        return Amount(*map(int, self.database.execute(query, (int(step),)).fetchone()))

    def count_without_source(self) -> int:
        """Arrays whose earlier results stand in for their sources."""
        query = "SELECT count(*) FROM arrays WHERE lost_source IS NOT NULL AND problem IS NULL"
        return int(self.database.execute(query).fetchone()[0])

    def is_new_file(self, identity: tuple[int, int]) -> bool:
        """True the first time that it is asked about a file."""
        as_text = tuple(map(str, identity))  # either number can be too large for SQLite's integers
        return self.database.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", as_text).rowcount == 1

    def _first_span(self, array: ArrayId) -> int:
        """Returns a number that all the spans of one array share. It is 0 for whole arrays, which go by their ids."""
        if array.span == WHOLE:
            return 0
        query = "SELECT first_span FROM arrays WHERE source = ? AND key = ? LIMIT 1"
        row = self.database.execute(query, self._columns(array)[:2]).fetchone()
        self._spans += 1
        return int(row[0]) if row else self._spans

    def _columns(self, array: ArrayId) -> tuple[int, str, int, int]:
        storage_type, path, key = array.source
        return self._source_id(storage_type, path), key, *span_columns(array.span)

    def _add_source(self, storage_type: str, path: str) -> int:
        source = storage_type, path
        self.database.execute("INSERT OR IGNORE INTO sources (type, path) VALUES (?, ?)", source)
        return int(self.database.execute("SELECT id FROM sources WHERE type = ? AND path = ?", source).fetchone()[0])

    def _get_source(self, source_id: int) -> tuple[str, str]:
        query = "SELECT type, path FROM sources WHERE id = ?"
        storage_type, path = self.database.execute(query, (source_id,)).fetchone()
        return storage_type, path

    def _item(self, row: tuple[Any, ...]) -> WorkItem:
        item_id, source, key, start, stop, stamp, values, *rest = row
        *mention, step, lost_source, descriptions, problem, entry, _ = rest
        return WorkItem(
            array=ArrayId(Address(*self._source(source), key), span_from(start, stop)),
            stamp=stamp,
            values=values,
            first_mention=ManifestLine(*mention),
            step=Step(step),
            lost_source=_unpack(lost_source),
            descriptions=tuple(descriptions.split()),
            problem=_unpack(problem),
            entry=JournalEntry.from_columns(json.loads(entry)) if entry else None,
            id=item_id,
        )


def _changing_columns(item: WorkItem) -> tuple[str, bytes | None, str | None]:
    return " ".join(item.descriptions), _pack(item.problem), json.dumps(item.entry.columns()) if item.entry else None


def _pack(problem: Problem | None) -> bytes | None:
    return pickle.dumps(problem) if problem else None


def _unpack(packed: bytes | None) -> Problem | None:
    return pickle.loads(packed) if packed else None
