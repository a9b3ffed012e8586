"""What an extraction did, or in a dry run would do."""

from dataclasses import dataclass, field
from enum import Enum


class Remark(Enum):
    """Something that the user should know of an array. The value is the report's note on all such arrays."""

    NOT_FINITE = "{count} arrays have NaN or infinite values, which are stored as they are. Check their audio."
    GONE = "{count} arrays were reused on the manifest's word, because their audio files are gone."
    REPAIRED = (
        "{count} arrays were extracted again, because their records were damaged or lost, or the extractor now "
        "gives other values."
    )


@dataclass
class ExtractionReport:
    """What ``extract`` did.

    ``arrays`` counts distinct arrays: those ``extracted`` now, ``reused`` from the folder, ``kept`` as they were under
    ``missing_only``, and ``failed``. ``hours`` and ``stored_bytes`` are those of the extracted ones.

    A dry run tells what a real one would do, and its ``stored_bytes`` is an estimate. ``problems`` holds the first 100
    reasons for which cuts were ``skipped``, and ``skipped_list`` is the file with all of them.
    """

    cuts: int = 0
    arrays: int = 0
    extracted: int = 0
    reused: int = 0
    kept: int = 0
    failed: int = 0
    skipped: int = 0
    hours: float = 0.0
    stored_bytes: int = 0
    codec: str = "lilcom"
    tick_power: int | None = None
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    skipped_list: str | None = None
