"""Decodes rows of many lilcom arrays together, each in the arithmetic that wrote it (docs/lilcom.md).

Each is first decoded in the arithmetic that its source is known to have, or else in this machine's. That usually
proves itself, since the wrong one would have blown up. The others are decoded again in the other arithmetic.
"""

import copy
import functools
import logging
import math
from collections.abc import Sequence

import numpy as np

from ..codec.engine import ENGINE, FALLBACK
from ..codec.layout import Array
from ..codec.lilcom_stream import LooseStream, StreamHeader
from .arithmetic import Tally, examine, would_blow_up
from .base import LilcomFormat, WindowStreams
from .files import OpenFile
from .lilcom_array import ORDINARY_PEAK, LilcomArray

_log = logging.getLogger("lhotse_chunkstore")


@functools.lru_cache(4096)  # a source that drops out is judged again, which usually costs nothing
def _tally_of(path: str) -> Tally:
    return Tally()


class LilcomWindow:
    """Some rows of one array, on their way from its streams to ``out``. Invalid streams raise ValueError."""

    def __init__(self, form: LilcomFormat, path: str, key: str, fetched: WindowStreams, out: Array) -> None:
        self._form, self.path, self._key = form, path, key
        self._streams, self._skipped = fetched
        self.tally = _tally_of(path)
        self.headers = [StreamHeader(*ENGINE.kernel.stream_header(stream)) for stream in self._streams]
        self._wanted = len(out)
        rows = min(len(out), max(0, sum(header.shape[0] for header in self.headers) - self._skipped))
        #: Whether the streams have rows of the shape that ``out`` has. Only then can it go to ``decode_windows``.
        self.fits = all(header.shape[1:] == out.shape[1:] for header in self.headers)
        #: ``out``, or a shorter array if the streams end first.
        self.values = out if rows == len(out) else np.empty((rows, *out.shape[1:]), np.float32)
        self.fused = self.tally.fused
        #: The largest magnitude in the streams, with infinity for NaN.
        self.peak = 0.0
        self.is_valid = True

    def result(self) -> Array:
        if not self.fits:  # the rows are of no use, but their shape says what is wrong
            import lilcom

            values = np.concatenate([lilcom.decompress(bytes(stream)) for stream in self._streams])
            return values[self._skipped :][: self._wanted]
        if not self.is_valid:
            raise ValueError("a lilcom stream of the array is invalid")
        return self.values

    def loose_streams(self) -> list[LooseStream]:
        streams, first = [], -self._skipped  # where in `values` a stream's first row would be
        for data, header in zip(self._streams, self.headers, strict=True):
            rows = header.shape[0]
            start = min(max(-first, 0), rows)
            stop = min(max(len(self.values) - first, start), rows)
            streams.append(LooseStream(data, rows, start, stop, self.values[first + start : first + stop]))
            first += rows
        return streams

    def in_other_arithmetic(self) -> "LilcomWindow":
        other = copy.copy(self)
        other.fused, other.values, other.peak = not self.fused, np.empty_like(self.values), 0.0
        return other

    def vote(self) -> float:
        """That of the array's start, which it reads again."""
        try:
            with OpenFile() as open_file:
                return examine(LilcomArray(self._form.open(self.path, self._key, open_file)))[0]
        except Exception:  # the window itself was read, so this only leaves it without a vote
            return 0.0


def decode_windows(windows: Sequence[LilcomWindow]) -> None:
    """Fills in each one's ``values``, ``peak`` and ``is_valid``. They have one width."""
    _decode(windows)
    unproven = [window for window in windows if window.is_valid and not _proves_itself(window)]
    pairs = [(window, window.in_other_arithmetic()) for window in unproven if _needs_a_second_reading(window)]
    _decode([other for _, other in pairs])
    undecided = [pair for pair in pairs if not _settle_by_peak(*pair)]
    undecided = [pair for pair in undecided if not _settle_by_vote(*pair)]
    for window, other in undecided:
        if not window.tally.convinced and _ticks_between(window, other) > 1:
            _warn_of_a_guess(window.path)
        _choose(window, other, window.tally.fused)


def _decode(windows: Sequence[LilcomWindow]) -> None:
    for fused in (False, True):
        jobs = [(window, stream) for window in windows if window.fused == fused for stream in window.loose_streams()]
        if not jobs:
            continue
        peaks = ENGINE.kernel.decode_streams([stream for _, stream in jobs], windows[0].values.shape[1], fused)
        for (window, _), peak in zip(jobs, peaks, strict=True):
            if peak is None:
                window.is_valid = False
            else:
                window.peak = max(window.peak, math.inf if math.isnan(peak) else peak)


def _proves_itself(window: LilcomWindow) -> bool:
    proven = window.peak < ORDINARY_PEAK and any(map(would_blow_up, window.headers))
    if proven:
        window.tally.hear_proof(window.fused)
    return proven


def _needs_a_second_reading(window: LilcomWindow) -> bool:
    if all(header.stable for header in window.headers):
        return False
    if window.peak >= ORDINARY_PEAK:
        return True
    if window.tally.convinced:
        return window.fused != window.tally.fused
    return ENGINE.kernel_name != FALLBACK  # which is too slow in the other arithmetic to try it on a mere doubt


def _settle_by_peak(window: LilcomWindow, other: LilcomWindow) -> bool:
    smaller, larger = (window, other) if window.peak <= other.peak else (other, window)
    if larger.peak <= max(ORDINARY_PEAK, 2 * smaller.peak):
        return False
    if smaller.peak < ORDINARY_PEAK:
        window.tally.hear_proof(smaller.fused)
    _choose(window, other, smaller.fused)
    return True


def _settle_by_vote(window: LilcomWindow, other: LilcomWindow) -> bool:
    """A vote that does not settle it still counts for the source."""
    if window.tally.convinced or _ticks_between(window, other) <= 1 / 4:
        return False
    vote = window.vote()
    window.tally.hear(vote)
    if math.isinf(vote):
        _choose(window, other, vote > 0)
    return math.isinf(vote)


def _ticks_between(window: LilcomWindow, other: LilcomWindow) -> float:
    """The largest difference between two readings. Damage blows both up, and then says nothing."""
    if math.isinf(window.peak):
        return 0.0
    return float(np.abs(window.values - other.values).max(initial=0)) / 2.0 ** window.headers[0].tick_power


def _choose(window: LilcomWindow, other: LilcomWindow, fused: bool) -> None:
    if window.fused != fused:
        window.values[:] = other.values
        window.fused, window.peak = fused, other.peak


@functools.lru_cache(256)  # once for each source
def _warn_of_a_guess(path: str) -> None:
    _log.warning(
        "%s: its arrays so far are too short to show whether x86 or ARM wrote them, so they are read as this "
        "machine's, which is what Lhotse does. If they come from the other kind, migrate them there.",
        path,
    )
