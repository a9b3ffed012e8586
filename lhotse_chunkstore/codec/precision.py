"""Whether a tick suits an array."""

from .layout import Array

#: Values that span no more ticks than this keep 6 bits at best.
_FEW_TICKS = 64
_SAMPLE = 128


def spread(values: Array) -> float:
    return float(values.max()) - float(values.min())


def is_coarse(array: Array, tick_power: int) -> bool:
    """A sample clears nearly every array, so the whole is seldom read."""
    limit = _FEW_TICKS * 2.0**tick_power
    return array.size >= 16 and spread(array.flat[:: array.size // _SAMPLE | 1]) <= limit and 0 < spread(array) <= limit
