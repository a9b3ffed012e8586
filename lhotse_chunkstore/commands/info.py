"""What the manifests of a survey come to: their hours, and which bytes of a folder's archives they use.

Lists and sums up arrays, from their headers alone.
"""

import math
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..archive.contents import LaterRecord, Record, Stretch, record_at, records_and_gaps
from ..archive.format import FILE_HEADER_SIZE, parse_key
from ..backends.check import Contents
from ..errors import ChunkStoreError, ManifestError
from ..jobs.databases import scratch_database
from ..manifests.corpus import is_manifest
from ..manifests.formats import CutOff
from ..manifests.items import Entry, digest
from ..manifests.reader import read_manifest
from ..manifests.references import STORAGE_FIELDS, Address, Reference, array_references
from ..storage.locations import FileByPath, path_to_read
from ..storage.outages import OutageBudget
from .findings import Finding, FindingKind, dead_link, finding_for
from .inventory import FolderFiles, Input, Inputs, Ledger, Verdict

_SCHEMA = """
CREATE TABLE seen (digest TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE used (archive INTEGER, key TEXT, size INTEGER, PRIMARY KEY (archive, key)) WITHOUT ROWID;
"""


class Usage:
    """It counts a cut or an array once, also when a combined manifest repeats its splits."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._db.executescript(_SCHEMA)
        self.cut_seconds = self.stored_seconds = 0.0

    def is_new(self, *fields: object) -> bool:
        return self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (digest(list(fields)),)).rowcount == 1

    def add_cut(self, entry: Entry) -> bool:
        """Returns whether it is new. A feature set's items hold frames, and are no cuts."""
        seconds = _seconds_of(entry.item)
        is_new = "id" in entry.item and self.is_new(entry.label, entry.item.get("start"), seconds)
        self.cut_seconds += seconds * is_new
        return is_new

    def add_features(self, reference: Reference) -> None:
        """Call it once for each array."""
        if reference.is_features:
            self.stored_seconds += _number(reference.description.get("duration"))

    def add_record(self, archive: int, key: str) -> None:
        parsed = parse_key(key)
        self._db.execute("INSERT OR IGNORE INTO used VALUES (?, ?, ?)", (archive, key, parsed.size if parsed else 0))

    def bytes_used_of(self, archive: int) -> int:
        """With the file's header, unless there are none."""
        size = int(self._db.execute("SELECT total(size) FROM used WHERE archive = ?", (archive,)).fetchone()[0])
        return size and size + FILE_HEADER_SIZE


def _seconds_of(cut: object) -> float:
    """A mix lasts until its last track ends."""
    if not isinstance(cut, dict):
        return 0
    return max([_number(cut.get("duration")), *_ends_of(cut.get("tracks"))])


def _ends_of(tracks: object) -> Iterator[float]:
    for track in tracks if isinstance(tracks, list) else ():
        if isinstance(track, dict):
            yield _number(track.get("offset")) + _seconds_of(track.get("cut"))


def _number(value: object) -> float:
    return float(value) if isinstance(value, (int, float)) and 0 <= value < 1e12 else 0.0


#: So many cuts share one wait for an object store that is down.
_CUTS_PER_GROUP = 1000

#: Is given a record, and the first cut that refers to it if it comes from a manifest.
OnRecord = Callable[[Record, str | None], object]


@dataclass
class Summary:
    archives: int = 0
    arrays: int = 0
    frames: int = 0
    values: int = 0
    bytes: int = 0
    damaged_bytes: int = 0
    unfinished_bytes: int = 0
    #: Bytes of records that only a later release can describe.
    too_new_bytes: int = 0
    cuts: int = 0
    #: Arrays of the manifests that are in other backends.
    other_arrays: int = 0
    manifests: int = 0
    #: Of the distinct cuts that have arrays, and of the features that are stored for them.
    hours: float = 0.0
    stored_hours: float = 0.0
    #: The rest is for folders with manifests. These are the bytes of their archives that a manifest refers to.
    bytes_in_use: int | None = None
    unreferenced_archives: list[dict[str, Any]] = field(default_factory=list)
    #: Arrays of ours that their manifests refer to, and their archives do not hold.
    arrays_elsewhere: int = 0
    #: Arrays by codec, tick_power and dtype.
    codecs: Counter[tuple[str, int | None, str]] = field(default_factory=Counter)

    @property
    def bits_per_value(self) -> float | None:
        return self.bytes * 8 / self.values if self.values else None

    def add(self, item: Stretch) -> None:
        if isinstance(item, Record):
            self.arrays += 1
            self.frames += item.shape[0] if item.shape else 0
            self.values += math.prod(item.shape)
            self.codecs[item.codec, item.tick_power, item.dtype.name] += 1
        elif isinstance(item, LaterRecord):
            self.too_new_bytes += item.size
        elif item.unfinished:
            self.unfinished_bytes += item.size
        else:
            self.damaged_bytes += item.size


class SurveyReport(NamedTuple):
    summary: Summary
    #: Whether there were no findings, so that nothing is left out of the summary.
    complete: bool


