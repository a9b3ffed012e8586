"""Lists and sums up arrays, from their headers alone."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..archive.listing import LaterRecord, Record, Stretch, record_at, records_and_gaps
from ..errors import ChunkStoreError
from ..jobs.scratch import scratch_database
from ..manifests.problems import CutOff
from ..manifests.reading import Entry, read_manifest
from ..manifests.references import Address, array_references
from ..storage.locations import PathSource
from ..storage.path_map import path_to_read
from ..storage.patience import Patience
from .checking import Verdict
from .findings import Finding, FindingKind, dead_link, finding_for
from .inputs import Inputs
from .ledger import Ledger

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
    #: References of manifests to arrays in other backends.
    other_arrays: int = 0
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
        surveyor = _Surveyor(Ledger(database), on_record, on_finding)
        for link in inputs.dead_links:
            surveyor.report(dead_link(link))
        for archive in inputs.archives:
            surveyor.add_archive(archive.path, remember=bool(inputs.manifests))
        for manifest in inputs.manifests:
            surveyor.add_manifest(manifest.path)
    return SurveyReport(surveyor.summary, surveyor.complete)


@dataclass
class _Surveyor:
    ledger: Ledger
    on_record: OnRecord
    on_finding: Callable[[Finding], None]
    summary: Summary = field(default_factory=Summary)
    complete: bool = True
    _patience: Patience = field(default_factory=Patience)

    def report(self, finding: Finding) -> None:
        self.complete = False
        self.on_finding(finding)

    def add_archive(self, path: str, remember: bool) -> None:
        archive = self.ledger.archive_id(path)
        self.summary.archives += self.ledger.first_sight(archive)
        self.summary.bytes += PathSource(path).size()
        for stretch in records_and_gaps(path):
            self.summary.add(stretch)
            if isinstance(stretch, LaterRecord):
                self.report(finding_for(stretch.error, path, stretch.offset))
            elif isinstance(stretch, Record):
                if remember:
                    self.ledger.add_verdict(archive, stretch.key, Verdict(stretch.shape))
                self.on_record(stretch, None)

    def add_manifest(self, path: str) -> None:
        try:
            for entry in read_manifest(path):
                if self.summary.cuts % _CUTS_PER_GROUP == 0:
                    self._patience = Patience()
                with self._patience.shared():
                    findings = self._add_entry(entry)
                for finding in findings:
                    self.report(finding.in_entry(path, entry))
        except CutOff as error:
            self.report(Finding(FindingKind.MANIFEST, str(error), manifest=path))

    def _add_entry(self, entry: Entry) -> list[Finding]:
        if entry.problem:
            return [Finding(FindingKind.MANIFEST, f"{entry.problem}.")]
        self.summary.cuts += 1
        findings = []
        for reference in array_references(entry.item):
            if reference.is_in_other_backend:
                self.summary.other_arrays += 1
            elif problem := reference.problem:
                findings.append(Finding(FindingKind.MANIFEST, f"{problem}."))
            elif finding := self._add_array(reference.address, entry.label).finding:
                findings.append(finding)
        return findings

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
            verdict = Verdict(record.shape)
            self.summary.add(record)
            self.summary.bytes += record.size
            self.on_record(record, cut)
        self.ledger.add_verdict(archive, address.key, verdict)
        return verdict
