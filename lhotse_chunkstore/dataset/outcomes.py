"""Where a track's features came from, and why."""

import enum
from typing import NamedTuple

from ..backends.check import Failure
from ..errors import FeaturesUnavailableError
from ..features.lhotse_types import Features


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


class Outcome(NamedTuple):
    """What became of one track, or of a cut that was dropped. Each adds one to the counts."""

    cause: Cause
    #: The cut of the batch, also for a track inside it.
    cut_id: str
    #: The particulars, for a message.
    detail: str = ""
    #: The features that computed ones stand in for, and the id of their track. None if nothing was computed.
    computed_for: Features | None = None
    track_id: str = ""


class NoFeaturesOrAudio(FeaturesUnavailableError):
    """A track has neither usable features nor usable audio. Under ``fault_tolerant``, its cut is dropped."""
