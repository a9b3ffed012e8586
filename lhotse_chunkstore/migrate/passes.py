"""A migration's three passes: list the arrays, copy them, rewrite the manifest."""

import contextlib
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass, field

from .. import storage_types
from ..archive.keys import parse_key
from ..archive.paths import local_path
from ..errors import ChunkStoreError, ManifestError, MigrationError
from ..manifests.problems import place
from ..manifests.reading import Entry, read_manifest
from ..manifests.references import references, unusable
from ..manifests.writing import replacing, write_manifest
from ..progress import progress_bar
from ..workers import Workers
from .journal import Copy, Journal
from .planning import Planner, joined
from .report import MigrationReport
from .tasks import Outcome, Settings
from .worker import run_task
from .worklist import Listed, WorkList

CARRY_ON = "Finished work is kept: run the same command again to carry on."
_MOST_PROBLEMS = 100


@dataclass
class Run:
    source: str
    output: str
    folder: str
    journal: Journal
    work: WorkList
    skip_errors: bool
    progress: bool
    report: MigrationReport = field(default_factory=MigrationReport)
    remarks: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.planner = Planner(self.journal, self.work, self.report, self.output, local_path(self.folder))

    def plan(self) -> None:
        with progress_bar("Listing", " cuts", self.progress) as bar:
            for entry in read_manifest(self.source):
                self.report.cuts += 1
                if problem := self.planner.add(entry):
                    self._leave_out(
                        entry.line, entry.label, problem, ManifestError if entry.problem else MigrationError
                    )
                bar.update()

    def copy(self, workers: Workers, settings: Settings) -> None:
        total = self.planner.to_copy + self.planner.to_check
        with progress_bar("Copying" if self.planner.to_copy else "Checking", " arrays", self.progress, total, 0) as bar:
            outcomes = workers.map(run_task, self.planner.tasks(settings), ordered=False)
            with contextlib.closing(outcomes):
                while outcome := self._next(outcomes, workers):
                    self._record(outcome)
                    bar.update(len(outcome.copied) + len(outcome.confirmed) + len(outcome.unreadable))

    def _next(self, outcomes: Iterator[Outcome], workers: Workers) -> Outcome | None:
        try:
            return next(outcomes, None)
        except Exception as error:
            if workers.executor is None or isinstance(error, sqlite3.Error):
                raise
            died = isinstance(error, (BrokenExecutor, CancelledError))
            cause = "a worker died, perhaps for lack of memory" if died else f"a worker failed ({error!r:.500})"
            raise MigrationError(f"{self.source}: {cause}. {CARRY_ON}") from error

    def _record(self, outcome: Outcome) -> None:
        report, news = self.report, []
        for listed in map(self.work.get, outcome.confirmed):
            assert listed.copy
            report.reused += 1
            descriptions = joined(listed.copy.descriptions, listed.descriptions)
            if not listed.source_problem and descriptions != listed.copy.descriptions:
                news.append(self._settle(listed, listed.copy._replace(descriptions=descriptions)))
        for copied in outcome.copied:
            listed, key = self.work.get(copied.id), parse_key(copied.key)
            earlier = listed.copy.descriptions if listed.copy and listed.copy.key == copied.key else ""
            descriptions = joined(listed.descriptions, earlier)
            copy = Copy(listed.stamp, copied.archive, copied.key, copied.lossless, copied.links, descriptions)
            news.append(self._settle(listed, copy))
            self.remarks.update(copied.remarks)
            report.copied += copied.written
            report.reused += not copied.written
            if copied.written and key:
                report.source_bytes += copied.source_bytes
                report.stored_bytes += key.size
        self.journal.add_copies(news)
        if outcome.failure:
            raise MigrationError(f"{outcome.failure} {CARRY_ON}")
        for array, problem in outcome.unreadable:
            listed = self.work.get(array)
            self._leave_out(listed.line, listed.label, problem)
            self.work.update(listed._replace(problem=problem))
            report.unreadable += 1

    def _settle(self, listed: Listed, copy: Copy) -> tuple[str, str, str, Copy]:
        """Makes this the copy that the output refers to, and returns its entry for the journal."""
        self.work.update(listed._replace(copy=copy))
        storage_type, path, _ = self.work.source(listed.source)
        return storage_type, path, listed.key, copy

    def rewrite(self) -> None:
        report, listing = self.report, self.output + ".skipped.txt"
        report.skipped, report.problems, cuts = 0, [], 0
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(progress_bar("Writing", " cuts", self.progress, report.cuts))
            add, note = stack.enter_context(write_manifest(self.output)), None
            for entry in read_manifest(self.source):
                cuts += 1
                if problem := entry.problem or self._redirect(entry):
                    note = note or stack.enter_context(replacing(listing))
                    note(f"{self._leave_out(entry.line, entry.label, problem)}\n".encode(errors="backslashreplace"))
                    report.skipped_list = listing
                else:
                    add(entry.item)
                bar.update()
            if cuts != report.cuts:
                raise self._manifest_changed()
            if report.skipped == cuts > 0:
                raise MigrationError(
                    f"{self.source}: none of its {cuts:,} cuts can be migrated, so {self.output} was not written. "
                    f"The first: {report.problems[0]}"
                )
        if not report.skipped:
            with contextlib.suppress(FileNotFoundError):
                os.remove(listing)

    def _redirect(self, entry: Entry) -> str:
        """Points the entry at the copies. Returns the reason, if it cannot."""
        for reference in references(entry.item):
            if problem := unusable(reference):
                return problem
            source = self.planner.source(reference["storage_type"], reference["storage_path"])[0]
            listed = self.work.find(source, reference["storage_key"])
            if listed is None:
                raise self._manifest_changed()
            if listed.problem:
                return listed.problem
            copy = listed.copy
            assert copy
            reference["storage_type"] = storage_types.LOSSLESS if copy.lossless else storage_types.LOSSY
            reference["storage_path"] = os.path.join(self.folder, copy.archive)
            reference["storage_key"] = copy.key
        return ""

    def _leave_out(self, line: int, label: str, problem: str, kind: type[ChunkStoreError] = MigrationError) -> str:
        message = f"{place(self.source, line, label)}: {problem}."
        if not self.skip_errors:
            raise kind(f"{message} --skip-errors goes on without such cuts.")
        self.report.skipped += 1
        if len(self.report.problems) < _MOST_PROBLEMS:
            self.report.problems.append(message)
        return message

    def _manifest_changed(self) -> ManifestError:
        return ManifestError(f"{self.source}: it changed during the migration. {CARRY_ON}")
