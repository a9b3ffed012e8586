import contextlib
import functools
import json
import sqlite3
from collections.abc import Callable, Iterator

import click

from ..manifests.overwriting import KEPT_FIELDS, check_replaceable, mostly_among
from ..manifests.reading import Item
from ..manifests.writing import check_output, write_manifest
from ..progress import progress_bar
from ..storage.handles import PathSource
from ..tools.checking import Finding
from ..tools.inputs import Inputs, find_inputs, nothing_in
from ..tools.ledger import Ledger
from ..tools.scratch import scratch_database
from ..tools.verifying import Totals, Verifier
from ..workers import open_workers
from . import options
from .output import FOUND_PROBLEMS, ONLY_UNFINISHED, grouped_findings, json_list, say


@click.command("verify")
@click.argument("paths", nargs=-1, required=True)
@options.jobs
@click.option("--sound", metavar="MANIFEST", help="Write the cuts whose arrays are all sound here.")
@click.option("--bad", metavar="MANIFEST", help="Write the other cuts here, to extract them again.")
@options.overwrite
@options.as_json
@options.quiet
def command(
    paths: tuple[str, ...], jobs: int, sound: str | None, bad: str | None, overwrite: bool, as_json: bool, quiet: bool
) -> None:
    """Read and check every array.

    PATHS are archives, manifests, or folders of either. With a manifest it names the cuts
    affected, and also finds archives that are missing or were overwritten. A folder's manifests
    are checked against the archives in that folder, so a copy is checked as a copy.

    Exits with 1 on damage, and with 3 if it finds only an unfinished record at the end of an archive.

    \b
    Example:
      lhotse-chunkstore verify cuts.jsonl.gz -j 4 --sound ok.jsonl.gz --bad redo.jsonl.gz
    """
    inputs = find_inputs(paths, with_manifests=True)
    _check_outputs([each for each in (sound, bad) if each], inputs, overwrite)
    size = sum(PathSource(each.path).size() for each in inputs.archives)
    with (
        _splitting(sound, bad) as on_cut,
        scratch_database() as database,
        _reporting(as_json, database) as on_finding,
        open_workers(jobs) as workers,
        progress_bar("Verifying", "B", not quiet, size or None) as bar,
    ):
        verifier = Verifier(workers, Ledger(database), bar, on_finding, on_cut)
        verifier.verify(inputs)
    totals, notes = verifier.totals, verifier.notes()
    if (
        not totals.archives
        and not totals.cuts
        and not totals.problems
        and all(each.folder for each in inputs.manifests)
    ):
        raise nothing_in(paths[0])
    if sound and totals.cuts == totals.bad_cuts + totals.too_new_cuts:
        notes.append(f"No cut is sound, so {sound} was not written. An earlier one is unchanged, and out of date.")
    if totals.problems and totals.archives and totals.cuts and not totals.bad_cuts + totals.too_new_cuts:
        notes.append("Every cut that was checked is sound. Damaged records that no manifest uses need no repair.")
    _conclude(totals, notes, as_json)


def _check_outputs(outputs: list[str], inputs: Inputs, overwrite: bool) -> None:
    if outputs and (inputs.archives or inputs.folders):
        raise click.UsageError("--sound and --bad split manifests. Name a manifest, not its archives or its folder.")
    manifests = [each.path for each in inputs.manifests]
    for place, output in enumerate(outputs):
        check_output(output, manifests + outputs[:place])
        if not overwrite:
            check_replaceable(output, functools.partial(mostly_among, [output], manifests, KEPT_FIELDS))


@contextlib.contextmanager
def _splitting(sound: str | None, bad: str | None) -> Iterator[Callable[[Item, bool], None] | None]:
    """An empty list of bad cuts is written, since it is the good news. An empty list of sound ones is not."""
    with contextlib.ExitStack() as stack:
        keep = stack.enter_context(write_manifest(sound, unless_empty=True)) if sound else None
        reject = stack.enter_context(write_manifest(bad)) if bad else None

        def on_cut(item: Item, is_sound: bool) -> None:
            if write := keep if is_sound else reject:
                write(item)

        yield on_cut if keep or reject else None


@contextlib.contextmanager
def _reporting(as_json: bool, database: sqlite3.Connection) -> Iterator[Callable[[Finding], None]]:
    if as_json:
        click.echo('{"findings": ', nl=False)
        with json_list() as add:
            yield lambda finding: add(finding._asdict())
    else:
        with grouped_findings(database, say) as add_finding:
            yield add_finding


def _conclude(totals: Totals, notes: list[str], as_json: bool) -> None:
    if as_json:
        click.echo(", " + json.dumps(vars(totals) | {"notes": notes})[1:])
    else:
        cuts = f"; {totals.bad_cuts:,} of {totals.cuts:,} cuts affected" if totals.cuts else ""
        say(f"Checked {totals.arrays:,} arrays: {totals.problems:,} problems, {totals.unfinished:,} unfinished{cuts}.")
        if totals.unchecked_arrays:
            say(f"{totals.unchecked_arrays:,} arrays in other backends were not checked.")
        if totals.too_new_cuts:
            say(f"{totals.too_new_cuts:,} cuts need a later release to be checked, and count as neither sound nor bad.")
        for note in notes:
            say(note)
    if totals.problems or totals.unfinished:
        raise SystemExit(FOUND_PROBLEMS if totals.problems else ONLY_UNFINISHED)
