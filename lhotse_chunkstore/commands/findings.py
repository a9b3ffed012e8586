"""What ``verify``, ``info`` and ``ls`` find wrong, and how any number of such findings become a few lines."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..errors import ChunkStoreError, UpgradeNeededError
from ..failures import Failure, Problem, failure_of
from ..jobs.databases import DiskDict, scratch_database
from ..manifests.items import Entry, name_line
from ..plurals import counted

#: The kind of a finding. These words are public: ``verify`` prints them, and docs/reference/commands.md lists them. All
#: but two stand for failures:
#:
#: - "architecture" is another backend's lilcom array, which stock Lhotse misreads on this kind of processor.
#: - "unfinished" is a part of a record at the end of an archive, as a killed writer leaves it. That is not damage.
FindingKind = Literal[
    "corrupt", "truncated", "stale", "missing", "unreadable", "unsupported", "manifest", "architecture", "unfinished"
]
#: The kind of finding that each failure counts as.
_KIND_OF: dict[Failure, FindingKind] = {
    Failure.MISSING: "missing",
    Failure.UNREADABLE: "unreadable",
    Failure.TRUNCATED: "truncated",
    Failure.STALE: "stale",
    Failure.UNSUPPORTED: "unsupported",
    Failure.CORRUPT: "corrupt",
    Failure.MISMATCHED: "manifest",
    Failure.BAD_LINE: "manifest",
    Failure.NOT_A_CUT: "manifest",
    Failure.BAD_REFERENCE: "manifest",
}

#: The examples that a ``Tally`` keeps. They are enough to start looking, and few enough for one line.
_MOST_EXAMPLES = 3


class Finding(NamedTuple):
    """One thing that is wrong with a file, a record or a cut. The fields are public: ``verify --json`` prints them."""

    kind: FindingKind
    message: str
    #: The file that holds the array, in any backend, or the folder where each array has a file.
    archive: str | None = None
    offset: int | None = None
    key: str | None = None
    #: The record's name, or in a manifest the cut's id.
    name: str | None = None
    manifest: str | None = None
    line: int | None = None
    #: Whether it takes a later release to check this, and nothing is known against it.
    too_new: bool = False

    @classmethod
    def of(cls, problem: Problem, archive: str | None = None, key: str | None = None) -> "Finding":
        """Returns the finding for a problem."""
        return cls(_KIND_OF[problem.failure], f"{problem}.", archive, key=key)

    def in_entry(self, manifest: str, entry: Entry) -> "Finding":
        """Returns it as a finding about one line of a manifest."""
        message = f"{name_line(manifest, entry.line, entry.label)}: {self.message}"
        return self._replace(message=message, name=entry.label, manifest=manifest, line=entry.line)


#: A function that is given each finding as it is made.
OnFinding = Callable[[Finding], None]


def finding_for(error: ChunkStoreError, path: str, offset: int | None = None, key: str | None = None) -> Finding:
    """Returns the finding for an error in reading an archive. An error that says nothing of the data is raised."""
    if isinstance(error, UpgradeNeededError):
        return Finding("unsupported", str(error), path, offset, key, too_new=True)
    return Finding(_KIND_OF[failure_of(error)], str(error), path, offset, key)


def dead_link(link: str) -> Finding:
    """Returns the finding for a link that leads nowhere."""
    message = f"{link}: it is a link to {os.readlink(link)}, which is not there. Check the mount."
    return Finding("missing", message, link)


@contextlib.contextmanager
def grouped_findings(show: Callable[[str], None]) -> Iterator[OnFinding]:
    """Gives a function that gathers findings into a line for each archive, and one for each manifest's bad lines.

    The lines are shown when the block ends, even by Ctrl-C.
    """
    with scratch_database() as database:
        groups: DiskDict[_FindingGroup] = DiskDict(database)

        def add(finding: Finding) -> None:
            # The remedy for these is another, and must not be hidden behind the first finding's.
            stands_apart = finding.too_new or bool(finding.manifest and finding.line is None)
            subject = finding.archive or finding.manifest or "", stands_apart
            group = groups.get(subject) or _FindingGroup(finding)
            group.add(finding)
            groups[subject] = group

        try:
            yield add
        finally:
            for group in groups.values():
                show(str(group))


@dataclass
class Tally:
    """A count of some things, with the names of the first few. As text it is those names."""

    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, example: str) -> None:
        self.count += 1
        if self.count <= _MOST_EXAMPLES:
            self.examples.append(example)

    def __str__(self) -> str:
        more = self.count - len(self.examples)
        return ", ".join(self.examples) + (f" and {more:,} more" if more else "")


@dataclass
class _FindingGroup:
    """The findings about one file. As text it is their line."""

    first: Finding
    kinds: Counter[FindingKind] = field(default_factory=Counter)
    #: The records, cuts and lines that are affected, under those words.
    affected: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    #: The manifest and the line of the finding that was counted last.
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
        text = f"{', '.join(self.kinds)}: {named}{first.message}"
        if self.kinds.total() > 1 or (first.archive and first.manifest):
            for noun, tally in self.affected.items():
                text += f" {counted(tally.count, noun + '[s]')} affected: {tally}."
        return text
