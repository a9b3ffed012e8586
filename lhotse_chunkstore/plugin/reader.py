"""Lhotse's reader."""

import os

from lhotse.features.io import FeaturesReader

from .. import storage_types
from ..archive.reader import read_array
from ..codec.layout import Array
from ..storage.locations import StrPath, path_to_read


def first_row(left_offset_frames: int) -> int:
    """Lhotse's rounding gives -1 at the start of a cut, and does not mean the last frame by it."""
    return 0 if left_offset_frames == -1 else left_offset_frames


class ChunkStoreReader(FeaturesReader):
    """Reads all three storage types. Lhotse makes one for every load, so it holds only the path."""

    name = storage_types.LILCOM

    def __init__(self, storage_path: StrPath, *args: object, **kwargs: object) -> None:
        self.storage_path = os.fspath(storage_path)

    def read(self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None) -> Array:
        """Returns ``array[left_offset_frames:right_offset_frames]``, as a new writable array."""
        return read_array(path_to_read(self.storage_path), key, first_row(left_offset_frames), right_offset_frames)


class LosslessChunkStoreReader(ChunkStoreReader):
    name = storage_types.LOSSLESS


class RiceChunkStoreReader(ChunkStoreReader):
    name = storage_types.RICE
