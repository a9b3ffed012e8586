"""Rewrites a manifest's storage paths after the data has moved."""

import functools
import os

from .. import storage_types
from ..archive.paths import is_remote
from ..archive.reading import StoredArray, checked_key
from ..errors import ChunkStoreError, ManifestError
from ..manifests.overwriting import KEPT_FIELDS, check_replaceable, overlap, same_cuts
from ..manifests.problems import place
from ..manifests.reading import Item, read_manifest
from ..manifests.references import stored_things, unusable
from ..manifests.writing import check_output, write_manifest
from ..migrate.locating import BUILT_IN, KALDI, Locator
from ..progress import progress_bar
from ..storage.handles import open_source


def relocate(
    source: str, output: str, old: str, new: str, check: bool, overwrite: bool, progress: bool
) -> tuple[int, int]:
    """Returns how many references moved, and how many there are. On any error there is no output."""
    check_output(output, [source])
    if not overwrite:
        check_replaceable(output, lambda: _is_earlier_output(output, source, new))
    _first_ark_problem.cache_clear()
    locator, moved, total, example = Locator(), 0, 0, None
    with write_manifest(output) as add, progress_bar("Relocating", " cuts", progress) as bar:
        for entry in read_manifest(source):
            where = place(source, entry.line, entry.label)
            found = [thing for thing, _ in stored_things(entry.item)]
            if problem := entry.problem or next(filter(None, map(unusable, found)), ""):
                raise ManifestError(f"{where}: {problem}.")
            for reference in found:
                total, example = total + 1, example or reference["storage_path"]
                if (path := _moved(reference["storage_path"], old, new)) is not None:
                    reference["storage_path"], moved = path, moved + 1
                    if check and (problem := _unresolved(reference, locator)):
                        raise ManifestError(
                            f"{where}: the new path does not resolve. {problem}. Nothing was written; "
                            "--no-check writes the manifest regardless."
                        )
            add(entry.item)
            bar.update()
        if not moved:
            hint = f"Its first is {example!r}." if example else "It has none."
            raise ManifestError(f"{source}: no storage path starts with {old!r}. {hint} Nothing was written.")
    return moved, total


def _is_earlier_output(output: str, source: str, new: str) -> bool:
    """It is the input with other paths, or has many of the same cuts and paths under the ``new`` prefix."""
    if same_cuts(output, source, ("storage_path",)):
        return True
    paths = (thing.get("storage_path") for entry in read_manifest(output) for thing, _ in stored_things(entry.item))
    return any(_moved(str(path), new, new) for path in paths) and overlap(output, source, KEPT_FIELDS)


def _moved(path: str, old: str, new: str) -> str | None:
    """Matches whole parts of the path. A prefix of "." matches every relative one."""
    path, old = (each if is_remote(each) else os.path.normpath(each) for each in (path, old))
    if old == ".":
        return None if os.path.isabs(path) or is_remote(path) else os.path.join(new, path)
    if path == old.rstrip("/"):
        return new
    prefix = old.rstrip("/") + "/"
    return os.path.join(new, path[len(prefix) :]) if path.startswith(prefix) else None


@functools.lru_cache(64)
def _first_ark_problem(script: str) -> str:
    """A Kaldi script file holds paths of its own, which move with the data too."""
    with open(script, encoding="utf-8", errors="replace") as lines:
        location = "".join(lines.readline().strip().split(maxsplit=1)[1:])
    if Locator().locate(KALDI, location, "").problem:
        return f"{script} points at {location}, which is not there. Edit the paths in it too"
    return ""


def _unresolved(reference: Item, locator: Locator) -> str:
    kind, path, key = reference["storage_type"], reference["storage_path"], reference["storage_key"]
    if kind not in BUILT_IN and not is_remote(path) and not os.path.exists(path):
        return f"{path}: nothing is there"
    if kind not in storage_types.OURS:
        problem = locator.locate(kind, path, key).problem
        return problem or (_first_ark_problem(path) if kind == KALDI and path.endswith(".scp") else "")
    try:
        with open_source(path) as source:
            if not StoredArray(source, checked_key(path, key)).has_sound_footer():
                return f"{path}: the record with key {key} is damaged"
    except ChunkStoreError as error:
        return str(error).rstrip(".")
    return ""
