"""Turns a manifest's references into the work list, and the work list into tasks."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from .. import storage_types
from ..archive.format import pack_name
from ..archive.listing import record_at
from ..archive.paths import is_remote
from ..archive.reading import checked_key
from ..errors import ChunkStoreError, ManifestError
from ..manifests.reading import Entry, Item
from ..manifests.references import (
    STORAGE_FIELDS,
    declared_shape,
    declared_values,
    digest,
    is_image,
    stored_things,
    unusable,
)
from .journal import Copy, Journal
from .links import HDF5, changed_link
from .locating import BUILT_IN, KALDI, Located, Locator, canonical_path
from .report import MigrationReport
from .tasks import Settings, Task, Wanted
from .worklist import CHECK, COPY, NOTHING, Listed, WorkList, storable

#: A task is the most work that a crash loses, and the longest that an HDF5 file stays open.
TASK_ARRAYS = 256
TASK_VALUES = 1 << 25
#: An array that manifests describe in more ways than this needs its source for the others.
_MOST_DESCRIPTIONS = 64


def joined(descriptions: str, more: str) -> str:
    return " ".join(list(dict.fromkeys(f"{descriptions} {more}".split()))[:_MOST_DESCRIPTIONS])


class Planner:
    def __init__(self, journal: Journal, work: WorkList, report: MigrationReport, output: str, folder: str) -> None:
        self._journal, self._work, self._report, self._output, self._folder = journal, work, report, output, folder
        self._output_exists = os.path.exists(output)
        self._locator = Locator()
        self._readers: dict[str, Any] = {}
        #: Arrays to copy, and arrays whose earlier copies are to be checked.
        self.to_copy = self.to_check = 0
        self.bytes_to_copy = 0
        #: The id and the canonical path of a source.
        self.source = functools.lru_cache(1024)(self._source)

    def _source(self, storage_type: str, path: str) -> tuple[int, str]:
        path = canonical_path(storage_type, path)
        return self._work.source_id(storage_type, path), path

    def add(self, entry: Entry) -> str:
        """Lists the entry's arrays. Returns the first reason why it cannot be migrated, if there is one."""
        problems = [
            unusable(reference) or self._add_array(entry, reference, digest(described, STORAGE_FIELDS))
            for reference, described in stored_things(entry.item)
            if not is_image(reference)
        ]
        return entry.problem or next(filter(None, problems), "")

    def _add_array(self, entry: Entry, reference: Item, description: str) -> str:
        kind, key = reference["storage_type"], reference["storage_key"]
        source, path = self.source(kind, reference["storage_path"])
        if listed := self._work.find(source, key):
            return listed.problem or self._describe_again(listed, reference, description)
        location, found = self._locate(kind, source, path, key)
        if self._output_exists and found.stamp and found.file and os.path.samefile(found.file, self._output):
            raise ManifestError(f"{self._output}: it holds arrays of the input. Choose another name for the output.")
        copy = self._journal.find(kind, path, key)
        if copy and found.stamp == copy.stamp and kind in HDF5:
            found = self._behind_links(found, copy)
        usable = copy is not None and self._has_room_for(copy)
        gone, problem = found.problem if found.gone and usable else "", found.problem
        if copy and gone:
            problem = self._why_not_the_same(copy, reference, description, gone)
        unchanged = copy is not None and bool(found.stamp) and found.stamp == copy.stamp and not found.changed_behind
        step = NOTHING if problem else CHECK if gone or (usable and unchanged) else COPY
        size, place = declared_values(reference), (entry.line, storable(entry.label))
        self._work.add(
            Listed(None, source, key, location, found.stamp, size, *place, description, step, gone, problem, copy)
        )
        self._report.arrays += 1
        self._report.unreadable += bool(problem)
        self.to_check += step == CHECK
        if step == COPY:
            self.to_copy += 1
            self.bytes_to_copy += found.size if not found.shared or self._work.first_sight(found.file) else 0
        if step != NOTHING:
            self._work.offer_witness(source, key, size)
        return problem

    def _behind_links(self, found: Located, copy: Copy) -> Located:
        """For an HDF5 file that is itself as it was."""
        link = changed_link(copy.links or "", self._locator.look)
        if link and link.gone:
            return found._replace(problem=link.problem, gone=True)
        return found._replace(changed_behind=link is not None or copy.links is None)

    def _has_room_for(self, copy: Copy) -> bool:
        """False if its archive was removed or cut short. A worker looks closer."""
        key = checked_key(copy.archive, copy.key)
        return self._locator.look(os.path.join(self._folder, copy.archive)).size >= key.offset + key.size

    def _describe_again(self, listed: Listed, reference: Item, description: str) -> str:
        """For a later reference to an array, which need not say the same of it."""
        if description in listed.descriptions:
            return ""
        problem = ""
        if listed.copy and listed.source_problem:
            problem = self._why_not_the_same(listed.copy, reference, description, listed.source_problem)
        self._work.update(listed._replace(descriptions=joined(listed.descriptions, description), problem=problem))
        self._report.unreadable += bool(problem)
        self.to_check -= bool(problem)
        return problem

    def _why_not_the_same(self, copy: Copy, reference: Item, description: str, gone: str) -> str:
        """A source that was deleted after its copy is no loss, if the manifest still describes that array."""
        same = description in copy.descriptions
        if not copy.descriptions:  # a journal of version 1, so the shape is all that is known
            with contextlib.suppress(ChunkStoreError):
                same = record_at(os.path.join(self._folder, copy.archive), copy.key).shape == declared_shape(reference)
        return "" if same else f"{gone}. The folder has an earlier copy from there, but this manifest describes another"

    def _locate(self, kind: str, source: int, path: str, key: str) -> tuple[str, Located]:
        if kind not in BUILT_IN and not self._find_reader(kind):
            return "", Located(
                problem=f"no reader is registered for storage_type {kind!r}. "
                "Import its module first, or name it with --import"
            )
        found = self._locator.locate(kind, path, key)
        if kind != KALDI or not path.endswith(".scp") or found.problem:
            return "", found
        location = self._work.script_location(source, path, key)
        if location is None:
            return "", Located(problem=f"{path}: it has no key {key[:80]!r}. Restore it, or extract the cut again")
        location = canonical_path(kind, location)
        return location, self._locator.locate(kind, location, key)

    def _find_reader(self, kind: str) -> bool:
        from lhotse.features.io import get_reader

        if reader := get_reader(kind):
            self._readers[kind] = reader
        return reader is not None

    def tasks(self, settings: Settings) -> Iterator[Task]:
        arrays: list[Wanted] = []
        values = 0
        has_strays = self._journal.has_strays()
        describe = functools.lru_cache(1)(self._work.source)
        for listed in self._work.pending():
            kind, path, witness = describe(listed.source)
            earlier = [(listed.copy.archive, listed.copy.key)] if listed.copy else []
            if has_strays and listed.step == COPY:
                earlier += self._journal.strays(_record_name(kind, path, listed.key))
            state = earlier, listed.step == CHECK, listed.source_problem
            arrays.append(Wanted(listed.id or 0, kind, path, listed.key, listed.location, witness, *state))
            values += listed.size
            if len(arrays) >= TASK_ARRAYS or values >= TASK_VALUES:
                yield Task(settings, arrays, self._readers)
                arrays, values = [], 0
        if arrays:
            yield Task(settings, arrays, self._readers)


def _record_name(kind: str, path: str, key: str) -> str:
    """The name that the copier gives an array's record."""
    if kind in storage_types.OURS and not is_remote(path):
        with contextlib.suppress(ChunkStoreError):
            return record_at(path, key).name
    return pack_name(key).decode()
