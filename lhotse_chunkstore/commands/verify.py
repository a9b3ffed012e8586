"""``verify``: decodes each array once, in whatever order cuts come, and names the cuts that are affected.

1. Decode every record of each archive, and keep its verdict in the ledger if manifests follow.
2. Read a manifest, and list in the ledger the arrays that it does not know yet.
3. Decode those through their backends, on the workers, in the order of their files and of their bytes.
4. Read the manifest again, and judge each cut by the verdicts on its arrays. Then go on to the next manifest.
"""

import contextlib
import functools
import math
import os
import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

from ..archive.contents import LaterRecord, Record, Stretch, records_and_gaps
from ..archive.format import Malformed
from ..archive.reader import bad_record, checked_key, open_bounded
from ..backends.base import ArrayReader, SourceArray
from ..backends.check import Contents, check
from ..backends.chunkstore import ArchivedArray
from ..backends.table import Finder
from ..errors import ArchiveIOError, ChunkStoreError, ManifestError, UnsupportedFormatError
from ..features.sources import ask_cut, audio_of, declared_by
from ..jobs.databases import DiskDict, as_blob, from_blob, scratch_database
from ..jobs.executors import Workers, open_workers
from ..jobs.job import SourceError
from ..jobs.worker import blaming
from ..manifests.formats import CutOff
from ..manifests.items import Entry, Item, name_line
from ..manifests.reader import read_manifest
from ..manifests.references import Address, Reference, array_references
from ..manifests.shar import Shards
from ..manifests.writer import OutputGuard, check_outputs, could_come_from, write_manifest
from ..plurals import counted
from ..progress import ProgressBar, progress_bar
from ..storage.locations import FileByPath, open_for_reading
from ..storage.outages import OutageBudget
from .findings import Finding, FindingKind, OnFinding, Tally, finding_for
from .inputs import Input, Inputs, find_inputs, nothing_in
from .inspection import MOST_CACHED_PATHS, Inspection, KnownFile, KnownFiles, errors_to_report

_T = TypeVar("_T")

#: The arrays that a worker is sent at a time. They are enough that sending them costs little beside decoding them.
_TASK_ARRAYS = 128

# The notes. Each is about something that is no problem, and that the user should know. Its text comes after a count
# and before examples.
_PASSED_OVER = "file[s] [is not a manifest|are not manifests], and [was|were] passed over"
_COPIED = (
    "file[s] [was|were] looked for in the folder, and not at the paths that its manifests give, which "
    "`lhotse-chunkstore relocate` can change"
)
_MAPPED = "file[s] [was|were] looked for where LHOTSE_CHUNKSTORE_PATH_MAP leads"
_OTHER_AXIS = (
    "cut[s] [has|have] an array that Lhotse would cut along another axis than its time. `migrate` makes [its|their] "
    "windows right"
)
_DOUBTFUL = "cut[s] may come from the other architecture (x86 or ARM), and neither values nor audio show it"
_CUTS_NOT_FINITE = (
    "cut[s] [uses an array|use arrays] with NaN or infinite values, which is no damage, but can stop a training"
)
_RECORDS_NOT_FINITE = "record[s] [holds|hold] NaN or infinite values, as [it was|they were] written"

#: The ledger's table. An array from the scan of an archive has only its file, its key and its verdict.
_SCHEMA = """
CREATE TABLE arrays (
    id INTEGER PRIMARY KEY,
    file INTEGER, key TEXT,                 -- which array it is
    type TEXT, path BLOB, offset INTEGER,   -- where to read it
    size INTEGER, cut BLOB,                 -- for lilcom's arithmetic: its declared values, and a cut with its audio
    verdict BLOB,
    UNIQUE (file, key));
CREATE INDEX by_size ON arrays (file, size DESC) WHERE size IS NOT NULL;
"""

#: A function that is given each cut that could be checked, and whether it is intact.
_OnCut = Callable[[Item, bool], None]


class NothingToSplit(Exception):
    """The error for lists of cuts that are asked for of something other than manifests."""


@dataclass
class VerifyTotals:
    """What ``verify`` has counted. The fields are public: ``verify --json`` prints them."""

    archives: int = 0
    manifests: int = 0
    cuts: int = 0
    bad_cuts: int = 0
    #: The distinct arrays that were checked.
    arrays: int = 0
    #: The distinct arrays in other backends that were left out.
    unchecked_arrays: int = 0
    #: The cuts of those, which are neither intact nor bad.
    unchecked_cuts: int = 0
    problems: int = 0
    unfinished: int = 0
    #: The cuts that only a later release can check. They are neither intact nor bad.
    too_new_cuts: int = 0
    #: The bad cuts whose only problem is that stock Lhotse misreads them on this kind of processor.
    other_architecture_cuts: int = 0


