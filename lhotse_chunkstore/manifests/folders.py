"""Finds the files under a folder, and tells which of them are manifests."""

import os
from collections.abc import Collection, Iterator

from .formats import format_of
from .problems import Fault, NotAList
from .reading import read_manifest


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


def is_manifest(path: str) -> bool:
    """A file with a manifest's name may hold settings, or a list of something else."""
    if not format_of(path):
        return False
    try:
        first = next(read_manifest(path), None)
    except NotAList:
        return False
    return not (first and first.problem and first.problem.fault is Fault.NOT_A_CUT)
