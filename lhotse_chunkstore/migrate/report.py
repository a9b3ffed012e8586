"""What a migration did, or in a dry run would do."""

from dataclasses import dataclass, field
from enum import Enum

_OTHER_MACHINE = (
    "{count} arrays were written with lilcom's {name} arithmetic, as on {machines}, which is not this machine's. "
    "Stock Lhotse misreads them here; their copies read right on any machine. --arithmetic overrides this."
)


class Remark(Enum):
    """Something that the user should know of an array. The value is the report's note on all such arrays."""

    FUSED = _OTHER_MACHINE.format(count="{count}", name="fused", machines="ARM")
    PLAIN = _OTHER_MACHINE.format(count="{count}", name="plain", machines="x86")
    DOUBTFUL = (
        "{count} arrays read differently in lilcom's two arithmetics, and neither values nor audio show which "
        "wrote them. If any came from the other architecture (x86 or ARM), migrate those with --arithmetic."
    )
    GONE = "{count} arrays were reused on the manifest's word, because their source files are gone."
    REPAIRED = (
        "{count} arrays were copied again, because their earlier copies were damaged or lost. Run the command of any "
        "other manifest that shares them again too."
    )
    GREW = "{count} compressed Kaldi matrices grew, as an exact copy of them must. --recompress makes them small."
    RECOMPRESSED = "{count} arrays were encoded again, which adds an error of at most {error:.6g} to each value."
    EXACT = "{count} arrays are stored exactly: custom arrays that were exact, and those that no tick suits."


@dataclass
class MigrationReport:
    """What ``migrate`` did.

    ``arrays`` counts distinct arrays: those ``copied`` now, ``reused`` from the folder, and ``unreadable``.

    In a dry run, ``copied`` and ``source_bytes`` tell what a real run would copy, and ``skipped``
    how many cuts it could not. ``problems`` holds the first 100 reasons, and ``skipped_list`` is
    the file with all of them. ``left_behind`` holds the first 100 other files of an input folder.
    """

    cuts: int = 0
    arrays: int = 0
    copied: int = 0
    reused: int = 0
    unreadable: int = 0
    skipped: int = 0
    source_bytes: int = 0
    stored_bytes: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    skipped_list: str | None = None
    manifests: int = 0
    left_behind: list[str] = field(default_factory=list)
    left_behind_count: int = 0
