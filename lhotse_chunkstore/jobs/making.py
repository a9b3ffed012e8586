"""The second pass: deals the work list to workers in tasks, and records what comes back."""

import contextlib
import sqlite3
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError

from ..manifests.references import Address
from ..progress import progress_bar
from .database import JournalEntry, join_descriptions
from .executors import Workers
from .job import CARRY_ON, JobError, MadeArray, Order, RecordId
from .listing import Plan
from .run import Run
from .tasks import Task, TaskResult, run_task
from .worklist import Step, WorkItem

#: A task is the most work that a crash loses, and the longest that an HDF5 file stays open.
TASK_ARRAYS = 256
#: Long arrays end a task sooner, at about 70 minutes of 80-bin features.
TASK_VALUES = 1 << 25


def make_arrays(run: Run, plan: Plan, workers: Workers, run_prefix: str) -> None:
    label = run.job.wording.activity if plan.to_make else "Checking"
    tasks = (Task(run.job.maker(orders, run_prefix), orders) for orders in _grouped_orders(run))
    with (
        progress_bar(label, " arrays", run.options.progress, total=plan.to_make + plan.to_check, delay=0) as bar,
        contextlib.closing(workers.map(run_task, tasks, ordered=False)) as results,
    ):
        while result := _next_result(run, results, workers):
            _record(run, result)
            bar.update(len(result.made) + len(result.reused) + len(result.failed))


def _grouped_orders(run: Run) -> Iterator[list[Order]]:
    has_strays = run.journal.has_strays()
    orders: list[Order] = []
    values = 0
    for item in run.work.pending():
        earlier = item.entry.stored if item.entry else None
        candidates = [RecordId(earlier.file, earlier.key)] if earlier else []
        if has_strays and item.step is Step.MAKE:
            candidates += run.journal.strays(run.job.record_name(item.array))
        reusable = earlier if item.step is Step.CHECK else None
        orders.append(Order(item.id, item.array, reusable, candidates, item.lost_source))
        values += item.values
        if len(orders) >= TASK_ARRAYS or values >= TASK_VALUES:
            yield orders
            orders, values = [], 0
    if orders:
        yield orders


def _next_result(run: Run, results: Iterator[TaskResult], workers: Workers) -> TaskResult | None:
    try:
        return next(results, None)
    except Exception as error:
        if workers.executor is None or isinstance(error, sqlite3.Error):  # it happened here
            raise
        died = isinstance(error, (BrokenExecutor, CancelledError))
        cause = "a worker died, perhaps for lack of memory" if died else f"a worker failed ({error!r:.500})"
        subject = run.manifests[0].input if len(run.manifests) == 1 else run.folder
        raise JobError(f"{subject}: {cause}. {CARRY_ON}") from error


def _record(run: Run, result: TaskResult) -> None:
    """What was made goes into the journal first, so that a failure in the same task does not lose it."""
    changes: list[tuple[WorkItem, JournalEntry]] = []
    for item in map(run.work.get, result.reused):
        run.totals.reused += 1
        if entry := _with_new_descriptions(item):
            changes.append((item, entry))
    for item_id, made in result.made.items():
        item = run.work.get(item_id)
        _count(run, item, made)
        changes.append((item, _entry_for(item, made)))

    new_entries: list[tuple[Address, JournalEntry]] = []
    for item, entry in changes:
        run.work.update(item._replace(entry=entry))
        new_entries.append((item.array.source, entry))
    run.journal.add(new_entries)

    if result.error:
        raise JobError(f"{result.error} {CARRY_ON}")
    for item_id, problem in result.failed.items():
        item = run.work.get(item_id)
        run.stop_unless_skipping(item.first_mention, problem)
        run.work.update(item._replace(problem=problem))
        run.totals.failed += 1


def _with_new_descriptions(item: WorkItem) -> JournalEntry | None:
    """A reused array's entry, if manifests now say more of it, and its source is still there to bear them out."""
    if item.entry is None or item.lost_source:
        return None
    descriptions = join_descriptions(item.entry.descriptions, item.descriptions)
    return None if descriptions == item.entry.descriptions else item.entry._replace(descriptions=descriptions)


def _entry_for(item: WorkItem, made: MadeArray) -> JournalEntry:
    """What was said of the earlier array still holds if this one has the same key, and so the same values."""
    earlier = item.entry.descriptions if item.entry and item.entry.stored.key == made.stored.key else ()
    return JournalEntry(made.stored, item.stamp, made.links, join_descriptions(item.descriptions, earlier))


def _count(run: Run, item: WorkItem, made: MadeArray) -> None:
    totals = run.totals
    totals.remarks.update(made.remarks)
    totals.repaired += item.step is Step.CHECK
    if made.written_bytes is None:
        totals.reused += 1
    else:
        totals.made += 1
        totals.source_bytes += made.source_bytes
        totals.stored_bytes += made.written_bytes
