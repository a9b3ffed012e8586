"""Finds an array among the records that an archive had before its writer opened it."""

import sqlite3

from ..errors import ArchiveIOError
from ..storage.interfaces import Source
from . import scanning
from .keys import Key
from .reading import is_sound


class EarlierRecords:
    """Their tags wait in a temporary database, so that memory does not grow with the archive."""

    def __init__(self, archive: Source) -> None:
        self._archive = archive
        self._db = sqlite3.connect("", check_same_thread=False)  # the writer's lock guards it
        heads = (each for each in scanning.scan(archive) if isinstance(each, scanning.RecordHead))
        rows = ((f"{header.tag:x}", header.offset, header.size) for header, _ in heads)
        try:
            self._db.execute("CREATE TABLE records (tag TEXT, offset INTEGER, size INTEGER)")
            self._db.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)
            self._db.execute("CREATE INDEX by_tag ON records (tag)")
        except sqlite3.OperationalError as error:
            raise ArchiveIOError(
                f"{archive.path}: cannot list its records: {error}. Set TMPDIR to a folder with free space."
            ) from error

    def find(self, tag: int, rows: int) -> str | None:
        """Returns the key of an intact record with this tag, if there is one."""
        found = self._db.execute("SELECT offset, size FROM records WHERE tag = ?", (f"{tag:x}",)).fetchall()
        keys = (Key(offset, size, rows, tag) for offset, size in found)
        return next((str(key) for key in keys if is_sound(self._archive, key)), None)

    def close(self) -> None:
        self._db.close()
