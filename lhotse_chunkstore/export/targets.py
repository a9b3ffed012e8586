"""The table of backends that ``export`` writes."""

from typing import NamedTuple

from ..foreign import chunky, kaldi
from . import files


class Target(NamedTuple):
    storage_type: str
    output: type[files.Output]
    #: The backend for arrays that this one cannot hold. None if it holds any numbers.
    stand_in: str | None = None
    is_lilcom: bool = False
    #: The rows in a lilcom stream. None if an array is one stream.
    chunk_rows: int | None = None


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
