import importlib
from typing import Any

import click

from ..codec.table import BY_NAME
from ..migrate.api import migrate
from ..migrate.report import MigrationReport
from . import options
from .output import ExitStatus, complain, say, size_text


@click.command("migrate")
@click.argument("input_manifest")
@click.argument("output_manifest")
@click.argument("storage_dir")
@options.jobs
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, which must see the same paths.")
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
@click.option("--skip-errors", is_flag=True, help="Leave out cuts that cannot be copied, list them, and exit with 1.")
@click.option("--dry-run", is_flag=True, help="Write nothing; report counts, size and missing sources.")
@options.overwrite
@click.option("--import", "modules", metavar="MODULE", multiple=True, help="Import this first, to register a reader.")
@options.quiet
def command(modules: tuple[str, ...], quiet: bool, codec: str | None, tick_power: int | None, **arguments: Any) -> None:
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
        if codec == "lossless":
            raise click.UsageError("--tick-power does not go with --codec lossless, which keeps every bit.")
        arguments["tick_power"] = tick_power
    for module in modules:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise click.UsageError(
                f"Cannot import {module!r}: {error}. Give a module's name, on PYTHONPATH."
            ) from error
    report = migrate(progress=not quiet, **arguments)
    for problem in report.problems:
        complain(problem)
    for line in _summary(report, arguments["dry_run"], arguments["output_manifest"]):
        say(line)
    if report.skipped:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def _summary(report: MigrationReport, dry_run: bool, output: str) -> list[str]:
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
    lines += report.notes
    if report.skipped:
        lines.append(f"{report.skipped:,} cuts were left out, and are listed in {report.skipped_list}.")
    return [*lines, f"Wrote {output}."]
