"""The filling of a batch's slots, on this thread or on the strategy's workers.

1. Each slot is laid out: which track goes into which array, and how those are mixed. This reads no values.
2. The bytes of all the stored tracks are fetched together, and then decoded.
3. The fallback computes each track that has no features to read, or whose read has failed.
4. The tracks of each mix are mixed.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from lhotse.features.io import MemoryRawWriter
from lhotse.utils import LOG_EPSILON

from ..codec.layout import Array, divide_up
from ..errors import FeaturesUnavailableError, forget_traceback, own_words
from ..failures import raise_unless_about_the_data
from ..features.computation import CannotRecompute, compute_features, load_audio, load_own_audio, tracks_of
from ..features.extractors import PASS_THE_EXTRACTOR, Extractors
from ..features.kinds import FeatureKind
from ..features.lhotse_types import Cut, DataCut, Features, MixedCut, PaddingCut, fastcopy
from ..features.settings import WrongExtractor
from ..features.stored import FailedRead, FallbackReason, TrackRead, decode, fetch, name_in_message, reason_not_to_read
from ..features.types import describe_impossible
from ..plugin.lhotse_internals import audible_tracks, copy_frames, trailing_padding_value
from ..redaction import safe_cause
from ..storage.outages import OutageBudget
from .memory import empty_features
from .mix import LogMelMix, log_mel_reference
from .monitor import TrackOutcome

_MIX_IS_TRANSFORMED = FallbackReason("stale", "a transform applies to its whole mix")
_REMEDY = "Restore either, or pass fault_tolerant=True to drop such cuts."

#: A class such as ``ThreadPoolExecutor``, or a function that makes an executor. It is called with ``max_workers=``.
ExecutorType = Callable[..., Executor]  # type: ignore[explicit-any]
#: A cut and its number of frames, which Lhotse would count anew each time that it is asked.
_CountedCut = tuple[Cut, int]
_Element = TypeVar("_Element")


class NoFeaturesOrAudio(FeaturesUnavailableError):
    """The error for a track with neither usable features nor usable audio. ``fault_tolerant`` drops its cut."""


class SlotResult(NamedTuple):
    """The result of filling one slot."""

    #: The outcome of each of the slot's tracks.
    outcomes: list[TrackOutcome]
    #: The reason why the slot could not be filled, or None if it was.
    failure: NoFeaturesOrAudio | None = None


class SlotFiller(NamedTuple):
    """The filler of one batch's slots. It can be sent to any thread or process."""

    extractors: Extractors
    strict: bool
    recompute_stale: bool
    pad_direction: str
    outage_budget: OutageBudget

    def fill(self, cuts: Sequence[_CountedCut], slots: Array) -> list[SlotResult]:
        """Fills a slot with each cut, on this thread."""
        layouts, reads = self._lay_out_and_fetch(cuts, slots)
        decode(reads)
        return list(map(self._finish, layouts))

    def fill_on_threads(
        self, cuts: Sequence[_CountedCut], slots: Array, threads: Executor, count: int
    ) -> list[SlotResult]:
        """Fills a slot with each cut. This thread fetches, and ``count`` ``threads`` do the rest."""
        layouts, reads = self._lay_out_and_fetch(cuts, slots)
        list(threads.map(decode, _shares_of(reads, count)))
        return list(threads.map(self._finish_on_thread, layouts))

    def _lay_out_and_fetch(
        self, cuts: Sequence[_CountedCut], slots: Array
    ) -> tuple[list["_SlotLayout"], list[TrackRead]]:
        pairs = zip(cuts, slots, strict=True)
        layouts = [
            _SlotLayout(cut, slot, self.pad_direction, self.recompute_stale, self.extractors) for cut, slot in pairs
        ]
        reads = [part for layout in layouts for part in layout.parts if not isinstance(part, _Computation)]
        fetch(reads)
        return layouts, reads

    def _finish_on_thread(self, layout: "_SlotLayout") -> SlotResult:
        with self.outage_budget.shared():
            return self._finish(layout)

    def _finish(self, layout: "_SlotLayout") -> SlotResult:
        """Completes a slot whose reads are decoded: it computes what is lacking, and mixes."""
        outcomes = []
        for part in layout.parts:
            computation = part if isinstance(part, _Computation) else self._finish_read(part, layout.cut_id)
            outcomes.append(_outcome_of(computation, layout.cut_id))
            if computation is not None:
                try:
                    self._compute(computation, layout.cut_id)
                except NoFeaturesOrAudio as error:
                    return SlotResult(outcomes, error)
        for mix in layout.mixes:
            mix()
        return SlotResult(outcomes)

    def _finish_read(self, read: TrackRead, cut_id: str) -> "_Computation | None":
        """Completes a read. Returns the computation that has to stand in for it, or None if it went well."""
        try:
            read.finish()
        except FailedRead as failure:
            if self.strict:
                cause, detail = failure.reason
                message = f"{name_in_message(read.track, cut_id)} has {cause} features: {detail}"
                raise failure.strict_class(message) from safe_cause(failure.__cause__)
            forget_traceback(failure)
            return _Computation(read.track, read.track.features, read.out, failure.reason)
        return None

    def _compute(self, computation: "_Computation", cut_id: str) -> None:
        """Fills a computation's array. Raises NoFeaturesOrAudio if the audio is at fault."""
        cut, features, out, reason = computation
        kind, name = FeatureKind.of(features), name_in_message(cut, cut_id)
        lacking = f"{name} has no usable features ({reason.cause}: {reason.detail})"
        try:
            audio = load_own_audio(cut) if isinstance(cut, MixedCut) or reason.cause == "stale" else load_audio(cut)
        except CannotRecompute as error:
            raise NoFeaturesOrAudio(f"{lacking}, and they cannot be computed again: {error}.") from None
        except Exception as error:  # every audio library has exceptions of its own
            raise_unless_about_the_data(error)
            first_line = own_words(error).partition("\n")[0]
            raise NoFeaturesOrAudio(f"{lacking} and no usable audio ({first_line}). {_REMEDY}") from safe_cause(error)
        try:
            extractor = self.extractors.for_features(features)
        except WrongExtractor as wrong:
            raise fallback_refused(_outcome_of(computation, cut_id), kind, str(wrong)) from None
        values = compute_features(extractor, audio, len(out))
        if not copy_frames(values, out):
            raise FeaturesUnavailableError(
                f"{name} needs features of shape {out.shape}, and the {extractor.name} extractor "
                f"gave {values.shape}. Pass the extractor that made the stored features, and one that keeps "
                "Lhotse's frame count (snip_edges=False)."
            )
        if impossible := describe_impossible(out, kind.type):
            raise NoFeaturesOrAudio(f"{lacking} and bad audio: it gives {impossible}. {_REMEDY}")


