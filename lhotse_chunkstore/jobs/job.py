"""What a job tells the runner: which arrays a cut needs, how to make one, and how to rewrite the cut.

It has three parts. The ``Editor`` deals with cuts and the ``Maker`` with arrays, and both run on the workers. The
``Job`` stays in the coordinator, which is one process however many workers there are, so it does little for each cut.
"""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..backends.file_state import FileState
from ..errors import ChunkStoreError
from ..failures import Failure, Problem
from ..manifests.corpus import ManifestPair
from ..manifests.items import Entry, Item
from ..manifests.reader import Packed, unpack
from ..manifests.references import Address
from ..redaction import redact, safe_cause
from .arrays import ListedItem, MadeArray, ManifestLine, Need, Span, WorkItem
from .report import Totals
from .worklist import WorkList

CARRY_ON = "Finished work is kept: run the same command again to carry on."
#: The most arrays of a usual task. A task is the most work that a crash loses.
TASK_ARRAYS = 256
#: The values at which long arrays end a usual task sooner: about 70 minutes of 80-bin features.
TASK_VALUES = 1 << 25


class JobError(ChunkStoreError):
    """A job has stopped. It is private: each public function restates it as its own error."""


class SourceError(Exception):
    """One array cannot be made. The fault is its source's, so the others still can be."""

    def __init__(self, message: str, failure: Failure = Failure.UNREADABLE) -> None:
        super().__init__(redact(message))
        self.problem = Problem(failure, str(self))


@contextlib.contextmanager
def restated_as(public_error: type[ChunkStoreError]) -> Iterator[None]:
    """Turns a ``JobError`` into the error that a public function promises."""
    try:
        yield
    except JobError as error:
        raise public_error(str(error)) from safe_cause(error.__cause__)


@dataclass(frozen=True)
class Options:
    """What the user of any job can choose."""

    jobs: int = 1
    #: A Dask client or a ``concurrent.futures`` executor.
    executor: object = None
    #: The address of a Dask cluster.
    scheduler: str | None = None
    skip_errors: bool = False
    dry_run: bool = False
    overwrite: bool = False
    progress: bool = True
    #: Whether local processes start afresh and are not forked, as CUDA needs.
    spawn: bool = False

    def __post_init__(self) -> None:
        if self.jobs < 1 or (self.scheduler and self.executor is not None):
            raise ValueError("Give jobs of 1 or more, and one scheduler or executor.")


class Wording(NamedTuple):
    """A job's words, for messages."""

    #: The job, as in "it changed during the migration".
    noun: str
    #: What it does to cuts, as in "none of its cuts can be migrated".
    participle: str
    #: The label of the progress bar, as in "Copying".
    activity: str
    #: Why a second run is refused, and what to do.
    busy: str
    #: The notes on arrays that were made again, and on those that were reused with their sources gone.
    repaired: str
    reused_without_source: str = (
        "array[s] [was|were] reused on the manifest's word, because [its source file is|their source files are] gone."
    )


class FileNames(NamedTuple):
    """A job's files in the storage folder. Jobs with the same ``journal`` take turns, and others can run at once."""

    journal: str
    lock: str
    #: What the names of the files that hold its arrays contain.
    mark: str


class JobSettings(NamedTuple):
    """Everything, apart from the source, that decides what an array holds. Only equal settings share arrays."""

    job: str
    #: The options as text. Journals store it, so the same options must give the same text in every release.
    text: str


class TaskSizes(NamedTuple):
    """How a job's arrays are dealt into tasks.

    Tasks start at the smallest size, so that an early crash loses little, and end at it, so that the workers finish
    together. In between they grow to the largest.
    """

    #: The values of the smallest task and of the largest.
    least_values: int
    most_values: int
    most_arrays: int
    #: The values that even the smallest array counts for.
    least_per_array: int = 0


