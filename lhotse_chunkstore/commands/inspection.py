"""The pass over archives and manifests that ``verify``, ``info`` and ``ls`` make.

1. Report the links that lead nowhere.
2. Take each archive whole.
3. Take each manifest. A file that was only found under a folder is passed over if it holds something else.

A manifest under a folder is checked against that folder's files, so that checking a copy checks the copy.
"""

import functools
import itertools
import os
import sqlite3
from abc import ABC, abstractmethod
from collections import OrderedDict
from pathlib import PurePath
from typing import NamedTuple

from ..archive.names import archive_path
from ..backends.file_state import file_on_disk
from ..backends.table import Finder, backend_for
from ..errors import ManifestError
from ..jobs.databases import DiskDict
from ..manifests.corpus import is_manifest
from ..manifests.formats import CutOff
from ..manifests.references import Address
from ..manifests.shar import BrokenShard
from ..storage.locations import locate, path_to_read
from .findings import Finding, dead_link
from .inputs import Input, Inputs

#: The number of paths whose answers are also kept in memory.
MOST_CACHED_PATHS = 4096


class Inspection(ABC):
    """One such pass. A subclass says what to do with an archive, a manifest and a finding."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.finder = Finder()
        self._folders = {folder: _FolderFiles(folder) for folder in inputs.folders}

    def run(self) -> None:
        """Goes through the inputs. Raises ManifestError for a manifest whose error is no finding."""
        for link in self.inputs.dead_links:
            self.report(dead_link(link))
        for archive in self.inputs.archives:
            self.take_archive(archive.path)
        for manifest in self.inputs.manifests:
            try:
                if manifest.folder is None or self.is_wanted(manifest.path):
                    self.take_manifest(manifest)
            except errors_to_report(manifest) as error:
                self.report(Finding("manifest", str(error), manifest=manifest.path))

    @abstractmethod
    def take_archive(self, path: str) -> None:
        """Goes through all of an archive."""

    @abstractmethod
    def take_manifest(self, manifest: Input) -> None:
        """Goes through a manifest, and the arrays that it refers to."""

    @abstractmethod
    def report(self, finding: Finding) -> None:
        """Takes something that was found wrong."""

    def is_wanted(self, path: str) -> bool:
        """Returns whether to take a file with a manifest's name, which was found under a folder."""
        return is_manifest(path)

    def address_to_read(self, manifest: Input, address: Address) -> Address | None:
        """Returns where to read an array that the manifest refers to, or None if its folder lacks the file.

        The path map applies to a manifest that was named itself. The arrays of any other are looked for in its folder,
        and so are the files that a script there points at.
        """
        if manifest.folder is None:
            path = path_to_read(address.path)
            return address if path is address.path else address._replace(path=path)
        folder = self._folders[manifest.folder]
        found = folder.resolve(manifest.path, address)
        if found is None:
            return None
        location = self.finder.location(found)
        return found if location is found else folder.resolve(manifest.path, location)


def errors_to_report(manifest: Input) -> tuple[type[ManifestError], ...]:
    """Returns the errors in reading a manifest that become findings. Any other stops the command.

    A manifest that was named itself has to be readable, as far as it goes.
    """
    return (ManifestError,) if manifest.folder else (CutOff, BrokenShard)


class _FolderFiles:
    """The finder of one folder's files.

    A path that leads out of the folder stands for the longest end of it that is there, near its manifest.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._find = functools.lru_cache(MOST_CACHED_PATHS)(self._find_path)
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
        if len(self._stands_for) > MOST_CACHED_PATHS:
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


class KnownFile(NamedTuple):
    """A file that has been met."""

    #: A number that no other file has, which keeps the rows about its arrays short.
    number: int
    #: Its path, as it was first spelt.
    path: str


class KnownFiles:
    """The files that one pass has met, each with one number however it is spelt.

    They are listed on disk, since a corpus can have a file for each cut.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._files: DiskDict[KnownFile] = DiskDict(database)
        self._numbers = itertools.count()
        #: The function that returns the archive at a path.
        self.archive = functools.lru_cache(MOST_CACHED_PATHS)(self._archive)

    def file(self, identity: object, path: str) -> KnownFile:
        """Returns the file that ``identity`` names. If it is new, it is known by ``path`` from now on."""
        known = self._files.get(identity)
        if known is None:
            known = self._files[identity] = KnownFile(next(self._numbers), path)
        return known

    def _archive(self, path: str) -> KnownFile:
        return self.file(locate(path).canonical(), path)
