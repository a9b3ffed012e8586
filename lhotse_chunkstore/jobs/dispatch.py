"""The second pass: deals the work list to workers in tasks, and records what comes back."""

import contextlib
import sqlite3
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError

from ..progress import ProgressBar, hours_bar, progress_bar
from .arrays import MadeArray, Step, WorkItem, join_descriptions
from .executors import Workers
from .job import CARRY_ON, JobError, TaskSizes
from .run import Run
from .worker import Task, TaskResult, run_task
from .worklist import Amount

#: The fewest tasks into which a worker's share of the work done, or of the work left, is divided.
_TASKS_PER_SHARE = 4


def make_arrays(run: Run, workers: Workers, run_prefix: str) -> None:
    """Has the workers make the arrays that are to be made, and then check those that are to be reused."""
    for step, label in ((Step.MAKE, run.job.wording.activity), (Step.CHECK, "Checking")):
        _run_step(run, workers, run_prefix, step, label)


def _run_step(run: Run, workers: Workers, run_prefix: str, step: Step, label: str) -> None:
    sizes = run.job.task_sizes()
    amount = run.work.amount(step, sizes.least_per_array)
    if not amount.arrays:
        return
    #: The items of the few tasks that are under way, by the id of the first.
    under_way: dict[int, list[WorkItem]] = {}

    def tasks() -> Iterator[Task]:
        for items in _deal(_pending(run, step), sizes, amount.values, workers):
            under_way[items[0].id] = items
            yield Task(run.job.maker(items, run_prefix), items)

    with (
        _progress_bar(run, label, amount) as bar,
        contextlib.closing(workers.map(run_task, tasks(), ordered=False)) as results,
    ):
        while result := _next_result(run, results, workers):
            items = under_way.pop(result.first_id)
            _record(run, items, result)
            bar.update(sum(item.values for item in items) if run.job.values_per_hour else len(items))


def _progress_bar(run: Run, label: str, amount: Amount) -> contextlib.AbstractContextManager[ProgressBar]:
    if run.job.values_per_hour:
        return hours_bar(label, run.options.progress, amount.values, run.job.values_per_hour)
    return progress_bar(label, " arrays", run.options.progress, total=amount.arrays, delay=0)


def _pending(run: Run, step: Step) -> Iterator[WorkItem]:
    """Yields a step's items. After a killed run, each gets the records which that run may have made for it."""
    items = run.work.pending(step)
    if step is Step.MAKE and run.journal.has_strays():
        return (item._replace(strays=run.journal.strays(run.job.record_name(item))) for item in items)
    return items


def _deal(items: Iterator[WorkItem], sizes: TaskSizes, all_values: int, workers: Workers) -> Iterator[list[WorkItem]]:
    """Yields the items of each task. They are all first needed by one manifest."""
    task: list[WorkItem] = []
    values = dealt = 0
    most_values = sizes.least_values
    for item in items:
        if task:
            is_full = len(task) >= sizes.most_arrays or values >= most_values
            # The spans of one array stay together, since each task may have to decode all of it.
            if item.line.manifest != task[0].line.manifest or (is_full and item.source != task[-1].source):
                yield task
                dealt += values
                task, values = [], 0
                most_values = _task_values(sizes, min(dealt, all_values - dealt), workers)
        task.append(item)
        values += max(item.values, sizes.least_per_array)
    if task:
        yield task


def _task_values(sizes: TaskSizes, from_either_end: int, workers: Workers) -> int:
    """Returns the next task's size. ``from_either_end`` is the values dealt so far or those left, whichever is less."""
    if sizes.least_values == sizes.most_values:  # which saves asking a cluster for its size
        return sizes.most_values
    share = from_either_end // (_TASKS_PER_SHARE * workers.count_now())
    return min(max(share, sizes.least_values), sizes.most_values)


def _next_result(run: Run, results: Iterator[TaskResult], workers: Workers) -> TaskResult | None:
    """Waits for a task to end. It restates the failure of a worker as a JobError."""
    try:
        return next(results, None)
    except Exception as error:
        if workers.executor is None or isinstance(error, (sqlite3.Error, JobError)):  # it happened here
            raise
        died = isinstance(error, (BrokenExecutor, CancelledError))
        cause = "a worker died, perhaps for lack of memory" if died else f"a worker failed ({error!r:.500})"
        subject = run.manifests[0].input if len(run.manifests) == 1 else run.folder
        raise JobError(f"{subject}: {cause}. {CARRY_ON}") from error


def _record(run: Run, items: list[WorkItem], result: TaskResult) -> None:
    """Records a task. What was made goes into the journal first, so that a failure beside it does not lose it."""
    for_journal = []
    for item in items:
        new: MadeArray | None = None
        if item.id in result.made:
            _count(run, item, result.made[item.id])
            new = _with_its_source(item, result.made[item.id])
        elif item.id in result.reused:
            run.totals.reused += 1
            new = _with_new_descriptions(item)
        elif item.id in result.unneeded:
            run.totals.unneeded += 1
            if item.result:
                run.work.update(item._replace(result=None))
        if new:
            run.work.update(item._replace(result=new))
            for_journal.append((item.source, new))
    run.journal.add(for_journal)

    if result.error:
        raise JobError(result.error)
    for item in items:
        if problem := result.failed.get(item.id):
            run.stop_unless_skipping(item.line, problem)
            run.work.update(item._replace(problem=problem))
            run.totals.failed += 1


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


def _count(run: Run, item: WorkItem, made: MadeArray) -> None:
    totals = run.totals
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
