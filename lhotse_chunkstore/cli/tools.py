"""The options and printing of ``verify``, ``info``, ``ls``, ``show`` and ``relocate``."""

import contextlib
import os
from collections.abc import Callable, Iterator

import click

from ..archive.contents import Archive, LaterRecord, Record, records_and_gaps
from ..codec.engine import ENGINE
from ..commands.findings import Finding, grouped_findings
from ..commands.info import OnRecord, Summary, survey
from ..commands.inventory import Input, Inputs, find_inputs, nothing_in
from ..commands.relocate import Move, Moves, relocate
from ..commands.show import save_npy, save_png, select
from ..commands.verify import NothingToSplit, Verification, VerifyReport
from ..manifests.corpus import Corpus
from ..manifests.formats import format_of
from ..manifests.writer import OutputGuard, file_identity
from ..progress import progress_bar
from . import options
from .output import ExitStatus, complain, json_list, json_text, printable, say, size_text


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
    inputs = find_inputs(paths)
    with grouped_findings(complain) as on_finding, progress_bar("Reading", " arrays", not quiet) as bar:
        summary, complete = survey(inputs, lambda record, cut: bar.update(), on_finding)
    only_folders_were_named = all(manifest.folder for manifest in inputs.manifests)
    if only_folders_were_named and complete and not (summary.archives or summary.cuts or summary.stored_hours):
        raise nothing_in(paths[0])
    if as_json:
        click.echo(json_text(_summary_as_json(summary), indent=2))
    else:
        for label, text in _lines(summary, complete):
            say(f"{label:<15} {text}")
    if summary.damaged_bytes or not complete:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def _largest_error(tick_power: int | None) -> float:
    return 0 if tick_power is None else 2.0**tick_power / 2


def _summary_as_json(summary: Summary) -> dict[str, object]:
    codecs = [
        {"codec": codec, "dtype": dtype, "tick_power": tick, "max_error": _largest_error(tick), "arrays": count}
        for (codec, tick, dtype), count in summary.codecs.most_common()
    ]
    return vars(summary) | {"codecs": codecs, "bits_per_value": summary.bits_per_value, "kernel": ENGINE.kernel_name}


def _lines(summary: Summary, complete: bool) -> Iterator[tuple[str, str]]:
    if summary.manifests:
        yield "cuts", f"{summary.cuts:,}"
        yield "hours", f"{_hours(summary.hours)} in cuts, {_hours(summary.stored_hours)} of stored features"
    yield "archives", f"{summary.archives:,}"
    yield "arrays", f"{summary.arrays:,}"
    yield "frames", f"{summary.frames:,}"
    yield "size", size_text(summary.bytes)
    yield from _usage_lines(summary, complete)
    yield "bits per value", f"{summary.bits_per_value:.2f}" if summary.values else "-"
    for (codec, tick, dtype), count in summary.codecs.most_common():
        precision = "exact" if tick is None else f"tick_power {tick}, within {_largest_error(tick)}"
        yield "codec", f"{codec}, {dtype}, {precision}: {count:,} arrays"
    for label, size in [("damaged", summary.damaged_bytes), ("unfinished", summary.unfinished_bytes)]:
        if size:
            yield label, f"{size_text(size)}; run `lhotse-chunkstore verify`"
    if summary.too_new_bytes:
        yield "too new", f"{size_text(summary.too_new_bytes)}; upgrade lhotse-chunkstore"
    if summary.other_arrays:
        yield "not counted", f"{summary.other_arrays:,} arrays in other backends"
    if summary.arrays_elsewhere:
        yield (
            "not counted",
            f"{summary.arrays_elsewhere:,} arrays that are not in the folder; name their manifest to count them",
        )
    yield "kernel", ENGINE.kernel_name


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.3g}"


def _usage_lines(summary: Summary, complete: bool) -> Iterator[tuple[str, str]]:
    if summary.bytes_in_use is None or not summary.bytes:
        return
    share = summary.bytes_in_use / summary.bytes
    yield "in use", f"{size_text(summary.bytes_in_use)} ({share:.0%}), by {summary.manifests:,} manifests"
    if unused := summary.unreferenced_archives:
        size = size_text(sum(each["bytes"] for each in unused))
        doubt = "Manifests elsewhere may" if complete else "Those that could not be read may, or others elsewhere"
        yield "unreferenced", f"{len(unused):,} archives, {size}. No manifest here refers to them. {doubt}."
        yield from (("", f"{each['path']}  {size_text(each['bytes'])}") for each in unused)


