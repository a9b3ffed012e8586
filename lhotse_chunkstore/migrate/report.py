"""What a migration did, or in a dry run would do."""

from collections import Counter
from dataclasses import dataclass, field

_OTHER_MACHINE = (
    "{count} arrays were written with lilcom's {name} arithmetic, as on {machines}, which is not this machine's. "
    "Stock Lhotse misreads them here; their copies read right on any machine. --arithmetic overrides this."
)
NOTES = {
    "fused": _OTHER_MACHINE.format(count="{count}", name="fused", machines="ARM"),
    "plain": _OTHER_MACHINE.format(count="{count}", name="plain", machines="x86"),
    "doubtful": "{count} arrays read differently in lilcom's two arithmetics, and do not show clearly which wrote "
    "them. If any came from the other architecture (x86 or ARM), migrate those with --arithmetic.",
    "gone": "{count} arrays were reused on the manifest's word, because their source files are gone.",
    "repaired": "{count} arrays were copied again, because their earlier copies were damaged or lost. Run the "
    "command of any other manifest that shares them again too.",
    "grew": "{count} compressed Kaldi matrices grew, as an exact copy of them must. --recompress makes them small.",
    "recompressed": "{count} arrays were encoded again, which adds an error of at most {error:.6g} to each value.",
    "coarse": "In {count} of them that error ruins many values, which are small beside the tick. Lower --tick-power.",
}


@dataclass
class MigrationReport:
    """``arrays`` counts distinct arrays: those ``copied`` now, ``reused`` from the folder, and ``unreadable``.

    In a dry run, ``copied`` and ``source_bytes`` tell what a real run would copy, and ``skipped``
    how many cuts it could not. ``problems`` holds the first 100 reasons, and ``skipped_list`` is
    the file with all of them.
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


def notes_for(remarks: Counter[str], tick_power: int) -> list[str]:
    error = 2.0**tick_power / 2
    return [text.format(count=f"{remarks[name]:,}", error=error) for name, text in NOTES.items() if remarks[name]]
