"""The forms that one array takes on its way through a job.

1. A cut has a ``Need`` for it.
2. Its first need puts it on the work list. The coordinator deals it as a ``ListedItem``, which a worker unpacks into a
   ``WorkItem``.
3. The worker returns a ``MadeArray``, which goes into the journal, and into each cut that needs it.
"""

import pickle
from enum import IntEnum
from typing import Any, NamedTuple

from ..backends.file_state import Links
from ..failures import Problem
from ..manifests.items import Item
from ..manifests.references import Address, Reference

#: The stop of a span that runs to the end, in a database. It is SQLite's largest integer, so it compares as it should.
NO_STOP = (1 << 63) - 1
#: The most descriptions that are kept of an array. A manifest that describes it in yet another way needs its source.
_MOST_DESCRIPTIONS = 64


class Span(NamedTuple):
    """Rows [start, stop) of a source. With no ``stop``, they run to its end."""

    start: int = 0
    stop: int | None = None

    def columns(self) -> tuple[int, int]:
        """Returns it as two numbers for a database."""
        return self.start, NO_STOP if self.stop is None else self.stop

    @classmethod
    def from_columns(cls, start: int, stop: int) -> "Span":
        return cls(start, None if stop == NO_STOP else stop)


WHOLE = Span()


class Need(NamedTuple):
    """A cut's need for an array. Needs with the same ``source`` and ``span`` get the same array."""

    #: What the array is made from. ``Job.canonical`` gives each source one spelling.
    source: Address
    #: About how many values it has, which decides how many arrays go into a task.
    values: int
    #: What the cut says of it, as plain data. If the source is deleted, the same words still get the array.
    description: Item
    #: Where the cut refers to the source, if that is a stored array.
    reference: Reference | None = None
    span: Span = WHOLE
    #: The name of a file or command that has to be read from its start. Its arrays go into one task.
    stream: str = ""
    #: Where the source lies in its file or stream, in any unit. Arrays are made in this order.
    place: int = 0


class ManifestLine(NamedTuple):
    """A line of one of a job's manifests."""

    #: The manifest's position among the job's.
    manifest: int
    number: int
    #: The id of its cut.
    label: str


class MadeArray(NamedTuple):
    """An array in the storage folder."""

    storage_type: str
    #: The name of its file in that folder.
    file: str
    key: str
    #: The rows of its source that it holds, which include those that were asked for.
    span: Span = WHOLE
    #: The other files that its source's values were in, with their stamps then.
    links: Links = {}  # noqa: RUF012

    # These two are added for the journal.
    #: The stamp that its source's file had.
    stamp: str = ""
    #: Digests of what manifests have said of it. A journal of version 1 kept none.
    descriptions: tuple[str, ...] = ()

    # A worker adds the rest for the report, and they are not kept.
    #: The bytes that were added to the folder, or None if it held the array already.
    written_bytes: int | None = None
    source_bytes: int = 0
    #: The notes that apply to it. Each is a text for ``counted``, to follow the number of such arrays.
    notes: frozenset[str] = frozenset()

    def kept(self) -> tuple[Any, ...]:
        """Returns the fields that are kept, as plain tuples. Those are pickled in less time and space."""
        return self.storage_type, self.file, self.key, tuple(self.span), self.links, self.stamp, self.descriptions

    @classmethod
    def from_kept(cls, fields: tuple[Any, ...]) -> "MadeArray":
        storage_type, file, key, span, *rest = fields
        return cls(storage_type, file, key, Span(*span), *rest)


class Step(IntEnum):
    """What a worker does for an array. Making comes first, so that a job that keeps being killed still gets on."""

    NOTHING = 0
    MAKE = 1
    #: Its source is unchanged or gone, so its earlier result only has to be found right. If it is not, it is made.
    CHECK = 2


class WorkItem(NamedTuple):
    """One array of one run, with what a worker needs to know of it in particular."""

    source: Address
    span: Span
    values: int
    #: The first line that needs it.
    line: ManifestLine
    step: Step
    #: The stamp that its source's file has now.
    stamp: str
    #: Digests of what the manifests say of it.
    descriptions: tuple[str, ...]
    #: What the journal offers for it.
    result: MadeArray | None
    #: Why its source cannot be read, if that is gone and the earlier result stands in.
    lost_source: Problem | None
    pickled_payload: bytes
    #: Its number in the work list.
    id: int
    #: The files and keys of records that no run reported, and that may turn out to hold the same values.
    strays: tuple[tuple[str, str], ...]

    def payload(self) -> Any:
        """Returns a new copy of what ``Editor.inspect`` gave for the worker."""
        return pickle.loads(self.pickled_payload)


class ListedItem(NamedTuple):
    """A work item as a row of the work list. What the coordinator does not need stays pickled, to save it the time."""

    id: int
    storage_type: str
    path: str
    key: str
    #: The ``columns`` of its span.
    start: int
    stop: int
    values: int
    manifest: int
    #: A number that the items of one stream share, or 0 if it is of none.
    stream: int
    step: int
    #: Its descriptions, with spaces between them.
    descriptions: str
    #: What ``pack_details`` gave.
    details: bytes
    pickled_payload: bytes
    strays: tuple[tuple[str, str], ...] = ()

    @property
    def source(self) -> Address:
        return Address(self.storage_type, self.path, self.key)

    @property
    def span(self) -> Span:
        return Span.from_columns(self.start, self.stop)

    def unpacked(self) -> WorkItem:
        number, label, stamp, kept, lost_source = pickle.loads(self.details)
        return WorkItem(
            source=self.source,
            span=self.span,
            values=self.values,
            line=ManifestLine(self.manifest, number, label),
            step=Step(self.step),
            stamp=stamp,
            descriptions=tuple(self.descriptions.split()),
            result=kept and MadeArray.from_kept(kept),
            lost_source=lost_source,
            pickled_payload=self.pickled_payload,
            id=self.id,
            strays=self.strays,
        )


def pack_details(line: ManifestLine, stamp: str, result: MadeArray | None, lost_source: Problem | None) -> bytes:
    """Returns the fields of a work item that no query asks about."""
    return pickle.dumps((line.number, line.label, stamp, result and result.kept(), lost_source))


#: What became of an item: the array that its cuts refer to, None if they need none, or the reason why there is none.
Outcome = MadeArray | Problem | None


def pack_outcome(outcome: Outcome) -> bytes:
    return pickle.dumps(outcome.kept() if isinstance(outcome, MadeArray) else outcome)


def unpack_outcome(packed: bytes) -> Outcome:
    outcome = pickle.loads(packed)
    return outcome if outcome is None or isinstance(outcome, Problem) else MadeArray.from_kept(outcome)


def join_descriptions(first: tuple[str, ...], more: tuple[str, ...]) -> tuple[str, ...]:
    """Returns those of both, each once, up to a limit."""
    return tuple(dict.fromkeys(first + more))[:_MOST_DESCRIPTIONS]
