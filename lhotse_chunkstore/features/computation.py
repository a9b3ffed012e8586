"""Computes a track's features from its audio, on the frames that its stored features have, or refuses to."""

from typing import NamedTuple

import numpy as np
import torch
from lhotse.audio.utils import AudioLoadingError

from ..codec.layout import Array
from ..manifests import marks
from ..plugin.lhotse_internals import (
    SHAR_PLACEHOLDER,
    bound_the_resampler_cache,
    copy_frames,
    first_frame,
    starts_too_early,
)
from .comparison import undisturbed_randomness
from .kinds import NOT_STORED, FeatureKind
from .lhotse_types import Cut, DataCut, Extractor, MixedCut, PaddingCut, fastcopy
from .sound_files import plain_samples
from .types import depends_on_distant_audio

#: The seconds of audio that are read on each side of a trimmed cut. They cover half of any usual frame length.
_CONTEXT_SECONDS = 0.25
#: The longest stored span that is computed whole, as it must be where a frame may depend on distant audio. This bounds
#: what one cut can cost.
_LONGEST_WHOLE_SPAN_SECONDS = 120
#: The length to which shorter audio is padded, which is twice the usual frame length of 25 ms.
_SHORTEST_AUDIO_SECONDS = 0.05
#: The remedy in a message about features that cannot be computed again.
_EXTRACT_ANEW = "Restore the features, or extract the cut anew with `lhotse-chunkstore extract`, without --missing-only"


class CannotRecompute(Exception):
    """The error for audio that is there, and would not give the stored values. It says why, with no full stop."""


class Audio(NamedTuple):
    """The samples from which a track's features are computed."""

    samples: Array
    sampling_rate: int
    #: The track's first frame among those of the samples. None when the samples are just the track's own.
    first_frame: int | None = None


def load_audio(cut: DataCut) -> Audio:
    """Returns the audio that gives a cut's stored frames. Raises CannotRecompute if none would.

    A trimmed cut gets audio that starts on a stored frame, and surrounds it as the stored span did.
    """
    features, recording = cut.features, cut.recording
    if recording is None or features.storage_type == NOT_STORED or starts_too_early(features, cut.start):
        return load_own_audio(cut)
    if features.start < 0:  # no audio lies on the grid of such frames
        return load_own_audio(cut)
    first = first_frame(features, cut.start)
    if span := marks.mark_of({"custom": cut.custom}, marks.TRIMMED):
        whole = fastcopy(features, start=span[0], duration=span[1])
        if starts_too_early(whole, cut.start) or whole.end > recording.duration + features.frame_shift:
            raise CannotRecompute(
                f"its features were trimmed, and depend on audio that its recording lacks. {_EXTRACT_ANEW}"
            )
        first += first_frame(whole, features.start)
        features = whole
    end = max(cut.end, min(features.end, recording.duration))
    trimmed_seconds = max(abs(cut.start - features.start), end - cut.end)
    if trimmed_seconds * cut.sampling_rate < 1:  # less than a sample
        return load_own_audio(cut)

    kind = FeatureKind.of(features)
    shift = kind.shift_in_samples / kind.sampling_rate
    skipped_frames = 0
    if not depends_on_distant_audio(features.type, recording.transforms):
        skipped_frames = max(0, first - round(_CONTEXT_SECONDS / shift))
        end = min(end, cut.end + _CONTEXT_SECONDS)
    elif end - features.start > _LONGEST_WHOLE_SPAN_SECONDS:
        raise CannotRecompute(
            f"it is a window of {end - features.start:,.0f} s of {features.type} features, whose frames depend on "
            f"distant audio, and at most {_LONGEST_WHOLE_SPAN_SECONDS} s are computed for one cut. {_EXTRACT_ANEW}"
        )
    start = features.start + skipped_frames * shift
    widened = fastcopy(cut, start=start, duration=end - start)
    return load_own_audio(widened)._replace(first_frame=first - skipped_frames)


