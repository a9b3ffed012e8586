"""The rows of a stored array that a cut loads, by Lhotse's rounding, and how to keep them when the array is trimmed."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .items import Item
from .references import Reference

#: The most seconds by which Lhotse lets a cut start before its features.
START_TOLERANCE = 1e-3
#: The largest difference that a cut mends between the frames that it loads and those that its duration calls for.
MOST_FRAMES_MENDED = 1
#: The seconds by which a start is moved to decide a tie in rounding. It is under a hundredth of a sample.
_NUDGE = 1e-7
#: A number that no time or rate in an intact manifest reaches.
_LARGEST_NUMBER = 1e9


class ArrayUse(NamedTuple):
    """One cut's use of features, or of a temporal array."""

    reference: Reference
    #: The start and the duration of the cut, in seconds.
    start: float
    duration: float

    @property
    def row_seconds(self) -> float:
        """The seconds from one row to the next. For features that is a whole number of samples."""
        said = self.reference.description
        if self.reference.is_features:
            return float(round(said["frame_shift"] * said["sampling_rate"]) / said["sampling_rate"])
        return float(said["frame_shift"])

    def loaded_rows(self) -> range:
        """Returns the rows that the cut loads. They may run past the end of the array."""
        first = self._first_row(self.reference.description["start"])
        assert first is not None  # or it could not be loaded
        return range(first, first + self._rows_in(self.duration))

    def rows(self) -> range:
        """Returns the rows that a trimmed array must keep for the cut.

        Lhotse refuses a cut that starts before its array, so one more may come before those that are loaded.
        """
        loaded = self.loaded_rows()
        first_time = self.reference.description["start"] + loaded.start * self.row_seconds
        if loaded.start > 0 and self.start < first_time - _NUDGE / 2:
            return range(loaded.start - 1, loaded.stop)
        return loaded

    def narrow(self, start: int, count: int, reaches_end: bool) -> None:
        """Makes the item say that the array is now ``count`` of its rows from ``start``.

        The cut loads the same rows as before.
        """
        said = self.reference.description
        dropped = start * self.row_seconds
        first = self.loaded_rows().start
        if start:
            on_the_grid = round(said["start"] + dropped, 9)
            at_the_cut = self.start - (first - start) * self.row_seconds
            origins = (on_the_grid, on_the_grid - _NUDGE, on_the_grid + _NUDGE)
            fitting = (origin for origin in origins if self._first_row(origin) == first - start)
            said["start"] = next(fitting, at_the_cut)
        if self.reference.is_features:
            duration = said["duration"] - dropped if reaches_end else count * self.row_seconds
            said["duration"] = round(duration, 9)
            said["num_frames"] = count
        else:
            shape = list(self.reference.fields["shape"])
            shape[self.reference.time_axis or 0] = count
            self.reference.fields["shape"] = shape

    def _is_plain(self) -> bool:
        """Returns whether the manifest says enough, and the cut loads some of the array's rows and nothing else."""
        if not self._can_be_loaded():
            return False
        loaded, rows = self.loaded_rows(), self.reference.declared_rows
        return loaded.start < rows and len(loaded) > 0 and (self.reference.is_features or len(loaded) <= rows)

    def _can_be_loaded(self) -> bool:
        """Returns whether the manifest says enough for ``loaded_rows``, and the cut does not start too early."""
        said, shape = self.reference.description, self.reference.declared_shape
        if not shape or not all(map(_is_number, (self.start, self.duration, said.get("start")))):
            return False
        names = ("frame_shift", "sampling_rate", "duration") if self.reference.is_features else ("frame_shift",)
        if not all(_is_number(said.get(name)) and said[name] > _NUDGE for name in names) or not self.row_seconds:
            return False
        return self.reference.time_axis is not None and self._first_row(said["start"]) is not None

    def _first_row(self, origin: float) -> int | None:
        """Returns the cut's first row in an array that starts at ``origin``, or None if it starts too far before."""
        if math.isclose(self.start, origin):
            return 0
        if self.start < origin - (START_TOLERANCE if self.reference.is_features else 0):
            return None
        first = self._rows_in(self.start - origin)
        return first if first >= 0 else None

    def _rows_in(self, seconds: float) -> int:
        said = self.reference.description
        if self.reference.is_features:
            hop = round(said["frame_shift"] * said["sampling_rate"])
            return int((round(seconds * said["sampling_rate"]) + hop // 2) // hop)
        return frames_in(seconds, self.row_seconds)


def frames_in(seconds: float, frame_shift: float) -> int:
    """Returns the frames of a temporal array in so many seconds. Features have another rounding."""
    return math.floor(round(seconds / frame_shift, 8) + 0.5)


def uses_in(item: Item) -> dict[int, ArrayUse]:
    """Returns the uses of an item's arrays whose rows are known, by the ``id`` of their references' fields.

    Any other reference of the item may be loaded whole.
    """
    by_reference: dict[int, list[ArrayUse]] = {}
    for use in _candidates(item):
        by_reference.setdefault(id(use.reference.fields), []).append(use)  # YAML can give two tracks one node
    return {key: uses[0] for key, uses in by_reference.items() if len(uses) == 1 and uses[0]._is_plain()}


def every_use_of(reference: Reference, item: Item) -> list[ArrayUse]:
    """Returns the ways in which Lhotse can load one of an item's references, for a cut or for a supervision."""
    uses = _candidates(item, of_supervisions=True)
    return [use for use in uses if use.reference.fields is reference.fields and use._can_be_loaded()]


def rows_loaded(features: Reference) -> range | None:
    """Returns the frames that the cut of these features loads, or None if the manifest does not say.

    They start below 0 for a cut that starts before its features.
    """
    cut, said = features.cut or {}, features.description
    times = cut.get("start"), cut.get("duration"), said.get("start"), said.get("frame_shift"), said.get("sampling_rate")
    if not all(map(_is_number, times)) or round(said["frame_shift"] * said["sampling_rate"]) < 1:
        return None
    use = ArrayUse(features, cut["start"], cut["duration"])
    first = use._rows_in(use.start - said["start"])
    starts_too_early = use.start < said["start"] - START_TOLERANCE
    first = min(first, -1) if starts_too_early else max(first, 0)
    return range(first, first + use._rows_in(use.duration))


def _candidates(cut: Any, of_supervisions: bool = False) -> Iterator[ArrayUse]:
    """Yields a use for the features and each temporal array of a cut and its tracks, whatever their state."""
    if type(cut) is not dict:
        return
    tracks, features, supervisions = cut.get("tracks"), cut.get("features"), cut.get("supervisions")
    if type(tracks) is list:
        for track in tracks:
            if type(track) is dict:
                yield from _candidates(track.get("cut"), of_supervisions)
    if "supervisions" not in cut and not str(cut.get("type")).endswith("Cut"):
        if of_supervisions:
            yield from _custom_uses(cut)
        return
    times: tuple[Any, Any] = cut.get("start"), cut.get("duration")
    if type(features) is dict:
        yield ArrayUse(Reference(features, features, cut), *times)
    yield from _custom_uses(cut)
    if of_supervisions and type(supervisions) is list:
        for supervision in supervisions:
            yield from _candidates(supervision, of_supervisions)


def _custom_uses(owner: Item) -> Iterator[ArrayUse]:
    """Yields a use for each temporal array in the custom fields of a cut or a supervision."""
    custom = owner.get("custom")
    times: tuple[Any, Any] = owner.get("start"), owner.get("duration")
    if type(custom) is dict:
        for field in custom.values():
            if type(field) is dict and type(field.get("array")) is dict:
                yield ArrayUse(Reference(field["array"], field), *times)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < _LARGEST_NUMBER
