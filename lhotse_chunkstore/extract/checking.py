"""Says whether a cut's stored features can stay: it asks what ``verify`` asks, and what the fallback does."""

import functools

import numpy as np

from .. import storage_types
from ..archive.listing import record_at
from ..archive.reading import checked_key, is_sound
from ..dataset.backends import decode, fetch, start_read
from ..dataset.reading import NOTHING_STORED, FailedRead
from ..dataset.staleness import is_stale
from ..errors import forget_traceback
from ..manifests.reading import Item
from ..manifests.references import Reference
from ..storage.locations import PathSource
from ..storage.path_map import path_to_read
from .targets import Target, to_lhotse


class FeatureChecker:
    """Keep it for one task. It remembers the last few arrays, which neighbouring cuts may share."""

    def __init__(self) -> None:
        self._sound_shape = functools.lru_cache(16)(_sound_shape)

    def is_usable(self, stored: Item) -> bool:
        """Takes what ``Target.stored`` gives. Raises what says nothing against the data, such as a missing reader."""
        try:
            cut = to_lhotse({name: value for name, value in stored.items() if name != "recording"})
            out = np.empty((cut.num_frames, cut.num_features), np.float32)
        except (TypeError, ValueError, KeyError, ArithmeticError):  # the features manifest is malformed
            return False
        features = cut.features
        if features.storage_type in NOTHING_STORED or is_stale(features, Target(stored).transforms):
            return False
        read = start_read(cut, out)
        fetch([read])
        decode([read])
        try:
            read.finish()
        except FailedRead as failure:
            forget_traceback(failure)
            return False
        if features.storage_type not in storage_types.OURS:
            return True
        shape = self._sound_shape(path_to_read(features.storage_path), features.storage_key)
        return shape is not None and Reference(stored["features"], stored["features"]).fits(shape)


def _sound_shape(path: str, key: str) -> tuple[int, ...] | None:
    """None if any part of the array is damaged, even one that the cut does not use."""
    return record_at(path, key).shape if is_sound(PathSource(path), checked_key(path, key)) else None
