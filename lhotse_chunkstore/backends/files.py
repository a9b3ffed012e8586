"""Whether a file is there and has changed, and the one file that a reader holds open."""

import contextlib
import os
import re
import stat
from collections.abc import Callable
from typing import Any, NamedTuple

from ..failures import Failure, Problem

#: Lhotse looks for what follows this inside a tar file.
INTO_A_TAR = re.compile(r"\.tar(\.gz|\.bz2|\.xz)?/")
#: The stamps, by path, of the other files that an array's values are in. None if they are not known.
Links = dict[str, str] | None


class FileState(NamedTuple):
    """What is known of an array's file without opening it."""

    #: Changes when the array may have. Empty when there is no way to tell.
    stamp: str = ""
    #: In bytes.
    size: int = 0
    #: Whether ``size`` is that of a file which other arrays share.
    shared: bool = False
    #: Its device and inode.
    identity: tuple[int, int] | None = None
    problem: Problem | None = None
    #: Whether it can change while its stamp does not, so that the stamp holds only until the job has finished.
    may_change_unseen: bool = False

    @property
    def is_gone(self) -> bool:
        return self.problem is not None and self.problem.failure is Failure.MISSING


#: ``look_at``, or a cache of it.
LookAt = Callable[[str], FileState]


def look_at(file: str) -> FileState:
    try:
        status = os.stat(file)
    except OSError as error:
        fault = Failure.MISSING if isinstance(error, FileNotFoundError) else Failure.UNREADABLE
        remedy = "A relative path starts at the working directory; `lhotse-chunkstore relocate` rewrites paths"
        return FileState(problem=Problem(fault, f"{file}: {error.strerror}. {remedy}"))
    if stat.S_ISFIFO(status.st_mode):  # opening one would wait for a writer
        return FileState(problem=Problem(Failure.UNREADABLE, f"{file}: it is a named pipe. Name a regular file"))
    # The change time also catches a rewrite that puts the old modification time back.
    stamp = f"{status.st_size:x} {status.st_mtime_ns:x} {status.st_ctime_ns:x}"
    return FileState(stamp, status.st_size, identity=(status.st_dev, status.st_ino))


def file_on_disk(path: str) -> str:
    """Returns the path, or the tar file that it leads into. Lhotse reads ``a.tar/b.wav`` from inside ``a.tar``."""
    found = INTO_A_TAR.search(path)
    return tar if found and os.path.isfile(tar := path[: found.end() - 1]) else path


class OpenFile(contextlib.ExitStack):
    """Holds one file open at a time. Keep it briefly, since HDF5's caches grow while a file is open."""

    def __init__(self) -> None:
        super().__init__()
        self._path: str | None = None
        self._file: Any = None

    def get(self, path: str, opener: Callable[[], contextlib.AbstractContextManager[Any]]) -> Any:
        if path != self._path:
            self.let_go()
            self._file = self.enter_context(opener())
            self._path = path
        return self._file

    def let_go(self) -> None:
        self._path = None
        self.close()
