"""The options and printing of ``verify``, ``ls``, ``show`` and ``relocate``.

Each command is followed by the functions that print for it.
"""

import contextlib
from collections.abc import Iterator

import click

from ..archive.contents import Record
from ..commands.findings import OnFinding, grouped_findings
from ..commands.ls import Listing
from ..commands.relocate import Move, Moves, relocate
from ..commands.show import BadOutputName, show
from ..commands.verify import NothingToSplit, Verification, VerifyReport
from ..plurals import counted
from . import options
from .output import ExitStatus, complain, json_list, json_text, printable, say

#: The message for prefixes that ``relocate`` cannot pair.
_PREFIXES_IN_PAIRS = "Give --from with --to, or --audio-from with --audio-to, or all four."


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
def verify_command(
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
        _print_totals(report)
    if report.totals.problems:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)
    if report.totals.unfinished:
        raise SystemExit(ExitStatus.ONLY_UNFINISHED)


@contextlib.contextmanager
def _json_findings() -> Iterator[OnFinding]:
    """Starts the JSON object with its findings, which are printed as they come, since there may be millions."""
    click.echo('{"findings": ', nl=False)
    with json_list() as add:
        yield lambda finding: add(finding._asdict())


def _finish_json(report: VerifyReport) -> None:
    """Prints the rest of the object that ``_json_findings`` started."""
    rest = json_text(vars(report.totals) | {"notes": report.notes})
    click.echo(", " + rest.removeprefix("{"))


def _print_totals(report: VerifyReport) -> None:
    totals = report.totals
    cuts = f"; {totals.bad_cuts:,} of {counted(totals.cuts, 'cut[s]')} affected" if totals.cuts else ""
    arrays, problems = counted(totals.arrays, "array[s]"), counted(totals.problems, "problem[s]")
    say(f"Checked {arrays}: {problems}, {totals.unfinished:,} unfinished{cuts}.")
    if totals.unchecked_arrays:
        say(
            counted(totals.unchecked_arrays, "array[s] in [another backend was|other backends were] not checked, so ")
            + counted(totals.unchecked_cuts, "cut[s] [counts|count] as neither sound nor bad.")
        )
    if totals.too_new_cuts:
        too_new = "cut[s] [needs|need] a later release to be checked, and [counts|count] as neither sound nor bad."
        say(counted(totals.too_new_cuts, too_new))
    for note in report.notes:
        say(note)


@click.command("ls")
@click.argument("path")
@options.as_json
def ls_command(path: str, as_json: bool) -> None:
    """List the records of an archive, or those that a manifest refers to.

    Each line gives the key, dtype, shape, codec, bytes and name. For a manifest it gives the archive
    and the first cut that uses the record, in place of the name. Only headers are read.
    """
    listing = Listing(path, complain)
    if as_json:
        with json_list() as add:
            complete = listing.run(lambda record, cut_id: add(_record_as_json(record, cut_id)))
        click.echo()
    else:
        complete = listing.run(_print_record)
    if not complete:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def _record_as_json(record: Record, cut_id: str | None) -> dict[str, object]:
    fields = vars(record) | {"dtype": record.dtype.name}
    return fields if cut_id is None else fields | {"cut": cut_id}


def _print_record(record: Record, cut_id: str | None) -> None:
    shape = "x".join(map(str, record.shape)) or "()"
    label = record.name if cut_id is None else f"{record.path}  {cut_id}"
    say(f"{record.key:<38} {record.dtype.name:<8} {shape:<10} {record.codec:<8} {record.size:>9}  {label}")


