"""Turns a command's paths into the archives and manifests that they stand for."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..archive.format import SUFFIX
from ..archive.paths import archive_path, existing_archive, is_settings_file
from ..errors import MissingArchiveError
from ..manifests.folders import walk
from ..manifests.formats import format_of
from ..storage.locations import locate

#: As in "a.wav", but not a version, as in "data.v1".
_FILE_EXTENSION = re.compile(r"\.(?!v\d)[A-Za-z][A-Za-z0-9]{1,3}$")


class Input(NamedTuple):
    path: str
    #: The folder that it was found under. None if it was named itself.
    folder: str | None = None


@dataclass
class Inputs:
    """Each file once, however many paths lead to it."""

    archives: list[Input] = field(default_factory=list)
    manifests: list[Input] = field(default_factory=list)
    #: The archives under each folder that was named.
    folders: dict[str, list[str]] = field(default_factory=dict)
    #: Links that lead nowhere, and so may hide either.
    dead_links: list[str] = field(default_factory=list)


def find_inputs(paths: Iterable[str]) -> Inputs:
    """A folder stands for its archives and its manifests, at any depth and through links."""
    inputs, seen = Inputs(), set()

    def add(found: Input) -> None:
        if (real := locate(found.path).canonical()) not in seen:
            seen.add(real)
            group = inputs.manifests if format_of(found.path) else inputs.archives
            group.append(found)

    for path in paths:
        if not os.path.isdir(path):
            add(Input(path if format_of(path) else existing_archive(path)))
            continue
        files, archives = 0, inputs.folders.setdefault(path, [])
        for file in _walk(path):
            if _may_hide_data(file) and os.path.islink(file) and not os.path.exists(file):
                inputs.dead_links.append(file)
            elif file.endswith(SUFFIX):
                archives.append(file)
                add(Input(file, path))
            elif format_of(file) and not is_settings_file(file):
                add(Input(file, path))
            else:
                continue
            files += 1
        if not files:
            raise nothing_in(path)
    return inputs


def nothing_in(folder: str) -> MissingArchiveError:
    return MissingArchiveError(
        f"{folder}: there is no {SUFFIX} archive in this folder, nor a manifest of arrays. Check the path."
    )


def _may_hide_data(link: str) -> bool:
    """By its name it is an archive, a manifest or a folder, such as "train" or "v1.0", and not "a.wav"."""
    return link.endswith(SUFFIX) or bool(format_of(link)) or not _FILE_EXTENSION.search(link)


def _walk(top: str) -> Iterator[str]:
    if os.path.isfile(archive_path(top)):
        yield archive_path(top)  # where a writer that is given the folder stores
    yield from walk(top)
