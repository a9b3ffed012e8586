"""The bytes of docs/internals/format.md, and the keys that point into them, packed and parsed. No I/O."""

import functools
import re
import struct
from enum import IntEnum
from typing import NamedTuple

from ..codec.chunks import CHECKSUM_SIZE, CHUNK_OVERHEAD, INDEX_ENTRY, Bytes
from ..codec.engine import ENGINE
from ..codec.layout import DTYPES, MAX_AXES, Layout
from ..codec.table import CODECS
from ..storage_types import ARCHIVE_SUFFIX

SUFFIX = ARCHIVE_SUFFIX
_VERSION = 1
#: The first bytes of an archive. As in PNG, the high bit and the line ends show a transfer that took the file for text.
MAGIC = b"\x89LCS\r\n\x1a\n"
#: The first bytes of each record. No UTF-8 text holds the byte F5, so no name does.
MARKER = b"\xf5REC"

FILE_HEADER_SIZE = 16
HEADER_SIZE = 40
FOOTER_SIZE = 8
#: The size of a record's head. A read of this many bytes always covers its header and descriptor.
HEAD_SIZE = 2048
#: The most bytes in a record's name. With the header and the longest shape, it still lies within HEAD_SIZE.
_MAX_NAME_SIZE = 1024
#: The largest offset and size of a record: 16 TiB and 64 GiB. Their eleven and nine hex digits keep a key within 48
#: characters.
MAX_OFFSET = (1 << 44) - 1
MAX_RECORD_SIZE = (1 << 36) - 1

_KEY_PATTERN = re.compile(r"([0-9a-f]{1,11})-([0-9a-f]{1,9})-([0-9a-f]{1,9})-([0-9a-f]{16})")
_FILE_HEADER = struct.Struct("<8sII")
_HEADER = struct.Struct("<4sBBHQQQII")
_DESCRIPTOR = struct.Struct("<4sBbBI")
#: Where a header has its flags.
FLAGS_AT = 5
#: The bits of the flags that give the user's time axis. The others are for later releases.
_TIME_AXIS_BITS = 0x1F
#: Where a descriptor has its number of axes.
_AXES_AT = 6
_SHAPES = [struct.Struct(f"<{axes}Q") for axes in range(MAX_AXES + 1)]
_DTYPES = {name.encode().ljust(4, b"\0"): dtype for name, dtype in DTYPES.items()}


class _RecordKind(IntEnum):
    """A header's kind byte. These numbers are on disk: add, and never change."""

    ARRAY = 1


_ARRAY = _RecordKind.ARRAY  # every read compares with it, and looking up a member is slow


class Malformed(Exception):
    """The bytes break the format. The message says how."""


class TooNew(Exception):
    """The bytes are intact, and use something that this release does not know."""


class Key(NamedTuple):
    """A storage key. It says where a record is and vouches for it, so a reader needs no index."""

    offset: int
    size: int
    #: The array's rows, which tell a reader, before any I/O, that a window is the whole array.
    rows: int
    tag: int

    def __str__(self) -> str:
        return f"{self.offset:x}-{self.size:x}-{self.rows:x}-{self.tag:016x}"


class Header(NamedTuple):
    """A record's header, which is the part that every kind of record shares."""

    marker: bytes
    kind: int
    flags: int
    descriptor_size: int
    offset: int
    size: int
    tag: int
    descriptor_checksum: int
    checksum: int


def parse_key(text: object) -> Key | None:
    """Returns the key that the text spells, or None if it is not one."""
    match = _KEY_PATTERN.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        return None
    offset, size, rows, tag = match.groups()
    return tuple.__new__(Key, (int(offset, 16), int(size, 16), int(rows, 16), int(tag, 16)))  # Key() is slower


def rows_in(key: str) -> int:
    """Returns the rows in a key that a read has accepted. It is quicker than parsing the whole."""
    return int(key.split("-")[2], 16)


def pack_file_header(version: int = _VERSION) -> bytes:
    """Returns the bytes that start an archive."""
    return _with_checksum(_FILE_HEADER.pack(MAGIC, version, 0))


def is_file_header(data: bytes) -> bool:
    """Returns whether the bytes are an intact file header. Raises TooNew if it is of another version."""
    if len(data) != FILE_HEADER_SIZE:
        return False
    version = _FILE_HEADER.unpack(data)[1]
    if data != pack_file_header(version):
        return False
    if version != _VERSION:
        raise TooNew(f"format version {version}")
    return True


