"""Decodes arrays to see whether they are sound. This is the part of ``verify`` that runs on workers."""

import os
from collections import deque
from typing import NamedTuple

from ..archive import diagnosis
from ..archive.listing import LaterRecord, Record
from ..archive.reading import checked_key, open_bounded
from ..archive.scanning import Gap
from ..errors import (
    ChunkStoreError,
    CorruptArchiveError,
    MissingArchiveError,
    StaleKeyError,
    TruncatedArchiveError,
    UnsupportedFormatError,
    UpgradeNeededError,
    is_setup_fault,
)
from ..manifests.problems import place
from ..manifests.reading import Entry
from ..storage.handles import open_source
from ..storage.patience import Patience

UNFINISHED = "unfinished"
_KINDS = {
    CorruptArchiveError: "corrupt",
    TruncatedArchiveError: "truncated",
    StaleKeyError: "stale",
    MissingArchiveError: "missing",
    UnsupportedFormatError: "unsupported",
    UpgradeNeededError: "unsupported",
}


class Finding(NamedTuple):
    kind: str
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
        message = f"{place(manifest, entry.line, entry.label)}: {self.message}"
        return self._replace(message=message, name=entry.label, manifest=manifest, line=entry.line)


class Verdict(NamedTuple):
    """On one array: its shape if it reads, and otherwise why it does not."""

    shape: tuple[int, ...] | None
    finding: Finding | None = None


def finding_for(error: ChunkStoreError, path: str, offset: int | None = None, key: str | None = None) -> Finding:
    """Raises an error that says nothing of the data."""
    if is_setup_fault(error):
        raise error
    kind = _KINDS.get(type(error), "unreadable")
    return Finding(kind, str(error), path, offset, key, too_new=isinstance(error, UpgradeNeededError))


def dead_link(link: str) -> Finding:
    return Finding(
        "missing", f"{link}: it is a link to {os.readlink(link)}, which is not there. Check the mount.", link
    )


def check_keys(arrays: list[tuple[str, str]]) -> list[tuple[str, str, Verdict]]:
    """Takes paths and keys, and gives each its verdict."""
    with Patience().shared():
        return [(path, key, _check_array(path, key, footer=False)) for path, key in arrays]


def check_stretches(
    path: str, stretches: list[Record | Gap | LaterRecord]
) -> list[tuple[Record | Gap | LaterRecord, Verdict]]:
    with Patience().shared():
        return [(each, _check_stretch(path, each)) for each in stretches]


def _check_stretch(path: str, stretch: Record | Gap | LaterRecord) -> Verdict:
    if isinstance(stretch, Record):
        return _check_array(path, stretch.key, footer=True)
    if isinstance(stretch, LaterRecord):
        return Verdict(None, finding_for(stretch.error, path, stretch.offset))
    if not stretch.unfinished:
        error = diagnosis.bad_record(path, stretch.offset, f"{stretch.size} bytes hold no sound header")
        return Verdict(None, finding_for(error, path, stretch.offset))
    message = (
        f"{path}: it ends unfinished, {stretch.size} bytes after byte {stretch.offset}. A writer that is running or "
        "was killed leaves this, and mode='a' removes it. So does a copy that stopped early: verify the manifest."
    )
    return Verdict(None, Finding(UNFINISHED, message, path, stretch.offset))


def _check_array(path: str, key: str, footer: bool) -> Verdict:
    offset = shape = None
    try:
        parsed = checked_key(path, key)
        offset = parsed.offset
        with open_source(path) as source:
            stored = open_bounded(source, parsed)
            deque(stored.blocks(), maxlen=0)
            shape = stored.layout.shape
            if footer and not stored.has_sound_footer():
                raise diagnosis.bad_record(path, offset, "its footer is wrong, though its values read right")
    except ChunkStoreError as error:
        return Verdict(shape, finding_for(error, path, offset, key))
    return Verdict(shape)
