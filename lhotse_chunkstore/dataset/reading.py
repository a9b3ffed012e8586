"""What every read of a track's stored features does: fill a given array, or say why it cannot."""

from abc import ABC, abstractmethod

from ..backends.check import Contents, Damage, Declared, Failure, check, failure_of
from ..backends.windows import LilcomWindow
from ..codec.layout import Array
from ..codec.precision import largest_magnitude
from ..errors import ChunkStoreError, FeaturesUnavailableError
from ..features.kinds import NOT_STORED
from ..features.lhotse_types import DataCut
from ..features.types import feature_type
from ..plugin.lhotse_internals import SHAR_PLACEHOLDER, copy_frames, first_frame
from ..redaction import redact
from ..storage.fetching import Fetching
from ..storage.path_map import path_to_read
from .outcomes import CAUSE_OF, Cause, FallbackReason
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
            raise damage
        if values is not self.out and not copy_frames(values, self.out):
            raise Damage(Failure.MISMATCHED, f"it gave shape {values.shape} instead of {self.out.shape}")

    def _may_be_the_data(self, error: Exception) -> bool:
        """False for a bug. Bad bytes make Lhotse's readers raise all sorts, so there no error is one."""
        return True

    def _quote(self, error: Exception) -> str:
        if isinstance(error, ChunkStoreError):
            return str(error)
        return f"{self._path}: {error if isinstance(error, Damage) else redact(repr(error))[:_LONGEST_QUOTE]}"
