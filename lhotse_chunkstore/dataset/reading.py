"""What every read of a track's stored features does: fill a given array, or say why it cannot."""

import math
from abc import ABC, abstractmethod

from ..backend.lhotse_internals import SHAR_PLACEHOLDER, copy_frames, first_frame
from ..codec.layout import Array
from ..errors import ArchiveIOError, ChunkStoreError, FeaturesUnavailableError, UpgradeNeededError, is_setup_fault
from ..foreign.lilcom_array import ORDINARY_PEAK
from ..foreign.windows import LilcomWindow
from ..storage.fetching import Fetching
from ..storage.path_map import path_to_read
from .kinds import LOG_MEL_TYPES, NOT_STORED
from .lhotse_types import DataCut
from .outcomes import Cause, FallbackReason
from .staleness import is_stale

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

    ``backends.fetch`` and ``backends.decode`` do what gains from being done for many reads at once, and raise nothing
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
        self._path = path_to_read(str(track.features.storage_path))
        self._key = track.features.storage_key
        self._start = first_frame(track.features, track.start)
        self._stop = self._start + len(out)

    def fetch(self) -> Fetching:
        yield from ()

    def finish(self) -> None:
        """Fills ``out``, or raises ``FailedRead``. Any other error is one that the fallback must not hide."""
        try:
            if self.error is not None:
                raise self.error
            values = self._values()
        except Exception as error:
            if not _may_be_the_data(error) or (failure := self._failure_for(error)) is None:
                raise
            raise failure from error
        if self._has_blown_up(values):
            raise FailedRead(Cause.DAMAGED, f"{self._path}: the values have blown up")
        if values.ndim > 2:
            raise FeaturesUnavailableError(
                f"Cut {self.track.id!r} has features of shape {values.shape}, and a batch takes frames by bins. "
                "Pick one channel."
            )
        if values is not self.out and (values.ndim < 2 or not copy_frames(values, self.out)):
            raise FailedRead(Cause.MISMATCHED, f"{self._path} gave shape {values.shape} instead of {self.out.shape}")

    def storage_error(self) -> float:
        """The most that the backend says it changes a value by. Only ours say."""
        return 0.0

    @abstractmethod
    def _values(self) -> Array:
        """Returns ``out`` if they went straight there."""

    def _failure_for(self, error: Exception) -> FailedRead | None:
        """None for a bug. Bad bytes make Lhotse's readers and their libraries raise all sorts, so there none is one."""
        quote = str(error) if isinstance(error, ArchiveIOError) else f"{self._path}: {repr(error)[:_LONGEST_QUOTE]}"
        return FailedRead(cause_of(error), quote)

    def _has_blown_up(self, values: Array) -> bool:
        """Lilcom has no checksum, and damage often decodes to something."""
        features, window = self.track.features, self.window
        if "lilcom" not in features.storage_type or not values.size:
            return False
        limit = ORDINARY_PEAK if features.type in LOG_MEL_TYPES else math.inf
        if window is not None and window.fits and window.peak < limit:
            return False
        return not -limit < values.min() <= values.max() < limit  # NaN fails this too


def _may_be_the_data(error: Exception) -> bool:
    if isinstance(error, (FailedRead, ImportError, UpgradeNeededError)):
        return False
    return not (isinstance(error, ChunkStoreError) and is_setup_fault(error))


def cause_of(error: Exception) -> Cause:
    if isinstance(error, FileNotFoundError):
        return Cause.MISSING
    if isinstance(error, KeyError):
        return Cause.OVERWRITTEN
    # An OSError with no errno is a library's verdict on the bytes, as from HDF5, and not the system's.
    from_system = isinstance(error, ArchiveIOError) or (isinstance(error, OSError) and error.errno)
    return Cause.UNREADABLE if from_system else Cause.DAMAGED
