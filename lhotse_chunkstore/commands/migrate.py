"""``migrate``: copies the arrays of some manifests, from any backend, into archives.

1. ``migrate`` checks its arguments, and runs a ``_Migration``.
2. That job needs every array that a cut refers to, or with trimming the span of it that ``spans.py`` finds.
3. On a worker, a ``_Copier`` opens each source with time first, and ``encode_copy`` takes its chunks as they are, or
   encodes its values.
4. A ``_Repointer`` points each cut at its copy.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ..archive.format import pack_name
from ..archive.names import LARGEST_SETTINGS_FILE, settings_file_name
from ..archive.reader import checked_key
from ..backends.arrays import ChunkedArray, OpenArray
from ..backends.base import ArrayReader, SourceArray
from ..backends.file_state import FileState
from ..codec.layout import Layout, check_tick_power
from ..codec.table import CODECS, codec_named
from ..errors import ChunkStoreError, MigrationError
from ..failures import Problem
from ..jobs.arrays import WHOLE, ListedItem, MadeArray, ManifestLine, Need, Span, Step, WorkItem
from ..jobs.job import FileNames, JobSettings, Maker, Options, Wording, restated_as
from ..jobs.report import Totals
from ..jobs.worker import RunArchives, TaskArchive, blamed, blaming
from ..jobs.worklist import WorkList
from ..manifests import marks
from ..manifests.corpus import Corpus
from ..manifests.items import Item
from ..manifests.references import Address, Reference, array_references
from ..manifests.timing import ArrayUse, uses_in
from ..manifests.writer import replacing
from ..progress import progress_bar
from ..storage.locations import FileByPath, StrPath, locate
from .copy_encoding import CopyOptions, encode_copy
from .copy_job import CopyEditor, CopyJob, CopyReport, TaskSources, corpus_and_folder
from .estimate import ArrayToCopy, SizeEstimator, size_to_compare
from .spans import UsedSpans, source_for, time_axis_of, values_in

_IS_FUSED = {"auto": None, "plain": False, "fused": True}
_LONGEST_MARGIN = 1_000_000

# The report's notes on arrays.
_NOT_THIS_MACHINES = (
    "which is not this machine's. Stock Lhotse misreads [it|them] here; [its copy reads|their copies read] right on "
    "any machine. --arithmetic overrides this."
)
_FROM_ARM = "array[s] [was|were] written with lilcom's fused arithmetic, as on ARM, " + _NOT_THIS_MACHINES
_FROM_X86 = "array[s] [was|were] written with lilcom's plain arithmetic, as on x86, " + _NOT_THIS_MACHINES
_DOUBTFUL = (
    "array[s] [reads|read] differently in lilcom's two arithmetics, and neither values nor audio show which wrote "
    "[it|them]. If [it|any] came from the other architecture (x86 or ARM), migrate [it|those] with --arithmetic."
)
_GREW = (
    "compressed Kaldi [matrix|matrices] grew, as an exact copy of [it|them] must. --recompress makes [it|them] small."
)
_GREW_FOR_TIME = (
    "rounded array[s] [has|have] time on another axis, so [its exact copy is|their exact copies are] lossless, which "
    "is larger. --recompress makes [it|them] small."
)
_EXACT = "array[s] [is|are] stored exactly: custom arrays that were exact, and those that no tick suits."


@dataclass
class MigrationReport(CopyReport):
    """What ``migrate`` did.

    ``arrays`` counts distinct arrays: those ``copied`` now, ``reused`` from the folder, and ``unreadable``.

    In a dry run, ``copied`` and ``source_bytes`` tell what a real run would copy, and ``skipped``
    how many cuts it could not. With ``recompress`` or ``trim``, its ``stored_bytes`` is an estimate
    from a sample of the arrays, or 0 if they cannot be read. ``problems`` holds the first 100 reasons, and
    ``skipped_list`` is the file with all of them. ``left_behind`` holds the first 100 other files of an input folder.
    """

    copied: int = 0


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
    manifest that it did not write is replaced only with ``overwrite``. docs/reference/migration.md has the rest.
    """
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
    job = _Migration(corpus, folder, options, copy, trim, margin)
    with restated_as(MigrationError):
        totals = job.run()
    return job.report(totals, MigrationReport, copied=totals.made)


