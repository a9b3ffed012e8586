"""Is this array damaged? ``verify``, the loader, the repair, ``migrate`` and ``export`` all ask here.

An array is damaged if reading it fails, which for ours covers the checksums: ``failure_of`` says how. It is also
damaged if it reads, and is not what its manifest declares: ``check`` says how.
"""

import math
from typing import NamedTuple

from ..failures import Failure, Problem
from ..manifests.timing import MOST_FRAMES_MENDED


class Declared(NamedTuple):
    """What a manifest says of an array."""

    #: Its shape, or None if the manifest gives none that could be one.
    shape: tuple[int, ...] | None
    #: The type of features. None for a custom array.
    type: str | None = None
    #: A magnitude that every value must be finite and under. None allows any value.
    largest: float | None = None
    #: The frames that the cut loads. They start below 0 if it starts before its features.
    frames: range | None = None


class Contents(NamedTuple):
    """What reading an array has shown."""

    shape: tuple[int, ...]
    #: The largest magnitude among the values that were read, with infinity for NaN.
    peak: float = 0.0
    #: The axis along which Lhotse's reader takes a window of it.
    time_axis: int = 0


def check(declared: Declared, contents: Contents) -> Problem | None:
    """Returns what is wrong with an array that reads, if anything is."""
    shape, frames = contents.shape, declared.frames
    if declared.shape not in (None, shape) and not _is_mended_to_fit(declared, shape):
        text = f"the manifest declares shape {declared.shape}, and the array has shape {shape}"
        return Problem(Failure.MISMATCHED, f"{text}. Mend the line, or extract the cut again")
    if frames and shape:
        stored = shape[0] if len(shape) == 2 else (declared.shape or shape)[0]
        if not 0 <= frames.start < stored or frames.stop > stored + MOST_FRAMES_MENDED:
            text = f"the cut lies outside its features: it needs frames {frames.start} to {frames.stop} of {stored}"
            return Problem(Failure.MISMATCHED, f"{text}. Mend its start or its duration, or extract the cut again")
    if declared.largest is not None and not contents.peak < declared.largest:
        return Problem(Failure.CORRUPT, f"it has {describe_peak(contents.peak, declared.type)}. Extract the cut again")
    return None


def check_times(declared: Declared) -> Problem | None:
    """Returns what the manifest alone shows to be wrong: a cut that lies outside its features."""
    return check(declared, Contents(declared.shape)) if declared.shape else None


def missing_axis(axis: int, shape: tuple[int, ...]) -> Problem:
    """Returns what is wrong with an array that lacks the axis on which its manifest has time."""
    text = f"the manifest has time on axis {axis}, and the array has shape {shape}"
    return Problem(Failure.MISMATCHED, f"{text}. Mend the line, or extract the cut again")


def describe_peak(peak: float, type_name: str | None) -> str:
    """Describes values that features of a type cannot have, for a message."""
    values = "NaN or infinite values" if peak == math.inf else f"values that have blown up to {peak:.3g}"
    return f"{values}, which {type_name} features cannot have"


def _is_mended_to_fit(declared: Declared, shape: tuple[int, ...]) -> bool:
    """Returns whether Lhotse loads it all the same: one frame off, or with a third axis of channels."""
    if declared.type is None or declared.shape is None or len(shape) not in (2, 3):
        return False
    frames, width = declared.shape
    return any(abs(rows - frames) <= MOST_FRAMES_MENDED and cols == width for rows, cols in (shape[:2], shape[-2:]))
