"""What a storage folder holds, as far as earlier runs knew. Only the coordinator opens it.

It is a cache, and may be old, copied or missing. What it offers is checked before it goes into a manifest.
"""

import functools
import os
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from urllib.parse import quote

from ..archive.keys import parse_key
from ..errors import MigrationError
from .locking import RunOwner

NAME = ".migration.sqlite"
#: The script at position N brings a journal from version N to the next.
_UPGRADES = [
    """
    CREATE TABLE sources (
        id INTEGER PRIMARY KEY, type TEXT, path TEXT, witness TEXT DEFAULT '', witness_values INTEGER DEFAULT -1,
        UNIQUE (type, path));
    CREATE TABLE copies (
        source INTEGER, key TEXT, variant TEXT, stamp TEXT, archive TEXT, new_key TEXT, lossless INTEGER,
        PRIMARY KEY (source, key, variant)) WITHOUT ROWID;
    CREATE TABLE archives (name TEXT PRIMARY KEY, size INTEGER, last_key TEXT) WITHOUT ROWID;
    CREATE TABLE unfinished_runs (run TEXT);
    """,
    """
    ALTER TABLE copies ADD COLUMN links TEXT;
    ALTER TABLE copies ADD COLUMN descriptions TEXT DEFAULT '';
    ALTER TABLE unfinished_runs ADD COLUMN host TEXT;
    ALTER TABLE unfinished_runs ADD COLUMN pid INTEGER;
    CREATE TABLE strays (name TEXT, archive TEXT, key TEXT, PRIMARY KEY (name, archive, key)) WITHOUT ROWID;
    CREATE TABLE outputs (output TEXT PRIMARY KEY, input TEXT, stamp TEXT) WITHOUT ROWID;
    """,
]
#: Names repeat between sources, as "0.npy" does. Past this many of a name, an array is stored again.
_MOST_STRAYS = 32


class Copy(NamedTuple):
    #: Of the source's file, when it was read.
    stamp: str
    archive: str
    key: str
    lossless: bool
    #: The files behind an HDF5 source's links, as ``links.stamp_links`` gives them. None if that is not known.
    links: str | None
    #: Digests of what manifests have said of the array, with spaces between. Version 1 kept none.
    descriptions: str


def connect(path: str) -> sqlite3.Connection:
    """Without SQLite's locks, which some network filesystems lack. The folder's lock stands in."""
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))  # SQLite would make it 644, whatever the umask allows
    database = sqlite3.connect(f"file:{quote(os.fsencode(path))}?nolock=1", uri=True)
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # saves a look at the file before each query
    return database


