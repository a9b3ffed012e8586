"""The proof that an extractor gives the stored features, without which computed ones may not stand in for them.

An extractor is used if it is given, saved or proven, and no stored features contradict it.

1. A *try* loads one track's audio, computes its features, and compares them with the stored ones.
2. Each try is a vote on the track's file, and the votes on a group's files add up to the evidence for the group.
3. Lost features are answered for by the tries on their own file, or else by those on its neighbours.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..archive.names import settings_file_name
from ..codec.layout import Array
from ..errors import FeaturesUnavailableError, forget_traceback
from .comparison import Comparison, compare
from .computation import compute_frames, load_audio
from .extractors import PASS_THE_EXTRACTOR, Extractors, default_extractor
from .kinds import FeatureGroup, FeatureKind, file_of
from .lhotse_types import DataCut, fastcopy
from .settings import WrongExtractor, give_the_same_values

#: The number of agreeing frames that prove an extractor. On real speech, any second of frames tells a Hamming window
#: from Povey's, and half a second may not.
_FRAMES_FOR_A_PROOF = 100
#: The fewest frames that could show a difference with which a track has a vote.
_FEWEST_FRAMES = 12
#: The most seconds of a track that are compared. This bounds the cost of a try.
_LONGEST_SAMPLE_SECONDS = 10.0
#: The tries for a group in one batch, before any track needs the fallback: enough for two tracks to outvote one.
_TRIES_IN_ADVANCE = 3
#: The most groups that are tried in advance.
_GROUPS_IN_ADVANCE = 16
#: The number of tracks that an unsettled group keeps, for when an answer is needed.
_TRACKS_KEPT = 8
#: The tries for a group in one batch, when computed features wait for the answer.
_TRIES_WHEN_NEEDED = 16
#: The tries for a group after which only a lost array's own file is tried, and as often at most. So a hopeless group
#: does not slow every batch.
_MOST_TRIES = 128
#: The most groups, and the most files of a group, that are remembered. The oldest is forgotten first.
_MOST_REMEMBERED = 1024
#: The least error that is allowed for storage, which is half of Lhotse's default tick. Any features may have been
#: through such a backend, before a migration too.
_USUAL_STORAGE_ERROR = 1 / 64
#: The share of a bin's standard deviation within which Kaldi's compressed matrices keep a value, on average.
_KALDI_COMPRESSION = 0.01

#: The tracks of one batch, by the group of their features.
TracksByGroup = dict[FeatureGroup, list[DataCut]]


class StoredSample(NamedTuple):
    """The intact features of a track."""

    track: DataCut
    values: Array
    #: The most that the backend says it has moved a value by.
    storage_error: float
    #: Whether its frames are known to lie on the grid of its audio.
    aligned: bool


#: A function that reads the tracks whose features are stored, current and intact, as they are asked for, and leaves out
#: the others.
ReadSamples = Callable[[list[DataCut]], Iterator[StoredSample]]


class Prover:
    """The keeper of the evidence on a loader's or a repair's extractors, which tries tracks as it needs to.

    Each process finds out for itself, unless it inherits the answer.
    """

    def __init__(self, extractors: Extractors, read_samples: ReadSamples) -> None:
        self._extractors = extractors
        self._read_samples = read_samples
        self._evidence: OrderedDict[FeatureGroup, _Evidence] = OrderedDict()
        self._groups_in_advance: set[FeatureGroup] = set()
        #: The kind that was computed with the default extractor before any stored features were seen.
        self._assumed: FeatureKind | None = None
        #: The kinds whose saved settings have been found to be that default.
        self._default_kinds: set[FeatureKind] = set()

    def observe(self, tracks: TracksByGroup) -> None:
        """Takes a batch's stored tracks, so that the extractor is proven before their files can be lost.

        A group is tried in its batches 1, 2, 4, 8 and so on, so that audio out of reach costs little. This raises only
        if the default extractor was used and is now contradicted.
        """
        for group, members in tracks.items():
            evidence = self._evidence_for(group)
            if not evidence.settled and (with_audio := [track for track in members if track.has_recording]):
                evidence.kept.extend(with_audio[:_TRIES_IN_ADVANCE])
                evidence.batches += 1
                if self._assumed or len(self._groups_in_advance) < _GROUPS_IN_ADVANCE:
                    self._groups_in_advance.add(group)
                if group in self._groups_in_advance and evidence.batches.bit_count() == 1:  # a power of two
                    self._try_tracks(group, with_audio, _TRIES_IN_ADVANCE, _is_group_open)
            if self._assumed:
                self._check_assumption(self._assumed, group, members[0].id)

    def examine(self, group: FeatureGroup, tracks: Iterable[DataCut]) -> None:
        """Tries these tracks of a group, until each of their files is settled."""
        self._try_tracks(group, tracks, _TRIES_WHEN_NEEDED, lambda evidence, file: not _is_settled(evidence, file))

    def refusal_for_lost(self, group: FeatureGroup, file: str, intact: TracksByGroup) -> str | None:
        """Returns why computed features may not stand in for some that ``file`` has lost, or None if they may.

        ``intact`` has the tracks at hand that could be tried.
        """
        evidence = self._evidence_for(group)
        tracks = [*intact.get(group, ()), *evidence.kept]
        evidence.kept.clear()  # each is tried here, unless there is an answer first
        self.examine(group, (track for track in tracks if file_of(track.features) == file))
        own = evidence.files.get(file, _Votes())
        if own.objection or own.frames >= _FRAMES_FOR_A_PROOF:
            return own.objection
        if evidence.tries < _MOST_TRIES:
            self.examine(group, tracks)
        if evidence.objection or evidence.proven or self._extractors.is_vouched_for(group.kind):
            return evidence.objection
        return _unproven(group.kind, "no cut of that file or its neighbours has both intact features and audio")

    def refusal_for_absent(self, kind: FeatureKind, intact: TracksByGroup) -> str | None:
        """Returns why a cut that never had features may not get computed ones, or None if it may.

        They have to match all the stored ones of their kind.
        """
        alike = {group: each for group, each in list(self._evidence.items()) if group.kind.can_share_batch_with(kind)}
        for group, evidence in alike.items():
            is_open = group in intact or not any(each.proven for each in alike.values())
            if is_open and not evidence.settled and evidence.tries < _MOST_TRIES:
                tracks = [*intact.get(group, ()), *evidence.kept]
                evidence.kept = deque(maxlen=_TRACKS_KEPT)
                self._try_tracks(group, tracks, _TRIES_WHEN_NEEDED, _is_group_open)
        if objection := _first_objection(alike.values()):
            return objection
        if self._extractors.is_vouched_for(kind):
            return None
        if any(evidence.proven and group.kind.settings_id == kind.settings_id for group, evidence in alike.items()):
            return None
        if self._evidence or kind != self._extractors.own_kind(kind.sampling_rate):
            return _unproven(kind, "no cut so far has had both intact features and audio")
        self._assumed = kind
        return None

    def is_contradicted(self, group: FeatureGroup) -> bool:
        """Returns whether the tries so far speak against the group's extractor."""
        return self._evidence_for(group).objection is not None

    def forget(self, settings_id: str) -> None:
        """Forgets the evidence for settings that were found late, since what is known so far is known of a guess."""
        for group in list(self._evidence):
            if group.kind.settings_id == settings_id:
                self._evidence[group] = _Evidence()

    def _evidence_for(self, group: FeatureGroup) -> _Evidence:
        evidence = self._evidence.get(group)
        if evidence is None:
            evidence = self._evidence[group] = _Evidence()
            if len(self._evidence) > _MOST_REMEMBERED:
                oldest, _ = self._evidence.popitem(last=False)
                self._groups_in_advance.discard(oldest)
        return evidence

    def _check_assumption(self, assumed: FeatureKind, group: FeatureGroup, cut_id: str) -> None:
        """Raises FeaturesUnavailableError if a group shows that the default extractor, already used, was wrong."""
        kind, evidence = group.kind, self._evidence_for(group)
        if not kind.can_share_batch_with(assumed):
            reason = f"it has {kind}"
        elif kind.settings_id in self._extractors.saved and not self._is_the_default(kind):
            reason = f"it was extracted with {settings_file_name(kind.settings_id)}"
        elif evidence.objection:
            reason = evidence.objection
        else:
            return
        raise FeaturesUnavailableError(
            f"Earlier cuts had no stored features, and got those of the default Fbank. Cut {cut_id!r} shows that this "
            f"was wrong: {reason}. {PASS_THE_EXTRACTOR}"
        )

    def _is_the_default(self, kind: FeatureKind) -> bool:
        """Returns whether a kind's saved settings give the values of the default extractor."""
        if kind not in self._default_kinds:
            try:
                saved = self._extractors.for_kind(kind)
            except WrongExtractor:
                return False
            if not give_the_same_values(saved, default_extractor(kind.sampling_rate), kind.sampling_rate):
                return False
            self._default_kinds.add(kind)
        return True

    def _try_tracks(
        self, group: FeatureGroup, tracks: Iterable[DataCut], most: int, is_wanted: Callable[[_Evidence, str], bool]
    ) -> None:
        """Tries at ``most`` so many tracks, the best first. ``is_wanted`` says whether a file still needs a try."""
        evidence = self._evidence_for(group)

        def is_worth_trying(track: DataCut) -> bool:
            file = file_of(track.features)
            votes = evidence.files.get(file)
            has_voted = votes is not None and (track.id in votes.agreeing or track.id in votes.differing)
            return not (evidence.veto or has_voted) and is_wanted(evidence, file)

        candidates = [track for track in tracks if track.has_recording and is_worth_trying(track)]
        candidates.sort(key=_drawbacks)
        starts = [fastcopy(track, duration=min(track.duration, _LONGEST_SAMPLE_SECONDS)) for track in candidates]
        last_try = evidence.tries + most
        for sample in self._read_samples(starts):
            if is_worth_trying(sample.track):
                self._vote(group, evidence, sample)
                if evidence.tries >= last_try or not any(map(is_worth_trying, candidates)):
                    return

    def _vote(self, group: FeatureGroup, evidence: _Evidence, sample: StoredSample) -> None:
        """Tries one track, and adds the result to the evidence."""
        votes = evidence.files.setdefault(file_of(sample.track.features), _Votes())
        if len(evidence.files) > _MOST_REMEMBERED:
            # The oldest goes, but one with an objection only if all have one.
            forgotten = min(evidence.files, key=lambda file: bool(evidence.files[file].objection))
            del evidence.files[forgotten]
        votes.tries += 1
        evidence.tries += 1
        try:
            frames, difference = self._try(sample)
        except WrongExtractor as wrong:
            evidence.veto = str(wrong)
        except Exception as error:  # whatever a batch really needs will fail again there, with its own error
            forget_traceback(error)
        else:
            if frames >= _FEWEST_FRAMES and difference:
                votes.differing[sample.track.id] = difference
            elif frames >= _FEWEST_FRAMES:
                votes.agreeing[sample.track.id] = frames
        evidence.sum_up()

    def _try(self, sample: StoredSample) -> Comparison:
        extractor = self._extractors.for_features(sample.track.features)
        audio = load_audio(sample.track)
        stored = sample.values
        half_tick = max(sample.storage_error, _USUAL_STORAGE_ERROR)
        storage_error = np.maximum(half_tick, _KALDI_COMPRESSION * stored.std(axis=0))
        return compare(stored, lambda: compute_frames(extractor, audio, stored.shape), storage_error, sample.aligned)