class VerifyReport(NamedTuple):
    """The result of ``verify``, beside its findings."""

    totals: VerifyTotals
    #: What else the user should know, and what to do next.
    notes: list[str]


class Verification:
    """One run of ``verify``. Making it checks the arguments, and reads no array.

    ``sound`` and ``bad`` are the manifests to write the intact cuts and the bad ones to.
    """

    def __init__(self, paths: Sequence[str], sound: str | None, bad: str | None, overwrite: bool) -> None:
        self._paths = paths
        self._inputs = inputs = find_inputs(paths)
        self._manifests = [manifest.path for manifest in inputs.manifests]
        outputs = [path for path in (sound, bad) if path]
        if outputs and (inputs.archives or inputs.folders):
            raise NothingToSplit("--sound and --bad split manifests. Name a manifest, not its archives or its folder.")
        check_outputs(outputs, self._manifests)
        self._intact = self._guard(sound, "sound", overwrite) if sound else None
        self._bad = self._guard(bad, "bad", overwrite) if bad else None
        self._archive_bytes = sum(FileByPath(archive.path).size() for archive in inputs.archives)

    def run(self, jobs: int, all_backends: bool, progress: bool, on_finding: OnFinding) -> VerifyReport:
        """Checks everything, and returns the report. Raises ChunkStoreError if there was nothing to check."""
        total_bytes = None if all_backends else self._archive_bytes or None
        with (
            self._splitting() as on_cut,
            scratch_database() as database,
            open_workers(jobs) as workers,
            progress_bar("Verifying", "B", progress, total_bytes) as bar,
        ):
            verifier = _Verifier(self._inputs, database, workers, all_backends, bar, on_finding, on_cut)
            verifier.run()
        totals = verifier.totals
        if not (self._inputs.names_a_manifest or totals.archives or totals.cuts or totals.problems):
            raise nothing_in(self._paths[0])
        if totals.unchecked_arrays and not (totals.arrays or totals.problems):
            raise ChunkStoreError(
                f"{self._paths[0]}: nothing was checked, since all its arrays are in other backends. Leave out "
                "--archives-only."
            )
        return VerifyReport(totals, [*verifier.notes(), *self._conclusions(totals)])

    def _guard(self, path: str, option: str, overwrite: bool) -> OutputGuard:
        """Returns the guard of a list of cuts. Raises ManifestError if the file that is there may not be replaced."""

        def entries() -> Iterator[Entry]:
            for manifest in self._manifests:
                with contextlib.suppress(CutOff):
                    yield from read_manifest(manifest)

        guard = OutputGuard(path, ["verify", option, *map(os.path.realpath, self._manifests)], overwrite)
        guard.check_before(lambda: could_come_from(path, entries(), True, lambda old, new: old.item == new.item))
        return guard

    @contextlib.contextmanager
    def _splitting(self) -> Iterator[_OnCut | None]:
        """Gives the function that writes each cut to its list, or None if neither list was asked for.

        An empty list of bad cuts is written, since it is the good news. An empty list of intact ones is not.
        """
        with contextlib.ExitStack() as stack:
            add_intact = stack.enter_context(write_manifest(self._intact, unless_empty=True)) if self._intact else None
            add_bad = stack.enter_context(write_manifest(self._bad)) if self._bad else None

            def on_cut(item: Item, is_intact: bool) -> None:
                add = add_intact if is_intact else add_bad
                if add:
                    add(item)

            yield on_cut if add_intact or add_bad else None

    def _conclusions(self, totals: VerifyTotals) -> Iterator[str]:
        not_intact = totals.bad_cuts + totals.too_new_cuts + totals.unchecked_cuts
        if self._intact and not_intact == totals.cuts:
            yield f"No cut is sound, so {self._intact.path} was not written. Any earlier one is out of date."
        if totals.bad_cuts > totals.other_architecture_cuts:
            yield (
                "To repair, repeat the command that stored the arrays. Or, for cuts that have audio, run this, with "
                "--field NAME for a custom array: "
                "lhotse-chunkstore extract --missing-only MANIFEST NEW_MANIFEST STORAGE_DIR"
            )
        if totals.problems and totals.archives and totals.cuts and not not_intact:
            yield "Every cut that was checked is sound. Damaged records that no manifest uses need no repair."


