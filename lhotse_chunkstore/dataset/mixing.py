"""Mixes log-mel tracks as ``MixedCut.load_features`` does, in float32 and in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
from lhotse.cut import PaddingCut
from lhotse.utils import EPSILON, compute_num_frames

from ..codec.layout import Array
from ..errors import FeaturesUnavailableError
from .kinds import KALDI_FBANK

#: The feature types that Lhotse mixes as log(exp(a) + gain * exp(b)).
LOG_MEL = (*KALDI_FBANK, "librosa-fbank", "whisper-fbank")

#: Fills an array with one track's features.
Fill = Callable[[Any, Array], None]


def audible_tracks(cut: Any) -> list[Any]:
    return [track for track in cut.tracks if not getattr(track, "mute", False)] or cut.tracks


def _reference_track(cut: Any) -> Any:
    """The track whose energy the SNRs refer to, or None."""
    marked = (track for track in cut.tracks if getattr(track, "is_snr_reference", False))
    plain = (track for track in cut.tracks if track.snr is None and not isinstance(track.cut, PaddingCut))
    return next(marked, None) or next(plain, None)


def can_mix(cut: Any) -> bool:
    reference = _reference_track(cut)
    # Before Lhotse marked its reference track, it scaled the tracks ahead of it in another way.
    known = reference is cut.tracks[0] or hasattr(reference, "is_snr_reference")
    return known and reference.cut.features_type in LOG_MEL


def mix_log_mel(cut: Any, out: Array, fill: Fill, cut_id: str) -> None:
    first, *others = audible_tracks(cut)
    reference, frames = _reference_track(cut), first.cut.num_frames
    others = [track for track in others if track.cut.num_frames]

    def power_of(track: Any, into: Array | None = None) -> Array:
        values = np.empty((track.cut.num_frames, out.shape[1]), np.float32) if into is None else into
        fill(track.cut, values)
        np.exp(values, out=values)
        return values

    def scaled(power: Array, snr: float | None) -> Array:
        if snr is not None and energy > 0 and (own := float(power.sum())) > 0:
            power *= energy * 10 ** (-snr / 10) / own
        return power

    base = power_of(first, out[:frames] if frames <= len(out) else None)
    reference_power = base if reference is first else power_of(reference)
    energy = float(reference_power.sum()) if any(track.snr is not None for track in cut.tracks) else 0.0
    if reference is not first:
        scaled(base, first.snr)
    if frames > len(out):
        out[:] = base[: len(out)]
    out[frames:] = 0

    covered = frames  # Lhotse ignores the first track's offset
    for track in others:
        start = compute_num_frames(track.offset, first.cut.frame_shift, track.cut.sampling_rate)
        power = scaled(reference_power if track is reference else power_of(track), track.snr)
        part = out[start : start + len(power)]
        part += power[: len(part)]
        covered = max(covered, start + len(power))
        if track is others[0]:  # Lhotse floors after each track, but a sum never falls back under it
            np.maximum(out, EPSILON, out=out)
    if abs(covered - len(out)) > 1:
        raise FeaturesUnavailableError(
            f"Cut {cut_id!r} has tracks that cover {covered} frames, and a duration of {len(out)}. Check their offsets."
        )
    if covered < len(out):
        out[-1] = out[-2]
    with np.errstate(divide="ignore"):
        np.log(out, out=out)
