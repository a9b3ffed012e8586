"""The pass over archives and manifests that ``verify``, ``info`` and ``ls`` make.

1. Report the links that lead nowhere.
2. Take each archive whole.
3. Take each manifest. A file that was only found under a folder is passed over if it holds something else.
"""

from abc import ABC, abstractmethod

from ..backends.table import Finder
from ..errors import ManifestError
from ..manifests.corpus import is_manifest
from ..manifests.formats import CutOff
from ..manifests.references import Address
from ..manifests.shar import BrokenShard
from ..storage.locations import path_to_read
from .findings import Finding, dead_link
from .folder_files import FolderFiles
from .inputs import Input, Inputs


class Inspection(ABC):
    """One such pass. A subclass says what to do with an archive, a manifest and a finding."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.finder = Finder()
        self._folders = {folder: FolderFiles(folder) for folder in inputs.folders}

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
