"""Copies one array, on a worker."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from .. import storage_types
from ..archive.paths import settings_id_in
from ..backends.files import OpenFile
from ..backends.sources import ArchivedArray, SourceGroup, SourceReader
from ..features.roles import ask_cut
from ..jobs.archives import RunArchives, TaskArchive
from ..jobs.copying import blamed, blaming
from ..jobs.job import WHOLE, MadeArray, Order, Stored
from ..manifests.references import Address
from .records import CopyOptions, new_record


def settings_id_of(source: Address) -> str:
    """Of the extractor that made an array, if ``extract`` saved its settings."""
    return settings_id_in(source.path) if source.storage_type in storage_types.OURS else ""


@dataclass
class Copier:
    """The ``Maker`` for one task."""

    options: CopyOptions
    archives: RunArchives
    sources: SourceGroup
    #: The ids of the orders whose sources have their size counted with another span.
    later_spans: set[int]

    def unneeded(self, orders: list[Order]) -> Iterable[Order]:
        return ()

    def reusable(self, orders: list[Order]) -> Iterable[Order]:
        return filter(self._is_copy_intact, orders)

    def _is_copy_intact(self, order: Order) -> bool:
        assert order.reusable
        declared = self.sources.roles[order.id].declared._replace(frames=None)
        is_whole = order.reusable.span == WHOLE
        return self.archives.is_intact(order.reusable, declared if is_whole else declared._replace(shape=None))

    @contextlib.contextmanager
    def open(self, orders: list[Order]) -> Iterator[Callable[[Order], MadeArray]]:
        settings_ids = {settings_id_of(order.array.source) for order in orders}
        with contextlib.ExitStack() as stack:
            archives = {each: stack.enter_context(self._archives_for(each).open()) for each in settings_ids}
            reader = SourceReader(self.sources, stack.enter_context(OpenFile()), ask_cut, self.options.fused)
            yield functools.partial(self._copy, reader, archives)

    def _archives_for(self, settings_id: str) -> RunArchives:
        """An archive's name tells the fallback which settings made its features."""
        return self.archives._replace(run_prefix=self.archives.run_prefix + (settings_id and f"{settings_id}-"))

    def _copy(self, reader: SourceReader, archives: dict[str, TaskArchive], order: Order) -> MadeArray:
        source, role = self.sources.arrays[order.id], self.sources.roles[order.id]
        with blaming(source):
            array = reader.open(order.id)
            is_in_folder = os.path.dirname(source.path) == self.archives.folder
            if isinstance(array, ArchivedArray) and is_in_folder and not self.options.encodes_again(array):
                array.contents()  # reads it through
                array.raise_if_damaged(role.declared)
                stored = Stored(array.layout.codec.storage_type, os.path.basename(source.path), source.key)
                return MadeArray(stored, written_bytes=None, source_bytes=0, links=array.links)
            record = new_record(array, order.array.span, role, self.options)
        archive = archives[settings_id_of(order.array.source)]
        stored, written_bytes = archive.store(order, array.name, record.layout, blamed(source, record.slabs))
        with blaming(source):
            source_bytes = 0 if order.id in self.later_spans else array.size()
        return MadeArray(stored._replace(span=record.span), written_bytes, source_bytes, array.links, record.remarks)
