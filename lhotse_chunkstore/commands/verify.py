"""Reads the arrays of other backends through, for ``verify``. They have no checksums to go by.

Reads archives through, and then checks what manifests refer to.

What ``verify`` does, from its arguments to its conclusions. ``verifier.py`` does the checking.
"""

import contextlib
import functools
import os
import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from typing import NamedTuple, TypeVar

from ..archive.contents import Record, Stretch, records_and_gaps
from ..archive.format import parse_key
from ..backends.base import ArrayReader, SourceArray
from ..backends.check import check
from ..backends.table import Finder
from ..errors import ArchiveIOError, ChunkStoreError, ManifestError, UnsupportedFormatError
from ..features.sources import ask_cut, declared_by, source_array, with_memory_checked
from ..jobs.databases import scratch_database
from ..jobs.executors import Workers, open_workers
from ..jobs.job import SourceError
from ..jobs.worker import blaming
from ..manifests.corpus import is_manifest
from ..manifests.formats import CutOff
from ..manifests.items import Entry, Item, name_line
from ..manifests.reader import read_manifest
from ..manifests.references import Address, Reference, array_references
from ..manifests.shar import BrokenShard, Shards
from ..manifests.writer import OutputGuard, check_outputs, could_come_from, write_manifest
from ..progress import ProgressBar, progress_bar
from ..storage.locations import FileByPath, path_to_read
from .findings import KIND_OF, Finding, FindingKind, Tally, dead_link, finding_for
from .inventory import (
    TASK_ARRAYS,
    FolderFiles,
    Input,
    Inputs,
    Ledger,
    Verdict,
    check_keys,
    check_stretches,
    find_inputs,
    nothing_in,
)

_SCHEMA = """
CREATE TABLE others (
    id INTEGER PRIMARY KEY, type TEXT, path TEXT, key TEXT, size INTEGER, payload BLOB, verdict BLOB,
    UNIQUE (type, path, key));
"""


