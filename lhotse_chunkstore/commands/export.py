"""What an export did, or in a dry run would do.

The table of backends that ``export`` writes.

The ``export`` function.

Turns an array into what a backend stores: its own lilcom streams, new ones, or plain values.

The ``.scp`` file of an export for Kaldi, which gives each cut's frames under its id.

Exports one array, on a worker.

A task writes files of its own, which take their names when it ends. So nothing that a manifest refers to is ever
opened for writing, which an HDF5 file would not survive a kill in.

Export as a job: it needs every array that a cut refers to, and changes only the storage fields.
"""

import contextlib
import functools
import importlib.util
import math
import os
import re
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .. import storage_types
from ..archive.reader import StoredArray
from ..backends import chunky, kaldi
from ..backends.base import Values
from ..backends.files import INTO_A_TAR, FileState, OpenFile
from ..backends.formats import BUILT_IN
from ..backends.sources import ChunkedArray, OpenArray, PlainArray, Role, SourceGroup, SourceReader, StreamedArray
from ..codec.engine import ENGINE
from ..codec.layout import DTYPES, Array, check_tick_power, for_a_kernel
from ..codec.lilcom_stream import METHODS, from_chunk, read_header
from ..errors import ExportError, ManifestError
from ..failures import Problem, raise_unless_about_the_data
from ..features.precision import choose_tick
from ..features.sources import ask_cut
from ..jobs.dispatch import TASK_ARRAYS, TASK_VALUES
from ..jobs.job import FileNames, JobError, JobSettings, MadeArray, Need, Order, Stored, TaskSizes, Wording
from ..jobs.recovery import PARTIAL
from ..jobs.run import Options, Totals
from ..jobs.scratch import as_blob
from ..manifests.corpus import Corpus, ManifestPair
from ..manifests.formats import without_ending
from ..manifests.items import Entry, Item, digest
from ..manifests.references import Address, Reference
from ..manifests.timing import MOST_FRAMES_MENDED, uses_in
from ..redaction import safe_cause
from ..storage.files import restate
from ..storage.local import sync_folder
from ..storage.locations import StrPath, locate
from .copy_job import CopyJob, blamed, blaming, corpus_and_folder
from .export_files import (
    HDF5_CHUNK_ROWS,
    ChunkedLilcomHdf5,
    KaldiArk,
    LilcomChunky,
    LilcomFiles,
    LilcomHdf5,
    NumpyFiles,
    NumpyHdf5,
    Output,
    Payload,
)


class Remark(Enum):
    """Something that the user should know of an array. The value is the report's note on all such arrays."""

    DOUBTFUL = (
        "{count} arrays read differently in lilcom's two arithmetics, and neither values nor audio show which "
        "wrote them. If any came from the other architecture (x86 or ARM), first migrate those with --arithmetic."
    )
    GONE = "{count} arrays were reused on the manifest's word, because their source files are gone."
    REPAIRED = "{count} arrays were exported again, because their earlier copies were damaged or lost."


@dataclass
class ExportReport:
    """What ``export`` did.

    ``arrays`` counts distinct arrays: those ``exported`` now, ``reused`` from the folder, and ``unreadable``.
    ``max_error`` is the most that any value of the output has moved by. The other fields are as in a
    ``MigrationReport``.
    """

    cuts: int = 0
    arrays: int = 0
    exported: int = 0
    reused: int = 0
    unreadable: int = 0
    skipped: int = 0
    source_bytes: int = 0
    stored_bytes: int = 0
    max_error: float = 0.0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    skipped_list: str | None = None
    manifests: int = 0
    left_behind: list[str] = field(default_factory=list)
    left_behind_count: int = 0


#: Kaldi takes a bracket for a range of rows, and its script files have a path on each line.
_NOT_IN_KALDI = re.compile(r"[\[\]\x00-\x1f\x7f\ud800-\udfff]")
#: A relative path that starts otherwise can pass for a command, a URL or one of Kaldi's specifiers.
_PLAIN_START = re.compile(r"/|[\w.][^:/]*(/|$)")


