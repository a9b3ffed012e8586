"""The input strategy, ``PrecomputedWithFallback``, which takes each batch through these steps.

1. Planning gives every track a features manifest, so that Lhotse's own frame arithmetic applies. It does no I/O.
2. The kinds of features are checked against each other and the extractor, and their saved settings are found.
3. The slots are filled. A cut that fails is dropped or raises.
4. Whatever was computed is let through only if the extractor is proven for it.
5. The monitor counts where each track came from.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol, cast

import lhotse.cut
import torch
from lhotse import CutSet, FeatureExtractor
from lhotse.dataset import PrecomputedFeatures

from ..archive.names import settings_file_name
from ..errors import FeaturesUnavailableError
from ..features.computation import tracks_of
from ..features.extractors import Extractors, default_extractor
from ..features.kinds import NOT_STORED, FeatureGroup, FeatureKind, file_of
from ..features.lhotse_types import Cut, DataCut, Features, MixedCut, PaddingCut, compute_num_frames, fastcopy
from ..features.proof import Prover, TracksByGroup
from ..features.saved_settings import SettingsFinder, usual_settings
from ..features.stored import read_samples
from ..storage.outages import OutageBudget
from .batch import ExecutorType, NoFeaturesOrAudio, SlotFiller, SlotResult, fallback_refused, fill_slots
from .memory import empty_tensor
from .monitor import Monitor, TrackOutcome

#: The sampling rate of Lhotse's ``FbankConfig()``.
_DEFAULT_RATE = 16000


class _Allocator(Protocol):
    def __call__(self, *shape: int) -> torch.Tensor: ...


class _BatchCut(NamedTuple):
    """One cut of a batch, as it was given and as it is planned."""

    #: The cut as the caller gave it, which is how it is returned.
    given: Cut
    #: The same cut, with a features manifest for every track.
    planned: Cut
    #: The number of its frames, which Lhotse would count anew each time that it is asked.
    num_frames: int


class _Example(NamedTuple):
    """The features that a cut follows if it has none."""

    kind: FeatureKind
    storage_type: str


class PrecomputedWithFallback(PrecomputedFeatures):
    """An input strategy that batches stored features, with a fallback to the audio.

    Features that are absent, stale or unreadable are computed from the audio.

    :param extractor: computes what is missing. By default it is built from the settings that ``extract``
        saved, or from the stored features' manifest, or is an 80-bin ``Fbank``. One that is built from a
        manifest is used only once it has reproduced stored features.
        A number here is ``num_workers``, and the next argument is then ``executor_type``, as in
        ``PrecomputedFeatures``.
    :param num_workers: threads that fill a batch.
    :param executor_type: what those workers are, as in ``PrecomputedFeatures``.
    :param fault_tolerant: drop a cut that has neither features nor audio, and return the cuts that
        remain as a third item.
    :param strict: raise at the first failed read. Features that are absent or stale are still computed.
    :param max_failure_rate: raise when more than this share of reads has failed.
    :param min_reads: the share is taken of at least this many reads.
    :param recompute_stale: False trusts the features of clipped or compressed audio, for when
        they were extracted after the transform.
    """

    def __init__(
        self,
        extractor: FeatureExtractor | int | None = None,
        num_workers: int | ExecutorType = 0,
        executor_type: ExecutorType = ThreadPoolExecutor,
        *,
        fault_tolerant: bool = False,
        strict: bool = False,
        max_failure_rate: float | None = None,
        min_reads: int = 100,
        recompute_stale: bool = True,
    ) -> None:
        if isinstance(extractor, int):  # PrecomputedFeatures(num_workers, executor_type), with the class renamed
            executor_type = cast(ExecutorType, num_workers or executor_type)  # checked below
            num_workers = extractor
            extractor = None
        if extractor is not None and not hasattr(extractor, "extract"):
            raise TypeError(f"extractor must be a Lhotse FeatureExtractor, such as Fbank(), not {extractor!r}.")
        if not callable(executor_type):
            raise TypeError(f"executor_type must be a class, such as ThreadPoolExecutor, not {executor_type!r}.")
        if max_failure_rate is not None and not 0 <= max_failure_rate <= 1:
            raise ValueError(f"max_failure_rate is a share from 0 to 1, not {max_failure_rate}.")
        super().__init__(num_workers=num_workers)
        self.fault_tolerant = fault_tolerant
        self.strict = strict
        self.recompute_stale = recompute_stale
        self._pool_type = executor_type
        self._allocate: _Allocator = empty_tensor
        self._extractors = Extractors(extractor)
        self._settings_finder = SettingsFinder() if extractor is None else None
        self._planner = _Planner(self._extractors)
        self._prover = Prover(self._extractors, functools.partial(read_samples, self._extractors, recompute_stale))
        self._monitor = Monitor(max_failure_rate, min_reads)

    @property
    def extractor(self) -> FeatureExtractor:
        """The extractor that was given, or else the default at 16 kHz. Lhotse reads its frame shift."""
        return self._extractors.given or default_extractor(_DEFAULT_RATE)

    def counts(self) -> dict[str, int]:
        """Returns the number of tracks served so far by cause, over this process and its DataLoader workers."""
        return {str(cause): count for cause, count in self._monitor.counts().items()}

    def num_frames(self, cut: lhotse.cut.Cut) -> int:
        """Returns the length that the cut has in a batch, with or without stored features. It reads no file."""
        (planned,) = self._with_features([cut])
        return int(planned.num_frames)

    def __call__(
        self, cuts: CutSet, pad_direction: str = "right"
    ) -> tuple[torch.Tensor, torch.Tensor] | tuple[torch.Tensor, torch.Tensor, CutSet]:
        """Returns ``(features, lengths)``, or with ``fault_tolerant`` ``(features, lengths, cuts)``."""
        if pad_direction not in ("left", "right", "both"):
            raise ValueError(f"pad_direction must be 'left', 'right' or 'both', not {pad_direction!r}.")
        outcomes: list[TrackOutcome] = []
        batch_cuts = self._plan(list(cuts), outcomes)
        tracks = _tracks_by_group(batch_cuts)
        stored = {group: each for group, each in tracks.items() if group.files is not None}
        self._check_kinds(tracks)
        outage_budget = OutageBudget()
        filler = SlotFiller(self._extractors, self.strict, self.recompute_stale, pad_direction, outage_budget)
        with outage_budget.shared():
            self._find_settings(tracks)
            self._prover.observe(stored)
            while batch_cuts:
                features, results = self._fill(batch_cuts, filler)
                if not any(result.failure for result in results):
                    outcomes += self._check_computed(results, stored)
                    break
                # Without the failed cuts the batch may be shorter, so the others are filled again.
                batch_cuts = self._drop_failed(batch_cuts, results, outcomes)
        self._monitor.record(outcomes)
        if not batch_cuts:
            why = outcomes[-1].detail if outcomes else "It was empty."
            raise FeaturesUnavailableError(f"No cut is left in the batch. {why}")
        lengths = torch.tensor([cut.num_frames for cut in batch_cuts], dtype=torch.int)
        if self.fault_tolerant:
            return features, lengths, CutSet.from_cuts(cut.given for cut in batch_cuts)
        return features, lengths

    def supervision_intervals(self, cuts: CutSet, *args: object, **kwargs: object) -> dict[str, torch.Tensor]:
        """Returns what Lhotse's method does, for its arguments. It also serves cuts that have no stored features."""
        intervals: dict[str, torch.Tensor] = super().supervision_intervals(self._with_features(cuts), *args, **kwargs)
        return intervals

    def supervision_masks(self, cuts: CutSet, *args: object, **kwargs: object) -> torch.Tensor:
        """Returns what Lhotse's method does, for its arguments. It also serves cuts that have no stored features."""
        masks: torch.Tensor = super().supervision_masks(self._with_features(cuts), *args, **kwargs)
        return masks

    def _with_features(self, cuts: Iterable[Cut]) -> list[Cut]:
        cuts = list(cuts)
        example = self._planner.batch_example(cuts)
        return [self._planner.with_features(cut, example) for cut in cuts]

    def _plan(self, cuts: list[Cut], outcomes: list[TrackOutcome]) -> list[_BatchCut]:
        """Returns the cuts that can be planned, and adds to ``outcomes`` for each that is dropped."""
        example = self._planner.batch_example(cuts)
        batch_cuts = []
        for cut in cuts:
            try:
                planned = self._planner.with_features(cut, example)
                batch_cuts.append(_BatchCut(cut, planned, planned.num_frames))
            except NoFeaturesOrAudio as error:
                outcomes.append(self._drop_or_raise(cut, error))
        return batch_cuts

    def _check_kinds(self, tracks: TracksByGroup) -> None:
        """Raises if the kinds do not suit each other or the extractor: on the first batch, not a week later."""
        examples = list({group.kind: members[0] for group, members in tracks.items()}.items())
        for kind, track in examples:
            self._extractors.check_sizes(kind, track)
            first_kind, first = examples[0]
            if not kind.can_share_batch_with(first_kind):
                raise FeaturesUnavailableError(
                    f"Cut {first.id!r} has {first_kind}, and cut {track.id!r} has {kind}. A batch holds one kind: "
                    "extract both alike, or batch them apart."
                )

    def _find_settings(self, tracks: TracksByGroup) -> None:
        """Looks for the saved settings of each kind that has none yet.

        It does so at the first sight of their features, since the folder may be gone by the time that they are needed.
        """
        saved = self._extractors.saved
        for (kind, files), members in tracks.items():
            if self._settings_finder and kind.settings_id and kind.settings_id not in saved:
                archive = str(members[0].features.storage_path) if files else None
                settings = self._settings_finder.find(kind.settings_id, archive) or usual_settings(kind)
                if settings:
                    saved[kind.settings_id] = settings
                    self._prover.forget(kind.settings_id)

    def _fill(self, batch_cuts: list[_BatchCut], filler: SlotFiller) -> tuple[torch.Tensor, list[SlotResult]]:
        """Returns a new batch that is filled with the cuts, and the result of each slot."""
        first = batch_cuts[0].planned
        width = first.num_features
        for cut in batch_cuts:  # _check_kinds misses a padding cut, which has a width and no kind
            if cut.planned.num_features != width:
                raise FeaturesUnavailableError(
                    f"Cut {first.id!r} has features of width {width}, and cut {cut.given.id!r} of width "
                    f"{cut.planned.num_features}. Batch them apart."
                )
        longest = max(cut.num_frames for cut in batch_cuts)
        features = self._allocate(len(batch_cuts), longest, width)
        planned = [(cut.planned, cut.num_frames) for cut in batch_cuts]
        results = fill_slots(filler, planned, features.numpy(), self.num_workers, self._pool_type)
        return features, results

    def _check_computed(self, results: list[SlotResult], stored: TracksByGroup) -> list[TrackOutcome]:
        """Returns the outcomes. Raises if any track was computed by an extractor that cannot be trusted for it."""
        outcomes = [outcome for result in results for outcome in result.outcomes]
        computed = [(each, each.computed_for) for each in outcomes if each.computed_for is not None]
        if not computed:
            return outcomes
        failed = {outcome.track_id for outcome, _ in computed}
        intact = {group: [track for track in tracks if track.id not in failed] for group, tracks in stored.items()}
        asked = set()
        for outcome, features in computed:
            group, file = FeatureGroup.of(features), file_of(features)
            if (group, file) in asked:
                continue
            asked.add((group, file))
            if group.files is None:
                refusal = self._prover.refusal_for_absent(group.kind, intact)
            else:
                refusal = self._prover.refusal_for_lost(group, file, intact)
            if refusal:
                raise fallback_refused(outcome, group.kind, refusal)
        return outcomes

    def _drop_failed(
        self, batch_cuts: list[_BatchCut], results: list[SlotResult], outcomes: list[TrackOutcome]
    ) -> list[_BatchCut]:
        """Returns the cuts that were filled, and adds to ``outcomes`` for the others."""
        kept = []
        for cut, result in zip(batch_cuts, results, strict=True):
            if result.failure is None:
                kept.append(cut)
            else:
                outcomes.extend(result.outcomes)
                outcomes.append(self._drop_or_raise(cut.given, result.failure))
        return kept

    def _drop_or_raise(self, cut: Cut, error: NoFeaturesOrAudio) -> TrackOutcome:
        if not self.fault_tolerant:
            raise FeaturesUnavailableError(str(error)) from error.__cause__
        return TrackOutcome("dropped", cut.id, str(error))


