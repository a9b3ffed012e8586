"""The spans of each array that any cut uses, which ``migrate --trim`` finds before the arrays are listed."""

import math
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby

from ..archive.contents import record_at
from ..backends.base import ArrayReader
from ..backends.table import Finder
from ..codec.layout import divide_up
from ..features.types import depends_on_distant_audio
from ..jobs.arrays import NO_STOP, WHOLE, Span
from ..manifests.items import Item
from ..manifests.references import Address, Reference, array_references
from ..manifests.timing import ArrayUse, uses_in
from ..plurals import counted

_SCHEMA = """
CREATE TABLE uses (type TEXT, path TEXT, key TEXT, start INTEGER, stop INTEGER, row_count INTEGER, size INTEGER);
CREATE TABLE spans (
    type TEXT, path TEXT, key TEXT, start INTEGER, stop INTEGER, is_first INTEGER,
    PRIMARY KEY (type, path, key, start)) WITHOUT ROWID;
"""
#: The rows kept on each side with no margin given. A frame at the end of a span cannot be computed again from the
#: span's audio, since its window reaches outside. These cover a window of 80 ms, and the rounding of later windows.
_USUAL_MARGIN_ROWS = 4


def source_for(reference: Reference) -> Address:
    """Returns what ``migrate`` calls a reference's array. A copy serves one time axis, so each has its own name."""
    axis = reference.time_axis
    return reference.address.variant(axis) if axis else reference.address


def time_axis_of(source: Address) -> int:
    """Returns the time axis in a name that ``source_for`` gave."""
    return source.variant_numbers[0] if source.variant_numbers else 0


