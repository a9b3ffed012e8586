"""Gives every track of a cut a features manifest, so that Lhotse's own frame arithmetic applies. No I/O."""

from collections.abc import Iterable, Iterator

from ..archive.paths import settings_file_name
from ..features.extractors import Extractors
from ..features.kinds import NOT_STORED, FeatureKind
from ..features.lhotse_types import Cut, DataCut, Features, MixedCut, PaddingCut, compute_num_frames, fastcopy
from ..features.recomputing import tracks_of
from .outcomes import NoFeaturesOrAudio


def tracks_and_padding_of(cut: Cut) -> Iterator[DataCut | PaddingCut]:
    if isinstance(cut, MixedCut):
        for track in cut.tracks:
            yield from tracks_and_padding_of(track.cut)
    else:
        yield cut


class Planner:
    """Remembers the latest kind of stored features, for the cuts that have none."""

    def __init__(self, extractors: Extractors) -> None:
        self._extractors = extractors
        self._latest_kind: FeatureKind | None = None

    def batch_kind(self, cuts: Iterable[Cut]) -> FeatureKind | None:
        """The kind that a cut with no features follows: that of these cuts, or else the latest."""
        tracks = (track for cut in cuts for track in tracks_of(cut))
        self._latest_kind = _first_stored_kind(tracks) or self._latest_kind
        return self._latest_kind

    def with_features(self, cut: Cut, batch_kind: FeatureKind | None) -> Cut:
        """Returns a copy in which every track has a features manifest, or the cut itself if each already has."""
        if isinstance(cut, MixedCut):  # its own has_features looks at one track only
            complete = all(part.has_features for part in tracks_and_padding_of(cut))
        else:
            complete = cut.has_features
        if complete:
            return cut
        tracks = tracks_of(cut)
        for track in tracks:
            if not track.has_features and not track.has_recording:
                where = "" if track is cut else f" in its track {track.id!r}"
                raise NoFeaturesOrAudio(
                    f"Cut {cut.id!r} has neither features nor audio{where}. Attach a recording, or filter it out."
                )
        kind = _first_stored_kind(tracks) or batch_kind
        if kind is None:
            kind = self._extractors.own_kind(next(tracks_and_padding_of(cut)).sampling_rate)
        return _with_planned_features(cut, kind)


def _first_stored_kind(tracks: Iterable[DataCut]) -> FeatureKind | None:
    for track in tracks:
        if track.has_features:
            return FeatureKind.of(track.features)
    return None


def _with_planned_features(cut: Cut, kind: FeatureKind) -> Cut:
    if isinstance(cut, MixedCut):
        tracks = [fastcopy(track, cut=_with_planned_features(track.cut, kind)) for track in cut.tracks]
        return fastcopy(cut, tracks=tracks)
    if cut.has_features:
        return cut
    rate = cut.sampling_rate
    if rate != kind.sampling_rate:
        kind = kind.at_rate(rate)
    frames = compute_num_frames(cut.duration, kind.frame_shift, rate)
    if isinstance(cut, PaddingCut):
        return fastcopy(cut, num_frames=frames, num_features=kind.num_features, frame_shift=kind.frame_shift)
    features = Features(
        type=kind.type,
        num_frames=frames,
        num_features=kind.num_features,
        frame_shift=kind.frame_shift,
        sampling_rate=rate,
        start=cut.start,
        duration=cut.duration,
        storage_type=NOT_STORED,
        storage_path=settings_file_name(kind.settings_id),
        storage_key="",
    )
    return fastcopy(cut, features=features)
