"""The process's bounded pool of read handles, and its public controls.

The least recently used handle goes first, and none is closed while it is in use.
"""

import contextlib
import operator
import os
import resource
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from ..errors import ChunkStoreError

#: The default number of handles. Opening a file again costs microseconds, so a small pool loses little, and suits a
#: ``ulimit -n`` of 256.
_DEFAULT_LIMIT = 64
#: The pool takes at most one in this many of the process's descriptors, and leaves the rest to the program.
_DESCRIPTOR_SHARE = 4
_VARIABLE = "LHOTSE_CHUNKSTORE_MAX_OPEN_FILES"

_H = TypeVar("_H", bound="Handle")


class HandleStats(NamedTuple):
    """Handles now open and in use, the limit in force, and counts since the process began."""

    open: int
    in_use: int
    limit: int
    hits: int
    opens: int
    evictions: int


def set_max_open_files(n: int) -> None:
    """Keeps at most ``n`` archives open for reading in this process; 0 keeps none between reads.

    The limit in force is never more than a quarter of ``ulimit -n``.
    """
    if operator.index(n) < 0:
        raise ValueError(f"The limit on open files must be 0 or more, not {n}.")
    POOL.requested_limit = operator.index(n)
    POOL.shrink(POOL.limit())


def close_handles() -> None:
    """Closes every archive open for reading. One that is being read closes when its read ends."""
    POOL.shrink(0)


@contextlib.contextmanager
def handle_scope(max_open_files: int | None = None) -> Iterator[None]:
    """Calls ``close_handles`` on leaving. ``max_open_files`` sets the process's limit until then."""
    before = POOL.requested_limit
    if max_open_files is not None:
        set_max_open_files(max_open_files)
    try:
        yield
    finally:
        if max_open_files is not None:
            POOL.requested_limit = before
        close_handles()


def handle_stats() -> HandleStats:
    """Returns this process's ``open``, ``in_use``, ``limit``, ``hits``, ``opens`` and ``evictions``."""
    return POOL.stats()


def descriptor_share() -> int:
    """Returns the most descriptors that the pool may take."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if descriptors == resource.RLIM_INFINITY else descriptors // _DESCRIPTOR_SHARE


class Handle:
    """A thing that is costly to open. ``identity`` changes when what its name refers to is replaced."""

    identity: object = None
    users = 0
    pooled = False

    def close(self) -> None:
        raise NotImplementedError

    def abandon(self) -> None:
        """Lets go of the handle in a forked child, without disturbing the parent."""
        self.close()


class _HandlePool:
    """The open handles, by name. Safe across threads."""

    def __init__(self) -> None:
        self.requested_limit: int | None = None
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # a signal handler or a finaliser may read too
        self._by_name: OrderedDict[str, Handle] = OrderedDict()
        self._open: set[Handle] = set()  # also those that left the pool while in use
        self._hits = self._opens = self._evictions = 0

    def after_fork(self) -> None:
        """Starts a forked child with an empty pool."""
        inherited = self._open
        self._reset()
        for handle in inherited:
            handle.abandon()

    def limit(self) -> int:
        """Returns the most handles to keep open."""
        requested = self.requested_limit
        if requested is None:
            text = os.environ.get(_VARIABLE, "").strip() or str(_DEFAULT_LIMIT)
            if not text.isdecimal():
                raise ChunkStoreError(f"{_VARIABLE} is {text!r}. Set it to a whole number, 0 or more.")
            requested = int(text)
        return min(requested, descriptor_share())

    def borrow(self, name: str, identity: object) -> Handle | None:
        """Returns the pooled handle, if it is still the right one. Give it back with ``release``."""
        with self._lock:
            handle = self._by_name.get(name)
            if handle is None:
                return None
            if handle.identity != identity:
                self.discard(name)
                return None
            self._by_name.move_to_end(name)
            handle.users += 1
            self._hits += 1
            return handle

    def make_room(self) -> int:
        """Makes room for a handle that is about to be opened. Returns the limit, to pass to ``adopt``."""
        limit = self.limit()
        self.shrink(limit - 1)
        return limit

    def adopt(self, name: str, handle: _H, limit: int) -> _H:
        """Pools a new handle, as borrowed. Opening takes no lock, so a slow mount stalls one thread."""
        with self._lock:
            self.discard(name)
            handle.users, handle.pooled = 1, True
            self._by_name[name] = handle
            self._open.add(handle)
            self._opens += 1
            self.shrink(limit)
        return handle

    def release(self, handle: Handle) -> None:
        """Takes back a borrowed handle."""
        with self._lock:
            handle.users -= 1
            if not handle.pooled:
                self._close_if_idle(handle)

    def discard(self, name: str) -> None:
        """Takes a handle out of the pool. It closes once nobody is using it."""
        with self._lock:
            handle = self._by_name.pop(name, None)
            if handle is not None:
                handle.pooled = False
                self._close_if_idle(handle)

    def shrink(self, count: int) -> None:
        """Discards the least recently used handles, until at most ``count`` are open or the pool is empty."""
        with self._lock:
            while self._by_name and len(self._open) > count:
                self.discard(next(iter(self._by_name)))
                self._evictions += 1

    def stats(self) -> HandleStats:
        with self._lock:
            in_use = sum(handle.users > 0 for handle in self._open)
            return HandleStats(len(self._open), in_use, self.limit(), self._hits, self._opens, self._evictions)

    def _close_if_idle(self, handle: Handle) -> None:
        if not handle.users and handle in self._open:
            self._open.remove(handle)
            handle.close()


#: The one pool of this process.
POOL = _HandlePool()
os.register_at_fork(after_in_child=POOL.after_fork)
