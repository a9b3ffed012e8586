"""A local archive open for writing: its lock, its appends and its sync."""

import contextlib
import errno
import fcntl
import os
import threading
import weakref
from collections.abc import Sequence

from ..archive.keys import MAX_OFFSET
from ..codec.frames import Bytes
from ..errors import ArchiveIOError, ArchiveLockedError
from .oserrors import restate
from .sources import LocalFile

#: Linux's internal code, which has no name in user space. Cray DVS and some NFS servers let it out.
_KERNEL_ENOTSUPP = 524
_NOT_SUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, _KERNEL_ENOTSUPP}
_WRITE_BACK_SIZE = 1 << 22


def _lock(descriptor: int, path: str) -> bool:
    """False on a filesystem without locks. Raises if someone else holds the lock.

    This is ``flock``: a POSIX lock would be lost as soon as a reader in this process closed the file.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise ArchiveLockedError(
                f"{path}: another writer has it open. Close that writer, or give each job a path of its own."
            ) from None
        if error.errno not in _NOT_SUPPORTED:
            raise
        return False
    return True


def sync_folder(path: str) -> None:
    """Makes the name of the file at ``path`` durable, where the filesystem allows it."""
    try:
        descriptor = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (*_NOT_SUPPORTED, errno.EACCES):
            raise


class LocalSink(LocalFile):
    """Opens or creates the file and locks it, without changing what it holds."""

    capacity = MAX_OFFSET

    def __init__(self, path: str) -> None:
        self.path, self.descriptor, self._absolute = path, -1, os.path.abspath(path)
        try:
            with contextlib.suppress(FileExistsError):  # if that is not a folder, open says so
                os.makedirs(os.path.dirname(self._absolute))
            with _NO_FORK:
                self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                _OPEN.add(self)
            self.locked = _lock(self.descriptor, path)
            self.end = self._written_back = os.fstat(self.descriptor).st_size
        except OSError as error:
            self.abandon()
            raise restate(error, "open it for writing", path) from error

    def append(self, parts: Sequence[Bytes]) -> None:
        data = memoryview(b"".join(parts))
        try:
            self._check_unchanged()
            while data:
                written = os.pwrite(self.descriptor, data[: 1 << 30], self.end)
                if not written:
                    raise OSError(errno.EIO, "the write made no progress")
                self.end += written
                data = data[written:]
        except OSError as error:
            raise restate(error, f"write at byte {self.end}", self.path) from error

    def write_back(self) -> None:
        """Has Linux start on the new bytes, without waiting. The sync at ``close`` reports any failure."""
        if self.end - self._written_back >= _WRITE_BACK_SIZE and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.descriptor, self._written_back, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = self.end

    def truncate(self, size: int) -> None:
        try:
            os.ftruncate(self.descriptor, size)
        except OSError as error:
            raise restate(error, f"cut it to {size} bytes", self.path) from error
        self.end = size

    def close(self) -> None:
        try:
            try:
                self._check_unchanged()
                os.fsync(self.descriptor)
                sync_folder(self._absolute)
            finally:
                self.discard()
        except OSError as error:
            raise restate(error, "sync it, so its newest arrays may not be on disk", self.path) from error

    def discard(self) -> None:
        """Closes without a sync."""
        with contextlib.suppress(OSError, ValueError):
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)  # a child forked a moment ago may still share it
        self.abandon()

    def abandon(self) -> None:
        """Closes this process's descriptor. The lock lasts while another process has one."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            with contextlib.suppress(OSError):  # a sync has already reported what close would
                os.close(descriptor)

    __del__ = abandon

    def _check_unchanged(self) -> None:
        """Catches a second writer where there are no locks, and a file removed from under this one."""
        status = os.fstat(self.descriptor)
        # Some FUSE filesystems count no links for any file, so the name decides.
        removed = status.st_nlink == 0 and not (
            os.path.exists(self._absolute) and os.path.samestat(status, os.stat(self._absolute))
        )
        if status.st_size != self.end or removed:
            raise ArchiveIOError(
                f"{self.path}: it was {'removed' if removed else 'changed'} while this writer had it open. Give "
                "each job a path of its own, and run `lhotse-chunkstore verify` on this job's manifest."
            )


# A forked child shares its parent's locks, and would keep them after the parent died.
_OPEN: "weakref.WeakSet[LocalSink]" = weakref.WeakSet()
_NO_FORK = threading.Lock()


def _drop_inherited() -> None:
    _NO_FORK.release()
    for sink in list(_OPEN):
        sink.abandon()


os.register_at_fork(before=_NO_FORK.acquire, after_in_parent=_NO_FORK.release, after_in_child=_drop_inherited)
