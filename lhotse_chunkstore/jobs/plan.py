"""The first pass: puts each array that the manifests need on the work list, and decides what to do for it."""

import contextlib
import functools
import os
from dataclasses import dataclass, field

from .. import storage_types
from ..archive.contents import record_at
from ..archive.reader import checked_key
from ..backends.files import FileState, look_at
from ..errors import ChunkStoreError, ManifestError
from ..failures import Problem
from ..manifests.items import Entry, digest
from ..manifests.references import STORAGE_FIELDS
from ..manifests.writer import file_identity
from ..progress import progress_bar
from .job import Need, Stored
from .journal import JournalEntry, join_descriptions
from .run import Run
from .worklist import ManifestLine, Step, WorkItem


@dataclass
class Plan:
    """What the listing found."""

    #: For each manifest, so that a change before the last pass is noticed.
    cuts: list[int] = field(default_factory=list)
    #: Of the sources of the arrays to make.
    source_bytes: int = 0


def list_arrays(run: Run) -> Plan:
    lister = _Lister(run)
    with progress_bar("Listing", " cuts", run.options.progress) as bar:
        for position, manifests in enumerate(run.manifests):
            cuts = 0
            for entry in run.job.read(manifests):
                cuts += 1
                lister.add_cut(entry, ManifestLine(position, entry.line, entry.label))
                bar.update()
            lister.plan.cuts.append(cuts)
    run.totals.cuts = sum(lister.plan.cuts)
    return lister.plan


class _Lister:
    def __init__(self, run: Run) -> None:
        self.plan = Plan()
        self._run = run
        self._look_at = functools.lru_cache(256)(look_at)
        self._last_finish = run.journal.last_finish()
        self._outputs = {file_identity(each.output): each.output for each in run.manifests}

    def add_cut(self, entry: Entry, mention: ManifestLine) -> None:
        needs = self._run.job.needs(entry.item)
        problems = [need if isinstance(need, Problem) else self._add_need(need, mention) for need in needs]
        problem = entry.problem or next(filter(None, problems), None)
        if problem and self._run.options.dry_run:
            self._run.skip(mention, problem)  # a real run counts them as it writes
        elif problem:
            self._run.stop_unless_skipping(mention, problem)

    def _add_need(self, need: Need, mention: ManifestLine) -> Problem | None:
        description = digest(need.description, STORAGE_FIELDS)
        item = self._run.work.find(need.array)
        if item is None:
            return self._add_array(need, description, mention)
        return item.problem or self._describe_again(item, need, description)

    def _add_array(self, need: Need, description: str, mention: ManifestLine) -> Problem | None:
        source = self._run.job.inspect(need)
        if source.identity and (output := self._outputs.get(source.identity)):
            raise ManifestError(f"{output}: it holds arrays of the input. Choose another name for the output.")
        if source.may_change_unseen:  # what was made of it is reused only to finish an interrupted run
            source = source._replace(stamp=f"{source.stamp} {self._last_finish}")
        entry = self._run.journal.find(need.array)
        if entry and source.stamp == entry.stamp:
            source, is_unchanged = self._follow_links(source, entry)
        else:
            is_unchanged = False
        usable = entry if entry and self._is_present(entry.stored) else None

        problem, lost_source = source.problem, None
        if usable and source.problem and source.is_gone:
            lost_source = source.problem
            problem = self._why_not_the_same(usable, need, description, lost_source)
        if problem:
            step = Step.NOTHING
        elif usable and (is_unchanged or lost_source):
            step = Step.CHECK
        else:
            step = Step.MAKE

        item = WorkItem(
            need.array, source.stamp, need.values, mention, step, lost_source, (description,), problem, entry
        )
        self._run.work.add(item)
        self._count(step, source)
        return problem

    def _count(self, step: Step, source: FileState) -> None:
        self._run.totals.arrays += 1
        if step is Step.NOTHING:
            self._run.totals.failed += 1
        elif step is Step.MAKE:
            shared_file = source.identity if source.shared else None
            if shared_file is None or self._run.work.is_new_file(shared_file):
                self.plan.source_bytes += source.size

    def _follow_links(self, source: FileState, entry: JournalEntry) -> tuple[FileState, bool]:
        """For a source whose own file is unchanged: its state with the files behind it, and whether they are too."""
        changed = [
            state for path, stamp in (entry.links or {}).items() if (state := self._look_at(path)).stamp != stamp
        ]
        if changed and all(state.is_gone for state in changed):
            return source._replace(problem=changed[0].problem), False
        return source, bool(source.stamp) and entry.links is not None and not changed

    def _is_present(self, stored: Stored) -> bool:
        """False if its file was removed, or is an archive that was cut short. A worker looks closer."""
        file = self._look_at(os.path.join(self._run.folder, stored.file))
        if stored.storage_type not in storage_types.OURS:
            return file.problem is None
        key = checked_key(stored.file, stored.key)
        return file.size >= key.offset + key.size

    def _describe_again(self, item: WorkItem, need: Need, description: str) -> Problem | None:
        """For a later mention of an array, which need not say the same of it."""
        if description in item.descriptions:
            return None
        problem = None
        if item.entry and item.lost_source:
            problem = self._why_not_the_same(item.entry, need, description, item.lost_source)
        descriptions = join_descriptions(item.descriptions, [description])
        self._run.work.update(item._replace(descriptions=descriptions, problem=problem))
        if problem:
            self._run.totals.failed += 1
        return problem

    def _why_not_the_same(self, entry: JournalEntry, need: Need, description: str, lost: Problem) -> Problem | None:
        """A source that was deleted after its array was made is no loss, if the manifest still describes that array."""
        is_same = description in entry.descriptions
        if not entry.descriptions and need.reference:  # a journal of version 1, so the shape is all that is known
            with contextlib.suppress(ChunkStoreError):
                record = record_at(os.path.join(self._run.folder, entry.stored.file), entry.stored.key)
                is_same = record.shape == need.reference.declared_shape
        if is_same:
            return None
        return lost._replace(
            text=f"{lost}. The folder has an earlier copy from there, but this manifest describes another"
        )
