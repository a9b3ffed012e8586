"""What passes between the coordinator and a worker."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Settings(NamedTuple):
    folder: str
    #: Names this run's archives.
    run: str
    #: None copies exactly.
    recompress_tick_power: int | None
    #: None finds the arithmetic of each lilcom source.
    fused: bool | None


class Wanted(NamedTuple):
    id: int
    storage_type: str
    path: str
    key: str
    #: Where a Kaldi script file points for this key.
    location: str
    #: The key of the source's largest array, which shows its arithmetic best.
    witness: str
    #: The archives and keys of records that may hold the array already, with the journal's own first.
    earlier: list[tuple[str, str]]
    #: Whether the source is as it was for the first of those, so that it need only be sound.
    unchanged: bool
    #: Why the source cannot be read, if it is gone.
    source_problem: str


class Task(NamedTuple):
    settings: Settings
    arrays: list[Wanted]
    #: The classes for storage types that are read through Lhotse, which a worker may not have registered.
    readers: dict[str, Any]


class Copied(NamedTuple):
    id: int
    archive: str
    key: str
    lossless: bool
    source_bytes: int = 0
    #: False when the array was in the folder already.
    written: bool = True
    #: Names from ``report.NOTES``.
    remarks: tuple[str, ...] = ()
    #: The files behind an HDF5 source's links, as ``links.stamp_links`` gives them.
    links: str | None = ""


@dataclass
class Outcome:
    copied: list[Copied] = field(default_factory=list)
    #: Ids of unchanged arrays whose earlier copy is sound.
    confirmed: list[int] = field(default_factory=list)
    #: Ids of arrays whose source could not be read, with the reason.
    unreadable: list[tuple[int, str]] = field(default_factory=list)
    #: Why the task stopped early, if the fault was not a source's.
    failure: str = ""
