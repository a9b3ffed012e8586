"""A repair, which is an extraction under ``missing_only``: it keeps intact features, and computes matching ones.

1. The survey finds the kinds of features in the manifest, and keeps a sample of each file's tracks.
2. The extractor is the given one, or else is built from the saved settings, or is guessed.
3. Unless its settings are the saved ones, it is tried on each file's sample. A file for which it cannot be trusted gets
   a *refusal*.
4. On a worker, ``FeatureChecker`` reads each cut's whole array, and asks the one check. Usable features stay. The
   others are computed, unless their file has a refusal, which then stops the job.
"""

import contextlib
import functools
import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

import xxhash

from ...backends.base import ArrayReader, Backend, SourceArray
from ...backends.check import Contents, check
from ...backends.table import backend_for
from ...errors import forget_traceback
from ...failures import raise_unless_about_the_data
from ...features.extractors import Extractors, guess_extractor
from ...features.kinds import NOTHING_STORED, FeatureGroup, FeatureKind, file_of
from ...features.lhotse_types import Features
from ...features.precision import Precision
from ...features.proof import Prover
from ...features.saved_settings import read_settings, usual_settings
from ...features.settings import ExtractorSettings, WrongExtractor
from ...features.sources import declared_by
from ...features.stored import is_stale, read_samples
from ...features.types import DEFAULT_TYPE
from ...jobs.databases import DiskDict, as_blob, from_blob
from ...jobs.job import JobError, SourceError
from ...manifests.items import Item
from ...manifests.references import Address, Reference
from ...progress import progress_bar
from ...storage.locations import path_to_read
from .cuts import MALFORMED, CutFields, to_lhotse
from .extractor import ExtractorSpec, spec_for, spec_from
from .inputs import InputCuts

#: The most tracks of each file on which the extractor is tried. They are many, since most may be what is lost.
SAMPLES_PER_FILE = 64
#: The most kinds of features that one manifest may have.
_MOST_KINDS = 32
#: The tracks of a kind that are asked for its saved settings and its precision.
TRACKS_ASKED = 256
#: The arrays whose contents a process remembers, since the cuts of one long recording can be spread over many tasks.
_ARRAYS_REMEMBERED = 4096
_REMEDY = "Give --extractor with the settings that made them, or extract every cut, without --missing-only."
_SCHEMA = """
CREATE TABLE samples (
    kind TEXT, neighbours BLOB, file BLOB, place INTEGER, track BLOB, PRIMARY KEY (kind, neighbours, file, place));
"""


class Refusals:
    """The reasons why the extractor may not stand in for the features of some files. ``noun`` names the new ones."""

    def __init__(self, scratch: sqlite3.Connection, manifest: str, noun: str = "new features") -> None:
        self._manifest, self._noun = manifest, noun
        self._by_file: DiskDict[str] = DiskDict(scratch)
        #: The reason for cuts that have no features, or None if they may get some. A field has only this one.
        self.for_absent: str | None = None
        self.remedy = _REMEDY

    def add(self, kind: FeatureKind, file: str, reason: str) -> None:
        self._by_file[kind, file] = f"its {kind}: {reason}"

    def for_cut(self, name: str, fields: Item) -> str | None:
        """Returns the whole message of the error that forbids new features for a cut, or None if it may get them.

        ``fields`` are those of the cut's features, and are empty if it has none.
        """
        reason = self.for_absent
        with contextlib.suppress(*MALFORMED):
            features = Features(**fields)
            group = FeatureGroup.of(features)
            if group.files is not None:
                reason = self._by_file.get((group.kind, file_of(features)))
        return reason and f"{self._manifest}: {self._noun} for cut {name!r} may not match {reason}. {self.remedy}"


class RepairSetup(NamedTuple):
    """The extractor, the precision and the refusals with which a repair starts."""

    spec: ExtractorSpec
    #: The precision of most of the stored features, if it is known.
    precision: Precision | None
    refusals: Refusals


