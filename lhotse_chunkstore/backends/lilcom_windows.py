"""Decodes rows of many lilcom arrays together, each in the arithmetic that wrote it (docs/internals/lilcom.md).

Each is first decoded in the arithmetic that its file is known to have, or else in this machine's. That usually
proves itself, since the wrong one would have blown up. The others are decoded again in the other arithmetic. Only a
blow-up or the audio counts as evidence: the votes that a migration also takes can be wrong.
"""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..codec.chunks import Bytes
from ..codec.engine import ENGINE, NUMPY_KERNEL
from ..codec.layout import Array
from ..codec.lilcom_stream import LooseStream, StreamHeader, machine_is_fused
from ..redaction import LOG
from .arrays import Arithmetic
from .lilcom_arithmetic import MOST_AUDIO_TRIES, TICKS_THAT_MATTER, AskAudio, Readings, would_blow_up
from .lilcom_array import ORDINARY_PEAK, LilcomArray, LilcomStreams

#: How many times the other's peak a reading's must be, to have blown up. Damage can make them differ by less.
_BLOWN_UP = 100
#: The rows under which a stream of speech may be too short to blow up.
_SHORT_ROWS = 100
#: A magnitude that no features have.
_IMPOSSIBLE_PEAK = 1e15

#: The file that this process has warned of, if it has.
_guessed_for: list[str] = []


class WindowStreams(NamedTuple):
    """The streams that hold a window of an array."""

    streams: Sequence[Bytes]
    #: The rows of the first stream that come before the window.
    skipped: int
    #: The rows of the array before the first stream, and the streams after the last.
    rows_before: int = 0
    streams_after: int = 0


class _FileEvidence:
    """What this process knows of the arithmetic of a file of arrays, or of a folder of them."""

    def __init__(self) -> None:
        #: For each arithmetic that an array has proved, whether it is the fused one.
        self.proofs: set[bool] = set()
        self.audio_tries = 0

    @property
    def is_known(self) -> bool:
        return len(self.proofs) == 1

    @property
    def fused(self) -> bool:
        """The arithmetic for an array that cannot speak for itself."""
        return True in self.proofs if self.is_known else machine_is_fused()


@functools.lru_cache(4096)  # a file that drops out is proved again, which usually costs nothing
def _evidence_on(path: str) -> _FileEvidence:
    return _FileEvidence()


class LilcomWindow:
    """Some rows of one array, on their way from its streams to ``out``. An invalid header raises ValueError."""

    def __init__(self, path: str, fetched: WindowStreams, out: Array, ask_audio: AskAudio | None = None) -> None:
        self.ask_audio = ask_audio
        self.path, self.evidence = path, _evidence_on(path)
        self._streams, self._skipped, self._rows_before, self._streams_after = fetched
        self.first_row = self._rows_before + self._skipped
        self.headers = [StreamHeader(*ENGINE.kernel.stream_header(stream)) for stream in self._streams]
        self._wanted = len(out)
        rows = min(len(out), max(0, sum(header.shape[0] for header in self.headers) - self._skipped))
        #: Whether the streams have rows of the shape that ``out`` has. Only then can it go to ``decode_windows``.
        self.fits = all(header.shape[1:] == out.shape[1:] for header in self.headers)
        #: ``out``, or a shorter array if the streams end first.
        self.values = out if rows == len(out) else np.empty((rows, *out.shape[1:]), np.float32)
        self.fused = self.evidence.fused
        #: The largest magnitude in the streams, with infinity for NaN.
        self.peak = 0.0
        self.is_valid = True

    def wants_a_witness(self, start: int) -> bool:
        """Returns whether its rows, from ``start`` on, lie in a last stream too short to show its arithmetic."""
        is_short = sum(header.shape[0] for header in self.headers) < _SHORT_ROWS
        return is_short and start > self._skipped and bool(self.headers) and not self.evidence.is_known

    def rows_of_array(self, declared: int) -> int:
        """Returns the rows of the whole array. Where its last stream was not fetched, the nearest to ``declared``."""
        rows = self._rows_before + sum(header.shape[0] for header in self.headers)
        if not self._streams_after:
            return rows
        step = self.headers[0].shape[0]
        return min(max(declared, rows + (self._streams_after - 1) * step + 1), rows + self._streams_after * step)

    def result(self) -> Array:
        """Returns the decoded rows. Raises ValueError if a stream is invalid, or its values have blown up."""
        if not self.fits:  # the rows are of no use, but their shape says what is wrong
            import lilcom

            values = np.concatenate([lilcom.decompress(bytes(stream)) for stream in self._streams])
            return values[self._skipped :][: self._wanted]
        if not self.is_valid:
            raise ValueError("a lilcom stream of the array is invalid")
        if self.peak > ORDINARY_PEAK:  # a copy's test of whether they have blown up
            array = LilcomArray(LilcomStreams(list(map(bytes, self._streams))))
            array.use(Arithmetic(self.fused), trusted=False)
            for _ in array.slabs(range(len(self._streams))):
                pass
        return self.values

    def loose_streams(self) -> list[LooseStream]:
        """Returns its streams as a kernel takes them, each with its part of ``values``."""
        streams, first = [], -self._skipped  # where in `values` a stream's first row would be
        for data, header in zip(self._streams, self.headers, strict=True):
            rows = header.shape[0]
            start = min(max(-first, 0), rows)
            stop = min(max(len(self.values) - first, start), rows)
            streams.append(LooseStream(data, rows, start, stop, self.values[first + start : first + stop]))
            first += rows
        return streams

    def in_other_arithmetic(self) -> "LilcomWindow":
        """Returns a copy that is still to be decoded, in the other arithmetic, into an array of its own."""
        other = copy.copy(self)
        other.fused, other.values, other.peak = not self.fused, np.empty_like(self.values), 0.0
        return other

    def adopt(self, other: "LilcomWindow") -> None:
        """Takes over the reading of such a copy."""
        self.values[:] = other.values
        self.fused, self.peak = other.fused, other.peak


