"""Walks an archive from header to header, and finds the next record after damage."""

from collections.abc import Iterator
from typing import NamedTuple

from ..errors import UnsupportedFormatError, UpgradeNeededError
from ..storage.files import ReadableFile
from . import format
from .format import FILE_HEADER_SIZE, FOOTER_SIZE, HEADER_SIZE, MARKER, Header

#: Bytes read at a time in the search for a record after damage.
_SEARCH_BLOCK = 1 << 20


class RecordHead(NamedTuple):
    """A whole record with a sound header, as a scan finds it."""

    header: Header
    #: The record's first bytes, which include its descriptor.
    head: bytes


class Gap(NamedTuple):
    """Bytes that are not a whole record."""

    offset: int
    size: int
    #: True for the start of a record that the file ends in: what a killed writer leaves.
    unfinished: bool


def too_new(path: str, what: object, packages: str = "lhotse-chunkstore") -> UpgradeNeededError:
    return UpgradeNeededError(f"{path}: it uses {what}, unknown to this release. Upgrade {packages}.")


def not_an_archive(path: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{path}: it does not start as a chunkstore archive does. Check the path and the storage type, or "
        "restore the file from a copy."
    )


def has_file_header(source: ReadableFile) -> bool:
    try:
        return format.is_file_header(source.read(0, FILE_HEADER_SIZE))
    except format.TooNew as error:
        raise too_new(source.path, error) from None


def is_unstarted(source: ReadableFile, size: int) -> bool:
    """Whether the file, at this size, holds no more than part of a header. A writer may be adding to it now."""
    if size > FILE_HEADER_SIZE:
        return False
    start = source.read(0, size)
    lost_in_a_power_cut = not any(start)
    return lost_in_a_power_cut or (size < FILE_HEADER_SIZE and format.pack_file_header().startswith(start))


def ends_cleanly(source: ReadableFile, size: int) -> bool:
    """Whether a whole record ends the file, judged from its footer and header alone."""
    if size <= FILE_HEADER_SIZE:
        return size == FILE_HEADER_SIZE
    offset = size - int.from_bytes(source.read(size - FOOTER_SIZE, FOOTER_SIZE), "little")
    header = format.parse_header(source.read(offset, HEADER_SIZE), offset) if offset > 0 else None
    return header is not None and offset + header.size == size


def scan(source: ReadableFile, start: int = 0) -> Iterator[RecordHead | Gap]:
    """Covers the file in order, from ``start``, which is 0 or where a record starts or ends."""
    size = source.size()
    if start:
        offset = start
    elif is_unstarted(source, size):
        yield Gap(0, size, True)
        return
    elif has_file_header(source):
        offset = FILE_HEADER_SIZE
    else:
        offset = _find_record(source, 1, size)
        if offset == size and not _resembles_archive(source):
            raise not_an_archive(source.path)
        yield Gap(0, offset, False)
    while offset < size:
        head = source.read(offset, min(format.HEAD_SIZE, size - offset))
        header = format.parse_header(head, offset)
        if header is not None and offset + header.size <= size:
            yield RecordHead(header, head)
            offset += header.size
        elif header is not None or (len(head) < HEADER_SIZE and MARKER.startswith(head[: len(MARKER)])):
            yield Gap(offset, size - offset, True)
            return
        else:
            following = _find_record(source, offset + 1, size)
            yield Gap(offset, following - offset, False)
            offset = following


def _resembles_archive(source: ReadableFile) -> bool:
    """Whether the file starts with the magic, but for at most two damaged bytes."""
    start = source.read(0, len(format.MAGIC))
    matching = sum(a == b for a, b in zip(start, format.MAGIC, strict=False))
    return matching >= len(format.MAGIC) - 2


def _find_record(source: ReadableFile, offset: int, size: int) -> int:
    """The offset of the next sound header, or ``size``."""
    for start in range(offset, size, _SEARCH_BLOCK):
        block = source.read(start, min(_SEARCH_BLOCK + HEADER_SIZE, size - start))
        at = block.find(MARKER)
        while at >= 0:
            if format.parse_header(block[at : at + HEADER_SIZE], start + at):
                return start + at
            at = block.find(MARKER, at + 1)
    return size
