"""How a track is read from each backend, and the two stages that take many reads at once."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from lhotse.features.io import get_reader
from numpy.typing import DTypeLike

from .. import storage_types
from ..archive.keys import rows_in
from ..archive.staged import StagedRead
from ..backends.base import LilcomFormat, Values
from ..backends.check import Damage
from ..backends.files import OpenFile
from ..backends.formats import BUILT_IN
from ..backends.hdf5 import NumpyHdf5, read_rows
from ..backends.kaldi import Kaldi, location_of
from ..backends.single_files import NumpyFiles
from ..backends.windows import LilcomWindow, decode_windows
from ..codec.layout import Array
from ..errors import ChunkStoreError, FeaturesUnavailableError, forget_traceback
from ..features.arithmetic import is_fused
from ..features.extractors import Extractors
from ..features.lhotse_types import DataCut, Features, fastcopy
from ..features.proof import StoredSample
from ..plugin.lhotse_internals import is_lhotses_own, may_be_off_the_frame_grid, starts_too_early
from ..storage.fetching import Fetching, fetch_together
from ..storage.interfaces import MOST_IN_FLIGHT
from .reading import TrackRead, reason_not_to_read

#: Where a window costs its whole array, one of more values is read by itself, since a batch of them could fill the RAM.
_LARGEST_FETCHED_WHOLE = 1 << 19
#: Enough samples for a usual proof.
_FIRST_SAMPLES = 3


def start_read(track: DataCut, out: Array, extractors: Extractors) -> TrackRead:
    """It touches no file yet. The ``extractors`` are for lilcom whose arithmetic only its audio can show."""
    features = track.features
    if starts_too_early(features, track.start):
        return _TooEarly(track, out)
    if features.storage_type in storage_types.OURS:
        return _ArchiveRead(track, out)
    reader = get_reader(features.storage_type)
    if reader is None:
        return _Unregistered(track, out)
    if not is_lhotses_own(reader):
        return _UsersRead(track, out)
    form = BUILT_IN.get(features.storage_type)
    if isinstance(form, LilcomFormat):
        is_long = form.is_one_stream and _is_large(features)
        return (_LongLilcomRead if is_long else _LilcomRead)(track, out, form, extractors)
    if isinstance(form, NumpyHdf5):
        return _NumpyHdf5Read(track, out)
    if isinstance(form, NumpyFiles):
        return _NumpyFileRead(track, out)
    return _KaldiRead(track, out) if isinstance(form, Kaldi) else _LhotsesRead(track, out)


def fetch(reads: Sequence[TrackRead]) -> None:
    for read, error in zip(reads, fetch_together([read.fetch() for read in reads]), strict=True):
        read.error = error


def decode(reads: Sequence[TrackRead]) -> None:
    """For reads of one width. Lilcom's own streams are long, so it takes those of many arrays to fill the lanes."""
    decode_windows([window for read in reads for window in (read.window, read.witness) if window and window.fits])
    by_array = defaultdict(list)
    for read in reads:
        if isinstance(read, _LongLilcomRead):
            by_array[read.address].append(read)
    for windows in by_array.values():
        _LongLilcomRead.read_together(windows)


def read_samples(extractors: Extractors, recompute_stale: bool, tracks: list[DataCut]) -> Iterator[StoredSample]:
    """The prover's ``ReadSamples``. It fetches enough tracks for a usual proof, and then many at a time."""
    first, count = 0, _FIRST_SAMPLES
    while group := tracks[first : first + count]:
        stored = (track for track in group if reason_not_to_read(track, recompute_stale) is None)
        reads = [start_read(each, np.empty((each.num_frames, each.num_features), "f4"), extractors) for each in stored]
        fetch(reads)
        decode(reads)
        for read in reads:
            try:
                read.finish()
                storage_error = read.storage_error()
            except Exception as error:  # whatever a batch really needs will fail again there, with its own error
                forget_traceback(error)
                continue
            aligned = not may_be_off_the_frame_grid(read.track.features.storage_type)
            yield StoredSample(read.track, read.out, storage_error, aligned)
        first, count = first + count, MOST_IN_FLIGHT


def _is_large(features: Features) -> bool:
    return features.num_frames * features.num_features > _LARGEST_FETCHED_WHOLE


class _TooEarly(TrackRead):
    """The cut starts before its features. It reads nothing, and fails the check in its turn."""

    def __init__(self, track: DataCut, out: Array) -> None:
        super().__init__(track, out)
        self._start = min(self._start, -1)
        self._stop = self._start + len(out)

    def _values(self) -> Array:
        return self.out[:0]


class _Unregistered(TrackRead):
    def _values(self) -> Array:
        raise FeaturesUnavailableError(
            f"Cut {self.track.id!r} has storage_type {self.track.features.storage_type!r}, for which no reader is "
            "registered. Import its module in every worker."
        )


