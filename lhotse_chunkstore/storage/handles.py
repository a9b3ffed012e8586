"""The public controls of the process's pool of read handles."""

import contextlib
import operator
from collections.abc import Iterator

from .pool import POOL, HandleStats


def set_max_open_files(n: int) -> None:
    """Keeps at most ``n`` archives open for reading in this process; 0 keeps none between reads.

    The limit in force is never more than a quarter of ``ulimit -n``.
    """
    if operator.index(n) < 0:
        raise ValueError(f"The limit on open files must be 0 or more, not {n}.")
    POOL.requested_limit = operator.index(n)
    POOL.shrink(POOL.limit())


def close_handles() -> None:
    """Closes every archive open for reading. One that is being read closes when its read ends."""
    POOL.shrink(0)


@contextlib.contextmanager
def handle_scope(max_open_files: int | None = None) -> Iterator[None]:
    """Calls ``close_handles`` on leaving. ``max_open_files`` sets the process's limit until then."""
    before = POOL.requested_limit
    if max_open_files is not None:
        set_max_open_files(max_open_files)
    try:
        yield
    finally:
        if max_open_files is not None:
            POOL.requested_limit = before
        close_handles()


def handle_stats() -> HandleStats:
    """This process's ``open``, ``in_use``, ``limit``, ``hits``, ``opens`` and ``evictions``."""
    return POOL.stats()
