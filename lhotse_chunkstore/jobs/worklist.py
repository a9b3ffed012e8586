"""One run's arrays, each once, and what became of them. It is private to the run, and on disk to keep memory flat."""

import contextlib
import functools
import os
import pickle
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..manifests.references import Address
from .arrays import WHOLE, MadeArray, ManifestLine, Span, Step, WorkItem
from .databases import connect

#: What no query asks about is pickled in ``details``.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE sources (id INTEGER PRIMARY KEY, type TEXT, path TEXT, largest_key TEXT, UNIQUE (type, path));
CREATE TABLE items (
    id INTEGER PRIMARY KEY, source INTEGER, key TEXT, start INTEGER, stop INTEGER, size INTEGER, manifest INTEGER,
    step INTEGER, first_span INTEGER, is_lost INTEGER, has_failed INTEGER, source_size INTEGER,
    details BLOB, payload BLOB, UNIQUE (source, key, start, stop));
CREATE INDEX in_task_order ON items (step, manifest, source, first_span);
"""
_COLUMNS = "id, source, key, start, stop, size, step, details"
_SELECT = f"SELECT {_COLUMNS}, payload FROM items"
_PENDING = "step = ? AND NOT has_failed"


class Amount(NamedTuple):
    """An amount of work."""

    arrays: int
    values: int


class WorkList:
    """The work items of one run, in an unnamed file in ``folder``."""

    def __init__(self, folder: str) -> None:
        path = os.path.join(folder, f".migration.work-{secrets.token_hex(8)}")
        try:
            #: The database, to which a job may add tables.
            self.database = connect(path)
            self.database.executescript(_SCHEMA)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)  # it lasts while it is open, so even a killed run leaves nothing
        self._spans = 0
        self._source_id = functools.lru_cache(1024)(self._add_source)
        self._type_and_path = functools.lru_cache(1024)(self._get_source)

    def close(self) -> None:
        self.database.close()

    def add(self, item: WorkItem, source_values: int) -> None:
        """Adds an item whose source and span are new. ``source_values`` are those of its whole source."""
        name = self._name_columns(item.source, item.span)
        order = item.line.manifest, int(item.step), self._first_span(name) if item.span != WHOLE else 0
        state = item.lost_source is not None, item.problem is not None
        row = *name, item.values, *order, *state, source_values, _pack_details(item), item.pickled_payload
        self.database.execute("INSERT INTO items VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def update(self, item: WorkItem) -> None:
        """Stores an item's new ``descriptions``, ``result`` and ``problem``."""
        row = item.problem is not None, _pack_details(item), item.id
        self.database.execute("UPDATE items SET has_failed = ?, details = ? WHERE id = ?", row)

    def find(self, source: Address, span: Span) -> WorkItem | None:
        """Returns an item, without its payload, or None if it is not listed."""
        query = f"SELECT {_COLUMNS}, x'' FROM items WHERE source = ? AND key = ? AND start = ? AND stop = ?"
        row = self.database.execute(query, self._name_columns(source, span)).fetchone()
        return self._item(row) if row else None

    def pending(self, step: Step) -> Iterator[WorkItem]:
        """Yields a step's items by the manifest that first needs them, then by file, with an array's spans together."""
        query = f"{_SELECT} WHERE {_PENDING} ORDER BY manifest, source, first_span, id"
        return map(self._item, self.database.execute(query, (int(step),)))

    def amount(self, step: Step, least_per_array: int = 0) -> Amount:
        """Returns how much ``pending`` gives."""
        query = f"SELECT count(*), total(max(size, ?)) FROM items WHERE {_PENDING}"
        arrays, values = self.database.execute(query, (least_per_array, int(step))).fetchone()
        return Amount(arrays, int(values))

    def sample(self, size: int) -> list[WorkItem]:
        """Returns a fair sample of the items that have not failed, in a scrambled order that never varies."""
        # Multiplying by 2^32 over the golden ratio spreads consecutive ids evenly.
        query = f"{_SELECT} WHERE NOT has_failed ORDER BY id * 2654435761 % 4294967296 LIMIT ?"
        return list(map(self._item, self.database.execute(query, (size,))))

    def largest_key_beside(self, source: Address) -> str:
        """Returns the key of the largest source at the same path. Ask only once all the items are listed."""
        source_id = self._source_id(source.storage_type, source.path)
        self.database.execute(
            "UPDATE sources SET largest_key = "
            "(SELECT key FROM items WHERE source = sources.id ORDER BY source_size DESC, id) "
            "WHERE id = ? AND largest_key IS NULL",
            (source_id,),
        )
        return str(self.database.execute("SELECT largest_key FROM sources WHERE id = ?", (source_id,)).fetchone()[0])

    def count_without_source(self) -> int:
        """Returns how many arrays have their earlier results standing in for their sources."""
        return int(self.database.execute("SELECT count(*) FROM items WHERE is_lost AND NOT has_failed").fetchone()[0])

    def _name_columns(self, source: Address, span: Span) -> tuple[int, str, int, int]:
        return self._source_id(source.storage_type, source.path), source.key, *span.columns()

    def _first_span(self, name_columns: tuple[int, str, int, int]) -> int:
        """Returns a number that all the spans of one array share. Whole arrays have 0, and go by their ids."""
        query = "SELECT first_span FROM items WHERE source = ? AND key = ? LIMIT 1"
        row = self.database.execute(query, name_columns[:2]).fetchone()
        self._spans += 1
        return int(row[0]) if row else self._spans

    def _add_source(self, storage_type: str, path: str) -> int:
        source = storage_type, path
        self.database.execute("INSERT OR IGNORE INTO sources (type, path) VALUES (?, ?)", source)
        return int(self.database.execute("SELECT id FROM sources WHERE type = ? AND path = ?", source).fetchone()[0])

    def _get_source(self, source_id: int) -> tuple[str, str]:
        query = "SELECT type, path FROM sources WHERE id = ?"
        storage_type, path = self.database.execute(query, (source_id,)).fetchone()
        return storage_type, path

    def _item(self, row: tuple[Any, ...]) -> WorkItem:
        item_id, source_id, key, start, stop, values, step, details, payload = row
        line, stamp, descriptions, result, lost_source, problem = pickle.loads(details)
        if result:
            storage_type, file, new_key, span, *rest = result
            result = MadeArray(storage_type, file, new_key, Span(*span), *rest)
        source, span = Address(*self._type_and_path(source_id), key), Span.from_columns(start, stop)
        state = stamp, descriptions, result, lost_source, problem
        return WorkItem(source, span, values, ManifestLine(*line), Step(step), *state, payload, item_id)


def _pack_details(item: WorkItem) -> bytes:
    """Pickles plain tuples, which take less time and space than named ones."""
    result = None
    if made := item.result:
        result = made.storage_type, made.file, made.key, tuple(made.span), made.links, made.stamp, made.descriptions
    return pickle.dumps((tuple(item.line), item.stamp, item.descriptions, result, item.lost_source, item.problem))
