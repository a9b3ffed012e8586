"""Decides whether a job may replace the manifest that is already at its output."""

import contextlib
import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest

from ..errors import ManifestError
from .digests import digest
from .problems import CutOff
from .reading import Entry, read_manifest
from .references import all_references

#: How many cuts of one manifest are looked for in the other.
_SAMPLE = 256
#: Fields of an array that ``verify`` and ``relocate`` keep, and that tell one set of features from another.
KEPT_FIELDS = ("storage_type", "type", "num_features", "frame_shift")


def check_replaceable(output: str, is_earlier_output: Callable[[], bool]) -> None:
    """Raises unless there is nothing at ``output`` to lose, or it is an earlier result of the same job."""
    if not os.path.exists(output):
        return
    with contextlib.suppress(ManifestError):  # what cannot be read cannot be shown to be related
        if os.path.isfile(output) and (_is_empty(output) or is_earlier_output()):
            return
    raise ManifestError(
        f"{output}: it exists, and is not an earlier output of this job. Check the order of the arguments. Choose "
        "another name, or give --overwrite to replace it."
    )


def _is_empty(path: str) -> bool:
    return not os.path.getsize(path) or next(read_manifest(path), None) is None


def same_cuts(a: str, b: str, ignored: tuple[str, ...]) -> bool:
    """Whether the two hold the same items in the same order, but for fields with the ``ignored`` names."""
    digests = ((digest(entry.item, ignored) for entry in _cuts([path])) for path in (a, b))
    return all(x == y for x, y in zip_longest(*digests))


def mostly_among(some: Sequence[str], others: Sequence[str], fields: tuple[str, ...]) -> bool:
    """Whether over half of the cuts in ``some`` manifests are in the ``others``, by id, times and array ``fields``."""

    def mark(entry: Entry) -> str:
        first = next((reference.fields for reference in all_references(entry.item)), {})
        return digest([entry.label, entry.item.get("start"), entry.item.get("duration"), *map(first.get, fields)])

    return mostly_in(map(mark, _cuts(some)), map(mark, _cuts(others)))


def mostly_in(some: Iterable[str], others: Iterable[str]) -> bool:
    """Whether over half of ``some`` digests are among the ``others``."""
    sample = set(heapq.nsmallest(_SAMPLE, some))  # the smallest hashes are a fair sample
    needed = len(sample) // 2 + 1
    for found in others:
        if found in sample:
            sample.remove(found)
            needed -= 1
            if not needed:
                return True
    return False


def overlap(a: str, b: str, fields: tuple[str, ...]) -> bool:
    """Whether one could be an update of the other, with cuts added or removed."""
    return mostly_among([a], [b], fields) or mostly_among([b], [a], fields)


def _cuts(paths: Sequence[str]) -> Iterator[Entry]:
    for path in paths:
        with contextlib.suppress(CutOff):
            yield from (entry for entry in read_manifest(path) if not entry.problem)
