"""Turns a manifest's references into the work list, and the work list into tasks."""

import functools
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..archive.keys import parse_key
from ..errors import ManifestError
from ..manifests.reading import Entry, Item
from ..manifests.references import declared_rows, declared_values, incomplete, references
from .journal import Journal
from .locating import BUILT_IN, KALDI, Located, Locator, canonical_path
from .report import MigrationReport
from .tasks import Settings, Task, Wanted
from .worklist import Listed, WorkList, storable

#: A task is the most work that a crash loses, and the longest that an HDF5 file stays open.
TASK_ARRAYS = 256
TASK_VALUES = 1 << 25


class Planner:
    def __init__(self, journal: Journal, work: WorkList, report: MigrationReport, output: str) -> None:
        self._journal, self._work, self._report, self._output = journal, work, report, output
        self._output_exists = os.path.exists(output)
        self._locator = Locator()
        self._readers: dict[str, Any] = {}
        self.remarks: Counter[str] = Counter()
        self.pending = 0
        self.pending_bytes = 0
        #: The id and the canonical path of a source.
        self.source = functools.lru_cache(1024)(self._source)

    def _source(self, storage_type: str, path: str) -> tuple[int, str]:
        path = canonical_path(storage_type, path)
        return self._journal.source_id(storage_type, path), path

    def add(self, entry: Entry) -> str:
        """Lists the entry's arrays. Returns the first reason why it cannot be migrated, if there is one."""
        problems = [incomplete(each) or self._add_array(entry, each) for each in references(entry.item)]
        return entry.problem or next(filter(None, problems), "")

    def _add_array(self, entry: Entry, reference: Item) -> str:
        kind, key = reference["storage_type"], reference["storage_key"]
        source, path = self.source(kind, reference["storage_path"])
        if listed := self._work.find(source, key):
            return listed.problem
        location, found = self._locate(kind, source, path, key)
        if self._output_exists and found.stamp and found.file and os.path.samefile(found.file, self._output):
            raise ManifestError(f"{self._output}: it holds arrays of the input. Choose another name for the output.")
        copy = self._journal.find(source, key)
        reused = copy is not None and bool(found.stamp) and found.stamp == copy.stamp
        # A source that was deleted after its copy is no loss, if the manifest still describes that array.
        if copy and found.gone and (stored := parse_key(copy.key)) and stored.rows == declared_rows(reference):
            reused = True
            self.remarks["gone"] += 1
        problem = "" if reused else found.problem
        pending, size = not reused and not problem, declared_values(reference)
        label = storable(entry.label)
        self._work.add(Listed(None, source, key, location, found.stamp, size, entry.line, label, pending, problem))
        self._report.arrays += 1
        self._report.reused += reused
        self._report.unreadable += bool(problem)
        if pending:
            self.pending += 1
            self.pending_bytes += found.size if not found.shared or self._work.first_sight(found.file) else 0
            self._journal.offer_witness(source, key, size)
        return problem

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
        describe = functools.lru_cache(1)(self._journal.source)
        for listed in self._work.pending():
            kind, path, witness = describe(listed.source)
            copy = self._journal.find(listed.source, listed.key)
            earlier = (copy.archive, copy.key) if copy else (None, None)
            arrays.append(Wanted(listed.id or 0, kind, path, listed.key, listed.location, witness, *earlier))
            values += listed.size
            if len(arrays) >= TASK_ARRAYS or values >= TASK_VALUES:
                yield Task(settings, arrays, self._readers)
                arrays, values = [], 0
        if arrays:
            yield Task(settings, arrays, self._readers)
