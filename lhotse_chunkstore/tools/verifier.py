"""Reads archives through, and then checks what manifests refer to."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from typing import TypeVar

from ..archive.keys import parse_key
from ..archive.listing import Record, Stretch, records_and_gaps
from ..errors import ArchiveIOError, ManifestError, UnsupportedFormatError
from ..foreign.shar import Shards
from ..jobs.executors import Workers
from ..manifests.folders import is_manifest
from ..manifests.problems import CutOff, name_line
from ..manifests.reading import Entry, Item, read_manifest
from ..manifests.references import Address, Reference, array_references
from ..progress import ProgressBar
from ..storage.path_map import path_to_read
from .checking import TASK_ARRAYS, Verdict, check_keys, check_stretches, is_blown_up, not_as_declared
from .findings import Finding, FindingKind, Tally, dead_link, finding_for
from .inputs import Input, Inputs
from .ledger import Ledger
from .other_backends import OtherArrays
from .resolving import FolderArchives

_T = TypeVar("_T")

#: Is given each cut that could be checked, and whether it is sound.
OnCut = Callable[[Item, bool], None]
#: Gives the ledger's number of the archive in which to look for a manifest's array.
_ArchiveFor = Callable[[Address], int]


class _Note(Enum):
    """Something that is no problem, and that the user should know. What it applies to follows the text."""

    SHAR = "{count} manifests keep arrays in Shar's tar files, which were not checked"
    PASSED_OVER = "{count} files are not manifests, and were passed over"
    COPIED = (
        "{count} archives were looked for in the folder, and not at the paths that its manifests give, which "
        "`lhotse-chunkstore relocate` can change"
    )
    MAPPED = "{count} archives were looked for where LHOTSE_CHUNKSTORE_PATH_MAP leads"
    OUTSIDE = "{count} archives are not in the folder, and were looked for at the paths that its manifests give"
    DOUBTFUL = "{count} cuts may come from the other architecture (x86 or ARM), and their values do not show it clearly"
    CUTS_NOT_FINITE = "{count} cuts use arrays with NaN or infinite values, which is no damage, but can stop a training"
    RECORDS_NOT_FINITE = "{count} records hold NaN or infinite values, as they were written"


@dataclass
class VerifyTotals:
    archives: int = 0
    manifests: int = 0
    cuts: int = 0
    bad_cuts: int = 0
    #: Distinct arrays that were checked.
    arrays: int = 0
    #: Distinct arrays in other backends that were not.
    unchecked_arrays: int = 0
    problems: int = 0
    unfinished: int = 0
    #: Cuts that only a later release can check. They are neither sound nor bad.
    too_new_cuts: int = 0
    #: Bad cuts whose only fault is that stock Lhotse misreads them on this kind of processor.
    other_architecture_cuts: int = 0


@dataclass
class Verifier:
    workers: Workers
    ledger: Ledger
    others: OtherArrays
    all_backends: bool
    bar: ProgressBar
    on_finding: Callable[[Finding], None]
    on_cut: OnCut | None = None
    totals: VerifyTotals = field(default_factory=VerifyTotals)
    _notes: defaultdict[_Note, Tally] = field(default_factory=lambda: defaultdict(Tally))
    _shards: Shards = field(default_factory=Shards)

    def verify(self, inputs: Inputs) -> None:
        for link in inputs.dead_links:
            self._report(dead_link(link))
        for archive in inputs.archives:
            self._verify_archive(archive.path, remember=bool(inputs.manifests))
        folders = {folder: FolderArchives(folder, archives) for folder, archives in inputs.folders.items()}
        for manifest in inputs.manifests:
            try:
                self._verify_manifest(manifest, folders.get(manifest.folder or ""))
            except ManifestError as error:
                if manifest.folder is None and not isinstance(error, CutOff):
                    raise
                self._report(Finding(FindingKind.MANIFEST, str(error), manifest=manifest.path))

    def notes(self) -> list[str]:
        return [f"{note.value.format(count=f'{paths.count:,}')}: {paths}." for note, paths in self._notes.items()]

    def _verify_archive(self, path: str, remember: bool) -> None:
        """With ``remember``, manifests that come later need not decode its arrays again."""
        archive = self.ledger.archive_id(path)
        self.totals.archives += 1
        check = functools.partial(check_stretches, path)
        try:
            for results in self.workers.map(check, _tasks(records_and_gaps(path)), ordered=True):
                for stretch, verdict in results:
                    self._take_verdict(stretch, verdict, archive if remember else None)
        except (UnsupportedFormatError, ArchiveIOError) as error:
            self._report(finding_for(error, path))

    def _take_verdict(self, stretch: Stretch, verdict: Verdict, archive: int | None) -> None:
        self.bar.update(stretch.size)
        finding = verdict.finding
        if isinstance(stretch, Record):
            self.totals.arrays += 1
            if archive is not None:
                # An array that reads has at worst a wrong footer, which does not trouble a cut.
                for_cuts = verdict if verdict.shape is None else verdict._replace(finding=None)
                self.ledger.add_verdict(archive, stretch.key, for_cuts)
            if not verdict.is_finite:
                self._notes[_Note.RECORDS_NOT_FINITE].add(repr(stretch.name))
            finding = finding and finding._replace(name=stretch.name)
        if finding:
            self._report(finding)

    def _verify_manifest(self, manifest: Input, folder: FolderArchives | None) -> None:
        """Lists the arrays, decodes those that are new, and reads the manifest again to name the cuts."""
        if folder and not is_manifest(manifest.path):
            self._notes[_Note.PASSED_OVER].add(manifest.path)
            return
        self.totals.manifests += 1
        self.ledger.begin_manifest()
        archive_for = functools.partial(self._archive_for, manifest, folder)
        self._queue_arrays(manifest, archive_for)
        for results in self.workers.map(check_keys, _tasks(self.ledger.queued()), ordered=False):
            for path, key, verdict in results:
                self.ledger.add_verdict(self.ledger.archive_id(path), key, verdict)
                self.totals.arrays += 1
                self.bar.update(parsed.size if (parsed := parse_key(key)) else 0)
        for size in self.others.check_new(self.workers) if self.all_backends else ():
            self.bar.update(size)
        for entry in self._entries(manifest):
            self._judge_entry(manifest, entry, archive_for)

    def _entries(self, manifest: Input) -> Iterator[Entry]:
        """Cuts that are to be written out must stay as they are, so Shar's get no fields then."""
        return (
            self._shards.read(manifest.path) if self.all_backends and not self.on_cut else read_manifest(manifest.path)
        )

    def _queue_arrays(self, manifest: Input, archive_for: _ArchiveFor) -> None:
        has_shar = False
        with contextlib.suppress(ManifestError if manifest.folder else CutOff):  # the second reading meets it again
            for entry in self._entries(manifest):
                for reference in [] if entry.problem else array_references(entry.item):
                    has_shar |= reference.is_in_shar
                    if has_shar and self.on_cut:
                        where = name_line(manifest.path, entry.line, entry.label)
                        raise ManifestError(f"{where}: {reference.problem}.")
                    if reference.problem:
                        continue
                    if reference.is_in_other_backend:
                        self._add_other_array(manifest, reference)
                    else:
                        self.ledger.queue(archive_for(reference.address), reference.address.key)
        if has_shar:
            self._notes[_Note.SHAR].add(manifest.path)

    def _add_other_array(self, manifest: Input, reference: Reference) -> None:
        address = _address_to_read(manifest, reference)
        if not self.others.add(address, reference.declared_values):
            return
        if not self.all_backends:
            self.totals.unchecked_arrays += 1
            return
        self.totals.arrays += 1
        subject = self.others.subject(address)
        is_outside = manifest.folder and not subject.startswith(os.path.join(os.path.realpath(manifest.folder), ""))
        is_mapped = address != reference.address
        if (is_outside or is_mapped) and self.ledger.first_sight(self.ledger.archive_id(subject)):
            self._notes[_Note.MAPPED if is_mapped else _Note.OUTSIDE].add(subject)

    def _archive_for(self, manifest: Input, folder: FolderArchives | None, address: Address) -> int:
        path = address.path
        if folder is None:
            mapped = path_to_read(path)
            archive_id = self.ledger.archive_id(mapped)
            if mapped != path and self.ledger.first_sight(archive_id):
                self._notes[_Note.MAPPED].add(mapped)
            return archive_id
        archive = self.ledger.resolved(path)
        if archive is None:
            found = folder.resolve(manifest, path, address.key)
            archive = self.ledger.archive_id(found)
            self.ledger.resolve(path, archive)
            is_plain = found == path and folder.holds(path)
            if not is_plain and self.ledger.first_sight(archive):
                self._notes[_Note.OUTSIDE if found == path else _Note.COPIED].add(path)
        return archive

    def _judge_entry(self, manifest: Input, entry: Entry, archive_for: _ArchiveFor) -> None:
        if entry.problem and not entry.item:
            message = f"{entry.problem}. The line counts as neither sound nor bad."
            self._report(Finding(FindingKind.MANIFEST, message).in_entry(manifest.path, entry))
            return
        references = array_references(entry.item)
        if manifest.folder and not references and not str(entry.item.get("type")).endswith("Cut"):
            return  # a folder also holds recordings and supervisions
        if entry.problem:  # with a field of Shar's
            verdicts = [Verdict(None, Finding(FindingKind.CORRUPT, f"{entry.problem}.", archive=manifest.path))]
        else:
            verdicts = [self._judge_reference(manifest, reference, archive_for) for reference in references]
        findings = [verdict.finding for verdict in verdicts if verdict.finding]
        for finding in findings:
            self._report(finding.in_entry(manifest.path, entry))
        if not all(verdict.is_finite for verdict in verdicts):
            self._notes[_Note.CUTS_NOT_FINITE].add(repr(entry.label))
        if any(verdict.doubtful for verdict in verdicts):
            self._notes[_Note.DOUBTFUL].add(repr(entry.label))
        is_bad = any(not finding.too_new for finding in findings)
        self.totals.cuts += 1
        self.totals.bad_cuts += is_bad
        self.totals.other_architecture_cuts += {finding.kind for finding in findings} == {FindingKind.ARCHITECTURE}
        if findings and not is_bad:
            self.totals.too_new_cuts += 1
        elif self.on_cut:
            self.on_cut(entry.item, not is_bad)

    def _judge_reference(self, manifest: Input, reference: Reference, archive_for: _ArchiveFor) -> Verdict:
        is_other = reference.is_in_other_backend
        if self.all_backends and reference.fields.get("storage_type") == "shar":  # no tar file has filled it
            return Verdict(None, Finding(FindingKind.MISSING, f"{reference.problem}.", archive=manifest.path))
        if reference.is_in_shar or (is_other and not self.all_backends):
            self.totals.unchecked_arrays += reference.problem is not None  # the others were counted once each
            return Verdict(None)
        if problem := reference.problem:
            return Verdict(None, Finding(FindingKind.MANIFEST, f"{problem}."))
        address = _address_to_read(manifest, reference) if is_other else reference.address
        verdict = self.others.verdict(address) if is_other else self.ledger.verdict(archive_for(address), address.key)
        if verdict is None:
            raise ManifestError(f"{manifest.path}: it changed while it was being verified. Verify it again.")
        has_blown_up = self.all_backends and is_blown_up(reference, verdict)
        if verdict.shape is None or (reference.fits(verdict.shape) and not has_blown_up):
            return verdict
        path = self.others.subject(address) if is_other else self.ledger.path_of(archive_for(address))
        return verdict._replace(finding=not_as_declared(reference, verdict, path))

    def _report(self, finding: Finding) -> None:
        if finding.kind is FindingKind.UNFINISHED:
            self.totals.unfinished += 1
        else:
            self.totals.problems += 1
        self.on_finding(finding)


def _address_to_read(manifest: Input, reference: Reference) -> Address:
    """For another backend. As for ours, the path map applies to a manifest that was named itself."""
    address = reference.address
    return address if manifest.folder else address._replace(path=path_to_read(address.path))


def _tasks(items: Iterator[_T]) -> Iterator[list[_T]]:
    while task := list(islice(items, TASK_ARRAYS)):
        yield task
