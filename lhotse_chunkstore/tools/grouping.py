"""Gathers findings into one line for each archive, and one for the bad lines of each manifest."""

import contextlib
import pickle
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..jobs.scratch import as_blob, scratch_database
from .findings import Finding, FindingKind, Tally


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
