"""Tells whether computed features are the stored ones, apart from what storage and dither do to them.

Those two add small errors that average out. A wrong setting gives some bins a *bias*, which is their median error,
or a wide *scatter*, which is their median absolute error. Each bin is judged over its loudest frames: dither and
floors show only in the quiet ones.
"""

import math
from typing import NamedTuple

import numpy as np

from ..codec.layout import Array

#: Left out at each end, because batch extraction pads a cut's audio, which changes the frames there.
_EDGE_FRAMES = 3
#: No median is taken of fewer frames than this.
_FEWEST_COMPARED_FRAMES = 12
#: A shorter cut is not worth loading.
FEWEST_FRAMES = _FEWEST_COMPARED_FRAMES + 2 * _EDGE_FRAMES
#: The share of a bin's frames that count as its loudest.
_LOUDEST_SHARE = 0.5
#: Half of Lhotse's default tick, 2 ** -5. Any features may have been through such a backend, before a migration too.
_USUAL_STORAGE_ERROR = 1 / 64
#: The bias and scatter that a bin may have besides, as shares of its standard deviation. On real speech, Kaldi's
#: compressed matrices and a dither of one 16-bit step stay under them.
_ALLOWED_BIAS = 0.01
_ALLOWED_SCATTER = 0.04
#: The relative error of float32 arithmetic in another order, or of storage as float16.
_ROUNDING = 1e-3
#: By chance, the median of n errors strays by about this many times their scatter, over the root of n.
_STRAY_OF_A_MEDIAN = 2
#: One bin must stray by this many times that to count, since every bin is a chance of a false alarm.
_STRAYS_ALLOWED = 5
#: The scatter that is put down to dither or misalignment, as a multiple of what was measured of them.
_NOISE_MARGIN = 2
#: A message says "higher" or "lower" when the bias makes up more than this share of the scatter.
_MOSTLY_BIAS = 0.7


class NothingToCompare(Exception):
    """The cut is too short or too silent to tell one extractor from another."""


class Difference(NamedTuple):
    """How computed features differ from stored ones. Bias and scatter are medians over the wrong bins."""

    wrong_bins: int
    bins: int
    bias: float
    scatter: float

    def __str__(self) -> str:
        if abs(self.bias) > _MOSTLY_BIAS * self.scatter:
            how = f"{abs(self.bias):.3g} {'higher' if self.bias > 0 else 'lower'} than"
        else:
            how = f"{self.scatter:.3g} away from"
        return f"in {self.wrong_bins} of {self.bins} bins its values are typically {how} the stored ones"


def find_difference(
    stored: Array, computed: Array, computed_again: Array, storage_error: float, aligned: bool
) -> Difference | None:
    """Returns None if the features agree. Raises ``NothingToCompare`` if these cannot show whether they do.

    ``computed_again`` is a second extraction, which differs from ``computed`` by the extractor's dither.
    ``storage_error`` is the most that the backend says it changes a value by.
    Frames that may not be ``aligned`` with the stored ones can differ from them as neighbouring frames do.
    """
    stored, computed, computed_again = _informative_frames(stored, computed, computed_again)
    count = max(_FEWEST_COMPARED_FRAMES, round(len(stored) * _LOUDEST_SHARE))
    loudest = np.argsort(stored + computed, axis=0)[-count:]

    def median_by_bin(values: Array) -> Array:
        return np.asarray(np.median(np.take_along_axis(values, loudest, axis=0), axis=0))

    errors = computed - stored
    bias = median_by_bin(errors)
    scatter = median_by_bin(np.abs(errors))

    # What each bin may be off by, with the right extractor.
    half_tick = max(storage_error, _USUAL_STORAGE_ERROR, _half_tick_shown_by(errors))
    from_storage = half_tick + _ROUNDING * median_by_bin(np.abs(stored))
    noise = median_by_bin(np.abs(computed_again - computed))
    if not aligned:  # the grids are at most half a frame apart
        noise += median_by_bin(np.abs(np.diff(stored, axis=0, prepend=stored[:1]))) / 2
    chance = _STRAYS_ALLOWED * _STRAY_OF_A_MEDIAN * scatter / math.sqrt(count)
    noise_margin = _NOISE_MARGIN + _STRAYS_ALLOWED * _STRAY_OF_A_MEDIAN / math.sqrt(count)
    deviation = stored.std(axis=0)

    biased = np.abs(bias) > from_storage + _ALLOWED_BIAS * deviation + chance
    scattered = scatter > from_storage + _ALLOWED_SCATTER * deviation + noise * noise_margin
    # A small bias that all bins share, as another window gives, is clear long before it is in any one of them.
    all_biased = abs(np.median(bias)) > np.median(from_storage + chance / _STRAYS_ALLOWED)
    wrong = biased | scattered | all_biased
    if not wrong.any():
        return None
    return Difference(int(wrong.sum()), len(wrong), float(np.median(bias[wrong])), float(np.median(scatter[wrong])))


def _informative_frames(stored: Array, computed: Array, computed_again: Array) -> tuple[Array, Array, Array]:
    """The three arrays in float64, without the frames at the edges, of digital silence, or with values not finite."""
    inner = slice(_EDGE_FRAMES, -_EDGE_FRAMES)
    stored, computed, computed_again = (each[inner].astype(np.float64) for each in (stored, computed, computed_again))
    # Digital silence gives the same floor under most settings, in one frame after another.
    changing = np.diff(computed, axis=0, prepend=computed[-1:]).any(axis=1)
    finite = np.isfinite(stored + computed).all(axis=1)
    kept = changing & finite
    if kept.sum() < _FEWEST_COMPARED_FRAMES:
        raise NothingToCompare
    return stored[kept], computed[kept], computed_again[kept]


def _half_tick_shown_by(errors: Array) -> float:
    """For a backend that does not give its tick. Returns 0 unless the errors look like lilcom's.

    Those are spread evenly between minus and plus half a tick, which is a power of two.
    """
    largest = 0.98 * float(np.abs(errors).max())  # an error just over a power of two does not mean the next one
    half_tick = 2.0 ** math.ceil(math.log2(max(largest, _USUAL_STORAGE_ERROR)))
    # An even spread has a mean of 0 and a median size of half its bound. Each may be off by a tenth of the bound.
    centred = abs(errors.mean()) < 0.1 * half_tick
    even = centred and 0.4 * half_tick < np.median(np.abs(errors)) < 0.6 * half_tick
    return half_tick if even and half_tick <= 1 else 0.0  # larger errors are never put down to storage
