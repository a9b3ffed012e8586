"""Finds which arithmetic wrote a lilcom array (docs/internals/lilcom.md).

The wrong one adds an error that grows. Where that dwarfs the values, the array settles the matter
for itself. Otherwise its audio settles it for the whole file. With no audio it only casts a vote, for the
reading that is easier to predict, and the votes of its file decide. Evidence is positive for fused and negative
for plain.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..codec.layout import Array
from ..codec.lilcom_stream import StreamHeader, machine_is_fused
from .arrays import Arithmetic
from .lilcom_array import LilcomArray

#: The cap on a vote, which is a log likelihood ratio. On a few frames of speech one can be large and wrong.
_LARGEST_VOTE = 10.0
#: The tally that it takes to depart from this machine's reading. One blow-up is worth this, and no more, to
#: the file's other arrays, since damage can fake one.
_CONVINCING = 25.0
#: The highest tally. No more witnesses are opened at it, and a few arrays of the other kind can still turn it.
_SETTLED = 40.0
#: The logarithm of a growth after which a rounding difference cannot go unnoticed.
_CERTAIN_GROWTH = math.log(1e15)

#: The difference, in ticks, up to which two readings are both right.
TICKS_THAT_MATTER = 0.25
#: The arrays of a file whose audio is tried, before it is taken to be out of reach.
MOST_AUDIO_TRIES = 3


class Readings(NamedTuple):
    """Some rows of an array, as each arithmetic decodes them."""

    first_row: int
    plain: Array
    fused: Array
    tick: float


#: A function that says from an array's audio whether the fused reading is the right one. None is no answer.
AskAudio = Callable[[Readings], bool | None]


class ArithmeticJudge:
    """Weighs the evidence on one file. ``witnesses`` are other arrays of it, opened only if they are needed."""

    def __init__(self, witnesses: Iterator[LilcomArray]) -> None:
        self._witnesses = witnesses
        self._tally = 0.0
        self._from_audio: bool | None = None
        self._audio_tries = 0
        #: Whether some array has settled the matter for itself, so that no audio need be loaded.
        self._has_proof = False

    def judge(self, array: LilcomArray, ask_audio: AskAudio | None) -> Arithmetic:
        """Returns the arithmetic that wrote one array of the file, and adds that array's evidence to the tally."""
        leaning = self._tally > 0
        if abs(self._tally) == _SETTLED and would_blow_up(array.head) and array.starts_intact(leaning):
            return Arithmetic(leaning)  # the usual case, in one decoding
        own, difference = _examine(array)
        self._hear(own)
        if math.isinf(own):
            return Arithmetic(own > 0)
        tick = 2.0**array.head.tick_power
        is_worth_asking = TICKS_THAT_MATTER * tick < difference < math.inf and self._audio_tries < MOST_AUDIO_TRIES
        if self._from_audio is None and ask_audio and is_worth_asking and not self._has_proof:
            self._audio_tries += 1
            self._from_audio = ask_audio(Readings(array.sample_start, array.sample(False), array.sample(True), tick))
        if self._from_audio is not None:
            return Arithmetic(self._from_audio)
        while difference and abs(self._tally) < _SETTLED and (witness := next(self._witnesses, None)):
            try:
                self._hear(_examine(witness)[0])
            except Exception:  # reported when the witness's own turn comes
                continue
        matters = difference > tick
        if abs(self._tally) < _CONVINCING:
            return Arithmetic(machine_is_fused(), matters)
        objects_strongly = own == -math.copysign(_LARGEST_VOTE, self._tally)
        return Arithmetic(self._tally > 0, matters and objects_strongly)

    def _hear(self, evidence: float) -> None:
        self._has_proof |= math.isinf(evidence)
        self._tally = _clipped(self._tally + _clipped(evidence, _CONVINCING), _SETTLED)


def would_blow_up(header: StreamHeader) -> bool:
    """Returns whether a stream is sure to blow up in the wrong arithmetic."""
    return _growth(header) > _CERTAIN_GROWTH


def _examine(array: LilcomArray) -> tuple[float, float]:
    """Returns the array's vote, or infinity for a blow-up, and the largest difference between its two readings."""
    plain_is_intact, fused_is_intact = array.starts_intact(fused=False), array.starts_intact(fused=True)
    if plain_is_intact != fused_is_intact:
        return (math.inf if fused_is_intact else -math.inf), math.inf
    if not plain_is_intact:  # the array is damaged, and proves nothing
        return 0.0, math.inf
    plain, fused = (array.sample(each).astype(np.float64) for each in (False, True))
    tick = 2.0**array.head.tick_power
    difference = float(np.abs(plain - fused).max())
    if len(plain) < 2 or not TICKS_THAT_MATTER * tick < difference < math.inf:
        return 0.0, difference
    peaks = np.abs(plain).max(), np.abs(fused).max()
    if max(peaks) > 2 * min(peaks):
        return math.copysign(math.inf, peaks[0] - peaks[1]), difference
    return _clipped(_cost(plain, tick) - _cost(fused, tick), _LARGEST_VOTE), difference


def _clipped(value: float, limit: float) -> float:
    return max(-limit, min(limit, value))


def _growth(header: StreamHeader) -> float:
    """Returns the logarithm of what an error in a chunk's first value has been multiplied by in its last."""
    axes = zip(header.shape, header.coefficients, strict=True)
    steps = [(length - 1, abs(coefficient) / 256) for length, coefficient in axes if coefficient]
    paths = math.lgamma(sum(count for count, _ in steps) + 1) - sum(math.lgamma(count + 1) for count, _ in steps)
    return paths + sum(count * math.log(factor) for count, factor in steps)


def _cost(values: Array, tick: float) -> float:
    """Returns minus the log likelihood, if each column's steps and levels are Gaussian with variances of their own.

    Steps show a sudden error, and levels a slow one. A level lasts about ten frames, and counts a tenth.
    """
    values = values.reshape(len(values), -1)

    def log_of(variances: Array) -> float:
        # The two additions keep a nearly constant column from deciding alone.
        return float(np.log(variances + np.median(variances) / 10 + tick**2).sum())

    steps = np.square(np.diff(values, axis=0)).mean(axis=0)
    levels = values.var(axis=0)
    return len(values) / 2 * (log_of(steps) + 0.1 * log_of(levels))
