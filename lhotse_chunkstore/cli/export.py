from typing import Any

import click

from ..export.api import export
from ..export.targets import TARGETS
from . import options
from .copying import Verbs, finish_copy


@click.command("export")
@click.argument("input_manifest", metavar="INPUT")
@click.argument("output_manifest", metavar="OUTPUT")
@click.argument("storage_dir", required=False)
@click.option("--to", type=click.Choice(list(TARGETS)), required=True, help="The backend to write.")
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
def command(quiet: bool, **arguments: Any) -> None:
    """Write arrays in one of Lhotse's own backends.

    Reading OUTPUT then needs no plugin. INPUT and OUTPUT are manifests or folders, as for `migrate`.
    Each array is written once into STORAGE_DIR, and the summary states any error that this adds.
    Arrays that the backend cannot hold, such as tokens in lilcom, go to a NumPy one. After an
    interruption, run the same command again and it carries on.

    \b
    Example:
      lhotse-chunkstore export cuts.jsonl.gz plain.jsonl.gz data/plain --to lilcom_chunky -j 8
    """
    if arguments["tick_power"] is not None and not TARGETS[arguments["to"]].is_lilcom:
        raise click.UsageError(f"--tick-power goes with a lilcom backend. {arguments['to']} keeps every bit.")
    report = export(progress=not quiet, **arguments)
    finish_copy(report, report.exported, Verbs("export", "exported", "exported"), arguments)
