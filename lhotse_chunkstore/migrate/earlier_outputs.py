"""Recognises a manifest as an earlier output of a migration, from its contents."""

import functools
import os

from ..jobs.job import ManifestPair
from ..manifests.overwriting import overlap, same_cuts
from ..manifests.reading import read_manifest
from ..manifests.references import STORAGE_FIELDS, array_references
from ..storage.locations import locate


def is_earlier_output(manifests: ManifestPair, folder: str, file_prefix: str) -> bool:
    """``folder`` is a real path, and the names of migrated archives start with ``file_prefix``."""
    if _looks_migrated(manifests, folder, file_prefix):
        return True
    # Archives that are in the folder already are not copied, so an output can equal its input.
    return _is_all_ours(manifests.output) and same_cuts(manifests.output, manifests.input, ("storage_path",))


def _is_all_ours(manifest: str) -> bool:
    references = (reference for entry in read_manifest(manifest) for reference in array_references(entry.item))
    return not any(reference.is_in_other_backend for reference in references)


def _looks_migrated(manifests: ManifestPair, folder: str, file_prefix: str) -> bool:
    """It has the input's very cuts in migrated archives, or many of the same cuts in those of this ``folder``."""

    @functools.lru_cache(256)
    def is_in_folder(path: str) -> bool:
        return locate(os.path.dirname(path)).canonical() == folder

    has_arrays, all_in_folder = False, True
    for entry in read_manifest(manifests.output):
        paths = [reference.path_text for reference in array_references(entry.item)]
        if entry.problem or not all(os.path.basename(path).startswith(file_prefix) for path in paths):
            return False
        has_arrays = has_arrays or bool(paths)
        all_in_folder = all_in_folder and all(map(is_in_folder, paths))
    if has_arrays and all_in_folder and overlap(manifests.output, manifests.input, ("type",)):
        return True
    return same_cuts(manifests.output, manifests.input, STORAGE_FIELDS)