class _Verdict(NamedTuple):
    """What one array holds if it reads, and what is wrong with it. With neither, it was not to be read."""

    contents: Contents | None
    finding: Finding | None = None
    #: Whether nothing shows which of lilcom's arithmetics wrote it, while that matters.
    doubtful: bool = False

    @property
    def is_finite(self) -> bool:
        return self.contents is None or self.contents.peak < math.inf

    def packed(self) -> bytes:
        """Returns it as bytes for the ledger. Plain tuples are several times faster to pickle than named ones."""
        return pickle.dumps((self.contents and tuple(self.contents), self.finding, self.doubtful))

    @classmethod
    def unpack(cls, packed: bytes) -> "_Verdict":
        contents, finding, doubtful = pickle.loads(packed)
        return cls(contents and Contents(*contents), finding, doubtful)


class _ArrayGroup(NamedTuple):
    """The arrays that a worker checks in one go."""

    #: The arrays, by their ids in the ledger.
    sources: dict[int, SourceArray]
    #: The key of the largest array at each of their paths that may hold lilcom.
    largest_keys: dict[str, str]


class _Verifier(Inspection):
    """The four steps, as the command's own process takes them."""

    def __init__(
        self,
        inputs: Inputs,
        database: sqlite3.Connection,
        workers: Workers,
        all_backends: bool,
        bar: ProgressBar,
        on_finding: OnFinding,
        on_cut: _OnCut | None,
    ) -> None:
        super().__init__(inputs)
        self.totals = VerifyTotals()
        self._workers, self._all_backends, self._bar = workers, all_backends, bar
        self._on_finding, self._on_cut = on_finding, on_cut
        self._files = KnownFiles(database)
        self._ledger = _Ledger(database, self._files, self.finder)
        #: The arrays that were left out, and the files that have had a note, so that each counts once.
        self._counted: DiskDict[None] = DiskDict(database)
        self._notes: defaultdict[str, Tally] = defaultdict(Tally)
        self._shards = Shards()

    def notes(self) -> list[str]:
        """Returns a line for each note that applies."""
        return [counted(tally.count, note) + f": {tally}." for note, tally in self._notes.items()]

    def report(self, finding: Finding) -> None:
        if finding.kind == "unfinished":
            self.totals.unfinished += 1
        else:
            self.totals.problems += 1
        self._on_finding(finding)

    def is_wanted(self, path: str) -> bool:
        """Takes a manifest, or the cuts of a shard of Shar in whatever state. Any other file gets a note."""
        if self._shards.fields_of(path) or super().is_wanted(path):
            return True
        self._notes[_PASSED_OVER].add(path)
        return False

    # Step 1

    def take_archive(self, path: str) -> None:
        self.totals.archives += 1
        archive = self._files.archive(path)
        tasks = _in_tasks(records_and_gaps(path))
        try:
            for results in self._workers.map(functools.partial(_check_stretches, path), tasks, ordered=True):
                for stretch, verdict in results:
                    self._take_stretch(archive, stretch, verdict)
        except (UnsupportedFormatError, ArchiveIOError) as error:
            self.report(finding_for(error, path))

    def _take_stretch(self, archive: KnownFile, stretch: Stretch, verdict: _Verdict) -> None:
        self._bar.update(stretch.size)
        finding = verdict.finding
        if isinstance(stretch, Record):
            self.totals.arrays += 1
            if self.inputs.manifests:
                # An array that reads has at worst a wrong footer, which does not trouble a cut.
                for_cuts = verdict if verdict.contents is None else _Verdict(verdict.contents)
                self._ledger.add_checked(archive, stretch.key, for_cuts)
            if not verdict.is_finite:
                self._notes[_RECORDS_NOT_FINITE].add(repr(stretch.name))
            finding = finding and finding._replace(name=stretch.name)
        if finding:
            self.report(finding)

    # Steps 2 to 4

    def take_manifest(self, manifest: Input) -> None:
        self.totals.manifests += 1
        with contextlib.suppress(*errors_to_report(manifest)):  # the second reading meets the error again
            for entry in self._entries(manifest):
                self._list_arrays(manifest, entry)

        for results in self._workers.map(_check_arrays, self._ledger.new_arrays(), ordered=False):
            for array_id, verdict, size in results:
                self._ledger.set_verdict(array_id, verdict)
                self._bar.update(size)

        for entry in self._entries(manifest):
            self._judge_entry(manifest, entry)

    def _entries(self, manifest: Input) -> Iterator[Entry]:
        """Reads a manifest. Cuts that are to be written out must stay as they are, so Shar's get no fields then."""
        if self._all_backends and not self._on_cut:
            return self._shards.read(manifest.path)
        return read_manifest(manifest.path)

    def _is_left_out(self, reference: Reference) -> bool:
        """Returns whether ``--archives-only`` leaves the array unchecked."""
        return not self._all_backends and reference.is_in_other_backend

    def _list_arrays(self, manifest: Input, entry: Entry) -> None:
        for reference in [] if entry.problem else array_references(entry.item):
            if self._on_cut and reference.is_in_shar:
                raise ManifestError(f"{name_line(manifest.path, entry.line, entry.label)}: {reference.problem}.")
            if reference.problem:
                continue
            given = reference.address
            if self._is_left_out(reference):
                self.totals.unchecked_arrays += self._counted.add(self.finder.canonical(given))
            elif address := self.address_to_read(manifest, given):
                self.totals.arrays += self._ledger.add(address, reference)
                if address.path != given.path:
                    self._note_other_place(manifest, given, address)

    def _note_other_place(self, manifest: Input, given: Address, address: Address) -> None:
        """Notes a file that is read at another path than the manifest gives. A script's files always are."""
        if self.finder.backend(given.storage_type).is_script(given.path):
            return
        subject = self._subject_of(address)
        if self._counted.add(self._files.archive(subject).number):
            self._notes[_COPIED if manifest.folder else _MAPPED].add(subject)

    def _judge_entry(self, manifest: Input, entry: Entry) -> None:
        if entry.problem and not entry.item:
            message = f"{entry.problem}. The line counts as neither sound nor bad."
            self.report(Finding("manifest", message).in_entry(manifest.path, entry))
            return
        references = array_references(entry.item)
        if manifest.folder and not references and not str(entry.item.get("type")).endswith("Cut"):
            return  # a folder also holds recordings and supervisions
        if entry.problem:  # with a field of Shar's
            verdicts = [_Verdict(None, Finding.of(entry.problem, manifest.path))]
        else:
            verdicts = [self._judge_reference(manifest, reference) for reference in references]

        findings = [verdict.finding for verdict in verdicts if verdict.finding]
        for finding in findings:
            self.report(finding.in_entry(manifest.path, entry))
        if not all(verdict.is_finite or verdict.finding for verdict in verdicts):
            self._notes[_CUTS_NOT_FINITE].add(repr(entry.label))
        read = zip(references, verdicts, strict=False)  # an entry with a problem has one verdict, with no contents
        if any(
            verdict.contents and reference.time_axis and reference.is_in_other_backend for reference, verdict in read
        ):
            self._notes[_OTHER_AXIS].add(repr(entry.label))
        if any(verdict.doubtful for verdict in verdicts):
            self._notes[_DOUBTFUL].add(repr(entry.label))
        self._count_cut(entry.item, findings, all_were_read=all(verdict.contents for verdict in verdicts))

    def _count_cut(self, cut: Item, findings: list[Finding], all_were_read: bool) -> None:
        """Counts a cut, and passes it on to its list if it is intact or bad."""
        totals = self.totals
        totals.cuts += 1
        if any(not finding.too_new for finding in findings):
            totals.bad_cuts += 1
            totals.other_architecture_cuts += all(finding.kind == "architecture" for finding in findings)
        elif findings:
            totals.too_new_cuts += 1
            return
        elif not all_were_read:
            totals.unchecked_cuts += 1
            return
        if self._on_cut:
            self._on_cut(cut, not findings)

    def _judge_reference(self, manifest: Input, reference: Reference) -> _Verdict:
        """Returns the verdict on a cut's array, which has a finding too if the array is not what the cut declares."""
        problem = reference.problem
        if self._is_left_out(reference):
            self.totals.unchecked_arrays += problem is not None  # the others were counted once each
            return _Verdict(None)
        if reference.is_in_shar:  # a pointer, or a placeholder that no tar file has filled
            kind: FindingKind = "missing" if reference.fields["storage_type"] == "shar" else "unsupported"
            return _Verdict(None, Finding(kind, f"{problem}.", manifest.path))
        if problem:
            return _Verdict(None, Finding.of(problem))

        given = reference.address
        address = self.address_to_read(manifest, given)
        if address is None:
            subject = self._subject_of(given)
            message = f"{subject}: the folder {manifest.folder} lacks it. To check it where it is, name the manifest."
            return _Verdict(None, Finding("missing", message, subject, key=given.key))
        verdict = self._ledger.verdict(address)
        if verdict is None:
            raise ManifestError(f"{manifest.path}: it changed while it was being verified. Verify it again.")
        damage = verdict.contents and check(declared_by(reference), verdict.contents)
        if not damage:
            return verdict
        subject = self._subject_of(self._ledger.as_read(address))
        finding = Finding.of(damage, subject, address.key)
        return verdict._replace(finding=finding._replace(message=f"{subject}: {finding.message}"))

    def _subject_of(self, address: Address) -> str:
        """Returns what a message calls the array's file. An archive keeps its spelling, and any other is canonical."""
        backend = self.finder.backend(address.storage_type)
        if not backend.is_ours:
            address = self.finder.canonical(address)
        return _subject(SourceArray(backend, self.finder.path_to_open(address), address.key))


