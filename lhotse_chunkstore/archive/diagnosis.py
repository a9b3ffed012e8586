"""Says why a key did not lead to its array. Only failed reads come here, so extra I/O is fine."""

from ..codec.chunks import BadChunk, ChunkFault
from ..errors import ChunkStoreError, CorruptArchiveError, StaleKeyError, TruncatedArchiveError
from ..storage.interfaces import Source
from . import format, scanning
from .keys import Key

_VERIFY = "Run `lhotse-chunkstore verify` on the manifest to list the cuts affected"
_REPAIR = "extract them again with `lhotse-chunkstore extract --missing-only`"


def malformed_key(path: str, key: object) -> StaleKeyError:
    return StaleKeyError(
        f"{path}: {repr(key)[:80]} is not a chunkstore key. Use the key that write() returned, and check the "
        "manifest's storage_type; `lhotse-chunkstore ls` lists an archive's keys."
    )


def bad_record(path: str, offset: int, problem: Exception) -> ChunkStoreError:
    """For a record that is the one asked for, and cannot be decoded."""
    if isinstance(problem, format.TooNew):
        return scanning.too_new(path, f"{problem} at byte {offset}")
    if isinstance(problem, BadChunk) and problem.fault is ChunkFault.UNKNOWN_METHOD:
        return scanning.too_new(path, f"a codec, in chunk {problem.number} of the record at byte {offset}")
    if isinstance(problem, BadChunk) and problem.fault is ChunkFault.LATER_PCODEC:
        what = f"a version of pcodec's format, in chunk {problem.number} of the record at byte {offset}"
        return scanning.too_new(path, what, "lhotse-chunkstore and pcodec")
    return CorruptArchiveError(
        f"{path}: the record at byte {offset} is damaged: {problem}. {_VERIFY}, then restore the file, run the "
        f"command that made it again, or {_REPAIR}."
    )


def cut_short(source: Source, key: Key) -> TruncatedArchiveError:
    return TruncatedArchiveError(
        f"{source.path}: it ends at byte {source.size()}, but the record at byte {key.offset} runs to byte "
        f"{key.offset + key.size}. Finish or repeat the copy that made this file. {_VERIFY}."
    )


def wrong_header(source: Source, key: Key, head: bytes) -> ChunkStoreError:
    """``head`` is what the file holds at the key's offset, and is not the header that the key names."""
    header = format.parse_header(head, key.offset)
    if header is None:
        is_archive = scanning.has_file_header(source)
        if len(head) < format.HEADER_SIZE:
            size = source.size()
            if not is_archive and not scanning.is_unstarted(source, size):
                return scanning.not_an_archive(source.path)
            if not scanning.ends_cleanly(source, size):
                return cut_short(source, key)
        elif _has_traces(source, key, head[: format.HEADER_SIZE]):
            return bad_record(source.path, key.offset, format.Malformed("its header fails its checksum"))
        elif not is_archive:
            return scanning.not_an_archive(source.path)
    return StaleKeyError(
        f"{source.path}: it does not hold the array with key {key} at byte {key.offset}. The archive was "
        "overwritten or cut short after the manifest was made, or the manifest belongs to another archive. "
        f"{_VERIFY}, then {_REPAIR}."
    )


def _has_traces(source: Source, key: Key, header: bytes) -> bool:
    """Whether the record was here and has been damaged, rather than replaced by another."""
    footer = source.read(key.offset + max(key.size - format.FOOTER_SIZE, 0), format.FOOTER_SIZE)
    footer_is_left = footer == format.pack_footer(key.size)
    tag_is_left = key.tag.to_bytes(8, "little") in header
    was_zeroed = not any(header)
    return footer_is_left or tag_is_left or was_zeroed
