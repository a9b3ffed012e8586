"""Progress bars, on standard error."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, unit: str, show: bool, total: int | None = None, delay: float = 2) -> Any:
    """Appears after ``delay`` seconds. In a log file it is redrawn only twice a minute."""
    interval = 0.2 if sys.stderr is not None and sys.stderr.isatty() else 30
    return tqdm(
        desc=label,
        unit=unit,
        unit_scale=unit == "B",
        total=total,
        disable=not show,
        delay=delay,
        mininterval=interval,
        maxinterval=max(interval, 10),
    )
