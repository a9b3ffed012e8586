"""The files that a folder has for its manifests' references, so that checking a copy of a folder checks the copy."""

import functools
import os
from collections import OrderedDict
from pathlib import PurePath

from ..archive.names import archive_path
from ..backends.file_state import file_on_disk
from ..backends.table import backend_for
from ..manifests.references import Address
from ..storage.locations import locate

#: The number of paths for which a folder remembers its answer.
_MOST_REMEMBERED = 4096


class FolderFiles:
    """The finder of one folder's files.

    A path that leads out of the folder stands for the longest end of it that is there, near its manifest.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._find = functools.lru_cache(_MOST_REMEMBERED)(self._find_path)
        #: The absolute path that each file which was found lately stands for.
        self._stands_for: OrderedDict[str, PurePath] = OrderedDict()

    def resolve(self, manifest: str, address: Address) -> Address | None:
        """Returns where the folder has the array that ``manifest`` refers to, or None if it lacks the file."""
        backend = backend_for(address.storage_type)
        is_folder = not backend.shares_files
        file = address.path if is_folder else backend.file_of(address.path, address.key)
        found = self._find(manifest, file, is_folder)
        if found is None:
            return None
        after_the_name = address.path.removeprefix(file)  # such as an offset
        return address._replace(path=found + after_the_name)

    def _find_path(self, manifest: str, path: str, is_folder: bool) -> str | None:
        location = locate(path)
        if location.mounted_path is not None and self._is_inside(location.mounted_path):
            return path
        parts = [part for part in PurePath(location.split_query()[0]).parts if part not in ("/", "..")]
        depth = len(PurePath(manifest).relative_to(self._folder).parts)
        # A folder of arrays may itself be the one that was copied, and then no part of its name is left.
        for start in range(len(parts) + is_folder):
            for root in PurePath(manifest).parents[:depth]:
                candidate = os.path.join(root, *parts[start:])
                if os.path.lexists(file_on_disk(candidate)):
                    belongs_below = start > 0 and os.path.isdir(os.path.join(root, parts[start - 1]))
                    return None if belongs_below or self._is_anothers(candidate, path) else candidate
        return None

    def _is_anothers(self, found: str, path: str) -> bool:
        """Returns whether the file found already stands for a namesake of ``path``, in a folder above or below.

        ``feats.h5`` is such a namesake of ``aug/feats.h5``.
        """
        own = PurePath(os.path.abspath(path))
        other = self._stands_for.setdefault(found, own)
        if len(self._stands_for) > _MOST_REMEMBERED:
            self._stands_for.popitem(last=False)
        return own != other and (own.parent in other.parents or other.parent in own.parents)

    def _is_inside(self, path: str) -> bool:
        """Returns whether a path is in the folder, by its name or by where that leads.

        A writer that is given a folder stores beside it, and that archive counts too.
        """
        for spell in (os.path.abspath, os.path.realpath):
            spelt = spell(path)
            if PurePath(spelt).is_relative_to(spell(self._folder)) or spelt == spell(archive_path(self._folder)):
                return True
        return False
