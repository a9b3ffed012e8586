"""Whether a tick suits an array, judged by the share of its values that the tick ruins."""

from typing import NamedTuple

import numpy as np

from .layout import Array

_SAMPLE, _FEWEST_VALUES = 128, 16


class _Rule(NamedTuple):
    #: A value is ruined if it is smaller than this many ticks, and the array if over this share of its values is.
    ticks: int
    share: float
    effect: str


#: At the default tick, log-mel speech has 0.2% under one tick and 6% under 32, features of unit variance 3% and
#: 68%, and a power spectrogram 88% and 98%.
_RULES = (
    _Rule(1, 0.25, "are smaller than the tick, so nothing is left of them"),
    _Rule(32, 0.9, "are smaller than 32 ticks, so they keep 5 bits at best"),
)


def ruin(array: Array, tick_power: int) -> str | None:
    """Says what the tick does to the array, if that is too much. A sample decides.

    Whole numbers of ticks, such as zeros and masks, are left out, since rounding restores them.
    """
    with np.errstate(all="ignore"):
        ticks = np.abs(array.flat[:: array.size // _SAMPLE | 1] * 2.0**-tick_power)
    ticks = ticks[ticks > np.floor(ticks)]
    for rule in _RULES if len(ticks) >= _FEWEST_VALUES else ():
        share = np.count_nonzero(ticks < rule.ticks) / len(ticks)
        if share > rule.share:
            return f"{share:.0%} of its values {rule.effect}"
    return None
