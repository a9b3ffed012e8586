"""The table of backends that ``export`` writes."""

import os
import re
from typing import NamedTuple

from ..backends import chunky, kaldi
from ..backends.files import INTO_A_TAR
from ..errors import ExportError
from ..storage.locations import locate
from . import files

#: Kaldi takes a bracket for a range of rows, and its script files have a path on each line.
_NOT_IN_KALDI = re.compile(r"[\[\]\x00-\x1f\x7f\ud800-\udfff]")
#: A relative path that starts otherwise can pass for a command, a URL or one of Kaldi's specifiers.
_PLAIN_START = re.compile(r"/|[\w.][^:/]*(/|$)")


class Target(NamedTuple):
    storage_type: str
    output: type[files.Output]
    #: The backend for arrays that this one cannot hold. None if it holds any numbers.
    stand_in: str | None = None
    is_lilcom: bool = False
    #: The rows in a lilcom stream. None if an array is one stream.
    chunk_rows: int | None = None

    def readable_spelling(self, folder: str) -> str:
        """Returns the folder as Lhotse's readers and Kaldi take it. Raises if they could not read from it."""
        path = locate(folder).mounted_path
        if not path:
            return folder  # which the runner refuses
        found = _NOT_IN_KALDI.search(path) if self.storage_type == kaldi.STORAGE_TYPE else None
        if found := found or INTO_A_TAR.search(f"{path}/"):
            raise ExportError(f"{folder!r}: an export could not be read from a path with {found[0]!r}. Name another.")
        return path if _PLAIN_START.match(path) else os.path.join(os.curdir, path)


TARGETS = {
    target.storage_type: target
    for target in (
        Target("lilcom_chunky", files.LilcomChunky, "numpy_files", True, chunky.CHUNK_ROWS),
        Target("lilcom_files", files.LilcomFiles, "numpy_files", True),
        Target("lilcom_url", files.LilcomFiles, "numpy_files", True),
        Target("lilcom_hdf5", files.LilcomHdf5, "numpy_hdf5", True),
        Target("chunked_lilcom_hdf5", files.ChunkedLilcomHdf5, "numpy_hdf5", True, files.HDF5_CHUNK_ROWS),
        Target("numpy_files", files.NumpyFiles),
        Target("numpy_hdf5", files.NumpyHdf5),
        Target(kaldi.STORAGE_TYPE, files.KaldiArk, "numpy_files"),
    )
}
