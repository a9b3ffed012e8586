"""Finds the spans of each array that any cut uses, before the arrays are listed."""

import math
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby

from ..backends.files import OpenFile
from ..backends.finder import Finder
from ..codec.layout import divide_up
from ..features.types import depends_on_distant_audio
from ..jobs.job import WHOLE, ArrayId, Span
from ..jobs.journal import span_columns, span_from
from ..manifests.items import Item
from ..manifests.references import Address, array_references
from ..manifests.timing import ArrayUse, uses_in

_SCHEMA = """
CREATE TABLE uses (type TEXT, path TEXT, key TEXT, start INTEGER, stop INTEGER, row_count INTEGER, size INTEGER);
CREATE TABLE spans (
    type TEXT, path TEXT, key TEXT, start INTEGER, stop INTEGER, is_first INTEGER,
    PRIMARY KEY (type, path, key, start)) WITHOUT ROWID;
"""
#: The rows kept on each side with no margin given. A frame at the end of a span cannot be computed again from the
#: span's audio, since its window reaches outside. These cover a window of 80 ms, and the rounding of later windows.
_USUAL_MARGIN_ROWS = 4
_TO_THE_END = span_columns(WHOLE)[1]


class Trimming:
    """``margin`` is in seconds. Unless ``to_the_row``, spans are made of whole chunks, which can be copied."""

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
        windows = uses_in(item)
        for reference in array_references(item):
            if not reference.problem:
                window = windows.get(id(reference.fields))
                self._unclear += window is None and reference.fields is item.get("features")
                rows = reference.declared_rows
                start, stop = self._with_margin(window) if window else (0, rows)
                row = *self._finder.canonical(reference.address), start, stop, rows, reference.declared_values
                self._db.execute("INSERT INTO uses VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def join(self) -> None:
        """Call it once all items are added."""
        uses = self._db.execute("SELECT * FROM uses ORDER BY type, path, key, start, stop >= row_count DESC")
        with OpenFile() as open_file:
            for source, group in groupby(uses, key=lambda row: Address(*row[:3])):
                self._join_uses(source, (row[3:] for row in group), open_file)

    def span_for(self, source: Address, window: ArrayUse | None) -> Span:
        query = (
            "SELECT start, stop FROM spans WHERE type = ? AND path = ? AND key = ? AND start <= ? ORDER BY start DESC"
        )
        rows = window.rows() if window else range(_TO_THE_END)
        found = self._db.execute(query, (*source, rows.start)).fetchone()
        return span_from(*found) if found and rows.stop <= found[1] else WHOLE

    def is_first_span(self, array: ArrayId) -> bool:
        """Only that one counts its source's size."""
        query = "SELECT is_first FROM spans WHERE type = ? AND path = ? AND key = ? AND start = ?"
        found = self._db.execute(query, (*array.source, array.span.start)).fetchone()
        return found is None or bool(found[0])

    def notes(self) -> Iterator[str]:
        if self._values:
            yield f"Trimming keeps {self._kept_values / self._values:.1%} of the values."
        if self._unclear:
            yield f"{self._unclear:,} cuts keep their features whole: their times are not numbers."
        if self._also_whole:
            yield (
                f"{self._also_whole:,} arrays that cuts use parts of stay whole, since a feature set or an untrimmed "
                "cut refers to them too. Leave such manifests out to trim them."
            )
        if self._uncuttable:
            yield (
                f"{self._uncuttable:,} arrays are one lilcom chunk each, so an exact copy keeps them whole. "
                "--recompress trims them."
            )

    def loses_context(self, window: ArrayUse) -> bool:
        """Whether the audio of the span that is kept would not give the cut's features again."""
        reference = window.reference
        recording = (reference.cut or {}).get("recording")
        if not (reference.is_features and isinstance(recording, dict)):
            return False
        transforms = recording.get("transforms") if type(recording.get("transforms")) is list else None
        is_local = not depends_on_distant_audio(str(reference.fields.get("type")), transforms)
        return not is_local or self._margin_rows(window) < _USUAL_MARGIN_ROWS

    def _margin_rows(self, window: ArrayUse) -> int:
        return _USUAL_MARGIN_ROWS if self._margin is None else math.ceil(round(self._margin / window.row_seconds, 6))

    def _with_margin(self, window: ArrayUse) -> tuple[int, int]:
        rows, margin = window.rows(), self._margin_rows(window)
        return max(0, rows.start - margin), min(rows.stop + margin, _TO_THE_END)

    def _join_uses(self, source: Address, uses: Iterator[tuple[int, int, int, int]], open_file: OpenFile) -> None:
        start, stop, rows, values = next(uses)
        self._values += values
        is_whole = start == 0 and stop >= rows
        step = 1 if is_whole or self._to_the_row else self._chunk_rows(source, open_file)
        if is_whole or step is None or step >= rows:
            self._kept_values += values
            self._uncuttable += not is_whole and step is None
            self._also_whole += is_whole and any(start > 0 or stop < rows for start, stop, rows, _ in uses)
            return

        def widened(start: int, stop: int, rows: int, *_: int) -> tuple[int, int]:
            stop = divide_up(stop, step) * step
            return start - start % step, stop if stop < rows else _TO_THE_END

        joined = _joined(widened(start, stop, rows), (widened(*use) for use in uses))
        for number, (start, stop) in enumerate(joined):
            self._db.execute("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?)", (*source, start, stop, number == 0))
            self._kept_values += values_in(span_from(start, stop), rows, values)

    def _chunk_rows(self, source: Address, open_file: OpenFile) -> int | None:
        form, path, key = self._finder.source_array(source)
        try:
            rows = form.chunk_rows(path, key, open_file)
        except Exception:  # reported when the array is listed or read, unless an earlier copy stands in
            return 1
        return None if rows is None else max(1, rows)


def _joined(first: tuple[int, int], others: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Takes starts and stops, in the order of the starts. Those that overlap or touch become one."""
    start, stop = first
    for next_start, next_stop in others:
        if next_start > stop:
            yield start, stop
            start = next_start
        stop = max(stop, next_stop)
    yield start, stop


def values_in(span: Span, rows: int, values: int) -> int:
    """Of an array that has so many ``rows`` and ``values``."""
    return values if span == WHOLE or not rows else values * len(range(rows)[slice(*span)]) // rows
