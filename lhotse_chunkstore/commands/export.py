"""``export``: copies the arrays of some manifests into one of Lhotse's own backends.

1. ``export`` checks its arguments, and runs an ``_Export``, which needs every array that a cut refers to.
2. On a worker, an ``_Exporter`` writes each in the first of the backend's encodings that suits it, or in a stand-in.
3. A ``_Repointer`` changes each cut's storage fields, and for Kaldi the job writes a script file beside each output.

Lhotse's readers take a window along axis 0, whatever the manifest says. So a cut that loads a part of an array with
time on another axis gets that part as an array of its own.

A task writes files of its own, which take their names when it ends. So nothing that a manifest refers to is ever
opened for writing, which an HDF5 file would not survive a kill in.
"""

import contextlib
import os
import re
import secrets
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from ..backends.arrays import OpenArray
from ..backends.base import ArrayReader, Backend, SourceArray
from ..backends.check import Declared
from ..backends.file_state import INTO_A_TAR, FileState
from ..backends.outputs import CannotEncode, Encoding, OutputFile
from ..backends.table import BACKENDS, exportable_types
from ..codec.layout import check_tick_power
from ..errors import ExportError, ManifestError
from ..failures import Failure, Problem, raise_unless_about_the_data
from ..features.precision import choose_tick
from ..jobs.arrays import ListedItem, MadeArray, ManifestLine, Need, Span, WorkItem
from ..jobs.databases import DiskDict, as_blob
from ..jobs.job import FileNames, JobSettings, Maker, Options, TaskSizes, Wording, restated_as
from ..jobs.recovery import PARTIAL
from ..jobs.report import Totals
from ..jobs.worker import blamed, blaming
from ..jobs.worklist import WorkList
from ..manifests.corpus import Corpus, ManifestPair
from ..manifests.formats import without_ending
from ..manifests.items import Entry, Item, digest
from ..manifests.references import Address, Reference, array_references
from ..manifests.timing import MOST_FRAMES_MENDED, every_use_of, uses_in
from ..plurals import counted
from ..storage.files import restate
from ..storage.local import sync_folder
from ..storage.locations import StrPath, locate
from .copy_job import CopyEditor, CopyJob, CopyReport, TaskSources, corpus_and_folder

#: How many times a usual task an export's may grow to. Each makes a file, and Lhotse keeps every HDF5 file open.
_GROWTH = 32
#: The characters of a cut's id that go into the name of its array.
_LONGEST_NAME = 48
#: The start of a path that cannot pass for a command, a URL or one of Kaldi's specifiers.
_PLAIN_START = re.compile(r"/|[\w.][^:/]*(/|$)")

_DOUBTFUL = (
    "array[s] [reads|read] differently in lilcom's two arithmetics, and neither values nor audio show which wrote "
    "[it|them]. If [it|any] came from the other architecture (x86 or ARM), first migrate [it|those] with --arithmetic."
)


@dataclass
class ExportReport(CopyReport):
    """What ``export`` did.

    ``arrays`` counts distinct arrays: those ``exported`` now, ``reused`` from the folder, and ``unreadable``.
    ``max_error`` is the most that any value of the output has moved by. The other fields are as in a
    ``MigrationReport``.
    """

    exported: int = 0
    max_error: float = 0.0


