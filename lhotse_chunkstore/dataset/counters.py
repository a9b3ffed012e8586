"""A table of counts that a process shares with its workers, whether they are forked or spawned."""

import mmap
import os
import tempfile
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np

from ..codec.layout import Array

_ROWS = 256


class SharedCounters:
    """Each process adds to the row of its pid, so no lock has to cross processes, or die with one.

    A tensor would not do: torch moves one to new memory when its sharing strategy changes.
    """

    def __init__(self, width: int, descriptor: int | None = None) -> None:
        size = _ROWS * width * 8
        if descriptor is None:
            descriptor = _unnamed_file()
            os.pwrite(descriptor, bytes(size), 0)
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._table = np.frombuffer(mmap.mmap(descriptor, size), np.int64).reshape(_ROWS, width)

    def __reduce__(self) -> tuple[Any, ...]:
        """A plain copy starts from the same counts, and counts for itself."""
        return _copy, (self.totals(),)

    def own_row(self) -> Array:
        return np.asarray(self._table[os.getpid() % _ROWS])

    def totals(self) -> list[int]:
        return list(self._table.sum(axis=0).tolist())


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("chunkstore-counts")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _copy(totals: list[int]) -> SharedCounters:
    counters = SharedCounters(len(totals))
    counters.own_row()[:] = totals
    return counters


def _attach(width: int, shared: Any) -> SharedCounters:
    return SharedCounters(width, shared.detach())


ForkingPickler.register(SharedCounters, lambda each: (_attach, (each._table.shape[1], DupFd(each._descriptor))))
