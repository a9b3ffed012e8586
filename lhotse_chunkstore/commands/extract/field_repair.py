"""The start of a repair of a custom field. From there it goes on as ``repair`` does.

1. The survey keeps a sample of the cuts that have the field, for each group of neighbouring files.
2. The extractor is the given one, or else is built from the saved settings. None is guessed.
3. Unless it is Lhotse's own with the saved settings, it is tried on each group's sample. If a group contradicts it, or
   it is unproven where it has to be, the job stops at the first array that has to be computed.

A vector does not say what audio it is of, and a window keeps that of the cut that it was taken from. So where cuts are
parts of their recordings, an intact vector has to prove even a given extractor.
"""

import contextlib
import pickle
import sqlite3
from collections.abc import Iterator
from itertools import groupby, islice

import torch
import xxhash

from ...archive.names import settings_file_name, settings_id_in
from ...backends.base import ArrayReader, SourceArray
from ...backends.check import check
from ...backends.table import backend_for
from ...codec.layout import Array
from ...failures import raise_unless_about_the_data
from ...features.comparison import undisturbed_randomness
from ...features.kinds import neighbours_of
from ...features.precision import EXACT
from ...features.saved_settings import read_settings
from ...features.settings import ExtractorSettings, WrongExtractor
from ...features.sources import declared_by
from ...jobs.databases import as_blob
from ...jobs.job import JobError, SourceError
from ...progress import progress_bar
from ...storage.locations import path_to_read
from .clips import ExtractionOptions, compare_again
from .cuts import MALFORMED, CutFields
from .extractor import ExtractorSpec, spec_from
from .fields import clip_for, shape_for, stored_field_of
from .inputs import InputCuts
from .repair import SAMPLES_PER_FILE, TRACKS_ASKED, Refusals, RepairSetup, precision_of
from .stored_fields import StoredField

#: The most intact arrays of a group on which the extractor is tried. One that agrees is enough.
_MOST_TRIES = 3
_NOTHING_TO_TRY = "no cut has both an intact array and audio to try it on"
_VECTOR_OF_A_WINDOW = ". A vector is computed from its cut's own audio, so repair cuts before you truncate them"
_VECTORS_UNPROVEN = (
    "the lost vectors: they may be those of longer cuts that these were taken from, and no intact one shows otherwise"
)
_EXTRACT_VECTORS = "Extract the field from the cuts that it was made for, without --missing-only."
#: The seconds by which rounding can make a recording's duration differ from that of a cut of all of it.
_ROUNDING = 1e-3
_SCHEMA = (
    "CREATE TABLE samples (neighbours BLOB, place INTEGER, seconds REAL, cut BLOB, PRIMARY KEY (neighbours, place))"
)

_Sample = tuple[CutFields, StoredField]


def prepare_field_repair(
    cuts: InputCuts,
    field: str,
    given: ExtractorSpec | None,
    device: str | None,
    mono: str | None,
    scratch: sqlite3.Connection,
    progress: bool,
) -> RepairSetup:
    """Finds the extractor for a repair of a field, and tries it. Raises JobError if there is none."""
    may_be_windows = _survey(cuts, field, scratch, progress)
    rows = scratch.execute("SELECT cut FROM samples ORDER BY place, rowid LIMIT ?", (TRACKS_ASKED,))
    addresses = [stored.reference.address for _, stored in _samples_in(rows, field)]
    try:
        spec = given or _saved_spec([address.path for address in addresses], device)
    except WrongExtractor as wrong:
        raise JobError(
            f"{cuts.name}: the extractor of the field {field!r} is not known: {wrong}. Check the name, and give "
            "--extractor."
        ) from None

    torch.set_num_threads(1)  # the workers are yet to be forked
    refusals = Refusals(scratch, cuts.name, f"a new {field!r}")
    with undisturbed_randomness():
        is_proven, objection = _try_extractor(ExtractionOptions(spec, EXACT, None, mono, field), scratch)
    if objection:
        refusals.for_absent = f"the others: {objection}"
    elif may_be_windows and not is_proven:
        refusals.for_absent, refusals.remedy = _VECTORS_UNPROVEN, _EXTRACT_VECTORS
    elif not (given or is_proven):
        refusals.for_absent = f"the others: the extractor is unproven, since {_NOTHING_TO_TRY}"
    return RepairSetup(spec, precision_of(addresses), refusals)


def _survey(cuts: InputCuts, field: str, scratch: sqlite3.Connection, progress: bool) -> bool:
    """Keeps a sample of each group's cuts. Their ids decide their places, and those that cannot be tried share one.

    Returns whether any cut has a vector, and is only a part of its recording.
    """
    scratch.execute(_SCHEMA)
    may_be_windows = False
    with progress_bar("Surveying", " cuts", progress) as bar:
        for entry in cuts:
            with contextlib.suppress(*MALFORMED):  # which the listing reports
                for cut in CutFields(entry.item).audible_leaves():
                    if stored := StoredField.of(cut.custom.get(field)):
                        can_be_tried = cut.has_audio and stored_field_of(cut, field)
                        place = xxhash.xxh32_intdigest(as_blob(str(cut.fields["id"]))) % SAMPLES_PER_FILE
                        group = as_blob(neighbours_of(stored.reference.path_text))
                        row = group, place if can_be_tried else SAMPLES_PER_FILE, cut.fields["duration"]
                        scratch.execute("INSERT OR IGNORE INTO samples VALUES (?, ?, ?, ?)", (*row, pickle.dumps(cut)))
                        if cut.has_audio and not stored.is_temporal:
                            may_be_windows |= cut.fields["duration"] + _ROUNDING < cut.fields["recording"]["duration"]
            bar.update()
    return may_be_windows


