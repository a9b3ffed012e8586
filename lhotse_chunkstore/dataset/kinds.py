"""Kinds of features, as far as a manifest tells them apart."""

import functools
import math
import operator
from typing import Any, NamedTuple

#: Lhotse's own, torchaudio's, kaldifeat's, and Kaldi's as Lhotse once imported it.
KALDI_FBANK = ("kaldi-fbank", "fbank", "kaldifeat-fbank", "kaldi_native_io")
KALDI_MFCC = ("kaldi-mfcc", "mfcc", "kaldifeat-mfcc")
_USUAL_NAMES = {name: names[0] for names in (KALDI_FBANK, KALDI_MFCC) for name in names}
_KIND_FIELDS = operator.attrgetter("type", "num_features", "frame_shift", "sampling_rate")


class Kind(NamedTuple):
    """What a features manifest says of how it was made."""

    type: str
    num_features: int
    frame_shift: float
    sampling_rate: int

    def __str__(self) -> str:
        sizes = f"width {self.num_features} and frame shift {self.frame_shift:g}"
        return f"{self.type} features at {self.sampling_rate} Hz, of {sizes}"

    @classmethod
    def of(cls, features: Any) -> "Kind":
        return cls(*_KIND_FIELDS(features))

    @property
    def family(self) -> str:
        """The type, with one name for all implementations of the same features."""
        return _USUAL_NAMES.get(self.type, self.type)

    @property
    def hop(self) -> int:
        """The frame shift in samples, as Lhotse counts frames."""
        return round(self.frame_shift * self.sampling_rate)

    def at_rate(self, rate: int) -> "Kind":
        """The shift becomes a whole number of samples, which 10 ms at 22,050 Hz is not."""
        return self._replace(frame_shift=round(self.frame_shift * rate) / rate, sampling_rate=rate)

    def goes_with(self, other: "Kind") -> bool:
        """Whether the two can share a batch. Shifts that differ only by their rounding to samples are the same."""
        same_shift = math.isclose(self.frame_shift, other.frame_shift, rel_tol=0.01)
        return same_shift and (self.family, self.num_features) == (other.family, other.num_features)


class Origin(NamedTuple):
    """Features of one kind in two backends can have two makers, as when some were imported from Kaldi."""

    kind: Kind
    storage_type: str

    @classmethod
    def of(cls, features: Any) -> "Origin":
        return _origin(features.storage_type, *_KIND_FIELDS(features))


@functools.lru_cache(64)  # asked for each track of each batch
def _origin(storage_type: str, *kind: Any) -> Origin:
    return Origin(Kind(*kind), storage_type)
