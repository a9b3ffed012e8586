"""Counts where features came from, across DataLoader workers. Warns, and enforces the limit on failures."""

import logging
import math
import os
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from ..errors import FeaturesUnavailableError
from .counters import SharedCounters
from .kinds import Origin

FAILURES = ("missing", "damaged", "overwritten", "mismatched", "unreadable")
CAUSES = ("stored", "absent", "perturbed", "stale", *FAILURES, "dropped")
WARNING_INTERVAL = 60
RECENT_READS = 1000
_UNPROVEN = (
    " The extractor is unproven: no cut with both sound features and audio has been there to try it on, so check "
    "that it is the one for these cuts."
)

_log = logging.getLogger("lhotse_chunkstore")


class Event(NamedTuple):
    cause: str
    cut_id: str
    detail: str
    #: What the track's features were computed as, if they were.
    computed: Origin | None = None
    unproven: bool = False


class Monitor:
    def __init__(self, max_failure_rate: float | None, min_reads: int) -> None:
        self._limit, self._min_reads = max_failure_rate, min_reads
        self._counters = SharedCounters(len(CAUSES))
        self._start()

    def _start(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._warned: dict[tuple[str, bool], float] = {}
        self._recent: deque[bool] = deque(maxlen=max(RECENT_READS, self._min_reads))

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_limit", "_min_reads", "_counters")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def counts(self) -> dict[str, int]:
        return dict(zip(CAUSES, self._counters.totals(), strict=True))

    def record(self, events: list[Event]) -> None:
        if self._pid != os.getpid():
            self._start()
        failure = None
        with self._lock:
            row = self._counters.own_row()
            for event in events:
                row[CAUSES.index(event.cause)] += 1
                if event.cause != "stored":
                    self._warn(event)
                if event.cause in FAILURES:
                    failure = event
                if event.cause in FAILURES or event.cause == "stored":
                    self._recent.append(event.cause != "stored")
            if failure and self._limit is not None:
                self._enforce(self._limit, failure)

    def _warn(self, event: Event) -> None:
        topic = event.cause, event.unproven
        if time.monotonic() - self._warned.get(topic, -math.inf) >= WARNING_INTERVAL:
            self._warned[topic] = time.monotonic()
            _log.warning(
                "Cut %r %s [%s, %d so far; at most one such warning a minute]: %s",
                event.cut_id,
                "is left out of its batch" if event.cause == "dropped" else "falls back to its audio",
                event.cause,
                self.counts()[event.cause],
                event.detail.rstrip(".") + "." + _UNPROVEN * event.unproven,
            )

    def _enforce(self, limit: float, latest: Event) -> None:
        """The recent reads count too, since a week of good ones would hide a mount lost just now."""
        counts = self.counts()
        failed = sum(counts[cause] for cause in FAILURES)
        for failures, reads in [(sum(self._recent), len(self._recent)), (failed, failed + counts["stored"])]:
            if failures > limit * max(reads, self._min_reads):
                raise FeaturesUnavailableError(
                    f"{failures} of the last {reads} reads of stored features failed, which is over "
                    f"max_failure_rate={limit}. Check the storage. "
                    f"The latest was cut {latest.cut_id!r}: {latest.detail}"
                )
