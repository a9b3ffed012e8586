"""Says how to switch a recipe over from one folder of manifests to its copy."""

import functools
import itertools
import os
import shlex
from collections.abc import Iterator

from ..manifests.reading import Item
from ..manifests.references import audio_sources


class Switch:
    """``storage`` is the folder that the new manifests name."""

    def __init__(self, old: str, new: str, storage: str) -> None:
        self._old, self._new, self._storage = os.path.normpath(old), new, storage
        self._is_inside = functools.lru_cache(256)(self._lies_inside)
        self._can_rename = not any(map(self._is_inside, (new, storage, os.curdir)))

    def look_at(self, item: Item) -> None:
        """The old folder must keep its name if audio is in it."""
        if self._can_rename:
            folders = (os.path.dirname(str(source["source"])) for source in audio_sources(item))
            self._can_rename = not any(map(self._is_inside, folders))

    def advice(self) -> Iterator[str]:
        yield f"To switch a recipe over, point it at {self._new} (in icefall, with --manifest-dir)."
        if not self._can_rename:
            return
        old = self._old
        aside = next(itertools.filterfalse(os.path.lexists, (f"{old}.old{n or ''}" for n in itertools.count())))
        link = os.path.relpath(os.path.realpath(self._new), os.path.realpath(os.path.dirname(old)))
        yield "If its paths are fixed, copy over any file left behind that it reads, and run:"
        yield f"  {shlex.join(['mv', old, aside])} && {shlex.join(['ln', '-s', link, old])}"
        yield f"The new manifests name {self._storage}, so leave that folder where it is."
        yield f"Any other manifest that names files in {old} will then need `lhotse-chunkstore relocate`."

    def _lies_inside(self, path: str) -> bool:
        """By its name or by where that leads."""
        spellings = (os.path.abspath,) if "\0" in path else (os.path.abspath, os.path.realpath)
        return any(os.path.commonpath([spell(self._old), spell(path)]) == spell(self._old) for spell in spellings)
