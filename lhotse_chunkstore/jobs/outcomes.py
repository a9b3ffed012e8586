"""A task, and its account: what became of its items, in the forms in which the coordinator stores that."""

from typing import NamedTuple

from ..failures import Problem
from ..manifests.references import Address
from .arrays import ListedItem, MadeArray, ManifestLine, Outcome, Step, WorkItem, join_descriptions, pack_outcome
from .job import Maker
from .journal import NewArrays
from .report import Totals
from .worker import run_task


class Task(NamedTuple):
    """What a worker does in one go."""

    maker: Maker
    items: list[ListedItem]


class Account(NamedTuple):
    """What became of a task. Every array in it is durable."""

    #: The task's size, for the progress bar.
    arrays: int
    values: int
    totals: Totals
    for_journal: NewArrays
    #: The rows for ``WorkList.add_outcomes``.
    outcomes: list[tuple[int, int, bytes]]
    #: The first line that needs each item that has failed, with the reason.
    failures: list[tuple[ManifestLine, Problem]]
    #: The message of the error that stopped the task, which stops the job too.
    error: str | None


def carry_out(task: Task) -> Account:
    """Runs a task on a worker, and returns its account."""
    items = [each.unpacked() for each in task.items]
    result = run_task(task.maker, items)
    totals = Totals(reused=len(result.reused), unneeded=len(result.unneeded))
    for_journal: list[tuple[Address, MadeArray]] = []
    outcomes, failures = [], []
    for item in items:
        outcome: Outcome = None
        if made := result.made.get(item.id):
            _count(totals, item, made)
            outcome = _with_its_source(item, made)
            for_journal.append((item.source, outcome))
        elif item.id in result.reused:
            outcome = item.result
            if described := _with_new_descriptions(item):
                for_journal.append((item.source, described))
        elif problem := result.failed.get(item.id):
            outcome = problem
            failures.append((item.line, problem))
        outcomes.append((item.id, int(item.id in result.failed), pack_outcome(outcome)))
    values = sum(item.values for item in items)
    return Account(len(items), values, totals, NewArrays.of(for_journal), outcomes, failures, result.error)


def _with_its_source(item: WorkItem, made: MadeArray) -> MadeArray:
    """Adds what the journal keeps of a new array's source."""
    descriptions = item.descriptions
    if item.result and item.result.key == made.key:  # it has the same values, so what was said of that still holds
        descriptions = join_descriptions(descriptions, item.result.descriptions)
    return made._replace(stamp=item.stamp, descriptions=descriptions)


def _with_new_descriptions(item: WorkItem) -> MadeArray | None:
    """Returns a reused array if manifests now say more of it, and its source is still there to bear them out."""
    if item.result is None or item.lost_source:
        return None
    descriptions = join_descriptions(item.result.descriptions, item.descriptions)
    return None if descriptions == item.result.descriptions else item.result._replace(descriptions=descriptions)


def _count(totals: Totals, item: WorkItem, made: MadeArray) -> None:
    if made.notes:
        totals.note_counts.update(made.notes)
    if item.step is Step.CHECK:
        totals.repaired += 1
    if made.written_bytes is None:
        totals.reused += 1
    else:
        totals.made += 1
        totals.made_values += item.values
        totals.source_bytes += made.source_bytes
        totals.stored_bytes += made.written_bytes
