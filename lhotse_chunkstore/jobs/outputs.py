"""The last pass, which writes the manifests, and the guard on what they would replace."""

import contextlib
import os

from ..errors import ManifestError
from ..foreign.files import look_at
from ..manifests.overwriting import check_replaceable
from ..manifests.problems import Problem
from ..manifests.reading import Entry
from ..manifests.writing import replacing, write_manifest
from ..progress import ProgressBar, progress_bar
from .job import CARRY_ON, Job, JobError, ManifestPair, Need, Stored
from .journal import Journal
from .listing import Plan
from .run import Run
from .worklist import Mention


class OutputGuard:
    """Refuses to let a job replace a manifest, unless that is an earlier output of the same job."""

    def __init__(self, job: Job, manifests: ManifestPair, overwrite: bool) -> None:
        self._job = job
        self._manifests = manifests
        self._overwrite = overwrite
        self._accepted_stamp = ""

    def check(self, journal: Journal | None) -> None:
        """Call it again before writing: another job may have put a file there meanwhile."""
        stamp = look_at(self._manifests.output).stamp
        if not self._overwrite and stamp != self._accepted_stamp:
            check_replaceable(self._manifests.output, lambda: self._is_earlier_output(journal, stamp))
            self._accepted_stamp = stamp

    def _is_earlier_output(self, journal: Journal | None, stamp: str) -> bool:
        if next(self._job.read(self._manifests), None) is None:
            return False  # an empty input would only destroy it
        if journal and journal.has_output(self._manifests, stamp):
            return True
        return self._job.is_earlier_output(self._manifests)


def write_outputs(run: Run, plan: Plan, guards: list[OutputGuard]) -> None:
    with progress_bar("Writing", " cuts", run.options.progress, total=run.totals.cuts) as bar:
        for position, manifests in enumerate(run.manifests):
            guards[position].check(run.journal)
            if _write_output(run, position, plan.cuts[position], bar):
                run.journal.add_output(manifests, look_at(manifests.output).stamp)
                run.job.wrote(manifests)
            else:
                run.totals.unwritten += 1


def _write_output(run: Run, position: int, listed_cuts: int, bar: ProgressBar) -> bool:
    """False for one of several manifests that has no cut left."""
    manifests = run.manifests[position]
    skipped_list = manifests.output + ".skipped.txt"
    cuts = kept = 0
    first_message = write_message = None
    with contextlib.ExitStack() as stack:
        add = stack.enter_context(write_manifest(manifests.output, unless_empty=listed_cuts > 0))
        for entry in run.job.read(manifests):
            cuts += 1
            if problem := entry.problem or _rewrite(run, entry, manifests):
                message = run.skip(Mention(position, entry.line, entry.label), problem)
                first_message = first_message or message
                write_message = write_message or stack.enter_context(replacing(skipped_list))
                write_message(f"{message}\n".encode(errors="backslashreplace"))
            else:
                kept += 1
                add(entry.item)
            bar.update()
        if cuts != listed_cuts:
            raise _input_changed(run, manifests)
        if cuts and not kept and len(run.manifests) == 1:
            raise JobError(
                f"{manifests.input}: none of its {cuts:,} cuts can be {run.job.wording.participle}, so "
                f"{manifests.output} was not written. The first: {first_message}"
            )
    if kept < cuts:
        run.totals.skipped_lists.append(skipped_list)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(skipped_list)
    return kept > 0 or not cuts


def _rewrite(run: Run, entry: Entry, manifests: ManifestPair) -> Problem | None:
    """Points the entry at its arrays, or says why it cannot."""
    results: list[tuple[Need, Stored | None]] = []
    for need in run.job.needs(entry.item):
        if isinstance(need, Problem):
            return need
        item = run.work.find(need.array)
        if item is None:
            raise _input_changed(run, manifests)
        if item.problem:
            return item.problem
        results.append((need, item.entry.stored if item.entry else None))
    run.job.rewrite(entry.item, results)
    return None


def _input_changed(run: Run, manifests: ManifestPair) -> ManifestError:
    return ManifestError(f"{manifests.input}: it changed during the {run.job.wording.noun}. {CARRY_ON}")
