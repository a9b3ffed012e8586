"""Migration as a job: it needs every array that a cut refers to, and changes only the storage fields."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator

from .. import storage_types
from ..archive.format import pack_name
from ..archive.listing import record_at
from ..errors import ChunkStoreError
from ..foreign.files import FileState
from ..foreign.finder import Finder
from ..jobs.archives import RunArchives
from ..jobs.job import ArrayId, FileNames, ManifestPair, Need, Order, Pace, Settings, Stored, Wording
from ..manifests.problems import Problem
from ..manifests.reading import Entry, Item, read_manifest
from ..manifests.references import Address, array_references
from ..storage.locations import locate
from .copier import Copier, CopyOptions
from .earlier_outputs import is_earlier_output


class Migration:
    """``folder`` goes into the outputs as it is spelt, so that a relative path stays relative."""

    wording = Wording(
        noun="migration",
        participle="migrated",
        activity="Copying",
        busy="another migration is writing here. Wait, or use another folder.",
    )
    #: The first release used these names too.
    files = FileNames(journal=".migration.sqlite", lock=".migration.lock", prefix="migrated-")
    pace: Pace | None = None

    def __init__(self, folder: str, options: CopyOptions) -> None:
        self.settings = Settings("migrate", options.text())
        self._folder = folder
        self._real_folder = locate(folder).canonical()
        self._options = options

    def read(self, manifests: ManifestPair) -> Iterator[Entry]:
        return read_manifest(manifests.input)

    def is_earlier_output(self, manifests: ManifestPair) -> bool:
        return is_earlier_output(manifests, self._real_folder, self.files.prefix)

    def begin(self, scratch: sqlite3.Connection) -> None:
        self._finder = Finder(scratch)
        self._largest = _LargestArrays(scratch)

    def needs(self, item: Item) -> Iterator[Need | Problem]:
        for reference in array_references(item):
            if problem := reference.problem:
                yield problem
            else:
                array = ArrayId(self._finder.canonical(reference.address))
                yield Need(array, reference.declared_values, reference.description, reference)

    def inspect(self, need: Need) -> FileState:
        state = self._finder.state(need.array.source)
        if not state.problem:
            self._largest.offer(need.array.source, need.values)
        return state

    def record_name(self, array: ArrayId) -> str:
        """The source's key, or for a record of ours the name that it has. That is not worth a request to a store."""
        storage_type, path, key = array.source
        if storage_type in storage_types.OURS and locate(path).is_file():
            with contextlib.suppress(ChunkStoreError):
                return record_at(path, key).name
        return pack_name(key).decode()

    def maker(self, orders: list[Order], run_prefix: str) -> Copier:
        sources = {order.id: self._finder.source_array(order.array.source) for order in orders}
        one_per_path = {order.array.source.path: order.array.source for order in orders}
        largest_keys = {path: self._largest.key_beside(source) for path, source in one_per_path.items()}
        return Copier(self._options, RunArchives(self._real_folder, run_prefix), sources, largest_keys)

    def rewrite(self, item: Item, results: list[tuple[Need, Stored | None]]) -> None:
        for need, stored in results:
            assert need.reference and stored
            need.reference.point_at(Address(stored.storage_type, os.path.join(self._folder, stored.file), stored.key))


class _LargestArrays:
    """The largest array at each path, which shows best in which arithmetic lilcom wrote them all."""

    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._db = scratch
        self._db.execute(
            "CREATE TABLE largest (type TEXT, path TEXT, key TEXT, size INTEGER, PRIMARY KEY (type, path)) "
            "WITHOUT ROWID"
        )

    def offer(self, source: Address, values: int) -> None:
        self._db.execute(
            "INSERT INTO largest VALUES (?, ?, ?, ?) ON CONFLICT (type, path) DO UPDATE "
            "SET key = excluded.key, size = excluded.size WHERE excluded.size > size",
            (*source, values),
        )

    def key_beside(self, source: Address) -> str:
        query = "SELECT key FROM largest WHERE type = ? AND path = ?"
        row = self._db.execute(query, (source.storage_type, source.path)).fetchone()
        return str(row[0]) if row else source.key