def export(
    input_manifest: StrPath,
    output_manifest: StrPath,
    storage_dir: StrPath | None = None,
    *,
    to: str,
    tick_power: int | None = None,
    jobs: int = 1,
    executor: Any = None,
    scheduler: str | None = None,
    skip_errors: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> ExportReport:
    """Writes each array of a manifest or a folder once in Lhotse's backend ``to``, so that reading needs no plugin.

    Arrays that the backend cannot hold go to a NumPy one. With no ``tick_power``, an array in a lilcom backend gets
    the tick that it needs, and never a coarser one than it has.
    The other arguments are those of ``migrate``, and docs/reference/migration.md has the rest.
    """
    options = Options(jobs, executor, scheduler, skip_errors, dry_run, overwrite, progress)
    if to not in exportable_types():
        raise ValueError(f"to must be one of {', '.join(exportable_types())}, not {to!r}.")
    backend = _writing_backend(to)
    if tick_power is not None:
        if not backend.takes_a_tick:
            raise ValueError(f"tick_power goes with a lilcom backend. {to} keeps every bit.")
        tick_power = check_tick_power(tick_power)

    corpus, folder = corpus_and_folder(input_manifest, output_manifest, storage_dir)
    with restated_as(ExportError):
        job = _Export(corpus, _readable_spelling(folder, backend), options, backend, tick_power)
        totals = job.run()
    return job.report(totals, ExportReport, exported=totals.made, max_error=job.max_error)


def _writing_backend(storage_type: str) -> Backend:
    """Returns the table's own backend, whatever reader a user has registered under its name."""
    return BACKENDS[storage_type](storage_type)


def _output_class(storage_type: str) -> type[OutputFile]:
    output = BACKENDS[storage_type].output
    assert output  # or it could not be exported to
    return output


def _readable_spelling(folder: str, backend: Backend) -> str:
    """Returns the folder as Lhotse's readers and Kaldi take it. Raises if they could not read from it."""
    path = locate(folder).mounted_path
    if not path:
        return folder  # which the runner refuses
    backend.check_export_folder(path)
    if found := INTO_A_TAR.search(f"{path}/"):
        raise ExportError(f"{folder!r}: an export could not be read from a path with {found[0]!r}. Name another.")
    return path if _PLAIN_START.match(path) else os.path.join(os.curdir, path)


class _Receipt(NamedTuple):
    """What the journal keeps as an exported array's key. Lhotse's files have no checksums, so this has one."""

    digest: str
    #: The most that the export moved a value by.
    error: float
    rows: int
    #: What ``OutputFile.write`` returned.
    place: str

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def of(cls, made: MadeArray) -> "_Receipt":
        digest, error, rows, place = made.key.split(" ", 3)
        return cls(digest, float(error), int(rows), place)

    def address(self, made: MadeArray, folder: str) -> Address:
        """Returns what a manifest calls the array."""
        path, key = _output_class(made.storage_type).path_and_key(os.path.join(folder, made.file), self.place)
        return Address(made.storage_type, path, key)


class _Remark(NamedTuple):
    """What the coordinator has to know of a cut that was rewritten."""

    #: The most that the export moved one of its values by.
    error: float
    #: Its arrays that went to a stand-in, each as its storage type, file and key.
    in_stand_ins: list[tuple[str, str, str]]
    #: The key and the location on its line of the script. It is empty if the cut has features, and can have no line.
    script_line: tuple[bytes, ...] | None


@dataclass
class _Repointer(CopyEditor):
    """The editor, which points cuts at their exported arrays."""

    folder: str
    backend: Backend

    def need_for(self, reference: Reference, item: Item) -> Need | Problem:
        frames = _own_frames(reference, item)
        if frames is None:
            return super().need_for(reference, item)
        if isinstance(frames, Problem):
            return frames
        source = reference.address.variant(reference.time_axis or 0, frames.start, frames.stop)
        values = reference.declared_values * len(frames) // reference.declared_rows
        place = xxhash.xxh32_intdigest(reference.address.key.encode())  # so that an array's parts are made together
        return Need(source, values, reference.description, reference, place=place)

    def rewrite(self, item: Item, arrays: list[MadeArray | None]) -> _Remark | None:
        error, in_backend, in_stand_ins = 0.0, [], []
        for reference, made in zip(array_references(item), arrays, strict=True):
            assert made
            receipt = _Receipt.of(made)
            reference.point_at(receipt.address(made, self.folder))
            if isinstance(frames := _own_frames(reference, item), range):
                every_use_of(reference, item)[0].narrow(frames.start, len(frames), reaches_end=False)
            error = max(error, receipt.error)
            if made.storage_type == self.backend.storage_type:
                in_backend.append((reference, receipt.rows))
            else:
                in_stand_ins.append((made.storage_type, made.file, made.key))
        script_line = _script_line(item, in_backend) if self.backend.has_script else None
        return _Remark(error, in_stand_ins, script_line) if error or in_stand_ins or script_line is not None else None


def _own_frames(reference: Reference, item: Item) -> range | Problem | None:
    """Returns the frames that a reference needs as an array of their own, or None if the whole array serves it.

    Returns a problem if stock Lhotse would load it wrongly even so, since it cuts axis 0 to the number of frames.
    """
    if not reference.time_axis or not reference.declared_values:
        return None
    shape, every_frame = reference.declared_shape or (), range(reference.declared_rows)
    loaded = [use.loaded_rows() for use in every_use_of(reference, item)]
    windows = [every_frame[each.start : each.stop] for each in loaded]
    array = f"its array of shape {shape} has time on axis {reference.time_axis}, and stock Lhotse cuts axis 0"
    if (fewest := min(map(len, windows), default=shape[0])) < shape[0]:
        cause = f"{array}, of which it would load only {fewest}, the cut's number of frames"
        return Problem(
            Failure.UNSUPPORTED, f"{cause}. Store the array with time on axis 0, or export without the field"
        )
    if all(window == every_frame for window in windows):
        return None
    if len(windows) > 1:  # YAML can give two tracks one node
        return Problem(Failure.UNSUPPORTED, f"{array}. Its tracks share one manifest of it: save the cuts as .jsonl")
    return windows[0]


class _Export(CopyJob):
    """The coordinator's side."""

    wording = Wording(
        noun="export",
        participle="exported",
        activity="Exporting",
        busy="another export is writing here. Wait, or use another folder.",
        repaired="array[s] [was|were] exported again, because [its|their] earlier [copy was|copies were] "
        "damaged or lost.",
    )
    files = FileNames(journal=".export.sqlite", lock=".export.lock", mark="exported-")

    def __init__(self, corpus: Corpus, folder: str, options: Options, backend: Backend, tick_power: int | None) -> None:
        super().__init__(corpus, folder, options)
        # The last word keeps the lilcom of 0.2.0, which reads right on one architecture only, from being reused.
        self.settings = JobSettings("export", f"{backend.storage_type} tick {tick_power} portable")
        #: The most that any value of the outputs has moved by, in this run or an earlier one.
        self.max_error = 0.0
        self.editor = _Repointer(folder, backend)
        self._backend = backend
        self._tick_power = tick_power
        self._script_lines: _ScriptLines | None = None
        self._stand_in_counts: Counter[str] = Counter()
        if backend.has_script:
            _check_scripts([each.output for each in corpus.pairs], folder)

    def companion(self, manifests: ManifestPair) -> str | None:
        return _script_path(manifests.output, self.folder) if self._backend.has_script else None

    def begin(self, work: WorkList) -> None:
        super().begin(work)
        self._in_stand_ins: DiskDict[None] = DiskDict(work.database)
        if self._backend.has_script:
            self._script_lines = _ScriptLines(work.database)

    def admit(
        self, source: Address, span: Span, line: ManifestLine, state: FileState, payload: bytes
    ) -> tuple[FileState, bytes]:
        state, payload = super().admit(source, span, line, state, payload)
        stamp = state.stamp
        if not state.problem:  # a stamp of the content outlasts appends to an archive
            stamp = self.finder.backend(source.storage_type).content_stamp(source.key) or stamp
        if stamp and self._backend.has_script:  # the file holds the cut's id too
            stamp = f"{stamp} {digest(line.label)}"
        return state._replace(stamp=stamp), payload

    def task_sizes(self) -> TaskSizes:
        """Counts a small array as an average one, so that the smallest task has as many as a usual one."""
        _, values, arrays, _ = super().task_sizes()
        return TaskSizes(values, _GROWTH * values, _GROWTH * arrays, least_per_array=values // arrays)

    def maker(self, items: list[ListedItem], run_prefix: str) -> Maker:
        prefix = self.corpus.label(items[0].manifest) + run_prefix
        backends = [self._backend]
        while backends[-1].stand_in != backends[-1].storage_type:
            backends.append(_writing_backend(backends[-1].stand_in))
        return _Exporter(backends, self._tick_power, self.real_folder, prefix, self.sources_of(items))

    def take_remark(self, remark: _Remark) -> None:
        self.max_error = max(self.max_error, remark.error)
        for storage_type, file, key in remark.in_stand_ins:
            if self._in_stand_ins.add((file, key)):
                self._stand_in_counts[storage_type] += 1
        if self._script_lines and remark.script_line is not None:
            self._script_lines.add(remark.script_line)

    def companion_lines(self, is_there: bool) -> Iterable[bytes] | None:
        return self._script_lines.take(even_if_none=is_there) if self._script_lines else None

    def finish(self, totals: Totals) -> None:
        if not self.options.dry_run:
            totals.notes += self._conclusions()
        super().finish(totals)

    def _conclusions(self) -> Iterator[str]:
        if self.max_error:
            yield f"Encoding again added an error of at most {self.max_error:.6g} to each value."
        else:
            yield "No error was added: every value is as it was."
        for stand_in, count in sorted(self._stand_in_counts.items()):
            yield counted(count, f"array[s] that {self._backend.storage_type} cannot hold exactly went to {stand_in}.")
        lines = self._script_lines
        if lines and lines.written:
            one = _script_path(self.corpus.output, self.folder)
            where = f"the .scp files in {self.folder}" if self.corpus.is_tree else one
            yield f"Kaldi finds each cut's frames under its id, in {where}."
        if lines and lines.left_out:
            yield counted(
                lines.left_out,
                "cut[s] [has|have] no line in a .scp file: a mix has no matrix of its own, Kaldi takes "
                "only float32 matrices, and its ids can neither repeat nor hold spaces.",
            )


@dataclass
class _Exporter(Maker):
    """The worker's side, for one task."""

    #: The backend that was asked for, and then its stand-ins. The last holds any array.
    backends: list[Backend]
    tick_power: int | None
    folder: str
    prefix: str
    sources: TaskSources

    def reusable(self, items: list[WorkItem]) -> Iterable[WorkItem]:
        return (item for item in items if item.result and self._is_unchanged(item.result))

    def _is_unchanged(self, made: MadeArray) -> bool:
        receipt, hasher = _Receipt.of(made), xxhash.xxh3_64()
        storage_type, path, key = receipt.address(made, self.folder)
        backend = next(each for each in self.backends if each.storage_type == storage_type)
        try:
            with ArrayReader() as reader:
                for part in backend.read_back(path, key, reader):
                    hasher.update(part)
        except Exception as error:  # every backend's library has exceptions of its own
            raise_unless_about_the_data(error)
            return False
        return hasher.hexdigest() == receipt.digest

    @contextlib.contextmanager
    def open(self, items: list[WorkItem]) -> Iterator[Callable[[WorkItem], MadeArray]]:
        sources = {item.id: self.sources.source_of(item) for item in items}
        files = _TaskFiles(self.folder, f"{self.prefix}{secrets.token_hex(6)}")
        try:
            with contextlib.closing(files), self.sources.reader(sources.values()) as reader:
                yield lambda item: self._export(item, sources[item.id], reader, files)
            files.publish()
        except OSError as error:
            raise restate(error, "write the exported arrays", self.folder) from error

    def _export(self, item: WorkItem, source: SourceArray, reader: ArrayReader, files: "_TaskFiles") -> MadeArray:
        with blaming(source):
            array = reader.open(source)
            if item.source.variant_numbers:
                axis, start, stop = item.source.variant_numbers
                array.raise_if_damaged(source.declared)
                array = array.along(axis).part(start, stop)
                source = source._replace(declared=Declared(array.users_shape))
            array = array.along(0)
            source_bytes = array.size()
        notes = frozenset([_DOUBTFUL] if array.arithmetic and array.arithmetic.doubtful else [])

        def tick() -> int | None:
            return choose_tick(self.tick_power, source.declared.type, array.blocks, array.tick_power)

        for backend in self.backends:
            name = _name_for(item, array, source.declared, backend)
            for encoding in blamed(source, backend.encodings(array, self.tick_power, tick)):
                parts = blamed(source, array.checked(encoding.parts(), source.declared), passing=(CannotEncode,))
                with contextlib.suppress(CannotEncode):
                    made = files.write(backend.storage_type, name, encoding, parts)
                    return made._replace(links=array.links, source_bytes=source_bytes, notes=notes)
        raise AssertionError("the last stand-in holds any array")


def _name_for(item: WorkItem, array: OpenArray, declared: Declared, backend: Backend) -> str:
    """Returns an array's name in its file. Kaldi finds a cut's frames under its id, so that names only all of them."""
    cut_id, frames = item.line.label, declared.frames or range(array.rows)
    is_whole = frames.start == 0 and abs(frames.stop - array.rows) <= MOST_FRAMES_MENDED
    if backend.has_script and declared.type is not None and is_whole and _is_kaldi_key(cut_id):
        return cut_id
    stem = re.sub(r"[^\w.+-]", "_", cut_id, flags=re.ASCII)[:_LONGEST_NAME].lstrip(".")
    return f"{stem}-{item.id}"


class _TaskFiles:
    """The files of one task: one for each backend that it comes to need."""

    def __init__(self, folder: str, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._outputs: dict[str, OutputFile] = {}
        self._used: set[str] = set()

    def write(self, storage_type: str, name: str, encoding: Encoding, parts: Iterator[bytes]) -> MadeArray:
        """Writes an encoding's parts, and returns where the array will be once the files are published."""
        output_class = _output_class(storage_type)
        file = f"{self._stem}-{storage_type}{output_class.suffix}"
        if file not in self._outputs:
            self._outputs[file] = output_class(self._partial(file))
        hasher, size = xxhash.xxh3_64(encoding.description()), 0

        def counted() -> Iterator[bytes]:
            nonlocal size
            for part in parts:
                hasher.update(part)
                size += len(part)
                yield part

        place = self._outputs[file].write(name, encoding.array, counted())
        self._used.add(file)
        receipt = _Receipt(hasher.hexdigest(), encoding.error, encoding.array.rows, place)
        return MadeArray(storage_type, file, str(receipt), written_bytes=size)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for output in self._outputs.values():
                stack.callback(output.close)

    def publish(self) -> None:
        """Gives the files their names. One that took no array stays partial, and goes when the run ends."""
        for file in self._used:
            os.rename(self._partial(file), os.path.join(self._folder, file))
        sync_folder(self._partial(""))

    def _partial(self, file: str) -> str:
        return os.path.join(self._folder, f".{file}{PARTIAL}")


# The script file of an export for Kaldi, which gives each cut's frames under its id


def _script_path(output: str, folder: str) -> str:
    """Returns an output's script. It repeats the way there, as ``train/cuts`` and ``dev/cuts`` can share a folder."""
    manifest = os.path.abspath(output)
    top = os.path.commonpath([os.path.dirname(manifest), os.path.abspath(folder)])
    return os.path.join(folder, f"{without_ending(os.path.relpath(manifest, top))}.scp")


def _check_scripts(outputs: list[str], folder: str) -> None:
    """Raises if two outputs would have one script."""
    owners: dict[str, str] = {}
    for output in outputs:
        script = _script_path(output, folder)
        if owners.setdefault(script, output) != output:
            raise ManifestError(f"{script}: both {owners[script]} and {output} would write it. Rename one's input.")


def _is_kaldi_key(text: str) -> bool:
    return text.split() == [text] and text.isprintable()


def _rows_used(item: Item, features: Reference, rows: int) -> range:
    """Returns the rows that a cut loads of a matrix. There are none for a cut that Lhotse could not load either."""
    if features.fields is item:  # of a feature set
        return range(rows)
    use = uses_in(item).get(id(features.fields))
    loaded = use.loaded_rows() if use else range(0)
    return range(rows)[loaded.start : loaded.stop]


def _script_line(item: Item, matrices: list[tuple[Reference, int]]) -> tuple[bytes, ...] | None:
    """Returns a remark's ``script_line``, given a cut's references to Kaldi matrices, each with its number of rows.

    It also gives the cut's features the key by which the script names them.
    """
    features, key = item.get("features", item), Entry(0, item).label
    found = next((each for each in matrices if each[0].fields is features), None)
    if found and _is_kaldi_key(key):
        reference, rows = found
        reference.fields["storage_key"] = key
        if used := _rows_used(item, reference, rows):
            location = reference.address.path + (f"[{used[0]}:{used[-1]}]" if len(used) < rows else "")
            return as_blob(key), os.fsencode(location)
    return () if "features" in item or "tracks" in item or found else None


class _ScriptLines:
    """Holds one manifest's lines, since Kaldi wants them sorted."""

    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._db = scratch
        self._db.execute("CREATE TABLE lines (key BLOB PRIMARY KEY, location BLOB) WITHOUT ROWID")
        self.written = self.left_out = 0

    def add(self, line: tuple[bytes, ...]) -> None:
        """Adds what ``_script_line`` gave for a cut. Of those with one id, the first has the line."""
        if not (line and self._db.execute("INSERT OR IGNORE INTO lines VALUES (?, ?)", line).rowcount):
            self.left_out += 1

    def take(self, even_if_none: bool) -> Iterator[bytes] | None:
        """Returns the lines of the manifest that was written last, and forgets them once they have been read."""
        if not (even_if_none or self._db.execute("SELECT 1 FROM lines LIMIT 1").fetchone()):
            return None
        self.written += 1
        return self._drain()

    def _drain(self) -> Iterator[bytes]:
        for key, location in self._db.execute("SELECT * FROM lines ORDER BY key"):
            yield b"%s %s\n" % (key, location)
        self._db.execute("DELETE FROM lines")
