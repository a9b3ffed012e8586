"""Copies one array, on a worker: decides how each kind of source is stored, and stores it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from ..archive.reading import StoredArray
from ..codec.chunks import Slab
from ..codec.encoding import encode_block, row_blocks, rows_from
from ..codec.layout import CodecId, Layout, is_lossy_dtype
from ..codec.lilcom_stream import machine_is_fused
from ..codec.precision import describe_loss
from ..codec.table import CODECS, LOSSLESS, plan
from ..errors import ChunkStoreError, UpgradeNeededError
from ..foreign.arithmetic import ArithmeticJudge
from ..foreign.base import LilcomStreams, Values
from ..foreign.files import OpenFile
from ..foreign.finder import SourceArray
from ..foreign.lilcom_array import LilcomArray
from ..jobs.archives import RunArchives, TaskArchive
from ..jobs.job import MadeArray, Order, SourceError, Stored
from .report import Remark

#: Bounds the work for a source whose arrays never settle the arithmetic.
_MOST_WITNESSES = 64


class CopyOptions(NamedTuple):
    #: The codec in which to encode floats again, at ``tick_power``. None copies exactly.
    recompress: CodecId | None
    tick_power: int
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


@dataclass
class Copier:
    """The ``Maker`` for one task."""

    options: CopyOptions
    archives: RunArchives
    #: By the ids of the task's orders, in their order.
    sources: dict[int, SourceArray]
    #: The key of the largest array at each path.
    largest_keys: dict[str, str]

    def is_needed(self, order: Order) -> bool:
        return True

    def is_sound(self, stored: Stored) -> bool:
        return self.archives.is_sound(stored)

    @contextlib.contextmanager
    def open(self, orders: list[Order]) -> Iterator[Callable[[Order], MadeArray]]:
        with self.archives.open() as archive, OpenFile() as open_file:
            yield _OpenCopier(self, archive, open_file).copy


class _NewRecord(NamedTuple):
    """How an array is to be stored. Its source is read as ``slabs`` are taken."""

    layout: Layout
    slabs: Iterator[Slab]
    remarks: frozenset[Remark] = frozenset()


class _OpenCopier:
    def __init__(self, task: Copier, archive: TaskArchive, open_file: OpenFile) -> None:
        self._task = task
        self._options = task.options
        self._archive = archive
        self._open_file = open_file
        self._judges: dict[str, ArithmeticJudge] = {}

    def copy(self, order: Order) -> MadeArray:
        source = self._task.sources[order.id]
        name = source.key
        with _blaming(source):
            links = source.format.links(source.path, source.key, self._open_file)
            opened = source.format.open(source.path, source.key, self._open_file)
            if isinstance(opened, StoredArray):
                name = opened.name
                if self._is_in_folder_already(source, opened):
                    opened.check()
                    stored = Stored(opened.layout.codec.storage_type, os.path.basename(source.path), source.key)
                    return MadeArray(stored, written_bytes=None, source_bytes=0, links=links)
                record = self._from_archive(opened)
            elif isinstance(opened, Values):
                record = self._from_values(opened)
            else:
                record = self._from_lilcom(order, opened)
        stored, written_bytes = self._archive.store(order, name, record.layout, _blamed(source, record.slabs))
        return MadeArray(stored, written_bytes, _size_of(opened), links, record.remarks)

    def _encodes_again(self, layout: Layout) -> bool:
        return self._options.recompress is not None and is_lossy_dtype(layout.dtype)

    def _is_in_folder_already(self, source: SourceArray, stored: StoredArray) -> bool:
        return os.path.dirname(source.path) == self._task.archives.folder and not self._encodes_again(stored.layout)

    def _from_archive(self, stored: StoredArray) -> _NewRecord:
        layout = stored.layout
        if self._encodes_again(layout):
            return self._from_values(Values(layout.dtype, layout.shape, rows_from(stored.blocks()), size=0))
        return _NewRecord(layout, stored.slabs())

    def _from_values(self, values: Values) -> _NewRecord:
        codec = LOSSLESS if self._options.recompress is None else CODECS[self._options.recompress]
        layout = plan(values.dtype, values.shape, codec, self._options.tick_power)
        blocks = row_blocks(layout, values.read_rows)
        remarks = set()
        if layout.codec.lossy:
            remarks.add(Remark.RECOMPRESSED)
            first_block = list(islice(blocks, 1))
            if first_block and describe_loss(first_block[0], layout.tick_power):
                remarks.add(Remark.COARSE)
            blocks = chain(first_block, blocks)
        elif values.compressed and self._options.recompress is None:
            remarks.add(Remark.GREW)
        return _NewRecord(layout, (encode_block(layout, block) for block in blocks), frozenset(remarks))

    def _from_lilcom(self, order: Order, streams: LilcomStreams) -> _NewRecord:
        if not len(streams):
            return self._from_values(Values.of(np.array([])))  # what Lhotse's readers return
        array = LilcomArray(streams)
        remarks = set()
        fused = self._options.fused
        trusted = fused is not None  # the user's word turns off the check for values that blow up
        if fused is None:
            fused, doubtful = self._judge_for(order).judge(array)
            if doubtful:
                remarks.add(Remark.DOUBTFUL)
        if fused != machine_is_fused():
            remarks.add(Remark.FUSED if fused else Remark.PLAIN)
        layout = array.layout(fused)
        if not self._encodes_again(layout):
            return _NewRecord(layout, array.slabs(fused, trusted), frozenset(remarks))
        record = self._from_values(Values(layout.dtype, layout.shape, rows_from(array.blocks(fused, trusted)), size=0))
        return record._replace(remarks=record.remarks | remarks)

    def _judge_for(self, order: Order) -> ArithmeticJudge:
        path = order.array.source.path
        if path not in self._judges:
            self._judges[path] = ArithmeticJudge(self._witnesses(order))
        return self._judges[path]

    def _witnesses(self, order: Order) -> Iterator[LilcomArray]:
        """The largest array at the same path, then those that the manifest lists after this one."""
        form, path, own_key = self._task.sources[order.id]
        later = (each.key for number, each in self._task.sources.items() if each.path == path and number > order.id)
        keys = dict.fromkeys([self._task.largest_keys[path], *later])
        for key in islice(keys, _MOST_WITNESSES):
            if key == own_key:
                continue
            try:
                opened = form.open(path, key, self._open_file)
                if isinstance(opened, (Values, StoredArray)):
                    continue
                witness = LilcomArray(opened)
            except Exception:  # reported when its own turn comes
                continue
            yield witness


def _size_of(opened: LilcomStreams | Values | StoredArray) -> int:
    if isinstance(opened, StoredArray):
        return opened.key.size
    return opened.size if isinstance(opened, Values) else opened.size()


@contextlib.contextmanager
def _blaming(source: SourceArray) -> Iterator[None]:
    """Around reading, and never around writing, whose failure stops the job."""
    try:
        yield
    except (MemoryError, UpgradeNeededError):
        raise
    except Exception as error:  # every backend's library has exceptions of its own
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        if isinstance(error, ChunkStoreError) and cause.startswith(source.path):
            raise SourceError(cause) from error
        if not isinstance(error, (ImportError, ChunkStoreError)):  # those give their own remedy
            cause += ". Restore the file, or extract the cut again"
        file = source.format.file_of(source.path, source.key)
        raise SourceError(f"{file}: cannot copy array {source.key[:80]!r}: {cause}") from error


def _blamed(source: SourceArray, slabs: Iterator[Slab]) -> Iterator[Slab]:
    with _blaming(source):
        yield from slabs
