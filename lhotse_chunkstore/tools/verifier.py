"""Reads archives through, and then checks what manifests refer to."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from typing import TypeVar

from ..archive.keys import parse_key
from ..archive.listing import Record, Stretch, records_and_gaps
from ..errors import ArchiveIOError, ManifestError, UnsupportedFormatError
from ..jobs.executors import Workers
from ..manifests.problems import CutOff, Fault, NotAList, name_line
from ..manifests.reading import Entry, Item, read_manifest
from ..manifests.references import Address, Reference, array_references
from ..progress import ProgressBar
from ..storage.path_map import path_to_read
from .checking import Verdict, check_keys, check_stretches
from .findings import Finding, FindingKind, Tally, dead_link, finding_for
from .inputs import Input, Inputs
from .ledger import Ledger
from .resolving import FolderArchives

_T = TypeVar("_T")

#: Arrays that a worker is sent at a time: enough that sending them costs little beside decoding them.
_TASK_ARRAYS = 128

#: Is given each cut that could be checked, and whether it is sound.
OnCut = Callable[[Item, bool], None]
#: Gives the ledger's number of the archive in which to look for a manifest's array.
_ArchiveFor = Callable[[Address], int]


class _Note(Enum):
    """Something that was not done in the plain way. The paths that it applies to follow the text."""

    SHAR = "{count} manifests keep arrays in Shar's tar files, which cannot be checked"
    PASSED_OVER = "{count} files are not manifests, and were passed over"
    COPIED = (
        "{count} archives were looked for in the folder, and not at the paths that its manifests give, which "
        "`lhotse-chunkstore relocate` can change"
    )
    MAPPED = "{count} archives were looked for where LHOTSE_CHUNKSTORE_PATH_MAP leads"
    OUTSIDE = "{count} archives are not in the folder, and were looked for at the paths that its manifests give"


@dataclass
class VerifyTotals:
    archives: int = 0
    manifests: int = 0
    cuts: int = 0
    bad_cuts: int = 0
    #: Distinct arrays of ours.
    arrays: int = 0
    #: References to arrays in other backends, which have no checksums.
    unchecked_arrays: int = 0
    problems: int = 0
    unfinished: int = 0
    #: Cuts that only a later release can check. They are neither sound nor bad.
    too_new_cuts: int = 0


@dataclass
class Verifier:
    workers: Workers
    ledger: Ledger
    bar: ProgressBar
    on_finding: Callable[[Finding], None]
    on_cut: OnCut | None = None
    totals: VerifyTotals = field(default_factory=VerifyTotals)
    _notes: defaultdict[_Note, Tally] = field(default_factory=lambda: defaultdict(Tally))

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
                for_cuts = verdict if verdict.shape is None else Verdict(verdict.shape)
                self.ledger.add_verdict(archive, stretch.key, for_cuts)
            finding = finding and finding._replace(name=stretch.name)
        if finding:
            self._report(finding)

    def _verify_manifest(self, manifest: Input, folder: FolderArchives | None) -> None:
        """Lists the arrays, decodes those that are new, and reads the manifest again to name the cuts."""
        if folder and not _is_manifest(manifest.path):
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
        for entry in read_manifest(manifest.path):
            self._judge_entry(manifest, entry, archive_for)

    def _queue_arrays(self, manifest: Input, archive_for: _ArchiveFor) -> None:
        has_shar = False
        with contextlib.suppress(ManifestError if manifest.folder else CutOff):  # the second reading meets it again
            for entry in read_manifest(manifest.path):
                for reference in array_references(entry.item):
                    has_shar |= reference.is_in_shar
                    if has_shar and self.on_cut:
                        where = name_line(manifest.path, entry.line, entry.label)
                        raise ManifestError(f"{where}: {reference.problem}.")
                    if not reference.is_in_other_backend and not reference.problem:
                        address = reference.address
                        self.ledger.queue(archive_for(address), address.key)
        if has_shar:
            self._notes[_Note.SHAR].add(manifest.path)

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
        if entry.problem:
            message = f"{entry.problem}. The line counts as neither sound nor bad."
            self._report(Finding(FindingKind.MANIFEST, message).in_entry(manifest.path, entry))
            return
        references = array_references(entry.item)
        if manifest.folder and not references and not str(entry.item.get("type")).endswith("Cut"):
            return  # a folder also holds recordings and supervisions
        findings = []
        for reference in references:
            if reference.is_in_other_backend:
                self.totals.unchecked_arrays += 1
            elif problem := reference.problem:
                findings.append(Finding(FindingKind.MANIFEST, f"{problem}."))
            elif finding := self._judge_reference(manifest.path, reference, archive_for):
                findings.append(finding)
        for finding in findings:
            self._report(finding.in_entry(manifest.path, entry))
        is_bad = any(not finding.too_new for finding in findings)
        self.totals.cuts += 1
        self.totals.bad_cuts += is_bad
        if findings and not is_bad:
            self.totals.too_new_cuts += 1
        elif self.on_cut:
            self.on_cut(entry.item, not is_bad)

    def _judge_reference(self, manifest: str, reference: Reference, archive_for: _ArchiveFor) -> Finding | None:
        address = reference.address
        archive = archive_for(address)
        verdict = self.ledger.verdict(archive, address.key)
        if verdict is None:
            raise ManifestError(f"{manifest}: it changed while it was being verified. Verify it again.")
        if verdict.shape is None or reference.fits(verdict.shape):
            return verdict.finding
        path = self.ledger.path_of(archive)
        declared = reference.declared_shape or ()
        said = f"{declared[0]} frames of {declared[1]} values" if reference.is_features else f"shape {declared}"
        message = f"it declares {said}, and {path} holds shape {verdict.shape}. Mend the line, or extract it again."
        return Finding(FindingKind.MANIFEST, message, archive=path, key=address.key)

    def _report(self, finding: Finding) -> None:
        if finding.kind is FindingKind.UNFINISHED:
            self.totals.unfinished += 1
        else:
            self.totals.problems += 1
        self.on_finding(finding)


def _is_manifest(path: str) -> bool:
    """A file with such a name may hold settings, or a list of something else."""
    try:
        first = next(read_manifest(path), None)
    except NotAList:
        return False
    return not (first and first.problem and first.problem.fault is Fault.NOT_A_CUT)


def _tasks(items: Iterator[_T]) -> Iterator[list[_T]]:
    while task := list(islice(items, _TASK_ARRAYS)):
        yield task
