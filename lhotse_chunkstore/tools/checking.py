"""Decodes arrays to see whether they are sound. That is the part of ``verify`` that runs on workers."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..archive import diagnosis
from ..archive.format import Malformed
from ..archive.listing import LaterRecord, Record, Stretch
from ..archive.reading import checked_key, open_bounded
from ..codec.layout import Array
from ..errors import ChunkStoreError
from ..foreign.lilcom_array import ORDINARY_PEAK
from ..manifests.references import Reference
from ..storage.locations import open_source
from ..storage.patience import Patience
from .findings import Finding, FindingKind, finding_for

#: Arrays that a worker is sent at a time: enough that sending them costs little beside decoding them.
TASK_ARRAYS = 128


class Verdict(NamedTuple):
    """On one array: its shape if it reads, and otherwise why it does not."""

    shape: tuple[int, ...] | None
    finding: Finding | None = None
    #: The largest magnitude among its finite floats.
    peak: float = 0.0
    is_finite: bool = True
    #: It does not show which of lilcom's arithmetics wrote it, and that matters.
    doubtful: bool = False


def verdict_on(shape: tuple[int, ...], blocks: Iterable[Array]) -> Verdict:
    peak, is_finite = 0.0, True
    for block in blocks:
        if block.dtype.kind in "fc":
            values = np.abs(block) if block.dtype.kind == "c" else block
            if not math.isfinite(largest := _peak(values)):
                largest, is_finite = _peak(values[np.isfinite(values)]), False
            peak = max(peak, largest)
    return Verdict(shape, None, peak, is_finite)


def _peak(values: Array) -> float:
    """NaN if any value is."""
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def is_blown_up(reference: Reference, verdict: Verdict) -> bool:
    """A damaged lilcom stream can decode, and its values can have been copied to any backend since."""
    return verdict.peak >= ORDINARY_PEAK and str(reference.description.get("type")).endswith("fbank")


def not_as_declared(reference: Reference, verdict: Verdict, path: str) -> Finding:
    """For an array at ``path`` that reads, and has another shape or has blown up."""
    if reference.fits(verdict.shape or ()):
        kind = FindingKind.CORRUPT
        message = f"{path}: its log-mel values have blown up, to {verdict.peak:.3g}. Extract the cut again."
    else:
        declared = reference.declared_shape or ()
        said = f"{declared[0]} frames of {declared[1]} values" if reference.is_features else f"shape {declared}"
        kind = FindingKind.MANIFEST
        message = f"it declares {said}, and {path} holds shape {verdict.shape}. Mend the line, or extract it again."
    return Finding(kind, message, archive=path, key=reference.address.key)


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
            verdict = verdict_on(stored.layout.shape, stored.blocks(range(stored.layout.chunks)))
            if footer and not stored.has_sound_footer():
                raise diagnosis.bad_record(path, offset, Malformed("its footer is wrong, though its values read right"))
    except ChunkStoreError as error:
        return verdict._replace(finding=finding_for(error, path, offset, key))
    return verdict
