"""HDF5 files that stay open between reads, in the process's bounded pool."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ..storage.pool import POOL, Handle

#: HDF5 keeps some kilobytes for each dataset that an open file has served, so a file is closed after this many reads.
_READS_PER_OPENING = 64


class _Hdf5Handle(Handle):
    def __init__(self, path: str, identity: object) -> None:
        import h5py

        self.file = h5py.File(path, "r")
        self.identity = identity
        self.reads = 0

    def close(self) -> None:
        self.file.close()


@contextlib.contextmanager
def pooled_hdf5(path: str) -> Iterator[Any]:
    """Borrows the ``h5py.File`` for a ``with`` block."""
    name = f"HDF5 {path}"
    try:
        with _borrowed(name, path) as handle:
            handle.reads += 1
            if handle.reads >= _READS_PER_OPENING:
                POOL.discard(name)
            yield handle.file
    except OSError:  # a stale NFS handle never recovers
        POOL.discard(name)
        raise


@contextlib.contextmanager
def _borrowed(name: str, path: str) -> Iterator[_Hdf5Handle]:
    status = os.stat(path)
    # HDF5 would go on serving what it has cached of a file that was written again.
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    handle = POOL.borrow(name, identity)
    if not isinstance(handle, _Hdf5Handle):
        limit = POOL.make_room()
        handle = POOL.adopt(name, _Hdf5Handle(path, identity), limit)
    try:
        yield handle
    finally:
        POOL.release(handle)