class Journal:
    """``variant`` names the options that change what a copy holds.

    Once ``is_latest`` is false, another run has the file. This one then leaves it alone, and goes on without it.
    """

    def __init__(self, path: str, variant: str, is_latest: Callable[[], bool]) -> None:
        self._variant, self._is_latest, self._given_up = variant, is_latest, not is_latest()
        if os.path.exists(path) and not os.access(path, os.W_OK):
            _take_over(path)
        self._db = sqlite3.connect(":memory:") if self._given_up else connect(path)
        self._source_id = functools.lru_cache(1024)(self._find_source)
        try:
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > len(_UPGRADES):
                raise MigrationError(f"{path}: a later release wrote it. Upgrade lhotse-chunkstore.")
            if steps := "".join(_UPGRADES[version:]):
                self._db.executescript(f"BEGIN; {steps} PRAGMA user_version = {len(_UPGRADES)}; COMMIT;")
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def find(self, storage_type: str, path: str, key: str) -> Copy | None:
        source = self._source_id(storage_type, path)
        if source is None:
            return None
        rows = self._read(
            "SELECT stamp, archive, new_key, lossless, links, descriptions FROM copies "
            "WHERE source = ? AND key = ? AND variant = ?",
            (source, key, self._variant),
        )
        return Copy(*rows[0]) if rows else None

    def add_copies(self, copies: list[tuple[str, str, str, Copy]]) -> None:
        """Each comes after its source's storage type, path and key."""
        if not copies or not self._is_ours():
            return
        with self._db:
            for source in {copy[:2] for copy in copies}:
                self._db.execute("INSERT OR IGNORE INTO sources (type, path) VALUES (?, ?)", source)
            self._source_id.cache_clear()
            for storage_type, path, key, copy in copies:
                row = self._source_id(storage_type, path), key, self._variant, *copy
                self._db.execute("INSERT OR REPLACE INTO copies VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
                self._extend(copy.archive, copy.key)

    def known_end(self, archive: str) -> tuple[int, str]:
        """How far the archive is accounted for, and the key of the record that ends there."""
        rows = self._read("SELECT size, last_key FROM archives WHERE name = ?", (archive,))
        return (rows[0][0], rows[0][1]) if rows else (0, "")

    def add_strays(self, archive: str, records: list[tuple[str, str]]) -> None:
        """Remembers the names and keys of records that no run reported, so that they can be reused."""
        if records and self._is_ours():
            with self._db:
                rows = ((name, archive, key) for name, key in records)
                self._db.executemany("INSERT OR IGNORE INTO strays VALUES (?, ?, ?)", rows)
                self._extend(archive, records[-1][1])

    def has_strays(self) -> bool:
        return bool(self._read("SELECT 1 FROM strays LIMIT 1", ()))

    def strays(self, name: str) -> list[tuple[str, str]]:
        return self._read("SELECT archive, key FROM strays WHERE name = ? LIMIT ?", (name, _MOST_STRAYS))

    def forget_archive(self, archive: str) -> None:
        """For one that is not as it was. Its copies stay on offer, since each is checked."""
        self._write("DELETE FROM archives WHERE name = ?", (archive,))

    def add_run(self, run: RunOwner) -> None:
        self._write("INSERT INTO unfinished_runs VALUES (?, ?, ?)", run)

    def unfinished_runs(self) -> list[RunOwner]:
        return list(map(RunOwner._make, self._read("SELECT run, host, pid FROM unfinished_runs", ())))

    def end_run(self, run: str) -> None:
        self._write("DELETE FROM unfinished_runs WHERE run = ?", (run,))

    def add_output(self, output: str, source: str, stamp: str) -> None:
        self._write("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)", (_real(output), _real(source), stamp))

    def has_output(self, output: str, source: str, stamp: str) -> bool:
        """Whether the file, as it is now, was written from this input."""
        query = "SELECT 1 FROM outputs WHERE output = ? AND input = ? AND stamp = ?"
        return bool(self._read(query, (_real(output), _real(source), stamp)))

    def _find_source(self, storage_type: str, path: str) -> int | None:
        rows = self._read("SELECT id FROM sources WHERE type = ? AND path = ?", (storage_type, path))
        return int(rows[0][0]) if rows else None

    def _extend(self, archive: str, key: str) -> None:
        parsed = parse_key(key)
        assert parsed
        self._db.execute(
            "INSERT INTO archives VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE "
            "SET size = excluded.size, last_key = excluded.last_key WHERE excluded.size > size",
            (archive, parsed.offset + parsed.size, key),
        )

    def _is_ours(self) -> bool:
        self._given_up = self._given_up or not self._is_latest()
        return not self._given_up

    def _read(self, query: str, values: Iterable[object]) -> list[Any]:
        try:
            return [] if self._given_up else self._db.execute(query, tuple(values)).fetchall()
        except sqlite3.DatabaseError:
            if self._is_ours():
                raise
            return []

    def _write(self, statement: str, values: Iterable[object]) -> None:
        if self._is_ours():
            with self._db:
                self._db.execute(statement, tuple(values))


def _real(path: str) -> bytes:
    return os.fsencode(os.path.realpath(path))


def _take_over(path: str) -> None:
    """Puts a copy that this user can write in the place of another user's journal."""
    copy = f"{path}.{secrets.token_hex(4)}"
    shutil.copyfile(path, copy)
    os.replace(copy, path)
