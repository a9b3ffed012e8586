"""Where a task stores its arrays, for the jobs that write archives.

Each process appends to archives that no other opens. So a task that runs twice, even at the same moment, can waste
space but cannot damage anything.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..archive.format import SUFFIX
from ..archive.per_process import PROCESS_ARCHIVES
from ..archive.reading import StoredArray, checked_key, is_sound, open_bounded
from ..archive.writing import ArchiveWriter
from ..backends.check import Declared, check, raise_unless_about_the_data
from ..backends.sources import ArchivedArray
from ..codec.chunks import Slab
from ..codec.layout import Layout
from ..errors import ChunkStoreError
from ..storage.locations import PathSource
from .job import Order, RecordId, Stored

#: An archive takes no further task once it has this size, so that files stay easy to copy and to upload.
ARCHIVE_SIZE = 4 << 30


class RunArchives(NamedTuple):
    folder: str
    run_prefix: str

    def open_record(self, record: Stored) -> StoredArray:
        """For a record of any run."""
        path = os.path.join(self.folder, record.file)
        return open_bounded(PathSource(path), checked_key(path, record.key))

    def is_intact(self, record: Stored, declared: Declared) -> bool:
        """Whether it reads, and passes the one check."""
        try:
            contents = ArchivedArray(self.open_record(record)).contents()
        except ChunkStoreError as error:
            raise_unless_about_the_data(error)
            return False
        return not check(declared, contents)

    def is_sound(self, record: RecordId | Stored) -> bool:
        path = os.path.join(self.folder, record.file)
        return is_sound(PathSource(path), checked_key(path, record.key))

    @contextlib.contextmanager
    def open(self) -> Iterator["TaskArchive"]:
        """What was stored is durable when the block ends."""
        names = (os.path.join(self.folder, f"{self.run_prefix}{number}{SUFFIX}") for number in itertools.count())
        with PROCESS_ARCHIVES.borrow(next(filter(_has_room, names)), sync=True) as writer:
            yield TaskArchive(self, writer)


def _has_room(name: str) -> bool:
    path = PROCESS_ARCHIVES.path_for(name)
    return not os.path.exists(path) or os.path.getsize(path) < ARCHIVE_SIZE


class TaskArchive(NamedTuple):
    archives: RunArchives
    writer: ArchiveWriter

    def store(self, order: Order, name: str, layout: Layout, slabs: Iterable[Slab]) -> tuple[Stored, int | None]:
        """Returns where the array is and the bytes written, or None for those if the folder held it already."""

        def stored(file: str, key: str) -> Stored:
            return Stored(layout.codec.storage_type, file, key, order.array.span)

        with self.writer.stage(layout, slabs) as staged:
            for record in order.candidates:
                if checked_key(record.file, record.key).tag == staged.tag and self.archives.is_sound(record):
                    return stored(*record), None
            key, is_new = self.writer.append_staged(name, staged)
        self.writer.write_back()
        file = os.path.basename(self.writer.path)
        return stored(file, key), checked_key(file, key).size if is_new else None
