"""Opens archives for reading through the process's pool, and lets users control that pool."""

import contextlib
import errno
import operator
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager

from ..archive.paths import is_remote, local_path
from ..errors import ArchiveIOError
from .oserrors import restate
from .pool import POOL, Handle, HandleStats
from .sources import LocalFile, Source


def set_max_open_files(n: int) -> None:
    """Keeps at most ``n`` archives open for reading in this process; 0 keeps none between reads.

    The limit in force is never more than a quarter of ``ulimit -n``.
    """
    if operator.index(n) < 0:
        raise ValueError(f"The limit on open files must be 0 or more, not {n}.")
    POOL.wanted_limit = operator.index(n)
    POOL.shrink(POOL.limit())


def close_handles() -> None:
    """Closes every archive open for reading. One that is being read closes when its read ends."""
    POOL.shrink(0)


@contextlib.contextmanager
def handle_scope(max_open_files: int | None = None) -> Iterator[None]:
    """Calls ``close_handles`` on leaving. ``max_open_files`` sets the process's limit until then."""
    before = POOL.wanted_limit
    if max_open_files is not None:
        set_max_open_files(max_open_files)
    try:
        yield
    finally:
        if max_open_files is not None:
            POOL.wanted_limit = before
        close_handles()


def handle_stats() -> HandleStats:
    """This process's ``open``, ``in_use``, ``limit``, ``hits``, ``opens`` and ``evictions``."""
    return POOL.stats()


class _PooledFile(LocalFile, Handle):
    def __enter__(self) -> Source:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, ArchiveIOError):  # a stale NFS handle never recovers
            POOL.discard(self.path)
        POOL.release(self)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # nothing was written through it
            os.close(self.descriptor)


def open_source(path: str) -> AbstractContextManager[Source]:
    """Borrows the archive's handle for a ``with`` block, which must not span a ``yield``."""
    if "://" in path:
        if is_remote(path):
            from .remote import open_remote

            return open_remote(path)
        path = local_path(path)
    try:
        status = os.stat(path)
        handle = POOL.borrow(path, (status.st_ino, status.st_dev))
        return handle or _open_local(path, status)  # type: ignore[return-value]
    except OSError as error:
        POOL.discard(path)
        raise restate(error, "open it", path) from error


def _open_local(path: str, status: os.stat_result) -> _PooledFile:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR, "it is not a regular file")
    limit = POOL.make_room()
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        close_handles()
        descriptor = os.open(path, os.O_RDONLY)
    handle = _PooledFile(path, descriptor)
    try:
        status = os.fstat(descriptor)
    except OSError:
        handle.close()
        raise
    handle.identity = status.st_ino, status.st_dev
    return POOL.adopt(path, handle, limit)


class PathSource:
    """A source that borrows a handle for each call, and so can be kept for any length of time."""

    def __init__(self, path: str) -> None:
        self.path = path

    def size(self) -> int:
        with open_source(self.path) as source:
            return source.size()

    def read(self, offset: int, count: int) -> bytes:
        with open_source(self.path) as source:
            return source.read(offset, count)
