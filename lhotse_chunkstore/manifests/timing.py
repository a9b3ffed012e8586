"""Which rows of a stored array a cut loads, by Lhotse's rounding, and how to keep that true of a part of the array."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from .items import Item
from .references import Reference

#: Seconds. It is under a hundredth of a sample, and enough to decide a tie in rounding.
_NUDGE = 1e-7
#: Lhotse lets a cut start this many seconds before its features.
START_TOLERANCE = 1e-3
#: A cut mends a difference of this many frames between what it loads and what its duration calls for.
MOST_FRAMES_MENDED = 1
#: No time or rate in an intact manifest is this large.
_LARGEST_NUMBER = 1e9


class ArrayUse(NamedTuple):
    """One cut's use of features, or of a temporal array."""

    reference: Reference
    #: The cut's, in seconds.
    start: float
    duration: float

    @property
    def row_seconds(self) -> float:
        said = self.reference.description
        if self.reference.is_features:
            return float(round(said["frame_shift"] * said["sampling_rate"]) / said["sampling_rate"])
        return float(said["frame_shift"])

    def loaded_rows(self) -> range:
        """They may run past the end of the array."""
        first = self._first_row(self.reference.description["start"])
        assert first is not None  # or it would not be plain
        return range(first, first + self._rows_in(self.duration))

    def rows(self) -> range:
        """Those to keep. Lhotse refuses a cut that starts before its array, so one more may come first."""
        loaded = self.loaded_rows()
        first_time = self.reference.description["start"] + loaded.start * self.row_seconds
        return range(loaded.start - (loaded.start > 0 and self.start < first_time - _NUDGE / 2), loaded.stop)

    def narrow(self, start: int, count: int, reaches_end: bool) -> None:
        """Says that the array is ``count`` of its rows from ``start``. The cut loads the same ones as before."""
        said, dropped = self.reference.description, start * self.row_seconds
        first = self.loaded_rows().start
        if start:
            on_the_grid = round(said["start"] + dropped, 9)
            at_the_cut = self.start - (first - start) * self.row_seconds
            origins = (on_the_grid, on_the_grid - _NUDGE, on_the_grid + _NUDGE)
            said["start"] = next((each for each in origins if self._first_row(each) == first - start), at_the_cut)
        if self.reference.is_features:
            said["duration"] = round(said["duration"] - dropped if reaches_end else count * self.row_seconds, 9)
            said["num_frames"] = count
        else:
            self.reference.fields["shape"] = [count, *self.reference.fields["shape"][1:]]

    def is_plain(self) -> bool:
        """Whether the manifest says enough, and the cut loads some of the array's rows and nothing else."""
        said, shape = self.reference.description, self.reference.declared_shape
        if not shape or not all(map(_is_number, (self.start, self.duration, said.get("start")))):
            return False
        names = ("frame_shift", "sampling_rate", "duration") if self.reference.is_features else ("frame_shift",)
        if not all(_is_number(said.get(name)) and said[name] > _NUDGE for name in names) or not self.row_seconds:
            return False
        first, count = self._first_row(said["start"]), self._rows_in(self.duration)
        if first is None or first >= shape[0] or count < 1:
            return False
        return self.reference.is_features or (said.get("temporal_dim") == 0 and count <= shape[0])

    def _first_row(self, origin: float) -> int | None:
        """If the array starts at ``origin``. None if the cut starts too far before that."""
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
        return math.floor(round(seconds / self.row_seconds, 8) + 0.5)


def rows_loaded(features: Reference) -> range | None:
    """Returns the frames that the cut of these features loads, or None if the manifest does not say.

    They start below 0 for a cut that starts before its features.
    """
    cut, said = features.cut or {}, features.description
    times = cut.get("start"), cut.get("duration"), said.get("start"), said.get("frame_shift"), said.get("sampling_rate")
    if not all(map(_is_number, times)) or round(said["frame_shift"] * said["sampling_rate"]) < 1:
        return None
    window = ArrayUse(features, cut["start"], cut["duration"])
    first = window._rows_in(window.start - said["start"])
    first = min(first, -1) if window.start < said["start"] - START_TOLERANCE else max(first, 0)
    return range(first, first + window._rows_in(window.duration))


def uses_in(item: Item) -> dict[int, ArrayUse]:
    """By the ``id`` of their references' fields. Any other reference of the item may be loaded whole."""
    windows = list(_candidates(item))
    uses = Counter(id(each.reference.fields) for each in windows)  # YAML can give two tracks one node
    return {
        id(each.reference.fields): each for each in windows if uses[id(each.reference.fields)] == 1 and each.is_plain()
    }


def _candidates(cut: Any) -> Iterator[ArrayUse]:
    if type(cut) is not dict:
        return
    tracks, features, custom = cut.get("tracks"), cut.get("features"), cut.get("custom")
    for track in tracks if type(tracks) is list else ():
        yield from _candidates(track.get("cut") if type(track) is dict else None)
    if "supervisions" not in cut and not str(cut.get("type")).endswith("Cut"):
        return
    times: tuple[Any, Any] = cut.get("start"), cut.get("duration")
    if type(features) is dict:
        yield ArrayUse(Reference(features, features, cut), *times)
    for field in custom.values() if type(custom) is dict else ():
        if type(field) is dict and type(field.get("array")) is dict:
            yield ArrayUse(Reference(field["array"], field), *times)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < _LARGEST_NUMBER
