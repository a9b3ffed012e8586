"""Finds which arithmetic wrote a lilcom array (docs/lilcom.md).

The wrong one adds an error that grows. Where that dwarfs the values, the array settles the matter
for itself. Otherwise it only casts a vote, for the reading that is easier to predict, and the votes
of its source decide. Evidence is positive for fused and negative for plain.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..codec.layout import Array
from ..codec.lilcom_stream import StreamHeader, machine_is_fused
from .lilcom_copy import LilcomArray

#: A vote is a log likelihood ratio. On a few frames of speech it can be large and wrong, so it is capped.
_LARGEST_VOTE = 10.0
#: What it takes to depart from this machine's reading. One blow-up is worth this, and no more, to
#: the source's other arrays, since damage can fake one.
_CONVINCING = 25.0
_SETTLED = 40.0
#: A rounding difference multiplied by this much cannot go unnoticed.
_CERTAIN_GROWTH = math.log(1e15)


class Verdict(NamedTuple):
    fused: bool
    #: The two readings differ by over a tick, and the evidence is weak or at odds.
    doubtful: bool = False


class ArithmeticJudge:
    """Serves one source. ``witnesses`` are other arrays of it, opened only if one cannot speak for itself."""

    def __init__(self, witnesses: Iterator[LilcomArray]) -> None:
        self._witnesses = witnesses
        self._tally = 0.0

    def judge(self, array: LilcomArray) -> Verdict:
        leaning = self._tally > 0
        if abs(self._tally) == _SETTLED and _growth(array.head) > _CERTAIN_GROWTH and array.starts_sound(leaning):
            return Verdict(leaning)  # the usual case, in one decoding
        own, difference = examine(array)
        self._hear(own)
        if math.isinf(own):
            return Verdict(own > 0)
        while difference and abs(self._tally) < _SETTLED and (witness := next(self._witnesses, None)):
            try:
                self._hear(examine(witness)[0])
            except Exception:  # reported when the witness's own turn comes
                continue
        matters = difference > 2.0**array.head.tick_power
        if abs(self._tally) < _CONVINCING:
            return Verdict(machine_is_fused(), matters)
        return Verdict(self._tally > 0, matters and own == -math.copysign(_LARGEST_VOTE, self._tally))

    def _hear(self, evidence: float) -> None:
        self._tally = _clipped(self._tally + _clipped(evidence, _CONVINCING), _SETTLED)


def examine(array: LilcomArray) -> tuple[float, float]:
    """The array's vote, or infinity for a blow-up, and the largest difference between its two readings."""
    sound = array.starts_sound(False), array.starts_sound(True)
    if not all(sound):  # if neither is, the array is damaged and proves nothing
        return (math.inf if sound[1] else -math.inf) if any(sound) else 0.0, math.inf
    plain, fused = (array.sample(each).astype(np.float64) for each in (False, True))
    tick, difference = 2.0**array.head.tick_power, float(np.abs(plain - fused).max())
    if len(plain) < 2 or not tick / 4 < difference < math.inf:
        return 0.0, difference
    peaks = np.abs(plain).max(), np.abs(fused).max()
    if max(peaks) > 2 * min(peaks):
        return math.copysign(math.inf, peaks[0] - peaks[1]), difference
    return _clipped(_cost(plain, tick) - _cost(fused, tick), _LARGEST_VOTE), difference


def _clipped(value: float, limit: float) -> float:
    return max(-limit, min(limit, value))


def _growth(header: StreamHeader) -> float:
    """The logarithm of what an error in a chunk's first value has been multiplied by in its last."""
    axes = zip(header.shape, header.coefficients, strict=True)
    steps = [(length - 1, abs(coefficient) / 256) for length, coefficient in axes if coefficient]
    paths = math.lgamma(sum(count for count, _ in steps) + 1) - sum(math.lgamma(count + 1) for count, _ in steps)
    return paths + sum(count * math.log(factor) for count, factor in steps)


def _cost(values: Array, tick: float) -> float:
    """Minus the log likelihood, if each column's steps and levels are Gaussian with variances of their own.

    Steps show a sudden error, and levels a slow one. A level lasts about ten frames, and counts a tenth.
    """
    values = values.reshape(len(values), -1)
    spreads = [(np.square(np.diff(values, axis=0)).mean(axis=0), 1), (values.var(axis=0), 0.1)]
    logs = (weight * np.log(each + np.median(each) / 10 + tick**2).sum() for each, weight in spreads)
    return len(values) / 2 * float(sum(logs))
