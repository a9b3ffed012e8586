"""What a tool can find wrong, and a way to count many such things in little memory.

Gathers findings into one line for each archive, and one for the bad lines of each manifest.
"""

import contextlib
import os
import pickle
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ..errors import ChunkStoreError, UpgradeNeededError
from ..failures import Failure, failure_of
from ..jobs.databases import as_blob, scratch_database
from ..manifests.items import Entry, name_line

#: Enough to start looking, and few enough for one line.
_MOST_EXAMPLES = 3


class FindingKind(str, Enum):
    """The values are public: ``verify --json`` prints them."""

    #: Stored bytes have changed, or the values are ones that their type cannot have.
    CORRUPT = "corrupt"
    #: The archive ends before the array does.
    TRUNCATED = "truncated"
    #: The archive does not hold the array that the key names.
    STALE = "stale"
    #: There is no such file.
    MISSING = "missing"
    #: Any other failure of the system.
    UNREADABLE = "unreadable"
    #: Not an archive, or one that needs a later release.
    UNSUPPORTED = "unsupported"
    #: The fault is in the manifest.
    MANIFEST = "manifest"
    #: Another backend's lilcom file, which stock Lhotse misreads on this kind of processor.
    ARCHITECTURE = "architecture"
    #: The archive ends in a part of a record, as a killed writer leaves it. That is not damage.
    UNFINISHED = "unfinished"


KIND_OF = {
    Failure.MISSING: FindingKind.MISSING,
    Failure.UNREADABLE: FindingKind.UNREADABLE,
    Failure.TRUNCATED: FindingKind.TRUNCATED,
    Failure.STALE: FindingKind.STALE,
    Failure.UNSUPPORTED: FindingKind.UNSUPPORTED,
    Failure.CORRUPT: FindingKind.CORRUPT,
    Failure.MISMATCHED: FindingKind.MANIFEST,
}


class Finding(NamedTuple):
    """The fields are public too."""

    kind: FindingKind
    message: str
    archive: str | None = None
    offset: int | None = None
    key: str | None = None
    #: The record's name, or in a manifest the cut's id.
    name: str | None = None
    manifest: str | None = None
    line: int | None = None
    #: It takes a later release to check this, and nothing is known against it.
    too_new: bool = False

    def in_entry(self, manifest: str, entry: Entry) -> "Finding":
        message = f"{name_line(manifest, entry.line, entry.label)}: {self.message}"
        return self._replace(message=message, name=entry.label, manifest=manifest, line=entry.line)


def finding_for(error: ChunkStoreError, path: str, offset: int | None = None, key: str | None = None) -> Finding:
    """Raises an error that says nothing of the data."""
    if isinstance(error, UpgradeNeededError):
        return Finding(FindingKind.UNSUPPORTED, str(error), path, offset, key, too_new=True)
    return Finding(KIND_OF[failure_of(error)], str(error), path, offset, key)


def dead_link(link: str) -> Finding:
    message = f"{link}: it is a link to {os.readlink(link)}, which is not there. Check the mount."
    return Finding(FindingKind.MISSING, message, link)


@dataclass
class Tally:
    """How many there were, and the first few. As text it is those few."""

    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, example: str) -> None:
        self.count += 1
        if self.count <= _MOST_EXAMPLES:
            self.examples.append(example)

    def __str__(self) -> str:
        more = ["..."] if self.count > len(self.examples) else []
        return ", ".join(self.examples + more)


@dataclass
class _Group:
    first: Finding
    kinds: Counter[FindingKind] = field(default_factory=Counter)
    #: The records, cuts and lines that are affected, under those words.
    affected: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    latest_entry: tuple[str | None, int | None] = (None, None)

    def add(self, finding: Finding) -> None:
        self.kinds[finding.kind] += 1
        entry = finding.manifest, finding.line
        if finding.manifest and (entry == self.latest_entry or finding.line is None):
            return  # a second track of the same cut, or a finding about the whole manifest
        self.latest_entry = entry
        if finding.manifest is None:
            self.affected["record"].add(repr(finding.name) if finding.name else f"byte {finding.offset or 0}")
        elif finding.archive:
            self.affected["cut"].add(repr(finding.name) if finding.name else f"line {finding.line}")
        else:
            self.affected["line"].add(str(finding.line))

    def __str__(self) -> str:
        first = self.first
        named = f"array {first.name!r}: " if first.name and not first.manifest else ""
        text = f"{', '.join(kind.value for kind in self.kinds)}: {named}{first.message}"
        if self.kinds.total() > 1 or (first.archive and first.manifest):
            for noun, tally in self.affected.items():
                plural = "s" if tally.count > 1 else ""
                text += f" {tally.count:,} {noun}{plural} affected: {tally}."
        return text


@contextlib.contextmanager
def grouped_findings(show: Callable[[str], None]) -> Iterator[Callable[[Finding], None]]:
    """Gives a function that takes findings. Their lines are shown when the block ends, even by Ctrl-C."""
    with scratch_database() as database:
        database.execute("CREATE TABLE groups (id INTEGER PRIMARY KEY, subject BLOB UNIQUE, content BLOB)")
        try:
            yield lambda finding: _add(database, finding)
        finally:
            for (content,) in database.execute("SELECT content FROM groups ORDER BY id"):
                show(str(pickle.loads(content)))


def _add(database: sqlite3.Connection, finding: Finding) -> None:
    subject = as_blob(finding.archive or finding.manifest or "")
    if finding.too_new or (finding.manifest and finding.line is None):
        subject += b"\0apart"  # its remedy is another, and must not be hidden behind the first finding's
    row = database.execute("SELECT content FROM groups WHERE subject = ?", (subject,)).fetchone()
    group = pickle.loads(row[0]) if row else _Group(finding)
    group.add(finding)
    database.execute(
        "INSERT INTO groups (subject, content) VALUES (?, ?) "
        "ON CONFLICT (subject) DO UPDATE SET content = excluded.content",
        (subject, pickle.dumps(group)),
    )
