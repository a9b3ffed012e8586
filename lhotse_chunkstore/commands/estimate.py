"""The size that arrays would have after ``migrate``, which ``info`` and a dry run both ask.

1. The arrays of one kind lie end to end, and that line is divided into equal *stretches*. When there are too many,
   neighbours merge, so memory stays flat.
2. Each stretch keeps one place in it, drawn by a seeded lot. So a long array counts for as much as its length.
3. The window of rows around each place is encoded as ``migrate`` would encode it, and stands for its stretch.

Arrays with the very same values count each, though a writer stores them once if they come close together.
"""

import contextlib
import functools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from ..archive.format import pack_layout, pack_name, record_size
from ..backends.base import ArrayReader, SourceArray
from ..codec.chunks import INDEX_ENTRY
from ..codec.layout import divide_up
from ..errors import own_words
from ..jobs.arrays import WHOLE, Span
from ..plurals import counted
from .copy_encoding import CopyOptions, encode_copy

#: The most stretches of one kind, which is even, and the number below which none are merged to save time.
_MOST_STRETCHES = 1024
_FEWEST_STRETCHES = 32
#: The most kinds that are sampled apart. Any others are sampled as one.
_MOST_KINDS = 16
#: About the values in a window, which are eight seconds of Fbank.
_WINDOW_VALUES = 1 << 16
#: About the values that opening an array decodes, if it can be read in parts.
_OPENING_VALUES = 1 << 20
#: The most values that the openings of one kind decode, which takes a few seconds.
_MOST_OPENED_VALUES = 1 << 28
#: About the values that take as much room as a record's header. They give even an empty array a length.
_RECORD_VALUES = 128
#: The share of their files above which arrays are taken to be all that the files hold. The rest may be their format.
_NEARLY_ALL = 0.85


class ArrayToCopy(NamedTuple):
    """An array, or the span of it that a copy would hold."""

    source: SourceArray
    time_axis: int
    #: The values that the manifest gives the span.
    values: int
    span: Span = WHOLE

    @property
    def length(self) -> int:
        return self.values + _RECORD_VALUES

    @property
    def name(self) -> tuple[str, str, int, int]:
        """What tells it from the others, and sorts it beside those of its file."""
        return self.source.path, self.source.key, self.time_axis, self.span.start


@dataclass
class Estimate:
    """What the arrays would take. Those that could not be read are taken to be like the others of their kind."""

    #: The bytes of the records. None if no array of some kind could be read.
    bytes: int | None = 0
    #: The bytes that the same arrays take now, without whatever else their files hold.
    source_bytes: int = 0
    #: The arrays that were tried, those that could not be read, and what was wrong with the first.
    sampled: int = 0
    unreadable: int = 0
    first_problem: str = ""

    @property
    def warning(self) -> str | None:
        """What to tell the user about the arrays that could not be read, if there were any."""
        if not self.unreadable:
            return None
        result = "There is no estimate" if self.bytes is None else "The estimate assumes intact arrays"
        return (
            f"{result}: {self.unreadable:,} of {counted(self.sampled, 'sampled array[s]')} could not be read. "
            f"`lhotse-chunkstore verify` finds all such arrays. The first: {self.first_problem}"
        )


def size_to_compare(of_files: int, of_arrays: int | None) -> int:
    """Returns the size that a saving is measured from: that of the files, unless they hold much beside these arrays."""
    return of_arrays if of_arrays and of_arrays < _NEARLY_ALL * of_files else of_files


