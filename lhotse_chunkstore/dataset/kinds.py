"""Kinds of features, as far as a manifest tells them apart."""

import functools
import math
from typing import NamedTuple

from .. import storage_types
from ..archive.paths import settings_id_in
from ..backend import lhotse_internals
from .lhotse_types import Features

#: The type that Lhotse once gave to features imported from Kaldi.
_IMPORTED_FBANK = "kaldi_native_io"
#: Names for the same features: Lhotse's own, torchaudio's and kaldifeat's. The first names the family.
_KALDI_FBANK = ("kaldi-fbank", "fbank", "kaldifeat-fbank", _IMPORTED_FBANK)
_KALDI_MFCC = ("kaldi-mfcc", "mfcc", "kaldifeat-mfcc")
_FAMILY_OF_TYPE = {name: names[0] for names in (_KALDI_FBANK, _KALDI_MFCC) for name in names}
#: The types whose values are logarithms of mel energies.
LOG_MEL_TYPES = (*lhotse_internals.LOG_MEL_TYPES, _IMPORTED_FBANK)
#: The storage type of features that exist only as a plan. Their path is the name of their file of settings.
NOT_STORED = "not-stored"
#: Covers the rounding of a frame shift to whole samples, which moves 10 ms at 22,050 Hz by 0.2%.
_SHIFT_TOLERANCE = 0.01


class FeatureKind(NamedTuple):
    """What a features manifest says of how it was made."""

    type: str
    num_features: int
    frame_shift: float
    sampling_rate: int
    #: Of the extractor's settings, if ``extract`` saved them.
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
        return _FAMILY_OF_TYPE.get(self.type, self.type)

    @property
    def shift_in_samples(self) -> int:
        """Rounded as Lhotse rounds it to count frames."""
        return round(self.frame_shift * self.sampling_rate)

    def at_rate(self, rate: int) -> "FeatureKind":
        """The shift becomes a whole number of samples, which 10 ms at 22,050 Hz is not."""
        return self._replace(frame_shift=round(self.frame_shift * rate) / rate, sampling_rate=rate)

    def can_share_batch_with(self, other: "FeatureKind") -> bool:
        same_shift = math.isclose(self.frame_shift, other.frame_shift, rel_tol=_SHIFT_TOLERANCE)
        return same_shift and self.family == other.family and self.num_features == other.num_features


class FeatureGroup(NamedTuple):
    """The features of one kind in one backend. The extractor is proven for each group by itself.

    Features of one kind in two backends can have two makers, as when some were imported from Kaldi.
    """

    kind: FeatureKind
    storage_type: str

    @classmethod
    def of(cls, features: Features) -> "FeatureGroup":
        storage_type = features.storage_type
        may_name_settings = storage_type in storage_types.OURS or storage_type == NOT_STORED
        settings_id = _cached_settings_id(features.storage_path) if may_name_settings else ""
        sizes = features.num_features, features.frame_shift, features.sampling_rate
        return _cached_group(storage_type, features.type, *sizes, settings_id)


# These two are asked for each track of each batch.


@functools.lru_cache(1024)
def _cached_settings_id(path: str) -> str:
    return settings_id_in(str(path))


@functools.lru_cache(64)
def _cached_group(
    storage_type: str, feature_type: str, width: int, frame_shift: float, rate: int, settings_id: str
) -> FeatureGroup:
    return FeatureGroup(FeatureKind(feature_type, width, frame_shift, rate, settings_id), storage_type)