class Target(NamedTuple):
    storage_type: str
    output: type[Output]
    #: The backend for arrays that this one cannot hold. None if it holds any numbers.
    stand_in: str | None = None
    is_lilcom: bool = False
    #: The rows in a lilcom stream. None if an array is one stream.
    chunk_rows: int | None = None

    def readable_spelling(self, folder: str) -> str:
        """Returns the folder as Lhotse's readers and Kaldi take it. Raises if they could not read from it."""
        path = locate(folder).mounted_path
        if not path:
            return folder  # which the runner refuses
        found = _NOT_IN_KALDI.search(path) if self.storage_type == kaldi.STORAGE_TYPE else None
        if found := found or INTO_A_TAR.search(f"{path}/"):
            raise ExportError(f"{folder!r}: an export could not be read from a path with {found[0]!r}. Name another.")
        return path if _PLAIN_START.match(path) else os.path.join(os.curdir, path)


TARGETS = {
    target.storage_type: target
    for target in (
        Target("lilcom_chunky", LilcomChunky, "numpy_files", True, chunky.CHUNK_ROWS),
        Target("lilcom_files", LilcomFiles, "numpy_files", True),
        Target("lilcom_url", LilcomFiles, "numpy_files", True),
        Target("lilcom_hdf5", LilcomHdf5, "numpy_hdf5", True),
        Target("chunked_lilcom_hdf5", ChunkedLilcomHdf5, "numpy_hdf5", True, HDF5_CHUNK_ROWS),
        Target("numpy_files", NumpyFiles),
        Target("numpy_hdf5", NumpyHdf5),
        Target(kaldi.STORAGE_TYPE, KaldiArk, "numpy_files"),
    )
}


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
    The other arguments are those of ``migrate``, and docs/export.md has the rest.
    """
    started = time.monotonic()
    options = Options(jobs, executor, scheduler, skip_errors, dry_run, overwrite, progress)
    if to not in tuple(TARGETS):
        raise ValueError(f"to must be one of {', '.join(TARGETS)}, not {to!r}.")
    if tick_power is not None:
        if not TARGETS[to].is_lilcom:
            raise ValueError(f"tick_power goes with a lilcom backend. {to} keeps every bit.")
        tick_power = check_tick_power(tick_power)
    if to == kaldi.STORAGE_TYPE and not importlib.util.find_spec("kaldi_native_io"):
        raise ExportError("Kaldi archives need `pip install kaldi_native_io`.")
    corpus, folder = corpus_and_folder(input_manifest, output_manifest, storage_dir)
    try:
        job = Export(corpus, TARGETS[to].readable_spelling(folder), options, TARGETS[to], tick_power)
        totals = job.run()
    except JobError as error:
        raise ExportError(str(error)) from safe_cause(error.__cause__)
    return ExportReport(
        **job.common_fields(totals),
        exported=totals.made,
        max_error=job.max_error,
        seconds=time.monotonic() - started,
        notes=totals.notes(Remark) + job.notes,
    )


#: Lilcom's own limit.
_MOST_AXES = 15
#: Float32 has no steps as fine as a tick beyond this many of them.
_MOST_TICKS = 2.0**23
#: Lilcom's float32 arithmetic can pass half a tick by a rounding.
_LARGEST_ERROR_IN_TICKS = 0.505


class CannotEncode(Exception):
    """The array cannot be stored in this way, as has shown only while its parts were taken."""


class Encoding:
    """One way to store an array. This one is as plain values."""

    #: The most that it has moved a value by, in the parts taken so far.
    error = 0.0

    def __init__(self, array: OpenArray, target: Target) -> None:
        self.array, self.target = array, target

    def parts(self) -> Iterator[bytes]:
        return (block.tobytes() for block in self.array.blocks())


class _SameStreams(Encoding):
    """A chunk that suits the backend, and reads right in both of lilcom's arithmetics, goes there as it is."""

    array: ChunkedArray

    def parts(self) -> Iterator[bytes]:
        layout, done = self.array.layout, 0
        for slab in self.array.slabs(range(layout.chunks)):
            data = memoryview(slab.data)
            for size in slab.sizes:
                chunk, data = data[:size], data[size:]
                shape = (min(layout.chunk_rows, layout.rows - done), *layout.shape[1:])
                done += shape[0]
                if chunk[0] not in METHODS:
                    raise CannotEncode
                stream, _ = from_chunk(chunk, math.prod(shape))
                header = read_header(stream)
                if not header.stable or header.shape != shape:
                    raise CannotEncode
                yield stream


