"""Lays out one cut's slot: which track goes in which array, and how those are mixed. It reads no values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lhotse.features.io import MemoryRawWriter
from lhotse.utils import LOG_EPSILON

from ..codec.layout import Array
from ..features.extractors import Extractors
from ..features.lhotse_types import Cut, DataCut, Features, MixedCut, PaddingCut, fastcopy
from ..features.recomputing import tracks_of
from ..plugin.lhotse_internals import audible_tracks, trailing_padding_value
from .arrays import empty_features
from .mixing import LogMelMix, log_mel_reference
from .outcomes import Cause, FallbackReason
from .reading import TrackRead, reason_not_to_read
from .reads import start_read

_MIX_IS_TRANSFORMED = FallbackReason(Cause.STALE, "a transform applies to its whole mix")


class Computation(NamedTuple):
    """Fills ``out`` from the audio of ``cut``, with features of the kind that ``features`` describes."""

    cut: DataCut | MixedCut
    features: Features
    out: Array
    reason: FallbackReason


#: A cut and its frames, which Lhotse would count anew each time that it is asked.
CountedCut = tuple[Cut, int]


class SlotLayout:
    """Padding is written at once. Each ``out`` has as many frames as the cut or track that goes in it."""

    def __init__(
        self, counted: CountedCut, slot: Array, pad_direction: str, recompute_stale: bool, extractors: Extractors
    ) -> None:
        cut, frames = counted
        self.cut_id = cut.id
        self._extractors = extractors
        self._recompute_stale = recompute_stale
        self.sources: list[TrackRead | Computation] = []
        #: To be called in order, once every source has filled its array. A mix inside another comes first.
        self.mixes: list[Callable[[], None]] = []
        if isinstance(cut, (MixedCut, PaddingCut)) or pad_direction != "right":
            # Padding joins the mix, so Lhotse has to lay it out for the values to be Lhotse's.
            self._place(cut.pad(num_frames=len(slot), direction=pad_direction), slot)
        else:
            self._place_track(cut, slot[:frames])
            slot[frames:] = LOG_EPSILON

    def _place(self, cut: Cut, out: Array) -> None:
        if isinstance(cut, PaddingCut):
            out[:] = cut.feat_value
        elif not isinstance(cut, MixedCut):
            self._place_track(cut, out)
        elif cut.transforms and cut.has_recording:
            self.sources.append(Computation(cut, tracks_of(cut)[0].features, out, _MIX_IS_TRANSFORMED))
        else:
            self._place_mix(cut, out)

    def _place_track(self, track: DataCut, out: Array) -> None:
        reason = reason_not_to_read(track, self._recompute_stale)
        source = Computation(track, track.features, out, reason) if reason else start_read(track, out, self._extractors)
        self.sources.append(source)

    def _place_mix(self, cut: MixedCut, out: Array) -> None:
        audible = audible_tracks(cut.tracks)
        padding_value = trailing_padding_value(audible)
        if padding_value is not None:
            padded = audible[0].cut
            frames = padded.num_frames
            self._place(padded, out[:frames])
            out[frames:] = padding_value
        elif (reference := log_mel_reference(cut)) is not None:
            mix = LogMelMix(cut, reference, out, self._place, self.cut_id)
            self.mixes.append(mix.run)
        else:
            values = [self._place_aside(track.cut) for track in cut.tracks]
            self.mixes.append(partial(_mix_through_lhotse, cut, values, out))

    def _place_aside(self, cut: Cut) -> Array | None:
        if isinstance(cut, PaddingCut):
            return None
        values = empty_features(cut.num_frames, cut.num_features)
        self._place(cut, values)
        return values


def _mix_through_lhotse(cut: MixedCut, values: list[Array | None], out: Array) -> None:
    pairs = zip(cut.tracks, values, strict=True)
    tracks = [fastcopy(track, cut=_with_features_in_memory(track.cut, each)) for track, each in pairs]
    out[:] = fastcopy(cut, tracks=tracks).load_features()


def _with_features_in_memory(cut: Cut, values: Array | None) -> Cut:
    """A cut of the same length that holds its features."""
    tracks = tracks_of(cut)
    if values is None or not tracks:
        return cut
    template = tracks[0]
    writer = MemoryRawWriter()
    key = writer.write("", values)
    features = fastcopy(template.features, storage_type=writer.name, storage_key=key, start=0, duration=cut.duration)
    return fastcopy(template, features=features, start=0, duration=cut.duration)