@click.command("ls")
@click.argument("path")
@options.as_json
def ls_command(path: str, as_json: bool) -> None:
    """List the records of an archive, or those that a manifest refers to.

    Each line gives the key, dtype, shape, codec, bytes and name. For a manifest it gives the archive
    and the first cut that uses the record, in place of the name. Only headers are read.
    """
    if format_of(path):
        list_records = _list_manifest
    else:
        list_records, path = _list_archive, Archive(path).path
    if as_json:
        with json_list() as add:
            complete = list_records(path, lambda record, cut: add(_record_as_json(record, cut)))
        click.echo()
    else:
        complete = list_records(path, _print_line)
    if not complete:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def _record_as_json(record: Record, cut: str | None) -> dict[str, object]:
    fields = vars(record) | {"dtype": record.dtype.name}
    return fields if cut is None else fields | {"cut": cut}


def _print_line(record: Record, cut: str | None) -> None:
    shape = "x".join(map(str, record.shape)) or "()"
    label = record.name if cut is None else f"{record.path}  {cut}"
    say(f"{record.key:<38} {record.dtype.name:<8} {shape:<10} {record.codec:<8} {record.size:>9}  {label}")


def _list_archive(path: str, show: OnRecord) -> bool:
    complete = True
    for item in records_and_gaps(path):
        if isinstance(item, Record):
            show(item, None)
        elif isinstance(item, LaterRecord):
            complete = False
            complain(str(item.error))
        else:
            complete &= item.unfinished
            state = "an unfinished record" if item.unfinished else "damaged"
            complain(f"{path}: {item.size} bytes at byte {item.offset} are {state}. Run `lhotse-chunkstore verify`.")
    return complete


def _list_manifest(path: str, show: OnRecord) -> bool:
    with grouped_findings(complain) as on_finding:
        summary, complete = survey(Inputs(manifests=[Input(path)]), show, on_finding)
    if summary.other_arrays:
        complain(f"{summary.other_arrays:,} arrays in other backends were not listed.")
    return complete


@click.command("show")
@click.argument("source")
@click.argument("name")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    required=True,
    help="A .png for a spectrogram, or a .npy for the values.",
)
@click.option("--start", type=int, metavar="FRAME", help="The first frame to take.")
@click.option("--stop", type=int, metavar="FRAME", help="The frame to stop before.")
@options.overwrite
def show_command(source: str, name: str, output: str, start: int | None, stop: int | None, overwrite: bool) -> None:
    """Draw one array or cut, or save its values.

    SOURCE is an archive, and NAME a key or a name from `ls`. Or SOURCE is a manifest, and NAME a
    cut's id. Drawing needs lhotse-chunkstore[plot].

    \b
    Example:
      lhotse-chunkstore show cuts.jsonl.gz 103-1240-0000 -o cut.png
    """
    if not output.lower().endswith((".png", ".npy")) or file_identity(source) == file_identity(output):
        raise click.UsageError("--output must be a .png or a .npy, and not SOURCE itself.")
    selection = select(source, name).window(start, stop)
    guard = OutputGuard(output, ["show", os.path.realpath(source)], overwrite)
    if output.lower().endswith(".npy"):
        save_npy(selection, guard)
    else:
        save_png(selection, guard, printable(name))
    say(f"Wrote {output}: {selection.dtype.name}, shape {selection.shape}.")


@click.command("relocate")
@click.argument("source", metavar="INPUT")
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
    source: str,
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
    if (old is None) != (new is None) or (audio_from is None) != (audio_to is None) or old is audio_from is None:
        raise click.UsageError("Give --from with --to, or --audio-from with --audio-to, or all four.")
    moves = Moves(_move(old, new), _move(audio_from, audio_to))
    corpus = Corpus(source, output)
    done = relocate(corpus, moves, not no_check, overwrite, jobs, not quiet)
    changes = [f"{done.moved_arrays:,} of {done.arrays:,} storage paths"] if moves.arrays else []
    changes += [f"{done.moved_audio:,} of {done.audio:,} audio paths"] if moves.audio else []
    say(f"Wrote {output}: {' and '.join(changes)} changed.")
    if corpus.is_tree:
        others = sum(1 for _ in corpus.other_files())
        say(f"It has the {done.manifests:,} manifests. The {others:,} other files stay in {source}.")


def _move(old: str | None, new: str | None) -> Move | None:
    return None if old is None or new is None else Move(old, new)
