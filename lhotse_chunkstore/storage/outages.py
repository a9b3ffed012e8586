"""The bound on the time that a group of reads, such as a training batch, loses to a store that is down."""

import contextlib
import contextvars
import functools
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

#: The time that a group may lose to one bucket's failures, after which the rest of the group does not ask it. It is
#: enough for one read that hangs and then all of another's retries.
BUDGET_SECONDS = 15.0
#: The budget of the group that this thread is reading for.
_CURRENT: contextvars.ContextVar["OutageBudget | None"] = contextvars.ContextVar("outage_budget", default=None)


class OutageBudget:
    """The time that one group of reads has lost to each store, and what it has given up on. Safe across threads."""

    def __init__(self, token: bytes = b"") -> None:
        self._token, self._lock = token, threading.Lock()
        self._seconds_lost: defaultdict[str, float] = defaultdict(float)
        self._lost_until: dict[str, float] = {}
        self._failures: dict[str, Exception] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it so that the parts of a group that are sent to another process share one object there."""
        self._token = self._token or secrets.token_bytes(8)
        return _received, (self._token,)

    def lose(self, bucket: str, since: float, until: float, error: Exception) -> None:
        """Charges the bucket with a failed request, between two times from ``time.monotonic``.

        What several requests lose at the same time counts once.
        """
        with self._lock:
            since = max(since, self._lost_until.get(bucket, since))
            self._lost_until[bucket] = max(since, until)
            self._seconds_lost[bucket] += max(0, until - since)
            if self._seconds_lost[bucket] >= BUDGET_SECONDS:
                self._failures[bucket] = error

    def give_up(self, url: str, error: Exception) -> None:
        """Notes that the group is not to ask for this object again."""
        self._failures[url] = error

    def earlier_failure(self, bucket: str, url: str) -> Exception | None:
        """Returns the reason not to ask for this object again, if there is one."""
        return self._failures.get(url) or self._failures.get(bucket)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Makes this thread's reads a part of the group, until the block ends."""
        before = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(before)


def current_budget() -> OutageBudget:
    """Returns the budget of this thread's group. A read outside any group is a group by itself."""
    return _CURRENT.get() or OutageBudget()


@functools.lru_cache(4)  # a process serves one group at a time, or a few while they overlap
def _received(token: bytes) -> OutageBudget:
    return OutageBudget(token)
