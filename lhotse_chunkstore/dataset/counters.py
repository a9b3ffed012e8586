"""A table of counts that a process shares with its workers, whether they are forked or spawned."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Protocol

import numpy as np

from ..codec.layout import Array

#: A loader's workers start together and get nearby pids, so with this many rows two of them seldom share one.
_ROWS = 256
_COUNT_TYPE = np.dtype(np.int64)


class SharedCounters:
    """Each process adds to the row of its pid, so no lock has to cross processes, or die with one.

    A tensor would not do: torch moves one to new memory when its sharing strategy changes.
    """

    def __init__(self, width: int, descriptor: int | None = None) -> None:
        """Makes ``width`` new counters, or takes over the ``descriptor`` of existing ones."""
        size = _ROWS * width * _COUNT_TYPE.itemsize
        if descriptor is None:
            descriptor = _unnamed_file()
            os.pwrite(descriptor, bytes(size), 0)
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._table = np.frombuffer(mmap.mmap(descriptor, size), _COUNT_TYPE).reshape(_ROWS, width)

    def __reduce__(self) -> tuple[Callable[[list[int]], "SharedCounters"], tuple[list[int]]]:
        """A plain copy starts from the same counts, and counts for itself."""
        return _starting_from, (self.totals(),)

    def own_row(self) -> Array:
        return np.asarray(self._table[os.getpid() % _ROWS])

    def totals(self) -> list[int]:
        return list(self._table.sum(axis=0).tolist())


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("chunkstore-counts")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _starting_from(totals: list[int]) -> SharedCounters:
    counters = SharedCounters(len(totals))
    counters.own_row()[:] = totals
    return counters


class _SentDescriptor(Protocol):
    """What ``DupFd`` returns."""

    def detach(self) -> int: ...


_Attach = Callable[[int, _SentDescriptor], SharedCounters]


def _reduce_for_worker(counters: SharedCounters) -> tuple[_Attach, tuple[int, _SentDescriptor]]:
    """A copy that ``multiprocessing`` sends to another process adds to the same table."""
    width = counters._table.shape[1]
    return _attach, (width, DupFd(counters._descriptor))


def _attach(width: int, descriptor: _SentDescriptor) -> SharedCounters:
    return SharedCounters(width, descriptor.detach())


ForkingPickler.register(SharedCounters, _reduce_for_worker)
