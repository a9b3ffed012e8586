"""Progress bars, on standard error."""

import sys
from contextlib import AbstractContextManager
from typing import Protocol

from tqdm import tqdm

#: The seconds between redrawings, on a terminal and in a log file, which keeps every one.
_TERMINAL_INTERVAL = 0.2
_LOG_INTERVAL = 30
#: The weight of the latest step in the time left. Tasks end in bursts, which would make it jump.
_STEADY = 0.05


class ProgressBar(Protocol):
    """A bar that is told how much more of the work is done."""

    def update(self, n: int = 1) -> object: ...


def progress_bar(
    label: str, unit: str, show: bool, total: int | None = None, delay: float = 2
) -> AbstractContextManager[ProgressBar]:
    """Returns a bar that counts in ``unit``, and appears after ``delay`` seconds if ``show`` is set."""
    if unit == "B":
        return _bar(label, show, total, delay=delay, unit=unit, unit_scale=True)
    # tqdm's own layouts would say "1 cuts" and "2.5s/ cuts".
    done = "{l_bar}{bar}| {n:,}/{total:,} [{elapsed}<{remaining}" if total else "{desc}: {n:,} so far [{elapsed}"
    return _bar(label, show, total, delay=delay, unit=unit, bar_format=done + ", {rate_noinv_fmt}]")


def hours_bar(label: str, show: bool, total: int, per_hour: int) -> AbstractContextManager[ProgressBar]:
    """Returns a bar that shows hours of audio, each of which is ``per_hour`` of what it counts."""
    layout = "{l_bar}{bar}| {n:,.2f} of {total:,.2f} hours of audio [{elapsed} so far, {remaining} left]"
    return _bar(label, show, max(total, 1), unit_scale=1 / per_hour, bar_format=layout, smoothing=_STEADY)


def _bar(label: str, show: bool, total: int | None, **style: object) -> AbstractContextManager[ProgressBar]:
    interval = _TERMINAL_INTERVAL if sys.stderr is not None and sys.stderr.isatty() else _LOG_INTERVAL
    bar: AbstractContextManager[ProgressBar] = tqdm(
        desc=label,
        total=total,
        disable=not show,
        mininterval=interval,
        maxinterval=max(interval, 10),  # tqdm's own is 10, and would beat a longer interval
        **style,
    )
    return bar