@click.command("show")
@click.argument("path", metavar="SOURCE")
@click.argument("name")
@click.option(
    "-o", "--output", metavar="FILE", required=True, help="A .png for a spectrogram, or a .npy for the values."
)
@click.option("--start", type=int, metavar="FRAME", help="The first frame to take.")
@click.option("--stop", type=int, metavar="FRAME", help="The frame to stop before.")
@options.overwrite
def show_command(path: str, name: str, output: str, start: int | None, stop: int | None, overwrite: bool) -> None:
    """Draw one array or cut, or save its values.

    SOURCE is an archive, and NAME a key or a name from `ls`. Or SOURCE is a manifest, and NAME a
    cut's id. Drawing needs lhotse-chunkstore[plot].

    \b
    Example:
      lhotse-chunkstore show cuts.jsonl.gz 103-1240-0000 -o cut.png
    """
    try:
        selection = show(path, name, output, start, stop, overwrite, title=printable(name))
    except BadOutputName as error:
        raise click.UsageError(str(error)) from None
    say(f"Wrote {output}: {selection.dtype.name}, shape {selection.users_shape}.")


@click.command("relocate")
@click.argument("input_path", metavar="INPUT")
@click.argument("output")
@click.option("--from", "old", metavar="PREFIX", help="The arrays' old folder or URL; '.' for all relative paths.")
@click.option("--to", "new", metavar="PREFIX", help="Their new folder or URL.")
@click.option("--audio-from", metavar="PREFIX", help="The audio's old folder or URL.")
@click.option("--audio-to", metavar="PREFIX", help="Its new folder or URL.")
@click.option("--no-check", is_flag=True, help="Do not look for the files, as when they are on another machine.")
@options.jobs
@click.option(
    "--overwrite", is_flag=True, help="Allow OUTPUT to be INPUT, or to replace what this command did not write."
)
@options.quiet
def relocate_command(
    input_path: str,
    output: str,
    old: str | None,
    new: str | None,
    audio_from: str | None,
    audio_to: str | None,
    no_check: bool,
    jobs: int,
    overwrite: bool,
    quiet: bool,
) -> None:
    """Rewrite paths after arrays or audio have moved.

    INPUT and OUTPUT are manifests, or folders of them. A manifest is written only if each moved
    path leads to a file, and in an archive to the array. No values are read: `verify` does that. No
    other file is copied or moved.

    With --overwrite, OUTPUT can be INPUT. Each manifest is then replaced whole, or not at all. After
    an interruption, run the same command again and it carries on.

    \b
    Examples:
      lhotse-chunkstore relocate cuts.jsonl.gz moved.jsonl.gz --from data/fbank --to /ssd/fbank
      lhotse-chunkstore relocate data/fbank data/fbank --from /old/fbank --to /ssd/fbank --overwrite
    """
    moves = Moves(_move(old, new), _move(audio_from, audio_to))
    if not any(moves):
        raise click.UsageError(_PREFIXES_IN_PAIRS)
    counts, other_files, in_place = relocate(input_path, output, moves, not no_check, overwrite, jobs, not quiet)
    changes = []
    if moves.arrays:
        changes.append(f"{counts.moved_arrays:,} of {counted(counts.arrays, 'storage path[s]')}")
    if moves.audio:
        changes.append(f"{counts.moved_audio:,} of {counted(counts.audio, 'audio path[s]')}")
    if not in_place:
        say(f"Wrote {output}: {' and '.join(changes)} changed.")
    elif counts.rewritten:
        say(f"Rewrote {counted(counts.rewritten, 'manifest[s]')} in place: {' and '.join(changes)} changed.")
    if in_place and (unchanged := counts.manifests - counts.rewritten):
        say(counted(unchanged, "manifest[s] had no path left to move, and [was|were] not changed."))
    if other_files is not None:
        others = counted(other_files, "other file[s] [stays|stay]")
        say(f"It has {counted(counts.manifests, 'manifest[s]')}. {others} in {input_path}.")


def _move(old: str | None, new: str | None) -> Move | None:
    """Returns the move that a pair of options asks for, or None if neither was given."""
    if old is None and new is None:
        return None
    if old is None or new is None:
        raise click.UsageError(_PREFIXES_IN_PAIRS)
    return Move(old, new)
