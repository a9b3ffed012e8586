"""The two interfaces that every byte goes through. Nothing above them asks what kind of file it has."""

from collections.abc import Sequence
from typing import Protocol

Buffer = bytes | bytearray | memoryview
#: The most requests that a batch has under way. Each takes a thread, and a descriptor or a connection.
MOST_IN_FLIGHT = 64


class Source(Protocol):
    """A file open for reading. Failures are ArchiveIOError."""

    path: str

    def size(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes:
        """Returns fewer than ``count`` bytes only at the end of the file."""


class Sink(Protocol):
    """A file open for writing, which opening has not changed. Failures are ArchiveIOError."""

    path: str
    #: Where the next append goes. It starts after what the file holds, or at 0 if that cannot be added to.
    end: int
    #: The size past which the store would refuse the file.
    capacity: int
    #: A folder with room for data on its way to this file. None stands for the system's temporary one.
    scratch_folder: str | None

    def earlier_size(self) -> int | None:
        """The size of what the path holds, asked before any change. None if the store does not say."""

    def read_back(self) -> Source | None:
        """The bytes up to ``end``. None if they cannot be read before ``close``."""

    def append(self, parts: Sequence[Buffer]) -> None: ...

    def truncate(self, size: int) -> None:
        """Takes back what follows ``size``. A sink that cannot gives up the file, and fails from then on."""

    def write_back(self) -> None:
        """A hint that the disk may start on what was appended. It promises nothing."""

    def sync(self) -> None:
        """Makes durable whatever ``read_back`` gives."""

    def close(self, failed: bool) -> None:
        """Makes the file durable. If its job has ``failed``, a sink that can still leave the earlier file does."""

    def discard(self) -> None:
        """Closes it, and makes nothing durable."""

    def abandon(self) -> None:
        """Lets go of it in a forked child, without disturbing the parent."""
