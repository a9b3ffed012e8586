"""The journal: what a storage folder holds, as far as earlier runs knew. Only the coordinator opens it.

It is a cache, and may be old, copied or missing. What it offers is checked before it goes into a manifest.
"""

import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import socket
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ..archive.format import SUFFIX
from ..archive.reader import checked_key
from ..backends.file_state import look_at
from ..manifests.items import digest
from ..manifests.references import Address
from ..redaction import journal_key, journal_name
from .arrays import MadeArray, Span
from .databases import connect
from .job import JobError, JobSettings

#: The most strays that are offered for a name. Names repeat between sources, as "0.npy" does.
_MOST_STRAYS = 32
#: The runs that this process has under way.
_RUNNING: set[str] = set()

#: The tables, as the steps that made them: the script at position N brings a journal from version N to the next.
#: A released step never changes. Add another.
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
    # `arrays` replaces `copies`. Version 1 recorded no links, and only HDF5 files can have any.
    """
    CREATE TABLE settings (id INTEGER PRIMARY KEY, job TEXT, text TEXT, UNIQUE (job, text));
    CREATE TABLE arrays (
        source INTEGER, key TEXT, settings INTEGER, start INTEGER, stop INTEGER,
        storage_type TEXT, file TEXT, new_key TEXT, stamp TEXT, links TEXT, descriptions TEXT,
        PRIMARY KEY (source, key, settings, start, stop)) WITHOUT ROWID;
    INSERT INTO settings (job, text) SELECT DISTINCT 'migrate', variant FROM copies;
    INSERT INTO arrays
        SELECT source, key, settings.id, 0, 0x7FFFFFFFFFFFFFFF,
            CASE WHEN lossless THEN 'chunkstore_lossless' ELSE 'chunkstore' END, archive, new_key, stamp,
            CASE WHEN type IN ('lilcom_hdf5', 'chunked_lilcom_hdf5', 'numpy_hdf5') THEN links ELSE '' END, descriptions
        FROM copies JOIN sources ON sources.id = source JOIN settings ON text = variant;
    DROP TABLE copies;
    """,
    # URLs lose their secrets, and the settings of a custom extractor lose the digest of its attributes.
    """
    UPDATE OR REPLACE arrays SET key = journal_key('://', key)
        WHERE key LIKE '%?%' AND source IN (SELECT id FROM sources WHERE path LIKE '%://%');
    UPDATE OR REPLACE sources SET path = journal_name(path) WHERE path LIKE '%://%';
    UPDATE settings SET text = without_digest(text)
        WHERE id IN (SELECT max(id) FROM settings GROUP BY job, without_digest(text));
    """,
]
_DIGEST = re.compile(r'(custom_extractor\\": \\"\S+) [0-9a-f]{16}')


def _upgrade(database: sqlite3.Connection, path: str) -> None:
    """Brings a journal, or a new file, to the latest version. It happens whole or not at all."""
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version > len(_UPGRADES):
        raise JobError(f"{path}: a later release wrote it. Upgrade lhotse-chunkstore.")
    if steps := "".join(_UPGRADES[version:]):
        database.create_function("journal_name", 1, journal_name)
        database.create_function("journal_key", 2, journal_key)
        database.create_function("without_digest", 1, lambda text: _DIGEST.sub(r"\1", text))
        database.executescript(f"BEGIN; {steps} PRAGMA user_version = {len(_UPGRADES)}; COMMIT;")
        if database.execute("SELECT 1 FROM sources WHERE path LIKE '%://%' LIMIT 1").fetchone():
            database.execute("VACUUM")  # or the secrets would stay in the file's free pages


class RunOwner(NamedTuple):
    """A run and its coordinator, which a journal of version 1 does not name."""

    run: str
    host: str | None
    pid: int | None

    def has_ended(self) -> bool:
        """Returns True if it is certain to have ended. Nothing that its workers write then can reach a manifest."""
        if self.host != socket.gethostname() or self.pid is None:
            return False
        if self.pid == os.getpid():
            return self.run not in _RUNNING
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


@contextlib.contextmanager
def new_run() -> Iterator[RunOwner]:
    """Gives a new run of this process, which ends with the block."""
    owner = RunOwner(secrets.token_hex(4), socket.gethostname(), os.getpid())
    _RUNNING.add(owner.run)
    try:
        yield owner
    finally:
        _RUNNING.remove(owner.run)


class NewArrays(NamedTuple):
    """Arrays as the journal stores them. A worker prepares these, which saves the coordinator the time."""

    #: For each array, its source's type, path and key, and then the end of its row of ``arrays``.
    rows: list[tuple[Any, ...]]
    #: Each archive that they are in, with the key of the one that lies last there.
    last_records: list[tuple[str, str]]

    @classmethod
    def of(cls, entries: list[tuple[Address, MadeArray]]) -> "NewArrays":
        """Returns the rows for arrays that are each given after its source."""
        rows = [(*_without_secrets(source), *_columns(made)) for source, made in entries]
        return cls(rows, _last_records(made for _, made in entries))


