"""A hash table in a temporary file, for what grows with the dataset in a process that may have been forked.

SQLite cannot serve there. It has a process-wide lock, and a child that is forked while any thread holds it, even a
thread of another library, waits for it for ever.
"""

import os
import struct
import tempfile
import weakref

import numpy as np

from ..errors import ChunkStoreError

#: The number of buckets, whose offsets take 8 MB at most. A lookup makes one more read for each million entries.
_BUCKETS = 1 << 20
#: The end of an entry, after its value and its key: where its bucket's previous entry ends, and the sizes of key and
#: value.
_LINK = struct.Struct("<QII")


class DiskTable:
    """A table that gives each key any number of values.

    One thread at a time may use it, in the process that made it.
    """

    def __init__(self) -> None:
        #: The size of the file in bytes, which grows with each entry.
        self.size = 0
        #: The end of each bucket's latest entry. It is 0 for an empty bucket.
        self._latest = np.zeros(_BUCKETS, np.uint64).data
        try:
            # It has no buffer, which a forked child would flush into its parent's file.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _restated(error) from error
        self.close = weakref.finalize(self, self._file.close)

    def add(self, key: bytes, value: bytes) -> None:
        """Gives the key one more value. After an error the table is as it was."""
        bucket = hash(key) % _BUCKETS
        entry = value + key + _LINK.pack(self._latest[bucket], len(key), len(value))
        written = 0
        try:
            while written < len(entry):
                written += os.pwrite(self._file.fileno(), entry[written:], self.size + written)
        except OSError as error:
            raise _restated(error) from error
        self.size += written
        self._latest[bucket] = self.size

    def values(self, key: bytes) -> list[bytes]:
        """Returns the key's values in the order in which they were added."""
        found = []
        end = self._latest[hash(key) % _BUCKETS]
        while end:
            tail = self._read_before(end, len(key) + _LINK.size)
            previous_end, key_size, value_size = _LINK.unpack(tail[-_LINK.size :])
            if key_size == len(key) and tail.startswith(key):
                found.append(self._read_before(end - len(tail), value_size))
            end = previous_end
        return found[::-1]

    def _read_before(self, end: int, size: int) -> bytes:
        start = max(0, end - size)
        try:
            return os.pread(self._file.fileno(), end - start, start)
        except OSError as error:
            raise _restated(error) from error


def _restated(error: OSError) -> ChunkStoreError:
    """Returns the error to raise. It is no OSError, so that no caller takes it for a failure of the user's data."""
    return ChunkStoreError(f"Cannot keep a temporary index: {error.strerror}. Set TMPDIR to a folder with free space.")
