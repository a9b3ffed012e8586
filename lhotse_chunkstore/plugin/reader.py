"""The readers that Lhotse loads features through, one under the name of each storage type."""

import os

import numpy as np
from lhotse.features.io import FeaturesReader

from .. import storage_types
from ..archive.reader import read_array
from ..codec.layout import Array
from ..storage.locations import StrPath, path_to_read
from .lhotse_arrays import TemporalArray, manifest_being_loaded
from .lhotse_internals import first_row


class ChunkStoreReader(FeaturesReader):
    """Lhotse's reader for an archive, in any of the three storage types.

    Lhotse makes one for every load, so it holds only the path.
    """

    name = storage_types.LILCOM

    def __init__(self, storage_path: StrPath, *args: object, **kwargs: object) -> None:
        self.storage_path = os.fspath(storage_path)

    def read(self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None) -> Array:
        """Returns ``array[left_offset_frames:right_offset_frames]``, along the time axis, as a new writable array.

        When a ``TemporalArray`` loads itself, that is its ``temporal_dim``. A record that was stored with another time
        axis, as by ``write``, is then read whole.
        """
        path, window = path_to_read(self.storage_path), slice(first_row(left_offset_frames), right_offset_frames)
        values = read_array(path, key, window.start, window.stop)
        manifest = manifest_being_loaded()
        if manifest is None or values.shape == _shape_of(window, manifest):
            return values
        whole = read_array(path, key)
        return np.take(whole, range(whole.shape[manifest.temporal_dim])[window], manifest.temporal_dim)


class LosslessChunkStoreReader(ChunkStoreReader):
    """The same reader, registered under the lossless storage type."""

    name = storage_types.LOSSLESS


class RiceChunkStoreReader(ChunkStoreReader):
    """The same reader, registered under the Rice storage type."""

    name = storage_types.RICE


def _shape_of(window: slice, manifest: TemporalArray) -> tuple[int, ...]:
    """Returns the shape that a window along the manifest's time axis has."""
    shape = list(manifest.array.shape)
    shape[manifest.temporal_dim] = len(range(shape[manifest.temporal_dim])[window])
    return tuple(shape)
