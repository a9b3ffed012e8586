"""SQLite, where a command keeps what grows with the dataset. Only a command's own process may use it.

SQLite has a process-wide lock, and a child that is forked while any thread holds it hangs. So workers, the loader and
the writer use ``storage/disk_table.py`` instead.
"""

import contextlib
import os
import pickle
import secrets
import sqlite3
from collections.abc import Iterator
from typing import Generic, TypeVar
from urllib.parse import quote

from ..errors import ChunkStoreError

_Value = TypeVar("_Value")


def connect(path: str) -> sqlite3.Connection:
    """Opens a database without SQLite's locks, which some network filesystems lack. The folder's lock stands in."""
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))  # SQLite would make it 644, whatever the umask allows
    database = sqlite3.connect(f"file:{quote(os.fsencode(path))}?nolock=1", uri=True)
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # saves a look at the file before each query
    return database


@contextlib.contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """Gives a database for the length of a block. Beyond a few megabytes it is an unnamed temporary file."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.OperationalError as error:
        raise ChunkStoreError(
            f"Cannot keep a temporary list: {error}. Set TMPDIR to a folder with free space."
        ) from error


class DiskDict(Generic[_Value]):
    """A dict, or a set, in a table of its own. Keys are told apart by their ``ascii()``, and values are pickled."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._table = f"dict_{secrets.token_hex(8)}"
        self._db.execute(f"CREATE TABLE {self._table} (key TEXT UNIQUE, value BLOB)")

    def add(self, key: object) -> bool:
        """Adds a key with no value, as to a set, and returns whether it is new."""
        statement = f"INSERT OR IGNORE INTO {self._table} VALUES (?, NULL)"
        return self._db.execute(statement, (ascii(key),)).rowcount == 1

    def __contains__(self, key: object) -> bool:
        return bool(self._db.execute(f"SELECT 1 FROM {self._table} WHERE key = ?", (ascii(key),)).fetchone())

    def __setitem__(self, key: object, value: _Value) -> None:
        statement = f"INSERT INTO {self._table} VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"
        self._db.execute(statement, (ascii(key), pickle.dumps(value)))

    def get(self, key: object) -> _Value | None:
        row = self._db.execute(f"SELECT value FROM {self._table} WHERE key = ?", (ascii(key),)).fetchone()
        return pickle.loads(row[0]) if row else None

    def values(self) -> Iterator[_Value]:
        """Yields the values in the order in which their keys were first set."""
        for (value,) in self._db.execute(f"SELECT value FROM {self._table} ORDER BY rowid"):
            yield pickle.loads(value)


def as_blob(text: str) -> bytes:
    """Returns a text as bytes for a column. SQLite's text must be valid Unicode, and a file's name need not be."""
    return text.encode(errors="surrogatepass")


def from_blob(blob: bytes) -> str:
    """Undoes ``as_blob``."""
    return blob.decode(errors="surrogatepass")
