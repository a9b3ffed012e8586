"""Holds an array's frames until its tag is known, since the tag seeds every checksum."""

import tempfile
from array import array
from collections.abc import Iterator
from typing import IO

import xxhash

from ..codec import engine
from ..codec.frames import INDEX_ENTRY, Slab, build_index
from ..codec.layout import Layout
from ..storage.oserrors import restate
from . import format

_MEMORY_LIMIT = 1 << 23


class StagedArray:
    """Frames beyond a few megabytes wait in an unnamed file in ``folder``."""

    def __init__(self, layout: Layout, folder: str | None) -> None:
        self.layout, self.size = layout, 0
        self.packed_layout = format.pack_layout(layout)
        self._folder = folder
        self._hash = xxhash.xxh3_128(self.packed_layout)
        self._sizes = array("Q")
        #: Each slab's frames (or their length, when they are in the file) and its number of chunks.
        self._slabs: list[tuple[bytearray | int, int]] = []
        self._file: IO[bytes] | None = None

    def add(self, slab: Slab) -> None:
        self._hash.update(slab.data)
        self._sizes.extend(slab.sizes)
        self.size += len(slab.data)
        if self.size <= _MEMORY_LIMIT:
            self._slabs.append((slab.data, len(slab.sizes)))
            return
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.write(slab.data)
            self._file.flush()
        except OSError as error:
            raise restate(error, "write a temporary file", self._folder or tempfile.gettempdir()) from error
        self._slabs.append((len(slab.data), len(slab.sizes)))

    def finish(self) -> None:
        if len(self._sizes) != self.layout.chunks:
            raise ValueError(f"{len(self._sizes)} chunks were given for an array of {self.layout.chunks}")
        self.index = build_index(self._sizes)
        self._hash.update(self.index)
        self.digest = self._hash.intdigest()
        self.tag = self.digest & (1 << 64) - 1

    def sealed_slabs(self) -> Iterator[bytearray]:
        if self._file:
            self._file.seek(0)
        first = 0
        for data, chunks in self._slabs:
            if isinstance(data, int):
                assert self._file
                data = bytearray(self._file.read(data))
            engine.seal(data, self.index[first * INDEX_ENTRY : (first + chunks + 1) * INDEX_ENTRY], self.tag, first)
            first += chunks
            yield data

    def close(self) -> None:
        if self._file:
            self._file.raw.close()  # type: ignore[attr-defined]  # drops what a failed write left buffered
