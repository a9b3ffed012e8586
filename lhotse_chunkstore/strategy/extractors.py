"""Chooses the extractor for a cut, from that cut alone, so that its batch cannot change its values."""

import functools
import logging
import math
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

    @classmethod
    def of(cls, features: Any) -> "Kind":
        return cls(features.type, features.num_features, features.frame_shift, features.sampling_rate)


@functools.lru_cache(16)
def default_extractor(sampling_rate: int) -> Any:
    return lhotse.Fbank(lhotse.FbankConfig(sampling_rate=sampling_rate))


@functools.lru_cache(16)
def extractor_like(kind: Kind) -> Any:
    """Settings that a manifest does not record keep their defaults."""
    bins, timing = kind.num_features, {"frame_shift": kind.frame_shift, "sampling_rate": kind.sampling_rate}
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
    width = extractor.feature_dim(kind.sampling_rate)
    if width != kind.num_features or not math.isclose(extractor.frame_shift, kind.frame_shift, rel_tol=1e-6):
        raise FeaturesUnavailableError(
            f"Cut {cut_id!r} has {kind.type} features of width {kind.num_features} and frame shift "
            f"{kind.frame_shift}, but the {extractor.name} extractor gives width {width} and frame shift "
            f"{extractor.frame_shift}. Pass the extractor that made the features to PrecomputedWithFallback."
        )
