"""Gives every track of a cut a features manifest, so that Lhotse's own frame arithmetic applies. No I/O."""

from collections.abc import Iterable, Iterator
from typing import Any

from lhotse import Features
from lhotse.cut import MixedCut, PaddingCut
from lhotse.utils import compute_num_frames, fastcopy

from ..errors import FeaturesUnavailableError
from .extractors import Extractors
from .kinds import Kind

#: The storage type of features that exist only as a plan.
NOT_STORED = "not-stored"


class NoSource(FeaturesUnavailableError):
    """The cut has neither usable features nor usable audio."""


def leaves(cut: Any) -> Iterator[Any]:
    if isinstance(cut, MixedCut):
        for track in cut.tracks:
            yield from leaves(track.cut)
    else:
        yield cut


def sounding_leaves(cut: Any) -> list[Any]:
    if isinstance(cut, MixedCut):
        return [part for track in cut.tracks for part in sounding_leaves(track.cut)]
    return [] if isinstance(cut, PaddingCut) else [cut]


class Planner:
    """Remembers the latest kind of stored features, for the cuts that have none."""

    def __init__(self, extractors: Extractors) -> None:
        self._extractors = extractors
        self._latest: Kind | None = None

    def batch_kind(self, cuts: Iterable[Any]) -> Kind | None:
        """The kind that a cut with no features follows: that of these cuts, or else the latest."""
        parts = (part for cut in cuts for part in sounding_leaves(cut))
        self._latest = next((Kind.of(part.features) for part in parts if part.has_features), self._latest)
        return self._latest

    def with_features(self, cut: Any, kind: Kind | None) -> Any:
        """Returns the cut itself when every track has features."""
        if all(part.has_features for part in leaves(cut)) if isinstance(cut, MixedCut) else cut.has_features:
            return cut
        sounding = sounding_leaves(cut)
        for part in sounding:
            if not part.has_features and not part.has_recording:
                track = "" if part is cut else f" in its track {part.id!r}"
                raise NoSource(
                    f"Cut {cut.id!r} has neither features nor audio{track}. Attach a recording, or filter it out."
                )
        kind = next((Kind.of(part.features) for part in sounding if part.has_features), kind)
        return _planned(cut, kind or self._extractors.own_kind(next(leaves(cut)).sampling_rate))


def _planned(cut: Any, kind: Kind) -> Any:
    if isinstance(cut, MixedCut):
        return fastcopy(cut, tracks=[fastcopy(track, cut=_planned(track.cut, kind)) for track in cut.tracks])
    if cut.has_features:
        return cut
    rate = cut.sampling_rate
    if rate != kind.sampling_rate:
        kind = kind.at_rate(rate)
    frames = compute_num_frames(cut.duration, kind.frame_shift, rate)
    sizes = {"num_frames": frames, "num_features": kind.num_features, "frame_shift": kind.frame_shift}
    if isinstance(cut, PaddingCut):
        return fastcopy(cut, **sizes)
    storage = {"storage_type": NOT_STORED, "storage_path": "", "storage_key": ""}
    features = Features(type=kind.type, sampling_rate=rate, start=cut.start, duration=cut.duration, **sizes, **storage)
    return fastcopy(cut, features=features)
