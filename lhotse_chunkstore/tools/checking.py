"""Decodes arrays to see whether they are sound. That is the part of ``verify`` that runs on workers."""

import math
from typing import NamedTuple

from ..archive import diagnosis
from ..archive.format import Malformed
from ..archive.listing import LaterRecord, Record, Stretch
from ..archive.reading import checked_key, open_bounded
from ..backends.check import Contents
from ..errors import ChunkStoreError
from ..storage.locations import open_source
from ..storage.patience import Patience
from .findings import Finding, FindingKind, finding_for

#: Arrays that a worker is sent at a time: enough that sending them costs little beside decoding them.
TASK_ARRAYS = 128


class Verdict(NamedTuple):
    """On one array: what it holds if it reads, and otherwise why it does not."""

    contents: Contents | None
    finding: Finding | None = None
    #: Nothing shows which of lilcom's arithmetics wrote it, and that matters.
    doubtful: bool = False

    @property
    def is_finite(self) -> bool:
        return self.contents is None or self.contents.peak < math.inf


def check_keys(arrays: list[tuple[str, str]]) -> list[tuple[str, str, Verdict]]:
    """Takes paths and keys, and gives each its verdict."""
    with Patience().shared():
        return [(path, key, _check_array(path, key, footer=False)) for path, key in arrays]


def check_stretches(path: str, stretches: list[Stretch]) -> list[tuple[Stretch, Verdict]]:
    with Patience().shared():
        return [(each, _check_stretch(path, each)) for each in stretches]


def _check_stretch(path: str, stretch: Stretch) -> Verdict:
    if isinstance(stretch, Record):
        return _check_array(path, stretch.key, footer=True)
    if isinstance(stretch, LaterRecord):
        return Verdict(None, finding_for(stretch.error, path, stretch.offset))
    if not stretch.unfinished:
        error = diagnosis.bad_record(path, stretch.offset, Malformed(f"{stretch.size} bytes hold no sound header"))
        return Verdict(None, finding_for(error, path, stretch.offset))
    message = (
        f"{path}: it ends unfinished, {stretch.size} bytes after byte {stretch.offset}. A writer that is running or "
        "was killed leaves this, and mode='a' removes it. So does a copy that stopped early: verify the manifest."
    )
    return Verdict(None, Finding(FindingKind.UNFINISHED, message, path, stretch.offset))


def _check_array(path: str, key: str, footer: bool) -> Verdict:
    offset, verdict = None, Verdict(None)
    try:
        parsed = checked_key(path, key)
        offset = parsed.offset
        with open_source(path) as source:
            stored = open_bounded(source, parsed)
            verdict = Verdict(Contents.of(stored.layout.shape, stored.blocks(range(stored.layout.chunks))))
            if footer and not stored.has_sound_footer():
                raise diagnosis.bad_record(path, offset, Malformed("its footer is wrong, though its values read right"))
    except ChunkStoreError as error:
        return verdict._replace(finding=finding_for(error, path, offset, key))
    return verdict
