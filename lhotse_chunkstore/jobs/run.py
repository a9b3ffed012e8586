"""One run of a job: what its three passes share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import ManifestError
from ..failures import Failure, Problem
from ..manifests.corpus import ManifestPair
from ..manifests.items import name_line
from ..redaction import redact
from .arrays import ManifestLine
from .job import Job, JobError, Options
from .journal import Journal
from .report import Totals
from .worklist import WorkList

#: The messages that a report keeps. The lists beside the outputs have them all.
_MOST_PROBLEMS = 100


@dataclass
class Run:
    """A job, its open databases, and its counts so far."""

    job: Job
    manifests: Sequence[ManifestPair]
    #: The storage folder's real path.
    folder: str
    options: Options
    journal: Journal
    work: WorkList
    totals: Totals = field(default_factory=Totals)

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
