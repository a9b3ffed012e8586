"""Tells whether computed features are the stored ones, apart from what storage and dither do to them.

Those two add small errors that average out. A wrong setting shifts some bins, or scatters them widely. So each bin
is judged by its median errors, over its loudest frames: dither and floors show only in the quiet ones.
"""

import math

import numpy as np

from ..codec.layout import Array

#: Batch extraction pads a cut's audio, which changes the frames at its ends.
_EDGE_FRAMES = 3
FEWEST_FRAMES = 12 + 2 * _EDGE_FRAMES
_LOUDEST_SHARE = 0.5
#: Any features may have been through a backend at Lhotse's default tick, before a migration too.
_USUAL_ERROR = 1 / 64
#: What a bin may be shifted and scattered by besides, as shares of its standard deviation. On real speech, Kaldi's
#: compressed matrices and a dither of one 16-bit step stay under them.
_SHIFT, _SCATTER = 0.01, 0.04
#: Float32 arithmetic in another order, or storage as float16.
_ROUNDING = 1e-3


class NothingToCompare(Exception):
    """The cut is too short or too silent to tell one extractor from another."""


def difference(stored: Array, computed: Array, again: Array, stored_error: float, aligned: bool) -> str | None:
    """Says how the features differ, if they do.

    ``again`` is a second extraction, which differs from ``computed`` by the extractor's dither.
    ``stored_error`` is the most that the backend says it changes a value by.
    Frames that may not be ``aligned`` with the stored ones can differ from them as neighbouring frames do.
    """
    inner = slice(_EDGE_FRAMES, -_EDGE_FRAMES)
    stored, computed, again = (each[inner].astype(np.float64) for each in (stored, computed, again))
    # Digital silence gives the same floor under most settings.
    telling = np.diff(computed, axis=0, prepend=computed[-1:]).any(axis=1) & np.isfinite(stored + computed).all(axis=1)
    if telling.sum() < FEWEST_FRAMES - 2 * _EDGE_FRAMES:
        raise NothingToCompare
    stored, computed, again = stored[telling], computed[telling], again[telling]

    errors = computed - stored
    count = max(FEWEST_FRAMES - 2 * _EDGE_FRAMES, round(len(stored) * _LOUDEST_SHARE))
    loudest = np.argsort(stored + computed, axis=0)[-count:]

    def median(values: Array) -> Array:
        return np.asarray(np.median(np.take_along_axis(values, loudest, axis=0), axis=0))

    shift, scatter, deviation = median(errors), median(np.abs(errors)), stored.std(axis=0)
    allowed = max(stored_error, _USUAL_ERROR, _half_tick_shown_by(errors)) + _ROUNDING * median(np.abs(stored))
    noise = median(np.abs(again - computed))
    if not aligned:
        noise += median(np.abs(np.diff(stored, axis=0, prepend=stored[:1]))) / 2
    # The median of ``count`` errors strays by about twice their own median over its root.
    chance = 5 * 2 * scatter / math.sqrt(count)
    shifted = np.abs(shift) > allowed + _SHIFT * deviation + chance
    scattered = scatter > allowed + _SCATTER * deviation + noise * (2 + 10 / math.sqrt(count))
    # A small shift that all bins share, as another window gives, is clear long before it is in any one of them.
    all_shifted = abs(np.median(shift)) > np.median(allowed + chance / 5)
    wrong = shifted | scattered | all_shifted
    return _described(shift[wrong], scatter[wrong], len(wrong)) if wrong.any() else None


def _half_tick_shown_by(errors: Array) -> float:
    """For a backend that does not give its tick. Lilcom's errors are spread evenly within a power of two."""
    half = 2.0 ** math.ceil(math.log2(max(0.98 * float(np.abs(errors).max()), _USUAL_ERROR)))
    even = abs(errors.mean()) < 0.1 * half and 0.4 * half < np.median(np.abs(errors)) < 0.6 * half
    return half if even and half <= 1 else 0.0


def _described(shifts: Array, scatters: Array, width: int) -> str:
    shift, scatter = float(np.median(shifts)), float(np.median(scatters))
    if abs(shift) > 0.7 * scatter:
        how = f"{abs(shift):.3g} {'higher' if shift > 0 else 'lower'} than"
    else:
        how = f"{scatter:.3g} away from"
    return f"in {len(shifts)} of {width} bins its values are typically {how} the stored ones"
