"""The two interfaces that every byte goes through, and the errors that they raise.

Nothing above them asks what kind of file it has.
"""

import errno
import os
from collections.abc import Sequence
from typing import Protocol

from ..errors import ArchiveIOError, MissingArchiveError

Buffer = bytes | bytearray | memoryview

#: The most requests that a batch has under way. Each takes a thread, and a descriptor or a connection.
MOST_IN_FLIGHT = 64
#: The environment variable that has paths read from other prefixes.
PATH_MAP_VARIABLE = "LHOTSE_CHUNKSTORE_PATH_MAP"

_FULL = "Free some space, and run the job again."
_REMEDIES = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EACCES: "Check its permissions, and those of its folders.",
    errno.EISDIR: "Name a file, not a folder.",
    errno.EMFILE: "Raise `ulimit -n`, or find what else in the process holds files open.",
}


class ReadableFile(Protocol):
    """A file open for reading. Failures are ArchiveIOError."""

    path: str

    def size(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes:
        """Returns ``count`` bytes from ``offset``, or fewer only at the end of the file."""


class WritableFile(Protocol):
    """A file open for writing, which opening has not changed. Failures are ArchiveIOError."""

    path: str
    #: Where the next append goes. It starts after what the file holds, or at 0 if that cannot be added to.
    end: int
    #: The size past which the store would refuse the file.
    capacity: int
    #: A folder with room for data on its way to this file. None stands for the system's temporary one.
    scratch_folder: str | None

    def earlier_size(self) -> int | None:
        """Returns the size of what the path holds, or None if the store does not say. Ask before any change."""

    def read_back(self) -> ReadableFile | None:
        """Returns the bytes up to ``end`` as a file, or None if they cannot be read before ``close``."""

    def keep_others(self) -> None:
        """Has ``close`` fail, and not replace what another writer has stored under the path meanwhile."""

    def append(self, parts: Sequence[Buffer]) -> None: ...

    def truncate(self, size: int) -> None:
        """Takes back what follows ``size``. A file that cannot do that is given up, and fails from then on."""

    def write_back(self) -> None:
        """Hints that the disk may start on what was appended. It promises nothing."""

    def sync(self) -> None:
        """Makes durable whatever ``read_back`` gives."""

    def close(self, failed: bool) -> None:
        """Makes the file durable, and closes it. If its job has ``failed``, the earlier file stays if it still can."""

    def discard(self) -> None:
        """Closes the file, and makes nothing durable."""

    def abandon(self) -> None:
        """Lets go of the file in a forked child, without disturbing the parent."""


def restate(error: Exception, action: str, path: str) -> ArchiveIOError:
    """Returns a failure of the system as an error that names the file and the remedy.

    ``action`` completes "cannot ...", as in "read at byte 16".
    """
    if isinstance(error, ArchiveIOError):
        return error
    number = getattr(error, "errno", None)
    if isinstance(error, FileNotFoundError):
        path_map = f" {PATH_MAP_VARIABLE} is set, so check that too." if os.environ.get(PATH_MAP_VARIABLE) else ""
        restated: ArchiveIOError = MissingArchiveError(
            f"{path}: cannot {action}: no such file. Check the mount and the working directory; if the "
            f"data has moved, run `lhotse-chunkstore relocate` on the manifest.{path_map}"
        )
        number = errno.ENOENT
    else:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        remedy = _REMEDIES.get(number or 0, "Check the storage and the access to it, then try again.")
        restated = ArchiveIOError(f"{path}: cannot {action}: {cause}. {remedy}")
    restated.errno = number
    return restated