class UsedSpans:
    """Takes every cut with ``add``, merges their rows with ``join``, and then gives each cut its span.

    ``margin`` is in seconds. Unless ``to_the_row``, spans are made of whole chunks, which can be copied.
    """

    def __init__(self, scratch: sqlite3.Connection, finder: Finder, margin: float | None, to_the_row: bool) -> None:
        self._db = scratch
        self._db.executescript(_SCHEMA)
        self._finder = finder
        self._margin = margin
        self._to_the_row = to_the_row
        #: The declared values of all arrays, and of their spans.
        self._values = self._kept_values = 0
        self._uncuttable = self._also_whole = self._unclear = 0

    def add(self, item: Item) -> None:
        """Notes the rows that a cut uses of each of its arrays."""
        uses = uses_in(item)
        for reference in array_references(item):
            if not reference.problem:
                use = uses.get(id(reference.fields))
                self._unclear += use is None and reference.fields is item.get("features")
                rows = reference.declared_rows
                start, stop = self._with_margin(use) if use else (0, rows)
                row = *self._finder.canonical(source_for(reference)), start, stop, rows, reference.declared_values
                self._db.execute("INSERT INTO uses VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def join(self) -> None:
        """Merges the rows that were noted into spans, once all the cuts are added."""
        uses = self._db.execute("SELECT * FROM uses ORDER BY type, path, key, start, stop >= row_count DESC")
        with ArrayReader() as reader:
            for source, group in groupby(uses, key=lambda row: Address(*row[:3])):
                self._join_uses(source, (row[3:] for row in group), reader)

    def span_for(self, source: Address, use: ArrayUse | None) -> Span:
        """Returns the span that holds the rows of a use. With no use, the whole array may be loaded."""
        query = (
            "SELECT start, stop FROM spans WHERE type = ? AND path = ? AND key = ? AND start <= ? ORDER BY start DESC"
        )
        rows = use.rows() if use else range(NO_STOP)
        found = self._db.execute(query, (*self._finder.canonical(source), rows.start)).fetchone()
        return Span.from_columns(*found) if found and rows.stop <= found[1] else WHOLE

    def is_first(self, source: Address, span: Span) -> bool:
        """Returns whether a span is its array's first. Only that one counts its source's size."""
        query = "SELECT is_first FROM spans WHERE type = ? AND path = ? AND key = ? AND start = ?"
        found = self._db.execute(query, (*source, span.start)).fetchone()
        return found is None or bool(found[0])

    def notes(self) -> Iterator[str]:
        """Yields the report's notes on how much is kept, and on what could not be trimmed."""
        if self._values:
            yield f"Trimming keeps {self._kept_values / self._values:.1%} of the values."
        if self._unclear:
            yield counted(
                self._unclear, "cut[s] [keeps its|keep their] features whole: [its|their] times are not numbers."
            )
        if self._also_whole:
            yield counted(
                self._also_whole,
                "array[s] that cuts use parts of [stays|stay] whole, since a feature set or an untrimmed "
                "cut refers to [it|them] too. Leave such manifests out to trim [it|them].",
            )
        if self._uncuttable:
            yield counted(
                self._uncuttable,
                "array[s] [is|are] one lilcom chunk[ each], so an exact copy keeps [it|them] whole. "
                "--recompress trims [it|them].",
            )

    def loses_context(self, use: ArrayUse) -> bool:
        """Returns whether the audio of the span that is kept would not give the cut's features again."""
        reference = use.reference
        recording = (reference.cut or {}).get("recording")
        if not (reference.is_features and isinstance(recording, dict)):
            return False
        transforms = recording.get("transforms") if type(recording.get("transforms")) is list else None
        is_local = not depends_on_distant_audio(str(reference.fields.get("type")), transforms)
        return not is_local or self._margin_rows(use) < _USUAL_MARGIN_ROWS

    def _margin_rows(self, use: ArrayUse) -> int:
        return _USUAL_MARGIN_ROWS if self._margin is None else math.ceil(round(self._margin / use.row_seconds, 6))

    def _with_margin(self, use: ArrayUse) -> tuple[int, int]:
        rows, margin = use.rows(), self._margin_rows(use)
        return max(0, rows.start - margin), min(rows.stop + margin, NO_STOP)

    def _join_uses(self, source: Address, uses: Iterator[tuple[int, int, int, int]], reader: ArrayReader) -> None:
        start, stop, rows, values = next(uses)
        self._values += values
        is_whole = start == 0 and stop >= rows
        step = 1 if is_whole or self._to_the_row else self._chunk_rows(source, reader)
        if is_whole or step is None or step >= rows:
            self._kept_values += values
            self._uncuttable += not is_whole and step is None
            self._also_whole += is_whole and any(start > 0 or stop < rows for start, stop, rows, _ in uses)
            return

        def widened(start: int, stop: int, rows: int, *_: int) -> tuple[int, int]:
            stop = divide_up(stop, step) * step
            return start - start % step, stop if stop < rows else NO_STOP

        joined = _joined(widened(start, stop, rows), (widened(*use) for use in uses))
        for number, (start, stop) in enumerate(joined):
            self._db.execute("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?)", (*source, start, stop, number == 0))
            self._kept_values += values_in(Span.from_columns(start, stop), rows, values)

    def _chunk_rows(self, source: Address, reader: ArrayReader) -> int | None:
        storage_type, path, key = source.stored
        backend, axis = self._finder.backend(storage_type), time_axis_of(source)
        try:
            if axis and not (backend.is_ours and record_at(path, key).time_axis == axis):
                return 1  # its chunks do not go by time, so none is copied
            rows = backend.chunk_rows(path, key, reader)
        except Exception:  # reported when the array is listed or read, unless an earlier copy stands in
            return 1
        return None if rows is None else max(1, rows)


def _joined(first: tuple[int, int], others: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Merges the spans that overlap or touch. They are starts and stops, in the order of the starts."""
    start, stop = first
    for next_start, next_stop in others:
        if next_start > stop:
            yield start, stop
            start = next_start
        stop = max(stop, next_stop)
    yield start, stop


def values_in(span: Span, rows: int, values: int) -> int:
    """Returns the values in a span of an array that has so many ``rows`` and ``values``."""
    return values if span == WHOLE or not rows else values * len(range(rows)[slice(*span)]) // rows
