"""What an export did, or in a dry run would do."""

from dataclasses import dataclass, field
from enum import Enum


class Remark(Enum):
    """Something that the user should know of an array. The value is the report's note on all such arrays."""

    DOUBTFUL = (
        "{count} arrays read differently in lilcom's two arithmetics, and neither values nor audio show which "
        "wrote them. If any came from the other architecture (x86 or ARM), first migrate those with --arithmetic."
    )
    GONE = "{count} arrays were reused on the manifest's word, because their source files are gone."
    REPAIRED = "{count} arrays were exported again, because their earlier copies were damaged or lost."


@dataclass
class ExportReport:
    """What ``export`` did.

    ``arrays`` counts distinct arrays: those ``exported`` now, ``reused`` from the folder, and ``unreadable``.
    ``max_error`` is the most that any value of the output has moved by. The other fields are as in a
    ``MigrationReport``.
    """

    cuts: int = 0
    arrays: int = 0
    exported: int = 0
    reused: int = 0
    unreadable: int = 0
    skipped: int = 0
    source_bytes: int = 0
    stored_bytes: int = 0
    max_error: float = 0.0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    skipped_list: str | None = None
    manifests: int = 0
    left_behind: list[str] = field(default_factory=list)
    left_behind_count: int = 0
