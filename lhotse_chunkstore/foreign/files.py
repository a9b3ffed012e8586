"""Whether a file is there and has changed, and the one file that a reader holds open."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ..manifests.problems import Fault, Problem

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

    @property
    def is_gone(self) -> bool:
        return self.problem is not None and self.problem.fault is Fault.SOURCE_GONE


#: ``look_at``, or a cache of it.
LookAt = Callable[[str], FileState]


def look_at(file: str) -> FileState:
    try:
        status = os.stat(file)
    except OSError as error:
        fault = Fault.SOURCE_GONE if isinstance(error, FileNotFoundError) else Fault.SOURCE_UNREADABLE
        remedy = "A relative path starts at the working directory; `lhotse-chunkstore relocate` rewrites paths"
        return FileState(problem=Problem(fault, f"{file}: {error.strerror}. {remedy}"))
    # The change time also catches a rewrite that puts the old modification time back.
    stamp = f"{status.st_size:x} {status.st_mtime_ns:x} {status.st_ctime_ns:x}"
    return FileState(stamp, status.st_size, identity=(status.st_dev, status.st_ino))


def audio_file(path: str) -> str:
    """The file that holds the audio. Lhotse reads ``a.tar/b.wav`` from inside ``a.tar``."""
    tar, is_member, _ = path.partition(".tar/")
    return f"{tar}.tar" if is_member and os.path.isfile(f"{tar}.tar") else path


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
