import contextlib
from collections.abc import Callable

import click

from ..archive.listing import Archive, LaterRecord, Record, records_and_gaps
from ..manifests.formats import format_of
from ..tools.checking import Finding
from ..tools.inputs import Input, Inputs
from ..tools.ledger import Ledger
from ..tools.scratch import scratch_database
from ..tools.summary import Referred, Summary, survey
from . import options
from .output import FOUND_PROBLEMS, complain, grouped_findings, json_list, say

#: Prints a record, with the cut that refers to it if it comes from a manifest.
_Printer = Callable[[Record, str | None], None]


@click.command("ls")
@click.argument("path")
@options.as_json
def command(path: str, as_json: bool) -> None:
    """List the records of an archive, or those that a manifest refers to.

    Each line gives the key, dtype, shape, codec, bytes and name. For a manifest it gives the archive
    and the first cut that uses the record, in place of the name. Only headers are read.
    """
    listing, path = (_list_manifest, path) if format_of(path) else (_list_archive, Archive(path).path)
    with json_list() if as_json else contextlib.nullcontext() as add:

        def show(record: Record, cut: str | None) -> None:
            if add:
                add(vars(record) | {"dtype": record.dtype.name} | ({} if cut is None else {"cut": cut}))
            else:
                shape = "x".join(map(str, record.shape)) or "()"
                label = record.name if cut is None else f"{record.path}  {cut}"
                say(f"{record.key:<38} {record.dtype.name:<8} {shape:<10} {record.codec:<8} {record.size:>9}  {label}")

        complete = listing(path, show)
    if as_json:
        click.echo()
    if not complete:
        raise SystemExit(FOUND_PROBLEMS)


def _list_archive(path: str, show: _Printer) -> bool:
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


def _list_manifest(path: str, show: _Printer) -> bool:
    complete, summary = True, Summary()
    with scratch_database() as database, grouped_findings(database, complain) as add_finding:
        for item in survey(Inputs(manifests=[Input(path)]), Ledger(database), summary):
            if isinstance(item, Referred):
                show(*item)
            elif isinstance(item, Finding):
                complete = False
                add_finding(item)
    if summary.other_arrays:
        complain(f"{summary.other_arrays:,} arrays in other backends were not listed.")
    return complete
