"""A task, which is what a worker does in one go, and its result."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import ChunkStoreError
from ..manifests.problems import Fault, Problem
from ..storage.patience import Patience
from .job import CARRY_ON, JobError, MadeArray, Maker, Order, SourceError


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
                result.failed[order.id] = Problem(Fault.SOURCE_GONE, f"{text}. {order.lost_source}")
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


def _make(maker: Maker, orders: list[Order], result: TaskResult) -> None:
    with maker.open(orders) as make, Patience().shared():
        for order in orders:
            try:
                result.made[order.id] = make(order)
            except SourceError as error:
                result.failed[order.id] = Problem(Fault.SOURCE_UNREADABLE, str(error))
            except ChunkStoreError as error:  # such as a full disk or a missing package: what was made is kept
                result.error = _message(error)
                return
