"""Decodes rows of many lilcom arrays together, each in the arithmetic that wrote it (docs/lilcom.md).

Each is first decoded in the arithmetic that its source is known to have, or else in this machine's. That usually
proves itself, since the wrong one would have blown up. The others are decoded again in the other arithmetic. Only a
blow-up counts as evidence: the votes that a migration also takes can be wrong, and here one array is read many times.
"""

import copy
import functools
import logging
import math
from collections.abc import Sequence

import numpy as np

from ..codec.engine import ENGINE, FALLBACK
from ..codec.layout import Array
from ..codec.lilcom_stream import LooseStream, StreamHeader, machine_is_fused
from .arithmetic import would_blow_up
from .base import WindowStreams
from .lilcom_array import ORDINARY_PEAK

#: One reading has blown up if its peak is this many times the other's. Damage can make them differ by less.
_BLOWN_UP = 100
#: A stream of speech with fewer rows may be too short to blow up.
_SHORT_ROWS = 100
#: No features are this large.
_IMPOSSIBLE_PEAK = 1e15

_log = logging.getLogger("lhotse_chunkstore")
#: The source that this process has warned of, if it has.
_guessed_for: list[str] = []


class _Source:
    """A file of arrays, or a folder of them."""

    def __init__(self) -> None:
        #: For each arithmetic that an array has proved, whether it is the fused one.
        self.proofs: set[bool] = set()

    @property
    def is_known(self) -> bool:
        return len(self.proofs) == 1

    @property
    def fused(self) -> bool:
        """The arithmetic for an array that cannot speak for itself."""
        return True in self.proofs if self.is_known else machine_is_fused()


@functools.lru_cache(4096)  # a source that drops out is proved again, which usually costs nothing
def _source_at(path: str) -> _Source:
    return _Source()


class LilcomWindow:
    """Some rows of one array, on their way from its streams to ``out``. An invalid header raises ValueError."""

    def __init__(self, path: str, fetched: WindowStreams, out: Array) -> None:
        self.path, self.source = path, _source_at(path)
        self._streams, self._skipped = fetched
        self.headers = [StreamHeader(*ENGINE.kernel.stream_header(stream)) for stream in self._streams]
        self._wanted = len(out)
        rows = min(len(out), max(0, sum(header.shape[0] for header in self.headers) - self._skipped))
        #: Whether the streams have rows of the shape that ``out`` has. Only then can it go to ``decode_windows``.
        self.fits = all(header.shape[1:] == out.shape[1:] for header in self.headers)
        #: ``out``, or a shorter array if the streams end first.
        self.values = out if rows == len(out) else np.empty((rows, *out.shape[1:]), np.float32)
        self.fused = self.source.fused
        #: The largest magnitude in the streams, with infinity for NaN.
        self.peak = 0.0
        self.is_valid = True

    def wants_a_witness(self, start: int) -> bool:
        """Whether its rows, from ``start`` in the array, lie in a last stream too short to show its arithmetic."""
        is_short = sum(header.shape[0] for header in self.headers) < _SHORT_ROWS
        return is_short and start > self._skipped and bool(self.headers) and not self.source.is_known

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

    def adopt(self, other: "LilcomWindow") -> None:
        self.values[:] = other.values
        self.fused, self.peak = other.fused, other.peak


def decode_windows(windows: Sequence[LilcomWindow]) -> None:
    """Fills in each one's ``values``, ``peak`` and ``is_valid``. They have one width."""
    _decode(windows)
    # Each step takes all the windows before the next begins, so a short array learns from any long one beside it.
    unproven = [window for window in windows if window.is_valid and not _proves_itself(window)]
    pairs = [(window, window.in_other_arithmetic()) for window in unproven if _needs_a_second_reading(window)]
    _decode([other for _, other in pairs])
    for window, other in [pair for pair in pairs if not _settle_by_peaks(*pair)]:
        if not window.source.is_known and _differ_by_over_a_tick(window, other):
            _warn_of_a_guess(window.path)
        if window.fused != window.source.fused:
            window.adopt(other)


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


def _arithmetic_matters(header: StreamHeader) -> bool:
    """The two differ in how they round a product, and one with a coefficient of 1, as for silence, is exact."""
    return not header.stable and abs(header.coefficients[0]) != 256


def _proves_itself(window: LilcomWindow) -> bool:
    proven = window.peak < ORDINARY_PEAK and any(map(would_blow_up, filter(_arithmetic_matters, window.headers)))
    if proven:
        window.source.proofs.add(window.fused)
    return proven


def _needs_a_second_reading(window: LilcomWindow) -> bool:
    if not any(map(_arithmetic_matters, window.headers)):
        return False
    if ENGINE.kernel_name == FALLBACK:  # which is too slow in the other arithmetic to try it on a mere doubt
        return window.peak > _IMPOSSIBLE_PEAK
    return window.peak >= ORDINARY_PEAK or not window.source.is_known or window.fused != window.source.fused


def _settle_by_peaks(window: LilcomWindow, other: LilcomWindow) -> bool:
    smaller, larger = (window, other) if window.peak <= other.peak else (other, window)
    if larger.peak <= _BLOWN_UP * smaller.peak:
        return False
    if smaller.peak < ORDINARY_PEAK:  # and so it is not damaged
        window.source.proofs.add(smaller.fused)
    if smaller is other:
        window.adopt(other)
    return True


def _differ_by_over_a_tick(window: LilcomWindow, other: LilcomWindow) -> bool:
    """Damage blows up both readings, and is reported as damage."""
    if min(window.peak, other.peak) >= ORDINARY_PEAK:
        return False
    return bool(np.abs(window.values - other.values).max(initial=0) > 2.0 ** window.headers[0].tick_power)


def _warn_of_a_guess(path: str) -> None:
    if not _guessed_for:
        _guessed_for.append(path)
        _log.warning(
            "%s: its arrays so far do not show whether x86 or ARM wrote them, so they are read as Lhotse reads them "
            "here. That is right if this kind of processor wrote them. If not, migrate them, which looks at more "
            "arrays. Other files may be alike: this is said once.",
            path,
        )
