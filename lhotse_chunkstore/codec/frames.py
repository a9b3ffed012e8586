"""A chunk's frame (method, payload, checksum), and the index of a run of frames."""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

Bytes = bytes | bytearray | memoryview

RAW, PCODEC, LILCOM_PLAIN, LILCOM_FUSED, PLAIN_WITH_RESTARTS, FUSED_WITH_RESTARTS = METHODS = range(6)
#: A restart table has an entry of 4 bytes after each 512 values but the last.
SEGMENT, RESTART_ENTRY = 512, 4
FRAME_OVERHEAD = 5
INDEX_ENTRY = 5
#: The vector decoder needs this many bytes after a run's last chunk. Without them it is slower.
SLACK = 8


class Slab(NamedTuple):
    """Consecutive frames of one array, with their checksums still zero."""

    data: bytearray
    sizes: list[int]


def frame(method: int, payload: Bytes) -> bytes:
    return b"".join((bytes([method]), payload, bytes(4)))


def lilcom_frame(stream: bytes, fused: bool, restarts: bytes = b"") -> bytes:
    return frame((PLAIN_WITH_RESTARTS if restarts else LILCOM_PLAIN) + fused, stream + restarts)


def join_frames(frames: Iterable[Bytes]) -> Slab:
    frames = list(frames)
    return Slab(bytearray().join(frames), [len(each) for each in frames])


def build_index(sizes: Sequence[int]) -> bytes:
    index = bytearray((len(sizes) + 1) * INDEX_ENTRY)
    wide = struct.pack(f"<{len(sizes) + 1}Q", *accumulate(sizes, initial=0))
    for byte in range(INDEX_ENTRY):
        index[byte::INDEX_ENTRY] = wide[byte::8]
    return bytes(index)


def index_entry(index: Bytes, place: int) -> int:
    return int.from_bytes(index[place * INDEX_ENTRY : (place + 1) * INDEX_ENTRY], "little")


def frame_at(data: Bytes, index: Bytes, place: int) -> memoryview:
    origin = index_entry(index, 0)
    return memoryview(data)[index_entry(index, place) - origin : index_entry(index, place + 1) - origin]