class OtherArrays:
    """What one run knows of them, so that it counts and reads each once."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._db.executescript(_SCHEMA)
        self._finder = Finder()
        self._last_checked = 0

    def add(self, address: Address, reference: Reference) -> bool:
        """True the first time."""
        address = self._finder.canonical(address)
        if self._db.execute("SELECT 1 FROM others WHERE type = ? AND path = ? AND key = ?", address).fetchone():
            return False
        payload = pickle.dumps(source_array(reference, address, self._finder)[1:])
        self._db.execute(
            "INSERT INTO others VALUES (NULL, ?, ?, ?, ?, ?, NULL)", (*address, reference.declared_values, payload)
        )
        return True

    def check_new(self, workers: Workers) -> Iterator[int]:
        """Gives each array that was added since the last call its verdict, and yields their sizes in bytes."""
        for results in workers.map(_check_group, self._groups(), ordered=False):
            for number, verdict, size in results:
                self._store(number, verdict)
                yield size
        self._last_checked = self._db.execute("SELECT max(id) FROM others").fetchone()[0] or 0

    def verdict(self, address: Address) -> Verdict | None:
        query = "SELECT verdict FROM others WHERE type = ? AND path = ? AND key = ?"
        row = self._db.execute(query, self._finder.canonical(address)).fetchone()
        return pickle.loads(row[0]) if row and row[0] else None

    def without_script(self, address: Address) -> Address:
        """Returns the address that a Kaldi script file gives for the key, and any other as it is."""
        canonical = self._finder.canonical(address)
        location = self._finder.location(canonical)
        return address if location is canonical else location

    def subject(self, address: Address) -> str:
        address = self._finder.canonical(address)
        backend = self._finder.backend(address.storage_type)
        return _subject(SourceArray(backend, self._finder.path_to_open(address), address.key))

    def _groups(self) -> Iterator[tuple[dict[int, SourceArray], dict[str, str]]]:
        present, largest = self._present(), functools.lru_cache(1024)(self._largest_key)
        while sources := dict(islice(present, TASK_ARRAYS)):
            lilcom = (each for each in sources.values() if each.backend.may_hold_lilcom)
            yield sources, {each.path: largest(each.backend.storage_type, each.path) for each in lilcom}

    def _largest_key(self, storage_type: str, path: str) -> str:
        query = "SELECT key FROM others WHERE type = ? AND path = ? ORDER BY size DESC, id LIMIT 1"
        return str(self._db.execute(query, (storage_type, path)).fetchone()[0])

    def _present(self) -> Iterator[tuple[int, SourceArray]]:
        """Those whose files are not there get their verdicts at once."""
        # The plus keeps it from walking the index.
        query = "SELECT id, type, path, key, payload FROM others WHERE id > ? ORDER BY +path, id"
        for number, storage_type, path, key, payload in self._db.execute(query, (self._last_checked,)):
            state = self._finder.state(Address(storage_type, path, key))
            source = SourceArray(self._finder.backend(storage_type), *pickle.loads(payload))
            if not state.problem:
                yield number, source
            else:
                self._store(
                    number, Verdict(None, _finding(KIND_OF[state.problem.failure], f"{state.problem}.", source))
                )

    def _store(self, number: int, verdict: Verdict) -> None:
        self._db.execute("UPDATE others SET verdict = ? WHERE id = ?", (pickle.dumps(verdict), number))


def _check_group(group: tuple[dict[int, SourceArray], dict[str, str]]) -> list[tuple[int, Verdict, int]]:
    """Runs on a worker."""
    sources, largest_keys = group
    with ArrayReader(list(sources.values()), largest_keys, ask_cut) as reader:
        return [(number, *_check(reader, source)) for number, source in sources.items()]


def _check(reader: ArrayReader, source: SourceArray) -> tuple[Verdict, int]:
    try:
        with blaming(source):
            array = reader.open(source)
            verdict, size = Verdict(array.contents()), array.size()
    except SourceError as error:
        return Verdict(None, _finding(KIND_OF[error.problem.failure], f"{error}.", source)), 0
    if array.arithmetic is None:
        return verdict, size
    if array.arithmetic.is_foreign and not array.arithmetic.stable:
        message = (
            f"{_subject(source)}: it comes from the other architecture, {'ARM' if array.arithmetic.fused else 'x86'}, "
            "and stock Lhotse misreads it here. It is not damaged: `lhotse-chunkstore migrate` makes a copy that "
            "reads right on any machine."
        )
        return verdict._replace(finding=_finding(FindingKind.ARCHITECTURE, message, source)), size
    return verdict._replace(doubtful=array.arithmetic.doubtful), size


def _subject(source: SourceArray) -> str:
    """The file that holds it, or the folder where each array has a file."""
    return source.file if source.backend.shares_files else source.path


def _finding(kind: FindingKind, message: str, source: SourceArray) -> Finding:
    return Finding(kind, message, archive=_subject(source), key=source.key)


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
        entries = self._entries(manifest)
        for entry in with_memory_checked(manifest.path, entries) if self.all_backends else entries:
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
            self.totals.unchecked_arrays += self.others.add(reference.address, reference)
            return
        address = self._address_to_read(manifest, reference.address)
        if address is None:
            return
        if is_other:
            self.totals.arrays += self.others.add(address, reference)
        else:
            self.ledger.queue(self.ledger.archive_id(address.path), address.key)
        if address.path != reference.address.path and not reference.address.path.endswith(".scp"):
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
        if entry.problem:  # with a field of Shar's, or an array in memory
            verdicts = [
                Verdict(None, Finding(KIND_OF[entry.problem.failure], f"{entry.problem}.", archive=manifest.path))
            ]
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


class NothingToSplit(Exception):
    """Lists of cuts were asked for, of something other than manifests."""


class VerifyReport(NamedTuple):
    totals: VerifyTotals
    notes: list[str]


class Verification:
    """Making one checks the arguments and reads no array. ``sound`` and ``bad`` are manifests to sort cuts into."""

    def __init__(self, paths: Sequence[str], sound: str | None, bad: str | None, overwrite: bool) -> None:
        self._paths = paths
        self._inputs = find_inputs(paths)
        self._check_outputs([path for path in (sound, bad) if path])
        self._sound = self._guard(sound, "sound", overwrite) if sound else None
        self._bad = self._guard(bad, "bad", overwrite) if bad else None
        self._archive_bytes = sum(FileByPath(archive.path).size() for archive in self._inputs.archives)

    def run(self, jobs: int, all_backends: bool, progress: bool, on_finding: Callable[[Finding], None]) -> VerifyReport:
        with (
            self._splitting() as on_cut,
            scratch_database() as database,
            open_workers(jobs) as workers,
            progress_bar(
                "Verifying", "B", progress, total=None if all_backends else self._archive_bytes or None
            ) as bar,
        ):
            verifier = Verifier(workers, Ledger(database), OtherArrays(database), all_backends, bar, on_finding, on_cut)
            verifier.verify(self._inputs)
        totals = verifier.totals
        only_folders_were_named = all(manifest.folder for manifest in self._inputs.manifests)
        if only_folders_were_named and not (totals.archives or totals.cuts or totals.problems):
            raise nothing_in(self._paths[0])
        if totals.unchecked_arrays and not (totals.arrays or totals.problems):
            raise ChunkStoreError(
                f"{self._paths[0]}: nothing was checked, since all its arrays are in other backends. Leave out "
                "--archives-only."
            )
        return VerifyReport(totals, [*verifier.notes(), *self._conclusions(totals)])

    def _check_outputs(self, outputs: list[str]) -> None:
        if outputs and (self._inputs.archives or self._inputs.folders):
            raise NothingToSplit("--sound and --bad split manifests. Name a manifest, not its archives or its folder.")
        manifests = [manifest.path for manifest in self._inputs.manifests]
        check_outputs(outputs, manifests)

    def _guard(self, path: str, which: str, overwrite: bool) -> OutputGuard:
        manifests = [manifest.path for manifest in self._inputs.manifests]

        def entries() -> Iterator[Entry]:
            for manifest in manifests:
                with contextlib.suppress(CutOff):
                    yield from read_manifest(manifest)

        guard = OutputGuard(path, ["verify", which, *map(os.path.realpath, manifests)], overwrite)
        guard.check_before(lambda: could_come_from(path, entries(), True, lambda old, new: old.item == new.item))
        return guard

    @contextlib.contextmanager
    def _splitting(self) -> Iterator[OnCut | None]:
        """An empty list of bad cuts is written, since it is the good news. An empty list of sound ones is not."""
        with contextlib.ExitStack() as stack:
            add_sound = stack.enter_context(write_manifest(self._sound, unless_empty=True)) if self._sound else None
            add_bad = stack.enter_context(write_manifest(self._bad)) if self._bad else None

            def on_cut(item: Item, is_sound: bool) -> None:
                add = add_sound if is_sound else add_bad
                if add:
                    add(item)

            yield on_cut if add_sound or add_bad else None

    def _conclusions(self, totals: VerifyTotals) -> Iterator[str]:
        not_sound = totals.bad_cuts + totals.too_new_cuts + totals.unchecked_cuts
        if self._sound and not_sound == totals.cuts:
            yield f"No cut is sound, so {self._sound.path} was not written. Any earlier one is out of date."
        if totals.bad_cuts > totals.other_architecture_cuts:
            yield (
                "To repair, run the command that made them again. Or, for features of cuts that have audio, run: "
                "lhotse-chunkstore extract --missing-only MANIFEST NEW_MANIFEST STORAGE_DIR"
            )
        if totals.problems and totals.archives and totals.cuts and not not_sound:
            yield "Every cut that was checked is sound. Damaged records that no manifest uses need no repair."
