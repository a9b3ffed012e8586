"""The scan of an archive, which walks from header to header, and finds the next record after damage."""

from collections.abc import Iterator
from typing import NamedTuple

from ..errors import UnsupportedFormatError, UpgradeNeededError
from ..storage.files import ReadableFile
from . import format
from .format import FILE_HEADER_SIZE, FOOTER_SIZE, HEADER_SIZE, MARKER, Header

#: Bytes read at a time in the search for a record after damage.
_SEARCH_BLOCK = 1 << 20


class RecordHead(NamedTuple):
    """A whole record with an intact header, as a scan finds it."""

    header: Header
    #: The record's first bytes, which include its descriptor.
    head: bytes


class Gap(NamedTuple):
    """Bytes that are not a whole record."""

    offset: int
    size: int
    #: Whether it is the start of a record that the file ends in, which is what a killed writer leaves.
    unfinished: bool


def scan(file: ReadableFile, start: int = 0) -> Iterator[RecordHead | Gap]:
    """Yields the records and gaps of the file in order, from ``start``, which is 0 or where a record starts or ends."""
    size = file.size()
    if start:
        offset = start
    elif is_unstarted(file, size):
        yield Gap(0, size, unfinished=True)
        return
    elif has_file_header(file):
        offset = FILE_HEADER_SIZE
    else:
        offset = _find_record(file, 1, size)
        if offset == size and not _resembles_archive(file):
            raise not_an_archive(file.path)
        yield Gap(0, offset, unfinished=False)
    while offset < size:
        head = file.read(offset, min(format.HEAD_SIZE, size - offset))
        header = format.parse_header(head, offset)
        if header is not None and offset + header.size <= size:
            yield RecordHead(header, head)
            offset += header.size
        elif header is not None or _is_part_of_a_header(head):
            yield Gap(offset, size - offset, unfinished=True)
            return
        else:
            following = _find_record(file, offset + 1, size)
            yield Gap(offset, following - offset, unfinished=False)
            offset = following


def has_file_header(file: ReadableFile) -> bool:
    """Returns whether the file starts as an archive does. Raises UpgradeNeededError for another version."""
    try:
        return format.is_file_header(file.read(0, FILE_HEADER_SIZE))
    except format.TooNew as error:
        raise too_new(file.path, error) from None


def is_unstarted(file: ReadableFile, size: int) -> bool:
    """Returns whether the file, at this size, holds no more than part of a header. A writer may be adding to it now."""
    if size > FILE_HEADER_SIZE:
        return False
    start = file.read(0, size)
    lost_in_a_power_cut = not any(start)
    is_part_of_a_header = size < FILE_HEADER_SIZE and format.pack_file_header().startswith(start)
    return lost_in_a_power_cut or is_part_of_a_header


def ends_cleanly(file: ReadableFile, size: int) -> bool:
    """Returns whether a whole record ends the file, judged from its footer and header alone."""
    if size <= FILE_HEADER_SIZE:
        return size == FILE_HEADER_SIZE
    offset = size - int.from_bytes(file.read(size - FOOTER_SIZE, FOOTER_SIZE), "little")
    header = format.parse_header(file.read(offset, HEADER_SIZE), offset) if offset > 0 else None
    return header is not None and offset + header.size == size


def too_new(path: str, what: object, packages: str = "lhotse-chunkstore") -> UpgradeNeededError:
    """Returns the error for a file that uses ``what``, which only a later release of ``packages`` knows."""
    return UpgradeNeededError(f"{path}: it uses {what}, unknown to this release. Upgrade {packages}.")


def not_an_archive(path: str) -> UnsupportedFormatError:
    """Returns the error for a file of some other kind."""
    return UnsupportedFormatError(
        f"{path}: it does not start as a chunkstore archive does. Check the path and the storage type, or "
        "restore the file from a copy."
    )


def _is_part_of_a_header(head: bytes) -> bool:
    return len(head) < HEADER_SIZE and MARKER.startswith(head[: len(MARKER)])


def _resembles_archive(file: ReadableFile) -> bool:
    """Returns whether the file starts with the magic, but for at most two damaged bytes."""
    start = file.read(0, len(format.MAGIC))
    matching = sum(a == b for a, b in zip(start, format.MAGIC, strict=False))
    return matching >= len(format.MAGIC) - 2


def _find_record(file: ReadableFile, offset: int, size: int) -> int:
    """Returns the offset of the next intact header, or ``size`` if there is none."""
    for start in range(offset, size, _SEARCH_BLOCK):
        block = file.read(start, min(_SEARCH_BLOCK + HEADER_SIZE, size - start))
        at = block.find(MARKER)
        while at >= 0:
            if format.parse_header(block[at : at + HEADER_SIZE], start + at):
                return start + at
            at = block.find(MARKER, at + 1)
    return size
