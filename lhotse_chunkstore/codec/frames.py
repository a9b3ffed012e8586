"""A chunk's frame (method, payload, checksum), and the index of a run of frames."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

Bytes = bytes | bytearray | memoryview

RAW, PCODEC, LILCOM_PLAIN, LILCOM_FUSED = range(4)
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


def join_frames(frames: Iterable[Bytes]) -> Slab:
    frames = list(frames)
    return Slab(bytearray().join(frames), [len(each) for each in frames])


def build_index(sizes: Sequence[int]) -> bytes:
    offsets = np.zeros(len(sizes) + 1, "<u8")
    offsets[1:] = sizes
    return offsets.cumsum(dtype="<u8").view(np.uint8).reshape(-1, 8)[:, :INDEX_ENTRY].tobytes()


def index_entry(index: Bytes, place: int) -> int:
    return int.from_bytes(index[place * INDEX_ENTRY : (place + 1) * INDEX_ENTRY], "little")


def frame_at(data: Bytes, index: Bytes, place: int) -> memoryview:
    origin = index_entry(index, 0)
    return memoryview(data)[index_entry(index, place) - origin : index_entry(index, place + 1) - origin]
