"""``PrecomputedWithFallback``."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from lhotse import CutSet
from lhotse.dataset import PrecomputedFeatures

from ..errors import FeaturesUnavailableError
from ..storage.patience import Patience
from .extractors import Extractors, default_extractor
from .filling import Filled, RowFiller
from .kinds import Origin
from .monitor import Event, Monitor
from .planning import NoSource, Planner, sounding_leaves
from .pools import fill_rows
from .proof import Prover


class _Row(NamedTuple):
    cut: Any
    planned: Any
    frames: int


class PrecomputedWithFallback(PrecomputedFeatures):
    """Batches stored features, and computes from the audio those that are absent, stale or unreadable.

    :param extractor: computes what is missing. By default it is built from the stored features'
        manifest, or is an 80-bin ``Fbank``. Either way it is tried on a stored cut first.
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
        extractor: Any = None,
        num_workers: Any = 0,
        executor_type: Any = ThreadPoolExecutor,
        *,
        fault_tolerant: bool = False,
        strict: bool = False,
        max_failure_rate: float | None = None,
        min_reads: int = 100,
        recompute_stale: bool = True,
    ) -> None:
        if isinstance(extractor, int):  # PrecomputedFeatures(num_workers, executor_type), with the class renamed
            extractor, num_workers, executor_type = None, extractor, num_workers or executor_type
        if extractor is not None and not hasattr(extractor, "extract"):
            raise TypeError(f"extractor must be a Lhotse FeatureExtractor, such as Fbank(), not {extractor!r}.")
        if not callable(executor_type):
            raise TypeError(f"executor_type must be a class, such as ThreadPoolExecutor, not {executor_type!r}.")
        if max_failure_rate is not None and not 0 <= max_failure_rate <= 1:
            raise ValueError(f"max_failure_rate is a share from 0 to 1, not {max_failure_rate}.")
        super().__init__(num_workers=num_workers)
        self.fault_tolerant, self.strict, self.recompute_stale = fault_tolerant, strict, recompute_stale
        self._pool_type = executor_type
        self._extractors = Extractors(extractor)
        self._planner, self._prover = Planner(self._extractors), Prover(self._extractors, recompute_stale)
        self._monitor = Monitor(max_failure_rate, min_reads)

    @property
    def extractor(self) -> Any:
        """The extractor that was given, or else the default at 16 kHz. Lhotse reads its frame shift."""
        return self._extractors.given or default_extractor(16000)

    def counts(self) -> dict[str, int]:
        """Tracks served so far by cause, over this process and its DataLoader workers."""
        return self._monitor.counts()

    def num_frames(self, cut: Any) -> int:
        """The length that the cut has in a batch, with or without stored features. It reads no file."""
        return int(self._planned([cut])[0].num_frames)

    def __call__(self, cuts: CutSet, pad_direction: str = "right") -> tuple[Any, ...]:
        """Returns ``(features, lengths)``, or with ``fault_tolerant`` ``(features, lengths, cuts)``."""
        if pad_direction not in ("left", "right", "both"):
            raise ValueError(f"pad_direction must be 'left', 'right' or 'both', not {pad_direction!r}.")
        rows, events = self._plan(list(cuts))
        tracks = self._tracks_by_origin(rows)
        patience = Patience()
        filler = RowFiller(self._extractors, self.strict, self.recompute_stale, pad_direction, patience)
        with patience.shared():
            self._prover.look_in_passing(tracks)
            while rows:
                batch, outcomes = self._fill(rows, filler)
                if not any(each.lacking for each in outcomes):
                    events += self._vouched([event for each in outcomes for event in each.events], tracks)
                    self._monitor.record(events)
                    result = batch, torch.tensor([row.frames for row in rows], dtype=torch.int)
                    return (*result, CutSet.from_cuts(row.cut for row in rows)) if self.fault_tolerant else result
                # The batch's length may have changed, so the others are filled again.
                for row, each in zip(rows, outcomes, strict=True):
                    if each.lacking:
                        events += [*each.events, self._drop(row.cut, each.lacking)]
                rows = [row for row, each in zip(rows, outcomes, strict=True) if not each.lacking]
        self._monitor.record(events)
        raise FeaturesUnavailableError(
            f"No cut is left in the batch. {events[-1].detail if events else 'It was empty.'}"
        )

    def supervision_intervals(self, cuts: CutSet, *args: Any, **kwargs: Any) -> Any:
        return super().supervision_intervals(self._planned(list(cuts)), *args, **kwargs)

    def supervision_masks(self, cuts: CutSet, *args: Any, **kwargs: Any) -> Any:
        return super().supervision_masks(self._planned(list(cuts)), *args, **kwargs)

    def _planned(self, cuts: list[Any]) -> list[Any]:
        kind = self._planner.batch_kind(cuts)
        return [self._planner.with_features(cut, kind) for cut in cuts]

    def _plan(self, cuts: list[Any]) -> tuple[list[_Row], list[Event]]:
        rows, dropped, kind = [], [], self._planner.batch_kind(cuts)
        for cut in cuts:
            try:
                planned = self._planner.with_features(cut, kind)
                rows.append(_Row(cut, planned, planned.num_frames))
            except NoSource as error:
                dropped.append(self._drop(cut, error))
        return rows, dropped

    def _tracks_by_origin(self, rows: list[_Row]) -> dict[Origin, list[Any]]:
        """Raises if the kinds do not suit each other or the extractor: on the first batch, not a week later."""
        tracks: defaultdict[Origin, list[Any]] = defaultdict(list)
        for row in rows:
            for part in sounding_leaves(row.planned):
                tracks[Origin.of(part.features)].append(part)
        kinds = [(origin.kind, parts[0].id) for origin, parts in tracks.items()]
        for kind, cut_id in kinds:
            self._extractors.check_sizes(kind, cut_id)
            if not kind.goes_with(kinds[0][0]):
                raise FeaturesUnavailableError(
                    f"Cut {kinds[0][1]!r} has {kinds[0][0]}, and cut {cut_id!r} has {kind}. A batch holds one kind: "
                    "extract both alike, or batch them apart."
                )
        return tracks

    def _vouched(self, events: list[Event], tracks: dict[Origin, list[Any]]) -> list[Event]:
        """Raises if something was computed by an extractor that is wrong, and marks what an unproven one computed."""
        computed = {event.computed: event.cut_id for event in reversed(events) if event.computed}
        if not computed:
            return events
        unproven = [each for each, cut_id in computed.items() if not self._prover.vouch_for(each, tracks, cut_id)]
        return [event._replace(unproven=True) if event.computed in unproven else event for event in events]

    def _drop(self, cut: Any, error: NoSource) -> Event:
        if not self.fault_tolerant:
            raise FeaturesUnavailableError(str(error)) from error.__cause__
        return Event("dropped", cut.id, str(error))

    def _fill(self, rows: list[_Row], filler: RowFiller) -> tuple[torch.Tensor, list[Filled]]:
        first = rows[0].planned
        for row in rows:  # a padding cut has a width and no kind
            if row.planned.num_features != first.num_features:
                raise FeaturesUnavailableError(
                    f"Cut {first.id!r} has features of width {first.num_features}, and cut {row.cut.id!r} of width "
                    f"{row.planned.num_features}. Batch them apart."
                )
        shape = len(rows), max(row.frames for row in rows), first.num_features
        batch = torch.empty(shape, dtype=torch.float32, device="cpu")
        cuts = [row.planned for row in rows]
        return batch, fill_rows(filler, cuts, batch.numpy(), self.num_workers, self._pool_type)
