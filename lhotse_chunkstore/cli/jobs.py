"""The options of ``extract``, ``migrate`` and ``export``, and then the summaries that they print."""

import contextlib
import gc
import math
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ..backends.table import BACKENDS, exportable_types
from ..codec.table import BY_NAME
from ..commands.copy_job import CopyReport
from ..commands.export import export
from ..commands.migrate import migrate
from ..manifests.formats import format_of
from ..plurals import counted
from . import options
from .output import ExitStatus, complain, saving_text, say, size_text

if TYPE_CHECKING:
    from ..commands.extract import ExtractionReport


class _Verbs(NamedTuple):
    """The forms of a command's verb, as in "3 to copy", "3 copied", and "3 cuts cannot be migrated"."""

    plain: str
    done: str
    of_cuts: str


@click.command("extract")
@click.argument("input_manifest")
@click.argument("output_manifest")
@click.argument("storage_dir")
@options.jobs
@options.scheduler
@click.option("--supervisions", metavar="MANIFEST", help="Attach these, when the input is a manifest of recordings.")
@click.option(
    "--extractor",
    metavar="NAME|YAML",
    help="A Lhotse extractor, such as kaldi-mfcc, or its settings.  [default: 80-bin Fbank at the audio's rate]",
)
@click.option("--field", metavar="NAME", help="Store the result as this custom field, and leave the features alone.")
@click.option(
    "--codec",
    type=click.Choice(list(BY_NAME)),
    help="Rice is the smallest and fastest on speech.  [default: lilcom, or lossless if no tick suits the features]",
)
@click.option(
    "--tick-power",
    type=click.IntRange(-20, 20),
    metavar="N",
    help="Store values to within 2^(N-1).  [default: what suits the features; -5 for Fbank]",
)
@click.option("--missing-only", is_flag=True, help="Compute only the arrays that are absent, damaged or stale.")
@click.option("--keep-tracks", is_flag=True, help="Give each track of a mix an array, instead of mixing the audio.")
@click.option(
    "--mono",
    type=click.Choice(["first", "mix"]),
    help="For channels that the extractor would drop: take the first, or their mean.  [default: refuse such cuts]",
)
@click.option(
    "--batch-duration",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="SECONDS",
    help="Extract this much audio at a time, and load more meanwhile. It is for GPUs.",
)
@click.option("--device", metavar="DEVICE", help="Run the extractor there, as in cuda:0.")
@options.skip_errors
@click.option("--dry-run", is_flag=True, help="Write nothing; report hours, the size to expect, and missing audio.")
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace an output that this command did not write from this input, and a field that holds something else.",
)
@options.modules
@options.quiet
def extract_command(keep_tracks: bool, quiet: bool, **arguments: Any) -> None:
    """Compute features, tokens or embeddings from audio, into archives.

    INPUT_MANIFEST holds cuts or recordings, or is a Shar folder of audio. The features go into
    STORAGE_DIR, and OUTPUT_MANIFEST appears when all is done. After an interruption, run the same
    command again and it carries on. Commands with different outputs can share STORAGE_DIR, also at
    the same time.

    \b
    Examples:
      lhotse-chunkstore extract cuts_raw.jsonl.gz cuts.jsonl.gz data/fbank -j 8
      lhotse-chunkstore extract cuts.jsonl.gz cuts_kd.jsonl.gz data/teacher --field teacher \\
        --import my_teacher --extractor MyTeacher --codec rice
    """
    _check_tick_goes_with(arguments["codec"], arguments["tick_power"])
    if math.isnan(arguments["batch_duration"] or 0):
        raise click.UsageError("--batch-duration is a number of seconds.")
    with _without_collecting():
        from ..commands.extract import extract  # only this command waits for Lhotse and torch to be imported

    report = extract(mix_eagerly=not keep_tracks, progress=not quiet, **arguments)
    _finish(report, _extraction_summary(report, arguments["dry_run"], arguments["missing_only"]), arguments)