def pack_header(offset: int, size: int, tag: int, descriptor: bytes, time_axis: int) -> bytes:
    """Returns the header of the record that is to lie at ``offset``."""
    descriptor_checksum = ENGINE.kernel.crc32c(descriptor)
    fields = MARKER, _RecordKind.ARRAY, time_axis, len(descriptor), offset, size, tag, descriptor_checksum, 0
    return _with_checksum(_HEADER.pack(*fields))


def parse_header(data: Bytes, offset: int) -> Header | None:
    """Returns the header at the start of ``data``, if it is an intact one that was written at ``offset``."""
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
    """Returns the bytes of a descriptor, up to its name."""
    axes = len(layout.shape)
    fields = layout.dtype.str.encode(), layout.codec.id, layout.tick_power, axes, layout.chunk_rows
    return _DESCRIPTOR.pack(*fields) + _SHAPES[axes].pack(*layout.shape)


def parse_layout(head: bytes, header: Header) -> Layout:
    """Returns the layout in a record's descriptor. Raises Malformed or TooNew.

    ``head`` is the record's first HEAD_SIZE bytes or more, or all of a shorter one.
    """
    if header.kind != _ARRAY or header.flags > _TIME_AXIS_BITS:
        raise TooNew(f"record kind {header.kind} with flags {header.flags:#x}")
    descriptor = head[HEADER_SIZE : HEADER_SIZE + header.descriptor_size]
    if ENGINE.kernel.crc32c(descriptor) != header.descriptor_checksum:
        raise Malformed("its descriptor fails its checksum")
    axes = descriptor[_AXES_AT] if len(descriptor) > _AXES_AT else 0
    layout, least_size = _unpack_layout(descriptor[: _DESCRIPTOR.size + 8 * axes], header.flags)
    if least_size + header.descriptor_size > header.size or HEADER_SIZE + header.descriptor_size > HEAD_SIZE:
        raise Malformed(f"its descriptor, for shape {layout.shape}, does not fit in it")
    return layout


def pack_name(name: str) -> bytes:
    """Returns the name as a descriptor holds it. A long one is cut between two characters."""
    cut = name.encode(errors="replace")[:_MAX_NAME_SIZE]
    return cut.decode(errors="ignore").encode()


def parse_name(head: bytes, header: Header, layout: Layout) -> str:
    """Returns the name in a descriptor that ``parse_layout`` has accepted."""
    start = HEADER_SIZE + _DESCRIPTOR.size + 8 * len(layout.shape)
    return head[start : HEADER_SIZE + header.descriptor_size].decode(errors="replace")


def record_size(descriptor_size: int, chunks: int, chunks_size: int) -> int:
    """Returns the bytes in a record whose ``chunks`` chunks take ``chunks_size`` bytes in all."""
    return HEADER_SIZE + descriptor_size + (chunks + 1) * INDEX_ENTRY + chunks_size + FOOTER_SIZE


def _with_checksum(data: bytes) -> bytes:
    """Fills in the checksum that ``data`` ends with."""
    covered = data[:-CHECKSUM_SIZE]
    return covered + ENGINE.kernel.crc32c(covered).to_bytes(CHECKSUM_SIZE, "little")


@functools.lru_cache(2048)  # a corpus has about one layout for each length of utterance
def _unpack_layout(packed: bytes, time_axis: int) -> tuple[Layout, int]:
    """Returns the layout, and the least size of a record that has it, less its descriptor."""
    try:
        dtype, codec, tick_power, axes, chunk_rows = _DESCRIPTOR.unpack_from(packed)
        if dtype not in _DTYPES or codec not in CODECS:
            raise TooNew(f"dtype {dtype!r} with codec {codec}")
        shape = _SHAPES[axes].unpack_from(packed, _DESCRIPTOR.size)
        layout = Layout(_DTYPES[dtype], shape, CODECS[codec], tick_power, chunk_rows, time_axis)
    except (struct.error, IndexError, ValueError) as error:
        raise Malformed(f"its descriptor is impossible ({error})") from None
    return layout, record_size(0, layout.chunks, layout.chunks * CHUNK_OVERHEAD)
