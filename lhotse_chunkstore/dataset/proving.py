"""Proves the extractor on tracks that have both sound features and audio, before its values are trusted.

A *try* loads one track's audio, computes its features, and compares them with the stored ones.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..archive.paths import settings_file_name
from ..backend.lhotse_internals import copy_frames, may_be_off_the_frame_grid
from ..codec.layout import Array
from ..errors import forget_traceback
from ..storage.interfaces import MOST_IN_FLIGHT
from .backends import decode, fetch, start_read
from .comparing import FEWEST_FRAMES, Difference, NothingToCompare, find_difference
from .extractors import PASS_THE_EXTRACTOR, Extractors, fallback_refused
from .kinds import FeatureGroup, FeatureKind
from .lhotse_types import DataCut, fastcopy
from .reading import NOTHING_STORED, TrackRead, reason_not_to_read
from .recomputing import compute_features, load_audio
from .settings import WrongExtractor

#: Tries for a group in one batch, before any track needs the fallback: enough for two tracks to outvote one.
_TRIES_IN_ADVANCE = 3
#: Tries for a group in one batch, when computed features wait for the answer.
_TRIES_WHEN_NEEDED = 16
#: After this many for a group, a process tries only in advance, so that a hopeless group does not slow every batch.
_MOST_TRIES = 128
#: How much of a track is compared. It bounds the cost of a try.
_LONGEST_SAMPLE_SECONDS = 10.0
#: A shorter track shows little, and is tried after the others.
_SHORT_TRACK_SECONDS = 1

#: The tracks of one batch.
TracksByGroup = dict[FeatureGroup, list[DataCut]]

_log = logging.getLogger("lhotse_chunkstore")


class _Objection(NamedTuple):
    """Why the extractor is taken to be wrong."""

    reason: str
    #: The track that showed it. None if the extractor could be right for no track.
    track_id: str | None = None

    def __str__(self) -> str:
        return self.reason if self.track_id is None else f"for cut {self.track_id!r}, {self.reason}"


@dataclass
class _Evidence:
    """What is known of the extractor for one group.

    One track that agrees is proof. One that does not may itself be at fault, so two others can outvote it.
    """

    #: The ids of the tracks that agreed.
    agreeing: set[str] = field(default_factory=set)
    #: How each of the others differed, by id.
    differing: dict[str, Difference] = field(default_factory=dict)
    #: Set when no track could agree, as when the extractor is of another type. It cannot be outvoted.
    veto: _Objection | None = None
    #: The batches so far that had a track to try.
    batches: int = 0
    tries: int = 0

    @property
    def proven(self) -> bool:
        return self.veto is None and len(self.agreeing) > len(self.differing)

    @property
    def settled(self) -> bool:
        """Whether there is no need of further tries."""
        return self.proven or self.veto is not None or len(self.differing) > 1

    @property
    def objection(self) -> _Objection | None:
        """None if the extractor is proven, and also if nothing is known yet."""
        if self.veto is not None:
            return self.veto
        if self.proven or not self.differing:
            return None
        track_id, difference = next(iter(self.differing.items()))
        return _Objection(str(difference), track_id)


@dataclass
class Prover:
    """Each process finds out for itself, unless it inherits the answer."""

    extractors: Extractors
    recompute_stale: bool
    _evidence: defaultdict[FeatureGroup, _Evidence] = field(default_factory=lambda: defaultdict(_Evidence))

    def try_in_advance(self, tracks: TracksByGroup) -> None:
        """Tries in a group's batches 1, 2, 4, 8 and so on, so that audio out of reach costs little. It only warns."""
        for group, members in tracks.items():
            evidence = self._evidence[group]
            if evidence.settled:
                continue
            candidates = self._candidates(members)
            if candidates:
                evidence.batches += 1
                if evidence.batches.bit_count() == 1:  # a power of two
                    self._gather_evidence(group, candidates, _TRIES_IN_ADVANCE)

    def check_computed(self, group: FeatureGroup, tracks: TracksByGroup, cut_id: str) -> bool:
        """Whether features that were computed for ``group`` are proven. Raises if they are known to be wrong."""
        for other, members in tracks.items():
            if other.kind.can_share_batch_with(group.kind):
                evidence = self._evidence[other]
                if not evidence.settled and evidence.tries < _MOST_TRIES:
                    self._gather_evidence(other, self._candidates(members), _TRIES_WHEN_NEEDED)

        own = self._evidence[group]
        if own.proven or (group.kind.settings_id in self.extractors.saved and own.objection is None):
            return True
        known = list(self._evidence.items())  # a copy, since another thread may add a group
        for other, evidence in [(group, own), *known]:
            objection = evidence.objection
            if objection is not None and other.kind.can_share_batch_with(group.kind):
                raise fallback_refused(cut_id, other.kind, str(objection))
        # Features that were never stored have nothing of their own to match, so a proof in any backend will do.
        never_stored = group.storage_type in NOTHING_STORED
        if never_stored and any(evidence.proven and other.kind == group.kind for other, evidence in known):
            return True
        if group.kind.settings_id and self.extractors.given is None:
            file = settings_file_name(group.kind.settings_id)
            raise fallback_refused(cut_id, group.kind, f"their settings are not the defaults, and {file} is lost")
        return False

    def forget(self, settings_id: str) -> None:
        """For settings that were found late: what is known so far is known of a guess."""
        for group in list(self._evidence):
            if group.kind.settings_id == settings_id:
                self._evidence.pop(group, None)

    def examine(self, group: FeatureGroup, tracks: list[DataCut]) -> bool:
        """Whether the tracks prove the extractor. Raises ``WrongExtractor`` if they disprove it."""
        evidence = self._evidence[group]
        self._try_until_settled(evidence, self._candidates(tracks), _TRIES_WHEN_NEEDED)
        if evidence.objection is not None:
            raise WrongExtractor(str(evidence.objection))
        return evidence.proven

    def _candidates(self, tracks: Iterable[DataCut]) -> list[DataCut]:
        """The tracks that can be tried, the best first."""
        candidates = [
            track
            for track in tracks
            if track.has_recording
            and reason_not_to_read(track, self.recompute_stale) is None
            and track.num_frames >= FEWEST_FRAMES
        ]
        return sorted(candidates, key=_drawbacks)

    def _gather_evidence(self, group: FeatureGroup, candidates: list[DataCut], most_tries: int) -> None:
        """Warns if the verdict changes."""
        evidence = self._evidence[group]
        already_warned = evidence.objection is not None
        self._try_until_settled(evidence, candidates, most_tries)
        if already_warned and evidence.proven:
            _log.warning("Other cuts show that the fallback does reproduce the stored %s. It will be used.", group.kind)
        elif not already_warned and evidence.objection is not None:
            _log.warning(
                "The fallback cannot reproduce the stored %s: %s. Stored features are still used, and a cut that "
                "needs the fallback will raise an error. %s",
                group.kind,
                str(evidence.objection),
                PASS_THE_EXTRACTOR,
            )

    def _try_until_settled(self, evidence: _Evidence, candidates: list[DataCut], most_tries: int) -> None:
        last_try = evidence.tries + most_tries
        reads = _sample_reads(candidates)
        while not evidence.settled and evidence.tries < last_try and (read := next(reads, None)):
            track = read.track
            if track.id in evidence.agreeing or track.id in evidence.differing:
                continue
            try:
                difference = self._try(read, evidence)
            except WrongExtractor as wrong:
                evidence.veto = _Objection(str(wrong))
            except Exception as error:  # Whatever a batch really needs will fail again there, with its own error.
                forget_traceback(error)
            else:
                if difference is None:
                    evidence.agreeing.add(track.id)
                else:
                    evidence.differing[track.id] = difference

    def _try(self, read: TrackRead, evidence: _Evidence) -> Difference | None:
        """It counts as a try once the stored features have been read, since the audio is what costs."""
        track, stored = read.track, read.out
        read.finish()
        evidence.tries += 1
        extractor = self.extractors.for_kind(FeatureKind.of(track.features))
        audio = load_audio(track)

        def compute() -> Array:
            values = compute_features(extractor, audio, len(stored))
            if values.shape[1:] != stored.shape[1:]:
                raise WrongExtractor(f"the extractor gives shape {values.shape} for {stored.shape}")
            fitted = np.empty_like(stored)
            if not copy_frames(values, fitted):
                raise NothingToCompare  # the fallback refuses a wrong count of frames itself
            return fitted

        with torch.random.fork_rng(devices=[]):  # dither must not disturb a seeded run
            computed = compute()
            aligned = not may_be_off_the_frame_grid(track.features.storage_type)
            storage_error = read.storage_error()
            if find_difference(stored, computed, computed, storage_error, aligned) is None:
                return None
            # Only now is a second extraction worth its cost: it shows how much of the difference is dither.
            return find_difference(stored, computed, compute(), storage_error, aligned)


def _sample_reads(tracks: list[DataCut]) -> Iterator[TrackRead]:
    """Reads of the tracks' starts, fetched as they are needed: enough for a usual proof, and then many at a time."""
    first, count = 0, _TRIES_IN_ADVANCE
    while group := tracks[first : first + count]:
        samples = [fastcopy(track, duration=min(track.duration, _LONGEST_SAMPLE_SECONDS)) for track in group]
        reads = [start_read(each, np.empty((each.num_frames, each.num_features), np.float32)) for each in samples]
        fetch(reads)
        decode(reads)
        yield from reads
        first, count = first + count, MOST_IN_FLIGHT


def _drawbacks(track: DataCut) -> tuple[bool, bool]:
    """A transform can be random, which is worse than being short."""
    transformed = track.recording is not None and bool(track.recording.transforms)
    return transformed, track.duration < _SHORT_TRACK_SECONDS
