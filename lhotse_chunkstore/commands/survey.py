"""The survey of archives and manifests from their headers alone, which ``info`` sums up and ``ls`` lists.

It counts a cut or an array once, also when a combined manifest repeats its splits. An archive brings all its records,
and a manifest that was named itself brings those that it refers to. A folder's manifest brings none, since the folder's
archives are counted whole: it shows which of their bytes are in use. ``other_backends.py`` sizes the arrays that
are not ours.
"""

import contextlib
import math
import sqlite3
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..archive.contents import LaterRecord, Record, Stretch, record_at, records_and_gaps
from ..archive.format import FILE_HEADER_SIZE, parse_key
from ..errors import ChunkStoreError, ManifestError
from ..jobs.databases import DiskDict, scratch_database
from ..manifests.items import Entry, digest
from ..manifests.reader import read_manifest
from ..manifests.references import STORAGE_FIELDS, Reference, array_references
from ..storage.locations import FileByPath
from ..storage.outages import OutageBudget
from .findings import Finding, OnFinding, finding_for
from .inputs import Input, Inputs
from .inspection import Inspection, KnownFile, KnownFiles
from .other_backends import OtherBackends, OtherSummary

#: The number of cuts that share one wait for an object store that is down.
_CUTS_PER_GROUP = 1000

#: A function that is given each record, and the id of the first cut that refers to it if it comes from a manifest.
OnRecord = Callable[[Record, str | None], object]


@dataclass
class Summary:
    """What a survey has counted. The fields are public: ``info --json`` prints them."""

    archives: int = 0
    arrays: int = 0
    frames: int = 0
    values: int = 0
    bytes: int = 0
    damaged_bytes: int = 0
    unfinished_bytes: int = 0
    #: The bytes of records that only a later release can describe.
    too_new_bytes: int = 0
    cuts: int = 0
    #: The manifests' arrays that are in other backends.
    other_arrays: int = 0
    manifests: int = 0
    #: The hours of the distinct cuts that have arrays.
    hours: float = 0.0
    #: The hours of the features that are stored for them.
    stored_hours: float = 0.0
    #: The bytes of the folders' archives that a manifest refers to. None without both a folder and a manifest.
    bytes_in_use: int | None = None
    #: The path and the size of each of those archives that no manifest refers to.
    unreferenced_archives: list[dict[str, Any]] = field(default_factory=list)
    #: The arrays that the folders' manifests refer to, and the folders do not hold.
    arrays_elsewhere: int = 0
    #: The number of arrays with each codec, tick power and dtype.
    codecs: Counter[tuple[str, int | None, str]] = field(default_factory=Counter)
    #: What is in other backends. The archives, arrays, frames, values and bytes above are only ours.
    other_backends: OtherSummary = field(default_factory=OtherSummary)

    @property
    def total_bytes(self) -> int:
        return self.bytes + self.other_backends.bytes + self.other_backends.unreferenced_bytes

    @property
    def bits_per_value(self) -> float | None:
        return self.bytes * 8 / self.values if self.values else None

    def add(self, stretch: Stretch) -> None:
        """Counts a record or a gap. It leaves ``bytes`` to the caller, who may count the whole archive's."""
        if isinstance(stretch, Record):
            self.arrays += 1
            self.frames += stretch.shape[stretch.time_axis] if stretch.shape else 0
            self.values += math.prod(stretch.shape)
            self.codecs[stretch.codec, stretch.tick_power, stretch.dtype.name] += 1
        elif isinstance(stretch, LaterRecord):
            self.too_new_bytes += stretch.size
        elif stretch.unfinished:
            self.unfinished_bytes += stretch.size
        else:
            self.damaged_bytes += stretch.size


class SurveyReport(NamedTuple):
    """The result of a survey."""

    summary: Summary
    #: Whether there were no findings, so that nothing is left out of the summary.
    complete: bool


