"""``kaldiio``. A path is a *location* such as ``feats.ark:12[0:9]``, or a script file that gives one for each key."""

import os
import re
import sqlite3
import threading
from collections.abc import Generator

import numpy as np

from ..errors import ChunkStoreError
from ..manifests.references import Address
from .base import Format, Values, is_command, is_lookable
from .files import FileState, LookAt, OpenFile, look_at

STORAGE_TYPE = "kaldiio"

_LOCATION = re.compile(r"(?P<file>.*?)(?::(?P<offset>\d+))?(\[[\d:,]*\])?", re.DOTALL)
#: How a binary compressed matrix starts. "CM2" has two bytes per value, and "CM" and "CM3" have one.
_COMPRESSED, _TWO_BYTES_PER_VALUE = b"\0BCM", b"\0BCM2"


class Kaldi(Format):
    def open(self, path: str, key: str, open_file: OpenFile) -> Values:
        """``path`` is a location. ``Scripts`` finds the one that a script file gives."""
        try:
            import kaldi_native_io
        except ImportError:
            raise ChunkStoreError("Kaldi archives need `pip install kaldi_native_io`.") from None
        file, offset = _split(path)
        if is_lookable(path):
            os.stat(file)  # Kaldi has one error for a missing file and a damaged one
        matrix = kaldi_native_io.FloatMatrix.read(path)  # kept while its memory is copied
        values = Values.of(np.array(matrix.numpy()))
        if os.path.isfile(file):
            with open(file, "rb") as stream:
                start = os.pread(stream.fileno(), len(_TWO_BYTES_PER_VALUE), offset)
            if start.startswith(_COMPRESSED):
                shrinkage = 2 if start == _TWO_BYTES_PER_VALUE else 4
                return values._replace(size=values.size // shrinkage, compressed=True)
        return values

    def file_of(self, path: str, key: str) -> str:
        return _split(path)[0]

    def canonical_path(self, path: str) -> str:
        if is_command(path):
            return path
        if path.endswith(".scp") and is_lookable(path):
            return os.path.abspath(path)  # a link's name decides how Lhotse reads it
        return super().canonical_path(path)

    def state(self, path: str, key: str, look_at: LookAt) -> FileState:
        """The stamp includes the location, since a script can point a key elsewhere in the same file."""
        state = super().state(path, key, look_at)
        return state._replace(stamp=f"{state.stamp} {path}") if state.stamp else state


def is_script(address: Address) -> bool:
    return address.storage_type == STORAGE_TYPE and address.path.endswith(".scp")


def script_lines(script: str) -> Generator[list[str], None, None]:
    """Each line's key and location, or as many of the two as it has."""
    with open(script, encoding="utf-8", errors="replace") as lines:
        yield from (line.strip().split(maxsplit=1) for line in lines)


class Scripts:
    """Reads each script file once, into ``database``, since one can have a line for each cut of a corpus."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._db.execute("CREATE TABLE scripts (id INTEGER PRIMARY KEY, path TEXT UNIQUE)")
        self._db.execute(
            "CREATE TABLE script_lines (script INTEGER, key TEXT, location TEXT, PRIMARY KEY (script, key)) "
            "WITHOUT ROWID"
        )

    def location(self, script: str, key: str) -> str | None:
        added = self._db.execute("INSERT OR IGNORE INTO scripts (path) VALUES (?)", (script,))
        if added.rowcount:
            rows = ((added.lastrowid, *fields) for fields in script_lines(script) if len(fields) == 2)
            try:
                self._db.executemany("INSERT OR IGNORE INTO script_lines VALUES (?, ?, ?)", rows)
            except OSError:  # so that it is read again
                self._db.execute("DELETE FROM script_lines WHERE script = ?", (added.lastrowid,))
                self._db.execute("DELETE FROM scripts WHERE id = ?", (added.lastrowid,))
                raise
        query = "SELECT location FROM script_lines JOIN scripts ON id = script WHERE path = ? AND key = ?"
        row = self._db.execute(query, (script, key)).fetchone()
        return row[0] if row else None


class _ProcessScripts:
    """``Scripts`` for any thread of this process. Lhotse's reader of a script is safe in neither threads nor forks."""

    def __init__(self) -> None:
        #: What forked children inherited. Closing a database is for the process that opened it.
        self._inherited: list[Scripts | None] = []
        self._scripts: Scripts | None = None
        self.reset()

    def reset(self) -> None:
        self._inherited.append(self._scripts)
        self._lock, self._scripts = threading.Lock(), None
        self._stamps: dict[str, str] = {}

    def location(self, path: str, key: str) -> str:
        """Returns where a manifest's path and key lead. Raises KeyError if a script lacks the key."""
        if not path.endswith(".scp"):
            return path
        script = os.path.abspath(path)
        stamp = look_at(script).stamp
        with self._lock:
            if self._scripts is None or self._stamps.setdefault(script, stamp) != stamp:
                self._scripts, self._stamps = Scripts(sqlite3.connect("", check_same_thread=False)), {script: stamp}
            location = self._scripts.location(script, key)
        if location is None:
            raise KeyError(f"it has no key {key[:80]!r}")
        return location


PROCESS_SCRIPTS = _ProcessScripts()
os.register_at_fork(after_in_child=PROCESS_SCRIPTS.reset)


def _split(location: str) -> tuple[str, int]:
    match = _LOCATION.fullmatch(location)
    assert match  # the file's part takes any text
    return match["file"], int(match["offset"] or 0)
