"""Warns, once for each writer, about arrays that will not come back as their user expects."""

import functools
import warnings

import numpy as np

from ..codec.layout import Array
from ..errors import ChunkStoreWarning
from ..redaction import redact


class ArrayChecks:
    """Each check warns the first time that it fails."""

    def __init__(self, path: str) -> None:
        self._path = redact(path)
        self._said_not_finite = self._said_axis = False

    def check_time_axis(self, axis: int, shape: list[int]) -> None:
        if not self._said_axis and axis not in (0, -len(shape)):
            self._said_axis = True
            self._warn(
                f"an array of shape {tuple(shape)} has temporal_dim={axis}. Lhotse slices axis 0 whatever that says, "
                "so a truncated cut would load the wrong part. Store it with time on axis 0."
            )

    def check_finite(self, chunk: Array) -> None:
        if not self._said_not_finite and not np.isfinite(chunk).all():
            self._said_not_finite = True
            self._warn(
                "an array has non-finite values (NaN or infinity). They are stored exactly; check the audio "
                "and the extractor."
            )

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._path}: {message}", ChunkStoreWarning, stacklevel=4)


#: A pickled writer is a new object for each recording, so its copies in a process share one set of checks.
checks_for_copies = functools.lru_cache(8)(ArrayChecks)
