"""Mixes log-mel tracks as ``MixedCut.load_features`` does, in float32 and in the array that it is given.

Each track is turned from logarithms to powers, scaled to its SNR and added. The logarithm is taken once, at the end.
"""

from collections.abc import Callable

import numpy as np
from lhotse.utils import EPSILON

from ..backend.lhotse_internals import MOST_FRAMES_MENDED, audible_tracks, snr_reference_track
from ..codec.layout import Array
from ..errors import FeaturesUnavailableError
from .kinds import LOG_MEL_TYPES
from .lhotse_types import Cut, MixedCut, MixTrack, PaddingCut, compute_num_frames

#: Fills an array with a cut's features.
Fill = Callable[[Cut, Array], None]


def log_mel_reference(cut: MixedCut) -> MixTrack | None:
    """The track that the SNRs refer to, if ``mix_log_mel`` can mix this cut. If not, Lhotse has to."""
    reference = snr_reference_track(cut.tracks)
    if reference is None or isinstance(reference.cut, PaddingCut):
        return None
    return reference if reference.cut.features_type in LOG_MEL_TYPES else None


def mix_log_mel(cut: MixedCut, reference: MixTrack, out: Array, fill: Fill, cut_id: str) -> None:
    """``cut_id`` is for messages: it names the cut of the batch, which may hold this mix inside another."""
    first, *others = audible_tracks(cut.tracks)
    others = [track for track in others if track.cut.num_frames]
    first_frames = first.cut.num_frames
    first_fits = first_frames <= len(out)

    def power_of(track: MixTrack, into: Array | None = None) -> Array:
        values = np.empty((track.cut.num_frames, out.shape[1]), np.float32) if into is None else into
        fill(track.cut, values)
        np.exp(values, out=values)
        return values

    # Lhotse ignores the first track's offset.
    first_power = power_of(first, out[:first_frames] if first_fits else None)
    reference_power = first_power if reference is first else power_of(reference)
    has_snr = any(track.snr is not None for track in cut.tracks)
    reference_energy = float(reference_power.sum()) if has_snr else 0.0
    if reference is not first:
        _scale_to_snr(first_power, first.snr, reference_energy)
    if not first_fits:
        out[:] = first_power[: len(out)]
    out[first_frames:] = 0

    covered_frames = first_frames
    for track in others:
        start = compute_num_frames(track.offset, first.cut.frame_shift, track.cut.sampling_rate)
        power = reference_power if track is reference else power_of(track)
        _scale_to_snr(power, track.snr, reference_energy)
        overlap = out[start : start + len(power)]
        overlap += power[: len(overlap)]
        covered_frames = max(covered_frames, start + len(power))
        if track is others[0]:  # Lhotse floors after each track, but a sum never falls back under it
            np.maximum(out, EPSILON, out=out)

    if abs(covered_frames - len(out)) > MOST_FRAMES_MENDED:
        raise FeaturesUnavailableError(
            f"Cut {cut_id!r} has tracks that cover {covered_frames} frames, and a duration of {len(out)}. "
            "Check their offsets."
        )
    if covered_frames < len(out):
        out[-1] = out[-2]
    with np.errstate(divide="ignore"):
        np.log(out, out=out)


def _scale_to_snr(power: Array, snr: float | None, reference_energy: float) -> None:
    """Makes the energy of ``power`` lie ``snr`` decibels under the reference's. Silence in either leaves it alone."""
    if snr is not None and reference_energy > 0:
        energy = float(power.sum())
        if energy > 0:
            power *= reference_energy * 10 ** (-snr / 10) / energy
