"""An archive's contents, without a manifest."""

import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..codec.layout import Array, Layout
from ..errors import CorruptArchiveError, StaleKeyError, UpgradeNeededError
from ..plurals import counted
from ..redaction import redact
from ..storage.locations import FileByPath, StrPath, open_for_reading, path_to_read
from . import format
from .format import Key, parse_key
from .names import existing_archive
from .reader import StoredArray, bad_record, checked_key, cut_short, read_array
from .scan import Gap, RecordHead, scan

#: How many records ``reversed`` holds at a time.
_REVERSED_GROUP = 4096


@dataclass(frozen=True)
class Record:
    """One stored array. ``tick_power`` is None when it is lossless, and ``size`` is in bytes.

    ``time_axis`` is the axis of ``shape`` along which a read takes its window.
    """

    path: str
    key: str
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    codec: str
    tick_power: int | None
    offset: int
    size: int
    time_axis: int = 0

    def read(self, start: int | None = None, stop: int | None = None) -> Array:
        """Returns ``array[start:stop]``, along the time axis."""
        return read_array(self.path, self.key, start, stop)


class LaterRecord(NamedTuple):
    """A record with an intact header, of a kind that only a later release can describe."""

    offset: int
    size: int
    error: UpgradeNeededError


#: What some consecutive bytes of an archive turn out to be.
Stretch = Record | Gap | LaterRecord


class Archive:
    """An archive to list and read, with no manifest, Lhotse or torch.

    It is a sequence of records in the order written. It holds no index and no open file, so ``len``,
    a position and a name each walk the headers, and a key goes straight to its array. Iterating gives
    every record that has an intact header, and then raises CorruptArchiveError if any has not. So do ``len`` and a
    position that lies past the damage.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = existing_archive(path_to_read(os.fspath(path)))
        next(scan(FileByPath(self.path)), None)  # fails now if this is not an archive

    def __repr__(self) -> str:
        return f"Archive({redact(self.path)!r})"

    def __iter__(self) -> Iterator[Record]:
        return _records(self.path, past_damage=True)

    def __reversed__(self) -> Iterator[Record]:
        """Walks the headers twice: once to mark out groups of records, and once more for each group."""
        groups: list[list[int]] = []  # the offset of each group, and its number of records
        for position, record in enumerate(_records(self.path, past_damage=False)):
            if position % _REVERSED_GROUP == 0:
                groups.append([record.offset, 0])
            groups[-1][1] += 1
        for start, count in reversed(groups):
            records = (item for item in records_and_gaps(self.path, start) if isinstance(item, Record))
            yield from reversed(list(islice(records, count)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, position: int) -> Record:
        position = operator.index(position)
        from_start = position + len(self) if position < 0 else position
        records = _records(self.path, past_damage=False)
        record = next(islice(records, from_start, None), None) if from_start >= 0 else None
        if record is None:
            raise IndexError(f"{self.path} has no record at position {position}.")
        return record

    def read(self, key: str, start: int | None = None, stop: int | None = None) -> Array:
        """Returns ``array[start:stop]``, along the time axis. ``key`` is a storage key, or one record's name."""
        return read_array(self.path, key_for(self, key), start, stop)


def key_for(archive: Archive, key_or_name: str) -> str:
    """Returns a key as it is, and for a name the key of the one record that has it."""
    if parse_key(key_or_name):
        return key_or_name
    named: list[Record] = []
    try:
        for record in islice((record for record in archive if record.name == key_or_name), 2):
            named.append(record)  # one at a time, since the walk can end in an error
    except CorruptArchiveError:
        if not named:  # the damaged record may be the one
            raise
    if len(named) == 1:
        return named[0].key
    raise StaleKeyError(
        f"{archive.path}: {'several records are' if named else 'no record is'} named {key_or_name!r}. "
        "Use a key; `lhotse-chunkstore ls` lists them."
    )


def _records(path: str, past_damage: bool) -> Iterator[Record]:
    """Yields the records. Damage raises CorruptArchiveError: at once, or with ``past_damage`` after the last record."""
    damage = None
    for item in records_and_gaps(path):
        if isinstance(item, Record):
            yield item
        elif isinstance(item, LaterRecord):
            raise item.error
        elif not item.unfinished:
            problem = format.Malformed(counted(item.size, "byte[s] cannot be listed"))
            damage = damage or bad_record(path, item.offset, problem)
            if not past_damage:
                break
    if damage:
        raise damage


def records_and_gaps(path: str, start: int = 0) -> Iterator[Stretch]:
    """Yields what the archive holds from byte ``start`` on, in order, reading headers only.

    A record that cannot be described counts as a gap.
    """
    for item in scan(FileByPath(path), start):
        if isinstance(item, Gap):
            yield item
            continue
        try:
            yield _describe(path, item)
        except CorruptArchiveError:
            yield Gap(item.header.offset, item.header.size, unfinished=False)
        except UpgradeNeededError as error:
            yield LaterRecord(item.header.offset, item.header.size, error)


def record_at(path: str, key: str) -> Record:
    """Describes the record that a key names, from its header alone."""
    parsed = checked_key(path, key)
    with open_for_reading(path) as file:
        stored = StoredArray(file, parsed)
        if file.size() < parsed.offset + parsed.size:
            raise cut_short(file, parsed)
    return _record(path, stored.header, stored.layout, stored.name)


def _describe(path: str, found: RecordHead) -> Record:
    header = found.header
    try:
        layout = format.parse_layout(found.head, header)
    except (format.Malformed, format.TooNew) as problem:
        raise bad_record(path, header.offset, problem) from None
    return _record(path, header, layout, format.parse_name(found.head, header, layout))


def _record(path: str, header: format.Header, layout: Layout, name: str) -> Record:
    return Record(
        path=path,
        key=str(Key(header.offset, header.size, layout.rows, header.tag)),
        name=name,
        dtype=layout.dtype,
        shape=layout.users_shape,
        codec=layout.codec.name,
        tick_power=layout.tick_power if layout.codec.lossy else None,
        offset=header.offset,
        size=header.size,
        time_axis=layout.time_axis,
    )
