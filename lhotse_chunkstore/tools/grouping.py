"""Gathers findings into one line for each archive, and one for the bad lines of each manifest."""

import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from .checking import Finding
from .scratch import as_blob

_FEW = 3


@dataclass
class _Group:
    first: Finding
    kinds: Counter[str] = field(default_factory=Counter)
    #: How many records, cuts and lines are affected, and the first few of each.
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)
    latest_entry: tuple[str | None, int | None] = (None, None)

    def add(self, finding: Finding) -> None:
        self.kinds[finding.kind] += 1
        if finding.manifest is None:
            noun, example = "record", repr(finding.name) if finding.name else f"byte {finding.offset or 0}"
        elif finding.archive:
            noun, example = "cut", repr(finding.name) if finding.name else f"line {finding.line}"
        else:
            noun, example = "line", str(finding.line)
        entry = finding.manifest, finding.line
        if finding.manifest and (entry == self.latest_entry or finding.line is None):
            return  # a second track of the same cut, or a finding about the whole manifest
        self.latest_entry = entry
        self.counts[noun] += 1
        if self.counts[noun] <= _FEW:
            self.examples.setdefault(noun, []).append(example)

    def __str__(self) -> str:
        first = self.first
        named = f"array {first.name!r}: " if first.name and not first.manifest else ""
        text = f"{', '.join(self.kinds)}: {named}{first.message}"
        if self.kinds.total() > 1 or (first.archive and first.manifest):
            for noun, count in self.counts.items():
                more = ", ..." * (count > _FEW)
                text += f" {count:,} {noun}{'s' * (count > 1)} affected: {', '.join(self.examples[noun])}{more}."
        return text


class FindingGroups:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._db.execute("CREATE TABLE groups (id INTEGER PRIMARY KEY, subject BLOB UNIQUE, content BLOB)")

    def add(self, finding: Finding) -> None:
        subject = as_blob(finding.archive or finding.manifest or "")
        if finding.too_new or (finding.manifest and finding.line is None):
            subject += b"\0apart"  # its remedy is another, and must not be hidden behind the first finding's
        row = self._db.execute("SELECT content FROM groups WHERE subject = ?", (subject,)).fetchone()
        group = pickle.loads(row[0]) if row else _Group(finding)
        group.add(finding)
        self._db.execute(
            "INSERT INTO groups (subject, content) VALUES (?, ?) "
            "ON CONFLICT (subject) DO UPDATE SET content = excluded.content",
            (subject, pickle.dumps(group)),
        )

    def lines(self) -> Iterator[str]:
        return (str(pickle.loads(content)) for (content,) in self._db.execute("SELECT content FROM groups ORDER BY id"))