@click.command("migrate")
@click.argument("input_manifest", metavar="INPUT")
@click.argument("output_manifest", metavar="OUTPUT")
@click.argument("storage_dir", required=False)
@options.jobs
@options.scheduler
@click.option("--recompress", is_flag=True, help="Encode floats again: smaller and faster, with added error.")
@click.option(
    "--codec",
    type=click.Choice(list(BY_NAME)),
    help="With --recompress, the codec for floats. Rice is the smallest and fastest on speech.  [default: lilcom]",
)
@click.option(
    "--tick-power",
    type=click.IntRange(-20, 20),
    metavar="N",
    help="With --recompress, add an error of at most 2^(N-1).  [default: what each array needs; -5 for Fbank]",
)
@click.option(
    "--arithmetic",
    type=click.Choice(["auto", "plain", "fused"]),
    default="auto",
    show_default=True,
    help="How the lilcom sources were written: plain on x86, fused on ARM.",
)
@click.option("--trim", is_flag=True, help="Keep only the chunks that the cuts use, or with --recompress the frames.")
@click.option(
    "--margin",
    type=click.FloatRange(0, 1e6),
    metavar="SECONDS",
    help="With --trim, keep this much more on each side of a cut.  [default: four frames]",
)
@options.skip_errors
@options.dry_run_of_a_copy
@options.overwrite
@options.modules
@options.quiet
def migrate_command(
    quiet: bool, codec: str | None, tick_power: int | None, margin: float | None, **arguments: Any
) -> None:
    """Copy arrays into archives, exactly or made smaller.

    Each array that INPUT refers to, in any backend, is copied once into STORAGE_DIR. OUTPUT appears
    when all is done. Sources are never changed. After an interruption, run the same command again
    and it carries on. It also copies again any array whose copy is damaged.

    INPUT is a manifest, a folder of manifests, or a Shar folder. For a folder, OUTPUT is a new
    folder with the same tree and names, which is also the default STORAGE_DIR.

    \b
    Examples:
      lhotse-chunkstore migrate data/fbank data/fbank_new -j 8
      lhotse-chunkstore migrate cuts.jsonl.gz cuts_new.jsonl.gz data/chunkstore --trim
    """
    if codec is not None:
        if not arguments["recompress"]:
            raise click.UsageError("--codec goes with --recompress. An exact copy keeps its source's codec.")
        arguments["codec"] = codec
    if tick_power is not None:
        if not arguments["recompress"]:
            raise click.UsageError("--tick-power goes with --recompress. An exact copy keeps its source's precision.")
        _check_tick_goes_with(codec, tick_power)
        arguments["tick_power"] = tick_power
    if margin is not None:
        if not arguments["trim"] or math.isnan(margin):
            raise click.UsageError("--margin is a number of seconds, and goes with --trim.")
        arguments["margin"] = margin
    report = migrate(progress=not quiet, **arguments)
    summary = _copy_summary(report, report.copied, _Verbs("copy", "copied", "migrated"), arguments)
    _finish(report, summary, arguments)


