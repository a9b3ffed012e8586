"""The one interface that every read goes through, and its form for a local file."""

import os
from typing import Protocol

from .oserrors import restate


class Source(Protocol):
    path: str

    def size(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes:
        """Returns fewer than ``count`` bytes only at the end of the file."""


#: Above this, a read is first cut to the file's size, since the count may come from a bad key.
_LARGE_READ = 1 << 24


class LocalFile:
    """Positional reads, so threads and forked processes can share the descriptor."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path, self.descriptor = path, descriptor

    def size(self) -> int:
        try:
            return os.fstat(self.descriptor).st_size
        except OSError as error:
            raise restate(error, "find its size", self.path) from error

    def read(self, offset: int, count: int) -> bytes:
        first = count
        if count > _LARGE_READ:
            count = max(0, min(count, self.size() - offset))
            first = min(count, 1 << 30)
        try:
            data = os.pread(self.descriptor, first, offset)
            if len(data) == count:
                return data
            parts, done = [data], len(data)
            while parts[-1] and done < count:
                parts.append(os.pread(self.descriptor, min(count - done, 1 << 30), offset + done))
                done += len(parts[-1])
            return b"".join(parts)
        except OSError as error:
            raise restate(error, f"read at byte {offset}", self.path) from error
