"""The table of backends, and the way from a manifest's reference to its backend and its file."""

import functools
import sys

from .. import storage_types
from ..failures import Problem
from ..manifests.references import Address
from .base import Backend
from .chunkstore import ChunkStore
from .chunky import LilcomChunky
from .file_state import FileState, look_at
from .hdf5 import ChunkedLilcomHdf5, LilcomHdf5, NumpyHdf5
from .kaldi import Kaldi
from .registered import Registered, is_users
from .shar import SharMembers
from .single_files import LilcomFiles, NumpyFiles

#: The class for each storage type. Any other type is read through the reader that is registered with Lhotse.
BACKENDS: dict[str, type[Backend]] = {
    storage_types.LILCOM: ChunkStore,
    storage_types.LOSSLESS: ChunkStore,
    storage_types.RICE: ChunkStore,
    "lilcom_chunky": LilcomChunky,
    "lilcom_files": LilcomFiles,
    "lilcom_url": LilcomFiles,
    "lilcom_hdf5": LilcomHdf5,
    "chunked_lilcom_hdf5": ChunkedLilcomHdf5,
    "numpy_files": NumpyFiles,
    "numpy_hdf5": NumpyHdf5,
    "kaldiio": Kaldi,
    storage_types.SHAR_MEMBER: SharMembers,
}


def backend_for(storage_type: str) -> Backend:
    """Returns this process's backend for a storage type.

    A reader that a user has registered under one of Lhotse's names takes that name here too, as it does in Lhotse.
    """
    return _shared_backend(storage_type, _users_reader(storage_type))


def exportable_types() -> list[str]:
    """Returns the storage types that ``export`` can write."""
    return [storage_type for storage_type, backend in BACKENDS.items() if backend.output]


def _users_reader(storage_type: str) -> type | None:
    """Returns the reader that a user has registered for the type. Until Lhotse is imported there can be none."""
    get_reader = getattr(sys.modules.get("lhotse.features.io"), "get_reader", None)
    if get_reader is None:
        return None
    reader: type | None = get_reader(storage_type)
    return reader if reader and is_users(reader) else None


def _new_backend(storage_type: str, users_reader: type | None) -> Backend:
    backend_class = BACKENDS.get(storage_type)
    if backend_class is None:
        return Registered(storage_type, users_reader)
    if backend_class.is_lhotses and users_reader:
        return Registered(storage_type, users_reader, replaces=backend_class(storage_type))
    return backend_class(storage_type)


_shared_backend = functools.lru_cache(64)(_new_backend)


class Finder:
    """Follows many references to their files, for one run of a command, without opening an array.

    It remembers its last few answers, since a manifest's neighbours share their files. It has backends of its own, so
    that what they keep, such as the index of a Kaldi script, goes when the run ends.
    """

    def __init__(self) -> None:
        self.backend = functools.lru_cache(64)(lambda name: _new_backend(name, _users_reader(name)))
        self._look_at = functools.lru_cache(256)(look_at)
        backend = self.backend
        self._canonical_path = functools.lru_cache(1024)(lambda name, path: backend(name).canonical_path(path))

    def canonical(self, address: Address) -> Address:
        """Returns the one spelling of an array's address."""
        storage_type, path, key = address
        return Address(storage_type, self._canonical_path(storage_type, path), key)

    def state(self, address: Address) -> FileState:
        """Returns the state of the array's file. It raises if nothing can read the storage type."""
        backend = self.backend(address.storage_type)
        backend.check_registered()
        return backend.state(address.path, address.key, self._look_at)

    def look_for(self, address: Address) -> Problem | None:
        """Returns why an array is not at the path that it was moved to, if it is not."""
        return self.backend(address.storage_type).look_for(address.path, address.key, self._look_at)

    def location(self, address: Address) -> Address:
        """Returns the address that a script file gives for the key, as it is spelt there, and any other as it is."""
        try:
            path = self.backend(address.storage_type).location(address.path, address.key, self._look_at)
        except (OSError, KeyError):  # which ``state`` reports
            return address
        return address if path is address.path else address._replace(path=path)

    def path_to_open(self, address: Address) -> str:
        """Returns the path at which a worker opens the array, given its canonical address."""
        location = self.location(address)
        return address.path if location is address else self.canonical(location).path