def fill_slots(
    filler: SlotFiller, cuts: list[_CountedCut], batch: Array, workers: int, executor_type: ExecutorType
) -> list[SlotResult]:
    """Fills ``batch[i]`` with ``cuts[i]``, on so many ``workers``. Returns the result of each slot."""
    if workers <= 1:
        return filler.fill(cuts, batch)
    if _makes_threads(executor_type):
        # A pool that outlived the batch would lose its threads in a fork.
        with executor_type(max_workers=workers) as threads:
            return filler.fill_on_threads(cuts, batch, threads, workers)
    pid = os.getpid()
    processes = _lasting_pool(executor_type, workers, pid)
    fill_share = partial(_fill_new_slots, filler, batch.shape[1:], pid)
    results: list[SlotResult] = []
    for slots, share_results in processes.map(fill_share, _shares_of(cuts, workers)):
        first = len(results)
        batch[first : first + len(slots)] = slots
        results += share_results
    return results


def fallback_refused(outcome: TrackOutcome, kind: FeatureKind, reason: str) -> FeaturesUnavailableError:
    """Returns the error for a track that needs the fallback when there is no extractor to trust."""
    return FeaturesUnavailableError(
        f"Cut {outcome.cut_id!r} ({outcome.cause}: {outcome.detail}) needs the fallback, which cannot reproduce the "
        f"stored {kind}: {reason}. {PASS_THE_EXTRACTOR}"
    )


class _Computation(NamedTuple):
    """The work of filling ``out`` from the audio of ``cut``, with the kind of features that ``features`` describes."""

    cut: DataCut | MixedCut
    features: Features
    out: Array
    reason: FallbackReason


