import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator

import click

from ..archive.handles import PathSource
from ..manifests.formats import format_of
from ..manifests.writing import check_output, write_manifest
from ..progress import progress_bar
from ..upkeep.verifying import UNFINISHED, Checked, Finding, verify_archive, verify_manifest
from ..workers import open_workers
from . import options
from .output import FOUND_PROBLEMS, ONLY_UNFINISHED, json_list, say

_TOTALS = ("archives", "cuts", "bad_cuts", "arrays", "unchecked_arrays", "problems", "unfinished")


@click.command("verify")
@click.argument("paths", nargs=-1, required=True)
@options.jobs
@click.option("--sound", metavar="MANIFEST", help="Write the cuts whose arrays are all sound here.")
@click.option("--bad", metavar="MANIFEST", help="Write the other cuts here, to extract them again.")
@options.as_json
@options.quiet
def command(paths: tuple[str, ...], jobs: int, sound: str | None, bad: str | None, as_json: bool, quiet: bool) -> None:
    """Read and check every array.

    PATHS are archives, folders of archives, or manifests. With a manifest it names the cuts
    affected, and also finds archives that are missing or were overwritten.

    Exits with 1 on damage, and with 3 if it finds only an unfinished record at the end of an archive.

    \b
    Example:
      lhotse-chunkstore verify cuts.jsonl.gz -j 4 --sound ok.jsonl.gz --bad redo.jsonl.gz
    """
    files, outputs = list(options.expand(paths)), [each for each in (sound, bad) if each]
    if outputs and not all(map(format_of, files)):
        raise click.UsageError("--sound and --bad split manifests. Name a manifest, not its archives.")
    for place, output in enumerate(outputs):
        check_output(output, files + outputs[:place])
    totals: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        keep, reject = (stack.enter_context(write_manifest(each)) if each else None for each in (sound, bad))
        report = stack.enter_context(_reporting(as_json))
        for checked in _check(files, jobs, not quiet):
            for finding in checked.findings:
                totals["unfinished" if finding.kind == UNFINISHED else "problems"] += 1
                report(finding)
            totals.update(arrays=checked.arrays, unchecked_arrays=checked.unchecked)
            if checked.entry and not checked.entry.problem:
                totals.update(cuts=1, bad_cuts=int(bool(checked.findings)))
                if write := reject if checked.findings else keep:
                    write(checked.entry.item)
    totals["archives"] = sum(not format_of(each) for each in files)
    _conclude(totals, as_json)


def _check(files: list[str], jobs: int, progress: bool) -> Iterator[Checked]:
    size = sum(PathSource(each).size() for each in files if not format_of(each))
    by_size = not any(map(format_of, files))
    with (
        open_workers(jobs) as workers,
        progress_bar("Verifying", "B" if by_size else " items", progress, size if by_size else None) as bar,
    ):
        for path in files:
            for checked in (verify_manifest if format_of(path) else verify_archive)(path, workers):
                bar.update(checked.size if by_size else 1)
                yield checked


@contextlib.contextmanager
def _reporting(as_json: bool) -> Iterator[Callable[[Finding], None]]:
    if as_json:
        click.echo('{"findings": ', nl=False)
        with json_list() as add:
            yield lambda finding: add(finding._asdict())
    else:
        yield lambda finding: say(
            f"{finding.kind}: "
            + (f"array {finding.name!r}: " if finding.name and not finding.manifest else "")
            + finding.message
        )


def _conclude(totals: Counter[str], as_json: bool) -> None:
    if as_json:
        click.echo(", " + json.dumps({name: totals[name] for name in _TOTALS})[1:])
    else:
        cuts = f"; {totals['bad_cuts']:,} of {totals['cuts']:,} cuts affected" if totals["cuts"] else ""
        say(
            f"Checked {totals['arrays']:,} arrays: {totals['problems']:,} problems, "
            f"{totals['unfinished']:,} unfinished{cuts}."
        )
        if totals["unchecked_arrays"]:
            say(f"{totals['unchecked_arrays']:,} arrays in other backends were not checked.")
    if totals["problems"] or totals["unfinished"]:
        raise SystemExit(FOUND_PROBLEMS if totals["problems"] else ONLY_UNFINISHED)
