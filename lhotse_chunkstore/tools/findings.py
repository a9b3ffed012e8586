"""What a tool can find wrong, and a way to count many such things in little memory."""

import os
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ..backends.check import Failure, failure_of
from ..errors import ChunkStoreError, UpgradeNeededError
from ..manifests.problems import name_line
from ..manifests.reading import Entry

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
