"""Which file holds a source array, and whether that file has changed. Opens none of them."""

import functools
import os
import re
from typing import NamedTuple

from .. import storage_types
from ..archive.keys import parse_key
from ..archive.paths import is_remote, local_path

FILE_AN_ARRAY = ("lilcom_files", "lilcom_url", "numpy_files")
CONTAINERS = ("lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_hdf5", "lilcom_chunky", *storage_types.OURS)
KALDI = "kaldiio"
BUILT_IN = (*FILE_AN_ARRAY, *CONTAINERS, KALDI)

_KALDI_PLACE = re.compile(r"(.*?)(?::(\d+))?(\[[\d:,]*\])?", re.DOTALL)


class Located(NamedTuple):
    #: Changes when the array may have. Empty when there is no way to tell.
    stamp: str = ""
    size: int = 0
    #: Whether ``size`` is that of a file which the source's other arrays share.
    shared: bool = False
    file: str = ""
    problem: str = ""
    #: Whether the problem is that no such file exists.
    gone: bool = False
    #: Whether a file that this one links to may have changed, which the stamp does not show.
    changed_behind: bool = False


def canonical_path(storage_type: str, path: str) -> str:
    """One spelling for each source, which also works from a worker's directory."""
    if is_remote(path) or (storage_type == KALDI and path.rstrip().endswith("|")):
        return path
    if storage_type not in BUILT_IN and not os.path.exists(path):
        return path  # another backend's path need not be a file's
    if storage_type == KALDI and path.endswith(".scp"):
        return os.path.abspath(path)  # a link's name decides how Lhotse reads it
    return os.path.realpath(local_path(path))


def kaldi_file(location: str) -> tuple[str, int]:
    """The file and the offset in a Kaldi location such as ``feats.ark:12[0:9]``."""
    match = _KALDI_PLACE.fullmatch(location)
    assert match
    return match[1], int(match[2] or 0)


def file_of(storage_type: str, path: str, key: str) -> str:
    """For a Kaldi script file, pass the location that it gives as the ``path``."""
    if storage_type in FILE_AN_ARRAY:
        return f"{path.rstrip('/')}/{key.removeprefix('/')}"
    return kaldi_file(path)[0] if storage_type == KALDI else path


class Locator:
    """Remembers the last few files, so that a container is not asked about for each of its arrays."""

    def __init__(self) -> None:
        self.look = functools.lru_cache(256)(look_at)

    def locate(self, storage_type: str, path: str, key: str) -> Located:
        ours = parse_key(key) if storage_type in storage_types.OURS else None
        if is_remote(path) or path.rstrip().endswith("|"):
            return Located(key, ours.size) if ours else Located()
        if storage_type not in BUILT_IN:
            files = (self.look(file) for file in (os.path.join(path, key), path) if os.path.isfile(file))
            return next(files, Located())._replace(shared=not os.path.isdir(path))
        found = self.look(file_of(storage_type, path, key))
        if storage_type == KALDI:
            return found._replace(stamp=found.stamp and f"{found.stamp} {path}", shared=True)
        return found._replace(size=ours.size) if ours else found._replace(shared=storage_type in CONTAINERS)


def look_at(file: str) -> Located:
    try:
        status = os.stat(file)
    except OSError as error:
        remedy = "A relative path starts at the working directory; `lhotse-chunkstore relocate` rewrites paths"
        return Located(
            file=file, problem=f"{file}: {error.strerror}. {remedy}", gone=isinstance(error, FileNotFoundError)
        )
    # The change time also catches a rewrite that puts the old modification time back.
    return Located(f"{status.st_size:x} {status.st_mtime_ns:x} {status.st_ctime_ns:x}", status.st_size, file=file)
