"""One run of a job: what its three passes share."""

import contextlib
import sqlite3
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TypeVar

from ..errors import ChunkStoreError, ManifestError
from ..failures import Failure, Problem
from ..manifests.corpus import ManifestPair
from ..manifests.items import name_line
from ..redaction import redact
from .arrays import ManifestLine
from .executors import Workers
from .job import CARRY_ON, Job, JobError, Options
from .journal import Journal
from .report import Totals
from .worklist import WorkList

_Work = TypeVar("_Work")
_Result = TypeVar("_Result")

#: The messages that a report keeps. The lists beside the outputs have them all.
_MOST_PROBLEMS = 100


@dataclass
class Run:
    """A job, its open databases, its workers, and its counts so far."""

    job: Job
    manifests: Sequence[ManifestPair]
    #: The storage folder's real path.
    folder: str
    options: Options
    journal: Journal
    work: WorkList
    workers: Workers
    totals: Totals = field(default_factory=Totals)

    def on_workers(
        self, function: Callable[[_Work], _Result], work: Iterable[_Work], ordered: bool
    ) -> Generator[list[_Result], None, None]:
        """Does what ``Workers.bursts`` does, and restates the failure of a worker as a JobError."""
        try:
            yield from self.workers.bursts(function, work, ordered)
        except Exception as error:
            if self.workers.executor is None or isinstance(error, (sqlite3.Error, ChunkStoreError)):
                raise
            died = isinstance(error, (BrokenExecutor, CancelledError))
            cause = "a worker died, perhaps for lack of memory" if died else f"a worker failed ({error!r:.500})"
            subject = self.manifests[0].input if len(self.manifests) == 1 else self.folder
            raise JobError(f"{subject}: {cause}. {CARRY_ON}") from error

    def edit(self, function: Callable[[_Work], _Result], pages: Iterable[_Work]) -> Generator[_Result, None, None]:
        """Yields the result for each page, in order.

        The first page stays here, so that neither a small input nor a slip in the first lines waits for a worker.
        """
        pages = iter(pages)
        yield from map(function, islice(pages, 1))
        if self.workers.executor is not None and self.job.editor.can_travel():
            with contextlib.closing(self.on_workers(function, pages, ordered=True)) as bursts:
                yield from chain.from_iterable(bursts)
        else:
            yield from map(function, pages)

    def stop_unless_skipping(self, line: ManifestLine, problem: Problem) -> None:
        """Raises an error that names the line, unless the user lets such cuts be left out."""
        if not (self.options.skip_errors or self.options.dry_run):
            error = ManifestError if problem.failure in (Failure.BAD_LINE, Failure.NOT_A_CUT) else JobError
            raise error(f"{self._message(line, problem)} --skip-errors goes on without such cuts.")

    def skip(self, line: ManifestLine, problem: Problem) -> str:
        """Counts a cut as left out, and returns the message that says why."""
        self.stop_unless_skipping(line, problem)
        message = self._message(line, problem)
        self.totals.skipped += 1
        if len(self.totals.problems) < _MOST_PROBLEMS:
            self.totals.problems.append(message)
        return message

    def _message(self, line: ManifestLine, problem: Problem) -> str:
        return redact(f"{name_line(self.manifests[line.manifest].input, line.number, line.label)}: {problem}.")
