"""What ``migrate`` and ``export`` print."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..export.report import ExportReport
from ..manifests.formats import format_of
from ..migrate.report import MigrationReport
from .output import finish_job, size_text


class Verbs(NamedTuple):
    """As in "3 to copy", "3 copied", and "3 cuts cannot be migrated"."""

    plain: str
    done: str
    of_cuts: str


def finish_copy(report: MigrationReport | ExportReport, made: int, verbs: Verbs, arguments: dict[str, Any]) -> None:
    """``arguments`` are the function's."""
    dry_run, output = arguments["dry_run"], arguments["output_manifest"]
    is_tree = not format_of(output)
    counts = (
        f"{f'{report.manifests:,} manifests, ' if is_tree else ''}{report.cuts:,} cuts, {report.arrays:,} arrays: "
        f"{made:,} {f'to {verbs.plain}' if dry_run else verbs.done}, {report.reused:,} already there, "
        f"{report.unreadable:,} {'missing' if dry_run else 'unreadable'}."
    )
    lines = [counts, *(_dry_sizes(report, verbs) if dry_run else _sizes(report))]
    if report.left_behind:
        lines.append(f"{report.left_behind_count:,} other files {'would be' if dry_run else 'were'} left behind:")
        lines += [f"  {path}" for path in report.left_behind]
        lines += ["  ..."] * (report.left_behind_count > len(report.left_behind))
    finish_job(report, lines + report.notes, None if dry_run else output)


def _sizes(report: MigrationReport | ExportReport) -> Iterator[str]:
    before, after = report.source_bytes, report.stored_bytes
    if before:
        yield f"{size_text(before)} became {size_text(after)} ({after / before:.2f}x) in {report.seconds:.1f} s."


def _dry_sizes(report: MigrationReport | ExportReport, verbs: Verbs) -> Iterator[str]:
    before, after = report.source_bytes, report.stored_bytes
    yield f"The sources to {verbs.plain} take {size_text(before)}. Nothing was written."
    if after:
        saving = f"saves {size_text(before - after)} ({1 - after / before:.0%})" if after < before else "saves nothing"
        yield f"Trimmed, they would take about {size_text(after)}, which {saving}."
    if report.skipped:
        yield f"{report.skipped:,} cuts cannot be {verbs.of_cuts}."
