"""Brings the journal up to date with the folder's archives. It never removes a whole record."""

import contextlib
import os
from collections.abc import Iterator
from itertools import islice

from ..archive.format import SUFFIX
from ..archive.handles import PathSource
from ..archive.listing import Record, records_and_gaps
from ..archive.reading import checked_key, is_present
from ..archive.scanning import Gap
from ..archive.sinks import LocalSink
from ..errors import ArchiveIOError, UnsupportedFormatError
from .journal import Journal
from .worker import ARCHIVE_PREFIX, run_prefix

_RECORDS_A_COMMIT = 4096


def tidy(journal: Journal, folder: str, own_run: str | None = None) -> None:
    """Notes the records that no run reported, and drops the unfinished ones that killed workers left.

    With ``own_run``, whose workers are done, it looks only at that run's archives.
    """
    runs = [own_run] if own_run else journal.unfinished_runs()
    prefix, still_open = run_prefix(own_run) if own_run else ARCHIVE_PREFIX, set()
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(prefix) or not entry.name.endswith(SUFFIX):
                continue
            run = next((run for run in runs if entry.name.startswith(run_prefix(run))), None)
            try:
                ending = _catch_up(journal, entry.path, entry.name)
                if run and ending and not _drop_unfinished(entry.path, ending, writer_is_done=run == own_run):
                    still_open.add(run)
            except (ArchiveIOError, UnsupportedFormatError):  # locked, another user's, or not this release's
                still_open.add(run or "")
    for run in set(runs) - still_open:
        journal.end_run(run)


def _catch_up(journal: Journal, path: str, name: str) -> Gap | None:
    """Returns the unfinished record that the archive ends in, if it could be dropped."""
    source, (start, last_key) = PathSource(path), journal.known_end(name)
    size, changed = source.size(), False
    if size == start > 0:
        return None
    if start and not is_present(source, checked_key(path, last_key)):
        journal.forget_archive(name)
        start, changed = 0, True
    ending = None

    def records() -> Iterator[tuple[str, str]]:
        nonlocal ending
        for item in records_and_gaps(path, start):
            if isinstance(item, Record):
                yield item.name, item.key
            elif isinstance(item, Gap) and item.unfinished:
                ending = item

    found = records()
    while some := list(islice(found, _RECORDS_A_COMMIT)):
        _sync(path)
        journal.add_strays(name, some)
    # An archive that was cut short ends in a part of a reported record, whose windows can still be read.
    return None if changed else ending


def _sync(path: str) -> None:
    """A killed worker did not, and a manifest may soon refer to its records."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def _drop_unfinished(path: str, ending: Gap, writer_is_done: bool) -> bool:
    """Without a lock, a record that another run is writing now looks the same, so it is left."""
    sink = LocalSink(path)
    with contextlib.ExitStack() as stack:
        stack.callback(sink.discard)
        if not (sink.locked or writer_is_done) or sink.size() != ending.offset + ending.size:
            return False
        if not ending.offset:  # not even the file's header is whole
            os.remove(path)
        else:
            sink.truncate(ending.offset)
        return True
