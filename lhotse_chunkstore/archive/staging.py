"""Holds an array's chunks until its tag is known, since the tag seeds every checksum."""

import tempfile
from array import array
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import xxhash

from ..codec.chunks import INDEX_ENTRY, Slab, build_index
from ..codec.engine import ENGINE
from ..codec.layout import Layout
from ..storage.oserrors import restate
from . import format

#: Bytes held in memory: about a quarter of an hour of 80-bin features, so that utterances never touch a file.
_MEMORY_LIMIT = 1 << 23
_TAG_MASK = (1 << 64) - 1


class _HeldSlab(NamedTuple):
    #: None when it is in the file.
    data: bytearray | None
    size: int
    chunks: int


class StagedArray:
    """Chunks beyond a few megabytes wait in an unnamed file in ``folder``, until its ``with`` block ends."""

    def __init__(self, layout: Layout, slabs: Iterable[Slab], folder: str | None) -> None:
        self.layout = layout
        self.packed_layout = format.pack_layout(layout)
        #: Of the chunks, in bytes.
        self.size = 0
        self._folder = folder
        self._slabs: list[_HeldSlab] = []
        self._file: IO[bytes] | None = None
        try:
            self._fill(slabs)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> "StagedArray":
        return self

    def __exit__(self, *details: object) -> None:
        if self._file:
            self._file.raw.close()  # type: ignore[attr-defined]  # drops what a failed write left buffered

    def _fill(self, slabs: Iterable[Slab]) -> None:
        """Takes all the chunks, and sets ``index``, ``digest`` and ``tag``."""
        hasher = xxhash.xxh3_128(self.packed_layout)
        sizes = array("Q")
        for slab in slabs:
            hasher.update(slab.data)
            sizes.extend(slab.sizes)
            self._hold(slab)
        if len(sizes) != self.layout.chunks:
            raise ValueError(f"{len(sizes)} chunks were given for an array of {self.layout.chunks}")
        self.index = build_index(sizes)
        hasher.update(self.index)
        self.digest = hasher.intdigest()
        self.tag = self.digest & _TAG_MASK

    def sealed_slabs(self) -> Iterator[bytearray]:
        if self._file:
            self._file.seek(0)
        first = 0
        for data, size, chunks in self._slabs:
            if data is None:
                assert self._file
                data = bytearray(self._file.read(size))
            offsets = self.index[first * INDEX_ENTRY : (first + chunks + 1) * INDEX_ENTRY]
            ENGINE.kernel.seal(data, offsets, self.tag, first)
            first += chunks
            yield data

    def _hold(self, slab: Slab) -> None:
        self.size += len(slab.data)
        in_memory = self.size <= _MEMORY_LIMIT
        if not in_memory:
            try:
                self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                self._file.write(slab.data)
                self._file.flush()
            except OSError as error:
                raise restate(error, "write a temporary file", self._folder or tempfile.gettempdir()) from error
        self._slabs.append(_HeldSlab(slab.data if in_memory else None, len(slab.data), len(slab.sizes)))
