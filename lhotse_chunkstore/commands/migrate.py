"""What a migration did, or in a dry run would do.

The ``migrate`` function.

Decides how each kind of source is stored.

Copies one array, on a worker.

Migration as a job: it needs every array that a cut refers to, or with trimming a span of it.

For a dry run: the bytes that a value will take, from copying the start of a few arrays.
"""

import contextlib
import functools
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, NamedTuple

from .. import storage_types
from ..archive.contents import record_at
from ..archive.format import pack_name
from ..archive.names import LARGEST_SETTINGS_FILE, settings_file_name, settings_id_in
from ..archive.reader import checked_key
from ..backends.files import FileState, OpenFile
from ..backends.finder import Finder
from ..backends.formats import format_for
from ..backends.sources import (
    ArchivedArray,
    ChunkedArray,
    OpenArray,
    PlainArray,
    Role,
    SourceGroup,
    SourceReader,
    StreamedArray,
)
from ..codec.chunks import INDEX_ENTRY, Slab
from ..codec.encoding import encode_array
from ..codec.layout import DEFAULT_TICK_POWER, CodecId, Layout, check_tick_power, is_lossy_dtype
from ..codec.lilcom_stream import machine_is_fused
from ..codec.table import CODECS, LOSSLESS, codec_named, plan
from ..errors import ChunkStoreError, MigrationError
from ..failures import Problem
from ..features.precision import choose_tick
from ..features.sources import ask_cut
from ..jobs.job import WHOLE, ArrayId, FileNames, JobError, JobSettings, MadeArray, Need, Order, Span, Stored, Wording
from ..jobs.run import Options, Totals
from ..jobs.scratch import Sample
from ..jobs.worker import RunArchives, TaskArchive
from ..manifests import marks
from ..manifests.corpus import Corpus
from ..manifests.items import Item
from ..manifests.references import Address
from ..manifests.timing import uses_in
from ..manifests.writer import replacing
from ..progress import progress_bar
from ..redaction import safe_cause
from ..storage.locations import FileByPath, StrPath, locate
from .copy_job import CopyJob, blamed, blaming, corpus_and_folder
from .spans import Trimming, values_in

_OTHER_MACHINE = (
    "{count} arrays were written with lilcom's {name} arithmetic, as on {machines}, which is not this machine's. "
    "Stock Lhotse misreads them here; their copies read right on any machine. --arithmetic overrides this."
)


class Remark(Enum):
    """Something that the user should know of an array. The value is the report's note on all such arrays."""

    FUSED = _OTHER_MACHINE.format(count="{count}", name="fused", machines="ARM")
    PLAIN = _OTHER_MACHINE.format(count="{count}", name="plain", machines="x86")
    DOUBTFUL = (
        "{count} arrays read differently in lilcom's two arithmetics, and neither values nor audio show which "
        "wrote them. If any came from the other architecture (x86 or ARM), migrate those with --arithmetic."
    )
    GONE = "{count} arrays were reused on the manifest's word, because their source files are gone."
    REPAIRED = (
        "{count} arrays were copied again, because their earlier copies were damaged or lost. Run the command of any "
        "other manifest that shares them again too."
    )
    GREW = "{count} compressed Kaldi matrices grew, as an exact copy of them must. --recompress makes them small."
    RECOMPRESSED = "{count} arrays were encoded again, which adds an error of at most {error:.6g} to each value."
    EXACT = "{count} arrays are stored exactly: custom arrays that were exact, and those that no tick suits."


@dataclass
class MigrationReport:
    """What ``migrate`` did.

    ``arrays`` counts distinct arrays: those ``copied`` now, ``reused`` from the folder, and ``unreadable``.

    In a dry run, ``copied`` and ``source_bytes`` tell what a real run would copy, and ``skipped``
    how many cuts it could not. ``problems`` holds the first 100 reasons, and ``skipped_list`` is
    the file with all of them. ``left_behind`` holds the first 100 other files of an input folder.
    """

    cuts: int = 0
    arrays: int = 0
    copied: int = 0
    reused: int = 0
    unreadable: int = 0
    skipped: int = 0
    source_bytes: int = 0
    stored_bytes: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    skipped_list: str | None = None
    manifests: int = 0
    left_behind: list[str] = field(default_factory=list)
    left_behind_count: int = 0


_IS_FUSED = {"auto": None, "plain": False, "fused": True}
_LONGEST_MARGIN = 1_000_000


