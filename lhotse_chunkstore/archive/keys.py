"""Storage keys. A key says where a record is and vouches for it, so a reader needs no index."""

import re
from typing import NamedTuple

#: 16 TiB and 64 GiB: eleven and nine hex digits, which keep a key within 48 characters.
MAX_OFFSET = (1 << 44) - 1
MAX_RECORD_SIZE = (1 << 36) - 1

_PATTERN = re.compile(r"([0-9a-f]{1,11})-([0-9a-f]{1,9})-([0-9a-f]{1,9})-([0-9a-f]{16})")


class Key(NamedTuple):
    offset: int
    size: int
    #: Tells a reader, before any I/O, that a slice is the whole array.
    rows: int
    tag: int

    def __str__(self) -> str:
        return f"{self.offset:x}-{self.size:x}-{self.rows:x}-{self.tag:016x}"


def rows_in(key: str) -> int:
    """For a key that a read has accepted. It is quicker than parsing the whole."""
    return int(key.split("-")[2], 16)


def parse_key(text: object) -> Key | None:
    match = _PATTERN.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        return None
    offset, size, rows, tag = match.groups()
    return tuple.__new__(Key, (int(offset, 16), int(size, 16), int(rows, 16), int(tag, 16)))  # Key() is slower
