"""Reads a cut's stored features into its place in a batch, or says why it cannot."""

import math
from typing import Any

import numpy as np
from lhotse.features.io import get_reader
from lhotse.utils import compute_num_frames

from .. import storage_types
from ..archive.listing import record_at
from ..archive.reading import read_array
from ..backend.reader import first_row
from ..codec.layout import Array
from ..errors import ArchiveIOError, ChunkStoreError, FeaturesUnavailableError, UpgradeNeededError, is_setup_fault
from .mixing import LOG_MEL
from .planning import NOT_STORED

#: No logarithm of an energy is this large. A damaged lilcom stream soon is.
_LARGEST_LOG = 1000
#: A plan, and a Shar placeholder that was not filled in.
NOTHING_STORED = (NOT_STORED, "shar")
#: Lhotse applies these to the audio and keeps the features of before.
_STALING_TRANSFORMS = ("Clipping", "Compress")


class FailedRead(Exception):
    def __init__(self, cause: str, detail: object) -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, str(detail)


def place(values: Array, out: Array) -> bool:
    """Copies ``values`` to ``out``, mending a difference of one frame as Lhotse's cuts do."""
    frames = min(len(values), len(out))
    if values.shape[1:] != out.shape[1:] or abs(len(values) - len(out)) > 1 or frames == 0 < len(out):
        return False
    if values is not out:
        out[:frames] = values[:frames]
        out[frames:] = values[frames - 1 : frames] if frames else 0
    return True


def why_unusable(cut: Any, recompute_stale: bool) -> tuple[str, str] | None:
    """The cause and its detail, if the manifest alone shows that there are no good features to read."""
    transforms = cut.recording.transforms if cut.recording is not None else None
    if cut.features.storage_type in NOTHING_STORED:
        return ("perturbed", "its audio is transformed") if transforms else ("absent", "no features are stored")
    if transforms and recompute_stale and any(_name_of(each) in _STALING_TRANSFORMS for each in transforms):
        return "stale", "its audio is clipped or compressed"
    return None


def _name_of(transform: Any) -> str:
    return str(transform["name"]) if isinstance(transform, dict) else type(transform).__name__


def starts_too_early(cut: Any) -> bool:
    return bool(cut.start < cut.features.start - 1e-3)


def first_frame(cut: Any) -> int:
    """The stored frame that ``Features.load`` starts the cut at."""
    features = cut.features
    if math.isclose(cut.start, features.start):
        return 0
    return first_row(compute_num_frames(cut.start - features.start, features.frame_shift, features.sampling_rate))


def storage_error(features: Any) -> float:
    """The most that the backend says it changes a value by. Only ours say."""
    if features.storage_type not in storage_types.OURS:
        return 0.0
    tick_power = record_at(str(features.storage_path), features.storage_key).tick_power
    return 0.0 if tick_power is None else 2.0**tick_power / 2


def read_stored(cut: Any, out: Array) -> None:
    features = cut.features
    if starts_too_early(cut):
        raise FailedRead("mismatched", f"the cut starts at {cut.start} s, and its features at {features.start} s")
    values = _read_ours(cut, out) if features.storage_type in storage_types.OURS else _read_other(cut)
    if values.ndim > 2:
        raise FeaturesUnavailableError(
            f"Cut {cut.id!r} has features of shape {values.shape}, and a batch takes frames by bins. Pick one channel."
        )
    if values is not out and (values.ndim < 2 or not place(values, out)):
        raise FailedRead("mismatched", f"{features.storage_path} gave shape {values.shape} instead of {out.shape}")


def _read_ours(cut: Any, out: Array) -> Array:
    """The same frames as ``Features.load``, which has no way to pass a destination."""
    features, start = cut.features, first_frame(cut)

    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return out if shape == out.shape and dtype == out.dtype else np.empty(shape, dtype)

    try:
        return read_array(str(features.storage_path), features.storage_key, start, start + len(out), allocate)
    except ChunkStoreError as error:
        if is_setup_fault(error) or isinstance(error, UpgradeNeededError):
            raise
        raise FailedRead(_cause(error), error) from error


def _read_other(cut: Any) -> Array:
    features = cut.features
    reader = get_reader(features.storage_type)
    if reader is None:
        raise FeaturesUnavailableError(
            f"Cut {cut.id!r} has storage_type {features.storage_type!r}, for which no reader is registered. "
            "Import its module in every worker."
        )
    # Bad bytes make Lhotse's readers raise all sorts. From a user's reader, the other sorts are bugs.
    lhotses = reader.__module__.startswith("lhotse.")
    try:
        values: Array = features.load(start=cut.start, duration=cut.duration)
    except Exception as error:
        failed_read = lhotses or isinstance(error, (OSError, EOFError, ChunkStoreError))
        if isinstance(error, (ImportError, UpgradeNeededError)) or not failed_read:
            raise
        raise FailedRead(_cause(error), f"{features.storage_path}: {error!r:.300}") from error
    if "lilcom" in features.storage_type and values.size:
        limit = _LARGEST_LOG if features.type in LOG_MEL else math.inf
        if not -limit < values.min() <= values.max() < limit:
            raise FailedRead("damaged", f"{features.storage_path}: the values have blown up")
    return values


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "missing"
    if isinstance(error, KeyError):
        return "overwritten"
    from_system = isinstance(error, ArchiveIOError) or (isinstance(error, OSError) and error.errno)
    return "unreadable" if from_system else "damaged"
