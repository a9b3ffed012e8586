"""A track's stored features: whether they are worth reading, and the read that fills a given array or says why not.

The loader reads a batch in this way, and the proof its samples. The backend does the reading, and ``check`` judges it.
Custom fields go through the same stages, and their failures have the same causes.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Protocol, get_args

import numpy as np
from lhotse.augmentation import AudioTransform

from ..backends.base import Window, WindowRead
from ..backends.check import Contents, Declared, check
from ..backends.table import backend_for
from ..codec.layout import Array
from ..codec.precision import largest_magnitude
from ..errors import ChunkStoreError, FeaturesUnavailableError, forget_traceback
from ..failures import Damage, Failure, Problem, failure_of
from ..manifests.items import digest
from ..plugin.lhotse_internals import (
    copy_frames,
    first_frame,
    leaves_features_stale,
    may_be_off_the_frame_grid,
    starts_too_early,
)
from ..redaction import redact
from ..storage.fetch import fetch_together
from ..storage.files import MOST_IN_FLIGHT
from ..storage.locations import path_to_read
from .arithmetic import is_fused
from .extractors import Extractors
from .kinds import NOTHING_STORED
from .lhotse_types import Cut, DataCut, Features, fastcopy
from .proof import StoredSample
from .types import feature_type

#: The transforms that move a recording's times. Lhotse keeps a cut's custom arrays through them, as they were.
_CHANGES_OF_TIME = ("Speed", "Tempo")
#: Where a track's features came from, and why. These words are public: they appear in messages, and are the keys of
#: ``counts()``, in this order. docs/reference/loading.md says what each means.
Cause = Literal[
    "stored", "absent", "perturbed", "stale", "missing", "damaged", "overwritten", "mismatched", "unreadable", "dropped"
]
CAUSES: tuple[Cause, ...] = get_args(Cause)
#: The cause that a failed read counts as. ``strict`` and ``max_failure_rate`` apply to these.
CAUSE_OF: dict[Failure, Cause] = {
    Failure.MISSING: "missing",
    Failure.UNREADABLE: "unreadable",
    Failure.TRUNCATED: "damaged",
    Failure.STALE: "overwritten",
    Failure.UNSUPPORTED: "damaged",
    Failure.CORRUPT: "damaged",
    Failure.MISMATCHED: "mismatched",
}

#: How many characters of another backend's error are quoted in a message.
_LONGEST_QUOTE = 300
#: The samples that are fetched first, which are enough for a usual proof.
_FIRST_SAMPLES = 3


class FallbackReason(NamedTuple):
    """Why a track's features have to be computed."""

    cause: Cause
    #: The particulars, for a message.
    detail: str


class FailedRead(Exception):
    """A stored array is lost or wrong. If it holds features, the fallback may stand in for them."""

    def __init__(self, cause: Cause, detail: str, strict_class: type[ChunkStoreError]) -> None:
        super().__init__(cause, detail)
        self.reason = FallbackReason(cause, detail)
        #: What ``strict`` raises for it.
        self.strict_class = strict_class

    @classmethod
    def of(cls, error: Exception, file: str) -> "FailedRead":
        """Returns what an error in reading from the file means. One that says nothing against the data is raised."""
        strict_class = type(error) if isinstance(error, ChunkStoreError) else FeaturesUnavailableError
        return cls(CAUSE_OF[failure_of(error)], quote(error, file), strict_class)


class HasRead(Protocol):
    """What ``fetch`` and ``decode`` take: the read of a track's features, or of a custom field."""

    read: WindowRead


def name_in_message(track: Cut, cut_id: str) -> str:
    """Returns what a message calls a track of the cut with this id."""
    return f"Cut {cut_id!r}" if track.id == cut_id else f"Cut {cut_id!r} (track {track.id!r})"


def quote(error: Exception, file: str) -> str:
    """Returns an error's words for a message, with the file that it is about."""
    if isinstance(error, ChunkStoreError):
        return str(error)
    return f"{file}: {error if isinstance(error, Damage) else redact(repr(error))[:_LONGEST_QUOTE]}"


def reason_not_to_read(track: DataCut, recompute_stale: bool) -> FallbackReason | None:
    """Returns why there are no good features to read, if that shows without reading them."""
    transforms = track.recording.transforms if track.recording is not None else None
    if track.features.storage_type in NOTHING_STORED:
        if transforms:
            return FallbackReason("perturbed", "its audio is transformed")
        return FallbackReason("absent", "no features are stored")
    if transforms and recompute_stale and is_stale(track.features, transforms):
        return FallbackReason("stale", "its audio is clipped or compressed")
    return None


def is_stale(features: Features, transforms: Sequence[object] | None) -> bool:
    """Returns whether Lhotse kept the features through one of these transforms of their audio.

    A manifest says the same of features that ``extract`` computed after the transform. So ``extract`` starts their
    record's name with a ``freshness_mark``, and where the transforms raise the doubt, this reads that name.
    """
    if not (mark := freshness_mark(transforms)):
        return False
    path = path_to_read(str(features.storage_path))
    name = backend_for(features.storage_type).stored_name(path, features.storage_key)
    return name is None or not name.startswith(mark)


def freshness_mark(transforms: Sequence[object] | None) -> str:
    """Returns a digest of the transforms that would make features look stale, or "" if there are none.

    Archives store it, so it must never change.
    """
    doubtful = [each for each in transforms or [] if leaves_features_stale([each])]
    if not doubtful:
        return ""
    objects = (AudioTransform.from_dict(each) if isinstance(each, dict) else each for each in doubtful)
    return f"after-{digest(list(map(AudioTransform.to_dict, objects)))} "


