"""For a dry run: the bytes that a value will take, from copying the start of a few arrays."""

import contextlib
import heapq

import xxhash

from ..codec.chunks import INDEX_ENTRY
from ..foreign.files import OpenFile
from ..foreign.finder import Finder
from ..foreign.sources import SourceReader
from ..jobs.job import ArrayId
from .records import CopyOptions, new_record

_SAMPLED_ARRAYS = 32


class SizeSample:
    def __init__(self) -> None:
        self._arrays: list[tuple[int, ArrayId]] = []

    def offer(self, array: ArrayId, values: int) -> None:
        """An array's chance goes with its size, so that features are not lost among small arrays."""
        draw = values * (1 << 64) // (1 + xxhash.xxh3_64_intdigest(ascii(array).encode()))
        self._arrays = heapq.nlargest(_SAMPLED_ARRAYS, [*self._arrays, (draw, array)], key=lambda each: each[0])

    def bytes_per_value(self, finder: Finder, options: CopyOptions) -> float:
        arrays = dict(enumerate(array for _, array in self._arrays))
        size = values = 0
        with OpenFile() as open_file:
            group = finder.group({number: array.source for number, array in arrays.items()})
            reader = SourceReader(group, open_file, options.fused)
            for number, array in arrays.items():
                with contextlib.suppress(Exception):  # the real run reports it
                    layout, slabs, *_ = new_record(reader.open(number), array.span, options)
                    slab = next(slabs)
                    size += len(slab.data) + INDEX_ENTRY * len(slab.sizes)
                    values += min(layout.rows, len(slab.sizes) * layout.chunk_rows) * layout.cols
        return size / values if values else 0
