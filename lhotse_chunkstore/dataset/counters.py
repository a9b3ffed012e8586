"""A table of counts that a process shares with its workers."""

import os

import numpy as np

from ..codec.layout import Array
from ..features.shared_memory import SharedMemory

#: A loader's workers start together and get nearby pids, so with this many rows two of them seldom share one.
_ROWS = 256
_COUNT_TYPE = np.dtype(np.int64)


class SharedCounters:
    """Each process adds to the row of its pid, so no lock has to cross processes, or die with one."""

    def __init__(self, width: int) -> None:
        self._memory = SharedMemory(bytes(_ROWS * width * _COUNT_TYPE.itemsize))

    def own_row(self) -> Array:
        return np.asarray(self._table()[os.getpid() % _ROWS])

    def totals(self) -> list[int]:
        return list(self._table().sum(axis=0).tolist())

    def _table(self) -> Array:
        return np.frombuffer(self._memory.buffer, _COUNT_TYPE).reshape(_ROWS, -1)
