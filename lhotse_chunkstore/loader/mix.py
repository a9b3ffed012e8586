"""The mixing of log-mel tracks, as ``MixedCut.load_features`` does it, but in float32 and into a given array.

Each track is turned from logarithms to powers, scaled to its SNR and added. The logarithm is taken once, at the end.
"""

from collections.abc import Callable
from typing import NamedTuple

from lhotse.utils import EPSILON

from ..codec import powers
from ..codec.engine import ENGINE
from ..codec.layout import Array
from ..errors import FeaturesUnavailableError
from ..features.lhotse_types import Cut, MixedCut, MixTrack, PaddingCut, compute_num_frames
from ..features.types import feature_type
from ..manifests.timing import MOST_FRAMES_MENDED
from ..plugin.lhotse_internals import audible_tracks, snr_reference_track
from ..plurals import counted
from .memory import empty_features

#: A function that arranges for an array to be filled with a cut's features.
_Place = Callable[[Cut, Array], None]


def log_mel_reference(cut: MixedCut) -> MixTrack | None:
    """Returns the track that the SNRs refer to, or None if ``LogMelMix`` cannot mix this cut and Lhotse has to."""
    reference = snr_reference_track(cut.tracks)
    if reference is None or isinstance(reference.cut, PaddingCut):
        return None
    return reference if feature_type(reference.cut.features_type).is_log_mel else None


class LogMelMix:
    """The mix of one cut. Making it places its tracks, and ``run`` mixes them once their arrays are filled.

    ``cut_id`` is for messages: it names the cut of the batch, which may hold this mix inside another.
    """

    def __init__(self, cut: MixedCut, reference: MixTrack, out: Array, place: _Place, cut_id: str) -> None:
        def layer_of(track: MixTrack, frames: int, first_frame: int, into: Array | None = None) -> _Layer:
            values = empty_features(frames, out.shape[1]) if into is None else into
            place(track.cut, values)
            return _Layer(track, values, first_frame)

        self._out, self._cut_id = out, cut_id
        first, *others = audible_tracks(cut.tracks)
        frames, shift = first.cut.num_frames, first.cut.frame_shift
        in_place = out[:frames] if frames <= len(out) else None
        self._layers = [layer_of(first, frames, 0, in_place)]  # Lhotse ignores the first track's offset
        self._reference = self._layers[0] if reference is first else layer_of(reference, reference.cut.num_frames, 0)
        for track in others:
            frames = track.cut.num_frames
            if not frames:
                continue
            start = compute_num_frames(track.offset, shift, track.cut.sampling_rate)
            if track is reference:
                self._layers.append(self._reference._replace(first_frame=start))
            else:
                self._layers.append(layer_of(track, frames, start))

    def run(self) -> None:
        """Writes the mix into ``out``. It uses up the values in the tracks' arrays."""
        out, layers, reference = self._out, self._layers, self._reference
        covered_frames = max(layer.first_frame + len(layer.values) for layer in layers)
        if abs(covered_frames - len(out)) > MOST_FRAMES_MENDED:
            raise FeaturesUnavailableError(
                f"Cut {self._cut_id!r} has tracks that cover {counted(covered_frames, 'frame[s]')}, and a duration of "
                f"{len(out):,}. Check their offsets."
            )
        # Lhotse pads on the left by mixing. With NumPy's rounding, a cut that is only padded stays exactly Lhotse's.
        is_only_padded = sum(not isinstance(layer.track.cut, PaddingCut) for layer in layers) == 1
        kernel = powers if is_only_padded else ENGINE.kernel
        reference_energy = kernel.exponentiate(reference.values)
        terms: list[powers.Term] = []
        for track, values, first_frame in layers:
            energy = reference_energy if track is reference.track else kernel.exponentiate(values)
            is_base = track is reference.track and not terms
            gain = 1.0 if is_base else _gain(energy, track.snr, reference_energy)
            terms.append(powers.Term(values, first_frame * out.shape[1], gain))
        # Lhotse floors after each track, but a sum never falls back under the floor.
        kernel.log_of_sum(terms, EPSILON, out)
        if covered_frames < len(out):
            out[-1] = out[-2]


class _Layer(NamedTuple):
    """A track of a mix, and the array that holds its features."""

    track: MixTrack
    values: Array
    first_frame: int


def _gain(energy: float, snr: float | None, reference_energy: float) -> float:
    """Returns the factor that puts an energy ``snr`` decibels under the reference's, or 1 if either is silent."""
    if snr is None or not (reference_energy > 0 and energy > 0):
        return 1.0
    return reference_energy * 10 ** (-snr / 10) / energy