@dataclass
class _Votes:
    """The tries on one file. A track that differs may itself be at fault, so two others can outvote it."""

    #: The frames of each track that agreed, by id.
    agreeing: dict[str, int] = field(default_factory=dict)
    #: The words for how each of the others differed, by id.
    differing: dict[str, str] = field(default_factory=dict)
    tries: int = 0

    @property
    def objection(self) -> str | None:
        """The words for how a track differed, or None if none did or it was outvoted."""
        if len(self.agreeing) > len(self.differing):
            return None
        return next((f"for cut {track_id!r}, {how}" for track_id, how in self.differing.items()), None)

    @property
    def frames(self) -> int:
        """The number of frames that count toward a proof."""
        return 0 if self.objection else sum(self.agreeing.values())

    @property
    def settled(self) -> bool:
        """Whether the file needs no more tries."""
        return self.frames >= _FRAMES_FOR_A_PROOF or len(self.differing) > 1


@dataclass
class _Evidence:
    """The evidence on the extractor for one group."""

    #: The votes on each of its files.
    files: dict[str, _Votes] = field(default_factory=dict)
    #: The reason why no track could agree, as when the extractor is of another type.
    veto: str | None = None
    #: The veto, or else the objection of any file. ``sum_up`` sets it, with ``proven`` and ``settled``.
    objection: str | None = None
    proven: bool = False
    settled: bool = False
    #: Some tracks of earlier batches, until it is settled.
    kept: deque[DataCut] = field(default_factory=lambda: deque(maxlen=_TRACKS_KEPT))
    batches: int = 0
    tries: int = 0

    def sum_up(self) -> None:
        votes = self.files.values()
        self.objection = self.veto or _first_objection(votes)
        self.proven = not self.objection and sum(each.frames for each in votes) >= _FRAMES_FOR_A_PROOF
        self.settled = self.proven or bool(self.veto) or sum(len(each.differing) for each in votes) > 1
        if self.settled:
            self.kept.clear()


def _first_objection(records: Iterable[_Votes | _Evidence]) -> str | None:
    return next((each.objection for each in records if each.objection), None)


def _is_group_open(evidence: _Evidence, file: str) -> bool:
    return not evidence.settled


def _is_settled(evidence: _Evidence, file: str) -> bool:
    votes = evidence.files.get(file)
    return votes is not None and (votes.settled or votes.tries >= _MOST_TRIES)


def _unproven(kind: FeatureKind, reason: str) -> str:
    """Returns the refusal for a guess that nothing has proven or contradicted."""
    if kind.settings_id:
        settings = f"the extractor is not known to be that of {settings_file_name(kind.settings_id)}"
    else:
        settings = "their settings were not saved"
    return f"{settings}, and a guess is unproven, since {reason}"


def _drawbacks(track: DataCut) -> tuple[bool, bool]:
    """Returns the key that sorts the best tracks to try first.

    A transform can be random, which is worse than being too short for a proof.
    """
    transformed = track.recording is not None and bool(track.recording.transforms)
    return transformed, track.num_frames < _FRAMES_FOR_A_PROOF + _FEWEST_FRAMES