class _Ledger:
    """What one run knows of each array, in any backend, so that it counts and decodes each once."""

    def __init__(self, database: sqlite3.Connection, files: KnownFiles, finder: Finder) -> None:
        self._db, self._files, self._finder = database, files, finder
        self._db.executescript(_SCHEMA)
        self._file = functools.lru_cache(MOST_CACHED_PATHS)(self._find_file)
        #: The id up to which the arrays have been given out by ``new_arrays``.
        self._last_given = 0

    def add_checked(self, archive: KnownFile, key: str, verdict: _Verdict) -> None:
        """Adds a record that the scan of its archive has decoded."""
        statement = "INSERT INTO arrays (file, key, verdict) VALUES (?, ?, ?)"
        self._db.execute(statement, (archive.number, key, verdict.packed()))

    def add(self, address: Address, reference: Reference) -> bool:
        """Lists an array that is to be checked, unless it is known already. Returns whether it is new."""
        storage_type, path, key = address
        file, backend = self._file(storage_type, path), self._finder.backend(storage_type)
        added = self._db.execute(
            "INSERT OR IGNORE INTO arrays (file, key, type, path, offset) VALUES (?, ?, ?, ?, ?)",
            (file.number, key, storage_type, as_blob(file.path), backend.offset_in(key)),
        )
        is_new = added.rowcount == 1
        if is_new and backend.may_hold_lilcom:
            cut = audio_of(reference)
            statement = "UPDATE arrays SET size = ?, cut = ? WHERE id = ?"
            self._db.execute(statement, (reference.declared_values, pickle.dumps(cut), added.lastrowid))
        return is_new

    def new_arrays(self) -> Iterator[_ArrayGroup]:
        """Yields the arrays that were listed since the last call, in groups for the workers."""
        largest_key = functools.lru_cache(1024)(self._largest_key)
        for group in _in_tasks(self._new_sources()):
            lilcom = (source for _, source in group if source.backend.may_hold_lilcom)
            largest_keys = {each.path: largest_key(each.backend.storage_type, each.path) for each in lilcom}
            yield _ArrayGroup(dict(group), largest_keys)
        self._last_given = self._db.execute("SELECT max(id) FROM arrays").fetchone()[0] or 0

    def set_verdict(self, array_id: int, verdict: _Verdict) -> None:
        self._db.execute("UPDATE arrays SET verdict = ? WHERE id = ?", (verdict.packed(), array_id))

    def verdict(self, address: Address) -> _Verdict | None:
        """Returns the verdict on an array, or None if it has none."""
        file = self._file(address.storage_type, address.path)
        query = "SELECT verdict FROM arrays WHERE file = ? AND key = ?"
        row = self._db.execute(query, (file.number, address.key)).fetchone()
        return _Verdict.unpack(row[0]) if row and row[0] else None

    def as_read(self, address: Address) -> Address:
        """Returns the address with the one spelling of its path at which the array is read."""
        return address._replace(path=self._file(address.storage_type, address.path).path)

    def _find_file(self, storage_type: str, path: str) -> KnownFile:
        """Returns the file at a path. An archive is one file under all our storage types, and in its own scan."""
        backend = self._finder.backend(storage_type)
        if backend.is_ours:
            return self._files.archive(path)
        canonical = backend.canonical_path(path)
        return self._files.file((storage_type, canonical), canonical)

    def _new_sources(self) -> Iterator[tuple[int, SourceArray]]:
        """Yields the id and the source of each new array. One whose file is not there gets its verdict instead."""
        query = "SELECT id, type, path, key, cut FROM arrays WHERE id > ? AND verdict IS NULL ORDER BY path, offset, id"
        for array_id, storage_type, path, key, cut in self._db.execute(query, (self._last_given,)):
            address = Address(storage_type, from_blob(path), key)
            backend = self._finder.backend(storage_type)
            source = SourceArray(backend, self._finder.path_to_open(address), key, cut=cut and pickle.loads(cut))
            problem = None if backend.is_ours else self._finder.state(address).problem  # our reader tells more
            if problem:
                self.set_verdict(array_id, _Verdict(None, Finding.of(problem, _subject(source), key)))
            else:
                yield array_id, source

    def _largest_key(self, storage_type: str, path: str) -> str:
        query = "SELECT key FROM arrays WHERE file = ? AND size IS NOT NULL ORDER BY size DESC, id LIMIT 1"
        return str(self._db.execute(query, (self._file(storage_type, path).number,)).fetchone()[0])


