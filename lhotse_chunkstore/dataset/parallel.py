"""Spreads the filling of a batch's slots over the strategy's workers."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import torch

from ..codec.layout import Array
from .filling import SlotFiller, SlotResult, shares_of
from .slots import CountedCut

#: A class such as ``ThreadPoolExecutor``, or a function that makes an executor. It is called with ``max_workers=``.
ExecutorType = Callable[..., Executor]  # type: ignore[explicit-any]


def fill_slots(
    filler: SlotFiller, cuts: list[CountedCut], batch: Array, workers: int, executor_type: ExecutorType
) -> list[SlotResult]:
    """Fills ``batch[i]`` with ``cuts[i]``."""
    if workers <= 1:
        return filler.fill(cuts, batch)
    if _makes_threads(executor_type):
        # A pool that outlived the batch would lose its threads in a fork.
        with executor_type(max_workers=workers) as threads:
            return filler.fill_on_threads(cuts, batch, threads, workers)
    pid = os.getpid()
    processes = _lasting_pool(executor_type, workers, pid)
    results: list[SlotResult] = []
    for slots, share in processes.map(partial(_fill_new_slots, filler, batch.shape[1:], pid), shares_of(cuts, workers)):
        batch[len(results) : len(results) + len(share)] = slots
        results += share
    return results


def _makes_threads(executor_type: ExecutorType) -> bool:
    return isinstance(executor_type, type) and issubclass(executor_type, ThreadPoolExecutor)


@lru_cache(4)  # bounded, since each pool holds processes
def _lasting_pool(executor_type: ExecutorType, workers: int, pid: int) -> Executor:
    """Processes are too slow to start for each batch. ``pid`` gives a forked child a pool of its own."""
    return executor_type(max_workers=workers)


def _fill_new_slots(
    filler: SlotFiller, shape: tuple[int, ...], parent_pid: int, cuts: Sequence[CountedCut]
) -> tuple[Array, list[SlotResult]]:
    """Runs in a process that cannot see the batch."""
    if os.getpid() != parent_pid:
        torch.set_num_threads(1)  # OpenMP hangs in a child that was forked after it had been used
    slots = np.empty((len(cuts), *shape), np.float32)
    with filler.patience.shared():
        return slots, filler.fill(cuts, slots)
