"""Tells whether computed features are the stored ones. The proof of an extractor and the reuse of arrays both ask.

They are if, in every bin, their mean distance is within what storage adds. An extractor that gives other values each
time, as with dither, is allowed that much more. Tokens have no distance, so for integers it is the share that differ.
"""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..codec.layout import Array
from ..plurals import counted

#: The frames that are left out at each end, because batch extraction pads a cut's audio, which changes them.
_EDGE_FRAMES = 3
#: The relative error of float32 arithmetic in another order, or of storage as float16.
_ROUNDING = 1e-3
#: The same for a neural model, whose products a GPU takes in ten bits, as a share of its values' root mean square.
_MODEL_ROUNDING = 0.01
#: The distance that is put down to dither, as a multiple of that between two extractions.
_NOISE_MARGIN = 2
#: The most that dither moves the mean of all values in n frames, as a multiple of its distance over the root of n.
_NOISE_IN_A_MEAN = 4
#: The share of a bin's integers that may differ. Rounding on another processor can tip a choice between two tokens.
_TIPPED_SHARE = 0.05
#: The share of a difference's size that must have one sign for a message to say "higher" or "lower".
_MOSTLY_ONE_SIGN = 0.7


class Comparison(NamedTuple):
    """The result of comparing computed features with stored ones."""

    #: The number of frames that could have shown a difference. Digital silence gives the same floor under most
    #: settings.
    frames: int
    #: The words that tell a user how the computed features differ, or None if they agree.
    difference: str | None = None


def compare(
    stored: Array, compute: Callable[[], Array], storage_error: float | Array, aligned: bool = True
) -> Comparison:
    """Compares stored features with those that ``compute`` gives, which it may call twice.

    ``storage_error`` is the most that storage has moved a value by, for all bins or for each. Frames that may not be
    ``aligned`` with the stored ones can differ from them as neighbouring frames do.
    """
    with undisturbed_randomness():
        computed = compute()
        if computed.shape != stored.shape:
            return Comparison(len(stored), f"it gives shape {computed.shape} for {stored.shape}")
        if stored.dtype.kind in "biu":
            return _compare_integers(inner_frames(stored), inner_frames(computed), compute)
        stored = inner_frames(stored).astype(np.float64)
        computed = inner_frames(computed).astype(np.float64)
        is_finite = np.isfinite(computed).all(axis=1)
        if not np.array_equal(is_finite, np.isfinite(stored).all(axis=1)):
            return Comparison(len(stored), "its values are not finite where the stored ones are, or the reverse")
        changing = is_finite & (computed != np.roll(computed, 1, axis=0)).any(axis=1)
        used = changing if changing.any() else is_finite
        if not used.any():
            return Comparison(0)
        stored, computed = stored[used], computed[used]
        frames = int(changing.sum())

        errors = computed - stored
        sizes = np.abs(stored).mean(axis=0)
        distances = np.abs(errors).mean(axis=0)
        allowed = storage_error + _ROUNDING * np.maximum(sizes, np.median(sizes))
        if (distances <= allowed).all():
            return Comparison(frames)
        # Only now is a second extraction worth its cost.
        noise = np.abs(inner_frames(compute())[used] - computed).mean(axis=0)
    if not aligned:  # the grids are at most half a frame apart
        noise += np.abs(np.diff(stored, axis=0, prepend=stored[:1])).mean(axis=0) / 2
    wrong = distances > allowed + _NOISE_MARGIN * noise.max()
    allowed_bias = allowed.mean() + _NOISE_IN_A_MEAN * noise.mean() / math.sqrt(len(errors))
    if abs(errors.mean()) > allowed_bias:
        wrong[:] = True
    if not wrong.any():
        return Comparison(frames)
    return Comparison(frames, _describe(errors[:, wrong], len(wrong)))


def model_rounding(values: Array) -> float:
    """Returns how far a neural model's values may move with its batch or its processor."""
    finite = values[np.isfinite(values)].astype(np.float64) if values.dtype.kind == "f" else np.zeros(0)
    return _MODEL_ROUNDING * float(np.linalg.norm(finite)) / math.sqrt(max(1, finite.size))


def inner_frames(values: Array) -> Array:
    """Returns the frames that ``compare`` looks at: all but the edges, or all of an array that has no more."""
    return values[_EDGE_FRAMES:-_EDGE_FRAMES] if len(values) > 2 * _EDGE_FRAMES else values


def edge_frames(values: Array) -> Array:
    """Returns the frames that ``compare`` leaves out of a longer array. They are few enough for it to take them all."""
    return np.concatenate([values[:_EDGE_FRAMES], values[-_EDGE_FRAMES:]])


@contextlib.contextmanager
def undisturbed_randomness() -> Iterator[None]:
    """Restores the generators of ``random``, NumPy and torch.

    It goes around work that the user did not ask for, such as an extraction with dither, so that a seeded run repeats.
    """
    pythons, numpys, torchs = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        torch.set_rng_state(torchs)


def _compare_integers(stored: Array, computed: Array, compute: Callable[[], Array]) -> Comparison:
    """Does the work of ``compare`` for the inner frames of integers."""
    frames = int((computed != np.roll(computed, 1, axis=0)).any(axis=1).sum())
    share = (computed != stored).mean(axis=0).max()
    if share > _TIPPED_SHARE:
        noise = (inner_frames(compute()) != computed).mean(axis=0).max()
        if share > _TIPPED_SHARE + _NOISE_MARGIN * noise:
            return Comparison(frames, f"{(computed != stored).mean():.0%} of its integers are not the stored ones")
    return Comparison(frames)


def _describe(errors: Array, bins: int) -> str:
    """Describes the ``errors`` of the bins that differ, out of so many ``bins``."""
    bias = float(np.median(errors.mean(axis=0)))
    distance = float(np.median(np.abs(errors).mean(axis=0)))
    if abs(bias) > _MOSTLY_ONE_SIGN * distance:
        how = f"{abs(bias):.3g} {'higher' if bias > 0 else 'lower'} than"
    else:
        how = f"{distance:.3g} away from"
    return f"in {errors.shape[1]} of {counted(bins, 'bin[s]')} its values are typically {how} the stored ones"
