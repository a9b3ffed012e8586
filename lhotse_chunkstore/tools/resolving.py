"""Finds a manifest's archives inside the folder that holds the manifest, so that checking a copy checks the copy."""

import contextlib
import filecmp
import functools
import operator
import os
from collections import defaultdict
from itertools import islice, takewhile
from pathlib import PurePath

from ..archive import format
from ..archive.keys import parse_key
from ..errors import ChunkStoreError
from ..manifests.reading import read_manifest
from ..storage.locations import PathSource, locate
from .inputs import Input

#: Of the archives with the right name, only so many of the likeliest are opened.
_MOST_CANDIDATES = 4


class FolderArchives:
    """``archives`` were found under ``folder``."""

    def __init__(self, folder: str, archives: list[str]) -> None:
        self._folder = folder
        self._real_paths = {locate(path).canonical() for path in archives}
        self._by_name: defaultdict[str, list[str]] = defaultdict(list)
        for path in archives:
            self._by_name[os.path.basename(path)].append(path)

    def holds(self, path: str) -> bool:
        return locate(path).canonical() in self._real_paths

    def resolve(self, manifest: Input, path: str, key: str) -> str:
        """Where to check what ``manifest`` refers to at ``path``, with ``key`` as one of the keys."""
        if self.holds(path):
            return path
        expected = self._path_in_copy(manifest.path, path)
        if expected and os.path.exists(expected):
            return expected
        named = self._by_name.get(os.path.basename(path), [])
        likeliest = sorted(named, key=functools.partial(_likeness, manifest.path, path), reverse=True)
        return next((each for each in likeliest[:_MOST_CANDIDATES] if _is_copy(each, path, key)), expected or path)

    def _path_in_copy(self, manifest: str, path: str) -> str | None:
        """If the archive's own tree has this manifest too, the folder is a copy of that tree, and must have both."""
        mounted_path = locate(path).mounted_path
        if mounted_path is None:
            return None
        archive = PurePath(os.path.abspath(mounted_path))
        manifest_path = PurePath(manifest)
        own_folder = PurePath(os.path.realpath(self._folder))
        depth = len(manifest_path.relative_to(self._folder).parts)
        for root in manifest_path.parents[:depth]:  # which may be a copy of `original`
            for original in archive.parents:
                if own_folder.is_relative_to(os.path.realpath(original)):
                    break
                twin = original / manifest_path.relative_to(root)
                expected = root / archive.relative_to(original)
                if not os.path.isfile(twin) or os.path.abspath(twin) == os.path.abspath(manifest):
                    continue
                # A subset of a manifest starts alike too, but is not kept with a folder for the archives.
                has_folder = bool(self._real_paths) if expected.parent == root else os.path.isdir(expected.parent)
                if (has_folder and _start_alike(str(twin), manifest)) or filecmp.cmp(twin, manifest, shallow=False):
                    return str(expected)
        return None


def _start_alike(a: str, b: str) -> bool:
    """Either may have been added to since the copy. A migrated or relocated manifest differs in its paths."""
    try:
        first, second = ([entry.item for entry in islice(read_manifest(path), 1)] for path in (a, b))
    except ChunkStoreError:
        return False
    return first == second


def _likeness(manifest: str, path: str, candidate: str) -> tuple[int, int]:
    """How many parts end both paths, and then how near the candidate is to the manifest."""
    parts = PurePath(candidate).parts
    shared_end = _shared_start(parts[::-1], PurePath(path).parts[::-1])
    return shared_end, _shared_start(parts, PurePath(manifest).parts)


def _shared_start(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    return sum(takewhile(bool, map(operator.eq, a, b)))


def _is_copy(candidate: str, path: str, key: str) -> bool:
    """Names such as feats-0.lcs repeat, so it must have the key's record, or start as the original does."""
    parsed, source = parse_key(key), PathSource(candidate)
    with contextlib.suppress(ChunkStoreError):
        if parsed and (header := format.parse_header(source.read(parsed.offset, format.HEADER_SIZE), parsed.offset)):
            return header.tag == parsed.tag
        size = format.FILE_HEADER_SIZE + format.HEADER_SIZE
        return PathSource(path).read(0, size).startswith(source.read(0, size))
    return False