def allocating_with(strategy: PrecomputedWithFallback, allocate: _Allocator) -> PrecomputedWithFallback:
    """Returns a strategy that gets its batches' memory from ``allocate``, and shares all else with this one."""
    other = copy.copy(strategy)
    other._allocate = allocate
    return other


class _Planner:
    """The planner of cuts, which gives every track a features manifest.

    It remembers the latest stored features, as the example for the cuts that have none.
    """

    def __init__(self, extractors: Extractors) -> None:
        self._extractors = extractors
        self._latest: _Example | None = None

    def batch_example(self, cuts: Iterable[Cut]) -> _Example | None:
        """Returns what a cut with no features follows: the features of these cuts, or else the latest."""
        tracks = (track for cut in cuts for track in tracks_of(cut))
        self._latest = _first_example(tracks) or self._latest
        return self._latest

    def with_features(self, cut: Cut, batch_example: _Example | None) -> Cut:
        """Returns a copy in which every track has a features manifest, or the cut itself if each already has."""
        if isinstance(cut, MixedCut):  # its own has_features looks at one track only
            complete = all(part.has_features for part in _tracks_and_padding_of(cut))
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
        example = _first_example(tracks) or batch_example
        if example is None:
            rate = next(_tracks_and_padding_of(cut)).sampling_rate
            kind = self._extractors.own_kind(rate, max((track.num_channels for track in tracks), default=1))
            example = _Example(kind, NOT_STORED)
        return _with_planned_features(cut, example)


