"""Finds a manifest's files inside the folder that holds the manifest, so that checking a copy checks the copy."""

import functools
import os
from collections import OrderedDict
from pathlib import PurePath

from ..archive.paths import archive_path
from ..backends.files import file_on_disk
from ..backends.formats import BUILT_IN
from ..manifests.references import Address
from ..storage.locations import locate

_MOST_REMEMBERED = 4096


class FolderFiles:
    """A path that leads out of the folder stands for the longest end of it that is there, near its manifest."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._find = functools.lru_cache(_MOST_REMEMBERED)(self._find_path)
        #: For each file that was found lately, the absolute path that it stands for.
        self._stands_for: OrderedDict[str, PurePath] = OrderedDict()

    def resolve(self, manifest: str, address: Address) -> Address | None:
        """Returns where the folder has the array that ``manifest`` refers to, or None if it lacks the file."""
        form = BUILT_IN.get(address.storage_type)
        is_folder = form is not None and not form.shares_files
        # What follows the file's name, as in Kaldi's "a.ark:12", stays.
        file = address.path if form is None or is_folder else form.file_of(address.path, address.key)
        found = self._find(manifest, file, is_folder)
        return None if found is None else address._replace(path=found + address.path.removeprefix(file))

    def _find_path(self, manifest: str, path: str, is_folder: bool) -> str | None:
        location = locate(path)
        if location.mounted_path is not None and self._is_inside(location.mounted_path):
            return path
        parts = [part for part in PurePath(location.split_query()[0]).parts if part not in ("/", "..")]
        depth = len(PurePath(manifest).relative_to(self.folder).parts)
        # A folder of arrays may itself be the one that was copied, and then no part of its name is left.
        for start in range(len(parts) + is_folder):
            for root in PurePath(manifest).parents[:depth]:
                if os.path.lexists(file_on_disk(candidate := os.path.join(root, *parts[start:]))):
                    belongs_below = start > 0 and os.path.isdir(os.path.join(root, parts[start - 1]))
                    return None if belongs_below or self._is_anothers(candidate, path) else candidate
        return None

    def _is_anothers(self, found: str, path: str) -> bool:
        """Whether it stands for a namesake in a folder above or below, as ``feats.h5`` is of ``aug/feats.h5``."""
        own = PurePath(os.path.abspath(path))
        other = self._stands_for.setdefault(found, own)
        if len(self._stands_for) > _MOST_REMEMBERED:
            self._stands_for.popitem(last=False)
        return own != other and (own.parent in other.parents or other.parent in own.parents)

    def _is_inside(self, path: str) -> bool:
        """By its name or by where that leads. A writer that is given a folder stores beside it, and that counts too."""
        return any(
            PurePath(spell(path)).is_relative_to(spell(self.folder)) or spell(path) == spell(archive_path(self.folder))
            for spell in (os.path.abspath, os.path.realpath)
        )