class SizeEstimator:
    """Takes each array once with ``add``, and then gives an ``estimate``. The same arrays always give the same one."""

    def __init__(self) -> None:
        self._lines: dict[object, _Line] = {}

    def add(self, array: ArrayToCopy) -> None:
        declared, axis = array.source.declared, array.time_axis
        shape = declared.shape or ()
        kind: object = array.source.backend.storage_type, declared.type, shape[:axis] + shape[axis + 1 :]
        if kind not in self._lines and len(self._lines) >= _MOST_KINDS:
            kind = None
        if kind not in self._lines:
            self._lines[kind] = _Line()
        self._lines[kind].add(array)

    def estimate(self, options: CopyOptions) -> Estimate:
        """Encodes the sample with these options. It raises nothing for an array that cannot be read."""
        estimate = Estimate()
        whole_length = sum(line.length for line in self._lines.values())
        for line in self._lines.values():
            line.thin_out(2 * _MOST_STRETCHES * line.length // whole_length)
            _add_line(estimate, line, options)
        return estimate


# 1 and 2. The sample


@dataclass
class _Stretch:
    length: int
    #: The array that its place is in, and how far into that the place is, from 0 to 1.
    array: ArrayToCopy
    place: float


@dataclass
class _Line:
    """The stretches of one kind of array. All but the last have the ``full_length``."""

    stretches: list[_Stretch] = field(default_factory=list)
    full_length: int = 1 << 10
    lot: random.Random = field(default_factory=lambda: random.Random(0))

    @property
    def length(self) -> int:
        return sum(each.length for each in self.stretches)

    def add(self, array: ArrayToCopy) -> None:
        done = 0
        while done < array.length:
            room = self.full_length - self.stretches[-1].length if self.stretches else 0
            if not room and len(self.stretches) == _MOST_STRETCHES:
                self._halve()
            length = min(room or self.full_length, array.length - done)
            part = _Stretch(length, array, (done + self.lot.random() * length) / array.length)
            self.stretches.append(self._merged(self.stretches.pop(), part) if room else part)
            done += length

    def thin_out(self, most: int) -> None:
        """Merges stretches until there are at ``most`` so many, and opening their arrays takes little time."""
        while len(self.stretches) > _FEWEST_STRETCHES and (
            len(self.stretches) > most or self._opened_values() > _MOST_OPENED_VALUES
        ):
            self._halve()

    def _opened_values(self) -> int:
        arrays = {each.array.name: each.array for each in self.stretches}
        with ArrayReader() as reader:
            return sum(_values_to_open(arrays[name], reader) for name in sorted(arrays))

    def _halve(self) -> None:
        pairs = zip(self.stretches[::2], self.stretches[1::2], strict=False)
        odd_one = self.stretches[-1:] if len(self.stretches) % 2 else []
        self.stretches = [self._merged(*pair) for pair in pairs] + odd_one
        self.full_length *= 2

    def _merged(self, first: _Stretch, second: _Stretch) -> _Stretch:
        length = first.length + second.length
        kept = first if self.lot.random() * length < first.length else second
        return _Stretch(length, kept.array, kept.place)


def _values_to_open(array: ArrayToCopy, reader: ArrayReader) -> int:
    """Returns about how many values are decoded to get at any of the array's. One long chunk is decoded whole."""
    source = array.source
    values = math.prod(source.declared.shape or ())
    if values > _OPENING_VALUES:
        with contextlib.suppress(Exception):  # reading it says what is wrong
            if source.backend.chunk_rows(source.path, source.key, reader) is not None:
                return _OPENING_VALUES
    return values


# 3. Its size


class _Sizes(NamedTuple):
    """The bytes that some values take in a copy, and in their source."""

    copy: float
    source: float


def _add_line(estimate: Estimate, line: _Line, options: CopyOptions) -> None:
    """Adds what the arrays of one kind would take."""
    copy_bytes = source_bytes = 0.0
    length_read = 0
    in_file_order = sorted(line.stretches, key=lambda each: (each.array.name, each.place))
    with ArrayReader(fused=options.fused) as reader:
        for _, group in groupby(in_file_order, key=lambda each: each.array.name):
            stretches = list(group)
            array = stretches[0].array
            estimate.sampled += 1
            try:
                sizes = list(_sizes_at(array, [each.place for each in stretches], reader, options))
            except Exception as error:  # bad bytes make a backend's library raise anything
                estimate.unreadable += 1
                estimate.first_problem = estimate.first_problem or _problem_text(array.source, error)
                continue
            for stretch, size in zip(stretches, sizes, strict=True):
                copy_bytes += size.copy * stretch.length / array.length
                source_bytes += size.source * stretch.length / array.length
                length_read += stretch.length
    if not length_read:
        estimate.bytes = None
    elif estimate.bytes is not None:
        estimate.bytes += round(copy_bytes * line.length / length_read)
        estimate.source_bytes += round(source_bytes * line.length / length_read)


def _sizes_at(array: ArrayToCopy, places: list[float], reader: ArrayReader, options: CopyOptions) -> Iterator[_Sizes]:
    """Yields, for each place, the sizes that the array would have if all of it were like the window there."""
    opened = reader.open(array.source).along(array.time_axis)
    rows = range(opened.rows)[array.span.start : array.span.stop] or range(opened.rows)
    windows = max(1, min(len(rows), len(rows) * math.prod(opened.shape[1:]) // _WINDOW_VALUES))
    source_size = opened.size() * (len(rows) / opened.rows if rows else 1)

    @functools.cache
    def copy_size(window: int) -> float:
        span = Span(*(rows.start + divide_up(len(rows) * each, windows) for each in (window, window + 1)))
        layout, slabs, _ = encode_copy(opened, span, array.source.declared, options)
        chunks_size = sum(len(slab.data) + INDEX_ENTRY * len(slab.sizes) for slab in slabs)
        descriptor = pack_layout(layout) + pack_name(opened.name or "")
        return record_size(len(descriptor), 0, 0) + chunks_size * len(rows) / max(1, layout.rows)

    for place in places:
        yield _Sizes(copy_size(min(int(place * windows), windows - 1)), source_size)


def _problem_text(source: SourceArray, error: Exception) -> str:
    words = own_words(error).rstrip(".") or type(error).__name__
    return f"{words}." if source.path in words else f"{source.file}: {words}."
