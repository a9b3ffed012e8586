"""Reads the arrays of other backends through, for ``verify --all-backends``. They have no checksums to go by."""

import pickle
import sqlite3
from collections.abc import Iterator
from itertools import islice

from ..codec.lilcom_stream import machine_is_fused
from ..errors import ChunkStoreError
from ..foreign.files import OpenFile
from ..foreign.finder import Finder
from ..foreign.sources import SourceArray, SourceGroup, SourceReader, StreamedArray
from ..jobs.copying import blaming
from ..jobs.executors import Workers
from ..jobs.job import SourceError
from ..manifests.references import Address
from .checking import TASK_ARRAYS, Verdict, verdict_on
from .findings import Finding, FindingKind

_SCHEMA = """
CREATE TABLE others (id INTEGER PRIMARY KEY, type TEXT, path TEXT, key TEXT, UNIQUE (type, path, key));
CREATE TABLE other_verdicts (id INTEGER PRIMARY KEY, verdict BLOB);
"""
_KIND_OF_CAUSE = (
    (FileNotFoundError, FindingKind.MISSING),
    (EOFError, FindingKind.TRUNCATED),
    (KeyError, FindingKind.STALE),
)


class OtherArrays:
    """What one run knows of them, so that it counts and reads each once."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._db.executescript(_SCHEMA)
        self._finder = Finder(database)
        self._last_checked = 0

    def add(self, address: Address, values: int) -> bool:
        """True the first time."""
        address = self._finder.canonical(address)
        is_new = self._db.execute("INSERT OR IGNORE INTO others VALUES (NULL, ?, ?, ?)", address).rowcount == 1
        if is_new:
            self._finder.note_size(address, values)
        return is_new

    def check_new(self, workers: Workers) -> Iterator[int]:
        """Gives each array that was added since the last call its verdict, and yields their sizes in bytes."""
        for results in workers.map(_check_group, self._groups(), ordered=False):
            for number, verdict, size in results:
                self._store(number, verdict)
                yield size
        self._last_checked = self._db.execute("SELECT max(id) FROM others").fetchone()[0] or 0

    def verdict(self, address: Address) -> Verdict | None:
        query = "SELECT verdict FROM others JOIN other_verdicts USING (id) WHERE type = ? AND path = ? AND key = ?"
        row = self._db.execute(query, self._finder.canonical(address)).fetchone()
        return pickle.loads(row[0]) if row else None

    def subject(self, address: Address) -> str:
        return _subject(self._finder.source_array(self._finder.canonical(address)))

    def _groups(self) -> Iterator[SourceGroup]:
        present = self._present()
        while addresses := dict(islice(present, TASK_ARRAYS)):
            yield self._finder.group(addresses)

    def _present(self) -> Iterator[tuple[int, Address]]:
        """Those whose files are not there get their verdicts at once."""
        query = "SELECT * FROM others WHERE id > ? ORDER BY +path, id"  # the plus keeps it from walking the index
        for number, *fields in self._db.execute(query, (self._last_checked,)):
            address = Address(*fields)
            state, source = self._finder.state(address), self._finder.source_array(address)
            if not state.problem:
                yield number, address
            elif source.format.find_reader():  # which says nothing of the data
                raise ChunkStoreError(f"{address.path}: {state.problem}.")
            else:
                kind = FindingKind.MISSING if state.is_gone else FindingKind.UNREADABLE
                self._store(number, Verdict(None, _finding(kind, f"{state.problem}.", source)))

    def _store(self, number: int, verdict: Verdict) -> None:
        self._db.execute("INSERT INTO other_verdicts VALUES (?, ?)", (number, pickle.dumps(verdict)))


def _check_group(group: SourceGroup) -> list[tuple[int, Verdict, int]]:
    """Runs on a worker."""
    with OpenFile() as open_file:
        reader = SourceReader(group, open_file)
        return [(number, *_check(reader, number, source)) for number, source in group.arrays.items()]


def _check(reader: SourceReader, number: int, source: SourceArray) -> tuple[Verdict, int]:
    try:
        with blaming(source):
            array = reader.open(number)
            verdict, size = verdict_on(array.shape, array.blocks()), array.size()
    except SourceError as error:
        if isinstance(error.__cause__, ImportError):
            raise ChunkStoreError(f"{error}.") from error
        return Verdict(None, _finding(_kind_of(error.__cause__), f"{error}.", source)), 0
    if not isinstance(array, StreamedArray):
        return verdict, size
    if array.arithmetic.fused != machine_is_fused() and not array.head.stable:
        message = (
            f"{_subject(source)}: it comes from the other architecture, {'ARM' if array.arithmetic.fused else 'x86'}, "
            "and stock Lhotse misreads it here. It is not damaged: `lhotse-chunkstore migrate` makes a copy that "
            "reads right on any machine."
        )
        return verdict._replace(finding=_finding(FindingKind.ARCHITECTURE, message, source)), size
    return verdict._replace(doubtful=array.arithmetic.doubtful), size


def _kind_of(cause: BaseException | None) -> FindingKind:
    """An OSError with no errno is a library's verdict on the bytes, as from HDF5, and not the system's."""
    from_system = isinstance(cause, OSError) and cause.errno
    other = FindingKind.UNREADABLE if from_system else FindingKind.CORRUPT
    return next((kind for error, kind in _KIND_OF_CAUSE if isinstance(cause, error)), other)


def _subject(source: SourceArray) -> str:
    """The file that holds it, or the folder where each array has a file."""
    return source.file if source.format.shares_files else source.path


def _finding(kind: FindingKind, message: str, source: SourceArray) -> Finding:
    return Finding(kind, message, archive=_subject(source), key=source.key)
