"""Storage keys. A key says where a record is and vouches for it, so a reader needs no index.

The bytes of docs/format.md, packed and parsed. No I/O.
"""

import functools
import re
import struct
from enum import IntEnum
from typing import NamedTuple

from ..codec.chunks import CHECKSUM_SIZE, CHUNK_OVERHEAD, INDEX_ENTRY, Bytes
from ..codec.engine import ENGINE
from ..codec.layout import DTYPES, MAX_AXES, Layout
from ..codec.table import CODECS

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


SUFFIX = ".lcs"
VERSION = 1
#: As in PNG, the high bit and the line ends show a transfer that took the file for text.
MAGIC = b"\x89LCS\r\n\x1a\n"
#: Starts each record. No UTF-8 text holds the byte F5, so no name does.
MARKER = b"\xf5REC"


class RecordKind(IntEnum):
    """A header's kind byte. These numbers are on disk: add, and never change."""

    ARRAY = 1


FILE_HEADER_SIZE = 16
HEADER_SIZE = 40
FOOTER_SIZE = 8
#: With the header and the longest shape, a name of this many bytes still lies within HEAD_SIZE.
MAX_NAME_SIZE = 1024
#: A read of this many bytes always covers a record's header and descriptor.
HEAD_SIZE = 2048

_FILE_HEADER = struct.Struct("<8sII")
_HEADER = struct.Struct("<4sBBHQQQII")
_DESCRIPTOR = struct.Struct("<4sBbBI")
#: Where a descriptor has its number of axes.
_AXES_AT = 6
_ARRAY = RecordKind.ARRAY  # every read compares with it, and looking up a member is slow
_SHAPES = [struct.Struct(f"<{axes}Q") for axes in range(MAX_AXES + 1)]
_DTYPES = {name.encode().ljust(4, b"\0"): dtype for name, dtype in DTYPES.items()}


class Malformed(Exception):
    """The bytes break the format. The message says how."""


class TooNew(Exception):
    """The bytes are sound, and use something that this release does not know."""


class Header(NamedTuple):
    """The part that every kind of record shares."""

    marker: bytes
    kind: int
    flags: int
    descriptor_size: int
    offset: int
    size: int
    tag: int
    descriptor_checksum: int
    checksum: int


def _with_checksum(data: bytes) -> bytes:
    """Fills in the checksum that ``data`` ends with."""
    covered = data[:-CHECKSUM_SIZE]
    return covered + ENGINE.kernel.crc32c(covered).to_bytes(CHECKSUM_SIZE, "little")


def pack_file_header(version: int = VERSION) -> bytes:
    return _with_checksum(_FILE_HEADER.pack(MAGIC, version, 0))


def is_file_header(data: bytes) -> bool:
    if len(data) != FILE_HEADER_SIZE:
        return False
    version = _FILE_HEADER.unpack(data)[1]
    if data != pack_file_header(version):
        return False
    if version != VERSION:
        raise TooNew(f"format version {version}")
    return True


def pack_header(offset: int, size: int, tag: int, descriptor: bytes) -> bytes:
    fields = MARKER, RecordKind.ARRAY, 0, len(descriptor), offset, size, tag, ENGINE.kernel.crc32c(descriptor), 0
    return _with_checksum(_HEADER.pack(*fields))


def parse_header(data: Bytes, offset: int) -> Header | None:
    """The header at the start of ``data``, if it is a sound one that was written at ``offset``."""
    if len(data) < HEADER_SIZE:
        return None
    header = tuple.__new__(Header, _HEADER.unpack_from(data))  # Header() is slower
    if (
        header.marker == MARKER
        and header.offset == offset
        and header.checksum == ENGINE.kernel.crc32c(data[: HEADER_SIZE - CHECKSUM_SIZE])
        and HEADER_SIZE + header.descriptor_size + FOOTER_SIZE <= header.size <= MAX_RECORD_SIZE
    ):
        return header
    return None


def pack_footer(size: int) -> bytes:
    return size.to_bytes(FOOTER_SIZE, "little")


def pack_layout(layout: Layout) -> bytes:
    """A descriptor up to its name."""
    axes = len(layout.shape)
    fields = layout.dtype.str.encode(), layout.codec.id, layout.tick_power, axes, layout.chunk_rows
    return _DESCRIPTOR.pack(*fields) + _SHAPES[axes].pack(*layout.shape)


def pack_name(name: str) -> bytes:
    """Cuts a long name between two characters."""
    return name.encode(errors="replace")[:MAX_NAME_SIZE].decode(errors="ignore").encode()


def parse_layout(head: bytes, header: Header) -> Layout:
    """``head`` is the record's first HEAD_SIZE bytes or more, or all of a shorter one."""
    if header.kind != _ARRAY or header.flags:
        raise TooNew(f"record kind {header.kind} with flags {header.flags:#x}")
    descriptor = head[HEADER_SIZE : HEADER_SIZE + header.descriptor_size]
    if ENGINE.kernel.crc32c(descriptor) != header.descriptor_checksum:
        raise Malformed("its descriptor fails its checksum")
    axes = descriptor[_AXES_AT] if len(descriptor) > _AXES_AT else 0
    layout, least_size = _unpack_layout(descriptor[: _DESCRIPTOR.size + 8 * axes])
    if least_size + header.descriptor_size > header.size or HEADER_SIZE + header.descriptor_size > HEAD_SIZE:
        raise Malformed(f"its descriptor, for shape {layout.shape}, does not fit in it")
    return layout


@functools.lru_cache(2048)  # a corpus has about one layout for each length of utterance
def _unpack_layout(packed: bytes) -> tuple[Layout, int]:
    """Also returns the least size of a record with this layout, less its descriptor."""
    try:
        dtype, codec, tick_power, axes, chunk_rows = _DESCRIPTOR.unpack_from(packed)
        if dtype not in _DTYPES or codec not in CODECS:
            raise TooNew(f"dtype {dtype!r} with codec {codec}")
        shape = _SHAPES[axes].unpack_from(packed, _DESCRIPTOR.size)
        layout = Layout(_DTYPES[dtype], shape, CODECS[codec], tick_power, chunk_rows)
    except (struct.error, IndexError, ValueError) as error:
        raise Malformed(f"its descriptor is impossible ({error})") from None
    return layout, record_size(0, layout.chunks, layout.chunks * CHUNK_OVERHEAD)


def parse_name(head: bytes, header: Header, layout: Layout) -> str:
    start = HEADER_SIZE + _DESCRIPTOR.size + 8 * len(layout.shape)
    return head[start : HEADER_SIZE + header.descriptor_size].decode(errors="replace")


def record_size(descriptor_size: int, chunks: int, chunks_size: int) -> int:
    return HEADER_SIZE + descriptor_size + (chunks + 1) * INDEX_ENTRY + chunks_size + FOOTER_SIZE
