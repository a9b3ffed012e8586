"""Reads a track's stored features into a given array, or says why it cannot."""

import math

import numpy as np
from lhotse.features.io import get_reader
from numpy.typing import DTypeLike

from .. import storage_types
from ..archive.listing import record_at
from ..archive.reading import read_array
from ..backend.lhotse_internals import (
    SHAR_PLACEHOLDER,
    copy_frames,
    first_frame,
    leaves_features_stale,
    starts_too_early,
)
from ..codec.layout import Array
from ..errors import ArchiveIOError, ChunkStoreError, FeaturesUnavailableError, UpgradeNeededError, is_setup_fault
from .kinds import LOG_MEL_TYPES
from .lhotse_types import DataCut, Features
from .outcomes import Cause, FallbackReason
from .planning import NOT_STORED

#: The storage types of manifests that have no array behind them.
NOTHING_STORED = (NOT_STORED, SHAR_PLACEHOLDER)
#: No logarithm of an energy is this large. The values of a damaged lilcom stream soon are.
_LARGEST_LOG_ENERGY = 1000
#: How many characters of another backend's error are quoted in a message.
_LONGEST_QUOTE = 300

_ABSENT = FallbackReason(Cause.ABSENT, "no features are stored")
_PERTURBED = FallbackReason(Cause.PERTURBED, "its audio is transformed")
_STALE = FallbackReason(Cause.STALE, "its audio is clipped or compressed")


class FailedRead(Exception):
    """The stored features are lost or wrong, and the fallback may stand in for them."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(cause, detail)
        self.reason = FallbackReason(cause, detail)


def reason_not_to_read(track: DataCut, recompute_stale: bool) -> FallbackReason | None:
    """Says why there are no good features to read, if the manifest alone shows it."""
    transforms = track.recording.transforms if track.recording is not None else None
    if track.features.storage_type in NOTHING_STORED:
        return _PERTURBED if transforms else _ABSENT
    if transforms and recompute_stale and leaves_features_stale(transforms):
        return _STALE
    return None


def declared_storage_error(features: Features) -> float:
    """The most that the backend says it changes a value by. Only ours say."""
    if features.storage_type not in storage_types.OURS:
        return 0.0
    tick_power = record_at(str(features.storage_path), features.storage_key).tick_power
    return 0.0 if tick_power is None else 2.0**tick_power / 2


def read_stored(track: DataCut, out: Array) -> None:
    """Fills ``out``, or raises ``FailedRead``. Any other error is one that the fallback must not hide."""
    features = track.features
    if starts_too_early(features, track.start):
        raise FailedRead(Cause.MISMATCHED, f"the cut starts at {track.start} s, and its features at {features.start} s")
    is_ours = features.storage_type in storage_types.OURS
    values = _read_from_archive(track, out) if is_ours else _read_through_lhotse(track)
    if values.ndim > 2:
        raise FeaturesUnavailableError(
            f"Cut {track.id!r} has features of shape {values.shape}, and a batch takes frames by bins. "
            "Pick one channel."
        )
    if values is out:
        return
    if values.ndim < 2 or not copy_frames(values, out):
        raise FailedRead(Cause.MISMATCHED, f"{features.storage_path} gave shape {values.shape} instead of {out.shape}")


def _read_from_archive(track: DataCut, out: Array) -> Array:
    """The same frames as ``Features.load``, which takes no destination. Returns ``out`` if they went straight there."""
    features = track.features
    start = first_frame(features, track.start)

    def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return out if shape == out.shape and dtype == out.dtype else np.empty(shape, dtype)

    try:
        return read_array(str(features.storage_path), features.storage_key, start, start + len(out), allocate)
    except ChunkStoreError as error:
        if is_setup_fault(error) or isinstance(error, UpgradeNeededError):
            raise
        raise FailedRead(_cause_of(error), str(error)) from error


def _read_through_lhotse(track: DataCut) -> Array:
    features = track.features
    reader = get_reader(features.storage_type)
    if reader is None:
        raise FeaturesUnavailableError(
            f"Cut {track.id!r} has storage_type {features.storage_type!r}, for which no reader is registered. "
            "Import its module in every worker."
        )
    try:
        values = features.load(start=track.start, duration=track.duration)
    except (ImportError, UpgradeNeededError):
        raise
    except Exception as error:
        # Bad bytes make Lhotse's readers raise all sorts. From a user's reader, the other sorts are bugs.
        is_lhotses_reader = reader.__module__.startswith("lhotse.")
        if not is_lhotses_reader and not isinstance(error, (OSError, EOFError, ChunkStoreError)):
            raise
        raise FailedRead(_cause_of(error), f"{features.storage_path}: {repr(error)[:_LONGEST_QUOTE]}") from error
    if "lilcom" in features.storage_type and values.size:  # it has no checksum, and damage often decodes to something
        limit = _LARGEST_LOG_ENERGY if features.type in LOG_MEL_TYPES else math.inf
        if not -limit < values.min() <= values.max() < limit:  # NaN fails this too
            raise FailedRead(Cause.DAMAGED, f"{features.storage_path}: the values have blown up")
    return values


def _cause_of(error: Exception) -> Cause:
    if isinstance(error, FileNotFoundError):
        return Cause.MISSING
    if isinstance(error, KeyError):
        return Cause.OVERWRITTEN
    # An OSError with no errno is a library's verdict on the bytes, as from HDF5, and not the system's.
    from_system = isinstance(error, ArchiveIOError) or (isinstance(error, OSError) and error.errno)
    return Cause.UNREADABLE if from_system else Cause.DAMAGED