def is_out_of_step(storage_type: str, path: str, key: str, transforms: Sequence[object] | None) -> bool:
    """Returns whether ``extract`` computed a field's array for audio at another speed than these transforms give.

    It starts the record's name with a ``timing_mark``. Nothing tells at what speed any other array was computed.
    """
    if not (mark := timing_mark(transforms)):
        return False
    backend, path = backend_for(storage_type), path_to_read(path)
    name = backend.stored_name(path, key) if backend.settings_id(path) else None
    return name is not None and not name.startswith(mark)


def timing_mark(transforms: Sequence[object] | None) -> str:
    """Returns a digest of the changes of speed, or "" if there are none. Archives store it, so it must never change."""
    changes = [
        each if isinstance(each, dict) else AudioTransform.to_dict(each)
        for each in transforms or []
        if (each.get("name") if isinstance(each, dict) else type(each).__name__) in _CHANGES_OF_TIME
    ]
    return f"timed-{digest(changes)} " if changes else ""


class TrackRead:
    """Reads the same frames as ``Features.load``, into ``out``. Making one touches no file.

    Many go through ``fetch`` and ``decode`` together, which raise nothing for one that fails. Then each has its
    ``finish``. The ``extractors`` are for lilcom whose arithmetic only its audio can show.
    """

    def __init__(self, track: DataCut, out: Array, extractors: Extractors) -> None:
        self.track, self.out = track, out
        features = track.features
        is_too_early = starts_too_early(features, track.start)
        start = first_frame(features, track.start)
        if is_too_early:
            start = min(start, -1)  # which fails the check in its turn
        ask_audio = None if track.recording is None else functools.partial(is_fused, extractors, track)
        path = path_to_read(str(features.storage_path))
        load = functools.partial(_load_through_lhotse, track)
        window = Window(path, features.storage_key, start, start + len(out), out, features.num_frames, load, ask_audio)
        #: The backend's part of the work.
        self.read = _NothingRead(window) if is_too_early else start_read(features.storage_type, window, track.id)

    def finish(self) -> None:
        """Fills ``out``, or raises ``FailedRead``. Any other error is one that the fallback must not hide."""
        try:
            if self.read.error is not None:
                raise self.read.error
            self._fill(self.read.values())
        except Exception as error:
            if isinstance(error, FeaturesUnavailableError) or not self.read.may_be_the_data(error):
                raise
            raise FailedRead.of(error, self.read.window.path) from error

    def _fill(self, values: Array) -> None:
        features, read = self.track.features, self.read
        if values.ndim > 2:
            raise FeaturesUnavailableError(
                f"Cut {self.track.id!r} has features of shape {values.shape}, and a batch takes frames by bins. "
                "Pick one channel."
            )
        largest, peak = feature_type(features.type).largest, read.peak
        if peak is None:
            peak = 0.0 if largest is None else largest_magnitude(values)
        frames = range(read.window.start, read.window.stop)
        declared = Declared((features.num_frames, features.num_features), features.type, largest, frames)
        if problem := check(declared, Contents((read.stored_rows, *values.shape[1:]), peak)):
            raise Damage(problem)
        if values is not self.out and not copy_frames(values, self.out):
            raise Damage(Problem(Failure.MISMATCHED, f"it gave shape {values.shape} instead of {self.out.shape}"))


def start_read(storage_type: str, window: Window, cut_id: str, field: str | None = None) -> WindowRead:
    """Returns the backend's read. With no reader for the storage type, it is one that raises in its turn."""
    try:
        return backend_for(storage_type).start_read(window)
    except ChunkStoreError:
        read, where = _NothingRead(window), "" if field is None else f" in its field {field!r}"
        read.error = FeaturesUnavailableError(
            f"Cut {cut_id!r} has storage_type {storage_type!r}{where}, for which no reader is registered. Import its "
            "module in every worker."
        )
        return read


def fetch(tracks: Sequence[HasRead]) -> None:
    """Fetches the bytes of many reads, with their waits overlapping."""
    reads = [track.read for track in tracks]
    for read, error in zip(reads, fetch_together([read.fetch() for read in reads]), strict=True):
        if error is not None:
            read.error = error


def decode(tracks: Sequence[HasRead]) -> None:
    """Does the decoding that gains from having many reads at once."""
    by_class = defaultdict(list)
    for track in tracks:
        by_class[type(track.read)].append(track.read)
    for read_class, reads in by_class.items():
        read_class.decode_together(reads)


def read_samples(extractors: Extractors, recompute_stale: bool, tracks: list[DataCut]) -> Iterator[StoredSample]:
    """Serves the prover as its ``ReadSamples``. It fetches enough tracks for a usual proof, and then many at a time."""
    first, count = 0, _FIRST_SAMPLES
    while group := tracks[first : first + count]:
        reads = [
            TrackRead(track, np.empty((track.num_frames, track.num_features), np.float32), extractors)
            for track in group
            if reason_not_to_read(track, recompute_stale) is None
        ]
        fetch(reads)
        decode(reads)
        for each in reads:
            try:
                each.finish()
                storage_error = each.read.storage_error()
            except Exception as error:  # whatever a batch really needs will fail again there, with its own error
                forget_traceback(error)
                continue
            aligned = not may_be_off_the_frame_grid(each.track.features.storage_type)
            yield StoredSample(each.track, each.out, storage_error, aligned)
        first, count = first + count, MOST_IN_FLIGHT


def _load_through_lhotse(track: DataCut, path: str) -> Array:
    features = track.features
    if path != str(features.storage_path):
        features = fastcopy(features, storage_path=path)
    return features.load(start=track.start, duration=track.duration)


class _NothingRead(WindowRead):
    """Stands for a read that cannot be made."""

    def values(self) -> Array:
        return self.window.out[:0]
