"""Computes a track's features from its audio, on the frames that its stored features have."""

from typing import Any, NamedTuple

import numpy as np
from lhotse.cut import MixedCut
from lhotse.utils import fastcopy

from ..codec.layout import Array
from .kinds import Kind
from .stored import first_frame, starts_too_early

#: In these, a frame depends only on the samples in its window. Whisper's floor depends on the loudest frame of all.
_FRAME_LOCAL = ("kaldi-fbank", "kaldi-mfcc", "kaldi-spectrogram", "kaldi-log-spectrogram", "spectrogram")
#: Audio read on each side of a trimmed cut, in seconds. It covers half of any usual window.
_CONTEXT = 0.25
#: Where a frame may depend on distant audio, a stored span of up to this many seconds is computed whole.
_LONGEST_WHOLE_SPAN = 120
_SHORTEST_AUDIO = 0.05


class Audio(NamedTuple):
    samples: Array
    sampling_rate: int
    #: The track's first frame among those of the samples. None when they are the track's own.
    first_frame: int | None = None


def load_audio(cut: Any) -> Audio:
    """A trimmed cut gets audio that starts on a stored frame, and surrounds it as the stored span did."""
    rate = cut.sampling_rate
    if isinstance(cut, MixedCut) or starts_too_early(cut):
        return Audio(cut.load_audio(), rate)
    features, kind = cut.features, Kind.of(cut.features)
    end = max(cut.end, min(features.end, cut.recording.duration))
    if max(abs(cut.start - features.start), end - cut.end) * rate < 1:
        return Audio(cut.load_audio(), rate)
    first, skipped, shift = first_frame(cut), 0, kind.hop / kind.sampling_rate
    if (kind.family in _FRAME_LOCAL and not cut.recording.transforms) or end - features.start > _LONGEST_WHOLE_SPAN:
        skipped, end = max(0, first - round(_CONTEXT / shift)), min(end, cut.end + _CONTEXT)
    start = features.start + skipped * shift
    return Audio(fastcopy(cut, start=start, duration=end - start).load_audio(), rate, first - skipped)


def compute(extractor: Any, audio: Audio, frames: int) -> Array:
    """Returns about ``frames`` frames. The caller mends a difference of one, as Lhotse does for stored features."""
    samples, first = audio.samples, audio.first_frame
    # Truncating a mix can leave a sliver of a track, too short for an extractor's window.
    lacking = round(_SHORTEST_AUDIO * audio.sampling_rate) - samples.shape[-1] if frames < 2 else 0
    if lacking > 0:
        samples, first = (
            np.pad(samples, [(0, 0), (0, lacking)], "symmetric" if samples.size else "constant"),
            first or 0,
        )
    result = extractor.extract(samples, audio.sampling_rate)
    values: Array = result if isinstance(result, np.ndarray) else result.detach().cpu().numpy()
    if first is None:
        return values
    first = min(first, len(values) - 1) if frames == 1 else first  # a sliver can start after the last frame
    return values[first : first + frames]
