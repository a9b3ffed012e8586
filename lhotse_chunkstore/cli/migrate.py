import math
from typing import Any

import click

from ..codec.table import BY_NAME
from ..migrate.api import migrate
from . import options
from .copying import Verbs, finish_copy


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
def command(quiet: bool, codec: str | None, tick_power: int | None, margin: float | None, **arguments: Any) -> None:
    """Copy arrays into archives, exactly.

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
        options.check_tick_goes_with(codec, tick_power)
        arguments["tick_power"] = tick_power
    if margin is not None:
        if not arguments["trim"] or math.isnan(margin):
            raise click.UsageError("--margin is a number of seconds, and goes with --trim.")
        arguments["margin"] = margin
    report = migrate(progress=not quiet, **arguments)
    finish_copy(report, report.copied, Verbs("copy", "copied", "migrated"), arguments)
