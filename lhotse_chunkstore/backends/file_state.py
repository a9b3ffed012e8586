"""Whether a file is there, and whether it has changed, as far as that shows without opening it."""

import os
import re
import stat
from collections.abc import Callable
from typing import NamedTuple

from ..failures import Failure, Problem
from ..storage.locations import locate

#: The part of a path after which Lhotse looks inside a tar file.
INTO_A_TAR = re.compile(r"\.tar(\.gz|\.bz2|\.xz)?/")

#: The stamps, by path, of the other files that an array's values are in. None means that they are not known.
Links = dict[str, str] | None


class FileState(NamedTuple):
    """What is known of an array's file without opening it."""

    #: A text that changes when the array may have. It is empty when there is no way to tell.
    stamp: str = ""
    #: The file's size in bytes.
    size: int = 0
    #: Whether ``size`` is that of a file which other arrays share.
    shared: bool = False
    #: The file's device and inode.
    identity: tuple[int, int] | None = None
    #: Why the array cannot be read, if that shows already.
    problem: Problem | None = None
    #: Whether it can change while its stamp does not, so that the stamp holds only until the job has finished.
    may_change_unseen: bool = False

    @property
    def is_gone(self) -> bool:
        return self.problem is not None and self.problem.failure is Failure.MISSING


#: The function ``look_at``, or a cache of it.
LookAt = Callable[[str], FileState]


def look_at(file: str) -> FileState:
    """Returns the state of a local file. A failure is not raised: it is the state's ``problem``."""
    try:
        status = os.stat(file)
    except OSError as error:
        failure = Failure.MISSING if isinstance(error, FileNotFoundError) else Failure.UNREADABLE
        remedy = "A relative path starts at the working directory; `lhotse-chunkstore relocate` rewrites paths"
        return FileState(problem=Problem(failure, f"{file}: {error.strerror}. {remedy}"))
    if stat.S_ISFIFO(status.st_mode):  # opening one would wait for a writer
        return FileState(problem=Problem(Failure.UNREADABLE, f"{file}: it is a named pipe. Name a regular file"))
    # The change time also catches a rewrite that puts the old modification time back.
    stamp = f"{status.st_size:x} {status.st_mtime_ns:x} {status.st_ctime_ns:x}"
    return FileState(stamp, status.st_size, identity=(status.st_dev, status.st_ino))


def file_on_disk(path: str) -> str:
    """Returns the path, or the tar file that it leads into. Lhotse reads ``a.tar/b.wav`` from inside ``a.tar``."""
    found = INTO_A_TAR.search(path)
    if found is None:
        return path
    tar = path[: found.end() - 1]
    return tar if os.path.isfile(tar) else path


def is_command(path: str) -> bool:
    """Returns whether the path is a command in Kaldi's notation, such as ``gunzip -c feats.ark.gz |``."""
    return path.rstrip().endswith("|")


def is_local_path(path: str) -> bool:
    """Returns whether the path is neither a URL nor a command, so that the system can say if it has changed."""
    return locate(path).mounted_path is not None and not is_command(path)
