import os

import click

from ..manifests.overwriting import OutputGuard
from ..manifests.writing import file_identity
from ..tools.show import save_npy, save_png, select
from . import options
from .output import printable, say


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
def command(source: str, name: str, output: str, start: int | None, stop: int | None, overwrite: bool) -> None:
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
