"""Proves the extractor on cuts that have both sound features and audio, before its values are trusted."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lhotse.utils import fastcopy

from ..errors import FeaturesUnavailableError
from .comparing import FEWEST_FRAMES, NothingToCompare, difference
from .extractors import PASS_IT, Extractors, WrongExtractor
from .kinds import Kind, Origin
from .recomputing import compute, load_audio
from .stored import NOTHING_STORED, place, read_stored, storage_error, why_unusable

#: Cuts whose audio is tried in one batch: in passing, and when a fallback waits for the answer.
_TRIES_IN_PASSING, _TRIES_WHEN_NEEDED = 3, 16
#: After this many in all, a process stops trying when needed.
_MOST_TRIES = 128
#: Seconds of a cut that are compared.
_LONGEST_SAMPLE = 10.0

_log = logging.getLogger("lhotse_chunkstore")


@dataclass
class _Evidence:
    """One cut that agrees is proof. One that does not may itself be at fault, so two others can outvote it."""

    #: For each cut compared, how it differed. None if it did not.
    votes: dict[str, str | None] = field(default_factory=dict)
    #: Why no extractor could be right, whatever the cut.
    veto: str | None = None
    batches: int = 0
    tries: int = 0

    @property
    def proven(self) -> bool:
        return self.veto is None and 2 * len(self._differences) < len(self.votes)

    @property
    def difference(self) -> str | None:
        return None if self.proven else self.veto or next(iter(self._differences), None)

    @property
    def settled(self) -> bool:
        return self.proven or self.veto is not None or len(self._differences) > 1

    @property
    def _differences(self) -> list[str]:
        return [f"for cut {cut_id!r}, {vote}" for cut_id, vote in self.votes.items() if vote]


@dataclass
class Prover:
    """Each process finds out for itself, unless it inherits the answer."""

    extractors: Extractors
    recompute_stale: bool
    _evidence: defaultdict[Origin, _Evidence] = field(default_factory=lambda: defaultdict(_Evidence))

    def look_in_passing(self, tracks: dict[Origin, list[Any]]) -> None:
        """Tries in an origin's batches 1, 2, 4, 8 and so on, so that audio out of reach costs little."""
        for origin, cuts in tracks.items():
            evidence = self._evidence[origin]
            if not evidence.settled and (usable := self._usable(cuts)):
                evidence.batches += 1
                if evidence.batches.bit_count() == 1:
                    self._examine(origin, usable, _TRIES_IN_PASSING)

    def vouch_for(self, origin: Origin, tracks: dict[Origin, list[Any]], cut_id: str) -> bool:
        """Whether features computed for ``origin`` are proven. Raises if they are known to be wrong."""
        related = [each for each in tracks if each.kind.goes_with(origin.kind)]
        for each in related:
            if not self._evidence[each].settled and self._evidence[each].tries < _MOST_TRIES:
                self._examine(each, self._usable(tracks[each]), _TRIES_WHEN_NEEDED)
        own = self._evidence[origin]
        known = [(each.kind, evidence) for each, evidence in list(self._evidence.items())]
        for kind, evidence in [(origin.kind, own)] if own.proven else [(origin.kind, own), *known]:
            if evidence.difference and kind.goes_with(origin.kind):
                raise refusal(cut_id, kind, evidence.difference)
        if origin.storage_type in NOTHING_STORED:
            return any(evidence.proven and kind == origin.kind for kind, evidence in known)
        return own.proven

    def _usable(self, cuts: Iterable[Any]) -> list[Any]:
        """The best witnesses come first: a transform can be random, and a short cut shows little."""
        usable = (cut for cut in cuts if cut.has_recording and not why_unusable(cut, self.recompute_stale))
        long_enough = (cut for cut in usable if cut.num_frames >= FEWEST_FRAMES)
        return sorted(long_enough, key=lambda cut: (bool(cut.recording.transforms), cut.duration < 1))

    def _examine(self, origin: Origin, cuts: list[Any], most_tries: int) -> None:
        evidence = self._evidence[origin]
        last_try, warned = evidence.tries + most_tries, evidence.difference is not None
        for cut in cuts:
            if evidence.settled or evidence.tries >= last_try:
                break
            try:
                if cut.id not in evidence.votes:
                    evidence.votes[cut.id] = self._compare(cut, evidence)
            except WrongExtractor as wrong:
                evidence.veto = str(wrong)
            except Exception:  # Whatever a batch really needs will fail again there, with its own error.
                pass
        if warned and evidence.proven:
            _log.warning(
                "Other cuts show that the fallback does reproduce the stored %s. It will be used.", origin.kind
            )
        elif not warned and evidence.difference:
            _log.warning(
                "The fallback cannot reproduce the stored %s: %s. Stored features are still used, and a cut that "
                "needs the fallback will raise an error. %s",
                origin.kind,
                evidence.difference,
                PASS_IT,
            )

    def _compare(self, cut: Any, evidence: _Evidence) -> str | None:
        cut = fastcopy(cut, duration=min(cut.duration, _LONGEST_SAMPLE))
        stored = np.empty((cut.num_frames, cut.num_features), np.float32)
        read_stored(cut, stored)
        evidence.tries += 1
        extractor, audio = self.extractors.for_kind(Kind.of(cut.features)), load_audio(cut)

        def computed() -> Any:
            values, out = compute(extractor, audio, len(stored)), np.empty_like(stored)
            if values.shape[1:] != out.shape[1:]:
                raise WrongExtractor(f"the extractor gives shape {values.shape} for {out.shape}")
            if not place(values, out):
                raise NothingToCompare  # the fallback refuses a wrong count of frames itself
            return out

        with torch.random.fork_rng(devices=[]):  # dither must not disturb a seeded run
            first = computed()
            # In moving a trimmed cut to memory or to Shar, Lhotse forgets where between two frames it started.
            aligned = not cut.features.storage_type.startswith(("memory", "shar"))
            differs = functools.partial(difference, stored_error=storage_error(cut.features), aligned=aligned)
            return differs(stored, first, first) and differs(stored, first, computed())


def refusal(cut_id: str, kind: Kind, reason: str) -> FeaturesUnavailableError:
    return FeaturesUnavailableError(
        f"Cut {cut_id!r} needs the fallback, which cannot reproduce the stored {kind}: {reason}. {PASS_IT}"
    )
