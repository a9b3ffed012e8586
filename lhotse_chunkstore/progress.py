"""Progress bars, on standard error."""

import sys
from contextlib import AbstractContextManager
from typing import Protocol

from tqdm import tqdm

#: Seconds between redrawings. A log file keeps every one.
_TERMINAL_INTERVAL = 0.2
_LOG_INTERVAL = 30


class ProgressBar(Protocol):
    def update(self, n: int = 1) -> object: ...


def progress_bar(
    label: str, unit: str, show: bool, total: int | None = None, delay: float = 2
) -> AbstractContextManager[ProgressBar]:
    """Appears after ``delay`` seconds."""
    interval = _TERMINAL_INTERVAL if sys.stderr is not None and sys.stderr.isatty() else _LOG_INTERVAL
    bar: AbstractContextManager[ProgressBar] = tqdm(
        desc=label,
        unit=unit,
        unit_scale=unit == "B",
        total=total,
        disable=not show,
        delay=delay,
        mininterval=interval,
        maxinterval=max(interval, 10),  # tqdm's own is 10, and would beat a longer interval
    )
    return bar
