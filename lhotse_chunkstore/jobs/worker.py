"""A task, which is what a worker does in one go, and its result.

Where a task stores its arrays, for the jobs that write archives.

Each process appends to archives that no other opens. So a task that runs twice, even at the same moment, can waste
space but cannot damage anything.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..archive.format import SUFFIX
from ..archive.per_process import PROCESS_ARCHIVES
from ..archive.reader import StoredArray, checked_key, is_intact, open_bounded
from ..archive.writer import ArchiveWriter
from ..backends.check import Declared, check
from ..backends.sources import ArchivedArray
from ..codec.chunks import Slab
from ..codec.layout import Layout
from ..errors import ChunkStoreError
from ..failures import Failure, Problem, raise_unless_about_the_data
from ..storage.locations import FileByPath
from ..storage.outages import OutageBudget
from .job import CARRY_ON, JobError, MadeArray, Maker, Order, RecordId, SourceError, Stored


class Task(NamedTuple):
    maker: Maker
    orders: list[Order]


@dataclass
class TaskResult:
    """By the ids of the orders. Every array in it is durable."""

    made: dict[int, MadeArray] = field(default_factory=dict)
    #: Those whose earlier results are right.
    reused: list[int] = field(default_factory=list)
    unneeded: list[int] = field(default_factory=list)
    failed: dict[int, Problem] = field(default_factory=dict)
    #: The message of the error that stopped the task, if the fault was not a source's. It stops the job too.
    error: str | None = None


def run_task(task: Task) -> TaskResult:
    """Runs on whichever worker it lands, perhaps twice."""
    result = TaskResult()
    try:
        result.unneeded = [order.id for order in task.maker.unneeded(task.orders)]
        needed = _without(task.orders, result.unneeded)
        result.reused = [order.id for order in task.maker.reusable([each for each in needed if each.reusable])]
        to_make = []
        for order in _without(needed, result.reused):
            if order.reusable and order.lost_source:
                text = f"its copy in {order.reusable.file} is damaged or cannot be checked, and its source is lost"
                result.failed[order.id] = Problem(Failure.MISSING, f"{text}. {order.lost_source}")
            else:
                to_make.append(order)
        if to_make:
            _make(task.maker, to_make, result)
    except ChunkStoreError as error:  # such as a failed sync, after which nothing that was made can be trusted
        return TaskResult(error=result.error or _message(error))
    return result


def _message(error: ChunkStoreError) -> str:
    """A job's own errors say what to do next."""
    return str(error) if isinstance(error, JobError) else f"{error} {CARRY_ON}"


def _without(orders: list[Order], ids: list[int]) -> list[Order]:
    left_out = set(ids)
    return [order for order in orders if order.id not in left_out]


def _make_array(make: Callable[[Order], MadeArray], order: Order) -> MadeArray:
    return make(order)


def _make(maker: Maker, orders: list[Order], result: TaskResult) -> None:
    with maker.open(orders) as make, OutageBudget().shared():
        for order in orders:
            try:
                result.made[order.id] = _make_array(make, order)
            except SourceError as error:
                result.failed[order.id] = Problem(Failure.UNREADABLE, str(error))
            except ChunkStoreError as error:  # such as a full disk or a missing package: what was made is kept
                result.error = _message(error)
                return


#: An archive takes no further task once it has this size, so that files stay easy to copy and to upload.
ARCHIVE_SIZE = 4 << 30


class RunArchives(NamedTuple):
    folder: str
    run_prefix: str

    def open_record(self, record: Stored) -> StoredArray:
        """For a record of any run."""
        path = os.path.join(self.folder, record.file)
        return open_bounded(FileByPath(path), checked_key(path, record.key))

    def is_intact(self, record: Stored, declared: Declared) -> bool:
        """Whether it reads, and passes the one check."""
        try:
            contents = ArchivedArray(self.open_record(record)).contents()
        except ChunkStoreError as error:
            raise_unless_about_the_data(error)
            return False
        return not check(declared, contents)

    def reads_whole(self, record: RecordId | Stored) -> bool:
        path = os.path.join(self.folder, record.file)
        return is_intact(FileByPath(path), checked_key(path, record.key))

    @contextlib.contextmanager
    def open(self) -> Iterator["TaskArchive"]:
        """What was stored is durable when the block ends."""
        names = (os.path.join(self.folder, f"{self.run_prefix}{number}{SUFFIX}") for number in itertools.count())
        with PROCESS_ARCHIVES.borrow(next(filter(_has_room, names)), sync=True) as writer:
            yield TaskArchive(self, writer)


def _has_room(name: str) -> bool:
    path = PROCESS_ARCHIVES.path_for(name)
    return not os.path.exists(path) or os.path.getsize(path) < ARCHIVE_SIZE


class TaskArchive(NamedTuple):
    archives: RunArchives
    writer: ArchiveWriter

    def store(self, order: Order, name: str, layout: Layout, slabs: Iterable[Slab]) -> tuple[Stored, int | None]:
        """Returns where the array is and the bytes written, or None for those if the folder held it already."""

        def stored(file: str, key: str) -> Stored:
            return Stored(layout.codec.storage_type, file, key, order.array.span)

        with self.writer.stage(layout, slabs) as staged:
            for record in order.candidates:
                if checked_key(record.file, record.key).tag == staged.tag and self.archives.reads_whole(record):
                    return stored(*record), None
            key, is_new = self.writer.append_staged(name, staged)
        self.writer.write_back()
        file = os.path.basename(self.writer.path)
        return stored(file, key), checked_key(file, key).size if is_new else None
