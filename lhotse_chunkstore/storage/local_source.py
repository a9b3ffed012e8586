"""A local file as a ``Source``, opened through the process's pool."""

import contextlib
import errno
import os
import stat

from ..errors import ArchiveIOError, ChunkStoreError
from .oserrors import restate
from .pool import POOL, Handle

#: Above this, a read is first cut to the file's size, since the count may come from a bad key.
_LARGE_READ = 1 << 24
#: The most to ask of one system call. macOS refuses 2 GiB, and Linux stops just short of it.
LARGEST_TRANSFER = 1 << 30


class LocalFile:
    """Positional reads, so threads and forked processes can share the descriptor."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor

    def size(self) -> int:
        try:
            return os.fstat(self.descriptor).st_size
        except OSError as error:
            raise restate(error, "find its size", self.path) from error

    def read(self, offset: int, count: int) -> bytes:
        first_count = count
        if count > _LARGE_READ:
            count = max(0, min(count, self.size() - offset))
            first_count = min(count, LARGEST_TRANSFER)
        try:
            data = os.pread(self.descriptor, first_count, offset)
            if len(data) == count:
                return data
            parts, done = [data], len(data)
            while parts[-1] and done < count:
                parts.append(os.pread(self.descriptor, min(count - done, LARGEST_TRANSFER), offset + done))
                done += len(parts[-1])
            return b"".join(parts)
        except OSError as error:
            raise restate(error, f"read at byte {offset}", self.path) from error


class _PooledFile(LocalFile, Handle):
    def __enter__(self) -> "_PooledFile":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, ArchiveIOError):  # a stale NFS handle never recovers
            POOL.discard(self.path)
        POOL.release(self)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # nothing was written through it
            os.close(self.descriptor)


def open_local(path: str) -> _PooledFile:
    """The pooled handle, if the path still names the file that it has open, and otherwise a new one."""
    try:
        status = os.stat(path)
        handle = POOL.borrow(path, (status.st_ino, status.st_dev))
        return handle if isinstance(handle, _PooledFile) else _open_anew(path, status)
    except OSError as error:
        POOL.discard(path)
        raise restate(error, "open it", path) from error


def start_reading(path: str, offset: int, count: int) -> None:
    """Asks the system to bring the bytes into its cache, and does not wait. The read itself will report any fault."""
    if hasattr(os, "posix_fadvise"):  # macOS has none
        with contextlib.suppress(ChunkStoreError, OSError, OverflowError), open_local(path) as file:
            os.posix_fadvise(file.descriptor, offset, count, os.POSIX_FADV_WILLNEED)


def _open_anew(path: str, status: os.stat_result) -> _PooledFile:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR, "it is not a regular file")
    limit = POOL.make_room()
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        POOL.shrink(0)
        descriptor = os.open(path, os.O_RDONLY)
    handle = _PooledFile(path, descriptor)
    try:
        status = os.fstat(descriptor)
    except OSError:
        handle.close()
        raise
    handle.identity = status.st_ino, status.st_dev
    return POOL.adopt(path, handle, limit)
