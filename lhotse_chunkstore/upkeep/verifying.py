"""Reads archives through, or every array that a manifest refers to."""

import functools
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from .. import storage_types
from ..archive import diagnosis
from ..archive.handles import open_source
from ..archive.listing import Record, records_and_gaps
from ..archive.reading import checked_key, open_bounded
from ..archive.scanning import Gap
from ..errors import (
    ChunkStoreError,
    CorruptArchiveError,
    MissingArchiveError,
    StaleKeyError,
    TruncatedArchiveError,
    UnsupportedFormatError,
)
from ..manifests.reading import Entry, Item, place, read_manifest
from ..manifests.references import declared_rows, incomplete, references
from ..workers import Workers

_T = TypeVar("_T")

UNFINISHED = "unfinished"
_KINDS = {
    CorruptArchiveError: "corrupt",
    TruncatedArchiveError: "truncated",
    StaleKeyError: "stale",
    MissingArchiveError: "missing",
    UnsupportedFormatError: "unsupported",
}
_BATCH = 128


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


class Checked(NamedTuple):
    """One stretch of an archive, or one entry of a manifest."""

    findings: list[Finding]
    arrays: int
    size: int = 0
    #: Arrays in other backends, which have no checksums.
    unchecked: int = 0
    entry: Entry | None = None


def verify_archive(path: str, workers: Workers) -> Iterator[Checked]:
    try:
        for batch in workers.map(
            functools.partial(_check_stretches, path), _batches(records_and_gaps(path)), ordered=True
        ):
            yield from batch
    except UnsupportedFormatError as error:
        yield Checked([Finding("unsupported", str(error), path)], 0)


def verify_manifest(path: str, workers: Workers) -> Iterator[Checked]:
    _check_shared.cache_clear()
    for batch in workers.map(functools.partial(_check_entries, path), _batches(read_manifest(path)), ordered=True):
        yield from batch


def _batches(items: Iterator[_T]) -> Iterator[list[_T]]:
    return iter(lambda: list(islice(items, _BATCH)), [])


def _check_array(path: str, key: str, footer: bool = False) -> Finding | None:
    offset = None
    try:
        parsed = checked_key(path, key)
        offset = parsed.offset
        with open_source(path) as source:
            stored = open_bounded(source, parsed)
            deque(stored.blocks(), maxlen=0)
            if footer and not stored.has_sound_footer():
                raise diagnosis.bad_record(path, offset, "its footer is wrong, though its values read right")
    except ChunkStoreError as error:
        return Finding(_KINDS.get(type(error), "unreadable"), str(error), path, offset, key)
    return None


#: Many cuts can share one long recording.
_check_shared = functools.lru_cache(4096)(_check_array)


def _check_stretches(path: str, stretches: list[Record | Gap]) -> list[Checked]:
    results = []
    for each in stretches:
        if isinstance(each, Record):
            finding = _check_array(path, each.key, footer=True)
            results.append(Checked([finding._replace(name=each.name)] if finding else [], 1, each.size))
        else:
            results.append(Checked([_describe_gap(path, each)], 0, each.size))
    return results


def _describe_gap(path: str, gap: Gap) -> Finding:
    if not gap.unfinished:
        error = diagnosis.bad_record(path, gap.offset, f"{gap.size} bytes hold no sound header")
        return Finding("corrupt", str(error), path, gap.offset)
    message = (
        f"{path}: it ends unfinished, {gap.size} bytes after byte {gap.offset}. A writer that is running or was "
        "killed leaves this, and mode='a' removes it. So does a copy that stopped early: verify the manifest."
    )
    return Finding(UNFINISHED, message, path, gap.offset)


def _check_reference(reference: Item) -> Finding | None:
    if problem := incomplete(reference):
        return Finding("manifest", f"{problem}.")
    path, key, declared = reference["storage_path"], reference["storage_key"], declared_rows(reference)
    finding = _check_shared(path, key)
    if finding is None and declared is not None and abs((rows := checked_key(path, key).rows) - declared) > 1:
        return Finding(
            "manifest", f"it declares {declared} frames, and {path} holds {rows}. Extract it again.", path, None, key
        )
    return finding


def _check_entries(path: str, entries: list[Entry]) -> list[Checked]:
    results = []
    for entry in entries:
        found = references(entry.item)
        ours = [each for each in found if each["storage_type"] in storage_types.OURS]
        findings: list[Finding | None] = (
            [Finding("manifest", f"{entry.problem}. The line counts as neither sound nor bad.")]
            if entry.problem
            else []
        )
        findings += map(_check_reference, ours)
        where = place(path, entry.line, entry.label)
        named = [
            each._replace(message=f"{where}: {each.message}", name=entry.label, manifest=path, line=entry.line)
            for each in findings
            if each
        ]
        results.append(Checked(named, len(ours), unchecked=len(found) - len(ours), entry=entry))
    return results