def migrate(
    input_manifest: StrPath,
    output_manifest: StrPath,
    storage_dir: StrPath | None = None,
    *,
    jobs: int = 1,
    executor: Any = None,
    scheduler: str | None = None,
    recompress: bool = False,
    codec: Literal["lilcom", "rice", "lossless"] = "lilcom",
    tick_power: int | None = None,
    arithmetic: Literal["auto", "plain", "fused"] = "auto",
    trim: bool = False,
    margin: float | None = None,
    skip_errors: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> MigrationReport:
    """Copies each array of a manifest once into archives in ``storage_dir``, and writes the new manifest.

    The input and the output can be folders, and ``storage_dir`` is then the output by default. The input can be a Shar
    folder too. ``trim`` keeps only what the cuts use, and ``margin`` seconds around it, or by default a few frames.

    The copy is exact, unless ``recompress`` encodes floats again in ``codec``, at ``tick_power``. With none, each array
    gets the tick that it needs, never a coarser one than it has, and exact custom arrays stay exact.

    It runs on ``jobs`` local processes, on the Dask cluster at ``scheduler``, or on ``executor`` (a Dask client or a
    ``concurrent.futures`` executor). After any interruption the same call carries on, and after damage it repairs. A
    manifest that it did not write is replaced only with ``overwrite``. docs/migration.md has the rest.
    """
    started = time.monotonic()
    options = Options(jobs, executor, scheduler, skip_errors, dry_run, overwrite, progress)
    if arithmetic not in tuple(_IS_FUSED):
        raise ValueError(f"arithmetic must be auto, plain or fused, not {arithmetic!r}.")
    new_codec = codec_named(codec)
    if codec != "lilcom" and not recompress:
        raise ValueError(f"codec={codec!r} goes with recompress=True. An exact copy keeps its source's codec.")
    tick_power = None if tick_power is None else check_tick_power(tick_power)
    if margin and not (trim and 0 <= margin <= _LONGEST_MARGIN):
        raise ValueError(f"margin goes with trim=True, and is from 0 to {_LONGEST_MARGIN:,} seconds, not {margin!r}.")
    copy = CopyOptions(new_codec.id if recompress else None, tick_power, _IS_FUSED[arithmetic])
    corpus, folder = corpus_and_folder(input_manifest, output_manifest, storage_dir)
    job = Migration(corpus, folder, options, copy, trim, margin)
    try:
        totals = job.run()
    except JobError as error:
        raise MigrationError(str(error)) from safe_cause(error.__cause__)
    largest_error = 2.0 ** (DEFAULT_TICK_POWER if tick_power is None else tick_power) / 2
    return MigrationReport(
        **job.common_fields(totals),
        copied=totals.made,
        seconds=time.monotonic() - started,
        notes=totals.notes(Remark, error=largest_error) + job.notes,
    )


class CopyOptions(NamedTuple):
    #: The codec in which to encode floats again, at ``tick_power``. None copies exactly.
    recompress: CodecId | None
    #: None chooses one for each array.
    tick_power: int | None
    #: The arithmetic of the lilcom sources. None finds it for each.
    fused: bool | None

    def text(self) -> str:
        """Journals store this, so it never changes for the same options."""
        precisions = {
            None: "exact",
            CodecId.LILCOM: f"tick {self.tick_power}",
            CodecId.RICE: f"rice tick {self.tick_power}",
            CodecId.LOSSLESS: "lossless",
        }
        return precisions[self.recompress] + {None: "", False: " plain", True: " fused"}[self.fused]

    def encodes_again(self, array: OpenArray) -> bool:
        return self.recompress is not None and is_lossy_dtype(array.dtype)


class NewRecord(NamedTuple):
    """How an array is to be stored. Its source is read as ``slabs`` are taken."""

    layout: Layout
    slabs: Iterator[Slab]
    #: The rows of the source that it holds, which include those asked for.
    span: Span
    remarks: frozenset[Remark]


def new_record(array: OpenArray, span: Span, role: Role, options: CopyOptions) -> NewRecord:
    rows = range(array.rows)[slice(*span)] or range(array.rows)  # a manifest can declare rows that are not there
    remarks = set(_on_arithmetic(array))
    if isinstance(array, ChunkedArray) and not options.encodes_again(array):
        layout, step = array.layout, array.layout.chunk_rows
        if layout.codec.lossy or len(rows) == array.rows:
            chunks = array.chunks_with(rows.start, rows.stop)
            rows = range(array.rows)[chunks.start * step : chunks.stop * step] or rows
            layout = replace(layout, shape=_shape_of(array, rows))
            return NewRecord(
                layout, array.checked(array.slabs(chunks), role.declared), _span_of(array, rows), frozenset(remarks)
            )

    codec = LOSSLESS if options.recompress is None else CODECS[options.recompress]
    tick_power = None
    if codec.lossy and options.encodes_again(array):
        blocks_of_span = functools.partial(array.blocks, rows=rows)
        tick_power = choose_tick(options.tick_power, role.declared.type, blocks_of_span, array.tick_power)
        remarks.add(Remark.EXACT if tick_power is None else Remark.RECOMPRESSED)
    elif isinstance(array, PlainArray) and array.values.compressed and options.recompress is None:
        remarks.add(Remark.GREW)
    layout = plan(array.dtype, _shape_of(array, rows), codec, tick_power)
    slabs = encode_array(layout, array.reader(rows.start, rows.stop))
    return NewRecord(layout, array.checked(slabs, role.declared), _span_of(array, rows), frozenset(remarks))


def _shape_of(array: OpenArray, rows: range) -> tuple[int, ...]:
    return (len(rows), *array.shape[1:]) if array.shape else ()


def _span_of(array: OpenArray, rows: range) -> Span:
    return WHOLE if len(rows) == array.rows else Span(rows.start, None if rows.stop == array.rows else rows.stop)


def _on_arithmetic(array: OpenArray) -> Iterator[Remark]:
    if isinstance(array, StreamedArray):
        if array.arithmetic.doubtful:
            yield Remark.DOUBTFUL
        if array.arithmetic.fused != machine_is_fused():
            yield Remark.FUSED if array.arithmetic.fused else Remark.PLAIN


def settings_id_of(source: Address) -> str:
    """Of the extractor that made an array, if ``extract`` saved its settings."""
    return settings_id_in(source.path) if source.storage_type in storage_types.OURS else ""


@dataclass
class Copier:
    """The ``Maker`` for one task."""

    options: CopyOptions
    archives: RunArchives
    sources: SourceGroup
    #: The ids of the orders whose sources have their size counted with another span.
    later_spans: set[int]

    def unneeded(self, orders: list[Order]) -> Iterable[Order]:
        return ()

    def reusable(self, orders: list[Order]) -> Iterable[Order]:
        return filter(self._is_copy_intact, orders)

    def _is_copy_intact(self, order: Order) -> bool:
        assert order.reusable
        declared = self.sources.roles[order.id].declared._replace(frames=None)
        is_whole = order.reusable.span == WHOLE
        return self.archives.is_intact(order.reusable, declared if is_whole else declared._replace(shape=None))

    @contextlib.contextmanager
    def open(self, orders: list[Order]) -> Iterator[Callable[[Order], MadeArray]]:
        settings_ids = {settings_id_of(order.array.source) for order in orders}
        with contextlib.ExitStack() as stack:
            archives = {each: stack.enter_context(self._archives_for(each).open()) for each in settings_ids}
            reader = SourceReader(self.sources, stack.enter_context(OpenFile()), ask_cut, self.options.fused)
            yield functools.partial(self._copy, reader, archives)

    def _archives_for(self, settings_id: str) -> RunArchives:
        """An archive's name tells the fallback which settings made its features."""
        return self.archives._replace(run_prefix=self.archives.run_prefix + (settings_id and f"{settings_id}-"))

    def _copy(self, reader: SourceReader, archives: dict[str, TaskArchive], order: Order) -> MadeArray:
        source, role = self.sources.arrays[order.id], self.sources.roles[order.id]
        with blaming(source):
            array = reader.open(order.id)
            is_in_folder = os.path.dirname(source.path) == self.archives.folder
            if isinstance(array, ArchivedArray) and is_in_folder and not self.options.encodes_again(array):
                array.contents()  # reads it through
                array.raise_if_damaged(role.declared)
                stored = Stored(array.layout.codec.storage_type, os.path.basename(source.path), source.key)
                return MadeArray(stored, written_bytes=None, source_bytes=0, links=array.links)
            record = new_record(array, order.array.span, role, self.options)
        archive = archives[settings_id_of(order.array.source)]
        stored, written_bytes = archive.store(order, array.name, record.layout, blamed(source, record.slabs))
        with blaming(source):
            source_bytes = 0 if order.id in self.later_spans else array.size()
        return MadeArray(stored._replace(span=record.span), written_bytes, source_bytes, array.links, record.remarks)


class Migration(CopyJob):
    """``margin`` goes with ``trim``. With none, a few frames are kept around each cut."""

    wording = Wording(
        noun="migration",
        participle="migrated",
        activity="Copying",
        busy="another migration is writing here. Wait, or use another folder.",
    )
    #: The first release used these names too.
    files = FileNames(journal=".migration.sqlite", lock=".migration.lock", mark="migrated-")

    def __init__(
        self, corpus: Corpus, folder: str, options: Options, copy: CopyOptions, trim: bool, margin: float | None
    ) -> None:
        super().__init__(corpus, folder, options)
        self.settings = JobSettings("migrate", copy.text())
        self._copy = copy
        self._trim, self._margin = trim, margin
        self._trimming: Trimming | None = None
        self._sample: Sample[ArrayId] = Sample(SAMPLED_ARRAYS)
        self._kept_longer = False
        self._carry_settings = functools.lru_cache(256)(self._copy_settings)

    def begin(self, scratch: sqlite3.Connection) -> None:
        super().begin(scratch)
        if not self._trim:
            return
        self._trimming = Trimming(scratch, self.finder, self._margin, to_the_row=self._copy.recompress is not None)
        with progress_bar("Finding spans", " cuts", self.options.progress) as bar:
            for manifests in self.corpus.pairs:
                for entry in self.read(manifests):
                    self._trimming.add(entry.item)
                    bar.update()
            self._trimming.join()

    def needs(self, item: Item) -> Iterator[Need | Problem]:
        windows = uses_in(item) if self._trimming else {}
        for need in super().needs(item):
            if self._trimming and isinstance(need, Need) and need.reference:
                span = self._trimming.span_for(need.array.source, windows.get(id(need.reference.fields)))
                values = values_in(span, need.reference.declared_rows, need.values)
                need = need._replace(array=need.array._replace(span=span), values=values)
            yield need

    def inspect(self, need: Need) -> FileState:
        state = super().inspect(need)
        if state.problem:
            return state
        if settings_id := settings_id_of(need.array.source):
            self._carry_settings(os.path.dirname(need.array.source.path), settings_id)
        if self._trimming and self.options.dry_run:
            self._sample.offer(lambda: need.array)
        return state if state.shared or self._is_first_span(need.array) else state._replace(size=0)

    def record_name(self, array: ArrayId) -> str:
        """The source's own, or for a record of ours the name that it has. That is not worth a request to a store."""
        storage_type, path, key = array.source
        if storage_type in storage_types.OURS and locate(path).is_file():
            with contextlib.suppress(ChunkStoreError):
                return record_at(path, key).name
        return pack_name(format_for(storage_type).name_in(key)).decode()

    def maker(self, orders: list[Order], run_prefix: str) -> Copier:
        archives = RunArchives(self.real_folder, self.corpus.label(orders[0].manifest) + run_prefix)
        later_spans = {order.id for order in orders if not self._is_first_span(order.array)}
        return Copier(self._copy, archives, self.sources_of(orders), later_spans)

    def rewrite(self, item: Item, results: list[tuple[Need, Stored | None]]) -> None:
        windows = uses_in(item) if self._trimming else {}
        for need, stored in results:
            assert need.reference and stored
            need.reference.point_at(Address(stored.storage_type, os.path.join(self.folder, stored.file), stored.key))
            self._kept_longer |= stored.span == WHOLE != need.array.span
            if stored.span != WHOLE:
                rows = checked_key(stored.file, stored.key).rows
                window = windows[id(need.reference.fields)]
                if self._trimming and self._trimming.loses_context(window):
                    assert need.reference.cut
                    marks.set_mark(need.reference.cut, marks.TRIMMED, marks.whole_span(need.reference.cut))
                window.narrow(stored.span.start, rows, stored.span.stop is None)

    def finish(self, totals: Totals) -> None:
        if self._trimming:
            self.notes += self._trimming.notes()
        if self._kept_longer:
            self.notes.append("Some arrays were in the folder already, and stay whole. Trim into a new folder.")
        if sample := self._sample.members:
            totals.stored_bytes = round(totals.made_values * bytes_per_value(sample, self.finder, self._copy))
        super().finish(totals)

    def _is_first_span(self, array: ArrayId) -> bool:
        return self._trimming is None or self._trimming.is_first_span(array)

    def _copy_settings(self, source_folder: str, settings_id: str) -> None:
        """The fallback looks for them beside the archives. It also says so if they are missing, and needed."""
        name = settings_file_name(settings_id)
        source, copy = FileByPath(os.path.join(source_folder, name)), os.path.join(self.real_folder, name)
        self.note_carried(source.path)
        if self.options.dry_run or os.path.exists(copy):
            return
        try:
            content = source.read(0, min(source.size(), LARGEST_SETTINGS_FILE))
        except ChunkStoreError:
            return
        with replacing(copy) as write:
            write(content)


#: Enough that features are among them, also where each cut has several small arrays beside its own.
SAMPLED_ARRAYS = 64


def bytes_per_value(sample: list[ArrayId], finder: Finder, options: CopyOptions) -> float:
    size = values = 0
    with OpenFile() as open_file:
        group = finder.group({number: array.source for number, array in enumerate(sample)})
        reader = SourceReader(group, open_file, None, options.fused)
        for number, array in enumerate(sample):
            with contextlib.suppress(Exception):  # the real run reports it
                layout, slabs, *_ = new_record(reader.open(number), array.span, group.roles[number], options)
                slab = next(slabs)
                size += len(slab.data) + INDEX_ENTRY * len(slab.sizes)
                values += min(layout.rows, len(slab.sizes) * layout.chunk_rows) * layout.cols
    return size / values if values else 0
