from collections.abc import Iterator

import click

from ..codec.engine import ENGINE
from ..progress import progress_bar
from ..tools.grouping import grouped_findings
from ..tools.inputs import find_inputs, nothing_in
from ..tools.survey import Summary, survey
from . import options
from .output import ExitStatus, complain, json_text, say, size_text


@click.command("info")
@click.argument("paths", nargs=-1, required=True)
@options.as_json
@options.quiet
def command(paths: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Sum up arrays: hours, size, codecs and precision.

    PATHS are archives, manifests, or folders of either. A manifest stands for the arrays that it
    refers to. For a folder with manifests, it also gives the bytes in use, and the archives that no
    manifest there refers to. It deletes nothing. Only headers are read; `verify` checks the values.
    """
    inputs = find_inputs(paths)
    with grouped_findings(complain) as on_finding, progress_bar("Reading", " arrays", not quiet) as bar:
        summary, complete = survey(inputs, lambda record, cut: bar.update(), on_finding)
    only_folders_were_named = all(manifest.folder for manifest in inputs.manifests)
    if only_folders_were_named and complete and not (summary.archives or summary.cuts or summary.stored_hours):
        raise nothing_in(paths[0])
    if as_json:
        click.echo(json_text(_as_json(summary), indent=2))
    else:
        for label, text in _lines(summary, complete):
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


def _lines(summary: Summary, complete: bool) -> Iterator[tuple[str, str]]:
    if summary.manifests:
        yield "cuts", f"{summary.cuts:,}"
        yield "hours", f"{_hours(summary.hours)} in cuts, {_hours(summary.stored_hours)} of stored features"
    yield "archives", f"{summary.archives:,}"
    yield "arrays", f"{summary.arrays:,}"
    yield "frames", f"{summary.frames:,}"
    yield "size", size_text(summary.bytes)
    yield from _usage_lines(summary, complete)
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
    if summary.arrays_elsewhere:
        yield (
            "not counted",
            f"{summary.arrays_elsewhere:,} arrays that are not in the folder; name their manifest to count them",
        )
    yield "kernel", ENGINE.kernel_name


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.3g}"


def _usage_lines(summary: Summary, complete: bool) -> Iterator[tuple[str, str]]:
    if summary.bytes_in_use is None or not summary.bytes:
        return
    share = summary.bytes_in_use / summary.bytes
    yield "in use", f"{size_text(summary.bytes_in_use)} ({share:.0%}), by {summary.manifests:,} manifests"
    if unused := summary.unreferenced_archives:
        size = size_text(sum(each["bytes"] for each in unused))
        doubt = "Manifests elsewhere may" if complete else "Those that could not be read may, or others elsewhere"
        yield "unreferenced", f"{len(unused):,} archives, {size}. No manifest here refers to them. {doubt}."
        yield from (("", f"{each['path']}  {size_text(each['bytes'])}") for each in unused)