def survey(inputs: Inputs, on_record: OnRecord, on_finding: Callable[[Finding], None]) -> SurveyReport:
    """Counts each array once. A manifest brings only the arrays that it refers to."""
    with scratch_database() as database:
        surveyor = _Surveyor(Ledger(database), Usage(database), on_record, on_finding)
        for link in inputs.dead_links:
            surveyor.report(dead_link(link))
        for archive in inputs.archives:
            surveyor.add_archive(archive.path, remember=bool(inputs.manifests))
        folders = {folder: FolderFiles(folder) for folder in inputs.folders}
        for manifest in inputs.manifests:
            surveyor.add_manifest(manifest, folders.get(manifest.folder or ""))
        surveyor.sum_up_usage(inputs)
    return SurveyReport(surveyor.summary, surveyor.complete)


@dataclass
class _Surveyor:
    ledger: Ledger
    usage: Usage
    on_record: OnRecord
    on_finding: Callable[[Finding], None]
    summary: Summary = field(default_factory=Summary)
    complete: bool = True
    _patience: OutageBudget = field(default_factory=OutageBudget)

    def report(self, finding: Finding) -> None:
        self.complete = False
        self.on_finding(finding)

    def add_archive(self, path: str, remember: bool) -> None:
        archive = self.ledger.archive_id(path)
        self.summary.archives += self.ledger.first_sight(archive)
        self.summary.bytes += FileByPath(path).size()
        for stretch in records_and_gaps(path):
            self.summary.add(stretch)
            if isinstance(stretch, LaterRecord):
                self.report(finding_for(stretch.error, path, stretch.offset))
            elif isinstance(stretch, Record):
                if remember:
                    self.ledger.add_verdict(archive, stretch.key, Verdict(Contents(stretch.shape)))
                self.on_record(stretch, None)

    def add_manifest(self, manifest: Input, folder: FolderFiles | None) -> None:
        """A ``folder``'s manifest adds no record, since the folder's archives are counted whole."""
        self.ledger.begin_manifest()
        try:
            if folder and not is_manifest(manifest.path):
                return
            self.summary.manifests += 1
            for number, entry in enumerate(read_manifest(manifest.path)):
                if number % _CUTS_PER_GROUP == 0:
                    self._patience = OutageBudget()
                with self._patience.shared():
                    findings = self._add_entry(entry, manifest, folder)
                for finding in findings:
                    self.report(finding.in_entry(manifest.path, entry))
        except ManifestError as error:
            if folder is None and not isinstance(error, CutOff):
                raise
            self.report(Finding(FindingKind.MANIFEST, str(error), manifest=manifest.path))

    def sum_up_usage(self, inputs: Inputs) -> None:
        summary = self.summary
        summary.hours, summary.stored_hours = self.usage.cut_seconds / 3600, self.usage.stored_seconds / 3600
        if not (inputs.folders and summary.manifests):
            return
        summary.bytes_in_use = 0
        for archive in (each.path for each in inputs.archives if each.folder):
            used, size = self.usage.bytes_used_of(self.ledger.archive_id(archive)), FileByPath(archive).size()
            summary.bytes_in_use += min(used, size)
            if not used:
                summary.unreferenced_archives.append({"path": archive, "bytes": size})

    def _add_entry(self, entry: Entry, manifest: Input, folder: FolderFiles | None) -> list[Finding]:
        if entry.problem:
            return [Finding(FindingKind.MANIFEST, f"{entry.problem}.")]
        references = array_references(entry.item)
        is_new = bool(references) and self.usage.add_cut(entry)
        self.summary.cuts += is_new or folder is None
        findings = (self._add_reference(reference, entry.label, manifest, folder) for reference in references)
        return list(filter(None, findings))

    def _add_reference(
        self, reference: Reference, cut: str, manifest: Input, folder: FolderFiles | None
    ) -> Finding | None:
        is_new = reference.is_in_shar or self.usage.is_new(*map(reference.fields.get, STORAGE_FIELDS))
        if is_new:
            self.usage.add_features(reference)
        if reference.is_in_other_backend:
            self.summary.other_arrays += is_new
            return None
        if problem := reference.problem:
            return Finding(FindingKind.MANIFEST, f"{problem}.")
        _, path, key = reference.address
        if folder is None:
            self.usage.add_record(self.ledger.archive_id(path_to_read(path)), key)
            return self._add_array(reference.address, cut).finding
        archive = self.ledger.archive_id((folder.resolve(manifest.path, reference.address) or reference.address).path)
        self.usage.add_record(archive, key)
        self.summary.arrays_elsewhere += is_new and not self.ledger.verdict(archive, key)
        return None

    def _add_array(self, address: Address, cut: str) -> Verdict:
        address = address._replace(path=path_to_read(address.path))
        archive = self.ledger.archive_id(address.path)
        if verdict := self.ledger.verdict(archive, address.key):
            return verdict
        self.summary.archives += self.ledger.first_sight(archive)
        try:
            record = record_at(address.path, address.key)
        except ChunkStoreError as error:
            verdict = Verdict(None, finding_for(error, self.ledger.path_of(archive), key=address.key))
        else:
            verdict = Verdict(Contents(record.shape))
            self.summary.add(record)
            self.summary.bytes += record.size
            self.on_record(record, cut)
        self.ledger.add_verdict(archive, address.key, verdict)
        return verdict
