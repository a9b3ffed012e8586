"""What a storage folder holds, as far as earlier runs knew. Only the coordinator opens it.

It is a cache, and may be old, copied or missing. What it offers is checked before it goes into a manifest.
"""

import functools
import os
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Iterable
from typing import Any

from .. import storage_types
from ..archive.reading import checked_key
from ..backends.files import look_at
from ..manifests.digests import digest
from ..manifests.references import Address
from ..redaction import journal_key, journal_name
from .database import JournalEntry, connect, span_columns
from .job import ArrayId, RecordId, Settings
from .journal_schema import upgrade
from .locking import RunOwner

#: Names repeat between sources, as "0.npy" does. Past this many of a name, an array is stored again.
_MOST_STRAYS = 32


class Journal:
    """It offers only the arrays that were made with ``settings``.

    Once ``is_latest`` is false, another run has the file. This one then leaves it alone, and goes on without it.
    """

    def __init__(self, path: str, settings: Settings, is_latest: Callable[[], bool]) -> None:
        self._settings = settings
        self._is_latest = is_latest
        self._given_up = not is_latest()
        if os.path.exists(path) and not os.access(path, os.W_OK):
            _take_over(path)
        self._db = sqlite3.connect(":memory:") if self._given_up else connect(path)
        self._source_id = functools.lru_cache(1024)(self._find_source)
        try:
            upgrade(self._db, path)
            self._settings_id = self._find_settings()
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    # Arrays.

    def find(self, array: ArrayId) -> JournalEntry | None:
        """The shortest array that holds all the rows asked for."""
        storage_type, path, key = _without_secrets(array.source)
        source = self._source_id(storage_type, path)
        if source is None:
            return None
        rows = self._read(
            "SELECT start, stop, storage_type, file, new_key, stamp, links, descriptions FROM arrays "
            "WHERE source = ? AND key = ? AND settings = ? AND start <= ? AND stop >= ? ORDER BY stop - start LIMIT 1",
            (source, key, self._settings_id, *span_columns(array.span)),
        )
        return JournalEntry.from_columns(rows[0]) if rows else None

    def add(self, entries: list[tuple[Address, JournalEntry]]) -> None:
        """Each entry comes after its source. They are one commit."""
        if not entries or not self._is_ours():
            return
        entries = [(_without_secrets(source), entry) for source, entry in entries]
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO settings (job, text) VALUES (?, ?)", self._settings)
            self._settings_id = self._find_settings()
            files = {(source.storage_type, source.path) for source, _ in entries}
            self._db.executemany("INSERT OR IGNORE INTO sources (type, path) VALUES (?, ?)", files)
            self._source_id.cache_clear()
            for source, entry in entries:
                row = self._source_id(source.storage_type, source.path), source.key, self._settings_id, *entry.columns()
                self._db.execute("INSERT OR REPLACE INTO arrays VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
                if entry.stored.storage_type in storage_types.OURS:
                    self._account_for(RecordId(entry.stored.file, entry.stored.key))

    # Archives, and their strays: the records that no run reported.

    def known_end(self, archive: str) -> tuple[int, str]:
        """How far the archive is accounted for, and the key of the record that ends there."""
        rows = self._read("SELECT size, last_key FROM archives WHERE name = ?", (archive,))
        return (rows[0][0], rows[0][1]) if rows else (0, "")

    def add_strays(self, archive: str, records: list[tuple[str, str]]) -> None:
        """Takes their names and keys, in the archive's order."""
        if records and self._is_ours():
            with self._db:
                rows = ((name, archive, key) for name, key in records)
                self._db.executemany("INSERT OR IGNORE INTO strays VALUES (?, ?, ?)", rows)
                self._account_for(RecordId(archive, records[-1][1]))

    def has_strays(self) -> bool:
        return bool(self._read("SELECT 1 FROM strays LIMIT 1", ()))

    def strays(self, name: str) -> list[RecordId]:
        rows = self._read("SELECT archive, key FROM strays WHERE name = ? LIMIT ?", (name, _MOST_STRAYS))
        return list(map(RecordId._make, rows))

    def forget_archive(self, archive: str) -> None:
        """For one that is not as it was. Its arrays stay on offer, since each is checked."""
        self._write("DELETE FROM archives WHERE name = ?", (archive,))

    # Runs that may have left unfinished records.

    def add_run(self, run: RunOwner) -> None:
        self._write("INSERT INTO unfinished_runs VALUES (?, ?, ?)", run)

    def unfinished_runs(self) -> list[RunOwner]:
        return list(map(RunOwner._make, self._read("SELECT run, host, pid FROM unfinished_runs", ())))

    def end_run(self, run: str) -> None:
        self._write("DELETE FROM unfinished_runs WHERE run = ?", (run,))

    # Files that were written.

    def add_output(self, path: str, input_name: str, content: str) -> None:
        """``content`` is the file's digest."""
        row = _real(path), os.fsencode(input_name), f"{content} {secrets.token_hex(4)}"
        self._write("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)", row)

    def has_output(self, path: str, input_name: str, content: str) -> bool:
        """Whether the file, as it is now, was written from this input. Before version 4, its stamp was kept."""
        query = "SELECT stamp FROM outputs WHERE output = ? AND input = ?"
        rows = self._read(query, (_real(path), os.fsencode(input_name)))
        return any(stamp.startswith(f"{content} ") or stamp == look_at(path).stamp for (stamp,) in rows)

    def last_finish(self) -> str:
        """Returns a word that changes whenever a run has written an output."""
        return digest(sorted(stamp for (stamp,) in self._read("SELECT stamp FROM outputs", ())))

    def _find_settings(self) -> int | None:
        rows = self._read("SELECT id FROM settings WHERE job = ? AND text = ?", self._settings)
        return int(rows[0][0]) if rows else None

    def _find_source(self, storage_type: str, path: str) -> int | None:
        rows = self._read("SELECT id FROM sources WHERE type = ? AND path = ?", (storage_type, path))
        return int(rows[0][0]) if rows else None

    def _account_for(self, record: RecordId) -> None:
        key = checked_key(*record)
        self._db.execute(
            "INSERT INTO archives VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE "
            "SET size = excluded.size, last_key = excluded.last_key WHERE excluded.size > size",
            (record.file, key.offset + key.size, record.key),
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


def _without_secrets(source: Address) -> Address:
    return Address(source.storage_type, journal_name(source.path), journal_key(source.path, source.key))


def _real(path: str) -> bytes:
    return os.fsencode(os.path.realpath(path))


def _take_over(path: str) -> None:
    """Puts a copy that this user can write in the stead of another user's journal."""
    copy = f"{path}.{secrets.token_hex(4)}"
    shutil.copyfile(path, copy)
    os.replace(copy, path)
