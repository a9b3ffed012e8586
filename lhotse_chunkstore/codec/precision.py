"""Which tick an array needs, judged by its values alone. ``features/precision.py`` adds what its type tells.

It is the coarsest tick, up to the default, whose largest error is within 1% of the values' root mean square and within
2% of their median magnitude. Values that lie close together get at least 160 ticks between their ends.
"""

import math
import random
from collections.abc import Iterable

import numpy as np

from .encoding import blocks_of, rows_of
from .engine import ENGINE
from .layout import DEFAULT_TICK_POWER, TICK_POWERS, Array, for_a_kernel

#: The largest tick, as a share of the root mean square and of the median magnitude. A value moves by half a tick at
#: most, so these give 40 dB of signal to noise and a median relative error of 2%.
_TICK_PER_RMS = 0.02
_TICK_PER_MEDIAN = 0.04
#: The span under which values lie close together. Whisper's features span 2 at most, and so get -7 or finer. A fifth of
#: a second of log-mel speech spans over 3.
_NARROW_SPAN = 2.5
_TICKS_IN_A_NARROW_SPAN = 160
#: The most ticks that a rounded value has. Larger values gain little from rounding, and are stored exactly.
_MOST_TICKS = 1 << 15
#: The number of values that are looked at first, since every write is judged.
_SAMPLE = 128
#: The places of those values, as shares of the array. Even steps could keep to a few of its columns.
_PLACES = np.sort(random.Random(0).sample(range(1 << 32), _SAMPLE)) / (1 << 32)
#: The most by which a sample overstates the share of large values, which is over five standard errors.
_CHANCE = 0.25
_DEFAULT_TICK = 2.0**DEFAULT_TICK_POWER
_FLOAT32 = np.dtype(np.float32)


def tick_for_array(array: Array) -> int | None:
    """Returns the tick power that an array of floats needs, or None if it is to be stored exactly."""
    if array.size > _SAMPLE and _plainly_takes_the_default(array):
        return DEFAULT_TICK_POWER
    return tick_for_blocks(blocks_of(array.shape, rows_of(array)))


def tick_for_blocks(blocks: Iterable[Array]) -> int | None:
    """Returns what ``tick_for_array`` does, for an array that comes in blocks.

    NaN and infinity are always kept, and do not count.
    """
    powers = range(TICK_POWERS.start, DEFAULT_TICK_POWER + 1)
    # For each of those powers, how many values are large enough for it to be the coarsest that suits them.
    counts = np.zeros(len(powers) + 1, np.int64)
    squares, low, high = 0.0, math.inf, -math.inf
    for block in blocks:
        values = block[np.isfinite(block)].astype(np.float64)
        if values.size:
            ticks = np.clip(np.abs(values) * _TICK_PER_MEDIAN, 2.0 ** (powers.start - 1), _DEFAULT_TICK)
            counts += np.bincount(np.frexp(ticks)[1] - powers.start, minlength=len(counts))
            with np.errstate(over="ignore"):
                squares += float(np.square(values).sum())
            low, high = min(low, float(values.min())), max(high, float(values.max()))
    if not (count := int(counts.sum())):
        return DEFAULT_TICK_POWER
    median_bin = int(np.searchsorted(counts.cumsum(), count / 2))
    by_median = 2.0 ** (powers.start - 1 + median_bin)
    by_span = (high - low) / _TICKS_IN_A_NARROW_SPAN if high - low < _NARROW_SPAN else math.inf
    by_rms = math.sqrt(squares / count) * _TICK_PER_RMS
    tick = min(by_median, by_span, by_rms)
    if tick >= _DEFAULT_TICK:
        return DEFAULT_TICK_POWER
    if tick < 2.0**powers.start or max(high, -low) > _MOST_TICKS * tick:
        return None
    return math.floor(math.log2(tick))


def largest_magnitude(values: Array) -> float:
    """Returns the largest magnitude among the values: infinity if any is NaN, and 0 if they are not floats."""
    if values.dtype == _FLOAT32:
        peak = ENGINE.kernel.peak(for_a_kernel(values))
    else:
        peak = float(np.abs(values).max(initial=0)) if values.dtype.kind in "fc" else 0.0
    return math.inf if math.isnan(peak) else peak


def _plainly_takes_the_default(array: Array) -> bool:
    """Returns whether a sample leaves no doubt, as one of log-mel speech does. It saves a pass over the values."""
    sample = array.flat[(_PLACES * array.size).astype(np.intp)]
    sample.sort()
    # A half of this magnitude makes the median large enough, and a quarter of the other the root mean square.
    median, rms = _DEFAULT_TICK / _TICK_PER_MEDIAN, 2 * _DEFAULT_TICK / _TICK_PER_RMS
    shares_below = (sample.searchsorted((-median, median, -rms, rms)) / len(sample)).tolist()
    beyond_median = 1 - (shares_below[1] - shares_below[0])
    beyond_rms = 1 - (shares_below[3] - shares_below[2])
    is_wide = _NARROW_SPAN <= float(sample[-1]) - float(sample[0]) < math.inf
    return is_wide and bool(beyond_median > 1 / 2 + _CHANCE and beyond_rms > 1 / 4 + _CHANCE)
