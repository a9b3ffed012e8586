"""What the manifests of a survey come to: their hours, and which bytes of a folder's archives they use."""

import sqlite3
from collections.abc import Iterator

from ..archive.format import FILE_HEADER_SIZE
from ..archive.keys import parse_key
from ..manifests.digests import digest
from ..manifests.reading import Entry
from ..manifests.references import Reference

_SCHEMA = """
CREATE TABLE seen (digest TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE used (archive INTEGER, key TEXT, size INTEGER, PRIMARY KEY (archive, key)) WITHOUT ROWID;
"""


class Usage:
    """It counts a cut or an array once, also when a combined manifest repeats its splits."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._db.executescript(_SCHEMA)
        self.cut_seconds = self.stored_seconds = 0.0

    def is_new(self, *fields: object) -> bool:
        return self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (digest(list(fields)),)).rowcount == 1

    def add_cut(self, entry: Entry) -> bool:
        """Returns whether it is new. A feature set's items hold frames, and are no cuts."""
        seconds = _seconds_of(entry.item)
        is_new = "id" in entry.item and self.is_new(entry.label, entry.item.get("start"), seconds)
        self.cut_seconds += seconds * is_new
        return is_new

    def add_features(self, reference: Reference) -> None:
        """Call it once for each array."""
        if reference.is_features:
            self.stored_seconds += _number(reference.description.get("duration"))

    def add_record(self, archive: int, key: str) -> None:
        parsed = parse_key(key)
        self._db.execute("INSERT OR IGNORE INTO used VALUES (?, ?, ?)", (archive, key, parsed.size if parsed else 0))

    def bytes_used_of(self, archive: int) -> int:
        """With the file's header, unless there are none."""
        size = int(self._db.execute("SELECT total(size) FROM used WHERE archive = ?", (archive,)).fetchone()[0])
        return size and size + FILE_HEADER_SIZE


def _seconds_of(cut: object) -> float:
    """A mix lasts until its last track ends."""
    if not isinstance(cut, dict):
        return 0
    return max([_number(cut.get("duration")), *_ends_of(cut.get("tracks"))])


def _ends_of(tracks: object) -> Iterator[float]:
    for track in tracks if isinstance(tracks, list) else ():
        if isinstance(track, dict):
            yield _number(track.get("offset")) + _seconds_of(track.get("cut"))


def _number(value: object) -> float:
    return float(value) if isinstance(value, (int, float)) and 0 <= value < 1e12 else 0.0
