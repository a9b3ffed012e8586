"""Somewhere for a command to keep what grows with the dataset."""

import contextlib
import sqlite3
from collections.abc import Iterator

from ..errors import ChunkStoreError


@contextlib.contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """Beyond a few megabytes it is an unnamed file in SQLite's temporary folder."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.OperationalError as error:
        raise ChunkStoreError(
            f"Cannot keep a temporary list: {error}. Set TMPDIR to a folder with free space."
        ) from error


def as_blob(text: str) -> bytes:
    """SQLite's text must be valid Unicode, and a file's name need not be."""
    return text.encode(errors="surrogatepass")


def from_blob(blob: bytes) -> str:
    return blob.decode(errors="surrogatepass")
