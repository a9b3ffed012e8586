"""A task, which is what a worker does in one go, and its result."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import ArchiveIOError, ChunkStoreError, UpgradeNeededError
from ..manifests.problems import Fault, Problem
from ..storage.patience import Patience
from .job import MadeArray, Maker, Order, SourceError


class Task(NamedTuple):
    maker: Maker
    orders: list[Order]


@dataclass
class TaskResult:
    """By the ids of the orders. Every array in it is durable."""

    made: dict[int, MadeArray] = field(default_factory=dict)
    #: Those whose earlier results are sound.
    reused: list[int] = field(default_factory=list)
    unneeded: list[int] = field(default_factory=list)
    failed: dict[int, Problem] = field(default_factory=dict)
    #: The message of the error that stopped the task, if the fault was not a source's. It stops the job too.
    error: str | None = None


def run_task(task: Task) -> TaskResult:
    """Runs on whichever worker it lands, perhaps twice."""
    result = TaskResult()
    try:
        to_make = []
        for order in task.orders:
            if not task.maker.is_needed(order):
                result.unneeded.append(order.id)
            elif order.reusable and task.maker.is_sound(order.reusable):
                result.reused.append(order.id)
            elif order.reusable and order.lost_source:
                text = (
                    f"its copy in {order.reusable.file} is damaged or lost, and so is its source. {order.lost_source}"
                )
                result.failed[order.id] = Problem(Fault.SOURCE_GONE, text)
            else:
                to_make.append(order)
        if to_make:
            _make(task.maker, to_make, result)
    except ChunkStoreError as error:  # such as a failed sync, after which nothing that was made can be trusted
        return TaskResult(error=result.error or str(error))
    return result


def _make(maker: Maker, orders: list[Order], result: TaskResult) -> None:
    with maker.open(orders) as make, Patience().shared():
        for order in orders:
            try:
                result.made[order.id] = make(order)
            except SourceError as error:
                result.failed[order.id] = Problem(Fault.SOURCE_UNREADABLE, str(error))
            except (ArchiveIOError, UpgradeNeededError) as error:  # such as a full disk: what was made is kept
                result.error = str(error)
                return
