import contextlib

import click

from ..archive.listing import Archive, Record, records_and_gaps
from . import options
from .output import FOUND_PROBLEMS, complain, json_list, say


@click.command("ls")
@click.argument("archive")
@options.as_json
def command(archive: str, as_json: bool) -> None:
    """List the records of an archive.

    Each line gives the key, dtype, shape, codec, bytes and name. Only headers are read.
    """
    path, damaged = Archive(archive).path, False
    with json_list() if as_json else contextlib.nullcontext() as add:
        for item in records_and_gaps(path):
            if not isinstance(item, Record):
                damaged |= not item.unfinished
                state = "an unfinished record" if item.unfinished else "damaged"
                complain(
                    f"{path}: {item.size} bytes at byte {item.offset} are {state}. Run `lhotse-chunkstore verify`."
                )
            elif add:
                add(vars(item) | {"dtype": item.dtype.name})
            else:
                shape = "x".join(map(str, item.shape)) or "()"
                say(f"{item.key:<38} {item.dtype.name:<8} {shape:<10} {item.codec:<8} {item.size:>9}  {item.name}")
    if as_json:
        click.echo()
    if damaged:
        raise SystemExit(FOUND_PROBLEMS)
