"""Looks for arrays and audio at their new paths, without reading them."""

import contextlib
import functools
import os

from .. import storage_types
from ..archive.reading import StoredArray, checked_key
from ..backends import kaldi
from ..backends.files import file_on_disk, look_at
from ..backends.formats import BUILT_IN, format_for
from ..errors import ChunkStoreError
from ..manifests.problems import Fault, Problem
from ..manifests.references import Address
from ..storage.locations import locate, open_source


class PathChecker:
    """Finds an array by its key in our archives, and by its file in other backends."""

    def __init__(self) -> None:
        self._look_at = functools.lru_cache(256)(look_at)
        self._script_problem = functools.lru_cache(64)(self._check_script)

    def problem(self, address: Address) -> Problem | None:
        storage_type, path, key = address
        if storage_type in storage_types.OURS:
            return _check_record(path, key)
        if storage_type not in BUILT_IN and locate(path).mounted_path is not None and not os.path.exists(path):
            return Problem(Fault.SOURCE_GONE, f"{path}: nothing is there")
        problem = format_for(storage_type).state(path, key, self._look_at).problem
        return problem or (self._script_problem(path) if kaldi.is_script(address) else None)

    def audio_problem(self, path: str) -> Problem | None:
        """A URL is taken on trust."""
        if locate(path).mounted_path is None or not self._look_at(file_on_disk(path)).problem:
            return None
        return Problem(Fault.SOURCE_GONE, f"{path}: nothing is there")

    def _check_script(self, script: str) -> Problem | None:
        """A Kaldi script file holds paths of its own, which move with the data too. Its first line is tried."""
        with contextlib.closing(kaldi.script_lines(script)) as lines:
            location = "".join(next(lines, [])[1:])
        if kaldi.Kaldi().state(location, "", self._look_at).problem:
            text = f"{script} points at {location}, which is not there. Edit the paths in it too"
            return Problem(Fault.SOURCE_GONE, text)
        return None


def _check_record(path: str, key: str) -> Problem | None:
    try:
        with open_source(path) as source:
            if not StoredArray(source, checked_key(path, key)).has_sound_footer():
                return Problem(Fault.SOURCE_UNREADABLE, f"{path}: the record with key {key} is damaged")
    except ChunkStoreError as error:
        return Problem(Fault.SOURCE_UNREADABLE, str(error).rstrip("."))
    return None
