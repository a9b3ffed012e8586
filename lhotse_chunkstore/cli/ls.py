import click

from ..archive.listing import Archive, LaterRecord, Record, records_and_gaps
from ..manifests.formats import format_of
from ..tools.grouping import grouped_findings
from ..tools.inputs import Input, Inputs
from ..tools.survey import OnRecord, survey
from . import options
from .output import ExitStatus, complain, json_list, say


@click.command("ls")
@click.argument("path")
@options.as_json
def command(path: str, as_json: bool) -> None:
    """List the records of an archive, or those that a manifest refers to.

    Each line gives the key, dtype, shape, codec, bytes and name. For a manifest it gives the archive
    and the first cut that uses the record, in place of the name. Only headers are read.
    """
    if format_of(path):
        list_records = _list_manifest
    else:
        list_records, path = _list_archive, Archive(path).path
    if as_json:
        with json_list() as add:
            complete = list_records(path, lambda record, cut: add(_as_json(record, cut)))
        click.echo()
    else:
        complete = list_records(path, _print_line)
    if not complete:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def _as_json(record: Record, cut: str | None) -> dict[str, object]:
    fields = vars(record) | {"dtype": record.dtype.name}
    return fields if cut is None else fields | {"cut": cut}


def _print_line(record: Record, cut: str | None) -> None:
    shape = "x".join(map(str, record.shape)) or "()"
    label = record.name if cut is None else f"{record.path}  {cut}"
    say(f"{record.key:<38} {record.dtype.name:<8} {shape:<10} {record.codec:<8} {record.size:>9}  {label}")


def _list_archive(path: str, show: OnRecord) -> bool:
    complete = True
    for item in records_and_gaps(path):
        if isinstance(item, Record):
            show(item, None)
        elif isinstance(item, LaterRecord):
            complete = False
            complain(str(item.error))
        else:
            complete &= item.unfinished
            state = "an unfinished record" if item.unfinished else "damaged"
            complain(f"{path}: {item.size} bytes at byte {item.offset} are {state}. Run `lhotse-chunkstore verify`.")
    return complete


def _list_manifest(path: str, show: OnRecord) -> bool:
    with grouped_findings(complain) as on_finding:
        summary, complete = survey(Inputs(manifests=[Input(path)]), show, on_finding)
    if summary.other_arrays:
        complain(f"{summary.other_arrays:,} arrays in other backends were not listed.")
    return complete
