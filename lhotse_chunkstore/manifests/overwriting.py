"""May this file be replaced? Only if it is empty, would be the same, or is what this job wrote from this input."""

import contextlib
import filecmp
import os
import sys
from collections.abc import Callable, Iterable

import xxhash

from ..errors import ManifestError
from .digests import digest
from .formats import format_of
from .reading import Entry, read_manifest

#: The extended attribute in which a file says which job wrote it. Without one, as on some filesystems, it cannot tell.
_ORIGIN = "user.chunkstore.origin"


class OutputGuard:
    """Watches over one file that a command writes.

    ``origin`` is plain data that names the job and its input, or None if nothing may be replaced on those grounds.
    ``is_in_journal`` is given the digest of the file that is there, and says whether the job's journal knows of it.
    """

    def __init__(
        self, path: str, origin: object, overwrite: bool, is_in_journal: Callable[[str], bool] = lambda content: False
    ) -> None:
        self.path = path
        #: The digest of the new file, once it has been accepted.
        self.content = ""
        self._origin, self._overwrite, self._is_in_journal = origin, overwrite, is_in_journal

    def check_before(self, could_be_the_same: Callable[[], bool]) -> None:
        """Call it before the work, so that a slip is not found only days later."""
        with contextlib.suppress(ManifestError):  # what cannot be read is not what would be written
            if self._is_free() or (os.path.isfile(self.path) and could_be_the_same()):
                return
        raise self._refusal()

    def accept(self, new_file: str) -> None:
        """Raises unless the finished ``new_file`` may take the name. Otherwise it notes its origin on it."""
        if not (self._is_free() or (os.path.isfile(self.path) and filecmp.cmp(new_file, self.path, shallow=False))):
            raise self._refusal()
        self.content = _digest_of(new_file)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.setxattr(new_file, _ORIGIN, self._signature(self.content))

    def _is_free(self) -> bool:
        """Whether it can be replaced by anything."""
        if self._overwrite or not os.path.exists(self.path):
            return True
        if not os.path.isfile(self.path):
            return False
        with contextlib.suppress(ManifestError, OSError):
            if _is_empty(self.path):
                return True
        with contextlib.suppress(OSError):
            if self._origin is not None:
                content = _digest_of(self.path)
                if self._is_in_journal(content):
                    return True
                return sys.platform == "linux" and os.getxattr(self.path, _ORIGIN) == self._signature(content)
        return False

    def _signature(self, content: str) -> bytes:
        return digest([self._origin, content]).encode()

    def _refusal(self) -> ManifestError:
        return ManifestError(
            f"{self.path}: it exists, and is neither what this command would write nor what it wrote earlier from this "
            "input. Check the order of the arguments. Choose another name, or give --overwrite to replace it."
        )


def could_come_from(
    output: str, source: Iterable[Entry], may_lack_some: bool, could_become: Callable[[Entry, Entry], bool]
) -> bool:
    """Whether the manifest has the ids of ``source`` in their order, each in an entry that its own could become."""
    remaining = iter(source)
    for new in read_manifest(output):
        for old in remaining:
            if old.label == new.label and could_become(old, new):
                break
            if not may_lack_some:
                return False
        else:
            return False
    return may_lack_some or next(remaining, None) is None


def _is_empty(path: str) -> bool:
    return not os.path.getsize(path) or (format_of(path) is not None and next(read_manifest(path), None) is None)


def _digest_of(path: str) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()