def survey(inputs: Inputs, on_record: OnRecord, on_finding: OnFinding, size_others: bool = False) -> SurveyReport:
    """Reads the headers of the inputs' records, and returns what they and the manifests come to.

    With ``size_others`` it also looks at the files of other backends, and reads a sample of their arrays.
    """
    with scratch_database() as database:
        surveyor = _Surveyor(inputs, database, on_record, on_finding, size_others)
        surveyor.run()
        return surveyor.sum_up()


class _Surveyor(Inspection):
    def __init__(
        self,
        inputs: Inputs,
        database: sqlite3.Connection,
        on_record: OnRecord,
        on_finding: OnFinding,
        size_others: bool,
    ) -> None:
        super().__init__(inputs)
        self._on_record, self._on_finding = on_record, on_finding
        self._summary, self._complete = Summary(), True
        self._cut_seconds = self._stored_seconds = 0.0
        self._taken: list[Input] = []
        self._files = KnownFiles(database)
        self._others = OtherBackends(database, self.finder) if size_others else None
        #: The archives, cuts and arrays that have been counted, and the records whose bytes count as in use.
        self._counted: DiskDict[None] = DiskDict(database)
        #: The records that have been looked at, by archive and key. Each has its finding, or an empty list.
        self._records: DiskDict[list[Finding]] = DiskDict(database)
        #: The bytes that manifests use of each of the folders' archives.
        self._bytes_used = {self._files.archive(each.path): 0 for each in inputs.archives if each.folder}

    def report(self, finding: Finding) -> None:
        self._complete = False
        self._on_finding(finding)

    def take_archive(self, path: str) -> None:
        archive = self._files.archive(path)
        self._count_archive(archive)
        self._summary.bytes += FileByPath(path).size()
        for stretch in records_and_gaps(path):
            self._summary.add(stretch)
            if isinstance(stretch, LaterRecord):
                self.report(finding_for(stretch.error, path, stretch.offset))
            elif isinstance(stretch, Record):
                if self.inputs.manifests:
                    self._records[archive.number, stretch.key] = []
                self._on_record(stretch, None)

    def take_manifest(self, manifest: Input) -> None:
        self._summary.manifests += 1
        self._taken.append(manifest)
        for number, entry in enumerate(read_manifest(manifest.path)):
            if number % _CUTS_PER_GROUP == 0:
                budget = OutageBudget()
            with budget.shared():
                findings = self._take_entry(manifest, entry)
            for finding in findings:
                self.report(finding.in_entry(manifest.path, entry))

    def sum_up(self) -> SurveyReport:
        """Returns the report, after the run."""
        summary = self._summary
        summary.hours = self._cut_seconds / 3600
        summary.stored_hours = self._stored_seconds / 3600
        if self.inputs.folders and summary.manifests:
            summary.bytes_in_use = 0
            for archive, used in self._bytes_used.items():
                size = FileByPath(archive.path).size()
                if used:
                    summary.bytes_in_use += min(FILE_HEADER_SIZE + used, size)
                else:
                    summary.unreferenced_archives.append({"path": archive.path, "bytes": size})
        if self._others:
            for manifest in self._taken if self._others.has_arrays and summary.arrays else ():
                self._sample_ours(self._others, manifest)
            summary.other_backends = self._others.sum_up(self.inputs.folders, self.inputs.other_files)
        return SurveyReport(summary, self._complete)

    def _take_entry(self, manifest: Input, entry: Entry) -> list[Finding]:
        """Counts a cut and its arrays, and returns what is wrong with them."""
        if entry.problem:
            return [Finding.of(entry.problem)]
        references = array_references(entry.item)
        is_cut_with_arrays = bool(references) and "id" in entry.item  # a feature set's items have no id
        seconds = _seconds_of(entry.item)
        is_new = is_cut_with_arrays and self._is_new([entry.label, entry.item.get("start"), seconds])
        if is_new:
            self._cut_seconds += seconds
        if is_new or (manifest.folder is None and not is_cut_with_arrays):
            self._summary.cuts += 1

        findings = []
        for reference in references:
            findings += self._take_reference(manifest, reference, entry.label)
        return findings

    def _take_reference(self, manifest: Input, reference: Reference, cut_id: str) -> list[Finding]:
        is_new = reference.is_in_shar or self._is_new([reference.fields.get(name) for name in STORAGE_FIELDS])
        if is_new and reference.is_features:
            self._stored_seconds += _as_seconds(reference.description.get("duration"))
        if reference.is_in_other_backend:
            self._summary.other_arrays += is_new
            return self._take_other(self._others, manifest, reference, is_new) if self._others else []
        if problem := reference.problem:
            return [Finding.of(problem)]

        given = reference.address
        _, path, key = self.address_to_read(manifest, given) or given
        archive = self._files.archive(path)
        self._count_as_used(archive, key)
        if manifest.folder:
            self._summary.arrays_elsewhere += is_new and (archive.number, key) not in self._records
            return []
        findings = self._records.get((archive.number, key))
        if findings is None:
            findings = self._records[archive.number, key] = self._take_record(archive, path, key, cut_id)
        return findings

    def _sample_ours(self, others: OtherBackends, manifest: Input) -> None:
        """Adds a manifest's intact records to the estimate. Only a mixed corpus pays for this second pass."""
        with contextlib.suppress(ManifestError):  # the first pass has reported it
            for entry in read_manifest(manifest.path):
                for reference in () if entry.problem else array_references(entry.item):
                    if reference.is_in_other_backend or reference.problem:
                        continue
                    address = self.address_to_read(manifest, reference.address) or reference.address
                    if self._records.get((self._files.archive(address.path).number, address.key)) == []:
                        others.sample(reference, address)

    def _take_other(self, others: OtherBackends, manifest: Input, reference: Reference, is_new: bool) -> list[Finding]:
        """Counts an array of another backend, and returns what is wrong with its file."""
        if reference.is_in_shar:
            others.take_unsized()
            return []
        if problem := reference.problem:
            return [Finding.of(problem)]
        address = self.address_to_read(manifest, reference.address)
        if address is None:
            self._summary.arrays_elsewhere += is_new
            return []
        problem = others.take(manifest, reference, address, is_new)
        return [Finding.of(problem, address.path, address.key)] if problem else []

    def _take_record(self, archive: KnownFile, path: str, key: str, cut_id: str) -> list[Finding]:
        """Reads the header of a record that a cut refers to, and counts it. ``path`` is the cut's spelling."""
        self._count_archive(archive)
        try:
            record = record_at(path, key)
        except ChunkStoreError as error:
            return [finding_for(error, archive.path, key=key)]
        self._summary.add(record)
        self._summary.bytes += record.size
        self._on_record(record, cut_id)
        return []

    def _count_archive(self, archive: KnownFile) -> None:
        self._summary.archives += self._counted.add(archive.number)

    def _count_as_used(self, archive: KnownFile, key: str) -> None:
        if archive in self._bytes_used and self._counted.add((archive.number, key)):
            parsed = parse_key(key)
            self._bytes_used[archive] += parsed.size if parsed else 0

    def _is_new(self, fields: list[object]) -> bool:
        """Returns whether these fields, which name a cut or an array, are met for the first time."""
        return self._counted.add(digest(fields))


def _seconds_of(cut: object) -> float:
    """Returns the duration of a cut. A mix lasts until its last track ends."""
    if not isinstance(cut, dict):
        return 0
    seconds, tracks = _as_seconds(cut.get("duration")), cut.get("tracks")
    for track in tracks if isinstance(tracks, list) else ():
        if isinstance(track, dict):
            end = _as_seconds(track.get("offset")) + _seconds_of(track.get("cut"))
            seconds = max(seconds, end)
    return seconds


def _as_seconds(value: object) -> float:
    """Returns a field's value as a time, or 0 if it cannot be one."""
    return float(value) if isinstance(value, (int, float)) and 0 <= value < 1e12 else 0.0