def _in_tasks(items: Iterator[_T]) -> Iterator[list[_T]]:
    while task := list(islice(items, _TASK_ARRAYS)):
        yield task


def _subject(source: SourceArray) -> str:
    """Returns the file that holds an array, or the folder where each array has a file."""
    return source.file if source.backend.shares_files else source.path


# On the workers


def _check_stretches(path: str, stretches: list[Stretch]) -> list[tuple[Stretch, _Verdict]]:
    """Returns some stretches of an archive, each with its verdict."""
    with OutageBudget().shared():
        return [(stretch, _check_stretch(path, stretch)) for stretch in stretches]


def _check_stretch(path: str, stretch: Stretch) -> _Verdict:
    if isinstance(stretch, Record):
        return _check_record(stretch)
    if isinstance(stretch, LaterRecord):
        return _Verdict(None, finding_for(stretch.error, path, stretch.offset))
    if not stretch.unfinished:
        error = bad_record(
            path, stretch.offset, Malformed(counted(stretch.size, "byte[s] [holds|hold] no sound header"))
        )
        return _Verdict(None, finding_for(error, path, stretch.offset))
    message = (
        f"{path}: it ends unfinished, {counted(stretch.size, 'byte[s]')} after byte {stretch.offset}. A writer that is "
        "running or was killed leaves this, and mode='a' removes it. So does a copy that stopped early: "
        "verify the manifest."
    )
    return _Verdict(None, Finding("unfinished", message, path, stretch.offset))