class _NewStreams(Encoding):
    def __init__(self, array: OpenArray, target: Target, tick_power: int) -> None:
        super().__init__(array, target)
        self._tick_power = tick_power

    def parts(self) -> Iterator[bytes]:
        rows = self.target.chunk_rows or self.array.rows
        for block in self.array.blocks(multiple=rows):
            yield from (self._encode(block[start : start + rows]) for start in range(0, len(block), rows))

    def _encode(self, values: Array) -> bytes:
        """Each stream is decoded as Lhotse will decode it."""
        import lilcom

        tick = 2.0**self._tick_power
        if not np.abs(values).max() < _MOST_TICKS * tick:  # NaN fails this too
            raise CannotEncode
        stream = _stable_stream(values, self._tick_power)
        error = float(np.abs(lilcom.decompress(stream) - values).max())
        if not error <= _LARGEST_ERROR_IN_TICKS * tick:
            raise CannotEncode
        self.error = max(self.error, error)
        return stream


def _stable_stream(values: Array, tick_power: int) -> bytes:
    """Its coefficients add up to 1 at most, so that it reads right on x86 and on ARM. Stock lilcom's do not."""
    if values.ndim == 2:
        rows, cols = values.shape
        chunk, (size,) = ENGINE.kernel.encode(for_a_kernel(values), values.itemsize, rows, cols, rows, tick_power)
        if not size:
            raise CannotEncode
        return from_chunk(memoryview(chunk)[:size], values.size)[0]
    import lilcom_extension

    from_the_row_before = [256] + [0] * (values.ndim - 1)
    # It overwrites what it is given.
    return bytes(lilcom_extension.compress_float(values.copy(), [tick_power, *from_the_row_before]))


def ways_to_store(
    array: OpenArray, type_name: str | None, target: Target, tick_power: int | None
) -> Iterator[Encoding]:
    """The best comes first, and the last cannot be unfit. A custom array has no ``type_name``."""
    is_floats = array.dtype == np.float32 and math.prod(array.shape) > 0
    own_tick = array.tick_power
    if target.is_lilcom and is_floats and 0 < len(array.shape) <= _MOST_AXES:
        keeps_its_tick = own_tick is not None and tick_power in (None, own_tick)
        if keeps_its_tick and isinstance(array, ChunkedArray) and _has_chunks_of(array, target.chunk_rows):
            yield _SameStreams(array, target)
        tick = choose_tick(tick_power, type_name, array.blocks, own_tick)
        if tick is not None:
            yield _NewStreams(array, target, tick)
    is_kaldi_matrix = not target.is_lilcom and is_floats and len(array.shape) == 2
    exact = target if target.stand_in is None or is_kaldi_matrix else TARGETS[target.stand_in]
    yield Encoding(array, exact if array.dtype.str in DTYPES else TARGETS["numpy_files"])  # HDF5 takes no text or dates


def _has_chunks_of(array: ChunkedArray, rows: int | None) -> bool:
    return array.layout.chunk_rows == rows or (array.layout.chunks == 1 and array.rows <= (rows or array.rows))


def script_path(output: str, folder: str) -> str:
    """It repeats the way to the output manifest, since ``train/cuts`` and ``dev/cuts`` can share a folder."""
    manifest = os.path.abspath(output)
    top = os.path.commonpath([os.path.dirname(manifest), os.path.abspath(folder)])
    return os.path.join(folder, f"{without_ending(os.path.relpath(manifest, top))}.scp")


def check_scripts(outputs: list[str], folder: str) -> None:
    """Raises if two outputs would have one script."""
    owners: dict[str, str] = {}
    for output in outputs:
        script = script_path(output, folder)
        if owners.setdefault(script, output) != output:
            raise ManifestError(f"{script}: both {owners[script]} and {output} would write it. Rename one's input.")