class Journal:
    """An open journal. It offers only the arrays that were made with ``settings``.

    Once ``is_latest`` is false, another run has the file. This one then leaves it alone, and goes on without it.
    """

    def __init__(self, path: str, settings: JobSettings, is_latest: Callable[[], bool]) -> None:
        self._settings = settings
        self._is_latest = is_latest
        self._given_up = not is_latest()
        if os.path.exists(path) and not os.access(path, os.W_OK):
            _take_over(path)
        self._db = sqlite3.connect(":memory:") if self._given_up else connect(path)
        self._source_id = functools.lru_cache(1024)(self._find_source)
        try:
            _upgrade(self._db, path)
            self._settings_id = self._find_settings()
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    # Arrays.

    def find(self, address: Address, span: Span) -> MadeArray | None:
        """Returns the shortest array that was made from this source, and holds all the rows of the span."""
        if self._settings_id is None:
            return None
        storage_type, path, key = _without_secrets(address)
        source = self._source_id(storage_type, path)
        if source is None:
            return None
        rows = self._read(
            "SELECT start, stop, storage_type, file, new_key, stamp, links, descriptions FROM arrays "
            "WHERE source = ? AND key = ? AND settings = ? AND start <= ? AND stop >= ? ORDER BY stop - start LIMIT 1",
            (source, key, self._settings_id, *span.columns()),
        )
        return _from_columns(rows[0]) if rows else None

    def add(self, tasks: list[NewArrays]) -> None:
        """Adds the arrays of some tasks. They share one commit, since each commit waits for the disk."""
        rows = [row for task in tasks for row in task.rows]
        if not rows or not self._is_ours():
            return
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO settings (job, text) VALUES (?, ?)", self._settings)
            self._settings_id = self._find_settings()
            files = dict.fromkeys(row[:2] for row in rows)
            self._db.executemany("INSERT OR IGNORE INTO sources (type, path) VALUES (?, ?)", files)
            self._source_id.cache_clear()
            source_id = "(SELECT id FROM sources WHERE type = ? AND path = ?)"
            values = f"{source_id}, ?, {self._settings_id}, ?, ?, ?, ?, ?, ?, ?, ?"
            self._db.executemany(f"INSERT OR REPLACE INTO arrays VALUES ({values})", rows)
            for archive, key in chain.from_iterable(task.last_records for task in tasks):
                self._account_for(archive, key)

    # Archives, and their strays: the records that no run reported.

    def known_end(self, archive: str) -> tuple[int, str]:
        """Returns how far the archive is accounted for, and the key of the record that ends there."""
        rows = self._read("SELECT size, last_key FROM archives WHERE name = ?", (archive,))
        return (rows[0][0], rows[0][1]) if rows else (0, "")

    def add_strays(self, archive: str, records: list[tuple[str, str]]) -> None:
        """Adds records that no run reported, given as names and keys in the archive's order."""
        if records and self._is_ours():
            with self._db:
                rows = ((name, archive, key) for name, key in records)
                self._db.executemany("INSERT OR IGNORE INTO strays VALUES (?, ?, ?)", rows)
                self._account_for(archive, records[-1][1])

    def has_strays(self) -> bool:
        return bool(self._read("SELECT 1 FROM strays LIMIT 1", ()))

    def strays(self, name: str) -> tuple[tuple[str, str], ...]:
        """Returns the files and keys of the strays with this name."""
        rows = self._read("SELECT archive, key FROM strays WHERE name = ? LIMIT ?", (name, _MOST_STRAYS))
        return tuple(rows)

    def forget_archive(self, archive: str) -> None:
        """Forgets how far a changed archive is accounted for. Its arrays stay on offer, since each is checked."""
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
        """Notes that a file was written from an input. ``content`` is the file's digest."""
        row = _real(path), os.fsencode(input_name), f"{content} {secrets.token_hex(4)}"
        self._write("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)", row)

    def has_output(self, path: str, input_name: str, content: str) -> bool:
        """Returns whether the file, as it is now, was written from this input. Versions before 4 kept its stamp."""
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

    def _account_for(self, archive: str, key: str) -> None:
        parsed = checked_key(archive, key)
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


def _columns(made: MadeArray) -> tuple[Any, ...]:
    """Returns the end of a row of ``arrays``. Links that are not known are NULL, and no links are an empty text."""
    links = None
    if made.links is not None:
        links = json.dumps(made.links) if made.links else ""
    return *made.span.columns(), made.storage_type, made.file, made.key, made.stamp, links, " ".join(made.descriptions)


def _from_columns(columns: Sequence[Any]) -> MadeArray:
    start, stop, storage_type, file, key, stamp, links_text, descriptions = columns
    links = None if links_text is None else json.loads(links_text or "{}")
    return MadeArray(storage_type, file, key, Span.from_columns(start, stop), links, stamp, tuple(descriptions.split()))


def _last_records(arrays: Iterable[MadeArray]) -> list[tuple[str, str]]:
    last: dict[str, tuple[int, str]] = {}
    for made in arrays:
        if made.file.endswith(SUFFIX):
            record = checked_key(made.file, made.key).offset, made.key
            last[made.file] = max(record, last.get(made.file, record))
    return [(archive, key) for archive, (_, key) in last.items()]


def _without_secrets(source: Address) -> Address:
    return Address(source.storage_type, journal_name(source.path), journal_key(source.path, source.key))


def _real(path: str) -> bytes:
    return os.fsencode(os.path.realpath(path))


def _take_over(path: str) -> None:
    """Puts a copy that this user can write in the stead of another user's journal."""
    copy = f"{path}.{secrets.token_hex(4)}"
    shutil.copyfile(path, copy)
    os.replace(copy, path)
