"""Reads archives through, and then checks what manifests refer to."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from ..archive.keys import parse_key
from ..archive.listing import Record, records_and_gaps
from ..errors import ArchiveIOError, ManifestError, UnsupportedFormatError
from ..manifests.problems import NOT_A_CUT, CutOff, NotAList, place
from ..manifests.reading import Entry, Item, read_manifest
from ..manifests.references import declared_shape, fits, in_other_backend, in_shar, references, unusable
from ..workers import Workers
from .checking import UNFINISHED, Finding, Verdict, check_keys, check_stretches, dead_link, finding_for
from .inputs import Input, Inputs
from .ledger import Ledger
from .resolving import FolderArchives

_T = TypeVar("_T")

_BATCH = 128
_FEW = 3


@dataclass
class Totals:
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
    """``on_cut`` is given each cut that could be checked, and whether it is sound."""

    workers: Workers
    ledger: Ledger
    bar: Any
    on_finding: Callable[[Finding], None]
    on_cut: Callable[[Item, bool], None] | None = None
    totals: Totals = field(default_factory=Totals)
    #: How often each of ``_NOTES`` applies, and the first few paths that it applies to.
    _remarks: Counter[str] = field(default_factory=Counter)
    _examples: dict[str, list[str]] = field(default_factory=dict)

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
                self._report(Finding("manifest", str(error), manifest=manifest.path))

    def notes(self) -> list[str]:
        """What was not done in the plain way."""
        return [
            f"{_NOTES[name].format(count=f'{count:,}')}: {', '.join(self._examples[name])}{', ...' * (count > _FEW)}."
            for name, count in self._remarks.items()
        ]

    def _verify_archive(self, path: str, remember: bool) -> None:
        archive = self.ledger.archive_id(path)
        self.totals.archives += 1
        check = functools.partial(check_stretches, path)
        try:
            for results in self.workers.map(check, _batches(records_and_gaps(path)), ordered=True):
                for stretch, (shape, finding) in results:
                    self.bar.update(stretch.size)
                    if isinstance(stretch, Record):
                        self.totals.arrays += 1
                        if remember:  # a wrong footer does not trouble a cut
                            self.ledger.add_verdict(
                                archive, stretch.key, Verdict(shape, finding if shape is None else None)
                            )
                        finding = finding and finding._replace(name=stretch.name)
                    if finding:
                        self._report(finding)
        except (UnsupportedFormatError, ArchiveIOError) as error:
            self._report(finding_for(error, path))

    def _verify_manifest(self, manifest: Input, folder: FolderArchives | None) -> None:
        """Lists the arrays, decodes those that are new, and reads the manifest again to name the cuts."""
        if folder and not _is_manifest(manifest.path):
            self._remark("passed over", manifest.path)
            return
        self.totals.manifests += 1
        self.ledger.begin_manifest()
        archive_for = functools.partial(self._archive_for, manifest, folder)
        has_shar = False
        with contextlib.suppress(ManifestError if folder else CutOff):  # the second reading meets it again
            for entry in read_manifest(manifest.path):
                for reference in references(entry.item):
                    has_shar |= in_shar(reference)
                    if has_shar and self.on_cut:
                        raise ManifestError(f"{place(manifest.path, entry.line, entry.label)}: {unusable(reference)}.")
                    if not in_other_backend(reference) and not unusable(reference):
                        self.ledger.want(archive_for(reference), reference["storage_key"])
        if has_shar:
            self._remark("shar", manifest.path)
        for results in self.workers.map(check_keys, _batches(self.ledger.wanted()), ordered=False):
            for path, key, verdict in results:
                self.ledger.add_verdict(self.ledger.archive_id(path), key, verdict)
                self.totals.arrays += 1
                self.bar.update(parsed.size if (parsed := parse_key(key)) else 0)
        for entry in read_manifest(manifest.path):
            self._judge_entry(manifest, entry, archive_for)

    def _archive_for(self, manifest: Input, folder: FolderArchives | None, reference: Item) -> int:
        path = reference["storage_path"]
        if folder is None:
            return self.ledger.archive_id(path)
        archive = self.ledger.resolved(path)
        if archive is None:
            found = folder.resolve(manifest, path, reference["storage_key"])
            archive = self.ledger.archive_id(found)
            self.ledger.resolve(path, archive)
            remark = "copied" if found != path else None if folder.holds(path) else "outside"
            if remark and self.ledger.first_sight(archive):
                self._remark(remark, path)
        return archive

    def _judge_entry(self, manifest: Input, entry: Entry, archive_for: Callable[[Item], int]) -> None:
        found, findings = references(entry.item), []
        if entry.problem:
            findings.append(Finding("manifest", f"{entry.problem}. The line counts as neither sound nor bad."))
        for reference in found:
            if in_other_backend(reference):
                self.totals.unchecked_arrays += 1
            elif problem := unusable(reference):
                findings.append(Finding("manifest", f"{problem}."))
            elif finding := self._judge_reference(manifest.path, archive_for(reference), reference):
                findings.append(finding)
        for each in findings:
            self._report(each.in_entry(manifest.path, entry))
        # A folder also holds recordings and supervisions.
        if entry.problem or (manifest.folder and not found and not str(entry.item.get("type")).endswith("Cut")):
            return
        bad = any(not each.too_new for each in findings)
        self.totals.cuts += 1
        self.totals.bad_cuts += bad
        if findings and not bad:
            self.totals.too_new_cuts += 1
        elif self.on_cut:
            self.on_cut(entry.item, not bad)

    def _judge_reference(self, manifest: str, archive: int, reference: Item) -> Finding | None:
        key = reference["storage_key"]
        verdict = self.ledger.verdict(archive, key)
        if verdict is None:
            raise ManifestError(f"{manifest}: it changed while it was being verified. Verify it again.")
        if verdict.shape is None or fits(reference, verdict.shape):
            return verdict.finding
        path, declared = self.ledger.path_of(archive), declared_shape(reference) or ()
        said = f"shape {declared}" if "shape" in reference else f"{declared[0]} frames of {declared[1]} values"
        message = f"it declares {said}, and {path} holds shape {verdict.shape}. Extract it again, to a new path."
        return Finding("manifest", message, path, None, key)

    def _report(self, finding: Finding) -> None:
        self.totals.unfinished += finding.kind == UNFINISHED
        self.totals.problems += finding.kind != UNFINISHED
        self.on_finding(finding)

    def _remark(self, name: str, path: str) -> None:
        self._remarks[name] += 1
        if self._remarks[name] <= _FEW:
            self._examples.setdefault(name, []).append(path)


_NOTES = {
    "shar": "{count} manifests keep arrays in Shar's tar files, which cannot be checked",
    "passed over": "{count} files are not manifests, and were passed over",
    "copied": "{count} archives were looked for in the folder, and not at the paths that its manifests give, which "
    "`lhotse-chunkstore relocate` can change",
    "outside": "{count} archives are not in the folder, and were looked for at the paths that its manifests give",
}


def _is_manifest(path: str) -> bool:
    """A file with such a name may hold settings, or a list of something else."""
    try:
        return all(entry.problem != NOT_A_CUT for entry in islice(read_manifest(path), 1))
    except NotAList:
        return False


def _batches(items: Iterator[_T]) -> Iterator[list[_T]]:
    return iter(lambda: list(islice(items, _BATCH)), [])
