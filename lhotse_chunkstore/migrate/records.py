"""Decides how each kind of source is stored."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..backends.sources import ChunkedArray, OpenArray, PlainArray, Role, StreamedArray
from ..codec.chunks import Slab
from ..codec.encoding import encode_array
from ..codec.layout import CodecId, Layout, is_lossy_dtype
from ..codec.lilcom_stream import machine_is_fused
from ..codec.table import CODECS, LOSSLESS, plan
from ..features.precision import choose_tick
from ..jobs.job import WHOLE, Span
from .report import Remark


class CopyOptions(NamedTuple):
    #: The codec in which to encode floats again, at ``tick_power``. None copies exactly.
    recompress: CodecId | None
    #: None chooses one for each array.
    tick_power: int | None
    #: The arithmetic of the lilcom sources. None finds it for each.
    fused: bool | None

    def text(self) -> str:
        """Journals store this, so it never changes for the same options."""
        precisions = {
            None: "exact",
            CodecId.LILCOM: f"tick {self.tick_power}",
            CodecId.RICE: f"rice tick {self.tick_power}",
            CodecId.LOSSLESS: "lossless",
        }
        return precisions[self.recompress] + {None: "", False: " plain", True: " fused"}[self.fused]

    def encodes_again(self, array: OpenArray) -> bool:
        return self.recompress is not None and is_lossy_dtype(array.dtype)


class NewRecord(NamedTuple):
    """How an array is to be stored. Its source is read as ``slabs`` are taken."""

    layout: Layout
    slabs: Iterator[Slab]
    #: The rows of the source that it holds, which include those asked for.
    span: Span
    remarks: frozenset[Remark]


def new_record(array: OpenArray, span: Span, role: Role, options: CopyOptions) -> NewRecord:
    rows = range(array.rows)[slice(*span)] or range(array.rows)  # a manifest can declare rows that are not there
    remarks = set(_on_arithmetic(array))
    if isinstance(array, ChunkedArray) and not options.encodes_again(array):
        layout, step = array.layout, array.layout.chunk_rows
        if layout.codec.lossy or len(rows) == array.rows:
            chunks = array.chunks_with(rows.start, rows.stop)
            rows = range(array.rows)[chunks.start * step : chunks.stop * step] or rows
            layout = replace(layout, shape=_shape_of(array, rows))
            return NewRecord(
                layout, array.checked(array.slabs(chunks), role.declared), _span_of(array, rows), frozenset(remarks)
            )

    codec = LOSSLESS if options.recompress is None else CODECS[options.recompress]
    tick_power = None
    if codec.lossy and options.encodes_again(array):
        blocks_of_span = functools.partial(array.blocks, rows=rows)
        tick_power = choose_tick(options.tick_power, role.declared.type, blocks_of_span, array.tick_power)
        remarks.add(Remark.EXACT if tick_power is None else Remark.RECOMPRESSED)
    elif isinstance(array, PlainArray) and array.values.compressed and options.recompress is None:
        remarks.add(Remark.GREW)
    layout = plan(array.dtype, _shape_of(array, rows), codec, tick_power)
    slabs = encode_array(layout, array.reader(rows.start, rows.stop))
    return NewRecord(layout, array.checked(slabs, role.declared), _span_of(array, rows), frozenset(remarks))


def _shape_of(array: OpenArray, rows: range) -> tuple[int, ...]:
    return (len(rows), *array.shape[1:]) if array.shape else ()


def _span_of(array: OpenArray, rows: range) -> Span:
    return WHOLE if len(rows) == array.rows else Span(rows.start, None if rows.stop == array.rows else rows.stop)


def _on_arithmetic(array: OpenArray) -> Iterator[Remark]:
    if isinstance(array, StreamedArray):
        if array.arithmetic.doubtful:
            yield Remark.DOUBTFUL
        if array.arithmetic.fused != machine_is_fused():
            yield Remark.FUSED if array.arithmetic.fused else Remark.PLAIN
