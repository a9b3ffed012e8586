"""A chunk (method, payload, checksum), and consecutive chunks with their index (docs/internals/format.md)."""

from collections.abc import Iterable, Sequence
from enum import Enum, IntEnum
from itertools import accumulate
from typing import NamedTuple

Bytes = bytes | bytearray | memoryview
#: An offset in a file, and a count of bytes.
ByteRange = tuple[int, int]

CHECKSUM_SIZE = 4
#: The bytes of a chunk besides its payload: the method byte and the checksum.
CHUNK_OVERHEAD = 1 + CHECKSUM_SIZE
#: The bytes in an index entry: the fewest that hold any offset in a record of 64 GiB.
INDEX_ENTRY = 5
#: The bytes to have after a run's last chunk. The vector decoder loads 8 at a time, and is slower without them.
SLACK = 8
#: The most times its own size that a chunk decodes to, so that a small file cannot ask for much memory.
MAX_EXPANSION = 1 << 16


class ChunkMethod(IntEnum):
    """A chunk's first byte, which says what its payload is. These numbers are on disk: add, and never change."""

    RAW = 0
    PCODEC = 1
    LILCOM_PLAIN = 2
    LILCOM_FUSED = 3
    LILCOM_PLAIN_WITH_RESTARTS = 4
    LILCOM_FUSED_WITH_RESTARTS = 5
    RICE = 6


class ChunkFault(Enum):
    """The reason that a chunk cannot be decoded. A kernel reports the first three, by their values."""

    INDEX = "index"
    CHECKSUM = "checksum"
    STREAM = "stream"
    SIZE = "size"
    UNKNOWN_METHOD = "method"
    LATER_PCODEC = "version"


_FAULT_TEXTS = {
    ChunkFault.INDEX: "has an impossible entry in the index",
    ChunkFault.CHECKSUM: "fails its checksum",
    ChunkFault.STREAM: "does not decode to its shape",
    ChunkFault.SIZE: f"claims over {MAX_EXPANSION} times its stored size",
    ChunkFault.UNKNOWN_METHOD: "uses an unknown codec",
    ChunkFault.LATER_PCODEC: "uses a later version of pcodec's format",
}


class BadChunk(Exception):
    """A chunk cannot be decoded. ``number`` counts from the array's first chunk."""

    def __init__(self, number: int, fault: ChunkFault) -> None:
        super().__init__(number, fault)
        self.number = number
        self.fault = fault

    def __str__(self) -> str:
        return f"chunk {self.number} {_FAULT_TEXTS[self.fault]}"


class Slab(NamedTuple):
    """Consecutive chunks on their way to an archive. Their checksums are still zero."""

    data: bytearray
    sizes: list[int]


class ChunkRun(NamedTuple):
    """Consecutive chunks as they are stored. A chunk's *position* counts from the first of the run."""

    data: Bytes
    #: Where each chunk starts, and where the last ends.
    offsets: Bytes
    #: The array's tag, which seeds each checksum.
    tag: int
    #: The number, in the array, of the first chunk.
    first: int

    @property
    def length(self) -> int:
        """Returns the number of chunks."""
        return len(self.offsets) // INDEX_ENTRY - 1

    def chunk(self, position: int) -> memoryview:
        """Returns the bytes of the chunk at this position."""
        origin = index_entry(self.offsets, 0)
        start = index_entry(self.offsets, position) - origin
        end = index_entry(self.offsets, position + 1) - origin
        return memoryview(self.data)[start:end]

    def unsealed(self) -> Slab:
        """Returns a copy of the chunks that can be stored in another record."""
        chunks = map(self.chunk, range(self.length))
        return join_chunks(make_chunk(chunk[0], payload_of(chunk)) for chunk in chunks)


def make_chunk(method: int, payload: Bytes) -> bytes:
    """Returns the chunk that holds this payload. Its checksum is zero until it is sealed."""
    return b"".join((bytes([method]), payload, bytes(CHECKSUM_SIZE)))


def payload_of(chunk: memoryview) -> memoryview:
    return chunk[1:-CHECKSUM_SIZE]


def join_chunks(chunks: Iterable[Bytes]) -> Slab:
    chunks = list(chunks)
    return Slab(bytearray().join(chunks), [len(chunk) for chunk in chunks])


def build_index(sizes: Sequence[int]) -> bytes:
    """Returns the index of chunks of these sizes: where each starts, and where the last ends."""
    return b"".join([end.to_bytes(INDEX_ENTRY, "little") for end in accumulate(sizes, initial=0)])


def index_entry(index: Bytes, position: int) -> int:
    return int.from_bytes(index[position * INDEX_ENTRY : (position + 1) * INDEX_ENTRY], "little")
