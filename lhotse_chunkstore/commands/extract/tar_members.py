"""Finds the members of tar files, such as Shar's, without listing a file again for each of them as Lhotse does."""

import functools
import os
import tarfile
import threading
from typing import IO

from .scratch import blocks_between, scratch_file

#: The tar files whose lists a process keeps, since a shard lasts for several tasks.
_MOST_LISTS = 2
#: The most bytes of a member that is copied. A tar file has few that are larger, so Lhotse soon lists those.
_LARGEST = 1 << 25
#: It is held while a file is listed, so that other threads wait for the list and make none of their own.
_LISTING = threading.Lock()


def copy_of_member(path: str, member: str) -> IO[bytes] | None:
    """Returns a temporary copy of a member, or None unless it is a small regular file. Raises for a compressed tar."""
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        with _LISTING:
            places = _places_in(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return scratch_file(blocks_between(file.fileno(), *places[member])) if member in places else None


@functools.lru_cache(_MOST_LISTS)
def _places_in(path: str, stamp: tuple[int, ...]) -> dict[str, tuple[int, int]]:
    """Returns where each small regular member's bytes start and stop. Of two with one name, the later counts."""
    with tarfile.open(path, "r:") as tar:
        members = {each.name: each for each in tar}
    regular = (each for each in members.values() if each.isreg() and not each.issparse() and each.size <= _LARGEST)
    return {each.name: (each.offset_data, each.offset_data + each.size) for each in regular}
