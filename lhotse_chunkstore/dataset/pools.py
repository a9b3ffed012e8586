"""Spreads the filling of a batch's rows over the strategy's workers."""

import os
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from ..codec.layout import Array
from .filling import Filled, RowFiller


def fill_rows(filler: RowFiller, cuts: list[Any], batch: Array, workers: int, pool_type: Any) -> list[Filled]:
    if workers <= 1:
        return list(map(filler.fill, cuts, batch))
    if isinstance(pool_type, type) and issubclass(pool_type, ThreadPoolExecutor):
        # A pool that outlived the batch would lose its threads in a fork.
        with pool_type(max_workers=workers) as pool:
            return list(pool.map(filler.fill_on_worker, cuts, batch))
    pid = os.getpid()
    results = _lasting_pool(pool_type, workers, pid).map(partial(_fill_new, filler, batch.shape[1:], pid), cuts)
    outcomes = []
    for row, (values, outcome) in zip(batch, results, strict=True):
        row[:] = values
        outcomes.append(outcome)
    return outcomes


@lru_cache(4)
def _lasting_pool(pool_type: Any, workers: int, pid: int) -> Executor:
    """Processes are too slow to start for each batch. ``pid`` gives a forked child a pool of its own."""
    pool: Executor = pool_type(max_workers=workers)
    return pool


def _fill_new(filler: RowFiller, shape: tuple[int, ...], parent: int, cut: Any) -> tuple[Array, Filled]:
    """Runs in a process that cannot see the batch."""
    if os.getpid() != parent:
        torch.set_num_threads(1)  # OpenMP hangs in a child that was forked after it had been used
    row = np.empty(shape, np.float32)
    return row, filler.fill_on_worker(cut, row)
