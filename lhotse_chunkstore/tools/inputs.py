"""Turns a command's paths into the archives and manifests that they stand for."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..archive.format import SUFFIX
from ..archive.paths import archive_path, existing_archive, is_settings_file
from ..backends.shar import Shards
from ..errors import MissingArchiveError
from ..manifests.folders import is_dead_link_to_data, is_named_as_manifest, walk
from ..manifests.formats import format_of
from ..storage.locations import locate


class Input(NamedTuple):
    path: str
    #: The folder that it was found under. None if it was named itself.
    folder: str | None = None


@dataclass
class Inputs:
    """Each file once, however many paths lead to it."""

    archives: list[Input] = field(default_factory=list)
    manifests: list[Input] = field(default_factory=list)
    #: Those that were named.
    folders: list[str] = field(default_factory=list)
    #: Links that lead nowhere, and so may hide either.
    dead_links: list[str] = field(default_factory=list)


def find_inputs(paths: Iterable[str]) -> Inputs:
    """A folder stands for its archives and its manifests, at any depth and through links."""
    inputs, seen = Inputs(), set()

    def add(found: Input) -> None:
        if (real := locate(found.path).canonical()) not in seen:
            seen.add(real)
            group = inputs.manifests if is_named_as_manifest(found.path) else inputs.archives
            group.append(found)

    for path in paths:
        if not os.path.isdir(path):
            add(Input(path if format_of(path) else existing_archive(path)))
            continue
        inputs.folders.append(path)
        files, tars = 0, []
        for file in _walk(path):
            if is_dead_link_to_data(file):
                inputs.dead_links.append(file)
            elif _is_archive(file) or (is_named_as_manifest(file) and not is_settings_file(file)):
                add(Input(file, path))
            else:
                if file.endswith(".tar"):
                    tars.append(file)
                continue
            files += 1
        for lost in Shards().lost_among(tars):
            add(Input(lost, path))
        if not files:
            raise nothing_in(path)
    return inputs


def nothing_in(folder: str) -> MissingArchiveError:
    return MissingArchiveError(
        f"{folder}: there is no {SUFFIX} archive in this folder, nor a manifest of arrays. Check the path."
    )


def _is_archive(file: str) -> bool:
    return file.endswith(SUFFIX) and os.path.isfile(file)


def _walk(top: str) -> Iterator[str]:
    if os.path.isfile(archive_path(top)):
        yield archive_path(top)  # where a writer that is given the folder stores
    yield from walk(top)