def is_kaldi_key(text: str) -> bool:
    return text.split() == [text] and text.isprintable()


def _rows_used(item: Item, features: Reference, rows: int) -> range:
    """None, for a cut that Lhotse could not load either."""
    if features.fields is item:  # of a feature set
        return range(rows)
    window = uses_in(item).get(id(features.fields))
    return range(rows)[window.loaded_rows().start : window.loaded_rows().stop] if window else range(0)


class ScriptLines:
    """Holds one manifest's lines, since Kaldi wants them sorted."""

    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._db = scratch
        self._db.execute("CREATE TABLE lines (key BLOB PRIMARY KEY, location BLOB) WITHOUT ROWID")
        self.written = self.left_out = 0

    def add(self, item: Item, matrices: list[tuple[Reference, int]]) -> None:
        """Takes the item's references to Kaldi matrices, each with its number of rows."""
        features, key = item.get("features", item), Entry(0, item).label
        found = next((each for each in matrices if each[0].fields is features), None)
        if found and is_kaldi_key(key):
            reference, rows = found
            reference.fields["storage_key"] = key
            used = _rows_used(item, reference, rows)
            location = reference.address.path + (f"[{used[0]}:{used[-1]}]" if 0 < len(used) < rows else "")
            row = as_blob(key), os.fsencode(location)
            if used and self._db.execute("INSERT OR IGNORE INTO lines VALUES (?, ?)", row).rowcount:
                return
        self.left_out += "features" in item or "tracks" in item or found is not None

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


#: Characters of a cut's id that go into the name of its array.
_LONGEST_NAME = 48
#: Streams that are read back at a time.
_STREAMS_PER_READ = 256


class Receipt(NamedTuple):
    """What the journal keeps as an exported array's key. Lhotse's files have no checksums, so this has one."""

    digest: str
    #: The most that the export moved a value by.
    error: float
    rows: int
    #: As ``Output.write`` gave it.
    place: str

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def of(cls, stored: Stored) -> "Receipt":
        digest, error, rows, place = stored.key.split(" ", 3)
        return cls(digest, float(error), int(rows), place)


def address_of(stored: Stored, folder: str) -> Address:
    output = TARGETS[stored.storage_type].output
    return Address(
        stored.storage_type, *output.path_and_key(os.path.join(folder, stored.file), Receipt.of(stored).place)
    )


@dataclass
class Exporter:
    """The ``Maker`` for one task."""

    target: Target
    tick_power: int | None
    folder: str
    prefix: str
    sources: SourceGroup

    def unneeded(self, orders: list[Order]) -> Iterable[Order]:
        return ()

    def reusable(self, orders: list[Order]) -> Iterable[Order]:
        return (order for order in orders if order.reusable and self._is_unchanged(order.reusable))

    def _is_unchanged(self, stored: Stored) -> bool:
        hasher = xxhash.xxh3_64()
        try:
            for part in _read_back(address_of(stored, self.folder)):
                hasher.update(part)
        except Exception as error:  # every backend's library has exceptions of its own
            raise_unless_about_the_data(error)
            return False
        return hasher.hexdigest() == Receipt.of(stored).digest

    @contextlib.contextmanager
    def open(self, orders: list[Order]) -> Iterator[Callable[[Order], MadeArray]]:
        files = _TaskFiles(self.folder, f"{self.prefix}{secrets.token_hex(6)}")
        try:
            with contextlib.closing(files), OpenFile() as open_file:
                yield functools.partial(self._export, SourceReader(self.sources, open_file, ask_cut), files)
            files.publish()
        except OSError as error:
            raise restate(error, "write the exported arrays", self.folder) from error

    def _export(self, reader: SourceReader, files: "_TaskFiles", order: Order) -> MadeArray:
        source, role = self.sources.arrays[order.id], self.sources.roles[order.id]
        with blaming(source):
            array = reader.open(order.id)
            source_bytes = array.size()
        is_doubtful = isinstance(array, StreamedArray) and array.arithmetic.doubtful
        remarks = frozenset([Remark.DOUBTFUL] if is_doubtful else [])
        for way in blamed(source, ways_to_store(array, role.declared.type, self.target, self.tick_power)):
            with contextlib.suppress(CannotEncode):
                parts = blamed(source, array.checked(way.parts(), role.declared), passing=CannotEncode)
                stored, size = files.write(_name_in(way.target, role, array.rows, order.id), way, parts)
                return MadeArray(stored, size, source_bytes, array.links, remarks)
        raise AssertionError("the last way is never unfit")


