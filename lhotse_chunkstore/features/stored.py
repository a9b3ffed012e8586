"""What every read of a track's stored features does: fill a given array, or say why it cannot.

How a track is read from each backend, and the two stages that take many reads at once.

Tells features that Lhotse kept through a transform from those that ``extract`` computed after it.

A manifest says the same of both. So ``extract`` marks the second kind, at the start of their record's name.

Tells from a cut's audio which of lilcom's two arithmetics wrote its features (docs/lilcom.md).
"""

import contextlib
import copy
import enum
import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from lhotse.augmentation import AudioTransform
from lhotse.cut.set import deserialize_cut
from lhotse.features.io import get_reader
from numpy.typing import DTypeLike

from .. import storage_types
from ..archive.contents import record_at
from ..archive.format import rows_in
from ..archive.reader import StagedRead
from ..backends.arithmetic import TICKS_THAT_MATTER, Readings
from ..backends.base import LilcomFormat, Values
from ..backends.check import Contents, Declared, check
from ..backends.files import OpenFile
from ..backends.formats import BUILT_IN
from ..backends.hdf5 import NumpyHdf5, read_rows
from ..backends.kaldi import Kaldi, location_of
from ..backends.single_files import NumpyFiles
from ..backends.windows import LilcomWindow, decode_windows
from ..codec.layout import Array
from ..codec.precision import largest_magnitude
from ..errors import ChunkStoreError, FeaturesUnavailableError, forget_traceback
from ..failures import Damage, Failure, Problem, failure_of
from ..manifests.items import Item, digest
from ..plugin.lhotse_internals import (
    SHAR_PLACEHOLDER,
    copy_frames,
    first_frame,
    is_lhotses_own,
    leaves_features_stale,
    may_be_off_the_frame_grid,
    starts_too_early,
)
from ..redaction import redact
from ..storage.fetch import Fetching, fetch_together
from ..storage.files import MOST_IN_FLIGHT
from ..storage.locations import path_to_read
from .comparison import inner_frames, undisturbed_randomness
from .computation import compute_frames, load_audio
from .extractors import Extractors
from .kinds import NOT_STORED, FeatureKind
from .lhotse_types import DataCut, Features, fastcopy
from .proof import StoredSample
from .types import feature_type


class Cause(enum.Enum):
    """The values are public: they appear in messages, and are the keys of ``counts()``, in this order."""

    #: The features were read from storage. Every other cause but ``DROPPED`` means that they were computed.
    STORED = "stored"
    #: The manifest has no features.
    ABSENT = "absent"
    #: The manifest has no features, and the audio is transformed.
    PERTURBED = "perturbed"
    #: The features were kept after the audio was clipped or compressed, or a whole mix was transformed.
    STALE = "stale"
    #: There is no such file.
    MISSING = "missing"
    #: The file is corrupt or cut short, or has values that their type cannot have.
    DAMAGED = "damaged"
    #: The file does not hold the key.
    OVERWRITTEN = "overwritten"
    #: The array does not fit the cut.
    MISMATCHED = "mismatched"
    #: The read met another I/O error.
    UNREADABLE = "unreadable"
    #: A whole cut was left out under ``fault_tolerant``, since a track had neither features nor audio.
    DROPPED = "dropped"


CAUSE_OF = {
    Failure.MISSING: Cause.MISSING,
    Failure.UNREADABLE: Cause.UNREADABLE,
    Failure.TRUNCATED: Cause.DAMAGED,
    Failure.STALE: Cause.OVERWRITTEN,
    Failure.UNSUPPORTED: Cause.DAMAGED,
    Failure.CORRUPT: Cause.DAMAGED,
    Failure.MISMATCHED: Cause.MISMATCHED,
}
#: The causes that ``strict`` and ``max_failure_rate`` apply to.
FAILED_READS = (Cause.MISSING, Cause.DAMAGED, Cause.OVERWRITTEN, Cause.MISMATCHED, Cause.UNREADABLE)


class FallbackReason(NamedTuple):
    """Why a track's features have to be computed."""

    cause: Cause
    #: The particulars, for a message.
    detail: str


#: The storage types of manifests that have no array behind them.
NOTHING_STORED = (NOT_STORED, SHAR_PLACEHOLDER)
#: How many characters of another backend's error are quoted in a message.
_LONGEST_QUOTE = 300

_ABSENT = FallbackReason(Cause.ABSENT, "no features are stored")
_PERTURBED = FallbackReason(Cause.PERTURBED, "its audio is transformed")
_STALE = FallbackReason(Cause.STALE, "its audio is clipped or compressed")


class FailedRead(Exception):
    """The stored features are lost or wrong, and the fallback may stand in for them."""

    def __init__(
        self, cause: Cause, detail: str, strict_class: type[ChunkStoreError] = FeaturesUnavailableError
    ) -> None:
        super().__init__(cause, detail)
        self.reason = FallbackReason(cause, detail)
        #: What ``strict`` raises for it.
        self.strict_class = strict_class


def reason_not_to_read(track: DataCut, recompute_stale: bool) -> FallbackReason | None:
    """Says why there are no good features to read, if that shows without reading them."""
    transforms = track.recording.transforms if track.recording is not None else None
    if track.features.storage_type in NOTHING_STORED:
        return _PERTURBED if transforms else _ABSENT
    if transforms and recompute_stale and is_stale(track.features, transforms):
        return _STALE
    return None