def decode_windows(windows: Sequence[LilcomWindow]) -> None:
    """Fills in each one's ``values``, ``peak`` and ``is_valid``."""
    _decode(windows)
    # Each step takes all the windows before the next begins, so a short array learns from any long one beside it.
    unproven = [window for window in windows if window.is_valid and not _proves_itself(window)]
    pairs = [(window, window.in_other_arithmetic()) for window in unproven if _needs_a_second_reading(window)]
    _decode([other for _, other in pairs])
    doubtful = [pair for pair in pairs if not _settle_by_peaks(*pair)]
    for window, other in doubtful:
        if not window.evidence.proofs and _ticks_apart(window, other) > TICKS_THAT_MATTER:
            _ask_audio(window, other)
    for window, other in doubtful:
        if not window.evidence.is_known and _ticks_apart(window, other) > 1:
            _warn_of_a_guess(window.path)
        if window.fused != window.evidence.fused:
            window.adopt(other)


def _decode(windows: Sequence[LilcomWindow]) -> None:
    groups: dict[tuple[int, bool], list[tuple[LilcomWindow, LooseStream]]] = defaultdict(list)
    for window in windows:
        for stream in window.loose_streams():
            groups[math.prod(window.values.shape[1:]), window.fused].append((window, stream))
    for (cols, fused), jobs in groups.items():
        peaks = ENGINE.kernel.decode_streams([stream for _, stream in jobs], cols, fused)
        for (window, _), peak in zip(jobs, peaks, strict=True):
            if peak is None:
                window.is_valid = False
            else:
                window.peak = max(window.peak, math.inf if math.isnan(peak) else peak)


def _arithmetic_matters(header: StreamHeader) -> bool:
    """Returns whether the two can read a stream differently. With a coefficient of 1, as for silence, they cannot."""
    return not header.stable and abs(header.coefficients[0]) != 256


def _proves_itself(window: LilcomWindow) -> bool:
    proven = window.peak < ORDINARY_PEAK and any(map(would_blow_up, filter(_arithmetic_matters, window.headers)))
    if proven:
        window.evidence.proofs.add(window.fused)
    return proven


def _needs_a_second_reading(window: LilcomWindow) -> bool:
    if not any(map(_arithmetic_matters, window.headers)):
        return False
    if ENGINE.kernel_name == NUMPY_KERNEL:  # which is too slow in the other arithmetic to try it on a mere doubt
        return window.peak > _IMPOSSIBLE_PEAK
    return window.peak >= ORDINARY_PEAK or not window.evidence.is_known or window.fused != window.evidence.fused


def _settle_by_peaks(window: LilcomWindow, other: LilcomWindow) -> bool:
    """Gives the window the smaller reading if the larger has blown up, and returns whether it has."""
    smaller, larger = (window, other) if window.peak <= other.peak else (other, window)
    if larger.peak <= _BLOWN_UP * smaller.peak:
        return False
    if smaller.peak < ORDINARY_PEAK:  # and so it is not damaged
        window.evidence.proofs.add(smaller.fused)
    if smaller is other:
        window.adopt(other)
    return True


def _ticks_apart(window: LilcomWindow, other: LilcomWindow) -> float:
    """Returns how far apart two readings are. It is 0 if both have blown up, which is reported as damage."""
    if min(window.peak, other.peak) >= ORDINARY_PEAK:
        return 0
    return float(np.abs(window.values - other.values).max(initial=0) / 2.0 ** window.headers[0].tick_power)


def _ask_audio(window: LilcomWindow, other: LilcomWindow) -> None:
    evidence = window.evidence
    if window.ask_audio and evidence.audio_tries < MOST_AUDIO_TRIES:
        evidence.audio_tries += 1
        plain, fused = (other, window) if window.fused else (window, other)
        tick = 2.0 ** window.headers[0].tick_power
        if (is_fused := window.ask_audio(Readings(window.first_row, plain.values, fused.values, tick))) is not None:
            evidence.proofs.add(is_fused)


def _warn_of_a_guess(path: str) -> None:
    if not _guessed_for:
        _guessed_for.append(path)
        LOG.warning(
            "%s: neither its values nor its audio show whether x86 or ARM wrote it, so it is read as Lhotse reads it "
            "here. That is right if this kind of processor wrote it. If not, migrate it with --arithmetic. "
            "Other files may be alike: this is said once.",
            path,
        )
