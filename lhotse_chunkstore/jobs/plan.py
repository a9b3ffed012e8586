"""The first pass: puts each array that the manifests need on the work list, and decides what to do for it.

An array is only checked if the journal has a result for it, and its source is unchanged or gone. Any other is made.
"""

import contextlib
import functools
import os
import pickle

from ..archive.contents import record_at
from ..archive.format import SUFFIX
from ..archive.reader import checked_key
from ..backends.file_state import FileState, look_at
from ..errors import ChunkStoreError, ManifestError
from ..failures import Problem
from ..manifests.items import Entry, digest
from ..manifests.references import STORAGE_FIELDS
from ..manifests.writer import file_identity
from ..progress import progress_bar
from .arrays import MadeArray, ManifestLine, Need, Step, WorkItem, join_descriptions
from .databases import DiskDict
from .run import Run


def make_plan(run: Run) -> list[int]:
    """Fills the work list. Returns how many cuts each manifest has, so that the last pass can notice a change."""
    lister, cut_counts = _Lister(run), []
    with progress_bar("Listing", " cuts", run.options.progress) as bar:
        for position, manifests in enumerate(run.manifests):
            cuts = 0
            for entry in run.job.read(manifests):
                cuts += 1
                lister.add_cut(entry, ManifestLine(position, entry.line, entry.label))
                bar.update()
            cut_counts.append(cuts)
    run.totals.cuts = sum(cut_counts)
    return cut_counts


class _Lister:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._look_at = functools.lru_cache(256)(look_at)
        self._last_finish = run.journal.last_finish()
        self._outputs = {file_identity(each.output): each.output for each in run.manifests}
        self._counted_files: DiskDict[None] = DiskDict(run.work.database)

    def add_cut(self, entry: Entry, line: ManifestLine) -> None:
        problem = entry.problem
        for need in self._run.job.needs(entry.item):
            found = need if isinstance(need, Problem) else self._add_need(need, line)
            problem = problem or found
        if problem and self._run.options.dry_run:
            self._run.skip(line, problem)  # a real run counts them as it writes
        elif problem:
            self._run.stop_unless_skipping(line, problem)

    def _add_need(self, need: Need, line: ManifestLine) -> Problem | None:
        description = digest(need.description, STORAGE_FIELDS)
        item = self._run.work.find(need.source, need.span)
        if item is None:
            return self._add_array(need, description, line)
        return item.problem or self._describe_again(item, need, description)

    def _add_array(self, need: Need, description: str, line: ManifestLine) -> Problem | None:
        state, payload = self._run.job.inspect(need, line)
        if state.identity and (output := self._outputs.get(state.identity)):
            raise ManifestError(f"{output}: it holds arrays of the input. Choose another name for the output.")
        if state.may_change_unseen:  # what was made of it is reused only to finish an interrupted run
            state = state._replace(stamp=f"{state.stamp} {self._last_finish}")

        earlier = self._run.journal.find(need.source, need.span)
        is_unchanged = False
        if earlier and earlier.stamp == state.stamp:
            state, is_unchanged = self._follow_links(state, earlier)

        step, problem, lost_source = Step.MAKE, state.problem, None
        if earlier and self._is_present(earlier):
            if state.problem and state.is_gone:
                lost_source = state.problem
                problem = self._why_not_the_same(earlier, need, description, lost_source)
            if is_unchanged or lost_source:
                step = Step.CHECK
        if problem:
            step = Step.NOTHING

        item = WorkItem(
            source=need.source,
            span=need.span,
            values=need.values,
            line=line,
            step=step,
            stamp=state.stamp,
            descriptions=(description,),
            result=earlier,
            lost_source=lost_source,
            problem=problem,
            pickled_payload=pickle.dumps(payload),
        )
        self._run.work.add(item, need.reference.declared_values if need.reference else need.values)
        self._count(step, state)
        return problem

    def _count(self, step: Step, state: FileState) -> None:
        self._run.totals.arrays += 1
        if step is Step.NOTHING:
            self._run.totals.failed += 1
        elif step is Step.MAKE and self._run.options.dry_run:  # in a real run, the workers count the bytes
            is_shared = state.shared and state.identity is not None
            if not is_shared or self._counted_files.add(state.identity):
                self._run.totals.source_bytes += state.size

    def _follow_links(self, state: FileState, earlier: MadeArray) -> tuple[FileState, bool]:
        """Looks at the files behind a source whose own is unchanged. Returns its state, and whether they are too."""
        linked = ((self._look_at(path), stamp) for path, stamp in (earlier.links or {}).items())
        changed = [now for now, stamp in linked if now.stamp != stamp]
        if changed and all(each.is_gone for each in changed):
            return state._replace(problem=changed[0].problem), False
        return state, bool(state.stamp) and earlier.links is not None and not changed

    def _is_present(self, earlier: MadeArray) -> bool:
        """Returns False if its file was removed, or is an archive that was cut short. A worker looks closer."""
        file = self._look_at(os.path.join(self._run.folder, earlier.file))
        if not earlier.file.endswith(SUFFIX):
            return file.problem is None
        key = checked_key(earlier.file, earlier.key)
        return file.size >= key.offset + key.size

    def _describe_again(self, item: WorkItem, need: Need, description: str) -> Problem | None:
        """Takes a later need for an array, which may say something else of it."""
        if description in item.descriptions:
            return None
        problem = None
        if item.result and item.lost_source:
            problem = self._why_not_the_same(item.result, need, description, item.lost_source)
        descriptions = join_descriptions(item.descriptions, (description,))
        self._run.work.update(item._replace(descriptions=descriptions, problem=problem))
        if problem:
            self._run.totals.failed += 1
        return problem

    def _why_not_the_same(self, earlier: MadeArray, need: Need, description: str, lost: Problem) -> Problem | None:
        """Returns None if the manifest still describes the array that was made before its source was deleted."""
        is_same = description in earlier.descriptions
        if not earlier.descriptions and need.reference:  # a journal of version 1, so the shape is all that is known
            with contextlib.suppress(ChunkStoreError):
                record = record_at(os.path.join(self._run.folder, earlier.file), earlier.key)
                is_same = record.shape == need.reference.declared_shape
        if is_same:
            return None
        text = f"{lost}. The folder has an earlier copy from there, but this manifest describes another"
        return lost._replace(text=text)
