"""What a storage folder already holds, kept in it for later runs. Only the coordinator opens it."""

import contextlib
import os
import secrets
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from ..archive.handles import PathSource
from ..archive.keys import parse_key
from ..archive.reading import StoredArray, checked_key
from ..archive.sinks import LocalSink
from ..errors import ArchiveIOError, ArchiveLockedError, ChunkStoreError, MigrationError, MissingArchiveError
from .tasks import Copied
from .worker import run_prefix

NAME = ".migration.sqlite"
_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE sources (
    id INTEGER PRIMARY KEY, type TEXT, path TEXT, witness TEXT DEFAULT '', witness_values INTEGER DEFAULT -1,
    UNIQUE (type, path));
CREATE TABLE copies (
    source INTEGER, key TEXT, variant TEXT, stamp TEXT, archive TEXT, new_key TEXT, lossless INTEGER,
    PRIMARY KEY (source, key, variant)) WITHOUT ROWID;
CREATE TABLE archives (name TEXT PRIMARY KEY, size INTEGER, last_key TEXT) WITHOUT ROWID;
CREATE TABLE unfinished_runs (run TEXT);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class Copy(NamedTuple):
    stamp: str
    archive: str
    key: str
    lossless: bool


def connect(path: str) -> sqlite3.Connection:
    """Without SQLite's locks, which some network filesystems lack. The folder's lock stands in."""
    database = sqlite3.connect(f"file:{quote(path)}?nolock=1", uri=True)
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # saves a look at the file before each query
    return database


@contextlib.contextmanager
def lock_folder(folder: str) -> Iterator[None]:
    try:
        lock = LocalSink(os.path.join(folder, ".migration.lock"))
    except ArchiveLockedError:
        raise MigrationError(f"{folder}: another migration is writing here. Wait, or use another folder.") from None
    try:
        yield
    finally:
        lock.discard()


class Journal:
    """``variant`` names the options that change what a copy holds."""

    def __init__(self, path: str, folder: str, variant: str) -> None:
        self._db, self._folder, self._variant = connect(path), folder, variant
        try:
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > _VERSION:
                raise MigrationError(f"{path}: a later release wrote it. Upgrade lhotse-chunkstore.")
            if not version:
                self._db.executescript(_SCHEMA)
        except BaseException:
            self._db.close()
            raise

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

    def find(self, source: int, key: str) -> Copy | None:
        row = self._db.execute(
            "SELECT stamp, archive, new_key, lossless FROM copies WHERE source = ? AND key = ? AND variant = ?",
            (source, key, self._variant),
        ).fetchone()
        return Copy(*row) if row else None

    def add(self, source: int, key: str, stamp: str, copied: Copied) -> None:
        self._db.execute(
            "INSERT OR REPLACE INTO copies VALUES (?, ?, ?, ?, ?, ?, ?)",
            (source, key, self._variant, stamp, copied.archive, copied.key, copied.lossless),
        )
        parsed = parse_key(copied.key)
        assert parsed
        self._db.execute(
            "INSERT INTO archives VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE "
            "SET size = excluded.size, last_key = excluded.last_key WHERE excluded.size > size",
            (copied.archive, parsed.offset + parsed.size, copied.key),
        )

    def commit(self) -> None:
        self._db.commit()

    def begin_run(self) -> str:
        run = secrets.token_hex(4)
        with self._db:
            self._db.execute("INSERT INTO unfinished_runs VALUES (?)", (run,))
        return run

    def forget_lost_archives(self) -> None:
        """So that the arrays of an archive that was removed, cut short or overwritten are copied again."""
        self._db.execute("CREATE TEMP TABLE lost (name TEXT PRIMARY KEY)")
        for name, size, last_key in self._db.execute("SELECT * FROM archives"):
            if not _is_whole(os.path.join(self._folder, name), size, last_key):
                self._db.execute("INSERT INTO lost VALUES (?)", (name,))
        if self._db.execute("SELECT 1 FROM lost").fetchone():
            self._db.execute("DELETE FROM copies WHERE archive IN lost")
            self._db.execute("DELETE FROM archives WHERE name IN lost")
            # What is left of such an archive may be in a manifest, so it must not be tidied away.
            self._db.execute("DELETE FROM unfinished_runs WHERE EXISTS (SELECT 1 FROM lost WHERE instr(name, run))")
        self._db.commit()

    def tidy(self) -> None:
        """Removes what workers of unfinished runs wrote and never reported. No manifest refers to it."""
        self._db.commit()
        for (run,) in self._db.execute("SELECT run FROM unfinished_runs").fetchall():
            with os.scandir(self._folder) as entries:
                tidied = [self._trim(entry.name) for entry in entries if entry.name.startswith(run_prefix(run))]
            if all(tidied):
                with self._db:
                    self._db.execute("DELETE FROM unfinished_runs WHERE run = ?", (run,))

    def _trim(self, name: str) -> bool:
        row = self._db.execute("SELECT size FROM archives WHERE name = ?", (name,)).fetchone()
        try:
            sink = LocalSink(os.path.join(self._folder, name))
        except ArchiveLockedError:  # a worker of that run is still busy
            return False
        try:
            if row is None:
                os.remove(sink.path)
            elif sink.end > row[0]:
                sink.truncate(row[0])
        finally:
            sink.discard()
        return True


def _is_whole(path: str, size: int, last_key: str) -> bool:
    source = PathSource(path)
    try:
        StoredArray(source, checked_key(path, last_key))
        return source.size() >= size
    except ChunkStoreError as error:
        if isinstance(error, ArchiveIOError) and not isinstance(error, MissingArchiveError):
            raise
        return False
