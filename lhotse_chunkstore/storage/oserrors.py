"""Restates a failure of the system as an error that names the file and the remedy."""

import errno
import os

from ..errors import ArchiveIOError, MissingArchiveError

PATH_MAP_VARIABLE = "LHOTSE_CHUNKSTORE_PATH_MAP"
_FULL = "Free some space, and run the job again."
_REMEDIES = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EACCES: "Check its permissions, and those of its folders.",
    errno.EISDIR: "Name a file, not a folder.",
    errno.EMFILE: "Raise `ulimit -n`, or find what else in the process holds files open.",
}


def restate(error: Exception, action: str, path: str) -> ArchiveIOError:
    """``action`` completes "cannot ...", as in "read at byte 16"."""
    if isinstance(error, ArchiveIOError):
        return error
    number = getattr(error, "errno", None)
    if isinstance(error, FileNotFoundError):
        path_map = f" {PATH_MAP_VARIABLE} is set, so check that too." if os.environ.get(PATH_MAP_VARIABLE) else ""
        restated: ArchiveIOError = MissingArchiveError(
            f"{path}: cannot {action}: no such file. Check the mount and the working directory; if the "
            f"data has moved, run `lhotse-chunkstore relocate` on the manifest.{path_map}"
        )
        number = errno.ENOENT
    else:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        remedy = _REMEDIES.get(number or 0, "Check the storage and the access to it, then try again.")
        restated = ArchiveIOError(f"{path}: cannot {action}: {cause}. {remedy}")
    restated.errno = number
    return restated
