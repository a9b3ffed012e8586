"""The options and printing of ``info``."""

from collections.abc import Iterator

import click

from ..codec.engine import ENGINE
from ..codec.layout import DEFAULT_TICK_POWER, half_tick
from ..commands.estimate import size_to_compare
from ..commands.findings import grouped_findings
from ..commands.info import info
from ..commands.other_backends import OtherSummary
from ..commands.survey import Summary
from ..plurals import counted
from . import options
from .output import ExitStatus, complain, json_text, saving_text, say, size_text

#: The share of the stored hours below which the cuts leave enough unused to be worth trimming.
_FEW_HOURS_USED = 0.8


@click.command("info")
@click.argument("paths", nargs=-1, required=True)
@options.modules
@options.as_json
@options.quiet
def info_command(paths: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Sum up arrays: hours, size, codecs and precision.

    PATHS are archives, manifests, or folders of either. A manifest stands for the arrays that it
    refers to. For a folder with manifests, it also gives the bytes in use, and the archives that no
    manifest there refers to. It deletes nothing.

    For arrays in other backends, such as .lca and HDF5, it gives the size of their files, and what
    Rice would take, from a sample of them. Otherwise only headers are read; `verify` checks the values.
    """
    with grouped_findings(complain) as on_finding:
        summary, complete = info(paths, not quiet, on_finding)
    if warning := summary.other_backends.warning:
        complain(f"Warning: {warning}")
    if as_json:
        click.echo(json_text(_summary_as_json(summary), indent=2))
    else:
        for label, text in _summary_lines(summary, complete):
            say(f"{label:<15} {text}")
    if summary.damaged_bytes or warning or not complete:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def _summary_as_json(summary: Summary) -> dict[str, object]:
    codecs = [
        {"codec": codec, "dtype": dtype, "tick_power": tick, "max_error": _largest_error(tick), "arrays": count}
        for (codec, tick, dtype), count in summary.codecs.most_common()
    ]
    return vars(summary) | {
        "codecs": codecs,
        "other_backends": vars(summary.other_backends),
        "total_bytes": summary.total_bytes,
        "bits_per_value": summary.bits_per_value,
        "kernel": ENGINE.kernel_name,
    }


def _summary_lines(summary: Summary, complete: bool) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each line of ``info``."""
    others = summary.other_backends
    if summary.manifests:
        yield "cuts", f"{summary.cuts:,}"
        yield "hours", f"{_hours_text(summary.hours)} in cuts, {_hours_text(summary.stored_hours)} of stored features"
    if summary.archives:
        yield "archives", f"{summary.archives:,}"
    if summary.archives or others.arrays:
        yield "arrays", f"{summary.arrays + others.arrays.total():,}"
        yield "frames", f"{summary.frames + others.frames:,}"
    if summary.total_bytes or summary.archives or not summary.other_arrays:
        yield "size", size_text(summary.total_bytes)
    yield from _usage_lines(summary, complete)
    if values := summary.values + others.values:
        files = _bytes_of_files_in_use(summary)
        not_counted = files - size_to_compare(files, others.bytes_before_rice)
        yield "bits per value", f"{(summary.bytes + others.bytes - not_counted) * 8 / values:.2f}"
    for (codec, tick, dtype), count in summary.codecs.most_common():
        precision = "exact" if tick is None else f"tick_power {tick}, within {_largest_error(tick)}"
        yield "codec", f"{codec}, {dtype}, {precision}: {counted(count, 'array[s]')}"
    for label, size in [("damaged", summary.damaged_bytes), ("unfinished", summary.unfinished_bytes)]:
        if size:
            yield label, f"{size_text(size)}; run `lhotse-chunkstore verify`"
    if summary.too_new_bytes:
        yield "too new", f"{size_text(summary.too_new_bytes)}; upgrade lhotse-chunkstore"
    yield from _other_lines(others)
    yield from _rice_lines(summary)
    if others.unsized_arrays:
        yield (
            "not counted",
            counted(others.unsized_arrays, "array[s] in Shar, at a URL, from a command or with no reader"),
        )
        yield "", "For an estimate, run `migrate` with --dry-run --recompress --codec rice."
    if summary.arrays_elsewhere:
        elsewhere = "array[s] that [is|are] not in the folder; name [its|their] manifest to count [it|them]"
        yield "not counted", counted(summary.arrays_elsewhere, elsewhere)
    yield "kernel", ENGINE.kernel_name


def _usage_lines(summary: Summary, complete: bool) -> Iterator[tuple[str, str]]:
    if summary.bytes_in_use is None or not summary.bytes:
        return
    share = summary.bytes_in_use / summary.bytes
    of_what = " of the archives" if summary.total_bytes > summary.bytes else ""
    yield (
        "in use",
        f"{size_text(summary.bytes_in_use)} ({share:.0%}{of_what}), by {counted(summary.manifests, 'manifest[s]')}",
    )
    if unused := summary.unreferenced_archives:
        size = size_text(sum(each["bytes"] for each in unused))
        doubt = "Manifests elsewhere may" if complete else "Those that could not be read may, or others elsewhere"
        yield (
            "unreferenced",
            counted(len(unused), f"archive[s], {size}. No manifest here refers to [it|them]. {doubt}."),
        )
        for archive in unused:
            yield "", f"{archive['path']}  {size_text(archive['bytes'])}"


def _other_lines(others: OtherSummary) -> Iterator[tuple[str, str]]:
    if others.arrays:
        types = "; ".join(f"{name}: {counted(count, 'array[s]')}" for name, count in others.arrays.most_common())
        yield "other backends", f"{size_text(others.bytes)} in {counted(others.files, 'file[s]')} ({types})"
    if others.unreferenced_files:
        files = counted(others.unreferenced_files, "file[s] of features that no manifest here refers to")
        yield "no manifest", f"{size_text(others.unreferenced_bytes)} in {files}"
        yield "", "Run `info` on the manifest, from the recipe's folder, to see what Rice would take."


def _rice_lines(summary: Summary) -> Iterator[tuple[str, str]]:
    others = summary.other_backends
    if others.rice_bytes is None or others.bytes_before_rice is None:
        return
    files = _bytes_of_files_in_use(summary)
    before = size_to_compare(files, others.bytes_before_rice)
    if before < files:
        yield "these arrays", f"about {size_text(before)}; the rest of their files is other arrays, or overhead"
    yield "with Rice", f"about {size_text(others.rice_bytes)}{saving_text(before, others.rice_bytes)}"
    yield (
        "",
        f"This adds an error of at most {_largest_error(DEFAULT_TICK_POWER)} to each value, and keeps the old files:",
    )
    for command in others.rice_commands:
        yield "", command
    if summary.hours < _FEW_HOURS_USED * summary.stored_hours:
        yield "", "The cuts use only a part of their features. Add --trim to leave out the rest."
    if others.has_moved_files:
        yield "", "The manifests give other paths for these files. Run it where those hold, or `relocate` first."


def _bytes_of_files_in_use(summary: Summary) -> int:
    return summary.other_backends.bytes + (summary.bytes if summary.bytes_in_use is None else summary.bytes_in_use)


def _largest_error(tick_power: int | None) -> float:
    return 0 if tick_power is None else half_tick(tick_power)


def _hours_text(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.3g}"
