from typing import Any

import click

from ..codec.table import BY_NAME
from ..migrate.api import migrate
from ..migrate.report import MigrationReport
from . import options
from .output import finish_job, size_text


@click.command("migrate")
@click.argument("input_manifest")
@click.argument("output_manifest")
@click.argument("storage_dir")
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
    help="With --recompress, add an error of at most 2^(N-1).  [default: -5]",
)
@click.option(
    "--arithmetic",
    type=click.Choice(["auto", "plain", "fused"]),
    default="auto",
    show_default=True,
    help="How the lilcom sources were written: plain on x86, fused on ARM.",
)
@options.skip_errors
@click.option("--dry-run", is_flag=True, help="Write nothing; report counts, size and missing sources.")
@options.overwrite
@options.modules
@options.quiet
def command(quiet: bool, codec: str | None, tick_power: int | None, **arguments: Any) -> None:
    """Copy a manifest's arrays into archives, exactly.

    Each array that INPUT_MANIFEST refers to, in any backend, is copied once into STORAGE_DIR.
    OUTPUT_MANIFEST appears when all is done. Sources are never changed. After an interruption, run
    the same command again and it carries on. It also copies again any array whose copy is damaged.

    \b
    Example:
      lhotse-chunkstore migrate cuts.jsonl.gz cuts_new.jsonl.gz data/chunkstore -j 8
    """
    if codec is not None:
        if not arguments["recompress"]:
            raise click.UsageError("--codec goes with --recompress. An exact copy keeps its source's codec.")
        arguments["codec"] = codec
    if tick_power is not None:
        if not arguments["recompress"]:
            raise click.UsageError("--tick-power goes with --recompress. An exact copy keeps its source's precision.")
        options.check_tick_goes_with(codec, tick_power)
        arguments["tick_power"] = tick_power
    report = migrate(progress=not quiet, **arguments)
    dry_run = arguments["dry_run"]
    finish_job(report, _summary(report, dry_run), None if dry_run else arguments["output_manifest"])


def _summary(report: MigrationReport, dry_run: bool) -> list[str]:
    counts = (
        f"{report.cuts:,} cuts, {report.arrays:,} arrays: {report.copied:,} {'to copy' if dry_run else 'copied'}, "
        f"{report.reused:,} already there, {report.unreadable:,} {'missing' if dry_run else 'unreadable'}."
    )
    if dry_run:
        lines = [counts, f"The sources to copy take {size_text(report.source_bytes)}. Nothing was written."]
        if report.skipped:
            lines.append(f"{report.skipped:,} cuts cannot be migrated.")
        return lines
    lines = [counts]
    if report.source_bytes:
        lines.append(
            f"{size_text(report.source_bytes)} became {size_text(report.stored_bytes)} "
            f"({report.stored_bytes / report.source_bytes:.2f}x) in {report.seconds:.1f} s."
        )
    return lines + report.notes
