"""The second pass: deals the work list to workers in tasks, and records what comes back."""

import contextlib
import sqlite3
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError

from ..manifests.references import Address
from ..progress import ProgressBar, hours_bar, progress_bar
from .executors import Workers
from .job import CARRY_ON, JobError, MadeArray, Order, RecordId, TaskSizes
from .journal import JournalEntry, join_descriptions
from .run import Run
from .worker import Task, TaskResult, run_task
from .worklist import Amount, Step, WorkItem

#: A task is the most work that a crash loses.
TASK_ARRAYS = 256
#: Long arrays end a task sooner, at about 70 minutes of 80-bin features.
TASK_VALUES = 1 << 25
#: A paced task takes at most this part of a worker's share of the work done, and of the work left.
_TASKS_PER_SHARE = 4


def make_arrays(run: Run, workers: Workers, run_prefix: str) -> None:
    for step, label in ((Step.MAKE, run.job.wording.activity), (Step.CHECK, "Checking")):
        amount = run.work.amount(step)
        if not amount.arrays:
            continue
        groups = _grouped_orders(run, step, amount, workers)
        tasks = (Task(run.job.maker(orders, run_prefix), orders) for orders in groups)
        with (
            _bar(run, label, amount) as bar,
            contextlib.closing(workers.map(run_task, tasks, ordered=False)) as results,
        ):
            while result := _next_result(run, results, workers):
                done = _record(run, result)
                bar.update(done.values if run.job.pace and run.job.pace.values_per_hour else done.arrays)


def _bar(run: Run, label: str, amount: Amount) -> contextlib.AbstractContextManager[ProgressBar]:
    if run.job.pace and run.job.pace.values_per_hour:
        return hours_bar(label, run.options.progress, amount.values, run.job.pace.values_per_hour)
    return progress_bar(label, " arrays", run.options.progress, total=amount.arrays, delay=0)


def _grouped_orders(run: Run, step: Step, amount: Amount, workers: Workers) -> Iterator[list[Order]]:
    looks_for_strays = step is Step.MAKE and run.journal.has_strays()
    orders: list[Order] = []
    values = dealt = 0
    most = _task_limit(run.job.pace, 0, workers)
    for item in run.work.pending(step):
        manifest = item.first_mention.manifest
        is_full = len(orders) >= most.arrays or values >= most.values
        # The spans of one array stay together, since each task may have to decode all of it.
        if orders and (manifest != orders[0].manifest or (is_full and item.array.source != orders[-1].array.source)):
            yield orders
            dealt += values
            most = _task_limit(run.job.pace, min(dealt, amount.values - dealt), workers)
            orders, values = [], 0
        earlier = item.entry.stored if item.entry else None
        candidates = [RecordId(earlier.file, earlier.key)] if earlier else []
        if looks_for_strays:
            candidates += run.journal.strays(run.job.record_name(item.array))
        reusable = earlier if step is Step.CHECK else None
        orders.append(Order(item.id, item.array, manifest, reusable, candidates, item.lost_source))
        values += item.values
    if orders:
        yield orders


def _task_limit(pace: TaskSizes | None, from_either_end: int, workers: Workers) -> Amount:
    """``from_either_end`` is the values dealt so far or those left, whichever is less."""
    if pace is None:
        return Amount(TASK_ARRAYS, TASK_VALUES)
    share = from_either_end // (_TASKS_PER_SHARE * workers.count_now())
    return Amount(pace.most_arrays, min(max(share, pace.least_values), pace.most_values))


def _next_result(run: Run, results: Iterator[TaskResult], workers: Workers) -> TaskResult | None:
    try:
        return next(results, None)
    except Exception as error:
        if workers.executor is None or isinstance(error, (sqlite3.Error, JobError)):  # it happened here
            raise
        died = isinstance(error, (BrokenExecutor, CancelledError))
        cause = "a worker died, perhaps for lack of memory" if died else f"a worker failed ({error!r:.500})"
        subject = run.manifests[0].input if len(run.manifests) == 1 else run.folder
        raise JobError(f"{subject}: {cause}. {CARRY_ON}") from error


def _record(run: Run, result: TaskResult) -> Amount:
    """What was made goes into the journal first, so that a failure in the same task does not lose it."""
    items = {each: run.work.get(each) for each in (*result.unneeded, *result.reused, *result.made, *result.failed)}
    for item_id in result.unneeded:
        run.totals.unneeded += 1
        if items[item_id].entry:
            run.work.update(items[item_id]._replace(entry=None))
    changes: list[tuple[WorkItem, JournalEntry]] = []
    for item_id in result.reused:
        run.totals.reused += 1
        if entry := _with_new_descriptions(items[item_id]):
            changes.append((items[item_id], entry))
    for item_id, made in result.made.items():
        _count(run, items[item_id], made)
        changes.append((items[item_id], _entry_for(items[item_id], made)))

    new_entries: list[tuple[Address, JournalEntry]] = []
    for item, entry in changes:
        run.work.update(item._replace(entry=entry))
        new_entries.append((item.array.source, entry))
    run.journal.add(new_entries)

    if result.error:
        raise JobError(result.error)
    for item_id, problem in result.failed.items():
        run.stop_unless_skipping(items[item_id].first_mention, problem)
        run.work.update(items[item_id]._replace(problem=problem))
        run.totals.failed += 1
    return Amount(len(items), sum(item.values for item in items.values()))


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
        totals.made_values += item.values
        totals.source_bytes += made.source_bytes
        totals.stored_bytes += made.written_bytes