def _check_record(record: Record) -> _Verdict:
    """Checks every byte of a record, including its footer, which no cut depends on."""
    path, contents = record.path, None
    try:
        with open_for_reading(path) as file:
            stored = open_bounded(file, checked_key(path, record.key))
            contents = ArchivedArray(stored).contents()
            if not stored.has_intact_footer():
                raise bad_record(path, record.offset, Malformed("its footer is wrong, though its values read right"))
    except ChunkStoreError as error:
        return _Verdict(contents, finding_for(error, path, record.offset, record.key))
    return _Verdict(contents)


def _check_arrays(group: _ArrayGroup) -> list[tuple[int, _Verdict, int]]:
    """Returns the id of each array, its verdict, and the bytes that it takes in its file."""
    sources, largest_keys = group
    with OutageBudget().shared(), ArrayReader(list(sources.values()), largest_keys, ask_cut) as reader:
        return [(array_id, *_check_array(reader, source)) for array_id, source in sources.items()]


def _check_array(reader: ArrayReader, source: SourceArray) -> tuple[_Verdict, int]:
    backend, key = source.backend, source.key
    try:
        with contextlib.nullcontext() if backend.is_ours else blaming(source):  # our errors are messages already
            array = reader.open(source)
            contents, size = array.contents(), array.size()
    except SourceError as error:
        return _Verdict(None, Finding.of(error.problem, _subject(source), key)), 0
    except ChunkStoreError as error:
        return _Verdict(None, finding_for(error, _subject(source), backend.offset_in(key), key)), 0

    arithmetic = array.arithmetic
    if arithmetic is None:
        return _Verdict(contents), size
    if arithmetic.stable or not arithmetic.is_foreign:
        return _Verdict(contents, doubtful=arithmetic.doubtful), size
    message = (
        f"{_subject(source)}: it comes from the other architecture, {'ARM' if arithmetic.fused else 'x86'}, "
        "and stock Lhotse misreads it here. It is not damaged: `lhotse-chunkstore migrate` makes a copy that "
        "reads right on any machine."
    )
    return _Verdict(contents, Finding("architecture", message, _subject(source), key=key)), size
