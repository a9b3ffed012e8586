"""The monitor, which counts where each track's features came from, across DataLoader workers.

It also warns of the fallback, and enforces the limit on failed reads.
"""

import math
import os
import threading
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from ..codec.layout import Array
from ..errors import FeaturesUnavailableError
from ..features.lhotse_types import Features
from ..features.stored import CAUSE_OF, CAUSES, Cause
from ..plurals import counted
from ..redaction import LOG
from ..storage.shared_memory import SharedMemory

#: The seconds between a process's warnings for one cause. The warning itself says "a minute".
_WARNING_SECONDS = 60
#: The number of a process's latest reads to which ``max_failure_rate`` also applies.
_RECENT_READS = 1000
#: The causes that ``strict`` and ``max_failure_rate`` apply to.
_FAILED_READS = frozenset(CAUSE_OF.values())
_HOW_TO_STORE = " To store what is computed, run `lhotse-chunkstore extract --missing-only` on the manifest."
#: The causes for which that is no remedy. A perturbed cut is usually made as it is loaded, and a dropped one has no
#: audio.
_WITHOUT_REMEDY = ("perturbed", "dropped")
#: The rows of the shared table. A loader's workers start together and get nearby pids, so two seldom share a row.
_ROWS = 256
_COUNT_TYPE = np.dtype(np.int64)


class TrackOutcome(NamedTuple):
    """The account of what became of one track, or of a cut that was dropped. Each adds one to the counts."""

    cause: Cause
    #: The id of the batch's cut, also for a track inside it.
    cut_id: str
    #: The particulars, for a message.
    detail: str = ""
    #: The features that computed ones stand in for, and the id of their track. None if nothing was computed.
    computed_for: Features | None = None
    track_id: str = ""


class Monitor:
    """The counts of one strategy, with its warnings and its limit on failed reads.

    All processes share the counts. The times of warnings and the recent reads are each process's own.
    """

    def __init__(self, max_failure_rate: float | None, min_reads: int) -> None:
        self._max_failure_rate = max_failure_rate
        self._min_reads = min_reads
        self._counters = _SharedCounters(len(CAUSES))
        self._start_in_this_process()

    def _start_in_this_process(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._last_warned: dict[Cause, float] = {}
        self._recent_reads_failed: deque[bool] = deque(maxlen=max(_RECENT_READS, self._min_reads))

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("_max_failure_rate", "_min_reads", "_counters")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start_in_this_process()

    def counts(self) -> dict[Cause, int]:
        """Returns the number of outcomes of each cause, over all processes."""
        return dict(zip(CAUSES, self._counters.totals(), strict=True))

    def record(self, outcomes: list[TrackOutcome]) -> None:
        """Counts a batch's outcomes. Raises if a failed read among them is one too many."""
        if self._pid != os.getpid():
            self._start_in_this_process()
        latest_failure = None
        with self._lock:
            own_counts = self._counters.own_row()
            for outcome in outcomes:
                own_counts[CAUSES.index(outcome.cause)] += 1
                if outcome.cause == "stored":
                    self._recent_reads_failed.append(False)
                    continue
                self._warn(outcome)
                if outcome.cause in _FAILED_READS:
                    self._recent_reads_failed.append(True)
                    latest_failure = outcome
            if latest_failure is not None and self._max_failure_rate is not None:
                self._check_failure_rate(self._max_failure_rate, latest_failure)

    def _warn(self, outcome: TrackOutcome) -> None:
        """Logs a warning, unless this process has lately given one for the same cause."""
        now = time.monotonic()
        if now - self._last_warned.get(outcome.cause, -math.inf) < _WARNING_SECONDS:
            return
        self._last_warned[outcome.cause] = now
        remedy = "" if outcome.cause in _WITHOUT_REMEDY else _HOW_TO_STORE
        LOG.warning(
            "Cut %r %s [%s, %d so far; at most one such warning a minute]: %s",
            outcome.cut_id,
            "is left out of its batch" if outcome.cause == "dropped" else "falls back to its audio",
            outcome.cause,
            self.counts()[outcome.cause],
            outcome.detail.rstrip(".") + "." + remedy,
        )

    def _check_failure_rate(self, limit: float, latest: TrackOutcome) -> None:
        """Raises if too many reads have failed, of all of them or of the recent ones.

        The recent ones count by themselves, since a week of good reads would hide a mount lost just now.
        """
        counts = self.counts()
        all_failures = sum(counts[cause] for cause in _FAILED_READS)
        overall = all_failures, all_failures + counts["stored"]
        recent = sum(self._recent_reads_failed), len(self._recent_reads_failed)
        for failures, reads in (recent, overall):
            if failures > limit * max(reads, self._min_reads):
                raise FeaturesUnavailableError(
                    f"{failures:,} of the last {counted(reads, 'read[s]')} of stored features failed, which is over "
                    f"max_failure_rate={limit}. Check the storage. "
                    f"The latest was cut {latest.cut_id!r}: {latest.detail}"
                )


class _SharedCounters:
    """A table of counts that a process shares with its workers.

    Each process adds to the row of its pid, so no lock has to cross processes, or die with one.
    """

    def __init__(self, width: int) -> None:
        self._memory = SharedMemory(bytes(_ROWS * width * _COUNT_TYPE.itemsize))

    def own_row(self) -> Array:
        return np.asarray(self._table()[os.getpid() % _ROWS])

    def totals(self) -> list[int]:
        return list(self._table().sum(axis=0).tolist())

    def _table(self) -> Array:
        return np.frombuffer(self._memory.buffer, _COUNT_TYPE).reshape(_ROWS, -1)
