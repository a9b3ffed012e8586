"""Rewrites a manifest's storage paths after the data has moved."""

import contextlib
import functools
import os

from .. import storage_types
from ..archive.reading import StoredArray, checked_key
from ..errors import ChunkStoreError, ManifestError
from ..foreign import kaldi
from ..foreign.files import look_at
from ..foreign.formats import BUILT_IN, format_for
from ..manifests.overwriting import KEPT_FIELDS, check_replaceable, overlap, same_cuts
from ..manifests.problems import Fault, Problem, name_line
from ..manifests.reading import read_manifest
from ..manifests.references import Address, all_references
from ..manifests.writing import check_outputs, write_manifest
from ..progress import progress_bar
from ..storage.locations import locate, open_source
from ..storage.path_map import with_new_prefix


def relocate(
    source: str, output: str, old: str, new: str, check: bool, overwrite: bool, progress: bool
) -> tuple[int, int]:
    """Returns how many references moved, and how many there are. On any error there is no output."""
    check_outputs([output], [source])
    if not overwrite:
        check_replaceable(output, lambda: _is_earlier_output(output, source, new))
    checker = _AddressChecker()
    moved = total = 0
    first_path = None
    with write_manifest(output) as add, progress_bar("Relocating", " cuts", progress) as bar:
        for entry in read_manifest(source):
            where = name_line(source, entry.line, entry.label)
            references = list(all_references(entry.item))
            if problem := entry.problem or next(filter(None, (each.problem for each in references)), None):
                raise ManifestError(f"{where}: {problem}.")
            for reference in references:
                address = reference.address
                total += 1
                first_path = first_path or address.path
                path = with_new_prefix(address.path, old, new)
                if path is None:
                    continue
                moved += 1
                reference.point_at(address._replace(path=path))
                if check and (problem := checker.problem(reference.address)):
                    raise ManifestError(
                        f"{where}: the new path does not resolve. {problem}. Nothing was written; "
                        "--no-check writes the manifest regardless."
                    )
            add(entry.item)
            bar.update()
        if not moved:
            hint = f"Its first is {first_path!r}." if first_path else "It has none."
            raise ManifestError(f"{source}: no storage path starts with {old!r}. {hint} Nothing was written.")
    return moved, total


def _is_earlier_output(output: str, source: str, new: str) -> bool:
    """It is the input with other paths, or has many of the same cuts and paths under the ``new`` prefix."""
    if same_cuts(output, source, ("storage_path",)):
        return True
    paths = (reference.path_text for entry in read_manifest(output) for reference in all_references(entry.item))
    return any(with_new_prefix(path, new, new) for path in paths) and overlap(output, source, KEPT_FIELDS)


class _AddressChecker:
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
