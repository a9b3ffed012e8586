"""Fills one cut's slot in a batch, track by track, from storage or from the audio."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from lhotse.audio.utils import AudioLoadingError, DurationMismatchError
from lhotse.features.io import MemoryRawWriter
from lhotse.utils import LOG_EPSILON

from ..backend.lhotse_internals import audible_tracks, copy_frames, trailing_padding_value
from ..codec.layout import Array
from ..errors import ChunkStoreError, FeaturesUnavailableError
from ..storage.patience import Patience
from .extractors import Extractors, WrongExtractor, fallback_refused
from .kinds import FeatureGroup
from .lhotse_types import Cut, DataCut, Features, MixedCut, PaddingCut, fastcopy
from .mixing import log_mel_reference, mix_log_mel
from .outcomes import Cause, FallbackReason, NoFeaturesOrAudio, Outcome
from .planning import tracks_of
from .reading import FailedRead, read_stored, reason_not_to_read
from .recomputing import compute_features, load_audio

_MIX_IS_TRANSFORMED = FallbackReason(Cause.STALE, "a transform applies to its whole mix")


class SlotResult(NamedTuple):
    #: Where each track came from.
    outcomes: list[Outcome]
    #: Why the slot could not be filled. None if it was.
    failure: NoFeaturesOrAudio | None = None


class SlotFiller(NamedTuple):
    """Serves one batch, on any thread or process."""

    extractors: Extractors
    strict: bool
    recompute_stale: bool
    pad_direction: str
    patience: Patience

    def fill(self, cut: Cut, slot: Array) -> SlotResult:
        filler = _CutFiller(cut.id, self.extractors, self.strict, self.recompute_stale)
        try:
            filler.fill_padded(cut, slot, self.pad_direction)
        except NoFeaturesOrAudio as error:
            return SlotResult(filler.outcomes, error)
        return SlotResult(filler.outcomes)

    def fill_on_worker(self, cut: Cut, slot: Array) -> SlotResult:
        """For another thread or process, whose reads do not yet share the batch's patience with a store."""
        with self.patience.shared():
            return self.fill(cut, slot)


@dataclass
class _CutFiller:
    """Serves one cut on one thread. Each ``out`` has as many frames as the cut or track that goes in it."""

    cut_id: str
    extractors: Extractors
    strict: bool
    recompute_stale: bool
    outcomes: list[Outcome] = field(default_factory=list)

    def fill_padded(self, cut: Cut, slot: Array, pad_direction: str) -> None:
        if isinstance(cut, (MixedCut, PaddingCut)) or pad_direction != "right":
            # Padding joins the mix, so Lhotse has to lay it out for the values to be Lhotse's.
            self._fill(cut.pad(num_frames=len(slot), direction=pad_direction), slot)
        else:
            frames = cut.num_frames
            self._fill_track(cut, slot[:frames])
            slot[frames:] = LOG_EPSILON

    def _fill(self, cut: Cut, out: Array) -> None:
        if isinstance(cut, PaddingCut):
            out[:] = cut.feat_value
        elif not isinstance(cut, MixedCut):
            self._fill_track(cut, out)
        elif cut.transforms and cut.has_recording:
            self._recompute(cut, tracks_of(cut)[0].features, out, _MIX_IS_TRANSFORMED)
        else:
            self._fill_mix(cut, out)

    def _fill_mix(self, cut: MixedCut, out: Array) -> None:
        audible = audible_tracks(cut.tracks)
        padding_value = trailing_padding_value(audible)
        if padding_value is not None:
            padded = audible[0].cut
            frames = padded.num_frames
            self._fill(padded, out[:frames])
            out[frames:] = padding_value
        elif (reference := log_mel_reference(cut)) is not None:
            mix_log_mel(cut, reference, out, self._fill, self.cut_id)
        else:
            tracks = [fastcopy(track, cut=self._with_features_in_memory(track.cut)) for track in cut.tracks]
            out[:] = fastcopy(cut, tracks=tracks).load_features()

    def _with_features_in_memory(self, cut: Cut) -> Cut:
        """A cut of the same length that holds its features, for Lhotse to mix."""
        if isinstance(cut, PaddingCut):
            return cut
        values = np.empty((cut.num_frames, cut.num_features), np.float32)
        self._fill(cut, values)
        tracks = tracks_of(cut)
        if not tracks:
            return cut
        template = tracks[0]
        writer = MemoryRawWriter()
        key = writer.write("", values)
        features = fastcopy(
            template.features, storage_type=writer.name, storage_key=key, start=0, duration=cut.duration
        )
        return fastcopy(template, features=features, start=0, duration=cut.duration)

    def _fill_track(self, track: DataCut, out: Array) -> None:
        reason = reason_not_to_read(track, self.recompute_stale)
        if reason is None:
            try:
                read_stored(track, out)
            except FailedRead as failure:
                if self.strict:
                    raise self._strict_error(track, failure) from failure.__cause__
                reason = failure.reason
            else:
                self.outcomes.append(Outcome(Cause.STORED, self.cut_id))
                return
        self._recompute(track, track.features, out, reason)

    def _strict_error(self, track: DataCut, failure: FailedRead) -> ChunkStoreError:
        """One of our own errors keeps its class."""
        original = failure.__cause__
        error_class = type(original) if isinstance(original, ChunkStoreError) else FeaturesUnavailableError
        cause, detail = failure.reason
        return error_class(f"{self._name_in_message(track)} has {cause.value} features: {detail}")

    def _recompute(self, cut: DataCut | MixedCut, features: Features, out: Array, reason: FallbackReason) -> None:
        """Fills ``out`` from the audio, with features of the kind that ``features`` describes."""
        group = FeatureGroup.of(features)
        which_track = "" if cut.id == self.cut_id else f"track {cut.id!r}: "
        self.outcomes.append(Outcome(reason.cause, self.cut_id, which_track + reason.detail, group))
        try:
            audio = load_audio(cut)
        except (AudioLoadingError, DurationMismatchError, OSError) as error:
            first_line = str(error).partition("\n")[0]
            raise NoFeaturesOrAudio(
                f"{self._name_in_message(cut)} has no usable features ({reason.cause.value}: {reason.detail}) "
                f"and no usable audio ({first_line}). Restore either, or pass fault_tolerant=True to drop such cuts."
            ) from error
        try:
            extractor = self.extractors.for_kind(group.kind)
        except WrongExtractor as wrong:
            raise fallback_refused(self.cut_id, group.kind, str(wrong)) from None
        values = compute_features(extractor, audio, len(out))
        if not copy_frames(values, out):
            raise FeaturesUnavailableError(
                f"{self._name_in_message(cut)} needs features of shape {out.shape}, and the {extractor.name} extractor "
                f"gave {values.shape}. Pass the extractor that made the stored features, and one that keeps "
                "Lhotse's frame count (snip_edges=False)."
            )

    def _name_in_message(self, track: Cut) -> str:
        if track.id == self.cut_id:
            return f"Cut {self.cut_id!r}"
        return f"Cut {self.cut_id!r} (track {track.id!r})"