class TrackRead(ABC):
    """Reads the same frames as ``Features.load``, which takes no destination.

    ``reads.fetch`` and ``reads.decode`` do what gains from being done for many reads at once, and raise nothing
    for one that fails. ``finish`` does the rest.
    """

    #: What stopped its fetching.
    error: Exception | None = None
    #: Lilcom streams that it has fetched, to be decoded beside those of other reads.
    window: LilcomWindow | None = None
    #: The start of the same array, if that has to show which arithmetic wrote it.
    witness: LilcomWindow | None = None

    def __init__(self, track: DataCut, out: Array) -> None:
        self.track, self.out = track, out
        features = track.features
        self._path = path_to_read(str(features.storage_path))
        self._key = features.storage_key
        self._start = first_frame(features, track.start)
        self._stop = self._start + len(out)
        #: The frames of the whole array. They stay as declared where a backend does not tell.
        self._stored_frames = features.num_frames

    def fetch(self) -> Fetching:
        yield from ()

    def finish(self) -> None:
        """Fills ``out``, or raises ``FailedRead``. Any other error is one that the fallback must not hide."""
        try:
            if self.error is not None:
                raise self.error
            self._fill()
        except Exception as error:
            if isinstance(error, FeaturesUnavailableError) or not self._may_be_the_data(error):
                raise
            cause = CAUSE_OF[failure_of(error)]
            strict_class = type(error) if isinstance(error, ChunkStoreError) else FeaturesUnavailableError
            raise FailedRead(cause, self._quote(error), strict_class) from error

    def storage_error(self) -> float:
        """The most that the backend says it changes a value by."""
        return 2.0 ** self.window.headers[0].tick_power / 2 if self.window and self.window.headers else 0.0

    @abstractmethod
    def _values(self) -> Array:
        """Returns ``out`` if they went straight there."""

    def _fill(self) -> None:
        features, values = self.track.features, self._values()
        if values.ndim > 2:
            raise FeaturesUnavailableError(
                f"Cut {self.track.id!r} has features of shape {values.shape}, and a batch takes frames by bins. "
                "Pick one channel."
            )
        shape, largest = (features.num_frames, features.num_features), feature_type(features.type).largest
        declared = Declared(shape, features.type, largest, range(self._start, self._stop))
        peak = self.window.peak if self.window else 0.0 if largest is None else largest_magnitude(values)
        if damage := check(declared, Contents((self._stored_frames, *values.shape[1:]), peak)):
            raise Damage(damage)
        if values is not self.out and not copy_frames(values, self.out):
            raise Damage(Problem(Failure.MISMATCHED, f"it gave shape {values.shape} instead of {self.out.shape}"))

    def _may_be_the_data(self, error: Exception) -> bool:
        """False for a bug. Bad bytes make Lhotse's readers raise all sorts, so there no error is one."""
        return True

    def _quote(self, error: Exception) -> str:
        if isinstance(error, ChunkStoreError):
            return str(error)
        return f"{self._path}: {error if isinstance(error, Damage) else redact(repr(error))[:_LONGEST_QUOTE]}"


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


def freshness_mark(transforms: Sequence[object] | None) -> str:
    """Empty unless a transform would make features look stale. Archives store it, so it must never change."""
    doubtful = [each for each in transforms or [] if leaves_features_stale([each])]
    objects = (AudioTransform.from_dict(each) if isinstance(each, dict) else each for each in doubtful)
    return f"after-{digest(list(map(AudioTransform.to_dict, objects)))} " if doubtful else ""


def is_stale(features: Features, transforms: Sequence[object] | None) -> bool:
    """Where the transforms raise the doubt, it reads the record's header."""
    if not (mark := freshness_mark(transforms)):
        return False
    if features.storage_type not in storage_types.OURS:
        return True
    try:
        name = record_at(path_to_read(str(features.storage_path)), features.storage_key).name
    except ChunkStoreError:
        return True
    return not name.startswith(mark)


#: With dither, or an extractor that is only nearly right, one reading must be this many times as near as the other.
_MUCH_NEARER = 4


def is_fused(extractors: Extractors, track: DataCut, readings: Readings) -> bool | None:
    """Computes the same frames, and returns whether the fused reading agrees with them. None if neither or both do."""
    first_row, plain, fused, tick = readings
    try:
        kind = FeatureKind.of(track.features)
        shift = kind.shift_in_samples / kind.sampling_rate
        start = track.features.start + first_row * shift
        rows = fastcopy(track, start=start, duration=min(len(plain) * shift, track.features.end - start))
        with undisturbed_randomness():
            computed = compute_frames(extractors.for_kind(kind), load_audio(rows), plain.shape)
    except Exception as error:  # stored features go on loading, whatever the state of their audio
        forget_traceback(error)
        return None
    plain_error, fused_error = (float(np.abs(inner_frames(each - computed)).max()) for each in (plain, fused))
    nearer, farther = sorted((plain_error, fused_error))
    if farther > nearer + TICKS_THAT_MATTER * tick / 2 and nearer <= max(tick, farther / _MUCH_NEARER):
        return fused_error < plain_error
    return None


def is_fused_by_manifest(cut: Item, readings: Readings) -> bool | None:
    """Does the same for the fields of a cut, with the extractor that its features suggest."""
    kind = "MultiCut" if isinstance(cut.get("channel"), list) else "MonoCut"
    try:
        track = deserialize_cut(copy.deepcopy(cut) | {"id": "", "type": kind})
    except Exception:  # a malformed cut can make Lhotse raise anything
        return None
    return is_fused(Extractors(None), track, readings)
