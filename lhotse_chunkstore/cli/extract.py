import math
from typing import Any

import click

from ..codec.table import BY_NAME
from ..extract.report import ExtractionReport
from . import options
from .output import finish_job, size_text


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
@click.option("--missing-only", is_flag=True, help="Compute only the features that are absent, damaged or stale.")
@click.option("--keep-tracks", is_flag=True, help="Give each track of a mix features, instead of mixing the audio.")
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
@options.overwrite
@options.modules
@options.quiet
def command(keep_tracks: bool, quiet: bool, **arguments: Any) -> None:
    """Compute features from audio, into archives.

    INPUT_MANIFEST holds cuts or recordings. Their features go into STORAGE_DIR, and OUTPUT_MANIFEST
    appears when all is done. After an interruption, run the same command again and it carries on.
    Commands with different outputs can share STORAGE_DIR, also at the same time.

    \b
    Example:
      lhotse-chunkstore extract cuts_raw.jsonl.gz cuts.jsonl.gz data/fbank -j 8
    """
    options.check_tick_goes_with(arguments["codec"], arguments["tick_power"])
    if math.isnan(arguments["batch_duration"] or 0):
        raise click.UsageError("--batch-duration is a number of seconds.")
    from ..extract.api import extract  # it imports torch, which the other commands need not wait for

    report = extract(mix_eagerly=not keep_tracks, progress=not quiet, **arguments)
    summary = _summary(report, arguments["dry_run"], arguments["missing_only"])
    finish_job(report, summary, None if arguments["dry_run"] else arguments["output_manifest"])


def _summary(report: ExtractionReport, dry_run: bool, missing_only: bool) -> list[str]:
    kept = f"{report.kept:,} kept as they were, " if missing_only else ""
    counts = (
        f"{report.cuts:,} cuts, {report.arrays:,} arrays: {report.extracted:,} "
        f"{'to extract' if dry_run else 'extracted'}, {report.reused:,} already there, {kept}{report.failed:,} failed."
    )
    audio = f"{report.hours:,.1f} hours" if report.hours >= 1 else f"{report.hours * 60:.1f} minutes"
    size = size_text(report.stored_bytes)
    if dry_run:
        lines = [counts, f"{audio} of audio would take about {size}. Nothing was written.", *report.notes]
        return lines + ([f"{report.skipped:,} cuts cannot be extracted."] if report.skipped else [])
    done = [f"{audio} of audio became {size} in {report.seconds:.1f} s."] if report.extracted else []
    return [counts, *done, *report.notes]
