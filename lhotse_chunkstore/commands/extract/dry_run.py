"""A dry run: it lists the work as a real one does, and extracts a sample to tell the size."""

import secrets

import torch

from ...archive.format import record_size
from ...archive.writer import StagedArray
from ...codec.layout import Array
from ...failures import Problem
from ...jobs.arrays import Need, WorkItem
from ...jobs.job import JobError, SourceError
from ...jobs.report import Totals
from ...jobs.worklist import WorkList
from ...manifests.items import Item
from .clips import Clip, ExtractionOptions, compute
from .job import VALUES_PER_SECOND, Extraction
from .repair import FeatureChecker
from .worker import Request

#: Speech compresses alike to within a few percent, so this many cuts tell the size.
_SAMPLE = 32
#: Of a longer cut, only this much of the middle is extracted.
_LONGEST_SECONDS = 30


class DryRun(Extraction):
    """It has no workers, so under ``missing_only`` it reads the stored features itself."""

    #: Cuts and tracks whose features would be kept.
    kept = 0

    def begin(self, work: WorkList) -> None:
        self._checker = FeatureChecker(secrets.token_hex(4), self._backends)

    def needs(self, item: Item) -> list[Need | Problem]:
        needs = super().needs(item)
        left = [need for need in needs if isinstance(need, Problem) or not self._can_keep(Request(**need.description))]
        self.kept += len(needs) - len(left)
        return left

    def estimate_bytes(self, sample: list[WorkItem], values: int) -> int:
        """Extracts a few of the cuts. It raises if none of them can be extracted."""
        if not values:
            return 0
        torch.set_num_threads(1)
        requests = [request for item in sample if not (request := item.payload()).field][:_SAMPLE]
        clips = [_shortened(request.clip()) for request in requests]
        size = seconds = 0.0
        failure = None
        for request, clip, outcome in zip(
            requests, clips, compute(self._method._replace(batch_duration=None), clips), strict=True
        ):
            if isinstance(outcome, SourceError):
                failure = failure or f"cut {request.record_name!r}: {outcome}"
            else:
                seconds += request.timing.duration
                size += _record_size(self._method, request, outcome) * request.timing.duration / clip.timing.duration
        if failure and not seconds:
            raise JobError(f"{self._cuts.name}: no cut that was tried can be extracted. The first was {failure}.")
        return round(values / VALUES_PER_SECOND * size / seconds) if seconds else 0

    def _can_keep(self, request: Request) -> bool:
        """Raises if it cannot, and there is no extractor to trust."""
        if not self._refusals:
            return False
        refusal = self._for_repair(request).refusal
        is_usable = "features" in request.cut and self._checker.is_usable(request.cut)
        if refusal and not is_usable:
            raise JobError(refusal)
        return is_usable

    def finish(self, totals: Totals) -> None:
        self._checker.close()


def _shortened(clip: Clip) -> Clip:
    """A mix has no start, and is taken whole."""
    excess = clip.timing.duration - _LONGEST_SECONDS
    if excess <= 0 or "start" not in clip.cut:
        return clip
    cut = clip.cut | {"start": clip.cut["start"] + excess / 2, "duration": _LONGEST_SECONDS}
    return Clip(cut, clip.timing._replace(duration=_LONGEST_SECONDS))


def _record_size(method: ExtractionOptions, request: Request, values: Array) -> int:
    layout, slabs = method.precision.encode(values)
    with StagedArray(layout, slabs, None) as staged:
        return record_size(len(staged.packed_layout) + len(request.record_name.encode()), layout.chunks, staged.size)
