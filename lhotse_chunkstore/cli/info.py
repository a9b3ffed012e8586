import json

import click

from ..archive.handles import PathSource
from ..archive.listing import records_and_gaps
from ..codec.engine import kernel_name
from ..progress import progress_bar
from ..upkeep.summary import Summary
from . import options
from .output import FOUND_PROBLEMS, say, size_text


@click.command("info")
@click.argument("archives", nargs=-1, required=True)
@options.as_json
@options.quiet
def command(archives: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Sum up archives: size, codecs and precision.

    ARCHIVES are files, URLs or folders. Only headers are read; `verify` checks the values.
    """
    summary = Summary()
    with progress_bar("Reading", " arrays", not quiet) as bar:
        for path in options.expand(archives):
            summary.archives += 1
            summary.bytes += PathSource(path).size()
            for item in records_and_gaps(path):
                summary.add(item)
                bar.update()
    codecs = [
        {
            "codec": codec,
            "dtype": dtype,
            "tick_power": tick,
            "max_error": 0 if tick is None else 2.0**tick / 2,
            "arrays": count,
        }
        for (codec, tick, dtype), count in summary.codecs.most_common()
    ]
    if as_json:
        extra = {"codecs": codecs, "bits_per_value": summary.bits_per_value, "kernel": kernel_name()}
        click.echo(json.dumps(vars(summary) | extra, indent=2))
    else:
        rows = [
            ("archives", f"{summary.archives:,}"),
            ("arrays", f"{summary.arrays:,}"),
            ("frames", f"{summary.frames:,}"),
        ]
        rows.append(("size", size_text(summary.bytes)))
        rows.append(("bits a value", f"{summary.bits_per_value:.2f}" if summary.values else "-"))
        for each in codecs:
            precision = f"tick_power {each['tick_power']}, within {each['max_error']}" if each["max_error"] else "exact"
            rows.append(("codec", f"{each['codec']}, {each['dtype']}, {precision}: {each['arrays']:,} arrays"))
        for label, size in [("damaged", summary.damaged_bytes), ("unfinished", summary.unfinished_bytes)]:
            rows += [(label, f"{size_text(size)}; run `lhotse-chunkstore verify`")] * bool(size)
        for label, text in [*rows, ("kernel", kernel_name())]:
            say(f"{label:<14}{text}")
    if summary.damaged_bytes:
        raise SystemExit(FOUND_PROBLEMS)
