"""Brings the journal up to date with the folder's archives. It never removes a whole record."""

import os
import time
from collections.abc import Iterator
from itertools import islice

from ..archive.format import SUFFIX
from ..archive.listing import Record, records_and_gaps
from ..archive.reading import checked_key, is_present
from ..archive.scanning import Gap
from ..errors import ArchiveIOError, UnsupportedFormatError
from ..storage.handles import PathSource
from ..storage.sinks import LocalSink
from .journal import Journal
from .locking import RunOwner
from .worker import ARCHIVE_PREFIX, run_prefix

_RECORDS_A_COMMIT = 4096
#: A run on another host is taken for dead when its unfinished record has not grown for this long.
_ABANDONED_SECONDS = 3600


def tidy(journal: Journal, folder: str, only: RunOwner | None = None) -> None:
    """Notes the records that no run reported, and drops the unfinished ones that killed workers left."""
    owners = [only] if only else journal.unfinished_runs()
    prefix, still_open = run_prefix(only.run) if only else ARCHIVE_PREFIX, set()
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(prefix) or not entry.name.endswith(SUFFIX):
                continue
            owner = next((each for each in owners if entry.name.startswith(run_prefix(each.run))), None)
            try:
                ending = _catch_up(journal, entry.path, entry.name)
                if owner and ending and not _drop_unfinished(entry.path, ending, owner):
                    still_open.add(owner)
            except (ArchiveIOError, UnsupportedFormatError):  # locked, another user's, or not this release's
                still_open |= {owner} if owner else set()
    for owner in set(owners) - still_open:
        journal.end_run(owner.run)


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


def _drop_unfinished(path: str, ending: Gap, owner: RunOwner) -> bool:
    """A record that is being written now looks the same. The lock alone does not tell: it may be local to a host."""
    sink = LocalSink(path)
    try:
        status = os.fstat(sink.descriptor)
        abandoned = sink.locked and time.time() - status.st_mtime > _ABANDONED_SECONDS
        if not (owner.has_ended() or abandoned) or status.st_size != ending.offset + ending.size:
            return False
        if ending.offset:
            sink.truncate(ending.offset)
        else:  # not even the file's header is whole
            os.remove(path)
        return True
    finally:
        sink.discard()
