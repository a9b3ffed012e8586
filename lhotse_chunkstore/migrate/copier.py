"""Decides how each kind of source array is stored, and stores it."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ..archive.keys import parse_key
from ..archive.reading import StoredArray, checked_key, is_sound
from ..archive.writing import ArchiveWriter
from ..codec.encoding import encode_array, rows_from
from ..codec.frames import Slab
from ..codec.layout import LOSSLESS, Array, Layout, is_lossy_dtype, plan
from ..codec.lilcom_stream import machine_is_fused
from ..codec.precision import ruin
from ..errors import ChunkStoreError, UpgradeNeededError
from ..storage.handles import PathSource
from .arithmetic import ArithmeticJudge
from .lilcom_copy import LilcomArray
from .locating import file_of
from .sources import Chunks, Sources, Values, whole
from .tasks import Copied, Task, Wanted

_MOST_WITNESSES = 64


class Unreadable(Exception):
    """The fault is the source's, so other arrays can still be copied."""


@contextlib.contextmanager
def _blaming_source(wanted: Wanted) -> Iterator[None]:
    try:
        yield
    except (MemoryError, UpgradeNeededError):
        raise
    except Exception as error:  # every backend's library has exceptions of its own
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        if isinstance(error, ChunkStoreError) and cause.startswith(wanted.path):
            raise Unreadable(cause) from error
        file = file_of(wanted.storage_type, wanted.location or wanted.path, wanted.key)
        remedy = (
            "" if isinstance(error, (ImportError, ChunkStoreError)) else ". Restore the file, or extract the cut again"
        )
        raise Unreadable(f"{file}: cannot copy array {wanted.key[:80]!r}: {cause}{remedy}") from error


def holds(folder: str, archive: str, key: str) -> bool:
    """Whether the record is there and sound. Nothing else may lead to its reuse."""
    path = os.path.join(folder, archive)
    return is_sound(PathSource(path), checked_key(path, key))


class Copier:
    def __init__(self, task: Task, sources: Sources, writer: ArchiveWriter) -> None:
        self._settings, self._arrays, self._sources, self._writer = task.settings, task.arrays, sources, writer
        self._judges: dict[str, ArithmeticJudge] = {}
        self._remarks: set[str] = set()
        self._source_bytes = 0

    def copy(self, wanted: Wanted) -> Copied:
        if wanted.source_problem:
            raise Unreadable(
                f"its copy in {wanted.earlier[0][0]} is damaged or lost, and so is its source. {wanted.source_problem}"
            )
        self._remarks, self._source_bytes = {"repaired"} if wanted.unchanged else set(), 0
        name = wanted.key
        with _blaming_source(wanted):
            links = self._sources.links(wanted)
            opened = self._sources.open(wanted)
            if isinstance(opened, StoredArray):
                name = opened.name
                layout, slabs = self._from_archive(opened)
                if layout is opened.layout and os.path.dirname(wanted.path) == self._settings.folder:
                    deque(slabs, maxlen=0)
                    return Copied(
                        wanted.id,
                        os.path.basename(wanted.path),
                        wanted.key,
                        layout.codec == LOSSLESS,
                        written=False,
                    )
            elif isinstance(opened, Values):
                layout, slabs = self._from_values(opened)
            else:
                layout, slabs = self._from_lilcom(wanted, opened)

        def blamed() -> Iterator[Slab]:
            with _blaming_source(wanted):
                yield from slabs

        size, archive = self._writer.size, os.path.basename(self._writer.path)

        def stored_already(tag: int) -> str | None:
            nonlocal archive
            for other, key in wanted.earlier:
                if (parsed := parse_key(key)) and parsed.tag == tag and holds(self._settings.folder, other, key):
                    archive = other
                    return key
            return None

        key = self._writer.append(name, layout, blamed(), stored_already)
        written, lossless = self._writer.size > size, layout.codec == LOSSLESS
        return Copied(wanted.id, archive, key, lossless, self._source_bytes, written, tuple(self._remarks), links)

    def _from_archive(self, stored: StoredArray) -> tuple[Layout, Iterator[Slab]]:
        layout = stored.layout
        if self._settings.recompress_tick_power is not None and is_lossy_dtype(layout.dtype):
            return self._from_values(Values(layout.dtype, layout.shape, rows_from(stored.blocks()), stored.key.size))
        self._source_bytes = stored.key.size
        return layout, stored.slabs()

    def _from_values(self, values: Values) -> tuple[Layout, Iterator[Slab]]:
        layout = plan(values.dtype, values.shape, self._settings.recompress_tick_power)
        self._source_bytes = values.source_bytes
        if layout.codec != LOSSLESS:
            self._remarks.add("recompressed")
        elif values.compressed:
            self._remarks.add("grew")

        def read_rows(start: int, stop: int) -> Array:
            rows = values.read_rows(start, stop)
            if start == 0 and layout.codec != LOSSLESS and ruin(rows, layout.tick_power):
                self._remarks.add("coarse")
            return rows

        return layout, encode_array(layout, read_rows)

    def _from_lilcom(self, wanted: Wanted, chunks: Chunks) -> tuple[Layout, Iterator[Slab]]:
        if not chunks.number:
            return self._from_values(whole(np.array([])))  # what Lhotse's readers return
        array, fused = LilcomArray(chunks), self._settings.fused
        trusted = fused is not None
        if fused is None:
            fused, doubtful = self._judges.setdefault(wanted.path, ArithmeticJudge(self._witnesses(wanted))).judge(
                array
            )
            if doubtful:
                self._remarks.add("doubtful")
        if fused != machine_is_fused():
            self._remarks.add("fused" if fused else "plain")
        layout = array.layout(fused)
        if self._settings.recompress_tick_power is None:
            slabs = array.slabs(fused, trusted)
        else:
            layout, slabs = self._from_values(
                Values(layout.dtype, layout.shape, rows_from(array.blocks(fused, trusted)), 0)
            )

        def counted() -> Iterator[Slab]:
            yield from slabs
            self._source_bytes = array.source_bytes

        return layout, counted()

    def _witnesses(self, wanted: Wanted) -> Iterator[LilcomArray]:
        """The source's largest array, then those that come after this one in the task."""
        later = (each.key for each in self._arrays if each.path == wanted.path and each.id > wanted.id)
        for key in islice(dict.fromkeys([wanted.witness, *later]), _MOST_WITNESSES):
            try:
                chunks = self._sources.open(wanted._replace(key=key))
                witness = LilcomArray(chunks) if isinstance(chunks, Chunks) and key != wanted.key else None
            except Exception:  # reported when its own turn comes
                continue
            if witness:
                yield witness
