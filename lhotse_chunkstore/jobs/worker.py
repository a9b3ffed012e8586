"""A worker's side of a job: how it runs a task, the archives that it stores in, and whom it blames for a failure.

Each process appends to archives that no other opens. So a task that runs twice, even at the same moment, can waste
space but cannot damage anything.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ..archive.format import SUFFIX
from ..archive.per_process import PROCESS_ARCHIVES
from ..archive.reader import checked_key, is_intact
from ..archive.writer import ArchiveWriter
from ..backends.arrays import ChunkedArray
from ..backends.base import SourceArray
from ..backends.check import Declared, check
from ..backends.chunkstore import open_record
from ..codec.chunks import Slab
from ..codec.layout import Layout
from ..errors import ChunkStoreError, own_words
from ..failures import Damage, Failure, Problem, failure_of, raise_unless_about_the_data
from ..redaction import redact
from ..storage.locations import FileByPath
from ..storage.outages import OutageBudget
from .arrays import MadeArray, Step, WorkItem
from .job import CARRY_ON, JobError, Maker, SourceError

_Part = TypeVar("_Part")

#: The size at which an archive takes no further task, so that files stay easy to copy and to upload.
ARCHIVE_SIZE = 4 << 30


@dataclass
class TaskResult:
    """What became of a task's items, by their ids. Every array in it is durable."""

    made: dict[int, MadeArray] = field(default_factory=dict)
    #: The items whose earlier results are right.
    reused: set[int] = field(default_factory=set)
    unneeded: set[int] = field(default_factory=set)
    failed: dict[int, Problem] = field(default_factory=dict)
    #: The message of the error that stopped the task, if the fault was not a source's. It stops the job too.
    error: str | None = None


def run_task(maker: Maker, items: list[WorkItem]) -> TaskResult:
    """Runs a task, on whichever worker it lands, and perhaps for a second time."""
    result = TaskResult()
    try:
        result.unneeded = {item.id for item in maker.unneeded(items)}
        needed = [item for item in items if item.id not in result.unneeded]
        result.reused = {item.id for item in maker.reusable([item for item in needed if item.step is Step.CHECK])}
        to_make = []
        for item in needed:
            if item.id in result.reused:
                continue
            if item.result and item.lost_source:
                text = f"its copy in {item.result.file} is damaged or cannot be checked, and its source is lost"
                result.failed[item.id] = Problem(Failure.MISSING, f"{text}. {item.lost_source}")
            else:
                to_make.append(item)
        if to_make:
            with maker.open(to_make) as make, OutageBudget().shared():
                for item in to_make:
                    _make_array(make, item, result)
                    if result.error:
                        break
    except ChunkStoreError as error:  # such as a failed sync, after which nothing that was made can be trusted
        return TaskResult(error=result.error or _message(error))
    return result


def _make_array(make: Callable[[WorkItem], MadeArray], item: WorkItem, result: TaskResult) -> None:
    """Makes one array, and puts what became of it into the task's result."""
    try:
        result.made[item.id] = make(item)
    except SourceError as error:
        result.failed[item.id] = error.problem
    except ChunkStoreError as error:  # such as a full disk or a missing package: what was made is kept
        result.error = _message(error)


def _message(error: ChunkStoreError) -> str:
    """Returns the error's message with what to do next, which a job's own errors say already."""
    return str(error) if isinstance(error, JobError) else f"{error} {CARRY_ON}"


class RunArchives(NamedTuple):
    """The archives of a storage folder, for the jobs that write archives. This run's have ``run_prefix``."""

    folder: str
    run_prefix: str

    def open_result(self, made: MadeArray) -> ChunkedArray:
        """Opens an array that any run has made."""
        return open_record(os.path.join(self.folder, made.file), made.key)

    def is_intact(self, made: MadeArray, declared: Declared) -> bool:
        """Returns whether such an array reads, and passes the one check."""
        try:
            contents = self.open_result(made).contents()
        except ChunkStoreError as error:
            raise_unless_about_the_data(error)
            return False
        return not check(declared, contents)

    @contextlib.contextmanager
    def open(self) -> Iterator["TaskArchive"]:
        """Gives the archive for one task. What was stored is durable when the block ends."""
        names = (os.path.join(self.folder, f"{self.run_prefix}{number}{SUFFIX}") for number in itertools.count())
        with PROCESS_ARCHIVES.borrow(next(filter(_has_room, names)), sync=True) as writer:
            yield TaskArchive(self.folder, writer)


def _has_room(name: str) -> bool:
    path = PROCESS_ARCHIVES.path_for(name)
    return not os.path.exists(path) or os.path.getsize(path) < ARCHIVE_SIZE


class TaskArchive(NamedTuple):
    """The archive that one task appends to."""

    folder: str
    writer: ArchiveWriter

    def store(self, item: WorkItem, name: str, layout: Layout, slabs: Iterable[Slab]) -> MadeArray:
        """Stores an item's array, unless its earlier result or one of its strays turns out to be that very record."""
        storage_type = layout.codec.storage_type
        candidates = [(item.result.file, item.result.key), *item.strays] if item.result else item.strays
        with self.writer.stage(layout, slabs) as staged:
            for file, key in candidates:
                parsed = checked_key(file, key)
                if parsed.tag == staged.tag and is_intact(FileByPath(os.path.join(self.folder, file)), parsed):
                    return MadeArray(storage_type, file, key, item.span)
            key, written_bytes = self.writer.append_staged(name, staged)
        self.writer.write_back()
        file = os.path.basename(self.writer.path)
        return MadeArray(storage_type, file, key, item.span, written_bytes=written_bytes)


@contextlib.contextmanager
def blaming(source: SourceArray, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turns any error in reading a stored array into a SourceError that names it, but for those in ``passing``.

    It must never be around writing, whose failure has to stop the job.
    """
    try:
        yield
    except passing:
        raise
    except Exception as error:  # every backend's library has exceptions of its own
        failure = failure_of(error)
        cause = " ".join(own_words(error).split()).rstrip(".") or type(error).__name__
        if isinstance(error, ChunkStoreError) and cause.startswith(redact(source.path)):
            raise SourceError(cause, failure) from error
        if not isinstance(error, (Damage, ChunkStoreError)):  # those give their own remedy
            cause += ". Restore the file, or extract the cut again"
        name = source.backend.name_in(source.key)
        raise SourceError(f"{source.file}: cannot use array {name[:80]!r}: {cause}", failure) from error


def blamed(source: SourceArray, parts: Iterator[_Part], passing: tuple[type[Exception], ...] = ()) -> Iterator[_Part]:
    """Passes on parts that are read as they are written, and does for the reading what ``blaming`` does."""
    with blaming(source, passing):
        yield from parts
