"""Warns, once a writer, about values that lossy storage suits badly."""

import functools
import warnings

import numpy as np

from ..codec.layout import Array
from ..codec.precision import is_coarse, spread
from ..errors import ChunkStoreWarning


class Advisor:
    def __init__(self, path: str, tick_power: int) -> None:
        self._path, self._tick_power = path, tick_power
        self._said_coarse = self._said_not_finite = False

    def check_spread(self, array: Array) -> None:
        if not self._said_coarse and is_coarse(array, self._tick_power):
            self._said_coarse = True
            self._warn(
                f"tick_power={self._tick_power} is coarse for an array whose values span only "
                f"{spread(array):.3g}: each may be off by {2.0**self._tick_power / 2:.3g}. Lower "
                "tick_power, or use chunkstore_lossless."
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


#: A pickled writer is a new object for each recording, so its copies in a process share one advisor.
advisor_for_copies = functools.lru_cache(8)(Advisor)
