"""Migration as a job: it needs every array that a cut refers to, or with trimming a span of it."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import Iterator

from .. import storage_types
from ..archive.format import pack_name
from ..archive.listing import record_at
from ..archive.paths import LARGEST_SETTINGS_FILE, settings_file_name
from ..archive.reading import checked_key
from ..backends.files import FileState
from ..backends.formats import format_for
from ..errors import ChunkStoreError
from ..jobs.archives import RunArchives
from ..jobs.copying import CopyJob
from ..jobs.corpus import Corpus
from ..jobs.job import WHOLE, ArrayId, FileNames, Need, Order, Settings, Stored, Wording
from ..jobs.run import Options, Totals
from ..jobs.sampling import Sample
from ..manifests import marks
from ..manifests.problems import Problem
from ..manifests.reading import Item
from ..manifests.references import Address
from ..manifests.timing import windows_in
from ..manifests.writing import replacing
from ..progress import progress_bar
from ..storage.locations import PathSource, locate
from .copier import Copier, settings_id_of
from .estimate import SAMPLED_ARRAYS, bytes_per_value
from .records import CopyOptions
from .trimming import Trimming, values_in


class Migration(CopyJob):
    """``margin`` goes with ``trim``. With none, a few frames are kept around each cut."""

    wording = Wording(
        noun="migration",
        participle="migrated",
        activity="Copying",
        busy="another migration is writing here. Wait, or use another folder.",
    )
    #: The first release used these names too.
    files = FileNames(journal=".migration.sqlite", lock=".migration.lock", mark="migrated-")

    def __init__(
        self, corpus: Corpus, folder: str, options: Options, copy: CopyOptions, trim: bool, margin: float | None
    ) -> None:
        super().__init__(corpus, folder, options)
        self.settings = Settings("migrate", copy.text())
        self._copy = copy
        self._trim, self._margin = trim, margin
        self._trimming: Trimming | None = None
        self._sample: Sample[ArrayId] = Sample(SAMPLED_ARRAYS)
        self._kept_longer = False
        self._carry_settings = functools.lru_cache(256)(self._copy_settings)

    def begin(self, scratch: sqlite3.Connection) -> None:
        super().begin(scratch)
        if not self._trim:
            return
        self._trimming = Trimming(scratch, self.finder, self._margin, to_the_row=self._copy.recompress is not None)
        with progress_bar("Finding spans", " cuts", self.options.progress) as bar:
            for manifests in self.corpus.pairs:
                for entry in self.read(manifests):
                    self._trimming.add(entry.item)
                    bar.update()
            self._trimming.join()

    def needs(self, item: Item) -> Iterator[Need | Problem]:
        windows = windows_in(item) if self._trimming else {}
        for need in super().needs(item):
            if self._trimming and isinstance(need, Need) and need.reference:
                span = self._trimming.span_for(need.array.source, windows.get(id(need.reference.fields)))
                values = values_in(span, need.reference.declared_rows, need.values)
                need = need._replace(array=need.array._replace(span=span), values=values)
            yield need

    def inspect(self, need: Need) -> FileState:
        state = super().inspect(need)
        if state.problem:
            return state
        if settings_id := settings_id_of(need.array.source):
            self._carry_settings(os.path.dirname(need.array.source.path), settings_id)
        if self._trimming and self.options.dry_run:
            self._sample.offer(lambda: need.array)
        return state if state.shared or self._is_first_span(need.array) else state._replace(size=0)

    def record_name(self, array: ArrayId) -> str:
        """The source's own, or for a record of ours the name that it has. That is not worth a request to a store."""
        storage_type, path, key = array.source
        if storage_type in storage_types.OURS and locate(path).is_file():
            with contextlib.suppress(ChunkStoreError):
                return record_at(path, key).name
        return pack_name(format_for(storage_type).name_in(key)).decode()

    def maker(self, orders: list[Order], run_prefix: str) -> Copier:
        archives = RunArchives(self.real_folder, self.corpus.label(orders[0].manifest) + run_prefix)
        later_spans = {order.id for order in orders if not self._is_first_span(order.array)}
        return Copier(self._copy, archives, self.sources_of(orders), later_spans)

    def rewrite(self, item: Item, results: list[tuple[Need, Stored | None]]) -> None:
        windows = windows_in(item) if self._trimming else {}
        for need, stored in results:
            assert need.reference and stored
            need.reference.point_at(Address(stored.storage_type, os.path.join(self.folder, stored.file), stored.key))
            self._kept_longer |= stored.span == WHOLE != need.array.span
            if stored.span != WHOLE:
                rows = checked_key(stored.file, stored.key).rows
                window = windows[id(need.reference.fields)]
                if self._trimming and self._trimming.loses_context(window):
                    assert need.reference.cut
                    marks.set_mark(need.reference.cut, marks.TRIMMED, marks.whole_span(need.reference.cut))
                window.narrow(stored.span.start, rows, stored.span.stop is None)

    def finish(self, totals: Totals) -> None:
        if self._trimming:
            self.notes += self._trimming.notes()
        if self._kept_longer:
            self.notes.append("Some arrays were in the folder already, and stay whole. Trim into a new folder.")
        if sample := self._sample.members:
            totals.stored_bytes = round(totals.made_values * bytes_per_value(sample, self.finder, self._copy))
        super().finish(totals)

    def _is_first_span(self, array: ArrayId) -> bool:
        return self._trimming is None or self._trimming.is_first_span(array)

    def _copy_settings(self, source_folder: str, settings_id: str) -> None:
        """The fallback looks for them beside the archives. It also says so if they are missing, and needed."""
        name = settings_file_name(settings_id)
        source, copy = PathSource(os.path.join(source_folder, name)), os.path.join(self.real_folder, name)
        self.note_carried(source.path)
        if self.options.dry_run or os.path.exists(copy):
            return
        try:
            content = source.read(0, min(source.size(), LARGEST_SETTINGS_FILE))
        except ChunkStoreError:
            return
        with replacing(copy) as write:
            write(content)