class _ArchiveRead(TrackRead):
    """One array's chunks fill the lanes, so it is decoded in ``finish``, and is still in the cache for its mix."""

    def __init__(self, track: DataCut, out: Array) -> None:
        super().__init__(track, out)
        self._staged = StagedRead(self._path, self._key, self._start, self._stop)

    def fetch(self) -> Fetching:
        return self._staged.fetch()

    def storage_error(self) -> float:
        return self._staged.layout().largest_error

    def _values(self) -> Array:
        values = self._staged.decode(self._allocate)
        self._stored_frames = rows_in(self._key)
        return values

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.out if shape == self.out.shape and dtype == self.out.dtype else np.empty(shape, dtype)

    def _may_be_the_data(self, error: Exception) -> bool:
        return isinstance(error, (ChunkStoreError, Damage))


class _LilcomRead(TrackRead):
    def __init__(self, track: DataCut, out: Array, form: LilcomFormat, extractors: Extractors) -> None:
        super().__init__(track, out)
        self._form, self._extractors = form, extractors

    def fetch(self) -> Fetching:
        streams = yield from self._form.fetch_window(self._path, self._key, self._start, self._stop)
        ask_audio = functools.partial(is_fused, self._extractors, self.track) if self.track.has_recording else None
        self.window = LilcomWindow(self._path, streams, self.out, ask_audio)
        if self.window.wants_a_witness(self._start):
            streams = yield from self._form.fetch_window(self._path, self._key, 0, 1)
            with contextlib.suppress(ValueError):  # damage there is no fault of these rows
                self.witness = LilcomWindow(self._path, streams, np.empty_like(self.out[:0]))

    def _values(self) -> Array:
        assert self.window is not None  # or fetching has failed
        if self.window.headers:
            self._stored_frames = self.window.rows_of_array(self._stored_frames)
        return self.window.result()


class _LongLilcomRead(_LilcomRead):
    """A window of one long stream. The stream is decoded once for all its windows in a batch, and then let go of."""

    #: What ``read_together`` leaves.
    _rows: Array
    _storage_error = 0.0

    @property
    def address(self) -> tuple[str, str]:
        return self._path, self._key

    def fetch(self) -> Fetching:
        yield from ()

    @staticmethod
    def read_together(reads: list["_LongLilcomRead"]) -> None:
        first = min(reads, key=lambda read: read._start)
        frames = min(max(read._stop for read in reads) - first._start, first._stored_frames + 1)
        span = _LilcomRead(first.track, np.empty((frames, *first.out.shape[1:]), "f4"), first._form, first._extractors)
        fetch([span])
        decode([span])
        try:
            if span.error is not None:
                raise span.error
            values = span._values()
        except Exception as error:
            forget_traceback(error)
            for read in reads:
                read.error = error
            return
        for read in reads:
            read._rows = values[read._start - first._start :][: len(read.out)].copy()
            read._stored_frames, read._storage_error = span._stored_frames, span.storage_error()

    def storage_error(self) -> float:
        return self._storage_error

    def _values(self) -> Array:
        return self._rows


class _NumpyHdf5Read(TrackRead):
    def _values(self) -> Array:
        values, self._stored_frames = read_rows(self._path, self._key, self._start, self._stop)
        return values


class _PlainRead(TrackRead):
    """From a backend that gives plain values."""

    def _rows_of(self, array: object) -> Array:
        assert isinstance(array, Values)
        self._stored_frames = array.shape[0] if array.shape else 0
        return array.read_rows(self._start, self._stop)


class _KaldiRead(_PlainRead):
    def _values(self) -> Array:
        return self._rows_of(Kaldi().open(location_of(self._path, self._key), self._key, OpenFile()))


class _NumpyFileRead(_PlainRead):
    """It is safe on any thread, so the whole load is one request."""

    def fetch(self) -> Fetching:
        yield self._load

    def _load(self) -> None:
        rows = self._rows_of(NumpyFiles().open(self._path, self._key, OpenFile()))
        # Either copy frees the rest of the array.
        if rows.shape == self.out.shape and rows.dtype.itemsize <= self.out.itemsize:
            self.out[:] = rows
            self._loaded = self.out
        else:
            self._loaded = rows.copy()

    def _values(self) -> Array:
        return self._loaded


class _LhotsesRead(TrackRead):
    def _values(self) -> Array:
        features = self.track.features
        if self._path != str(features.storage_path):
            features = fastcopy(features, storage_path=self._path)
        return features.load(start=self.track.start, duration=self.track.duration)


class _UsersRead(_LhotsesRead):
    def _may_be_the_data(self, error: Exception) -> bool:
        return isinstance(error, (OSError, EOFError, ImportError, ChunkStoreError, Damage))
