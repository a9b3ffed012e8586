"""One run of a job: what its three passes share, and what they count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from ..errors import ManifestError
from ..failures import Failure, Problem
from ..manifests.corpus import ManifestPair
from ..manifests.items import name_line
from ..redaction import redact
from .job import Job, JobError
from .journal import Journal
from .worklist import ManifestLine, WorkList

#: A report keeps this many messages. The lists beside the outputs have them all.
_MOST_PROBLEMS = 100


@dataclass(frozen=True)
class Options:
    """What every job's user can choose. ``executor`` is a Dask client or a ``concurrent.futures`` executor."""

    jobs: int = 1
    executor: object = None
    scheduler: str | None = None
    skip_errors: bool = False
    dry_run: bool = False
    overwrite: bool = False
    progress: bool = True
    #: Local processes start afresh and are not forked, as CUDA needs.
    spawn: bool = False

    def __post_init__(self) -> None:
        if self.jobs < 1 or (self.scheduler and self.executor is not None):
            raise ValueError("Give jobs of 1 or more, and one scheduler or executor.")


@dataclass
class Totals:
    """``arrays`` counts distinct arrays: those ``made`` now, ``reused`` from the folder, ``unneeded`` and ``failed``.

    In a dry run, ``made``, ``made_values``, ``reused`` and ``source_bytes`` tell what a real run would do.
    """

    cuts: int = 0
    arrays: int = 0
    made: int = 0
    reused: int = 0
    unneeded: int = 0
    failed: int = 0
    #: The values of those made, as their needs gave them.
    made_values: int = 0
    #: Of those reused, the ones whose sources are gone.
    without_source: int = 0
    #: Arrays that had to be made again, because their earlier results were damaged.
    repaired: int = 0
    source_bytes: int = 0
    stored_bytes: int = 0
    remarks: Counter[Enum] = field(default_factory=Counter)
    #: Cuts that were left out, the first few reasons, and the files that list them all.
    skipped: int = 0
    problems: list[str] = field(default_factory=list)
    skipped_lists: list[str] = field(default_factory=list)
    #: Manifests that lost all their cuts.
    unwritten: int = 0

    @property
    def skipped_list(self) -> str | None:
        return next(iter(self.skipped_lists), None)

    def notes(self, remarks: type[Enum], **fields: object) -> list[str]:
        """Fills in the value of each of a job's ``remarks`` that applies. They include GONE and REPAIRED."""
        counts = {**self.remarks, remarks["GONE"]: self.without_source, remarks["REPAIRED"]: self.repaired}
        return [remark.value.format(count=f"{counts[remark]:,}", **fields) for remark in remarks if counts.get(remark)]


@dataclass
class Run:
    job: Job
    manifests: Sequence[ManifestPair]
    #: The storage folder's real path.
    folder: str
    options: Options
    journal: Journal
    work: WorkList
    totals: Totals = field(default_factory=Totals)

    def stop_unless_skipping(self, mention: ManifestLine, problem: Problem) -> None:
        if not (self.options.skip_errors or self.options.dry_run):
            error = ManifestError if problem.failure in (Failure.BAD_LINE, Failure.NOT_A_CUT) else JobError
            raise error(f"{self._message(mention, problem)} --skip-errors goes on without such cuts.")

    def skip(self, mention: ManifestLine, problem: Problem) -> str:
        """Counts a cut as left out, and returns the message that says why."""
        self.stop_unless_skipping(mention, problem)
        message = self._message(mention, problem)
        self.totals.skipped += 1
        if len(self.totals.problems) < _MOST_PROBLEMS:
            self.totals.problems.append(message)
        return message

    def _message(self, mention: ManifestLine, problem: Problem) -> str:
        return redact(f"{name_line(self.manifests[mention.manifest].input, mention.line, mention.label)}: {problem}.")
