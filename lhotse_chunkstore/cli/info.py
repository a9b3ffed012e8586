import json
from collections.abc import Iterator

import click

from ..codec.engine import ENGINE
from ..progress import progress_bar
from ..tools.grouping import grouped_findings
from ..tools.inputs import find_inputs
from ..tools.survey import Summary, survey
from . import options
from .output import ExitStatus, complain, say, size_text


@click.command("info")
@click.argument("paths", nargs=-1, required=True)
@options.as_json
@options.quiet
def command(paths: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Sum up arrays: size, codecs and precision.

    PATHS are archives, folders of archives, or manifests. A manifest stands for the arrays that it
    refers to. Only headers are read; `verify` checks the values.
    """
    inputs = find_inputs(paths, with_manifests=False)
    with grouped_findings(complain) as on_finding, progress_bar("Reading", " arrays", not quiet) as bar:
        summary, complete = survey(inputs, lambda record, cut: bar.update(), on_finding)
    if as_json:
        click.echo(json.dumps(_as_json(summary), indent=2))
    else:
        for label, text in _lines(summary, with_cuts=bool(inputs.manifests)):
            say(f"{label:<15} {text}")
    if summary.damaged_bytes or not complete:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def _largest_error(tick_power: int | None) -> float:
    return 0 if tick_power is None else 2.0**tick_power / 2


def _as_json(summary: Summary) -> dict[str, object]:
    codecs = [
        {"codec": codec, "dtype": dtype, "tick_power": tick, "max_error": _largest_error(tick), "arrays": count}
        for (codec, tick, dtype), count in summary.codecs.most_common()
    ]
    return vars(summary) | {"codecs": codecs, "bits_per_value": summary.bits_per_value, "kernel": ENGINE.kernel_name}


def _lines(summary: Summary, with_cuts: bool) -> Iterator[tuple[str, str]]:
    if with_cuts:
        yield "cuts", f"{summary.cuts:,}"
    yield "archives", f"{summary.archives:,}"
    yield "arrays", f"{summary.arrays:,}"
    yield "frames", f"{summary.frames:,}"
    yield "size", size_text(summary.bytes)
    yield "bits per value", f"{summary.bits_per_value:.2f}" if summary.values else "-"
    for (codec, tick, dtype), count in summary.codecs.most_common():
        precision = "exact" if tick is None else f"tick_power {tick}, within {_largest_error(tick)}"
        yield "codec", f"{codec}, {dtype}, {precision}: {count:,} arrays"
    for label, size in [("damaged", summary.damaged_bytes), ("unfinished", summary.unfinished_bytes)]:
        if size:
            yield label, f"{size_text(size)}; run `lhotse-chunkstore verify`"
    if summary.too_new_bytes:
        yield "too new", f"{size_text(summary.too_new_bytes)}; upgrade lhotse-chunkstore"
    if summary.other_arrays:
        yield "not counted", f"{summary.other_arrays:,} arrays in other backends"
    yield "kernel", ENGINE.kernel_name