class _SlotLayout:
    """The layout of one cut's slot: which track goes into which array, and how those are mixed.

    Making it reads no values, but writes the padding. Each ``out`` has as many frames as the cut or track for it.
    """

    def __init__(
        self, counted: _CountedCut, slot: Array, pad_direction: str, recompute_stale: bool, extractors: Extractors
    ) -> None:
        cut, frames = counted
        self.cut_id = cut.id
        self._extractors = extractors
        self._recompute_stale = recompute_stale
        #: The reads and computations that fill the slot, or the arrays that are mixed into it.
        self.parts: list[TrackRead | _Computation] = []
        #: The mixes, which are called in order once every part has filled its array. An inner one comes first.
        self.mixes: list[Callable[[], None]] = []
        if isinstance(cut, (MixedCut, PaddingCut)) or pad_direction != "right":
            # Padding joins the mix, so Lhotse has to lay it out for the values to be Lhotse's.
            self._place(cut.pad(num_frames=len(slot), direction=pad_direction), slot)
        else:
            self._place_track(cut, slot[:frames])
            slot[frames:] = LOG_EPSILON

    def _place(self, cut: Cut, out: Array) -> None:
        """Arranges for ``out`` to be filled with a cut's features."""
        if isinstance(cut, PaddingCut):
            out[:] = cut.feat_value
        elif not isinstance(cut, MixedCut):
            self._place_track(cut, out)
        elif cut.transforms and cut.has_recording:
            self.parts.append(_Computation(cut, tracks_of(cut)[0].features, out, _MIX_IS_TRANSFORMED))
        else:
            self._place_mix(cut, out)

    def _place_track(self, track: DataCut, out: Array) -> None:
        reason = reason_not_to_read(track, self._recompute_stale)
        if reason:
            self.parts.append(_Computation(track, track.features, out, reason))
        else:
            self.parts.append(TrackRead(track, out, self._extractors))

    def _place_mix(self, cut: MixedCut, out: Array) -> None:
        audible = audible_tracks(cut.tracks)
        padding_value = trailing_padding_value(audible)
        if padding_value is not None:
            padded = audible[0].cut
            frames = padded.num_frames
            self._place(padded, out[:frames])
            out[frames:] = padding_value
        elif (reference := log_mel_reference(cut)) is not None:
            mix = LogMelMix(cut, reference, out, self._place, self.cut_id)
            self.mixes.append(mix.run)
        else:
            values = [self._place_aside(track.cut) for track in cut.tracks]
            self.mixes.append(partial(_mix_through_lhotse, cut, values, out))

    def _place_aside(self, cut: Cut) -> Array | None:
        """Returns a new array that will be filled with a track of a mix, or None for padding."""
        if isinstance(cut, PaddingCut):
            return None
        values = empty_features(cut.num_frames, cut.num_features)
        self._place(cut, values)
        return values


def _mix_through_lhotse(cut: MixedCut, values: list[Array | None], out: Array) -> None:
    """Has Lhotse mix a cut into ``out``, given the ``values`` of each of its tracks."""
    pairs = zip(cut.tracks, values, strict=True)
    tracks = [fastcopy(track, cut=_with_features_in_memory(track.cut, each)) for track, each in pairs]
    out[:] = fastcopy(cut, tracks=tracks).load_features()


def _with_features_in_memory(cut: Cut, values: Array | None) -> Cut:
    """Returns a cut of the same length that holds ``values`` as its features. Padding is returned as it is."""
    tracks = tracks_of(cut)
    if values is None or not tracks:
        return cut
    template = tracks[0]
    writer = MemoryRawWriter()
    key = writer.write("", values)
    features = fastcopy(template.features, storage_type=writer.name, storage_key=key, start=0, duration=cut.duration)
    return fastcopy(template, features=features, start=0, duration=cut.duration)


def _outcome_of(computation: _Computation | None, cut_id: str) -> TrackOutcome:
    """Returns a track's outcome. With no computation, its stored features were read."""
    if computation is None:
        return TrackOutcome("stored", cut_id)
    cut, features, _, reason = computation
    which_track = "" if cut.id == cut_id else f"track {cut.id!r}: "
    return TrackOutcome(reason.cause, cut_id, which_track + reason.detail, features, cut.id)


def _shares_of(items: Sequence[_Element], count: int) -> list[Sequence[_Element]]:
    """Returns at most ``count`` consecutive shares of about one size, none of them empty."""
    size = max(1, divide_up(len(items), count))
    return [items[first : first + size] for first in range(0, len(items), size)]


def _makes_threads(executor_type: ExecutorType) -> bool:
    return isinstance(executor_type, type) and issubclass(executor_type, ThreadPoolExecutor)


@lru_cache(4)  # bounded, since each pool holds processes
def _lasting_pool(executor_type: ExecutorType, workers: int, pid: int) -> Executor:
    """Returns a pool that is kept, since processes are too slow to start for each batch.

    ``pid`` gives a forked child a pool of its own.
    """
    return executor_type(max_workers=workers)


def _fill_new_slots(
    filler: SlotFiller, shape: tuple[int, ...], parent_pid: int, cuts: Sequence[_CountedCut]
) -> tuple[Array, list[SlotResult]]:
    """Returns new slots that are filled with the cuts, and their results, in a process that cannot see the batch."""
    if os.getpid() != parent_pid:
        torch.set_num_threads(1)  # OpenMP hangs in a child that was forked after it had been used
    slots = np.empty((len(cuts), *shape), np.float32)
    with filler.outage_budget.shared():
        return slots, filler.fill(cuts, slots)