def prepare_repair(
    cuts: InputCuts, given: ExtractorSpec | None, device: str | None, scratch: sqlite3.Connection, progress: bool
) -> RepairSetup:
    """Finds the extractor for a repair, and tries it on each file's features. These are steps 1 to 3.

    Raises JobError if it does not even give their kind.
    """
    scratch.executescript(_SCHEMA)
    refusals = Refusals(scratch, cuts.name)
    kinds = _survey(cuts, scratch, progress)
    if not kinds:
        return RepairSetup(given or spec_for(DEFAULT_TYPE, device), None, refusals)
    saved = {}
    for kind in kinds:
        if settings := _saved_for(kind, _tracks_of(kind, scratch)):
            saved[kind] = settings
    kind = next(iter(saved or kinds))  # the commonest with saved settings, or else of all
    try:
        spec = given or spec_from((saved.get(kind) or _guess_for(kind)).at_any_rate(), device)
        objection, is_trusted = None, given is not None
        for kind in kinds:
            own_kind = spec.kind(kind.sampling_rate)
            if own_kind.num_features != kind.num_features:  # they may be those of several channels
                channels = max((track.num_channels for track in _tracks_of(kind, scratch)), default=1)
                own_kind = spec.kind(kind.sampling_rate, channels)
            if not own_kind.can_share_batch_with(kind):
                raise WrongExtractor(f"the extractor gives {own_kind}")
            if _are_the_saved(spec, kind, saved.get(kind)):
                is_trusted = True
                continue
            # Settings that are complete, and have another id than the stored ones, are no better than a guess.
            is_given = given is not None and not (kind.settings_id and spec.settings.are_complete)
            for file, reason, is_contradicted in _prove(spec, kind, is_given, scratch):
                if reason is None:
                    is_trusted = True
                    continue
                refusals.add(kind, file, reason)
                if is_contradicted and not objection:
                    objection = f"its {kind}: {reason}"
    except (WrongExtractor, SourceError) as wrong:
        remedy = _REMEDY + (" If two extractors made them, repair it in parts." if len(kinds) > 1 else "")
        raise JobError(f"{cuts.name}: new features would not match its {kind}: {wrong}. {remedy}") from None
    unproven = "the others: a guess is unproven, since no cut has both intact features and audio"
    refusals.for_absent = objection or (None if is_trusted else unproven)
    stored = (track.features for track in _tracks_of(kinds[0], scratch))
    addresses = (Address(each.storage_type, each.storage_path, each.storage_key) for each in stored)
    return RepairSetup(spec, precision_of(addresses), refusals)


class FeatureChecker(contextlib.ExitStack):
    """The check of whether cuts' stored features, or their fields, can stay, for use in a ``with`` block.

    ``run`` names the run, within which an array is read once however many cuts share it.
    """

    def __init__(self, run: str, backends: dict[str, Backend]) -> None:
        super().__init__()
        self._run, self._backends = run, backends
        self._reader = self.enter_context(ArrayReader())

    def is_usable(self, reference: Reference | None) -> bool:
        """Returns whether there is an array that can stay.

        It reads the whole of it, and raises any error that says nothing against the data.
        """
        if reference is None or not isinstance(reference.fields["storage_type"], str):
            return False
        storage_type, path, key = reference.address
        source = SourceArray(self._backends[storage_type], path_to_read(str(path)), key)
        # The key of an array in memory is the whole array, so only a digest is remembered.
        array_digest = xxhash.xxh3_128_hexdigest(ascii((storage_type, source.path, key)).encode())
        known = _known_contents(self._run, array_digest)
        if not known:
            known.append(self._read(source))
        contents = known[0]
        return contents is not None and check(declared_by(reference), contents) is None

    def _read(self, source: SourceArray) -> Contents | None:
        try:
            return self._reader.open(source).contents()
        except Exception as error:  # every backend's library has exceptions of its own
            raise_unless_about_the_data(error)
            forget_traceback(error)
            return None


def readable_features(cut: Item) -> Reference | None:
    """Returns a cut's features, or None if they are malformed, a placeholder, or stale.

    The cut is as ``CutFields.audio_and_features`` gives it.
    """
    reference = Reference(cut["features"], cut["features"], cut)
    try:
        without_recording = {name: value for name, value in cut.items() if name != "recording"}
        features = to_lhotse(without_recording).features
        if features.storage_type in NOTHING_STORED or not isinstance(features.storage_path, str):
            return None
        if declared_by(reference).frames is None:
            return None
        if is_stale(features, CutFields(cut).transforms) or not reference.declared_shape:
            return None
    except MALFORMED:
        return None
    return reference


def _survey(cuts: InputCuts, scratch: sqlite3.Connection, progress: bool) -> list[FeatureKind]:
    """Keeps a sample of each file's tracks, and returns the kinds of features, the commonest first."""
    kinds: Counter[FeatureKind] = Counter()
    with progress_bar("Surveying", " cuts", progress) as bar:
        for entry in cuts:
            with contextlib.suppress(*MALFORMED):  # which the listing reports
                for track in (
                    leaf.audio_and_features() for leaf in CutFields(entry.item).leaves() if leaf.has_features
                ):
                    features = Features(**track["features"])
                    kind, neighbours = FeatureGroup.of(features)
                    has_a_shape = features.num_frames >= 0 and features.num_features > 0
                    if neighbours is not None and has_a_shape and isinstance(features.storage_path, str):
                        kinds[kind] += 1
                        _offer_sample(scratch, kind, neighbours, file_of(features), track)
            if len(kinds) > _MOST_KINDS:
                raise JobError(f"{cuts.name}: it has over {_MOST_KINDS} kinds of features. Repair it in parts.")
            bar.update()
    return [kind for kind, _ in kinds.most_common()]