def _samples_in(rows: Iterator[tuple[bytes, ...]], field: str) -> Iterator[_Sample]:
    """Yields the cuts in the last column of some rows, with their arrays. It leaves out those that name none."""
    for row in rows:
        cut: CutFields = pickle.loads(row[-1])
        stored = StoredField(cut.custom[field])
        if not stored.reference.problem:
            yield cut, stored


def _saved_spec(archives: list[str], device: str | None) -> ExtractorSpec:
    """Returns the extractor whose settings lie beside one of the archives. Raises WrongExtractor."""
    for archive in dict.fromkeys(archives):
        settings_id = settings_id_in(archive)
        if settings := settings_id and read_settings(settings_id, archive):
            return spec_from(settings.at_any_rate(), device)
    raise WrongExtractor("no settings are saved beside the arrays" if archives else "no cut has an array there")


def _try_extractor(options: ExtractionOptions, scratch: sqlite3.Connection) -> tuple[bool, str | None]:
    """Returns whether the sampled arrays prove the extractor, and what speaks against it, if anything does."""
    assert options.field
    own = options.spec.settings
    #: Whether the extractor has agreed with an array of each id of saved settings, or of "" for those that have none.
    is_proven: dict[str, bool] = {}
    own_ids = {""}
    # The longest come first, since a batch pads them least.
    rows = scratch.execute("SELECT neighbours, cut FROM samples ORDER BY neighbours, seconds DESC")
    for _, of_group in groupby(rows, key=lambda row: row[0]):
        samples = list(_samples_in(of_group, options.field))
        archive = samples[0][1].reference.path_text if samples else ""
        settings_id, are_its_own = settings_id_in(archive), _are_saved_for(own, archive)
        if are_its_own:
            own_ids.add(settings_id)
        agrees, difference = (True, None) if are_its_own and own.are_complete else _try_group(options, samples)
        if difference:
            return False, difference
        is_proven[settings_id] = is_proven.get(settings_id, False) or agrees

    for settings_id, proven in is_proven.items():
        if not (proven or settings_id in own_ids):
            settings = settings_file_name(settings_id)
            return False, f"the extractor is not that of {settings}, and of those {_NOTHING_TO_TRY}"
    return any(is_proven.values()), None


def _are_saved_for(settings: ExtractorSettings, archive: str) -> bool:
    """Returns whether an archive was made with these settings, by its name or by the file beside it."""
    settings_id = settings_id_in(archive)
    saved = read_settings(settings_id, archive) if settings_id else None
    return settings_id == settings.id or (saved is not None and saved.at_any_rate() == settings.at_any_rate())


def _try_group(options: ExtractionOptions, samples: list[_Sample]) -> tuple[bool, str | None]:
    """Returns whether an array of the group agrees with the extractor, and if none does, how one differs."""
    first_difference = None
    for difference in islice(_tries(options, samples), _MOST_TRIES):
        if difference is None:
            return True, None
        first_difference = first_difference or difference
    return False, first_difference


def _tries(options: ExtractionOptions, samples: list[_Sample]) -> Iterator[str | None]:
    """Yields, for each sample that can tell, how the extractor differs from it, or None if it agrees."""
    for cut, stored in samples:
        with contextlib.suppress(SourceError, JobError, *MALFORMED):  # which comes again if the cut is computed
            can_serve = stored.serves(cut.fields["start"], cut.fields["duration"])
            if not (can_serve and cut.has_audio) or stored.is_stale(cut.transforms):
                continue
            clip = clip_for(cut, stored, options)
            shape = shape_for(cut, clip.timing.sampling_rate, options)
            if difference := stored.differs_from(shape):
                yield difference
            elif intact := _read(stored):
                frames, difference = compare_again(options, clip, *intact, edges=False)
                if difference:
                    caveat = _VECTOR_OF_A_WINDOW if shape.time_axis is None else ""
                    yield f"for cut {cut.fields['id']!r}, {difference}{caveat}"
                elif frames or shape.time_axis is None:  # silence is no evidence
                    yield None


def _read(stored: StoredField) -> tuple[Array, float] | None:
    """Returns an array's values and the most that storage has moved them by, or None if it is not intact."""
    storage_type, path, key = stored.reference.address
    try:
        with ArrayReader() as reader:
            array = reader.open(SourceArray(backend_for(storage_type), path_to_read(path), key))
            if check(declared_by(stored.reference), array.contents()):
                return None
            tick = 0.0 if array.tick_power is None else 2.0**array.tick_power  # it may have been rounded twice
            array = array.along(0)
            return array.window(0, array.rows).reshape(array.shape), tick
    except Exception as error:  # every backend's library has exceptions of its own
        raise_unless_about_the_data(error)
        return None
