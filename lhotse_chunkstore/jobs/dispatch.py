"""The second pass: deals the work list to workers in tasks, and records what comes back."""

import contextlib
from collections.abc import Iterator

from ..progress import ProgressBar, hours_bar, progress_bar
from .arrays import ListedItem, Step
from .executors import Workers
from .job import JobError, TaskSizes
from .outcomes import Account, Task, carry_out
from .run import Run
from .worklist import Amount

#: The fewest tasks into which a worker's share of the work done, or of the work left, is divided.
_TASKS_PER_SHARE = 4
#: The arrays at which even a stream's task ends, to bound its memory. Ten hours in cuts of a second stay under it.
_LONGEST_TASK = 1 << 16


def make_arrays(run: Run, run_prefix: str) -> None:
    """Has the workers make the arrays that are to be made, and then check those that are to be reused."""
    for step, label in ((Step.MAKE, run.job.wording.activity), (Step.CHECK, "Checking")):
        _run_step(run, run_prefix, step, label)


def _run_step(run: Run, run_prefix: str, step: Step, label: str) -> None:
    sizes = run.job.task_sizes()
    amount = run.work.amount(step, sizes.least_per_array)
    if not amount.arrays:
        return
    dealt = _deal(_pending(run, step), sizes, amount.values, run.workers)
    tasks = (Task(run.job.maker(items, run_prefix), items) for items in dealt)
    with (
        _progress_bar(run, label, amount) as bar,
        contextlib.closing(run.on_workers(carry_out, tasks, ordered=False)) as bursts,
    ):
        for accounts in bursts:
            # What was made goes into the journal first, so that a failure beside it does not lose it.
            run.journal.add([account.for_journal for account in accounts])
            for account in accounts:
                _record(run, account)
                bar.update(account.values if run.job.values_per_hour else account.arrays)


def _progress_bar(run: Run, label: str, amount: Amount) -> contextlib.AbstractContextManager[ProgressBar]:
    if run.job.values_per_hour:
        return hours_bar(label, run.options.progress, amount.values, run.job.values_per_hour)
    return progress_bar(label, " arrays", run.options.progress, total=amount.arrays, delay=0)


def _pending(run: Run, step: Step) -> Iterator[ListedItem]:
    """Yields a step's items. After a killed run, each gets the records which that run may have made for it."""
    items = run.work.pending(step)
    if step is Step.MAKE and run.journal.has_strays():
        return (item._replace(strays=run.journal.strays(run.job.record_name(item.unpacked()))) for item in items)
    return items


def _deal(
    items: Iterator[ListedItem], sizes: TaskSizes, all_values: int, workers: Workers
) -> Iterator[list[ListedItem]]:
    """Yields the items of each task. They are all first needed by one manifest."""
    task: list[ListedItem] = []
    values = dealt = 0
    most_values = sizes.least_values
    for item in items:
        if task:
            is_full = len(task) >= sizes.most_arrays or values >= most_values
            if item.manifest != task[0].manifest or (is_full and not _belongs_in(task, item)):
                yield task
                dealt += values
                task, values = [], 0
                most_values = _task_values(sizes, min(dealt, all_values - dealt), workers)
        task.append(item)
        values += max(item.values, sizes.least_per_array)
    if task:
        yield task


def _belongs_in(task: list[ListedItem], item: ListedItem) -> bool:
    """Returns whether the item is of the same array or stream as the last, which another task would decode again."""
    last = task[-1]
    return item.source == last.source or (item.stream == last.stream != 0 and len(task) < _LONGEST_TASK)


def _task_values(sizes: TaskSizes, from_either_end: int, workers: Workers) -> int:
    """Returns the next task's size. ``from_either_end`` is the values dealt so far or those left, whichever is less."""
    if sizes.least_values == sizes.most_values:  # which saves asking a cluster for its size
        return sizes.most_values
    share = from_either_end // (_TASKS_PER_SHARE * workers.count_now())
    return min(max(share, sizes.least_values), sizes.most_values)


def _record(run: Run, account: Account) -> None:
    """Puts a task's outcomes on the work list, or raises for the failure that stops the job."""
    if account.error:
        raise JobError(account.error)
    for line, problem in account.failures:
        run.stop_unless_skipping(line, problem)
    run.work.add_outcomes(account.outcomes)
    run.totals.add_task(account.totals)
    run.totals.failed += len(account.failures)
