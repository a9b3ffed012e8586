"""Chooses the extractor for a cut, from that cut alone, so that its batch cannot change its values."""

import functools
import logging
from typing import Any, NamedTuple

import lhotse
from lhotse.utils import is_module_available

from ..errors import FeaturesUnavailableError

_log = logging.getLogger("lhotse_chunkstore")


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
        return cls(features.type, features.num_features, features.frame_shift, features.sampling_rate)

    @classmethod
    def made_by(cls, extractor: Any, rate: int) -> "Kind":
        """The shift is a whole number of samples, which 10 ms at 22,050 Hz is not."""
        return cls(extractor.name, extractor.feature_dim(rate), round(extractor.frame_shift * rate) / rate, rate)


@functools.lru_cache(16)
def default_extractor(sampling_rate: int) -> Any:
    return lhotse.Fbank(lhotse.FbankConfig(sampling_rate=sampling_rate))


@functools.lru_cache(16)
def extractor_like(kind: Kind) -> Any:
    """Settings that a manifest does not record keep their defaults."""
    # Extractors round the shift down to samples, so it must not be a hair under a whole number of them.
    bins, timing = kind.num_features, {"frame_shift": kind.frame_shift + 1e-12, "sampling_rate": kind.sampling_rate}
    if kind.type == "fbank" and is_module_available("torchaudio"):
        return lhotse.TorchaudioFbank(lhotse.TorchaudioFbankConfig(num_mel_bins=bins, frame_shift=kind.frame_shift))
    if kind.type in (
        "kaldi-fbank",
        "fbank",
        "kaldifeat-fbank",
    ):  # three implementations of Kaldi's filter bank
        return lhotse.Fbank(lhotse.FbankConfig(num_filters=bins, **timing))
    if kind.type == "kaldi-mfcc":
        return lhotse.Mfcc(lhotse.MfccConfig(num_ceps=bins, num_filters=max(bins, 23), **timing))
    if kind.type == "kaldi-spectrogram":
        return lhotse.Spectrogram(lhotse.SpectrogramConfig(**timing))
    if kind.type == "kaldi-log-spectrogram":
        return lhotse.LogSpectrogram(lhotse.LogSpectrogramConfig(**timing))
    if kind.type == "whisper-fbank":
        return lhotse.WhisperFbank(lhotse.WhisperFbankConfig(num_filters=bins))
    _log.warning(
        "No extractor can be built for stored features of type %r, so 80-bin Fbank stands in, and its values "
        "may be of another kind. Pass the extractor that made them to PrecomputedWithFallback.",
        kind.type,
    )
    return default_extractor(kind.sampling_rate)


def check_agreement(extractor: Any, kind: Kind, cut_id: str) -> None:
    rate = getattr(getattr(extractor, "config", None), "sampling_rate", None) or kind.sampling_rate
    given = Kind.made_by(extractor, rate)
    same_shift = round(given.frame_shift * rate) == round(kind.frame_shift * rate)
    if (given.num_features, rate) != (kind.num_features, kind.sampling_rate) or not same_shift:
        raise FeaturesUnavailableError(
            f"Cut {cut_id!r} needs {kind}, but the extractor gives {given}. Pass the extractor that suits the cuts "
            "to PrecomputedWithFallback."
        )