def _offer_sample(scratch: sqlite3.Connection, kind: FeatureKind, neighbours: str, file: str, track: Item) -> None:
    """Adds a track to its file's sample, unless its place there is taken.

    Its id decides the place. Tracks with no audio share one more, and so take none from a track that has audio.
    """
    if "recording" in track:
        place = xxhash.xxh32_intdigest(as_blob(str(track["id"]))) % SAMPLES_PER_FILE
    else:
        place = SAMPLES_PER_FILE
    row = repr(kind), as_blob(neighbours), as_blob(file), place, pickle.dumps(track)
    scratch.execute("INSERT OR IGNORE INTO samples VALUES (?, ?, ?, ?, ?)", row)


def _as_cuts(rows: Iterator[tuple[Any, ...]]) -> Iterator[Any]:
    """Yields the Lhotse cuts of rows whose last column is a pickled track. It leaves out malformed ones."""
    for row in rows:
        with contextlib.suppress(*MALFORMED):
            yield to_lhotse(pickle.loads(row[-1]))


def _tracks_of(kind: FeatureKind, scratch: sqlite3.Connection) -> Iterator[Any]:
    """Yields some of the sampled tracks of a kind, from as many files as it can."""
    query = "SELECT track FROM samples WHERE kind = ? ORDER BY place, rowid"
    rows = scratch.execute(query, (repr(kind),))
    return islice(_as_cuts(rows), TRACKS_ASKED)


def _prove(
    spec: ExtractorSpec, kind: FeatureKind, is_given: bool, scratch: sqlite3.Connection
) -> Iterator[tuple[str, str | None, bool]]:
    """Tries the extractor on the samples of one kind.

    It yields each file, the reason for its refusal or None, and whether stored features contradict the extractor.
    """
    extractors = Extractors(spec.extractor(kind.sampling_rate), is_given)
    query = "SELECT neighbours, file, track FROM samples WHERE kind = ? ORDER BY neighbours, file, rowid"
    for neighbours, rows in groupby(scratch.execute(query, (repr(kind),)), key=lambda row: row[0]):
        group = FeatureGroup(kind, from_blob(neighbours))
        prover = Prover(extractors, functools.partial(read_samples, extractors, True))
        files = []
        for file, of_file in groupby(rows, key=lambda row: row[1]):
            prover.examine(group, _as_cuts(of_file))
            files.append(from_blob(file))
        for file in files:
            reason = prover.refusal_for_lost(group, file, {})
            yield file, reason, prover.is_contradicted(group)


def _saved_for(kind: FeatureKind, tracks: Iterator[Any]) -> ExtractorSettings | None:
    """Returns the settings that ``extract`` saved for a kind, or None if they cannot be found."""
    if not kind.settings_id:
        return None
    archives = dict.fromkeys(track.features.storage_path for track in tracks)
    found = (read_settings(kind.settings_id, archive) for archive in archives)
    return next(filter(None, found), None) or usual_settings(kind)


def _are_the_saved(spec: ExtractorSpec, kind: FeatureKind, saved: ExtractorSettings | None) -> bool:
    """Returns whether the spec has complete settings, which by their file or their id made this kind."""
    settings = spec.settings
    spellings = settings, settings.at_any_rate(), ExtractorSettings.of(spec.extractor(kind.sampling_rate))
    is_same = saved is not None and saved.at_any_rate() == settings.at_any_rate()
    return settings.are_complete and (is_same or kind.settings_id in (each.id for each in spellings))


def precision_of(arrays: Iterable[Address]) -> Precision | None:
    """Returns the precision of some arrays, preferring one that has a tick, or None if no backend tells."""
    found = None
    for storage_type, path, key in arrays:
        if stored_as := backend_for(storage_type).precision(path_to_read(path), key):
            found = Precision(*stored_as)
            if found.tick_power is not None:
                break
    return found


def _guess_for(kind: FeatureKind) -> ExtractorSettings:
    return ExtractorSettings.of(guess_extractor(kind))


@functools.lru_cache(_ARRAYS_REMEMBERED)
def _known_contents(run: str, array_digest: str) -> list[Contents | None]:
    """Returns the place for what an array holds. It is empty until the array is read, and has None if that failed."""
    return []
