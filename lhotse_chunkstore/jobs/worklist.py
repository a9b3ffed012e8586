"""One run's arrays, each once, and what became of them. It is private to the run, and on disk to keep memory flat."""

import contextlib
import functools
import os
import pickle
import secrets
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import NamedTuple

import xxhash

from ..failures import Problem
from ..manifests.references import Address
from .arrays import WHOLE, ListedItem, Span, Step, pack_outcome, unpack_outcome
from .databases import as_blob, connect

#: Items are made in the order of their ``lot``, which is their file's id, or a stream's own number among those ids.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE sources (id INTEGER PRIMARY KEY, type TEXT, path TEXT, largest_key TEXT, UNIQUE (type, path));
CREATE TABLE items (
    id INTEGER PRIMARY KEY, source INTEGER, key TEXT, start INTEGER, stop INTEGER, size INTEGER, manifest INTEGER,
    stream INTEGER, lot INTEGER, place INTEGER, step INTEGER, is_lost INTEGER, source_size INTEGER,
    descriptions TEXT, details BLOB, payload BLOB, UNIQUE (source, key, start, stop));
CREATE INDEX in_task_order ON items (step, manifest, lot, place);
CREATE TABLE outcomes (item INTEGER PRIMARY KEY, has_failed INTEGER, outcome BLOB);
CREATE TABLE pages (manifest INTEGER, length INTEGER, digest TEXT, cuts BLOB);
CREATE INDEX by_manifest ON pages (manifest);
"""
#: The columns of a ``ListedItem``.
_SELECT = (
    "SELECT items.id, type, path, key, start, stop, size, manifest, stream, step, descriptions, details, payload "
    "FROM items CROSS JOIN sources ON sources.id = source"
)
#: The type under which a stream has its number in ``sources``. No storage type has a NUL.
_STREAM = "\0"


class Amount(NamedTuple):
    """An amount of work."""

    arrays: int
    values: int


class NewItem(NamedTuple):
    """An array on its way into the work list. The fields are those of its need and of a ``ListedItem``."""

    source: Address
    span: Span
    values: int
    source_values: int
    manifest: int
    stream: str
    place: int
    step: Step
    is_lost: bool
    description: str
    details: bytes
    pickled_payload: bytes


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

    def close(self) -> None:
        self.database.close()

    # Items.

    def add(self, item: NewItem) -> int:
        """Adds an item whose source and span are new, and returns its id."""
        name = self._name_columns(item.source, item.span)
        stream = self._source_id(_STREAM, xxhash.xxh3_128_hexdigest(as_blob(item.stream))) if item.stream else 0
        place = item.place if item.span == WHOLE else self._first_span(name)
        order = item.manifest, stream, stream or name[0], place, int(item.step)
        rest = int(item.is_lost), item.source_values, item.description, item.details, item.pickled_payload
        statement = "INSERT INTO items VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        return self.database.execute(statement, (*name, item.values, *order, *rest)).lastrowid or 0

    def find(self, source: Address, span: Span) -> tuple[int, int, str] | None:
        """Returns an item's id, step and descriptions, or None if it is not listed."""
        query = "SELECT id, step, descriptions FROM items WHERE source = ? AND key = ? AND start = ? AND stop = ?"
        found: tuple[int, int, str] | None = self.database.execute(query, self._name_columns(source, span)).fetchone()
        return found

    def get(self, item_id: int) -> ListedItem:
        return ListedItem(*self.database.execute(f"{_SELECT} WHERE items.id = ?", (item_id,)).fetchone())

    def set_descriptions(self, item_id: int, descriptions: tuple[str, ...]) -> None:
        self.database.execute("UPDATE items SET descriptions = ? WHERE id = ?", (" ".join(descriptions), item_id))

    def pending(self, step: Step) -> Iterator[ListedItem]:
        """Yields a step's items by the manifest that first needs them, then by file or stream, then by place there.

        An array's spans come together.
        """
        query = f"{_SELECT} WHERE step = ? ORDER BY manifest, lot, place, items.id"
        return starmap(ListedItem, self.database.execute(query, (int(step),)))

    def listed(self, step: Step) -> Iterator[ListedItem]:
        """Yields a step's items in the order in which the manifests first need them."""
        return starmap(ListedItem, self.database.execute(f"{_SELECT} WHERE +step = ? ORDER BY items.id", (int(step),)))

    def amount(self, step: Step, least_per_array: int = 0) -> Amount:
        """Returns how much ``pending`` gives."""
        query = "SELECT count(*), total(max(size, ?)) FROM items WHERE step = ?"
        arrays, values = self.database.execute(query, (least_per_array, int(step))).fetchone()
        return Amount(arrays, int(values))

    def sample(self, size: int) -> list[ListedItem]:
        """Returns a fair sample of the items that have a step, in a scrambled order that never varies."""
        # Multiplying by 2^32 over the golden ratio spreads consecutive ids evenly.
        query = f"{_SELECT} WHERE step != ? ORDER BY items.id * 2654435761 % 4294967296 LIMIT ?"
        return list(starmap(ListedItem, self.database.execute(query, (int(Step.NOTHING), size))))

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

    # What became of them.

    def add_outcomes(self, rows: Iterable[tuple[int, int, bytes]]) -> None:
        """Stores outcomes. Each row is an item's id, 1 if it has failed and 0 if not, and its packed outcome."""
        self.database.executemany("INSERT INTO outcomes VALUES (?, ?, ?)", rows)

    def refuse(self, item_id: int, problem: Problem) -> None:
        """Makes an item fail before any worker has had it."""
        self.database.execute("UPDATE items SET step = ? WHERE id = ?", (int(Step.NOTHING), item_id))
        self.add_outcomes([(item_id, 1, pack_outcome(problem))])

    def refusal(self, item_id: int) -> Problem:
        """Returns the problem of an item that was refused."""
        problem = unpack_outcome(self._outcome(item_id))
        assert isinstance(problem, Problem)
        return problem

    def count_without_source(self) -> int:
        """Returns how many arrays have their earlier results standing in for their sources."""
        query = "SELECT count(*) FROM items LEFT JOIN outcomes ON item = id WHERE is_lost AND has_failed IS NOT 1"
        return int(self.database.execute(query).fetchone()[0])

    # The pages of the manifests.

    def add_page(self, manifest: int, digest: str, cuts: list[list[int] | Problem]) -> None:
        """Adds a manifest's next page. Each cut is given as the ids of the items that it needs, or as its problem."""
        self.database.execute(
            "INSERT INTO pages VALUES (?, ?, ?, ?)", (manifest, len(cuts), digest, pickle.dumps(cuts))
        )

    def count_pages(self, manifest: int) -> int:
        return int(self.database.execute("SELECT count(*) FROM pages WHERE manifest = ?", (manifest,)).fetchone()[0])

    def has_cuts(self, manifest: int) -> bool:
        return bool(self.database.execute("SELECT 1 FROM pages WHERE manifest = ? AND length", (manifest,)).fetchone())

    def pages(self, manifest: int) -> Iterator[tuple[str, list[list[bytes] | Problem]]]:
        """Yields the digest and the cuts of each of a manifest's pages, with packed outcomes in place of the ids."""
        query = "SELECT digest, cuts FROM pages WHERE manifest = ? ORDER BY rowid"
        for digest, pickled in self.database.execute(query, (manifest,)):
            cuts = pickle.loads(pickled)
            yield digest, [cut if isinstance(cut, Problem) else list(map(self._outcome, cut)) for cut in cuts]

    def _outcome(self, item_id: int) -> bytes:
        outcome: bytes = self.database.execute("SELECT outcome FROM outcomes WHERE item = ?", (item_id,)).fetchone()[0]
        return outcome

    def _name_columns(self, source: Address, span: Span) -> tuple[int, str, int, int]:
        return self._source_id(source.storage_type, source.path), source.key, *span.columns()

    def _first_span(self, name_columns: tuple[int, str, int, int]) -> int:
        """Returns a place that all the spans of one array share."""
        query = "SELECT place FROM items WHERE source = ? AND key = ? LIMIT 1"
        row = self.database.execute(query, name_columns[:2]).fetchone()
        self._spans += 1
        return int(row[0]) if row else self._spans

    def _add_source(self, storage_type: str, path: str) -> int:
        source = storage_type, path
        added = self.database.execute("INSERT OR IGNORE INTO sources (type, path) VALUES (?, ?)", source)
        if added.rowcount:
            return added.lastrowid or 0
        return int(self.database.execute("SELECT id FROM sources WHERE type = ? AND path = ?", source).fetchone()[0])
