"""Finds the files under a folder, and tells which of them are manifests."""

import os
import re
from collections.abc import Collection, Iterator

from .formats import format_of
from .problems import Fault, NotAList
from .reading import mentions, read_manifest

#: A manifest in a compression that Lhotse may read, and we do not.
_OTHER_COMPRESSION = re.compile(r"(?i)\.(jsonl?|ya?ml)\.(bz2|xz|zst)$")
#: Files that hold no manifest. Any other name, such as "train.sp" or "v1.0", may be a folder's.
_FILE_EXTENSION = re.compile(r"(?i)\.(wav|flac|ogg|opus|mp[34]|m4a|sph|txt|md|log|done|py|pt|npy|llc|lca|h5|ark|scp)$")


def walk(top: str, left_out: Collection[str] = ()) -> Iterator[str]:
    """A folder's files in the order of their names, and then those of its folders, but for the real paths ``left_out``.

    Links are followed, unless they lead back to a folder that they are in.
    """
    with os.scandir(top) as entries:
        names = sorted(
            (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir(), entry.name) for entry in entries
        )
    left_out = {*left_out, os.path.realpath(top)}
    for is_folder, name in names:
        path = os.path.join(top, name)
        if is_folder and os.path.realpath(path) not in left_out:
            yield from walk(path, left_out)
        # macOS leaves a "._NAME" of attributes beside each file that it copies to another filesystem.
        elif not is_folder and not name.startswith("._"):
            yield path


def is_named_as_manifest(path: str) -> bool:
    return bool(format_of(path) or _OTHER_COMPRESSION.search(path))


def is_manifest(path: str) -> bool:
    """A file with a manifest's name may hold settings, or a list of something else.

    One that names a stored array counts whatever state it is in, so that reading it fails and it is not passed over.
    """
    if not is_named_as_manifest(path) or (os.path.exists(path) and not os.path.isfile(path)):
        return False
    try:
        first = next(read_manifest(path), None)
    except NotAList:
        return mentions(path, b"storage_key")
    return not (first and first.problem and first.problem.fault is Fault.NOT_A_CUT) or mentions(path, b"storage_key")


def is_dead_link_to_data(path: str) -> bool:
    """Whether it leads nowhere, and by its name to an archive, a manifest or a folder, such as "train" or "v1.0"."""
    may_be_data = path.endswith(".lcs") or is_named_as_manifest(path) or not _FILE_EXTENSION.search(path)
    return may_be_data and os.path.islink(path) and not os.path.exists(path)
