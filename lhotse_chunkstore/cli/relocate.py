import click

from ..tools.relocate import relocate
from . import options
from .output import say


@click.command("relocate")
@click.argument("input_manifest")
@click.argument("output_manifest")
@click.option(
    "--from",
    "old",
    metavar="PREFIX",
    required=True,
    help="The old folder or URL; '.' for all relative paths.",
)
@click.option("--to", "new", metavar="PREFIX", required=True, help="The new folder or URL.")
@click.option("--no-check", is_flag=True, help="Do not look for the arrays, as when they are on another machine.")
@options.overwrite
@options.quiet
def command(
    input_manifest: str, output_manifest: str, old: str, new: str, no_check: bool, overwrite: bool, quiet: bool
) -> None:
    """Rewrite storage paths after data has moved.

    OUTPUT_MANIFEST is written only if each moved array is found at its new path. Audio paths stay
    as they are.

    \b
    Example:
      lhotse-chunkstore relocate cuts.jsonl.gz moved.jsonl.gz --from data/fbank --to /ssd/fbank
    """
    moved, total = relocate(input_manifest, output_manifest, old, new, not no_check, overwrite, not quiet)
    say(f"Wrote {output_manifest}: {moved:,} of {total:,} storage paths changed.")
