"""How ``migrate`` stores one array. The estimate of its size goes the same way."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..backends.arrays import ChunkedArray, OpenArray
from ..backends.check import Declared
from ..codec.chunks import Slab
from ..codec.encoding import encode_array
from ..codec.layout import DEFAULT_TICK_POWER, CodecId, Layout, half_tick, is_lossy_dtype, move_axis
from ..codec.table import CODECS, LOSSLESS, plan
from ..features.precision import choose_tick
from ..jobs.arrays import Span


class CopyOptions(NamedTuple):
    """How every array of a migration is stored."""

    #: The codec in which to encode floats again. None copies exactly.
    recompress: CodecId | None
    #: The tick power for that. None chooses one for each array.
    tick_power: int | None
    #: Whether the lilcom sources have the fused arithmetic. None finds that out for each.
    fused: bool | None

    def text(self) -> str:
        """Returns the options as journals store them, so it must never change for the same options."""
        precisions = {
            None: "exact",
            CodecId.LILCOM: f"tick {self.tick_power}",
            CodecId.RICE: f"rice tick {self.tick_power}",
            CodecId.LOSSLESS: "lossless",
        }
        arithmetics = {None: "", False: " plain", True: " fused"}
        return precisions[self.recompress] + arithmetics[self.fused]

    def encodes_again(self, array: OpenArray) -> bool:
        return self.recompress is not None and is_lossy_dtype(array.dtype)

    def recompressed_note(self) -> str:
        """Returns the note on the arrays that were rounded to a tick."""
        error = half_tick(DEFAULT_TICK_POWER if self.tick_power is None else self.tick_power)
        return f"array[s] [was|were] encoded again, which adds an error of at most {error:.6g} to each value."


def encode_copy(
    array: OpenArray, span: Span, declared: Declared, options: CopyOptions
) -> tuple[Layout, Iterator[Slab], Span]:
    """Returns the layout and the chunks of an array's copy, and the rows that it holds, which include ``span``.

    The array is read, and checked, as the chunks are taken.
    """
    every_row = range(array.rows)
    rows = every_row[span.start : span.stop] or every_row  # a manifest can declare rows that are not there

    # A part of a lossless record is encoded again, exactly, so that it can start at any row.
    is_whole = len(rows) == array.rows
    if isinstance(array, ChunkedArray) and (array.layout.codec.lossy or is_whole) and not options.encodes_again(array):
        chunks, chunk_rows = array.chunks_with(rows.start, rows.stop), array.layout.chunk_rows
        rows = every_row[chunks.start * chunk_rows : chunks.stop * chunk_rows] or rows
        layout = replace(array.layout, shape=_shape_of(array, rows))
        slabs = array.slabs(chunks)
    else:
        codec = LOSSLESS if options.recompress is None else CODECS[options.recompress]
        tick_power = None
        if codec.lossy and options.encodes_again(array):
            blocks = functools.partial(array.blocks, rows=rows)
            tick_power = choose_tick(options.tick_power, declared.type, blocks, array.tick_power)
        users_shape = move_axis(_shape_of(array, rows), 0, array.time_axis)
        layout = plan(array.dtype, users_shape, codec, tick_power, array.time_axis)
        slabs = encode_array(layout, array.row_reader(rows.start, rows.stop))

    held = Span(rows.start, None if rows.stop == array.rows else rows.stop)
    return layout, array.checked(slabs, declared), held


def _shape_of(array: OpenArray, rows: range) -> tuple[int, ...]:
    return (len(rows), *array.shape[1:]) if array.shape else ()