@dataclass
class _Repointer(CopyEditor):
    """The editor, which points cuts at their copies. Its one remark is that an array stays longer than was asked."""

    folder: str
    #: The spans that are kept, if it trims.
    spans: UsedSpans | None = None

    def can_travel(self) -> bool:
        return self.spans is None  # those are in the coordinator's database

    def needs(self, item: Item) -> Iterable[Need | Problem]:
        needs = super().needs(item)
        if self.spans is None:
            return needs
        uses = uses_in(item)
        return [self._trimmed(need, self.spans, uses) if isinstance(need, Need) else need for need in needs]

    def need_for(self, reference: Reference, item: Item) -> Need:
        return Need(source_for(reference), reference.declared_values, reference.description, reference)

    @staticmethod
    def _trimmed(need: Need, spans: UsedSpans, uses: dict[int, ArrayUse]) -> Need:
        assert need.reference
        span = spans.span_for(need.source, uses.get(id(need.reference.fields)))
        return need._replace(span=span, values=values_in(span, need.reference.declared_rows, need.values))

    def rewrite(self, item: Item, arrays: list[MadeArray | None]) -> bool | None:
        stays_longer = False
        uses = uses_in(item) if self.spans else {}
        for reference, copy in zip(array_references(item), arrays, strict=True):
            assert copy
            use = uses.get(id(reference.fields))
            if self.spans and copy.span == WHOLE:
                stays_longer |= self.spans.span_for(source_for(reference), use) != WHOLE
            reference.point_at(Address(copy.storage_type, os.path.join(self.folder, copy.file), copy.key))
            if copy.span == WHOLE:
                continue
            assert use
            if self.spans and self.spans.loses_context(use):
                assert reference.cut
                marks.set_mark(reference.cut, marks.TRIMMED, marks.whole_span(reference.cut))
            use.narrow(copy.span.start, checked_key(copy.file, copy.key).rows, copy.span.stop is None)
        return stays_longer or None


class _Migration(CopyJob):
    """The coordinator's side. ``margin`` goes with ``trim``, and with none a few frames are kept around each cut."""

    wording = Wording(
        noun="migration",
        participle="migrated",
        activity="Copying",
        busy="another migration is writing here. Wait, or use another folder.",
        repaired="array[s] [was|were] copied again, because [its|their] earlier [copy was|copies were] damaged or "
        "lost. Run the command of any other manifest that shares [it|them] again too.",
    )
    #: The names that every release has used.
    files = FileNames(journal=".migration.sqlite", lock=".migration.lock", mark="migrated-")

    def __init__(
        self, corpus: Corpus, folder: str, options: Options, copy: CopyOptions, trim: bool, margin: float | None
    ) -> None:
        super().__init__(corpus, folder, options)
        self.settings = JobSettings("migrate", copy.text())
        self.editor = _Repointer(folder)
        self._copy = copy
        self._trim, self._margin = trim, margin
        self._spans: UsedSpans | None = None
        self._kept_longer = False
        self._estimate_warning: str | None = None
        #: About the bytes of the whole arrays that a dry run would copy from, if it has sampled them.
        self._source_bytes: int | None = None
        self._carry_settings = functools.lru_cache(256)(self._copy_settings)

    def begin(self, work: WorkList) -> None:
        """Reads the manifests once beforehand if it is to trim, since an array's spans depend on all its cuts."""
        super().begin(work)
        if not self._trim:
            return
        self._spans = UsedSpans(work.database, self.finder, self._margin, to_the_row=self._copy.recompress is not None)
        with progress_bar("Finding spans", " cuts", self.options.progress) as bar:
            for manifests in self.corpus.pairs:
                for entry in self.entries(manifests):
                    self._spans.add(entry.item)
                    bar.update()
            self._spans.join()
        self.editor = _Repointer(self.folder, self._spans)

    def admit(
        self, source: Address, span: Span, line: ManifestLine, state: FileState, payload: bytes
    ) -> tuple[FileState, bytes]:
        state, payload = super().admit(source, span, line, state, payload)
        if state.problem:
            return state, payload
        storage_type, path, _ = source
        if settings_id := self.finder.backend(storage_type).settings_id(path):
            self._carry_settings(os.path.dirname(path), settings_id)
        if not (state.shared or self._is_first_span(source, span)):
            state = state._replace(size=0)
        return state, payload

    def estimate_bytes(self, sample: list[ListedItem], values: int) -> int:
        """Estimates a copy that is trimmed or encoded again. It draws its own sample, by the arrays' sizes."""
        if self._spans is None and self._copy.recompress is None:
            return 0
        estimator, whole_values = SizeEstimator(), 0
        for item in self.work.listed(Step.MAKE):
            sources = TaskSources({item.storage_type: self.finder.backend(item.storage_type)}, {})
            source = sources.source_of(item.unpacked())
            estimator.add(ArrayToCopy(source, time_axis_of(item.source), item.values, item.span))
            if self._is_first_span(item.source, item.span):
                whole_values += max(item.values, math.prod(source.declared.shape or ()))
        estimate = estimator.estimate(self._copy)
        self._estimate_warning = estimate.warning
        if estimate.bytes and values:
            self._source_bytes = estimate.source_bytes * whole_values // values
        return estimate.bytes or 0

    def record_name(self, item: WorkItem) -> str:
        """Returns the name that the source has, if its backend stores one. That is not worth a request to a store."""
        storage_type, path, key = item.source.stored
        backend = self.finder.backend(storage_type)
        name = backend.stored_name(path, key) if locate(path).is_file() else None
        return pack_name(backend.name_in(key)).decode() if name is None else name

    def maker(self, items: list[ListedItem], run_prefix: str) -> Maker:
        archives = RunArchives(self.real_folder, self.corpus.label(items[0].manifest) + run_prefix)
        later_spans = {item.id for item in items if self._spans and not self._is_first_span(item.source, item.span)}
        return _Copier(self._copy, archives, self.sources_of(items), later_spans)

    def take_remark(self, remark: bool) -> None:
        self._kept_longer = remark

    def note_order(self) -> Iterable[str]:
        warnings = _FROM_ARM, _FROM_X86, _DOUBTFUL, self.wording.reused_without_source, self.wording.repaired
        return *warnings, _GREW, _GREW_FOR_TIME, self._copy.recompressed_note(), _EXACT

    def finish(self, totals: Totals) -> None:
        totals.source_bytes = size_to_compare(totals.source_bytes, self._source_bytes)
        if self._estimate_warning:
            totals.notes.append(self._estimate_warning)
        if self._spans:
            totals.notes += self._spans.notes()
        if self._kept_longer:
            totals.notes.append("Some arrays were in the folder already, and stay whole. Trim into a new folder.")
        super().finish(totals)

    def _is_first_span(self, source: Address, span: Span) -> bool:
        return self._spans is None or self._spans.is_first(source, span)

    def _copy_settings(self, source_folder: str, settings_id: str) -> None:
        """Copies an extractor's settings, which the fallback looks for beside the archives, if they are there."""
        name = settings_file_name(settings_id)
        original, copy = FileByPath(os.path.join(source_folder, name)), os.path.join(self.real_folder, name)
        self.note_carried(original.path)
        if self.options.dry_run or os.path.exists(copy):
            return
        try:
            content = original.read(0, min(original.size(), LARGEST_SETTINGS_FILE))
        except ChunkStoreError:  # the fallback says so if it needs them
            return
        with replacing(copy) as write:
            write(content)


