"""What a job did: the fields that every job's report has, and the counts from which a run fills them."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

_Report = TypeVar("_Report", bound="JobReport")


@dataclass
class JobReport:
    """What every job tells its caller. In a dry run, it is what a real run would do."""

    cuts: int = 0
    #: The distinct arrays that the cuts need, and those of them that the folder held already.
    arrays: int = 0
    reused: int = 0
    #: The cuts that were left out.
    skipped: int = 0
    #: The bytes that were added to the folder.
    stored_bytes: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    #: The first 100 reasons for leaving a cut out, and the file that has them all.
    problems: list[str] = field(default_factory=list)
    skipped_list: str | None = None


@dataclass
class Totals(JobReport):
    """The counts of one run. Each of the ``arrays`` is ``made``, ``reused``, ``unneeded`` or ``failed``."""

    made: int = 0
    unneeded: int = 0
    failed: int = 0
    #: The values of the arrays that were made, as their needs gave them, and the bytes of their sources.
    made_values: int = 0
    source_bytes: int = 0
    #: The arrays that had to be made again, because their earlier results were damaged.
    repaired: int = 0
    #: For each of the workers' notes, the arrays that it applies to.
    note_counts: Counter[str] = field(default_factory=Counter)
    #: The manifests that lost some of their cuts, and those that lost all.
    incomplete_manifests: int = 0
    unwritten_manifests: int = 0

    def add_task(self, task: "Totals") -> None:
        """Adds the counts of one task."""
        for name in ("made", "reused", "unneeded", "repaired", "made_values", "source_bytes", "stored_bytes"):
            setattr(self, name, getattr(self, name) + getattr(task, name))
        self.note_counts.update(task.note_counts)

    def report(self, report_class: type[_Report], **own_fields: Any) -> _Report:
        """Returns a job's public report, given the fields that only that job has."""
        shared_fields = {each.name: getattr(self, each.name) for each in fields(JobReport)}
        return report_class(**(shared_fields | own_fields))
