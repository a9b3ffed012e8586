import json

import click

from ..codec.engine import kernel_name
from ..progress import progress_bar
from ..tools.checking import Finding
from ..tools.inputs import find_inputs
from ..tools.ledger import Ledger
from ..tools.scratch import scratch_database
from ..tools.summary import Summary, survey
from . import options
from .output import FOUND_PROBLEMS, complain, grouped_findings, say, size_text


@click.command("info")
@click.argument("paths", nargs=-1, required=True)
@options.as_json
@options.quiet
def command(paths: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Sum up arrays: size, codecs and precision.

    PATHS are archives, folders of archives, or manifests. A manifest stands for the arrays that it
    refers to. Only headers are read; `verify` checks the values.
    """
    inputs, summary, complete = find_inputs(paths, with_manifests=False), Summary(), True
    with (
        scratch_database() as database,
        grouped_findings(database, complain) as add_finding,
        progress_bar("Reading", " arrays", not quiet) as bar,
    ):
        for item in survey(inputs, Ledger(database), summary):
            if isinstance(item, Finding):
                complete = False
                add_finding(item)
            else:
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
        rows = [("cuts", f"{summary.cuts:,}")] * bool(inputs.manifests) + [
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
        if summary.too_new_bytes:
            rows.append(("too new", f"{size_text(summary.too_new_bytes)}; upgrade lhotse-chunkstore"))
        if summary.other_arrays:
            rows.append(("not counted", f"{summary.other_arrays:,} arrays in other backends"))
        for label, text in [*rows, ("kernel", kernel_name())]:
            say(f"{label:<14}{text}")
    if summary.damaged_bytes or not complete:
        raise SystemExit(FOUND_PROBLEMS)
