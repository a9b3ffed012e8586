"""What ``migrate`` and ``export`` share: each needs the arrays that cuts refer to, and puts them somewhere else."""

import functools
import os
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from ..backends.base import ArrayReader, Backend, SourceArray
from ..backends.check import check_times
from ..backends.file_state import FileState
from ..backends.table import BACKENDS, Finder
from ..errors import ChunkStoreError
from ..failures import Problem
from ..features.sources import ask_cut, audio_of, declared_by
from ..jobs.arrays import ListedItem, ManifestLine, Need, Span, WorkItem
from ..jobs.databases import DiskDict
from ..jobs.job import Editor, Job, Options
from ..jobs.report import JobReport, Totals
from ..jobs.runner import run_job
from ..jobs.worklist import WorkList
from ..manifests.corpus import Corpus, ManifestPair
from ..manifests.items import Item
from ..manifests.reader import Packed
from ..manifests.references import Address, Reference, array_references
from ..manifests.writer import file_identity, replacing
from ..plurals import counted
from ..storage.locations import StrPath, locate

_Report = TypeVar("_Report", bound="CopyReport")

#: The names of files that a report keeps. If there are more, a file in the storage folder has them all.
_MOST_LEFT_BEHIND = 100


@dataclass
class CopyReport(JobReport):
    """What both commands tell their caller."""

    #: The arrays that could not be read.
    unreadable: int = 0
    #: The bytes that the arrays took before.
    source_bytes: int = 0
    #: The manifests that were written.
    manifests: int = 0
    #: The first 100 other files of an input folder, and how many there are.
    left_behind: list[str] = field(default_factory=list)
    left_behind_count: int = 0


def corpus_and_folder(source: StrPath, output: StrPath, storage: StrPath | None) -> tuple[Corpus, str]:
    """Returns the manifests to copy, and the folder for their arrays. With no ``storage`` that is a tree's output."""
    folder = None if storage is None else os.fspath(storage)
    corpus = Corpus(os.fspath(source), os.fspath(output), folder)
    if folder is None and not corpus.is_tree:
        raise ChunkStoreError(
            f"{corpus.source}: name a STORAGE_DIR too. It is optional only when INPUT and OUTPUT are folders."
        )
    return corpus, corpus.output if folder is None else folder


class TaskSources(NamedTuple):
    """What a worker needs, beside the items' payloads, to open the sources of one task."""

    #: The backend for each storage type.
    backends: dict[str, Backend]
    #: The key of the largest array at each path, which shows best in which arithmetic lilcom wrote them all.
    largest_keys: dict[str, str]

    def source_of(self, item: WorkItem) -> SourceArray:
        storage_type, path, key = item.source.stored
        declared, audio, other_path = item.payload()
        return SourceArray(self.backends[storage_type], other_path or path, key, declared, audio)

    def reader(self, sources: Iterable[SourceArray], fused: bool | None = None) -> ArrayReader:
        """Returns a reader for these sources, which are to be opened in this order."""
        return ArrayReader(list(sources), self.largest_keys, ask_cut, fused)


class CopyEditor(Editor):
    """The editor of a job whose sources are stored arrays.

    A payload is what the cut declares, its audio, and the path at which to open the array if that is not its own.
    """

    def needs(self, item: Item) -> Iterable[Need | Problem]:
        """Yields a need for each reference. It checks each cut's times, and the maker does the rest of the check."""
        for reference in array_references(item):
            if problem := reference.problem or check_times(declared_by(reference)):
                yield problem
            else:
                yield self.need_for(reference, item)

    def need_for(self, reference: Reference, item: Item) -> Need | Problem:
        """Returns the need of one of the item's references, which has no problem of its own."""
        return Need(reference.address, reference.declared_values, reference.description, reference)

    def inspect(self, need: Need) -> tuple[FileState, object]:
        """Leaves the source's file to ``CopyJob.admit``, since a user's reader may be registered only there."""
        assert need.reference
        backend = BACKENDS.get(need.source.storage_type)
        audio = audio_of(need.reference) if backend and backend.may_hold_lilcom else None
        return FileState(), (declared_by(need.reference), audio, None)


