"""``PrecomputedWithFallback``."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from lhotse import CutSet
from lhotse.cut import PaddingCut
from lhotse.dataset import PrecomputedFeatures

from ..errors import FeaturesUnavailableError
from .extractors import Kind, check_agreement, default_extractor
from .filling import RowFiller
from .monitor import Event, Monitor
from .planning import NoSource, leaves, with_planned_features


class _Row(NamedTuple):
    cut: Any
    planned: Any
    frames: int


class PrecomputedWithFallback(PrecomputedFeatures):
    """Batches stored features, and computes from the audio those that are absent, stale or unreadable.

    :param extractor: computes what is missing. By default it is built from the cut's features
        manifest, or is an 80-bin ``Fbank``.
    :param num_workers: threads that fill a batch.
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
        num_workers: int = 0,
        *,
        fault_tolerant: bool = False,
        strict: bool = False,
        max_failure_rate: float | None = None,
        min_reads: int = 100,
        recompute_stale: bool = True,
    ) -> None:
        if extractor is not None and not hasattr(extractor, "extract"):
            raise TypeError(f"extractor must be a Lhotse FeatureExtractor, such as Fbank(), not {extractor!r}.")
        if max_failure_rate is not None and not 0 <= max_failure_rate <= 1:
            raise ValueError(f"max_failure_rate is a share from 0 to 1, not {max_failure_rate}.")
        super().__init__(num_workers=num_workers)
        self.fault_tolerant, self.strict, self.recompute_stale = fault_tolerant, strict, recompute_stale
        self._extractor = extractor
        self._monitor = Monitor(max_failure_rate, min_reads)

    @property
    def extractor(self) -> Any:
        """The extractor that was given, or else the default at 16 kHz. Lhotse reads its frame shift."""
        return self._extractor or default_extractor(16000)

    def counts(self) -> dict[str, int]:
        """Tracks served so far by cause, over this process and its DataLoader workers."""
        return self._monitor.counts()

    def num_frames(self, cut: Any) -> int:
        """The length that the cut has in a batch, with or without stored features. It reads no file."""
        return int(with_planned_features(cut, self._extractor).num_frames)

    def __call__(self, cuts: CutSet, pad_direction: str = "right") -> tuple[Any, ...]:
        """Returns ``(features, lengths)``, or with ``fault_tolerant`` ``(features, lengths, cuts)``."""
        if pad_direction not in ("left", "right"):
            raise ValueError(f"pad_direction must be 'left' or 'right', not {pad_direction!r}.")
        rows, events = [], []
        for cut in cuts:
            try:
                rows.append(self._plan(cut))
            except NoSource as error:
                events.append(self._drop(cut, error))
        while rows:
            batch, outcomes = self._fill(rows, pad_direction)
            if not any(map(_was_dropped, outcomes)):
                self._monitor.record([event for each in (events, *outcomes) for event in each])
                result = batch, torch.tensor([row.frames for row in rows], dtype=torch.int)
                return (*result, CutSet.from_cuts(row.cut for row in rows)) if self.fault_tolerant else result
            # The batch's length may have changed, so the others are filled again.
            events += [event for each in outcomes if _was_dropped(each) for event in each]
            rows = [row for row, each in zip(rows, outcomes, strict=True) if not _was_dropped(each)]
        self._monitor.record(events)
        raise FeaturesUnavailableError(
            f"No cut is left in the batch. {events[-1].detail if events else 'It was empty.'}"
        )

    def supervision_intervals(self, cuts: CutSet, *args: Any, **kwargs: Any) -> Any:
        return super().supervision_intervals(self._planned(cuts), *args, **kwargs)

    def supervision_masks(self, cuts: CutSet, *args: Any, **kwargs: Any) -> Any:
        return super().supervision_masks(self._planned(cuts), *args, **kwargs)

    def _planned(self, cuts: CutSet) -> list[Any]:
        return [with_planned_features(cut, self._extractor) for cut in cuts]

    def _plan(self, cut: Any) -> _Row:
        planned = with_planned_features(cut, self._extractor)
        # Checked on the first batch, and not only when a read fails a week later.
        for part in leaves(planned) if self._extractor is not None else ():
            if not isinstance(part, PaddingCut):
                check_agreement(self._extractor, Kind.of(part.features), cut.id)
        return _Row(cut, planned, planned.num_frames)

    def _drop(self, cut: Any, error: NoSource) -> Event:
        if not self.fault_tolerant:
            raise FeaturesUnavailableError(str(error)) from error.__cause__
        return Event("dropped", cut.id, str(error))

    def _fill(self, rows: list[_Row], pad_direction: str) -> tuple[torch.Tensor, list[list[Event]]]:
        width, shift = rows[0].planned.num_features, rows[0].planned.frame_shift
        for row in rows:
            # Shifts that differ only by their rounding to samples at another rate are the same.
            if row.planned.num_features != width or not math.isclose(row.planned.frame_shift, shift, rel_tol=0.01):
                raise FeaturesUnavailableError(
                    f"Cut {rows[0].cut.id!r} has features of width {width} and frame shift {shift}, and cut "
                    f"{row.cut.id!r} of width {row.planned.num_features} and frame shift {row.planned.frame_shift}. "
                    "Pass the extractor that made the stored ones to PrecomputedWithFallback."
                )
        batch = torch.empty((len(rows), max(row.frames for row in rows), width), dtype=torch.float32, device="cpu")

        def fill(row: _Row, out: Any) -> list[Event]:
            filler = RowFiller(row.cut.id, self._extractor, self.strict, self.recompute_stale)
            try:
                filler.fill_row(row.planned, row.frames, out, pad_direction)
            except NoSource as error:
                filler.events.append(self._drop(row.cut, error))
            return filler.events

        if self.num_workers <= 1:
            return batch, list(map(fill, rows, batch.numpy()))
        # A pool that outlived the batch would lose its threads in a fork.
        with ThreadPoolExecutor(self.num_workers) as pool:
            return batch, list(pool.map(fill, rows, batch.numpy()))


def _was_dropped(events: list[Event]) -> bool:
    return bool(events) and events[-1].cause == "dropped"
