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
from ..backends import kaldi
from ..backends.check import check
from ..backends.shar import BrokenShard, Shards
from ..errors import ArchiveIOError, ManifestError, UnsupportedFormatError
from ..features.roles import role_of
from ..features.types import declared_by
from ..jobs.executors import Workers
from ..manifests.folders import is_manifest
from ..manifests.problems import CutOff, name_line
from ..manifests.reading import Entry, Item, read_manifest
from ..manifests.references import Address, Reference, array_references
from ..progress import ProgressBar
from ..storage.path_map import path_to_read
from .checking import TASK_ARRAYS, Verdict, check_keys, check_stretches
from .findings import KIND_OF, Finding, FindingKind, Tally, dead_link, finding_for
from .inputs import Input, Inputs
from .ledger import Ledger
from .other_backends import OtherArrays
from .resolving import FolderFiles

_T = TypeVar("_T")

#: Is given each cut that could be checked, and whether it is sound.
OnCut = Callable[[Item, bool], None]


class _Note(Enum):
    """Something that is no problem, and that the user should know. What it applies to follows the text."""

    PASSED_OVER = "{count} files are not manifests, and were passed over"
    COPIED = (
        "{count} files were looked for in the folder, and not at the paths that its manifests give, which "
        "`lhotse-chunkstore relocate` can change"
    )
    MAPPED = "{count} files were looked for where LHOTSE_CHUNKSTORE_PATH_MAP leads"
    DOUBTFUL = "{count} cuts may come from the other architecture (x86 or ARM), and neither values nor audio show it"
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
    #: Distinct arrays in other backends that were not, and their cuts, which are neither sound nor bad.
    unchecked_arrays: int = 0
    unchecked_cuts: int = 0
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
    _folders: dict[str, FolderFiles] = field(default_factory=dict)

    def verify(self, inputs: Inputs) -> None:
        for link in inputs.dead_links:
            self._report(dead_link(link))
        for archive in inputs.archives:
            self._verify_archive(archive.path, remember=bool(inputs.manifests))
        self._folders = {folder: FolderFiles(folder) for folder in inputs.folders}
        for manifest in inputs.manifests:
            try:
                self._verify_manifest(manifest)
            except ManifestError as error:
                if manifest.folder is None and not isinstance(error, (CutOff, BrokenShard)):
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
                for_cuts = verdict if verdict.contents is None else verdict._replace(finding=None)
                self.ledger.add_verdict(archive, stretch.key, for_cuts)
            if not verdict.is_finite:
                self._notes[_Note.RECORDS_NOT_FINITE].add(repr(stretch.name))
            finding = finding and finding._replace(name=stretch.name)
        if finding:
            self._report(finding)

    def _verify_manifest(self, manifest: Input) -> None:
        """Lists the arrays, decodes those that are new, and reads the manifest again to name the cuts."""
        if manifest.folder and not self._shards.fields_of(manifest.path) and not is_manifest(manifest.path):
            self._notes[_Note.PASSED_OVER].add(manifest.path)
            return
        self.totals.manifests += 1
        self.ledger.begin_manifest()
        self._queue_arrays(manifest)
        for results in self.workers.map(check_keys, _tasks(self.ledger.queued()), ordered=False):
            for path, key, verdict in results:
                self.ledger.add_verdict(self.ledger.archive_id(path), key, verdict)
                self.totals.arrays += 1
                self.bar.update(parsed.size if (parsed := parse_key(key)) else 0)
        for size in self.others.check_new(self.workers) if self.all_backends else ():
            self.bar.update(size)
        for entry in self._entries(manifest):
            self._judge_entry(manifest, entry)

    def _entries(self, manifest: Input) -> Iterator[Entry]:
        """Cuts that are to be written out must stay as they are, so Shar's get no fields then."""
        return (
            self._shards.read(manifest.path) if self.all_backends and not self.on_cut else read_manifest(manifest.path)
        )

    def _queue_arrays(self, manifest: Input) -> None:
        # The second reading meets the error again.
        with contextlib.suppress(ManifestError if manifest.folder else CutOff, BrokenShard):
            for entry in self._entries(manifest):
                for reference in [] if entry.problem else array_references(entry.item):
                    if reference.is_in_shar and self.on_cut:
                        where = name_line(manifest.path, entry.line, entry.label)
                        raise ManifestError(f"{where}: {reference.problem}.")
                    if not reference.problem:
                        self._queue_array(manifest, reference, entry.label)

    def _queue_array(self, manifest: Input, reference: Reference, cut_id: str) -> None:
        is_other = reference.is_in_other_backend
        if is_other and not self.all_backends:
            self.totals.unchecked_arrays += self.others.add(reference.address, role_of(reference, cut_id), 0)
            return
        address = self._address_to_read(manifest, reference.address)
        if address is None:
            return
        if is_other:
            self.totals.arrays += self.others.add(address, role_of(reference, cut_id), reference.declared_values)
        else:
            self.ledger.queue(self.ledger.archive_id(address.path), address.key)
        if address.path != reference.address.path and not kaldi.is_script(reference.address):
            subject = self.others.subject(address) if is_other else address.path
            if self.ledger.first_sight(self.ledger.archive_id(subject)):
                self._notes[_Note.COPIED if manifest.folder else _Note.MAPPED].add(subject)

    def _address_to_read(self, manifest: Input, address: Address) -> Address | None:
        """None if the manifest's folder lacks the file. The path map applies to a manifest that was named itself."""
        if manifest.folder is None:
            return address._replace(path=path_to_read(address.path))
        folder = self._folders[manifest.folder]
        found = folder.resolve(manifest.path, address)
        return found and folder.resolve(manifest.path, self.others.without_script(found))

    def _judge_entry(self, manifest: Input, entry: Entry) -> None:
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
            verdicts = [self._judge_reference(manifest, reference) for reference in references]
        findings = [verdict.finding for verdict in verdicts if verdict.finding]
        for finding in findings:
            self._report(finding.in_entry(manifest.path, entry))
        if not all(verdict.is_finite or verdict.finding for verdict in verdicts):
            self._notes[_Note.CUTS_NOT_FINITE].add(repr(entry.label))
        if any(verdict.doubtful for verdict in verdicts):
            self._notes[_Note.DOUBTFUL].add(repr(entry.label))
        is_bad = any(not finding.too_new for finding in findings)
        self.totals.cuts += 1
        self.totals.bad_cuts += is_bad
        self.totals.other_architecture_cuts += {finding.kind for finding in findings} == {FindingKind.ARCHITECTURE}
        if findings and not is_bad:
            self.totals.too_new_cuts += 1
        elif not is_bad and any(verdict.contents is None for verdict in verdicts):
            self.totals.unchecked_cuts += 1
        elif self.on_cut:
            self.on_cut(entry.item, not is_bad)

    def _judge_reference(self, manifest: Input, reference: Reference) -> Verdict:
        """A verdict with neither contents nor a finding is on an array that was not to be read."""
        is_other = reference.is_in_other_backend
        if is_other and not self.all_backends:
            self.totals.unchecked_arrays += reference.problem is not None  # the others were counted once each
            return Verdict(None)
        if reference.is_in_shar:  # a pointer, or a placeholder that no tar file has filled
            kind = FindingKind.MISSING if reference.fields["storage_type"] == "shar" else FindingKind.UNSUPPORTED
            return Verdict(None, Finding(kind, f"{reference.problem}.", archive=manifest.path))
        if problem := reference.problem:
            return Verdict(None, Finding(FindingKind.MANIFEST, f"{problem}."))
        address = self._address_to_read(manifest, reference.address)
        if address is None:
            _, path, key = reference.address
            path = self.others.subject(reference.address) if is_other else path
            message = f"{path}: the folder {manifest.folder} lacks it. To check it where it is, name the manifest."
            return Verdict(None, Finding(FindingKind.MISSING, message, archive=path, key=key))
        archive = None if is_other else self.ledger.archive_id(address.path)
        verdict = self.others.verdict(address) if archive is None else self.ledger.verdict(archive, address.key)
        if verdict is None:
            raise ManifestError(f"{manifest.path}: it changed while it was being verified. Verify it again.")
        damage = verdict.contents and check(declared_by(reference), verdict.contents)
        if not damage:
            return verdict
        path = self.others.subject(address) if archive is None else self.ledger.path_of(archive)
        finding = Finding(KIND_OF[damage.failure], f"{path}: {damage}.", archive=path, key=address.key)
        return verdict._replace(finding=finding)

    def _report(self, finding: Finding) -> None:
        if finding.kind is FindingKind.UNFINISHED:
            self.totals.unfinished += 1
        else:
            self.totals.problems += 1
        self.on_finding(finding)


def _tasks(items: Iterator[_T]) -> Iterator[list[_T]]:
    while task := list(islice(items, TASK_ARRAYS)):
        yield task
