"""A dry run: it lists the work as a real one does, and extracts a sample to tell the size."""

import secrets

import torch

from ...archive.format import record_size
from ...archive.writer import StagedArray
from ...jobs.arrays import ListedItem
from ...jobs.job import JobError, SourceError
from ...jobs.report import Totals
from ...jobs.worklist import WorkList
from .clips import Clip, Computed, ExtractionOptions, compute
from .editor import VALUES_PER_SECOND
from .job import Extraction
from .repair import FeatureChecker
from .worker import ArrayRequest

#: The cuts that are extracted to tell the size. Speech compresses alike to within a few percent.
_SAMPLE_CUTS = 32
#: The most seconds that are extracted of one cut. Of a longer one, they are taken from the middle.
_LONGEST_SECONDS = 30


class DryRun(Extraction):
    """An extraction that writes nothing. It has no workers, so in a repair it reads the stored features itself."""

    def begin(self, work: WorkList) -> None:
        self._checker = FeatureChecker(secrets.token_hex(4), self._backends)
        #: The number of cuts and tracks whose features would be kept.
        self._kept = 0
        self.editor.leave_out = self._can_keep

    def estimate_bytes(self, sample: list[ListedItem], values: int) -> int:
        """Returns the size, judged by extracting a few of the cuts. Raises if none of them can be extracted."""
        if not values:
            return 0
        torch.set_num_threads(1)
        payloads = (item.unpacked().payload() for item in sample)
        requests = [request for request in payloads if not request.field][:_SAMPLE_CUTS]
        clips = [_shortened(request.clip()) for request in requests]
        results = compute(self._options._replace(batch_duration=None), clips)
        size = seconds = 0.0
        failure = None
        for request, clip, result in zip(requests, clips, results, strict=True):
            if isinstance(result, SourceError):
                failure = failure or f"cut {request.record_name!r}: {result}"
            else:
                seconds += request.timing.duration
                share = 1 if result.time_axis is None else clip.timing.duration / request.timing.duration
                size += _record_size(self._options, request, result) / share
        if failure and not seconds:
            raise JobError(f"{self._cuts.name}: no cut that was tried can be extracted. The first was {failure}.")
        return round(values / VALUES_PER_SECOND * size / seconds) if seconds else 0

    def finish(self, totals: Totals) -> None:
        self._checker.close()
        totals.unneeded = self._kept
        totals.arrays += self._kept

    def _can_keep(self, request: ArrayRequest) -> bool:
        """Returns whether a repair would keep the cut's features, and counts those that it would.

        Raises if not, and no extractor can be trusted.
        """
        if not self._refusals:
            return False
        refusal = self._for_repair(request).refusal
        is_usable = self._checker.is_usable(request.to_keep())
        if refusal and not is_usable:
            raise JobError(refusal)
        self._kept += is_usable
        return is_usable


def _shortened(clip: Clip) -> Clip:
    """Returns the middle of a long clip. A mix has no start, and is taken whole."""
    excess = clip.timing.duration - _LONGEST_SECONDS
    if excess <= 0 or "start" not in clip.cut:
        return clip
    cut = clip.cut | {"start": clip.cut["start"] + excess / 2, "duration": _LONGEST_SECONDS}
    return Clip(cut, clip.timing._replace(duration=_LONGEST_SECONDS))


def _record_size(options: ExtractionOptions, request: ArrayRequest, computed: Computed) -> int:
    """Returns the bytes that the values would take in an archive."""
    layout, slabs = options.precision.encode(computed.values, computed.time_axis or 0)
    with StagedArray(layout, slabs, None) as staged:
        return record_size(len(staged.packed_layout) + len(request.record_name.encode()), layout.chunks, staged.size)
