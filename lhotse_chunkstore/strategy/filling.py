"""Fills one cut's row of a batch, track by track, from storage or from the audio."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lhotse.audio.utils import AudioLoadingError, DurationMismatchError
from lhotse.cut import MixedCut, PaddingCut
from lhotse.features.io import MemoryRawWriter
from lhotse.utils import LOG_EPSILON, fastcopy

from ..codec.layout import Array
from ..errors import ChunkStoreError, FeaturesUnavailableError
from .extractors import Kind, check_agreement, extractor_like
from .mixing import audible_tracks, can_mix, mix_log_mel
from .monitor import Event
from .planning import NOT_STORED, NoSource, leaves
from .stored import FailedRead, place, read_stored

#: Lhotse applies these to the audio and keeps the features of before.
_STALING_TRANSFORMS = ("Clipping", "Compress")
_SHORTEST_AUDIO = 0.05


@dataclass
class RowFiller:
    """Serves one cut on one thread. ``events`` says where each track came from."""

    cut_id: str
    extractor: Any
    strict: bool
    recompute_stale: bool
    events: list[Event] = field(default_factory=list)

    def fill_row(self, cut: Any, frames: int, row: Array, pad_direction: str) -> None:
        if isinstance(cut, (MixedCut, PaddingCut)) or pad_direction != "right":
            # Padding joins the mix, so Lhotse has to lay it out for the values to be Lhotse's.
            self._fill(cut.pad(num_frames=len(row), direction=pad_direction), row)
        else:
            self._fill_track(cut, row[:frames])
            row[frames:] = LOG_EPSILON

    def _fill(self, cut: Any, out: Array) -> None:
        if isinstance(cut, PaddingCut):
            out[:] = cut.feat_value
        elif not isinstance(cut, MixedCut):
            self._fill_track(cut, out)
        elif cut.transforms and cut.has_recording:
            first = next(part for part in leaves(cut) if not isinstance(part, PaddingCut))
            self._compute(cut, first.features, out, "stale", "a transform applies to its whole mix")
        else:
            self._fill_mix(cut, out)

    def _fill_mix(self, cut: Any, out: Array) -> None:
        first, *others = audible_tracks(cut)
        if first.snr is None and others and all(isinstance(track.cut, PaddingCut) for track in others):
            frames = first.cut.num_frames
            self._fill(first.cut, out[:frames])
            out[frames:] = others[0].cut.feat_value
        elif can_mix(cut):
            mix_log_mel(cut, out, self._fill, self.cut_id)
        else:
            tracks = [fastcopy(track, cut=self._in_memory(track.cut)) for track in cut.tracks]
            out[:] = fastcopy(cut, tracks=tracks).load_features()

    def _in_memory(self, cut: Any) -> Any:
        """A cut of the same length that holds its features, for Lhotse to mix."""
        if isinstance(cut, PaddingCut):
            return cut
        values = np.empty((cut.num_frames, cut.num_features), np.float32)
        self._fill(cut, values)
        part = next((part for part in leaves(cut) if not isinstance(part, PaddingCut)), None)
        if part is None:
            return cut
        writer, span = MemoryRawWriter(), {"start": 0, "duration": cut.duration}
        features = fastcopy(part.features, storage_type=writer.name, storage_key=writer.write("", values), **span)
        return fastcopy(part, features=features, **span)

    def _fill_track(self, cut: Any, out: Array) -> None:
        features = cut.features
        transforms = cut.recording.transforms if cut.recording is not None else None
        if features.storage_type in (NOT_STORED, "shar"):
            cause = ("perturbed", "its audio is transformed") if transforms else ("absent", "no features are stored")
        elif transforms and self.recompute_stale and any(_name_of(each) in _STALING_TRANSFORMS for each in transforms):
            cause = "stale", "its audio is clipped or compressed"
        else:
            try:
                read_stored(cut, out)
                self.events.append(Event("stored", self.cut_id, ""))
                return
            except FailedRead as failure:
                if self.strict:
                    error = failure.__cause__
                    kind = type(error) if isinstance(error, ChunkStoreError) else FeaturesUnavailableError
                    raise kind(f"{self._naming(cut)} has {failure.cause} features: {failure.detail}") from error
                cause = failure.cause, failure.detail
        self._compute(cut, features, out, *cause)

    def _compute(self, cut: Any, features: Any, out: Array, cause: str, detail: str) -> None:
        track = "" if cut.id == self.cut_id else f"track {cut.id!r}: "
        self.events.append(Event(cause, self.cut_id, track + detail))
        try:
            if not cut.has_recording:
                raise AudioLoadingError("it has no recording")
            samples = cut.load_audio()
        except (AudioLoadingError, DurationMismatchError, OSError) as error:
            raise NoSource(
                f"{self._naming(cut)} has no usable features ({cause}: {detail}) and no usable audio "
                f"({str(error).partition(chr(10))[0]}). Restore either, or pass fault_tolerant=True to drop such cuts."
            ) from error
        kind = Kind.of(features)
        extractor = self.extractor or extractor_like(kind)
        check_agreement(extractor, kind, self.cut_id)
        # Truncating a mix can leave a sliver of a track, too short for an extractor's window.
        lacking = max(0, round(_SHORTEST_AUDIO * cut.sampling_rate) - samples.shape[-1]) if len(out) < 2 else 0
        if lacking:
            samples = np.pad(samples, [(0, 0), (0, lacking)], "symmetric" if samples.size else "constant")
        values = extractor.extract(samples, cut.sampling_rate)
        values = values if isinstance(values, np.ndarray) else values.detach().cpu().numpy()
        if not place(values[: len(out)] if lacking else values, out):
            raise FeaturesUnavailableError(
                f"{self._naming(cut)} needs features of shape {out.shape}, and the {extractor.name} extractor gave "
                f"{values.shape}. Use one that keeps Lhotse's frame count (snip_edges=False)."
            )

    def _naming(self, track: Any) -> str:
        return f"Cut {self.cut_id!r}" + ("" if track.id == self.cut_id else f" (track {track.id!r})")


def _name_of(transform: Any) -> str:
    return str(transform["name"]) if isinstance(transform, dict) else type(transform).__name__