@click.command("export")
@click.argument("input_manifest", metavar="INPUT")
@click.argument("output_manifest", metavar="OUTPUT")
@click.argument("storage_dir", required=False)
@click.option("--to", type=click.Choice(exportable_types()), required=True, help="The backend to write.")
@click.option(
    "--tick-power",
    type=click.IntRange(-20, 20),
    metavar="N",
    help="For a lilcom backend, add an error of at most 2^(N-1).  [default: what each array needs]",
)
@options.jobs
@options.scheduler
@options.skip_errors
@options.dry_run_of_a_copy
@options.overwrite
@options.modules
@options.quiet
def export_command(quiet: bool, **arguments: Any) -> None:
    """Write arrays in one of Lhotse's own backends.

    Reading OUTPUT then needs no plugin. INPUT and OUTPUT are manifests or folders, as for `migrate`.
    Each array is written once into STORAGE_DIR, and the summary states any error that this adds.
    Arrays that the backend cannot hold, such as tokens in lilcom, go to a NumPy one. After an
    interruption, run the same command again and it carries on.

    \b
    Example:
      lhotse-chunkstore export cuts.jsonl.gz plain.jsonl.gz data/plain --to lilcom_chunky -j 8
    """
    if arguments["tick_power"] is not None and not BACKENDS[arguments["to"]].takes_a_tick:
        raise click.UsageError(f"--tick-power goes with a lilcom backend. {arguments['to']} keeps every bit.")
    report = export(progress=not quiet, **arguments)
    summary = _copy_summary(report, report.exported, _Verbs("export", "exported", "exported"), arguments)
    _finish(report, summary, arguments)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Goes around the import of torch, whose many objects last for ever.

    The garbage collector would go through them again and again: during the import, in each worker, and at the exit.
    """
    if "torch" in sys.modules:  # so the process may be a user's, whose objects must stay collectable
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _check_tick_goes_with(codec: str | None, tick_power: int | None) -> None:
    if codec == "lossless" and tick_power is not None:
        raise click.UsageError("--tick-power does not go with --codec lossless, which keeps every bit.")


def _finish(report: "ExtractionReport | CopyReport", summary: Iterable[str], arguments: dict[str, Any]) -> None:
    """Prints what a job with these ``arguments`` did, and exits with 1 if it left cuts out."""
    for problem in report.problems:
        complain(problem)
    for line in summary:
        say(line)
    if not arguments["dry_run"]:
        if report.skipped:
            say(
                counted(report.skipped, "cut[s] [was|were] left out, and [is|are] listed in ")
                + f"{report.skipped_list}."
            )
        say(f"Wrote {arguments['output_manifest']}.")
    if report.skipped:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def _extraction_summary(report: "ExtractionReport", dry_run: bool, missing_only: bool) -> Iterator[str]:
    """Yields the lines that sum up ``extract``."""
    extracted = "to extract" if dry_run else "extracted"
    kept = counted(report.kept, "kept as [it was|they were], ") if missing_only else ""
    yield (
        f"{counted(report.cuts, 'cut[s]')}, {counted(report.arrays, 'array[s]')}: {report.extracted:,} {extracted}, "
        f"{report.reused:,} already there, {kept}{report.failed:,} failed."
    )
    audio = f"{report.hours:,.1f} hours" if report.hours >= 1 else f"{report.hours * 60:.1f} minutes"
    size = size_text(report.stored_bytes)
    if dry_run:
        yield f"{audio} of audio would take about {size}. Nothing was written."
    elif report.extracted:
        yield f"{audio} of audio became {size} in {report.seconds:.1f} s."
    yield from report.notes
    if dry_run and report.skipped:
        yield counted(report.skipped, "cut[s] cannot be extracted.")


def _copy_summary(report: CopyReport, made: int, verbs: _Verbs, arguments: dict[str, Any]) -> Iterator[str]:
    """Yields the lines that sum up ``migrate`` or ``export``, which had these ``arguments`` and ``made`` arrays."""
    dry_run = arguments["dry_run"]
    is_tree = not format_of(arguments["output_manifest"])
    manifests = counted(report.manifests, "manifest[s], ") if is_tree else ""
    copied = f"to {verbs.plain}" if dry_run else verbs.done
    unreadable = "missing" if dry_run else "unreadable"
    yield (
        f"{manifests}{counted(report.cuts, 'cut[s]')}, {counted(report.arrays, 'array[s]')}: {made:,} {copied}, "
        f"{report.reused:,} already there, {report.unreadable:,} {unreadable}."
    )
    yield from _dry_sizes(report, verbs, arguments) if dry_run else _sizes(report)
    if report.left_behind:
        yield counted(report.left_behind_count, f"other file[s] {'would be' if dry_run else '[was|were]'} left behind:")
        for path in report.left_behind:
            yield f"  {path}"
        if report.left_behind_count > len(report.left_behind):
            yield "  ..."
    yield from report.notes


def _sizes(report: CopyReport) -> Iterator[str]:
    before, after = report.source_bytes, report.stored_bytes
    if before:
        yield f"{size_text(before)} became {size_text(after)} ({after / before:.2f}x) in {report.seconds:.1f} s."


def _dry_sizes(report: CopyReport, verbs: _Verbs, arguments: dict[str, Any]) -> Iterator[str]:
    before, after = report.source_bytes, report.stored_bytes
    sources = f"sources to {verbs.plain}" if after else f"files to {verbs.plain} from"  # only a sample tells them apart
    yield f"The {sources} take {size_text(before)}. Nothing was written."
    if after:
        steps = ["trimmed"] if arguments.get("trim") else []
        if arguments.get("recompress"):
            steps.append(f"encoded with the {arguments.get('codec', 'lilcom')} codec")
        how = " and ".join(steps).capitalize()
        yield f"{how}, they would take about {size_text(after)}{saving_text(before, after)}."
    if report.skipped:
        yield counted(report.skipped, f"cut[s] cannot be {verbs.of_cuts}.")
