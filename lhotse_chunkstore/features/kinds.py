"""Kinds of features, as far as a manifest tells them apart, and the groups of files that hold one kind."""

import functools
import math
import re
from typing import NamedTuple

from ..archive.names import settings_id_in
from ..backends.table import backend_for
from ..plugin.lhotse_internals import SHAR_PLACEHOLDER
from .lhotse_types import Features
from .types import feature_type

#: The storage type of features that exist only as a plan. Their path is the name of their file of settings, and
#: their key is the storage type of the features that they follow.
NOT_STORED = "not-stored"
#: The storage types of manifests that have no array behind them.
NOTHING_STORED = (NOT_STORED, SHAR_PLACEHOLDER)
#: The relative difference within which two frame shifts are the same. It covers their rounding to whole samples, which
#: moves 10 ms at 22,050 Hz by 0.2%.
_SHIFT_TOLERANCE = 0.01
#: A word of a file's name that is a number, or the random label of a process or a task, and the sign before it. The id
#: of a job's run is shorter, and stays, since it tells two corpora in one folder apart. So does a word such as "cv7".
_NUMBER = re.compile(r"(?:^|[\W_])(?:\d+|[0-9a-f]{12,})(?![^\W_])")
#: The text that can follow a file's name in a storage path: a URL's query, or Kaldi's offset and range.
_AFTER_THE_FILE = re.compile(r"(?<=[^/])(\?.*|:\d+(\[[\d:,]*\])?|/+)$")


class FeatureKind(NamedTuple):
    """The type and the sizes of some features, which is what their manifest says of how they were made."""

    type: str
    num_features: int
    frame_shift: float
    sampling_rate: int
    #: The id of the extractor's settings if ``extract`` saved them, and otherwise empty.
    settings_id: str = ""

    def __str__(self) -> str:
        sizes = f"width {self.num_features} and frame shift {self.frame_shift:g}"
        return f"{self.type} features at {self.sampling_rate} Hz, of {sizes}"

    @classmethod
    def of(cls, features: Features) -> "FeatureKind":
        return FeatureGroup.of(features).kind

    @property
    def family(self) -> str:
        """The type, with one name for all implementations of the same features."""
        return feature_type(self.type).family or self.type

    @property
    def shift_in_samples(self) -> int:
        """The frame shift in samples, rounded as Lhotse rounds it to count frames."""
        return round(self.frame_shift * self.sampling_rate)

    def at_rate(self, rate: int) -> "FeatureKind":
        """Returns this kind at a sampling rate, with its shift rounded to whole samples. 10 ms at 22,050 Hz is not."""
        return self._replace(frame_shift=round(self.frame_shift * rate) / rate, sampling_rate=rate)

    def can_share_batch_with(self, other: "FeatureKind") -> bool:
        """Returns whether both have one family, width and frame shift, whatever their sampling rates."""
        same_shift = math.isclose(self.frame_shift, other.frame_shift, rel_tol=_SHIFT_TOLERANCE)
        return same_shift and self.family == other.family and self.num_features == other.num_features


class FeatureGroup(NamedTuple):
    """The features of one kind in a file and its neighbours. The extractor is proven for each group by itself.

    *Neighbours* are in one folder, and have one name but for its numbers, as the files of one extraction do.
    """

    kind: FeatureKind
    #: The files' path without those numbers. None for features that are not stored.
    files: str | None

    @classmethod
    def of(cls, features: Features) -> "FeatureGroup":
        sizes = features.num_features, features.frame_shift, features.sampling_rate
        return _group_of(features.storage_type, features.storage_path, features.type, *sizes)


def file_of(features: Features) -> str:
    """Returns the file that holds the features, or the folder where each array has a file."""
    return _AFTER_THE_FILE.sub("", str(features.storage_path))


def neighbours_of(path: str) -> str:
    """Returns what a storage path has in common with its neighbours."""
    folder, slash, name = _AFTER_THE_FILE.sub("", path).rpartition("/")
    return folder + slash + _NUMBER.sub("", name)


@functools.lru_cache(4096)  # it is asked for each track of each batch
def _group_of(storage_type: str, path: str, type_name: str, width: int, frame_shift: float, rate: int) -> FeatureGroup:
    if storage_type == NOT_STORED:
        settings_id = settings_id_in(str(path))
    else:
        settings_id = backend_for(storage_type).settings_id(str(path))
    kind = FeatureKind(type_name, width, frame_shift, rate, settings_id)
    if storage_type in NOTHING_STORED:
        return FeatureGroup(kind, None)
    return FeatureGroup(kind, neighbours_of(str(path)))
