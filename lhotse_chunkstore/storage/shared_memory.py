"""Bytes that a process shares with its workers, whether they are forked or spawned."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Protocol


class SharedMemory:
    """Shared memory that has no name to leave behind.

    A tensor would not do: torch moves one when its sharing strategy changes.
    """

    def __init__(self, content: bytes | None, descriptor: int | None = None) -> None:
        """Makes new memory that holds ``content``, or takes over the ``descriptor`` of existing memory."""
        if descriptor is None:
            descriptor = _unnamed_file()
            os.pwrite(descriptor, content or b"", 0)
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.buffer = mmap.mmap(descriptor, 0)

    def __reduce__(self) -> tuple[type["SharedMemory"], tuple[bytes]]:
        """Pickles a plain copy, which starts from the same bytes and goes its own way."""
        return SharedMemory, (self.buffer[:],)


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("chunkstore-shared")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _SentDescriptor(Protocol):
    """A descriptor on its way to another process, as ``DupFd`` returns it."""

    def detach(self) -> int: ...


def _attach(descriptor: _SentDescriptor) -> SharedMemory:
    return SharedMemory(None, descriptor.detach())


def _reduce_for_worker(
    memory: SharedMemory,
) -> tuple[Callable[[_SentDescriptor], SharedMemory], tuple[_SentDescriptor]]:
    """Pickles it for ``multiprocessing``, so that the other process gets the same memory."""
    return _attach, (DupFd(memory._descriptor),)


ForkingPickler.register(SharedMemory, _reduce_for_worker)
