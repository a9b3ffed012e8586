"""Computes a track's features from its audio, on the frames that its stored features have."""

from typing import NamedTuple

import numpy as np
from lhotse.audio.utils import AudioLoadingError

from ..backend.lhotse_internals import bound_the_resampler_cache, first_frame, starts_too_early
from ..codec.layout import Array
from .kinds import FeatureKind
from .lhotse_types import DataCut, Extractor, MixedCut, fastcopy

#: In these, a frame depends only on the samples in its window. Whisper's floor depends on the loudest frame of all.
_FRAME_LOCAL_FAMILIES = ("kaldi-fbank", "kaldi-mfcc", "kaldi-spectrogram", "kaldi-log-spectrogram", "spectrogram")
#: Audio read on each side of a trimmed cut. It covers half of any usual window.
_CONTEXT_SECONDS = 0.25
#: Where a frame may depend on distant audio, a stored span is computed whole. This bounds what one cut can cost.
_LONGEST_WHOLE_SPAN_SECONDS = 120
#: Shorter audio is padded to this, which is twice the usual window of 25 ms.
_SHORTEST_AUDIO_SECONDS = 0.05


class Audio(NamedTuple):
    samples: Array
    sampling_rate: int
    #: The track's first frame among those of the samples. None when the samples are just the track's own.
    first_frame: int | None = None


def load_audio(cut: DataCut | MixedCut) -> Audio:
    """A trimmed cut gets audio that starts on a stored frame, and surrounds it as the stored span did."""
    if not cut.has_recording:
        raise AudioLoadingError("it has no recording")
    bound_the_resampler_cache()
    rate = cut.sampling_rate
    if isinstance(cut, MixedCut) or starts_too_early(cut.features, cut.start):
        return Audio(cut.load_audio(), rate)
    features, recording = cut.features, cut.recording
    assert recording is not None  # has_recording says so
    end = max(cut.end, min(features.end, recording.duration))
    trimmed_seconds = max(abs(cut.start - features.start), end - cut.end)
    if trimmed_seconds * rate < 1:  # less than a sample
        return Audio(cut.load_audio(), rate)

    kind = FeatureKind.of(features)
    shift = kind.shift_in_samples / kind.sampling_rate
    first = first_frame(features, cut.start)
    skipped_frames = 0
    context_is_enough = kind.family in _FRAME_LOCAL_FAMILIES and not recording.transforms
    if context_is_enough or end - features.start > _LONGEST_WHOLE_SPAN_SECONDS:
        skipped_frames = max(0, first - round(_CONTEXT_SECONDS / shift))
        end = min(end, cut.end + _CONTEXT_SECONDS)
    start = features.start + skipped_frames * shift
    widened = fastcopy(cut, start=start, duration=end - start)
    return Audio(widened.load_audio(), rate, first - skipped_frames)


def compute_features(extractor: Extractor, audio: Audio, frames: int) -> Array:
    """Returns about ``frames`` frames. The caller mends a difference of one, as Lhotse does for stored features."""
    if frames <= 1:
        audio = _long_enough_to_extract(audio)
    result = extractor.extract(audio.samples, audio.sampling_rate)
    values = result if isinstance(result, np.ndarray) else result.detach().cpu().numpy()
    first = audio.first_frame
    if first is None:
        return values
    if frames == 1:
        first = min(first, len(values) - 1)  # so short a track can start after the last frame
    return values[first : first + frames]


def _long_enough_to_extract(audio: Audio) -> Audio:
    """Truncating a mix can leave a sliver of a track, too short for an extractor's window."""
    samples = audio.samples
    lacking = round(_SHORTEST_AUDIO_SECONDS * audio.sampling_rate) - samples.shape[-1]
    if lacking <= 0:
        return audio
    padded = np.pad(samples, [(0, 0), (0, lacking)], "symmetric" if samples.size else "constant")
    return Audio(padded, audio.sampling_rate, audio.first_frame or 0)