class CopyJob(Job):
    """A job whose sources are stored arrays.

    ``folder`` goes into the outputs as it is spelt, so that a relative path stays relative.
    """

    def __init__(self, corpus: Corpus, folder: str, options: Options) -> None:
        self.corpus = corpus
        self.folder = folder
        self.real_folder = locate(folder).canonical()
        self.options = options
        self.finder = Finder()
        self._left_behind: list[str] = []
        self._left_behind_count = 0

    def run(self) -> Totals:
        return run_job(self, self.corpus.pairs, self.folder, self.options)

    def report(self, totals: Totals, report_class: type[_Report], **own_fields: Any) -> _Report:
        """Returns a command's public report, given the fields that only that command has."""
        return totals.report(
            report_class,
            unreadable=totals.failed,
            source_bytes=totals.source_bytes,
            manifests=len(self.corpus.pairs) - totals.unwritten_manifests,
            left_behind=self._left_behind,
            left_behind_count=self._left_behind_count,
            **own_fields,
        )

    def read(self, manifests: ManifestPair) -> Iterator[Packed]:
        return self.corpus.read(manifests)

    def begin(self, work: WorkList) -> None:
        self.work = work
        #: The identities of the files whose contents go into the new folder.
        self._carried: DiskDict[None] = DiskDict(work.database)
        self._note_carried = functools.lru_cache(256)(self._carried.add)

    def canonical(self, source: Address) -> Address:
        return self.finder.canonical(source)

    def admit(
        self, source: Address, span: Span, line: ManifestLine, state: FileState, payload: bytes
    ) -> tuple[FileState, bytes]:
        source = source.stored
        state = self.finder.state(source)
        if not state.problem:
            self._note_carried(state.identity)
        if (path := self.finder.path_to_open(source)) != source.path:
            declared, audio, _ = pickle.loads(payload)
            payload = pickle.dumps((declared, audio, path))
        return state, payload

    def note_carried(self, path: str) -> None:
        """Notes a file that holds no array, and is not left behind either."""
        self._note_carried(file_identity(path))

    def sources_of(self, items: list[ListedItem]) -> TaskSources:
        backends, largest_keys = {}, {}
        for item in items:
            backends[item.storage_type] = backend = self.finder.backend(item.storage_type)
            if backend.may_hold_lilcom and item.path not in largest_keys:
                largest = item.source._replace(key=self.work.largest_key_beside(item.source))
                largest_keys[item.path] = largest.stored.key
        return TaskSources(backends, largest_keys)

    def finish(self, totals: Totals) -> None:
        notes = totals.notes
        if totals.unwritten_manifests:
            notes.append(
                counted(totals.unwritten_manifests, "manifest[s] [has|have] no cut left, and [was|were] not written.")
            )
        if totals.incomplete_manifests > 1:
            notes.append(f"{totals.incomplete_manifests:,} manifests lost cuts. Each has a .skipped.txt beside it.")
        if self.corpus.shar_fields:
            notes.append("Read the cuts with CutSet.from_file. Audio in Shar's tar files stays there: keep those.")
        if listing := self._list_left_behind():
            notes.append(f"{listing} lists all the files that were left behind.")
        if self.corpus.is_tree and not self.options.dry_run:
            notes.append(
                f"To switch a recipe over, point it at {self.corpus.output} (in icefall, with --manifest-dir). "
                "If its paths are fixed, see docs/guide/shrinking.md."
            )

    def _list_left_behind(self) -> str | None:
        """Counts the input's other files. If they are too many for the report, it returns a file that lists them."""
        paths = (path for path in self.corpus.other_files() if file_identity(path) not in self._carried)
        self._left_behind = list(islice(paths, _MOST_LEFT_BEHIND))
        more = list(islice(paths, 1))
        if not more or self.options.dry_run:
            self._left_behind_count = len(self._left_behind) + len(more) + sum(1 for _ in paths)
            return None
        listing = os.path.join(self.folder, "left-behind.txt")
        with replacing(listing) as write:
            for path in chain(self._left_behind, more, paths):
                write(os.fsencode(path) + b"\n")
                self._left_behind_count += 1
        return listing
