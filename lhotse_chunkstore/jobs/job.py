"""What a job tells the runner: what to list, how to make one array, and how to rewrite a cut."""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..backends.files import FileState, Links
from ..errors import ChunkStoreError
from ..failures import Problem
from ..manifests.corpus import ManifestPair
from ..manifests.items import Entry, Item
from ..manifests.references import Address, Reference
from ..redaction import redact

if TYPE_CHECKING:
    from .run import Totals

CARRY_ON = "Finished work is kept: run the same command again to carry on."


class JobError(ChunkStoreError):
    """A job stopped. Private: each public function restates it as its own error."""


class SourceError(Exception):
    """One array cannot be made, and the fault is its source's, so the others still can. The message says why."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class Wording(NamedTuple):
    """A job's words, for messages."""

    #: As in "it changed during the migration".
    noun: str
    #: As in "none of its cuts can be migrated".
    participle: str
    #: The label of the progress bar, as in "Copying".
    activity: str
    #: Why a second run is refused, and what to do.
    busy: str


class FileNames(NamedTuple):
    """A job's files in the storage folder. Jobs with the same ``journal`` take turns, and others can run at once."""

    journal: str
    lock: str
    #: What the names of the files that hold its arrays contain.
    mark: str


class TaskSizes(NamedTuple):
    """For a job whose arrays are slow to make: how it is dealt into tasks, and shown.

    Its tasks start small, so that an early crash loses little, and end small, so that the workers finish together.
    """

    #: Progress is shown in hours of audio, of this many values each, or with None in arrays.
    values_per_hour: int | None
    #: The values of the smallest task and of the largest.
    least_values: int
    most_values: int
    most_arrays: int


class JobSettings(NamedTuple):
    """Everything, apart from the source, that decides what an array holds. Only equal settings share arrays."""

    job: str
    #: Journals store it, so the same options must give the same text in every release.
    text: str


class Span(NamedTuple):
    """Rows [start, stop) of a source. With no ``stop``, they run to its end."""

    start: int = 0
    stop: int | None = None


WHOLE = Span()


class ArrayId(NamedTuple):
    """An array to make, named by what it is made from. Each source has one spelling."""

    source: Address
    span: Span = WHOLE


class Need(NamedTuple):
    """A cut's need for an array."""

    array: ArrayId
    #: About how many values it has, which decides how many arrays go into a task.
    values: int
    #: What the cut says of it, as plain data. If the source is deleted, the same words still get the array.
    description: Item
    #: Where the cut refers to the source, if that is a stored array.
    reference: Reference | None = None


class RecordId(NamedTuple):
    """A record in the storage folder. ``file`` is a name in that folder."""

    file: str
    key: str


class Stored(NamedTuple):
    """Where in the storage folder a made array is, and which rows of its source it holds."""

    storage_type: str
    file: str
    key: str
    span: Span = WHOLE


class Order(NamedTuple):
    """What a worker is told of one array."""

    #: In the work list.
    id: int
    array: ArrayId
    #: The position of the first manifest that needs it, which is the same for a whole task.
    manifest: int
    #: An earlier result from the same source, unchanged. It only has to be found right.
    reusable: Stored | None
    #: Records that may turn out to hold the same values.
    candidates: list[RecordId]
    #: Why the source cannot be read, if it is gone and only ``reusable`` is left.
    lost_source: Problem | None


class MadeArray(NamedTuple):
    stored: Stored
    #: The bytes that were added to the folder. None if it held the array already.
    written_bytes: int | None
    source_bytes: int
    links: Links
    #: Whatever the job wants counted for its report.
    remarks: frozenset[Enum] = frozenset()


class Maker(Protocol):
    """The part of a job that runs on a worker, for one task. It is pickled on its way there."""

    def unneeded(self, orders: list[Order]) -> Iterable[Order]:
        """Those whose cuts can keep what they have. It is asked first, on every run."""

    def reusable(self, orders: list[Order]) -> Iterable[Order]:
        """Of orders that have earlier results, those whose results are right. Nothing else may lead to their reuse."""

    def open(self, orders: list[Order]) -> AbstractContextManager[Callable[[Order], MadeArray]]:
        """Gives a function that is called with each order in turn, and makes its array or raises SourceError.

        All are durable when the block ends.
        """


class Job(ABC):
    """The part of a job that runs in the coordinator."""

    wording: Wording
    files: FileNames
    settings: JobSettings
    #: None deals tasks of the usual size, and shows progress in arrays.
    pace: TaskSizes | None = None

    @abstractmethod
    def read(self, manifests: ManifestPair) -> Iterator[Entry]:
        """The input's cuts. They must be the same each time."""

    def input_name(self, manifests: ManifestPair) -> str:
        """What tells this input from others, in any run. Journals store it."""
        return os.path.realpath(manifests.input)

    def companion(self, manifests: ManifestPair) -> str | None:
        """The path of a second file that goes with the output, if there is one."""
        return None

    @abstractmethod
    def begin(self, scratch: sqlite3.Connection) -> None:
        """Comes before the methods below. Whatever grows with the dataset belongs in tables of ``scratch``."""

    @abstractmethod
    def needs(self, item: Item) -> Iterable[Need | Problem]:
        """Asked once to list a cut's arrays, and once more to rewrite it."""

    @abstractmethod
    def inspect(self, need: Need) -> FileState:
        """Looks at an array's source without reading it. Asked at the array's first mention."""

    def record_name(self, array: ArrayId) -> str:
        """The name that the array's record gets. A record that a killed worker left is found by it."""
        return array.source.key

    @abstractmethod
    def maker(self, orders: list[Order], run_prefix: str) -> Maker:
        """The names of the files that it writes contain ``run_prefix``, which no other run has."""

    @abstractmethod
    def rewrite(self, item: Item, results: list[tuple[Need, Stored | None]]) -> None:
        """Points the cut at its arrays. Those that were not needed are None."""

    def companion_lines(self, is_there: bool) -> Iterable[bytes] | None:
        """Comes after each output, whose cuts are those rewritten since the last. None writes no companion."""
        return None

    def finish(self, totals: "Totals") -> None:  # noqa: B027
        """Comes last, also in a dry run."""
