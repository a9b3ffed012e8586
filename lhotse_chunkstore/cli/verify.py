import contextlib
from collections.abc import Callable, Iterator

import click

from ..tools.findings import Finding
from ..tools.grouping import grouped_findings
from ..tools.verify import NothingToSplit, Verification, VerifyReport
from . import options
from .output import ExitStatus, json_list, json_text, say


@click.command("verify")
@click.argument("paths", nargs=-1, required=True)
@options.jobs
@click.option(
    "--all-backends/--archives-only",
    default=True,
    help="Read the arrays in every backend, such as .lca and HDF5, or only ours.  [default: all]",
)
@click.option("--sound", metavar="MANIFEST", help="Write the cuts whose arrays are all sound here.")
@click.option("--bad", metavar="MANIFEST", help="Write the other cuts here.")
@options.overwrite
@options.modules
@options.as_json
@options.quiet
def command(
    paths: tuple[str, ...],
    jobs: int,
    all_backends: bool,
    sound: str | None,
    bad: str | None,
    overwrite: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    """Read and check every array.

    PATHS are archives, manifests, or folders of either. With a manifest it names the cuts
    affected, and also finds archives that are missing or were overwritten. A folder's manifests
    are checked against the files in that folder, so a copy is checked as a copy. Other backends
    have no checksums: it finds the arrays there that fail to load, or have impossible values.

    Exits with 1 on damage, and with 3 if it finds only an unfinished record at the end of an archive.

    \b
    Example:
      lhotse-chunkstore verify cuts.jsonl.gz -j 4 --sound ok.jsonl.gz --bad redo.jsonl.gz
    """
    try:
        verification = Verification(paths, sound, bad, overwrite)
    except NothingToSplit as error:
        raise click.UsageError(str(error)) from None
    with _json_findings() if as_json else grouped_findings(say) as on_finding:
        report = verification.run(jobs, all_backends, not quiet, on_finding)
    if as_json:
        _finish_json(report)
    else:
        _print_summary(report)
    if report.totals.problems:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)
    if report.totals.unfinished:
        raise SystemExit(ExitStatus.ONLY_UNFINISHED)


@contextlib.contextmanager
def _json_findings() -> Iterator[Callable[[Finding], None]]:
    """Starts the object with its findings, which are printed as they come, since there may be millions."""
    click.echo('{"findings": ', nl=False)
    with json_list() as add:
        yield lambda finding: add(finding._asdict())


def _finish_json(report: VerifyReport) -> None:
    rest = json_text(vars(report.totals) | {"notes": report.notes})
    click.echo(", " + rest.removeprefix("{"))


def _print_summary(report: VerifyReport) -> None:
    totals = report.totals
    cuts = f"; {totals.bad_cuts:,} of {totals.cuts:,} cuts affected" if totals.cuts else ""
    say(f"Checked {totals.arrays:,} arrays: {totals.problems:,} problems, {totals.unfinished:,} unfinished{cuts}.")
    if totals.unchecked_arrays:
        say(
            f"{totals.unchecked_arrays:,} arrays in other backends were not checked, so {totals.unchecked_cuts:,} cuts "
            "count as neither sound nor bad."
        )
    if totals.too_new_cuts:
        say(f"{totals.too_new_cuts:,} cuts need a later release to be checked, and count as neither sound nor bad.")
    for note in report.notes:
        say(note)