@dataclass
class _Copier(Maker):
    """The worker's side, for one task."""

    options: CopyOptions
    archives: RunArchives
    sources: TaskSources
    #: The ids of the items whose sources have their size counted with another span.
    later_spans: set[int]

    def reusable(self, items: list[WorkItem]) -> Iterator[WorkItem]:
        for item in items:
            assert item.result
            declared = self.sources.source_of(item).declared._replace(frames=None)
            if item.result.span != WHOLE:
                declared = declared._replace(shape=None)
            if self.archives.is_intact(item.result, declared):
                yield item

    @contextlib.contextmanager
    def open(self, items: list[WorkItem]) -> Iterator[Callable[[WorkItem], MadeArray]]:
        sources = {item.id: self.sources.source_of(item) for item in items}
        settings_ids = {each.path: each.backend.settings_id(each.path) for each in sources.values()}
        with contextlib.ExitStack() as stack:
            archives = {each: stack.enter_context(self._open_archive(each)) for each in set(settings_ids.values())}
            reader = stack.enter_context(self.sources.reader(sources.values(), self.options.fused))

            def copy(item: WorkItem) -> MadeArray:
                source = sources[item.id]
                return self._copy(item, source, reader, archives[settings_ids[source.path]])

            yield copy

    def _open_archive(self, settings_id: str) -> contextlib.AbstractContextManager[TaskArchive]:
        """Opens an archive whose name tells the fallback which settings made its features, if any are known."""
        prefix = self.archives.run_prefix + (f"{settings_id}-" if settings_id else "")
        return self.archives._replace(run_prefix=prefix).open()

    def _copy(self, item: WorkItem, source: SourceArray, reader: ArrayReader, archive: TaskArchive) -> MadeArray:
        with blaming(source):
            array = reader.open(source).along(time_axis_of(item.source))
            is_in_folder = source.backend.is_ours and os.path.dirname(source.path) == self.archives.folder
            if is_in_folder and isinstance(array, ChunkedArray) and not self.options.encodes_again(array):
                array.contents()  # reads it through
                array.raise_if_damaged(source.declared)
                return MadeArray(array.layout.codec.storage_type, os.path.basename(source.path), source.key)
            layout, slabs, span = encode_copy(array, item.span, source.declared, self.options)

        made = archive.store(item, array.name or "", layout, blamed(source, slabs))
        with blaming(source):
            source_bytes = 0 if item.id in self.later_spans else array.size()
        notes = frozenset(_notes_on(array, layout, self.options))
        return made._replace(span=span, links=array.links, source_bytes=source_bytes, notes=notes)


def _notes_on(array: OpenArray, layout: Layout, options: CopyOptions) -> Iterator[str]:
    """Yields the notes that apply to an array whose copy has this layout."""
    if arithmetic := array.arithmetic:
        if arithmetic.doubtful:
            yield _DOUBTFUL
        if arithmetic.is_foreign:
            yield _FROM_ARM if arithmetic.fused else _FROM_X86
    if options.recompress is None:
        if array.grows_when_copied:
            yield _GREW
        elif array.tick_power is not None and not layout.codec.lossy:
            yield _GREW_FOR_TIME
    elif CODECS[options.recompress].lossy and options.encodes_again(array):
        yield options.recompressed_note() if layout.codec.lossy else _EXACT
