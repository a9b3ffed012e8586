"""The temporary files of a worker's audio. They have no names, so none outlives its process."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from ....jobs.job import CARRY_ON, JobError

#: The bytes that are copied at a time.
BLOCK_SIZE = 1 << 20


def scratch_file(blocks: Iterable[bytes], size: int | None = None) -> IO[bytes]:
    """Returns a file that holds the blocks, and then a hole up to ``size``. Raises JobError if it cannot be written."""
    with _blaming_the_disk():
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        for block in blocks:
            with _blaming_the_disk():
                file.write(block)
        with _blaming_the_disk():
            file.truncate(size)
            file.flush()
    except BaseException:
        with contextlib.suppress(OSError):  # it tries again what a failed write left buffered
            file.close()
        raise
    return file


def descriptor_at_start(file: IO[bytes]) -> int:
    """Returns a new descriptor for libsndfile to take over. All those of one file share their position."""
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return os.dup(file.fileno())


def blocks_between(descriptor: int, start: int, stop: int) -> Iterator[bytes]:
    """Yields a range of a file's bytes, and leaves its position alone."""
    while start < stop and (block := os.pread(descriptor, min(BLOCK_SIZE, stop - start), start)):
        yield block
        start += len(block)


@contextlib.contextmanager
def _blaming_the_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(
            f"{tempfile.tempdir or 'TMPDIR'}: cannot write a temporary file of audio: {error.strerror}. Make room "
            f"there, or set TMPDIR to a folder on a larger disk. {CARRY_ON}"
        ) from error
