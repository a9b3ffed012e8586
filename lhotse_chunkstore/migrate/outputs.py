"""Recognises a manifest as an earlier output of the same migration."""

import functools
import os

from ..archive.paths import local_path
from ..manifests.overwriting import check_replaceable, overlap, same_cuts
from ..manifests.reading import read_manifest
from ..manifests.references import STORAGE_FIELDS, in_other_backend, references
from .journal import Journal
from .locating import look_at
from .worker import ARCHIVE_PREFIX


class OutputGuard:
    """Refuses to replace a manifest that is not one. ``folder`` is a real path."""

    def __init__(self, source: str, output: str, folder: str, overwrite: bool) -> None:
        self._source, self._output, self._folder, self._overwrite = source, output, folder, overwrite
        self._accepted_stamp = ""

    def check(self, journal: Journal | None) -> None:
        """Call it again before writing: another job may have put a file there meanwhile."""
        stamp = look_at(self._output).stamp
        if not self._overwrite and stamp != self._accepted_stamp:
            check_replaceable(self._output, lambda: self._is_ours(journal, stamp))
            self._accepted_stamp = stamp

    def remember(self, journal: Journal) -> None:
        journal.add_output(self._output, self._source, look_at(self._output).stamp)

    def _is_ours(self, journal: Journal | None, stamp: str) -> bool:
        if next(read_manifest(self._source), None) is None:
            return False
        if journal and journal.has_output(self._output, self._source, stamp):
            return True
        # Archives that are in the folder already are used in place, so an output can equal its input.
        return _looks_migrated(self._output, self._source, self._folder) or (
            _all_ours(self._output) and same_cuts(self._output, self._source, ("storage_path",))
        )


def _all_ours(manifest: str) -> bool:
    return not any(in_other_backend(each) for entry in read_manifest(manifest) for each in references(entry.item))


def _looks_migrated(output: str, source: str, folder: str) -> bool:
    """It has the input's very cuts in migrated archives, or many of the same cuts in those of this ``folder``."""
    in_folder = functools.lru_cache(256)(lambda path: os.path.realpath(os.path.dirname(local_path(path))) == folder)
    places = set()
    for entry in read_manifest(output):
        paths = [str(each.get("storage_path")) for each in references(entry.item)]
        if entry.problem or not all(os.path.basename(path).startswith(ARCHIVE_PREFIX) for path in paths):
            return False
        places |= set(map(in_folder, paths))
    return (places == {True} and overlap(output, source, ("type",))) or same_cuts(output, source, STORAGE_FIELDS)
