"""Local files: reading through the process's pool, and writing with a lock, appends and a sync."""

import contextlib
import errno
import fcntl
import os
import stat
import sys
import threading
import weakref
from collections.abc import Sequence

from ..errors import ArchiveIOError, ArchiveLockedError, ChunkStoreError
from ..plurals import counted
from .files import Buffer, ReadableFile, restate
from .pool import POOL, Handle

#: The size above which a read is first cut to the file's size, since the count may come from a bad key.
_LARGE_READ = 1 << 24
#: The most bytes to ask of one system call. macOS refuses 2 GiB, and Linux stops just short of it.
_LARGEST_TRANSFER = 1 << 30
#: Enough new bytes to be worth a system call, and for the disk to write them in one go.
_WRITE_BACK_SIZE = 1 << 22
#: Linux's internal code, which has no name in user space. Cray DVS and some NFS servers let it out.
_KERNEL_ENOTSUPP = 524
#: The errors with which a filesystem says that it has no locks, or cannot sync a folder.
_NOT_SUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, _KERNEL_ENOTSUPP}

#: The files open for writing. A forked child shares their locks, and would keep them after the parent died.
_OPEN: "weakref.WeakSet[LocalWritableFile]" = weakref.WeakSet()
#: The lock that holds off a fork while a file is open and not yet in ``_OPEN``.
_NO_FORK = threading.Lock()


def open_local(path: str) -> "_PooledFile":
    """Returns the pooled handle, if the path still names the file that it has open, and otherwise a new one."""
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


def make_folders_for(path: str) -> None:
    """Makes the missing folders above a file, durably: a synced file is still lost if its folder's name is."""
    folder = os.path.dirname(os.path.abspath(path))
    if not os.path.lexists(folder):  # if it is there and is not a folder, opening the file says so
        make_folders_for(folder)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
        sync_folder(folder)


class _LocalFile:
    """A local ``ReadableFile``. Its reads are positional, so threads and forked processes can share the descriptor."""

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
            first_count = min(count, _LARGEST_TRANSFER)
        try:
            data = os.pread(self.descriptor, first_count, offset)
            if len(data) == count:
                return data
            parts, done = [data], len(data)
            while parts[-1] and done < count:
                parts.append(os.pread(self.descriptor, min(count - done, _LARGEST_TRANSFER), offset + done))
                done += len(parts[-1])
            return b"".join(parts)
        except OSError as error:
            raise restate(error, f"read at byte {offset}", self.path) from error


class _PooledFile(_LocalFile, Handle):
    """A local file that is borrowed from the pool until its ``with`` block ends."""

    def __enter__(self) -> "_PooledFile":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, ArchiveIOError):  # a stale NFS handle never recovers
            POOL.discard(self.path)
        POOL.release(self)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # nothing was written through it
            os.close(self.descriptor)


class LocalWritableFile(_LocalFile):
    """A local ``WritableFile``. It opens or creates the file and locks it, without changing what it holds."""

    capacity = sys.maxsize

    def __init__(self, path: str) -> None:
        super().__init__(path, descriptor=-1)
        self._absolute = os.path.abspath(path)
        self.scratch_folder: str | None = os.path.dirname(self._absolute)
        self._sync_failure: OSError | None = None
        try:
            make_folders_for(path)
            with _NO_FORK:
                self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                _OPEN.add(self)
            self.locked = _lock(self.descriptor, path)
            self.end = self._written_back = os.fstat(self.descriptor).st_size
        except OSError as error:
            self.abandon()
            raise restate(error, "open it for writing", path) from error

    def earlier_size(self) -> int:
        return self.end

    def read_back(self) -> ReadableFile:
        return self

    def keep_others(self) -> None:
        """Does nothing, since the lock keeps other writers out, and without one each write looks for them."""

    def append(self, parts: Sequence[Buffer]) -> None:
        data = memoryview(b"".join(parts))
        try:
            self._check_unchanged()
            while data:
                written = os.pwrite(self.descriptor, data[:_LARGEST_TRANSFER], self.end)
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
            raise restate(error, f"cut it to {counted(size, 'byte[s]')}", self.path) from error
        self.end = size

    def sync(self) -> None:
        """Makes the file and its name durable.

        Linux reports a lost write to one sync only, and threads share this file. So a failure is kept.
        """
        if self._sync_failure is None:
            try:
                self._check_unchanged()
                os.fsync(self.descriptor)
                sync_folder(self._absolute)
                return
            except OSError as error:
                self._sync_failure = error
        action = "sync it, so its newest arrays may not be on disk"
        raise restate(self._sync_failure, action, self.path) from self._sync_failure

    def close(self, failed: bool) -> None:
        """Syncs and closes the file. What a failed job appended is kept, since its keys were returned."""
        try:
            self.sync()
        finally:
            self.discard()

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
        removed = status.st_nlink == 0 and not _is_at(self._absolute, status)
        if status.st_size != self.end or removed:
            raise ArchiveIOError(
                f"{self.path}: it was {'removed' if removed else 'changed'} while this writer had it open. Give "
                "each job a path of its own, and run `lhotse-chunkstore verify` on this job's manifest."
            )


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


def _lock(descriptor: int, path: str) -> bool:
    """Takes the file's lock. Returns False on a filesystem without locks, and raises if someone else holds it.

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


def _is_at(path: str, status: os.stat_result) -> bool:
    """Returns whether the path names the file that has this status."""
    return os.path.exists(path) and os.path.samestat(status, os.stat(path))


def _drop_inherited() -> None:
    """Closes a forked child's copies of the files that its parent is writing."""
    _NO_FORK.release()
    for file in list(_OPEN):
        file.abandon()


os.register_at_fork(before=_NO_FORK.acquire, after_in_parent=_NO_FORK.release, after_in_child=_drop_inherited)
