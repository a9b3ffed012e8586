"""What one run of a command knows of each array, so that it looks at each once, in whatever order cuts come."""

import functools
import pickle
import sqlite3
from collections.abc import Iterator

from ..archive.keys import parse_key
from ..jobs.scratch import as_blob, from_blob
from ..storage.locations import locate
from .checking import Verdict

_SCHEMA = """
CREATE TABLE archives (id INTEGER PRIMARY KEY, real_path BLOB UNIQUE, path BLOB, seen INTEGER DEFAULT 0);
CREATE TABLE verdicts (archive INTEGER, key TEXT, verdict BLOB, PRIMARY KEY (archive, key)) WITHOUT ROWID;
CREATE TABLE queued (archive INTEGER, offset INTEGER, key TEXT, PRIMARY KEY (archive, offset, key)) WITHOUT ROWID;
"""


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._db.executescript(_SCHEMA)
        #: The number of an archive, which all its spellings share.
        self.archive_id = functools.lru_cache(4096)(self._archive_id)

    def _archive_id(self, path: str) -> int:
        real = as_blob(locate(path).canonical())
        self._db.execute("INSERT OR IGNORE INTO archives (real_path, path) VALUES (?, ?)", (real, as_blob(path)))
        return int(self._db.execute("SELECT id FROM archives WHERE real_path = ?", (real,)).fetchone()[0])

    def path_of(self, archive: int) -> str:
        """As it was first spelt."""
        return from_blob(self._db.execute("SELECT path FROM archives WHERE id = ?", (archive,)).fetchone()[0])

    def first_sight(self, archive: int) -> bool:
        """True the first time that it is asked about an archive."""
        return self._db.execute("UPDATE archives SET seen = 1 WHERE id = ? AND NOT seen", (archive,)).rowcount == 1

    def begin_manifest(self) -> None:
        self._db.execute("DELETE FROM queued")

    def queue(self, archive: int, key: str) -> None:
        """Marks an array of the current manifest to be checked, unless it has a verdict."""
        if self.verdict(archive, key) is None:
            parsed = parse_key(key)
            self._db.execute(
                "INSERT OR IGNORE INTO queued VALUES (?, ?, ?)", (archive, parsed.offset if parsed else 0, key)
            )

    def queued(self) -> Iterator[tuple[str, str]]:
        """Paths and keys, in the order of the bytes on disk."""
        query = "SELECT path, key FROM queued JOIN archives ON id = archive ORDER BY archive, offset"
        return ((from_blob(path), key) for path, key in self._db.execute(query))

    def add_verdict(self, archive: int, key: str, verdict: Verdict) -> None:
        self._db.execute(
            "INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?)", (archive, key, pickle.dumps(tuple(verdict)))
        )

    def verdict(self, archive: int, key: str) -> Verdict | None:
        row = self._db.execute("SELECT verdict FROM verdicts WHERE archive = ? AND key = ?", (archive, key)).fetchone()
        return Verdict(*pickle.loads(row[0])) if row else None
