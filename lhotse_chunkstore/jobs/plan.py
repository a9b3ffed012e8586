"""The first pass: puts each array that the manifests need on the work list, and decides what to do for it.

An array is only checked if the journal has a result for it, and its source is unchanged or gone. Any other is made.
"""

import contextlib
import functools
import os
from itertools import chain

from ..archive.contents import record_at
from ..archive.format import SUFFIX
from ..archive.reader import checked_key
from ..backends.file_state import FileState, look_at
from ..errors import ChunkStoreError, ManifestError
from ..failures import Problem
from ..manifests.references import Address
from ..manifests.writer import file_identity
from ..progress import progress_bar
from .arrays import MadeArray, ManifestLine, Span, Step, join_descriptions, pack_details
from .databases import DiskDict
from .job import JobError
from .pages import ListedNeed, ListedPage, list_page, pages_of
from .run import Run
from .worklist import NewItem


def make_plan(run: Run) -> None:
    """Fills the work list."""
    job, lister = run.job, _Lister(run)
    by_manifest = (pages_of(job.editor, position, job.read(each)) for position, each in enumerate(run.manifests))
    with (
        progress_bar("Listing", " cuts", run.options.progress) as bar,
        contextlib.closing(run.edit(list_page, chain.from_iterable(by_manifest))) as pages,
    ):
        for page in pages:
            lister.add_page(page)
            bar.update(len(page.cuts))


class _Lister:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._look_at = functools.lru_cache(256)(look_at)
        self._last_finish = run.journal.last_finish()
        self._outputs = {file_identity(each.output): each.output for each in run.manifests}
        self._counted_files: DiskDict[None] = DiskDict(run.work.database)

    def add_page(self, page: ListedPage) -> None:
        cuts: list[list[int] | Problem] = []
        for number, label, needs in page.cuts:
            line = ManifestLine(page.manifest, number, label)
            item_ids, first_problem = [], None
            for need in needs:
                if isinstance(need, Problem):
                    first_problem = first_problem or need
                else:
                    item_id, problem = self._add_need(ListedNeed._make(need), line)
                    item_ids.append(item_id)
                    first_problem = first_problem or problem
            if first_problem and self._run.options.dry_run:
                self._run.skip(line, first_problem)  # a real run counts them as it writes
            elif first_problem:
                self._run.stop_unless_skipping(line, first_problem)
            cuts.append(first_problem or item_ids)
        self._run.work.add_page(page.manifest, page.digest, cuts)
        self._run.totals.cuts += len(page.cuts)

    def _add_need(self, need: ListedNeed, line: ManifestLine) -> tuple[int, Problem | None]:
        """Returns the id of the need's item, and the reason why that has failed, if it has."""
        source, span = self._run.job.canonical(Address._make(need.source)), Span._make(need.span)
        found = self._run.work.find(source, span)
        if found is None:
            return self._add_array(source, span, need, line)
        item_id, step, descriptions = found
        if step == Step.NOTHING:
            return item_id, self._run.work.refusal(item_id)
        return item_id, None if need.description in descriptions else self._describe_again(item_id, need)

    def _add_array(
        self, source: Address, span: Span, need: ListedNeed, line: ManifestLine
    ) -> tuple[int, Problem | None]:
        state, payload = self._run.job.admit(source, span, line, FileState._make(need.state), need.pickled_payload)
        if state.identity and (output := self._outputs.get(state.identity)):
            raise ManifestError(f"{output}: it holds arrays of the input. Choose another name for the output.")
        if state.may_change_unseen:  # what was made of it is reused only to finish an interrupted run
            state = state._replace(stamp=f"{state.stamp} {self._last_finish}")

        earlier = self._run.journal.find(source, span)
        if state.problem and state.is_gone and not earlier:
            self._check_for_another_copy(source, span, state.problem)
        is_unchanged = False
        if earlier and earlier.stamp == state.stamp:
            state, is_unchanged = self._follow_links(state, earlier)

        step, problem, lost_source = Step.MAKE, state.problem, None
        if earlier and self._is_present(earlier):
            if state.problem and state.is_gone:
                lost_source = state.problem
                problem = self._why_not_the_same(earlier, need, lost_source)
            if is_unchanged or lost_source:
                step = Step.CHECK

        item = NewItem(
            source=source,
            span=span,
            values=need.values,
            source_values=need.source_values,
            manifest=line.manifest,
            stream=need.stream,
            place=need.place,
            step=step,
            is_lost=lost_source is not None,
            description=need.description,
            details=pack_details(line, state.stamp, earlier, lost_source),
            pickled_payload=payload,
        )
        item_id = self._run.work.add(item)
        self._run.totals.arrays += 1
        if problem:
            self._refuse(item_id, problem)
        elif self._run.options.dry_run and step is Step.MAKE:  # in a real run, the workers count the bytes
            self._count_bytes(state)
        return item_id, problem

    def _check_for_another_copy(self, source: Address, span: Span, lost: Problem) -> None:
        """Raises if a lost source has a copy in another form. Skipping its cuts would drop the only way to that."""
        if source.variant_numbers and (copy := self._run.journal.find(source.stored, span)):
            raise JobError(
                f"{lost}. An earlier run copied it to {copy.file}, without its axis of time. Restore it, or give that "
                "run's output manifest as the input."
            )

    def _refuse(self, item_id: int, problem: Problem) -> None:
        self._run.work.refuse(item_id, problem)
        self._run.totals.failed += 1

    def _count_bytes(self, state: FileState) -> None:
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

    def _describe_again(self, item_id: int, need: ListedNeed) -> Problem | None:
        """Takes a later need for an array, which says something else of it."""
        item = self._run.work.get(item_id).unpacked()
        self._run.work.set_descriptions(item_id, join_descriptions(item.descriptions, (need.description,)))
        if item.result and item.lost_source:
            if problem := self._why_not_the_same(item.result, need, item.lost_source):
                self._refuse(item_id, problem)
            return problem
        return None

    def _why_not_the_same(self, earlier: MadeArray, need: ListedNeed, lost: Problem) -> Problem | None:
        """Returns None if the manifest still describes the array that was made before its source was deleted."""
        is_same = need.description in earlier.descriptions
        if not earlier.descriptions:  # a journal of version 1, so the shape is all that is known
            with contextlib.suppress(ChunkStoreError):
                record = record_at(os.path.join(self._run.folder, earlier.file), earlier.key)
                is_same = record.shape == need.source_shape
        if is_same:
            return None
        text = f"{lost}. The folder has an earlier copy from there, but this manifest describes another"
        return lost._replace(text=text)
