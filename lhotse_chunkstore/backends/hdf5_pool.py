"""HDF5 files that stay open between reads, in the process's bounded pool."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ..storage.pool import POOL, Handle

#: HDF5 keeps some kilobytes for each dataset that an open file has served, so a file is closed after this many reads.
_READS_PER_OPENING = 64
#: Its first read loads all its keys. A file with many gets more reads, so that each pays for at most this many bytes.
_OPENING_BYTES_PER_READ = 4096


class _Hdf5Handle(Handle):
    def __init__(self, path: str, identity: object) -> None:
        import h5py

        self.file = h5py.File(path, "r")
        self.identity = identity
        self._reads_left: int | None = None

    def count_read(self) -> bool:
        """Call it after a read. Returns whether the file has served enough."""
        if self._reads_left is None:
            _, _, cached_bytes, _ = self.file.id.get_mdc_size()
            self._reads_left = max(_READS_PER_OPENING, cached_bytes // _OPENING_BYTES_PER_READ)
        self._reads_left -= 1
        return self._reads_left <= 0

    def close(self) -> None:
        self.file.close()


@contextlib.contextmanager
def pooled_hdf5(path: str) -> Iterator[Any]:
    """Borrows the ``h5py.File`` for a ``with`` block."""
    name, status = f"HDF5 {path}", os.stat(path)
    # HDF5 would go on serving what it has cached of a file that was written again.
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    handle = POOL.borrow(name, identity)
    if not isinstance(handle, _Hdf5Handle):
        limit = POOL.make_room()
        handle = POOL.adopt(name, _Hdf5Handle(path, identity), limit)
    try:
        yield handle.file
        if handle.count_read():
            POOL.discard(name)
    except OSError:  # a stale NFS handle never recovers
        POOL.discard(name)
        raise
    finally:
        POOL.release(handle)
