"""What the journal and the work list share: how SQLite is opened, and how a span and an entry become columns."""

import json
import os
import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from ..backends.files import Links
from .job import Span, Stored

#: Stands for the end of a source. It is SQLite's largest integer, so it compares as the end should.
_NO_STOP = (1 << 63) - 1
#: Bounds a row. An array that manifests describe in more ways than this needs its source for the others.
_MOST_DESCRIPTIONS = 64


def connect(path: str) -> sqlite3.Connection:
    """Without SQLite's locks, which some network filesystems lack. The folder's lock stands in."""
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))  # SQLite would make it 644, whatever the umask allows
    database = sqlite3.connect(f"file:{quote(os.fsencode(path))}?nolock=1", uri=True)
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # saves a look at the file before each query
    return database


def span_columns(span: Span) -> tuple[int, int]:
    return span.start, _NO_STOP if span.stop is None else span.stop


def span_from(start: int, stop: int) -> Span:
    return Span(start, None if stop == _NO_STOP else stop)


def join_descriptions(first: Sequence[str], more: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*first, *more]))[:_MOST_DESCRIPTIONS]


class JournalEntry(NamedTuple):
    """An array that was made, and what its source was like then."""

    stored: Stored
    #: Of the source's file.
    stamp: str
    links: Links
    #: Digests of what manifests have said of the array. Version 1 kept none.
    descriptions: tuple[str, ...]

    def columns(self) -> tuple[Any, ...]:
        storage_type, file, key, span = self.stored
        links = None
        if self.links is not None:
            links = json.dumps(self.links) if self.links else ""
        return *span_columns(span), storage_type, file, key, self.stamp, links, " ".join(self.descriptions)

    @classmethod
    def from_columns(cls, columns: Sequence[Any]) -> "JournalEntry":
        start, stop, storage_type, file, key, stamp, links, descriptions = columns
        stored = Stored(storage_type, file, key, span_from(start, stop))
        return cls(stored, stamp, None if links is None else json.loads(links or "{}"), tuple(descriptions.split()))
