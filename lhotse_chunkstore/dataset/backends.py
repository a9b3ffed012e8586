"""How a track is read from each backend, and the two stages that take many reads at once."""

import contextlib
from collections.abc import Sequence

import numpy as np
from lhotse.features.io import get_reader
from numpy.typing import DTypeLike

from .. import storage_types
from ..archive.staged import StagedRead
from ..backend.lhotse_internals import is_lhotses_own, starts_too_early
from ..codec.layout import Array
from ..errors import ChunkStoreError, FeaturesUnavailableError
from ..foreign.base import LilcomFormat
from ..foreign.formats import BUILT_IN
from ..foreign.hdf5 import NumpyHdf5, read_rows
from ..foreign.single_files import NumpyFiles
from ..foreign.windows import LilcomWindow, decode_windows
from ..storage.fetching import Fetching, fetch_together
from .lhotse_types import DataCut, Features, fastcopy
from .outcomes import Cause
from .reading import FailedRead, TrackRead, cause_of

#: Where a window costs its whole array, one of more values is read by itself, since a batch of them could fill the RAM.
_LARGEST_FETCHED_WHOLE = 1 << 19


def start_read(track: DataCut, out: Array) -> TrackRead:
    """It touches no file yet."""
    features = track.features
    if starts_too_early(features, track.start):
        detail = f"the cut starts at {track.start} s, and its features at {features.start} s"
        return _Refused(track, out, FailedRead(Cause.MISMATCHED, detail))
    if features.storage_type in storage_types.OURS:
        return _ArchiveRead(track, out)
    reader = get_reader(features.storage_type)
    if reader is None:
        detail = (
            f"Cut {track.id!r} has storage_type {features.storage_type!r}, for which no reader is registered. "
            "Import its module in every worker."
        )
        return _Refused(track, out, FeaturesUnavailableError(detail))
    if not is_lhotses_own(reader):
        return _UsersRead(track, out)
    form = BUILT_IN.get(features.storage_type)
    if isinstance(form, LilcomFormat):
        is_long = form.is_one_stream and _is_large(features)
        return _LongLilcomRead(track, out, form) if is_long else _LilcomRead(track, out, form)
    if isinstance(form, NumpyHdf5):
        return _NumpyHdf5Read(track, out)
    if isinstance(form, NumpyFiles) and not _is_large(features):
        return _NumpyFileRead(track, out)
    return _LhotsesRead(track, out)


def fetch(reads: Sequence[TrackRead]) -> None:
    for read, error in zip(reads, fetch_together([read.fetch() for read in reads]), strict=True):
        read.error = error


def decode(reads: Sequence[TrackRead]) -> None:
    """For reads of one width. Lilcom's own streams are long, so it takes those of many arrays to fill the lanes."""
    decode_windows([window for read in reads for window in (read.window, read.witness) if window and window.fits])


def _is_large(features: Features) -> bool:
    return features.num_frames * features.num_features > _LARGEST_FETCHED_WHOLE


class _Refused(TrackRead):
    """It fails in its turn, as any other read does."""

    def __init__(self, track: DataCut, out: Array, refusal: Exception) -> None:
        super().__init__(track, out)
        self._refusal = refusal

    def _values(self) -> Array:
        raise self._refusal

    def _failure_for(self, error: Exception) -> None:
        return None


class _ArchiveRead(TrackRead):
    """One array's chunks fill the lanes, so it is decoded in ``finish``, and is still in the cache for its mix."""

    def __init__(self, track: DataCut, out: Array) -> None:
        super().__init__(track, out)
        self._staged = StagedRead(self._path, self._key, self._start, self._stop)

    def fetch(self) -> Fetching:
        return self._staged.fetch()

    def storage_error(self) -> float:
        layout = self._staged.layout()
        return 2.0**layout.tick_power / 2 if layout.codec.lossy else 0.0

    def _values(self) -> Array:
        return self._staged.decode(self._allocate)

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.out if shape == self.out.shape and dtype == self.out.dtype else np.empty(shape, dtype)

    def _failure_for(self, error: Exception) -> FailedRead | None:
        return FailedRead(cause_of(error), str(error), type(error)) if isinstance(error, ChunkStoreError) else None


class _LilcomRead(TrackRead):
    def __init__(self, track: DataCut, out: Array, form: LilcomFormat) -> None:
        super().__init__(track, out)
        self._form = form

    def fetch(self) -> Fetching:
        streams = yield from self._form.fetch_window(self._path, self._key, self._start, self._stop)
        self.window = LilcomWindow(self._path, streams, self.out)
        if self.window.wants_a_witness(self._start):
            streams = yield from self._form.fetch_window(self._path, self._key, 0, 1)
            with contextlib.suppress(ValueError):  # damage there is no fault of these rows
                self.witness = LilcomWindow(self._path, streams, np.empty_like(self.out[:0]))

    def _values(self) -> Array:
        assert self.window is not None  # or fetching has failed
        return self.window.result()


class _LongLilcomRead(_LilcomRead):
    """Goes through all the stages by itself, in its turn, and then lets go of its stream."""

    def fetch(self) -> Fetching:
        yield from ()

    def finish(self) -> None:
        alone = _LilcomRead(self.track, self.out, self._form)
        fetch([alone])
        decode([alone])
        alone.finish()


class _NumpyHdf5Read(TrackRead):
    def _values(self) -> Array:
        return read_rows(self._path, self._key, self._start, self._stop)


class _LhotsesRead(TrackRead):
    def _values(self) -> Array:
        features = self.track.features
        if self._path != str(features.storage_path):
            features = fastcopy(features, storage_path=self._path)
        return features.load(start=self.track.start, duration=self.track.duration)


class _NumpyFileRead(_LhotsesRead):
    """Lhotse's reader for these is safe on any thread, so the whole load is one request."""

    def fetch(self) -> Fetching:
        yield self._load

    def _load(self) -> None:
        self._loaded = super()._values()
        if self._loaded.shape == self.out.shape:  # which frees the rest of the array
            self.out[:] = self._loaded
            self._loaded = self.out

    def _values(self) -> Array:
        return self._loaded


class _UsersRead(_LhotsesRead):
    def _failure_for(self, error: Exception) -> FailedRead | None:
        failure = super()._failure_for(error) if isinstance(error, (OSError, EOFError, ChunkStoreError)) else None
        if failure is not None and isinstance(error, ChunkStoreError):
            failure.strict_class = type(error)
        return failure
