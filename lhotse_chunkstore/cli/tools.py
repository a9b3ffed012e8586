"""The options and printing of ``verify``, ``info``, ``ls``, ``show`` and ``relocate``.

Each command is followed by the functions that print for it.
"""

import contextlib
from collections.abc import Iterator

import click

from ..archive.contents import Record
from ..codec.engine import ENGINE
from ..commands.findings import OnFinding, grouped_findings
from ..commands.info import info
from ..commands.ls import Listing
from ..commands.relocate import Move, Moves, relocate
from ..commands.show import BadOutputName, show
from ..commands.survey import Summary
from ..commands.verify import NothingToSplit, Verification, VerifyReport
from ..plurals import counted
from . import options
from .output import ExitStatus, complain, json_list, json_text, printable, say, size_text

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


@click.command("info")
@click.argument("paths", nargs=-1, required=True)
@options.as_json
@options.quiet
def info_command(paths: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Sum up arrays: hours, size, codecs and precision.

    PATHS are archives, manifests, or folders of either. A manifest stands for the arrays that it
    refers to. For a folder with manifests, it also gives the bytes in use, and the archives that no
    manifest there refers to. It deletes nothing. Only headers are read; `verify` checks the values.
    """
    with grouped_findings(complain) as on_finding:
        summary, complete = info(paths, not quiet, on_finding)
    if as_json:
        click.echo(json_text(_summary_as_json(summary), indent=2))
    else:
        for label, text in _summary_lines(summary, complete):
            say(f"{label:<15} {text}")
    if summary.damaged_bytes or not complete:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def _summary_as_json(summary: Summary) -> dict[str, object]:
    codecs = [
        {"codec": codec, "dtype": dtype, "tick_power": tick, "max_error": _largest_error(tick), "arrays": count}
        for (codec, tick, dtype), count in summary.codecs.most_common()
    ]
    return vars(summary) | {"codecs": codecs, "bits_per_value": summary.bits_per_value, "kernel": ENGINE.kernel_name}


def _summary_lines(summary: Summary, complete: bool) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each line of ``info``."""
    if summary.manifests:
        yield "cuts", f"{summary.cuts:,}"
        yield "hours", f"{_hours_text(summary.hours)} in cuts, {_hours_text(summary.stored_hours)} of stored features"
    yield "archives", f"{summary.archives:,}"
    yield "arrays", f"{summary.arrays:,}"
    yield "frames", f"{summary.frames:,}"
    yield "size", size_text(summary.bytes)
    yield from _usage_lines(summary, complete)
    yield "bits per value", f"{summary.bits_per_value:.2f}" if summary.values else "-"
    for (codec, tick, dtype), count in summary.codecs.most_common():
        precision = "exact" if tick is None else f"tick_power {tick}, within {_largest_error(tick)}"
        yield "codec", f"{codec}, {dtype}, {precision}: {counted(count, 'array[s]')}"
    for label, size in [("damaged", summary.damaged_bytes), ("unfinished", summary.unfinished_bytes)]:
        if size:
            yield label, f"{size_text(size)}; run `lhotse-chunkstore verify`"
    if summary.too_new_bytes:
        yield "too new", f"{size_text(summary.too_new_bytes)}; upgrade lhotse-chunkstore"
    if summary.other_arrays:
        yield "not counted", counted(summary.other_arrays, "array[s] in [another backend|other backends]")
    if summary.arrays_elsewhere:
        elsewhere = "array[s] that [is|are] not in the folder; name [its|their] manifest to count [it|them]"
        yield "not counted", counted(summary.arrays_elsewhere, elsewhere)
    yield "kernel", ENGINE.kernel_name


def _usage_lines(summary: Summary, complete: bool) -> Iterator[tuple[str, str]]:
    if summary.bytes_in_use is None or not summary.bytes:
        return
    share = summary.bytes_in_use / summary.bytes
    yield "in use", f"{size_text(summary.bytes_in_use)} ({share:.0%}), by {counted(summary.manifests, 'manifest[s]')}"
    if unused := summary.unreferenced_archives:
        size = size_text(sum(each["bytes"] for each in unused))
        doubt = "Manifests elsewhere may" if complete else "Those that could not be read may, or others elsewhere"
        yield (
            "unreferenced",
            counted(len(unused), f"archive[s], {size}. No manifest here refers to [it|them]. {doubt}."),
        )
        for archive in unused:
            yield "", f"{archive['path']}  {size_text(archive['bytes'])}"


def _largest_error(tick_power: int | None) -> float:
    return 0 if tick_power is None else 2.0**tick_power / 2


def _hours_text(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.3g}"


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
@options.overwrite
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
    array and audio file is found at its new path. No other file is copied or moved.

    \b
    Example:
      lhotse-chunkstore relocate cuts.jsonl.gz moved.jsonl.gz --from data/fbank --to /ssd/fbank
    """
    moves = Moves(_move(old, new), _move(audio_from, audio_to))
    if not any(moves):
        raise click.UsageError(_PREFIXES_IN_PAIRS)
    counts, other_files = relocate(input_path, output, moves, not no_check, overwrite, jobs, not quiet)
    changes = []
    if moves.arrays:
        changes.append(f"{counts.moved_arrays:,} of {counted(counts.arrays, 'storage path[s]')}")
    if moves.audio:
        changes.append(f"{counts.moved_audio:,} of {counted(counts.audio, 'audio path[s]')}")
    say(f"Wrote {output}: {' and '.join(changes)} changed.")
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
