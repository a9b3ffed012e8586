"""Reads the arrays of other backends through, for ``verify``. They have no checksums to go by."""

import pickle
import sqlite3
from collections.abc import Iterator
from itertools import islice

from ..backends import kaldi
from ..backends.check import failure_of
from ..backends.files import OpenFile
from ..backends.finder import Finder
from ..backends.sources import Role, SourceArray, SourceGroup, SourceReader, StreamedArray
from ..codec.lilcom_stream import machine_is_fused
from ..features.roles import ask_cut
from ..jobs.copying import blaming
from ..jobs.executors import Workers
from ..jobs.job import SourceError
from ..manifests.references import Address
from .checking import TASK_ARRAYS, Verdict
from .findings import KIND_OF, Finding, FindingKind

_SCHEMA = """
CREATE TABLE others (id INTEGER PRIMARY KEY, type TEXT, path TEXT, key TEXT, UNIQUE (type, path, key));
CREATE TABLE other_verdicts (id INTEGER PRIMARY KEY, verdict BLOB);
"""


class OtherArrays:
    """What one run knows of them, so that it counts and reads each once."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._db.executescript(_SCHEMA)
        self._finder = Finder(database)
        self._last_checked = 0

    def add(self, address: Address, role: Role, values: int) -> bool:
        """True the first time."""
        address = self._finder.canonical(address)
        is_new = self._db.execute("INSERT OR IGNORE INTO others VALUES (NULL, ?, ?, ?)", address).rowcount == 1
        if is_new:
            self._finder.note(address, role, values)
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

    def without_script(self, address: Address) -> Address:
        """Returns the address that a Kaldi script file gives for the key, and any other as it is."""
        if not kaldi.is_script(address):
            return address
        return address._replace(path=self._finder.script_location(self._finder.canonical(address)) or address.path)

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
            else:
                kind = FindingKind.MISSING if state.is_gone else FindingKind.UNREADABLE
                self._store(number, Verdict(None, _finding(kind, f"{state.problem}.", source)))

    def _store(self, number: int, verdict: Verdict) -> None:
        self._db.execute("INSERT INTO other_verdicts VALUES (?, ?)", (number, pickle.dumps(verdict)))


def _check_group(group: SourceGroup) -> list[tuple[int, Verdict, int]]:
    """Runs on a worker."""
    with OpenFile() as open_file:
        reader = SourceReader(group, open_file, ask_cut)
        return [(number, *_check(reader, number, source)) for number, source in group.arrays.items()]


def _check(reader: SourceReader, number: int, source: SourceArray) -> tuple[Verdict, int]:
    try:
        with blaming(source):
            array = reader.open(number)
            verdict, size = Verdict(array.contents()), array.size()
    except SourceError as error:
        assert isinstance(error.__cause__, Exception)
        return Verdict(None, _finding(KIND_OF[failure_of(error.__cause__)], f"{error}.", source)), 0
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


def _subject(source: SourceArray) -> str:
    """The file that holds it, or the folder where each array has a file."""
    return source.file if source.format.shares_files else source.path


def _finding(kind: FindingKind, message: str, source: SourceArray) -> Finding:
    return Finding(kind, message, archive=_subject(source), key=source.key)
