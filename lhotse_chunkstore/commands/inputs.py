"""The archives and manifests that the paths given to ``verify`` or ``info`` stand for."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..archive.format import SUFFIX
from ..archive.names import archive_path, existing_archive, is_settings_file
from ..errors import MissingArchiveError
from ..manifests.corpus import is_named_as_manifest, walk, with_roles
from ..manifests.formats import format_of
from ..manifests.shar import Shards
from ..storage.locations import locate

#: The endings that Lhotse's own backends give their files.
OTHER_ENDINGS = (".lca", ".h5", ".hdf5", ".llc", ".npy", ".ark")


class Input(NamedTuple):
    """An archive, or a file that is named as a manifest."""

    path: str
    #: The folder that it was found under, or None if it was named itself.
    folder: str | None = None


@dataclass
class Inputs:
    """The files that a command is to read. Each is there once, however many paths lead to it."""

    archives: list[Input] = field(default_factory=list)
    manifests: list[Input] = field(default_factory=list)
    #: The folders that were named.
    folders: list[str] = field(default_factory=list)
    #: The links that lead nowhere, and so may hide archives or manifests.
    dead_links: list[str] = field(default_factory=list)
    #: The files of other backends that were named.
    other_files: list[str] = field(default_factory=list)

    @property
    def names_a_manifest(self) -> bool:
        """Whether any manifest was named itself, and not only found under a folder."""
        return not all(manifest.folder for manifest in self.manifests)


def find_inputs(paths: Iterable[str], other_files_too: bool = False) -> Inputs:
    """Returns the files that the paths stand for. A folder stands for those at any depth, and through links.

    Raises MissingArchiveError for a folder that has none. With ``other_files_too``, a file of another backend will do.
    """
    inputs, seen = Inputs(), set()

    def add(found: Input) -> None:
        real_path = locate(found.path).canonical()
        if real_path not in seen:
            seen.add(real_path)
            group = inputs.manifests if is_named_as_manifest(found.path) else inputs.archives
            group.append(found)

    for path in paths:
        if other_files_too and path.endswith(OTHER_ENDINGS) and os.path.isfile(path):
            inputs.other_files.append(path)
            continue
        if not os.path.isdir(path):
            add(Input(path if format_of(path) else existing_archive(path)))
            continue
        inputs.folders.append(path)
        has_files = False
        for file, role in with_roles(_files_of(path), Shards()):
            if role == "dead link":
                inputs.dead_links.append(file)
            elif is_settings_file(file):
                continue
            else:
                add(Input(file, path))
            has_files |= role != "lost shard"
        if not (has_files or (other_files_too and any(file.endswith(OTHER_ENDINGS) for file in walk(path)))):
            raise nothing_in(path)
    return inputs


def nothing_in(folder: str) -> MissingArchiveError:
    """Returns the error for a folder in which a command has nothing to read."""
    return MissingArchiveError(
        f"{folder}: there is no {SUFFIX} archive in this folder, nor a manifest of arrays. Check the path."
    )


def _files_of(folder: str) -> Iterator[str]:
    """Yields the files under a folder, after the archive beside it, in which a writer that is given it stores."""
    if os.path.isfile(archive_path(folder)):
        yield archive_path(folder)
    yield from walk(folder)
