"""What ``migrate`` and ``export`` share: each needs the arrays that cuts refer to, and puts them somewhere else."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from ..backends.check import check_times
from ..backends.files import FileState
from ..backends.finder import Finder
from ..backends.sources import Role, SourceArray, SourceGroup
from ..errors import ChunkStoreError, own_words
from ..failures import Damage, Failure, Problem, raise_unless_about_the_data
from ..features.sources import declared_by, role_of
from ..jobs.job import ArrayId, Job, Need, Order, SourceError
from ..jobs.run import Options, Totals
from ..jobs.runner import run_job
from ..manifests.corpus import Corpus, ManifestPair
from ..manifests.items import Entry, Item
from ..manifests.references import Reference, array_references
from ..manifests.writer import file_identity, replacing
from ..redaction import redact
from ..storage.locations import StrPath, locate

_T = TypeVar("_T")

#: A report keeps this many names of files. If there are more, a file in the storage folder has them all.
_MOST_LEFT_BEHIND = 100


def corpus_and_folder(source: StrPath, output: StrPath, storage: StrPath | None) -> tuple[Corpus, str]:
    """With no ``storage``, a tree's arrays go into its output folder."""
    folder = None if storage is None else os.fspath(storage)
    corpus = Corpus(os.fspath(source), os.fspath(output), folder)
    if folder is None and not corpus.is_tree:
        raise ChunkStoreError(f"{corpus.source}: name a STORAGE_DIR too. Only a folder for a folder can do without.")
    return corpus, corpus.output if folder is None else folder


class CopyJob(Job):
    """``folder`` goes into the outputs as it is spelt, so that a relative path stays relative."""

    def __init__(self, corpus: Corpus, folder: str, options: Options) -> None:
        self.corpus = corpus
        self.folder = folder
        self.real_folder = locate(folder).canonical()
        self.options = options
        #: For the report, once the job has finished.
        self.notes: list[str] = []
        self._left_behind: list[str] = []
        self._left_behind_count = 0

    def run(self) -> Totals:
        return run_job(self, self.corpus.pairs, self.folder, self.options)

    def common_fields(self, totals: Totals) -> dict[str, Any]:
        """Those that both jobs' reports have."""
        names = "cuts", "arrays", "reused", "skipped", "source_bytes", "stored_bytes", "problems", "skipped_list"
        return {name: getattr(totals, name) for name in names} | {
            "manifests": len(self.corpus.pairs) - totals.unwritten,
            "unreadable": totals.failed,
            "left_behind": self._left_behind,
            "left_behind_count": self._left_behind_count,
        }

    def read(self, manifests: ManifestPair) -> Iterator[Entry]:
        return self.corpus.read(manifests)

    def begin(self, scratch: sqlite3.Connection) -> None:
        self.db = scratch
        self.finder = Finder(scratch)
        self.db.execute("CREATE TABLE carried (identity TEXT PRIMARY KEY) WITHOUT ROWID")
        self._note_identity = functools.lru_cache(256)(self._add_identity)

    def needs(self, item: Item) -> Iterable[Need | Problem]:
        self._cut_id = Entry(0, item).label  # for `inspect`, which follows
        for reference in array_references(item):
            if problem := reference.problem or _problem_with_times(reference):
                yield problem
            else:
                array = ArrayId(self.finder.canonical(reference.address))
                yield Need(array, reference.declared_values, reference.description, reference)

    def inspect(self, need: Need) -> FileState:
        source = need.array.source
        state = self.finder.state(source)
        assert need.reference
        if not state.problem:
            self._note_identity(state.identity)
        self.finder.note(source, self.role_of(need.reference), need.reference.declared_values)
        return state

    def role_of(self, reference: Reference) -> Role:
        """For a reference of the cut that is being listed."""
        return role_of(reference, self._cut_id)

    def sources_of(self, orders: list[Order]) -> SourceGroup:
        return self.finder.group({order.id: order.array.source for order in orders})

    def note_carried(self, path: str) -> None:
        """For a file that holds no array, and is not left behind either."""
        self._note_identity(file_identity(path))

    def finish(self, totals: Totals) -> None:
        if totals.unwritten:
            self.notes.append(f"{totals.unwritten:,} manifests have no cut left, and were not written.")
        if len(totals.skipped_lists) > 1:
            self.notes.append(f"{len(totals.skipped_lists):,} manifests lost cuts. Each has a .skipped.txt beside it.")
        if self.corpus.shar_fields:
            self.notes.append("Read the cuts with CutSet.from_file. Audio in Shar's tar files stays there: keep those.")
        self._list_left_behind(filter(self._is_left_behind, self.corpus.other_files()))
        if self.corpus.is_tree and not self.options.dry_run:
            self.notes.append(
                f"To switch a recipe over, point it at {self.corpus.output} (in icefall, with --manifest-dir). "
                "If its paths are fixed, see docs/migration.md#a-whole-folder."
            )

    def _list_left_behind(self, paths: Iterator[str]) -> None:
        self._left_behind = list(islice(paths, _MOST_LEFT_BEHIND))
        more = list(islice(paths, 1))
        if not more or self.options.dry_run:
            self._left_behind_count = len(self._left_behind) + len(more) + sum(1 for _ in paths)
            return
        listing = os.path.join(self.folder, "left-behind.txt")
        with replacing(listing) as write:
            for path in chain(self._left_behind, more, paths):
                write(os.fsencode(path) + b"\n")
                self._left_behind_count += 1
        self.notes.append(f"{listing} lists all the files that were left behind.")

    def _is_left_behind(self, path: str) -> bool:
        return not self.db.execute("SELECT 1 FROM carried WHERE identity = ?", (ascii(file_identity(path)),)).fetchone()

    def _add_identity(self, identity: object) -> None:
        self.db.execute("INSERT OR IGNORE INTO carried VALUES (?)", (ascii(identity),))


def _problem_with_times(reference: Reference) -> Problem | None:
    """The part of the check that differs between the cuts of one array. A worker makes the rest."""
    damage = check_times(declared_by(reference))
    return Problem(Failure.UNREADABLE, str(damage)) if damage else None


@contextlib.contextmanager
def blaming(source: SourceArray, passing: type[Exception] = MemoryError) -> Iterator[None]:
    """Around reading, and never around writing, whose failure stops the job. ``passing`` is no fault of the source."""
    try:
        yield
    except passing:
        raise
    except Exception as error:  # every backend's library has exceptions of its own
        raise_unless_about_the_data(error)
        cause = " ".join(own_words(error).split()).rstrip(".") or type(error).__name__
        if isinstance(error, ChunkStoreError) and cause.startswith(redact(source.path)):
            raise SourceError(cause) from error
        if not isinstance(error, (Damage, ChunkStoreError)):  # those give their own remedy
            cause += ". Restore the file, or extract the cut again"
        name = source.format.name_in(source.key)
        raise SourceError(f"{source.file}: cannot use array {name[:80]!r}: {cause}") from error


def blamed(source: SourceArray, parts: Iterator[_T], passing: type[Exception] = MemoryError) -> Iterator[_T]:
    """For what is read as it is written."""
    with blaming(source, passing):
        yield from parts