def load_own_audio(cut: DataCut | MixedCut) -> Audio:
    """Returns just the cut's samples, for features that have no stored ones to equal."""
    if not cut.has_recording:
        raise AudioLoadingError("it has no recording")
    if any(map(_is_shar_segment, tracks_of(cut))):
        raise CannotRecompute(marks.SHAR_SEGMENT_TEXT)
    samples = None if isinstance(cut, MixedCut) else plain_samples(cut)
    if samples is None:
        bound_the_resampler_cache()
        samples = cut.load_audio()
    if _has_mark(cut, marks.MIXED_DOWN):
        samples = samples.mean(axis=0, keepdims=True)
    return Audio(samples, cut.sampling_rate)


def compute_features(extractor: Extractor, audio: Audio, frames: int) -> Array:
    """Returns about ``frames`` frames. The caller mends a difference of one, as Lhotse does for stored features."""
    if frames <= 1:
        audio = _long_enough_to_extract(audio)
    values = as_array(extractor.extract(audio.samples, audio.sampling_rate))
    first = audio.first_frame
    if first is None:
        return values
    if frames == 1:
        first = min(first, len(values) - 1)  # so short a track can start after the last frame
    return values[first : first + frames]


def as_array(result: Array | torch.Tensor) -> Array:
    """Returns an extractor's result for NumPy, which has no bfloat16."""
    if not isinstance(result, torch.Tensor):
        return np.asarray(result)
    return (result.float() if result.dtype == torch.bfloat16 else result).detach().cpu().numpy()


def noise(seconds: float, rate: int, channels: int = 1) -> Audio:
    """Returns audio to try an extractor on. It fades, and is the same each time."""
    count = round(seconds * rate)
    samples = np.random.default_rng(0).normal(size=(channels, count)) * np.geomspace(0.3, 1e-4, count)
    return Audio(samples.astype(np.float32), rate)


def shape_for_noise(extractor: Extractor, seconds: float, rate: int, channels: int) -> tuple[int, ...]:
    """Returns the shape that an extractor gives for such audio. It raises whatever the extractor does."""
    with undisturbed_randomness(), torch.no_grad():
        return as_array(extractor.extract(noise(seconds, rate, channels).samples, rate)).shape


def compute_frames(extractor: Extractor, audio: Audio, shape: tuple[int, ...]) -> Array:
    """Returns features of this shape, or raises CannotRecompute."""
    values = compute_features(extractor, audio, shape[0])
    fitted = np.empty(shape, np.float32)
    if not copy_frames(values, fitted):
        raise CannotRecompute(f"the extractor gives shape {values.shape} for {shape}")
    return fitted


def tracks_of(cut: Cut) -> list[DataCut]:
    """Returns the cut itself, or the cuts that it mixes at any depth. Padding is left out."""
    if isinstance(cut, MixedCut):
        return [inner for track in cut.tracks for inner in tracks_of(track.cut)]
    return [] if isinstance(cut, PaddingCut) else [cut]


def _is_shar_segment(track: DataCut) -> bool:
    may_be = track.custom or (track.has_features and track.features.storage_type == SHAR_PLACEHOLDER)
    return bool(may_be) and marks.is_shar_segment(track.to_dict())


def _has_mark(cut: DataCut | MixedCut, mark: str) -> bool:
    return not isinstance(cut, MixedCut) and marks.has_mark({"custom": cut.custom}, mark)


def _long_enough_to_extract(audio: Audio) -> Audio:
    """Pads audio that is too short for one frame, as is the sliver of a track that truncating a mix can leave."""
    samples = audio.samples
    lacking = round(_SHORTEST_AUDIO_SECONDS * audio.sampling_rate) - samples.shape[-1]
    if lacking <= 0:
        return audio
    padded = np.pad(samples, [(0, 0), (0, lacking)], "symmetric" if samples.size else "constant")
    return Audio(padded, audio.sampling_rate, audio.first_frame or 0)