class Editor(ABC):
    """The part of a job that reads and rewrites cuts. It is pickled for a worker with each page of a manifest."""

    def can_travel(self) -> bool:
        """Returns whether it may be pickled, and is small. If not, it does its work in the coordinator."""
        return True

    def entry(self, packed: Packed, position: int) -> Entry:
        """Returns the cut for what ``Job.read`` gave. ``position`` counts the cuts before it in its manifest."""
        return unpack(packed)

    @abstractmethod
    def needs(self, item: Item) -> Iterable[Need | Problem]:
        """Returns a cut's needs, and its problems. A cut with a problem is not rewritten."""

    @abstractmethod
    def inspect(self, need: Need) -> tuple[FileState, object]:
        """Returns the state of an array's source, without reading it, and the *payload* for its maker.

        Only the answer for an array's first need is used. The payload is anything that can be pickled.
        """

    @abstractmethod
    def rewrite(self, item: Item, arrays: list[MadeArray | None]) -> object:
        """Points the cut at its arrays, which are in the order of its needs. Those that it did not need are None.

        It returns a *remark* for ``Job.take_remark``, or None.
        """


class Maker(ABC):
    """The part of a job that makes arrays, for one task. It is pickled on its way to the worker."""

    def unneeded(self, items: list[WorkItem]) -> Iterable[WorkItem]:
        """Returns the items whose cuts can keep what they have. It is asked first, on every run."""
        return ()

    @abstractmethod
    def reusable(self, items: list[WorkItem]) -> Iterable[WorkItem]:
        """Returns the items whose earlier ``result`` is right. Nothing else may lead to the reuse of one."""

    @abstractmethod
    def open(self, items: list[WorkItem]) -> contextlib.AbstractContextManager[Callable[[WorkItem], MadeArray]]:
        """Gives a function that is called with each item in turn, and makes its array or raises SourceError.

        All the arrays are durable when the block ends.
        """


class Job(ABC):
    """The part of a job that runs in the coordinator. Its methods stand in the order in which they are called."""

    wording: Wording
    files: FileNames
    settings: JobSettings
    editor: Editor
    #: The values of an hour of audio, if progress is to be shown in hours and not in arrays.
    values_per_hour: int | None = None

    @abstractmethod
    def read(self, manifests: ManifestPair) -> Iterator[Packed]:
        """Yields the input's cuts, packed. They must be the same each time."""

    def entries(self, manifests: ManifestPair) -> Iterator[Entry]:
        """Yields the same cuts, unpacked in this process."""
        return (self.editor.entry(packed, position) for position, packed in enumerate(self.read(manifests)))

    def input_name(self, manifests: ManifestPair) -> str:
        """Returns what tells this input from others, in any run. Journals store it."""
        return os.path.realpath(manifests.input)

    def companion(self, manifests: ManifestPair) -> str | None:
        """Returns the path of a second file that goes with the output, if there is one."""
        return None

    def begin(self, work: WorkList) -> None:  # noqa: B027
        """Prepares for a run. Whatever grows with the dataset belongs in a payload, or else in ``work.database``."""

    def canonical(self, source: Address) -> Address:
        """Returns the one spelling of a need's source."""
        return source

    def admit(
        self, source: Address, span: Span, line: ManifestLine, state: FileState, payload: bytes
    ) -> tuple[FileState, bytes]:
        """Adds what only the coordinator knows to the state and the pickled payload of an array, at its first need."""
        return state, payload

    def estimate_bytes(self, sample: list[ListedItem], values: int) -> int:
        """Returns, for a dry run, the bytes that arrays of so many values would take, or 0 if it does not tell."""
        return 0

    def task_sizes(self) -> TaskSizes:
        """Returns how to deal its arrays. These tasks suit arrays that are quick to make, and all have one size."""
        return TaskSizes(TASK_VALUES, TASK_VALUES, TASK_ARRAYS)

    def record_name(self, item: WorkItem) -> str:
        """Returns the name that the array's record gets. A record that a killed worker left is found by it."""
        return item.source.key

    @abstractmethod
    def maker(self, items: list[ListedItem], run_prefix: str) -> Maker:
        """Returns the maker for one task. Its files' names must contain ``run_prefix``, which no other run has."""

    def take_remark(self, remark: Any) -> None:  # noqa: B027
        """Takes what the editor said as it rewrote a cut. Remarks come in the order of the cuts."""

    def companion_lines(self, is_there: bool) -> Iterable[bytes] | None:
        """Returns the lines of the companion of the output that was just written, or None to write none."""
        return None

    def note_order(self) -> Iterable[str]:
        """Returns notes on arrays in the order for the report. Any other note of a worker's follows them."""
        return ()

    def finish(self, totals: Totals) -> None:  # noqa: B027
        """Adds the job's own notes. It comes last, also in a dry run."""