def _name_in(target: Target, role: Role, rows: int, number: int) -> str:
    """Kaldi finds a cut's frames under its id. So that names a matrix only if the cut uses all of it."""
    frames = role.declared.frames or range(rows)
    is_the_cuts = role.declared.type is not None and frames.start == 0 and abs(frames.stop - rows) <= MOST_FRAMES_MENDED
    if target.storage_type == kaldi.STORAGE_TYPE and is_the_cuts and is_kaldi_key(role.cut_id):
        return role.cut_id
    return re.sub(r"[^\w.+-]", "_", role.cut_id, flags=re.ASCII)[:_LONGEST_NAME].lstrip(".") + f"-{number}"


class _TaskFiles:
    """One output for each backend that the task comes to need."""

    def __init__(self, folder: str, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._outputs: dict[str, Output] = {}
        self._used: set[str] = set()

    def write(self, name: str, way: Encoding, parts: Iterator[bytes]) -> tuple[Stored, int]:
        """Returns where the array will be, and its size."""
        target, array = way.target, way.array
        file = f"{self._stem}-{target.storage_type}{target.output.suffix}"
        if file not in self._outputs:
            self._outputs[file] = target.output(self._partial(file))
        hasher, size = xxhash.xxh3_64(b"" if target.is_lilcom else _described(array.dtype.str, array.shape)), 0

        def counted() -> Iterator[bytes]:
            nonlocal size
            for part in parts:
                hasher.update(part)
                size += len(part)
                yield part

        place = self._outputs[file].write(name, Payload(array.dtype, array.shape, counted()))
        self._used.add(file)
        return Stored(target.storage_type, file, str(Receipt(hasher.hexdigest(), way.error, array.rows, place))), size

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for output in self._outputs.values():
                stack.callback(output.close)

    def publish(self) -> None:
        """One that took no array stays partial, and goes when the run ends."""
        for file in self._used:
            os.rename(self._partial(file), os.path.join(self._folder, file))
        sync_folder(self._partial(""))

    def _partial(self, file: str) -> str:
        return os.path.join(self._folder, f".{file}{PARTIAL}")


def _described(dtype: str, shape: tuple[int, ...]) -> bytes:
    return f"{dtype} {tuple(shape)}".encode()


def _read_back(address: Address) -> Iterator[bytes]:
    """What went into the array's digest."""
    with OpenFile() as open_file:
        opened = BUILT_IN[address.storage_type].open(address.path, address.key, open_file)
        if isinstance(opened, Values):
            yield _described(opened.dtype.str, opened.shape)
            yield from (block.tobytes() for block in PlainArray(opened).blocks())
            return
        assert not isinstance(opened, StoredArray)
        for first in range(0, len(opened), _STREAMS_PER_READ):
            yield from opened.read(first, first + _STREAMS_PER_READ)


#: Each task makes a file, and Lhotse keeps every HDF5 file open. So tasks grow to this many times a migration's.
_GROWTH = 32


class Export(CopyJob):
    wording = Wording(
        noun="export",
        participle="exported",
        activity="Exporting",
        busy="another export is writing here. Wait, or use another folder.",
    )
    files = FileNames(journal=".export.sqlite", lock=".export.lock", mark="exported-")
    pace = TaskSizes(None, TASK_VALUES, _GROWTH * TASK_VALUES, _GROWTH * TASK_ARRAYS)

    def __init__(self, corpus: Corpus, folder: str, options: Options, target: Target, tick_power: int | None) -> None:
        super().__init__(corpus, folder, options)
        # The last word keeps the lilcom of 0.2.0, which reads right on one architecture only, from being reused.
        self.settings = JobSettings("export", f"{target.storage_type} tick {tick_power} portable")
        self._target = target
        self._tick_power = tick_power
        self._script_lines: ScriptLines | None = None
        #: The most that any value of the outputs has moved by, in this run or an earlier one.
        self.max_error = 0.0
        if target.storage_type == kaldi.STORAGE_TYPE:
            check_scripts([each.output for each in corpus.pairs], folder)

    def companion(self, manifests: ManifestPair) -> str | None:
        is_kaldi = self._target.storage_type == kaldi.STORAGE_TYPE
        return script_path(manifests.output, self.folder) if is_kaldi else None

    def begin(self, scratch: sqlite3.Connection) -> None:
        super().begin(scratch)
        self.db.execute("CREATE TABLE stood_in (type TEXT, file TEXT, key TEXT, PRIMARY KEY (file, key)) WITHOUT ROWID")
        if self._target.storage_type == kaldi.STORAGE_TYPE:
            self._script_lines = ScriptLines(scratch)

    def needs(self, item: Item) -> list[Need | Problem]:
        """A small array counts as an average one, so that the smallest task has as many as a migration's."""
        least = TASK_VALUES // TASK_ARRAYS
        needs = super().needs(item)
        return [each._replace(values=max(each.values, least)) if isinstance(each, Need) else each for each in needs]

    def inspect(self, need: Need) -> FileState:
        assert need.reference
        state = super().inspect(need)
        if need.array.source.storage_type in storage_types.OURS and not state.problem:
            state = state._replace(stamp=need.array.source.key)  # it holds a hash, and outlasts appends to the archive
        if self._script_lines and state.stamp:  # an .ark holds the cut's id too
            state = state._replace(stamp=f"{state.stamp} {digest(self.role_of(need.reference).cut_id)}")
        return state

    def maker(self, orders: list[Order], run_prefix: str) -> Exporter:
        prefix = self.corpus.label(orders[0].manifest) + run_prefix
        return Exporter(self._target, self._tick_power, self.real_folder, prefix, self.sources_of(orders))

    def rewrite(self, item: Item, results: list[tuple[Need, Stored | None]]) -> None:
        in_target = []
        for need, stored in results:
            assert need.reference and stored
            receipt = Receipt.of(stored)
            need.reference.point_at(address_of(stored, self.folder))
            self.max_error = max(self.max_error, receipt.error)
            if stored.storage_type == self._target.storage_type:
                in_target.append((need.reference, receipt.rows))
            else:
                self.db.execute("INSERT OR IGNORE INTO stood_in VALUES (?, ?, ?)", stored[:3])
        if self._script_lines:
            self._script_lines.add(item, in_target)

    def companion_lines(self, is_there: bool) -> Iterable[bytes] | None:
        return self._script_lines.take(even_if_none=is_there) if self._script_lines else None

    def finish(self, totals: Totals) -> None:
        if not self.options.dry_run:
            self._conclude()
        super().finish(totals)

    def _conclude(self) -> None:
        if self.max_error:
            self.notes.append(f"Encoding again added an error of at most {self.max_error:.6g} to each value.")
        else:
            self.notes.append("No error was added: every value is as it was.")
        for stand_in, count in self.db.execute("SELECT type, count(*) FROM stood_in GROUP BY type"):
            self.notes.append(
                f"{count:,} arrays that {self._target.storage_type} cannot hold exactly went to {stand_in}."
            )
        lines = self._script_lines
        if lines and lines.written:
            one = script_path(self.corpus.output, self.folder)
            where = f"the .scp files in {self.folder}" if self.corpus.is_tree else one
            self.notes.append(f"Kaldi finds each cut's frames under its id, in {where}.")
        if lines and lines.left_out:
            self.notes.append(
                f"{lines.left_out:,} cuts have no line in a .scp file: a mix has no matrix of its own, Kaldi takes "
                "only float32 matrices, and its ids can neither repeat nor hold spaces."
            )
