"""The table of formats. Our own archives are in it, so that a job can take an array from any backend."""

from .. import storage_types
from ..archive.format import parse_key
from ..archive.reader import StoredArray, checked_key, open_bounded
from ..manifests.shar import STORAGE_TYPE
from ..storage.locations import FileByPath
from . import kaldi
from .base import Format, is_lookable
from .chunky import LilcomChunky
from .files import FileState, LookAt, OpenFile
from .hdf5 import ChunkedLilcomHdf5, LilcomHdf5, NumpyHdf5
from .registered import Registered
from .shar import SharMembers
from .single_files import LilcomFiles, NumpyFiles


class ChunkStore(Format):
    def open(self, path: str, key: str, open_file: OpenFile) -> StoredArray:
        return open_bounded(FileByPath(path), checked_key(path, key))

    def chunk_rows(self, path: str, key: str, open_file: OpenFile) -> int:
        """Any rows of a lossless record can be encoded again, exactly."""
        layout = StoredArray(FileByPath(path), checked_key(path, key)).layout
        return layout.chunk_rows if layout.codec.lossy else 1

    def state(self, path: str, key: str, look_at: LookAt) -> FileState:
        """A key gives its record's size. It also holds a hash, so it can be the stamp where the file gives none."""
        state = super().state(path, key, look_at)
        parsed = parse_key(key)
        if parsed is None:
            return state
        return state._replace(stamp=state.stamp if is_lookable(path) else key, size=parsed.size, shared=False)


BUILT_IN: dict[str, Format] = {
    "lilcom_chunky": LilcomChunky(),
    "lilcom_files": LilcomFiles(),
    "lilcom_url": LilcomFiles(),
    "numpy_files": NumpyFiles(),
    "lilcom_hdf5": LilcomHdf5(),
    "chunked_lilcom_hdf5": ChunkedLilcomHdf5(),
    "numpy_hdf5": NumpyHdf5(),
    kaldi.STORAGE_TYPE: kaldi.Kaldi(),
    STORAGE_TYPE: SharMembers(),
    **dict.fromkeys(storage_types.OURS, ChunkStore()),
}


def format_for(storage_type: str) -> Format:
    return BUILT_IN.get(storage_type) or Registered(storage_type)