def _tracks_by_group(batch_cuts: list[_BatchCut]) -> TracksByGroup:
    tracks: TracksByGroup = defaultdict(list)
    for cut in batch_cuts:
        for track in tracks_of(cut.planned):
            tracks[FeatureGroup.of(track.features)].append(track)
    return tracks


def _tracks_and_padding_of(cut: Cut) -> Iterator[DataCut | PaddingCut]:
    """Yields every cut in a cut that is not a mix."""
    if isinstance(cut, MixedCut):
        for track in cut.tracks:
            yield from _tracks_and_padding_of(track.cut)
    else:
        yield cut


def _first_example(tracks: Iterable[DataCut]) -> _Example | None:
    for track in tracks:
        if track.has_features:
            return _Example(FeatureKind.of(track.features), track.features.storage_type)
    return None


def _with_planned_features(cut: Cut, example: _Example) -> Cut:
    """Returns the cut with a manifest like the example's, and no array, for each track that has no features."""
    if isinstance(cut, MixedCut):
        tracks = [fastcopy(track, cut=_with_planned_features(track.cut, example)) for track in cut.tracks]
        return fastcopy(cut, tracks=tracks)
    if cut.has_features:
        return cut
    kind, rate = example.kind, cut.sampling_rate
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
        storage_key=example.storage_type,
    )
    return fastcopy(cut, features=features)
