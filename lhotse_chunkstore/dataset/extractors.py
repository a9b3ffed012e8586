"""Chooses the extractor for a kind of features: the user's, or one built from the manifest."""

import functools
from typing import Any

import lhotse
import numpy as np
from lhotse.utils import is_module_available

from ..errors import FeaturesUnavailableError
from .kinds import Kind

PASS_IT = "Pass the extractor that made the stored features to PrecomputedWithFallback."


class WrongExtractor(Exception):
    """There is no extractor for a kind of features. The message says why."""


class Extractors:
    def __init__(self, given: Any) -> None:
        self.given = given
        self._widths: dict[int, int] = {}

    def own_kind(self, rate: int) -> Kind:
        """What is computed from audio at this rate when there are no stored features to follow."""
        extractor = self.given or default_extractor(rate)
        rate = getattr(getattr(extractor, "config", None), "sampling_rate", None) or rate
        return Kind(extractor.name, self._width(extractor, rate), extractor.frame_shift, rate).at_rate(rate)

    def check_sizes(self, kind: Kind, cut_id: str) -> None:
        """Raises if the user's extractor could never stand in for such features."""
        if self.given is None:
            return
        own = self.own_kind(kind.sampling_rate)
        if (own.num_features, own.hop, own.sampling_rate) != (kind.num_features, kind.hop, kind.sampling_rate):
            raise FeaturesUnavailableError(f"Cut {cut_id!r} needs {kind}, but the extractor gives {own}. {PASS_IT}")

    def for_kind(self, kind: Kind) -> Any:
        if self.given is None:
            return _extractor_like(kind)
        if self.own_kind(kind.sampling_rate).family != kind.family:
            raise WrongExtractor(f"the extractor's type is {self.given.name!r}, and theirs is {kind.type!r}")
        return self.given

    def _width(self, extractor: Any, rate: int) -> int:
        """``feature_dim`` leaves out the column that ``use_energy`` adds for some extractors, so that is measured."""
        if not getattr(getattr(extractor, "config", None), "use_energy", False):
            return int(extractor.feature_dim(rate))
        if rate not in self._widths:
            self._widths[rate] = extractor.extract(np.zeros((1, rate // 4), np.float32), rate).shape[-1]
        return self._widths[rate]


@functools.lru_cache(16)
def default_extractor(sampling_rate: int) -> Any:
    return lhotse.Fbank(lhotse.FbankConfig(sampling_rate=sampling_rate))


@functools.lru_cache(16)
def _extractor_like(kind: Kind) -> Any:
    """Settings that a manifest does not record keep their defaults."""
    # Extractors round the shift down to samples, so it must not be a hair under a whole number of them.
    bins, shift = kind.num_features, kind.hop / kind.sampling_rate + 1e-12
    timing = {"frame_shift": shift, "sampling_rate": kind.sampling_rate}
    if kind.type == "fbank" and is_module_available("torchaudio"):
        return lhotse.TorchaudioFbank(lhotse.TorchaudioFbankConfig(num_mel_bins=bins, frame_shift=shift))
    if kind.family == "kaldi-fbank":
        return lhotse.Fbank(lhotse.FbankConfig(num_filters=bins, **timing))
    if kind.family == "kaldi-mfcc":
        return lhotse.Mfcc(lhotse.MfccConfig(num_ceps=bins, num_filters=max(bins, 23), **timing))
    if kind.type == "kaldi-spectrogram":
        return lhotse.Spectrogram(lhotse.SpectrogramConfig(**timing))
    if kind.type == "kaldi-log-spectrogram":
        return lhotse.LogSpectrogram(lhotse.LogSpectrogramConfig(**timing))
    if kind.type == "whisper-fbank":
        return lhotse.WhisperFbank(lhotse.WhisperFbankConfig(num_filters=bins))
    raise WrongExtractor(f"no extractor can be built for the type {kind.type!r}")
