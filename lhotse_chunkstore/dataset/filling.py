"""Fills the slots of a batch in stages: lay them out, fetch all their bytes, decode, recompute what failed, mix."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple, TypeVar

from ..backends.check import raise_unless_about_the_data
from ..codec.layout import Array
from ..errors import FeaturesUnavailableError, forget_traceback, own_words
from ..features.extractors import PASS_THE_EXTRACTOR, Extractors
from ..features.kinds import FeatureKind
from ..features.lhotse_types import Cut, MixedCut
from ..features.recomputing import CannotRecompute, compute_features, load_audio, load_own_audio
from ..features.settings import WrongExtractor
from ..features.types import impossible_among
from ..plugin.lhotse_internals import copy_frames
from ..redaction import safe_cause
from ..storage.patience import Patience
from .outcomes import Cause, NoFeaturesOrAudio, Outcome
from .reading import FailedRead, TrackRead
from .reads import decode, fetch
from .slots import Computation, CountedCut, SlotLayout

_Item = TypeVar("_Item")
_REMEDY = "Restore either, or pass fault_tolerant=True to drop such cuts."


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

    def fill(self, cuts: Sequence[CountedCut], slots: Array) -> list[SlotResult]:
        layouts, reads = self._lay_out_and_fetch(cuts, slots)
        decode(reads)
        return list(map(self._finish, layouts))

    def fill_on_threads(
        self, cuts: Sequence[CountedCut], slots: Array, threads: Executor, count: int
    ) -> list[SlotResult]:
        layouts, reads = self._lay_out_and_fetch(cuts, slots)
        list(threads.map(decode, shares_of(reads, count)))
        return list(threads.map(self._finish_on_thread, layouts))

    def _lay_out_and_fetch(self, cuts: Sequence[CountedCut], slots: Array) -> tuple[list[SlotLayout], list[TrackRead]]:
        pairs = zip(cuts, slots, strict=True)
        layouts = [
            SlotLayout(cut, slot, self.pad_direction, self.recompute_stale, self.extractors) for cut, slot in pairs
        ]
        reads = [source for layout in layouts for source in layout.sources if not isinstance(source, Computation)]
        fetch(reads)
        return layouts, reads

    def _finish_on_thread(self, layout: SlotLayout) -> SlotResult:
        with self.patience.shared():
            return self._finish(layout)

    def _finish(self, layout: SlotLayout) -> SlotResult:
        outcomes = []
        for source in layout.sources:
            computation = source if isinstance(source, Computation) else self._finish_read(source, layout.cut_id)
            outcomes.append(_outcome_of(computation, layout.cut_id))
            if computation is not None:
                try:
                    self._compute(computation, layout.cut_id)
                except NoFeaturesOrAudio as error:
                    return SlotResult(outcomes, error)
        for mix in layout.mixes:
            mix()
        return SlotResult(outcomes)

    def _finish_read(self, read: TrackRead, cut_id: str) -> Computation | None:
        """Returns what has to stand in for it, if it fails."""
        try:
            read.finish()
        except FailedRead as failure:
            if self.strict:
                cause, detail = failure.reason
                message = f"{_name_in_message(read.track, cut_id)} has {cause.value} features: {detail}"
                raise failure.strict_class(message) from safe_cause(failure.__cause__)
            forget_traceback(failure)
            return Computation(read.track, read.track.features, read.out, failure.reason)
        return None

    def _compute(self, computation: Computation, cut_id: str) -> None:
        cut, features, out, reason = computation
        kind, name = FeatureKind.of(features), _name_in_message(cut, cut_id)
        lacking = f"{name} has no usable features ({reason.cause.value}: {reason.detail})"
        try:
            audio = load_own_audio(cut) if isinstance(cut, MixedCut) or reason.cause is Cause.STALE else load_audio(cut)
        except CannotRecompute as error:
            raise NoFeaturesOrAudio(f"{lacking}, and they cannot be computed again: {error}.") from None
        except Exception as error:  # every audio library has exceptions of its own
            raise_unless_about_the_data(error)
            first_line = own_words(error).partition("\n")[0]
            raise NoFeaturesOrAudio(f"{lacking} and no usable audio ({first_line}). {_REMEDY}") from safe_cause(error)
        try:
            extractor = self.extractors.for_kind(kind)
        except WrongExtractor as wrong:
            raise fallback_refused(cut_id, kind, str(wrong)) from None
        values = compute_features(extractor, audio, len(out))
        if not copy_frames(values, out):
            raise FeaturesUnavailableError(
                f"{name} needs features of shape {out.shape}, and the {extractor.name} extractor "
                f"gave {values.shape}. Pass the extractor that made the stored features, and one that keeps "
                "Lhotse's frame count (snip_edges=False)."
            )
        if impossible := impossible_among(out, kind.type):
            raise NoFeaturesOrAudio(f"{lacking} and bad audio: it gives {impossible}. {_REMEDY}")


def fallback_refused(cut_id: str, kind: FeatureKind, reason: str) -> FeaturesUnavailableError:
    """The error for a cut that needs the fallback when there is no extractor to trust."""
    return FeaturesUnavailableError(
        f"Cut {cut_id!r} needs the fallback, which cannot reproduce the stored {kind}: {reason}. {PASS_THE_EXTRACTOR}"
    )


def shares_of(items: Sequence[_Item], count: int) -> list[Sequence[_Item]]:
    """At most ``count`` consecutive parts of about one size, none of them empty."""
    size = max(1, -(-len(items) // count))
    return [items[first : first + size] for first in range(0, len(items), size)]


def _outcome_of(computation: Computation | None, cut_id: str) -> Outcome:
    if computation is None:
        return Outcome(Cause.STORED, cut_id)
    cut, features, _, reason = computation
    which_track = "" if cut.id == cut_id else f"track {cut.id!r}: "
    return Outcome(reason.cause, cut_id, which_track + reason.detail, features, cut.id)


def _name_in_message(track: Cut, cut_id: str) -> str:
    return f"Cut {cut_id!r}" if track.id == cut_id else f"Cut {cut_id!r} (track {track.id!r})"
