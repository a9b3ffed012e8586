"""Decides whether a job may replace the manifest that is already at its output."""

import contextlib
import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from ..errors import ManifestError
from .problems import CutOff
from .reading import Entry, read_manifest
from .references import digest, stored_things

#: How many cuts of one manifest are looked for in the other.
_SAMPLE = 256


def check_replaceable(output: str, is_earlier_output: Callable[[], bool]) -> None:
    """Raises unless there is nothing at ``output`` to lose, or it is an earlier result of the same job."""
    if not os.path.exists(output):
        return
    with contextlib.suppress(ManifestError):  # what cannot be read cannot be shown to be related
        if os.path.isfile(output) and (next(read_manifest(output), None) is None or is_earlier_output()):
            return
    raise ManifestError(
        f"{output}: it exists, and is not an earlier output of this job. Check the order of the arguments. Choose "
        "another name, or give --overwrite to replace it."
    )


def same_cuts(a: str, b: str, ignored: tuple[str, ...]) -> bool:
    """Whether the two hold the same items in the same order, but for fields with the ``ignored`` names."""
    digests = ((digest(entry.item, ignored) for entry in _cuts([path])) for path in (a, b))
    return all(x == y for x, y in zip_longest(*digests))


def mostly_among(some: Sequence[str], others: Sequence[str], same_backends: bool = False) -> bool:
    """Whether over half of the cuts in ``some`` manifests are in the ``others``, by id and times."""

    def mark(entry: Entry) -> str:
        backends = {str(thing.get("storage_type")) for thing, _ in stored_things(entry.item)} if same_backends else ()
        return digest([entry.label, entry.item.get("start"), entry.item.get("duration"), sorted(backends)])

    sample = set(heapq.nsmallest(_SAMPLE, map(mark, _cuts(some))))  # the smallest hashes are a fair sample
    needed = len(sample) // 2 + 1
    for entry in _cuts(others):
        if (found := mark(entry)) in sample:
            sample.remove(found)
            needed -= 1
            if not needed:
                return True
    return False


def overlap(a: str, b: str, same_backends: bool = False) -> bool:
    """Whether one could be an update of the other, with cuts added or removed."""
    return mostly_among([a], [b], same_backends) or mostly_among([b], [a], same_backends)


def _cuts(paths: Sequence[str]) -> Iterator[Entry]:
    for path in paths:
        with contextlib.suppress(CutOff):
            yield from (entry for entry in read_manifest(path) if not entry.problem)
