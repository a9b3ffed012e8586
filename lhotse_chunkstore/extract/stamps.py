"""Tells whether a cut's audio is there, and whether it has changed since an earlier run."""

import contextlib
import functools
import itertools
import os
import shlex
from collections.abc import Iterator

import xxhash

from ..foreign.files import FileState, audio_file, look_at
from ..manifests.reading import Item
from ..manifests.references import audio_sources

_REMEDY = "Restore the audio, or mend its path: a relative one starts at the working directory"


class AudioStamps:
    def __init__(self) -> None:
        self._look_at = functools.lru_cache(256)(look_at)  # neighbouring cuts share a file

    def of(self, cut: Item) -> FileState:
        """Audio from a URL has no stamp, and is taken not to change."""
        stamps = []
        for file in _files_of(cut):
            state = self._look_at(file)
            if state.problem and "features" not in cut:  # sound features need no audio
                cause = state.problem.text.rpartition(". ")[0]
                return FileState(problem=state.problem._replace(text=f"{cause}. {_REMEDY}"))
            stamps.append(state.stamp)
        return FileState(stamp=xxhash.xxh3_64_hexdigest(repr(stamps).encode()))


def _files_of(cut: Item) -> Iterator[str]:
    for source in audio_sources(cut, ("file", "command")):
        if source["type"] == "command":
            yield from _files_named_in(str(source["source"]))
        else:
            yield audio_file(source["source"])


def _files_named_in(command: str) -> Iterator[str]:
    """Not its programs, which each host has its own copy of, nor ``/dev/stdout``, which may lead to a log."""
    with contextlib.suppress(ValueError):  # the shell will say what is wrong with it
        for before, word in itertools.pairwise(shlex.split(command)):
            if before != "|" and not word.startswith("/dev/") and os.path.isfile(word):
                yield word
