"""Finds an array among the records that an archive had before its writer opened it."""

import struct

from ..storage.disk_table import DiskTable
from ..storage.interfaces import Source
from . import scanning
from .keys import Key
from .reading import is_sound

_TAG = struct.Struct("<Q")
_OFFSET_AND_SIZE = struct.Struct("<QQ")


class EarlierRecords:
    """Their tags wait in a temporary file, so that memory does not grow with the archive."""

    def __init__(self, archive: Source) -> None:
        self._archive = archive
        self._by_tag = DiskTable()
        heads = (each for each in scanning.scan(archive) if isinstance(each, scanning.RecordHead))
        for header, _ in heads:
            self._by_tag.add(_TAG.pack(header.tag), _OFFSET_AND_SIZE.pack(header.offset, header.size))

    def find(self, tag: int, rows: int) -> str | None:
        """Returns the key of an intact record with this tag, if there is one."""
        places = map(_OFFSET_AND_SIZE.unpack, self._by_tag.values(_TAG.pack(tag)))
        keys = (Key(offset, size, rows, tag) for offset, size in places)
        return next((str(key) for key in keys if is_sound(self._archive, key)), None)

    def close(self) -> None:
        self._by_tag.close()
