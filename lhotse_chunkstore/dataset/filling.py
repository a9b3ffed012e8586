"""Fills one cut's row of a batch, track by track, from storage or from the audio."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from lhotse.audio.utils import AudioLoadingError, DurationMismatchError
from lhotse.cut import MixedCut, PaddingCut
from lhotse.features.io import MemoryRawWriter
from lhotse.utils import LOG_EPSILON, fastcopy

from ..codec.layout import Array
from ..errors import ChunkStoreError, FeaturesUnavailableError
from ..storage.patience import Patience
from .extractors import Extractors, WrongExtractor
from .kinds import Origin
from .mixing import audible_tracks, can_mix, mix_log_mel
from .monitor import Event
from .planning import NoSource, sounding_leaves
from .proof import refusal
from .recomputing import compute, load_audio
from .stored import FailedRead, place, read_stored, why_unusable


class Filled(NamedTuple):
    #: Where each track came from.
    events: list[Event]
    #: Why the row could not be filled, if a track has neither features nor audio.
    lacking: NoSource | None = None


class RowFiller(NamedTuple):
    """Serves one batch, on any thread or process."""

    extractors: Extractors
    strict: bool
    recompute_stale: bool
    pad_direction: str
    patience: Patience

    def fill(self, cut: Any, row: Array) -> Filled:
        tracks = _TrackFiller(cut.id, self.extractors, self.strict, self.recompute_stale)
        try:
            tracks.fill_row(cut, row, self.pad_direction)
        except NoSource as error:
            return Filled(tracks.events, error)
        return Filled(tracks.events)

    def fill_on_worker(self, cut: Any, row: Array) -> Filled:
        """Another thread or process has yet to join the batch's group of reads."""
        with self.patience.shared():
            return self.fill(cut, row)


@dataclass
class _TrackFiller:
    """Serves one cut on one thread."""

    cut_id: str
    extractors: Extractors
    strict: bool
    recompute_stale: bool
    events: list[Event] = field(default_factory=list)

    def fill_row(self, cut: Any, row: Array, pad_direction: str) -> None:
        if isinstance(cut, (MixedCut, PaddingCut)) or pad_direction != "right":
            # Padding joins the mix, so Lhotse has to lay it out for the values to be Lhotse's.
            self._fill(cut.pad(num_frames=len(row), direction=pad_direction), row)
        else:
            frames = cut.num_frames
            self._fill_track(cut, row[:frames])
            row[frames:] = LOG_EPSILON

    def _fill(self, cut: Any, out: Array) -> None:
        if isinstance(cut, PaddingCut):
            out[:] = cut.feat_value
        elif not isinstance(cut, MixedCut):
            self._fill_track(cut, out)
        elif cut.transforms and cut.has_recording:
            self._compute(cut, sounding_leaves(cut)[0].features, out, "stale", "a transform applies to its whole mix")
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
        part = next(iter(sounding_leaves(cut)), None)
        if part is None:
            return cut
        writer, span = MemoryRawWriter(), {"start": 0, "duration": cut.duration}
        features = fastcopy(part.features, storage_type=writer.name, storage_key=writer.write("", values), **span)
        return fastcopy(part, features=features, **span)

    def _fill_track(self, cut: Any, out: Array) -> None:
        cause = why_unusable(cut, self.recompute_stale)
        if cause is None:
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
        self._compute(cut, cut.features, out, *cause)

    def _compute(self, cut: Any, features: Any, out: Array, cause: str, detail: str) -> None:
        track = "" if cut.id == self.cut_id else f"track {cut.id!r}: "
        origin = Origin.of(features)
        self.events.append(Event(cause, self.cut_id, track + detail, origin))
        try:
            if not cut.has_recording:
                raise AudioLoadingError("it has no recording")
            audio = load_audio(cut)
        except (AudioLoadingError, DurationMismatchError, OSError) as error:
            raise NoSource(
                f"{self._naming(cut)} has no usable features ({cause}: {detail}) and no usable audio "
                f"({str(error).partition(chr(10))[0]}). Restore either, or pass fault_tolerant=True to drop such cuts."
            ) from error
        try:
            extractor = self.extractors.for_kind(origin.kind)
        except WrongExtractor as wrong:
            raise refusal(self.cut_id, origin.kind, str(wrong)) from None
        values = compute(extractor, audio, len(out))
        if not place(values, out):
            raise FeaturesUnavailableError(
                f"{self._naming(cut)} needs features of shape {out.shape}, and the {extractor.name} extractor gave "
                f"{values.shape}. Pass the extractor that made the stored features, and one that keeps "
                "Lhotse's frame count (snip_edges=False)."
            )

    def _naming(self, track: Any) -> str:
        return f"Cut {self.cut_id!r}" + ("" if track.id == self.cut_id else f" (track {track.id!r})")
