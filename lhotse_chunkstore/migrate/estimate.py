"""For a dry run: the bytes that a value will take, from copying the start of a few arrays."""

import contextlib

from ..backends.files import OpenFile
from ..backends.finder import Finder
from ..backends.sources import SourceReader
from ..codec.chunks import INDEX_ENTRY
from ..jobs.job import ArrayId
from .records import CopyOptions, new_record

#: Enough that features are among them, also where each cut has several small arrays beside its own.
SAMPLED_ARRAYS = 64


def bytes_per_value(sample: list[ArrayId], finder: Finder, options: CopyOptions) -> float:
    size = values = 0
    with OpenFile() as open_file:
        group = finder.group({number: array.source for number, array in enumerate(sample)})
        reader = SourceReader(group, open_file, None, options.fused)
        for number, array in enumerate(sample):
            with contextlib.suppress(Exception):  # the real run reports it
                layout, slabs, *_ = new_record(reader.open(number), array.span, group.roles[number], options)
                slab = next(slabs)
                size += len(slab.data) + INDEX_ENTRY * len(slab.sizes)
                values += min(layout.rows, len(slab.sizes) * layout.chunk_rows) * layout.cols
    return size / values if values else 0
