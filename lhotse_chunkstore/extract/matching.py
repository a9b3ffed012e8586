"""For a repair: finds the extractor that made a manifest's features, so that new ones match the rest."""

import contextlib
import functools
from collections import defaultdict
from typing import Any, NamedTuple

from .. import storage_types
from ..archive.listing import record_at
from ..archive.paths import settings_file_name, settings_id_in
from ..codec.table import BY_NAME, LOSSLESS
from ..dataset.extractors import Extractors, guess_extractor
from ..dataset.kinds import FeatureGroup
from ..dataset.provenance import read_settings, usual_settings
from ..dataset.proving import Prover
from ..dataset.settings import ExtractorSettings, WrongExtractor
from ..errors import ChunkStoreError
from ..jobs.job import JobError, SourceError
from ..jobs.sampling import Sample
from ..progress import progress_bar
from ..storage.path_map import path_to_read
from .inputs import InputCuts
from .precision import Precision
from .recipe import DEFAULT_TYPE, Recipe, recipe_for, recipe_from
from .targets import MALFORMED, Target, to_lhotse

#: Tracks to try the extractor on, for each kind of features. Many, since most of them may be what is lost.
_SAMPLE = 256
#: The fields of a features manifest that tell its group, with the id in its path.
_GROUP_FIELDS = ("storage_type", "type", "num_features", "frame_shift", "sampling_rate")
_MOST_GROUPS = 32
_EXACT_TYPES = (storage_types.LOSSLESS, "numpy_files", "numpy_hdf5")
_REMEDY = "Give --extractor with the settings that made them, or extract every cut, without --missing-only."

#: The tracks of each group, the largest group first.
_Groups = dict[FeatureGroup, list[Any]]


class Match(NamedTuple):
    recipe: Recipe
    #: That of most of the stored features, if it is known.
    precision: Precision | None
    notes: list[str]


def match_stored(cuts: InputCuts, given: Recipe | None, device: str | None, progress: bool) -> Match:
    """The recipe is ``given``, or else the saved settings, or a guess. It is tried on stored features."""
    groups = _survey(cuts, progress)
    if not groups:
        return Match(given or recipe_for(DEFAULT_TYPE, device), None, [])
    saved = {group: settings for group, tracks in groups.items() if (settings := _saved_for(group, tracks))}
    group = next(iter(saved or groups))
    notes = []
    try:
        recipe = given or recipe_from((saved.get(group) or _guess_for(group)).at_any_rate(), device)
        for group, tracks in groups.items():
            if not _is_proven(recipe, group, tracks, saved.get(group)):
                notes.append(
                    f"The extractor is unproven for the {group.kind} in {group.storage_type}: no cut that was tried "
                    "has both sound features and audio. Check that it is the one that made them."
                )
    except (WrongExtractor, SourceError) as wrong:
        remedy = _REMEDY + (" If two extractors made them, repair it in parts." if len(groups) > 1 else "")
        raise JobError(f"{cuts.name}: new features would not match its {group.kind}: {wrong}. {remedy}") from None
    return Match(recipe, _precision_of(*next(iter(groups.items()))), notes)


def _survey(cuts: InputCuts, progress: bool) -> _Groups:
    samples: defaultdict[tuple[object, ...], Sample[Any]] = defaultdict(lambda: Sample(_SAMPLE))
    with progress_bar("Surveying", " cuts", progress) as bar:
        for entry in cuts:
            with contextlib.suppress(*MALFORMED):  # which the listing reports
                for track in Target(entry.item).leaves():
                    if track.has_features:
                        features = track.fields["features"]
                        key = *map(features.get, _GROUP_FIELDS), settings_id_in(str(features.get("storage_path")))
                        samples[key].offer(functools.partial(_as_cut, track))
            if len(samples) > _MOST_GROUPS:
                raise JobError(f"{cuts.name}: it has over {_MOST_GROUPS} kinds of features. Repair it in parts.")
            bar.update()
    largest_first = sorted(samples.values(), key=lambda sample: -sample.offered)
    return {FeatureGroup.of(each.members[0].features): each.members for each in largest_first if each.members}


def _as_cut(track: Target) -> Any:
    """Raises if its features are malformed."""
    cut = to_lhotse(track.stored())
    if not (cut.num_frames >= 0 and cut.num_features > 0):
        raise ValueError
    return cut


def _saved_for(group: FeatureGroup, tracks: list[Any]) -> ExtractorSettings | None:
    if not group.kind.settings_id:
        return None
    archives = dict.fromkeys(track.features.storage_path for track in tracks)
    found = (read_settings(group.kind.settings_id, archive) for archive in archives)
    return next(filter(None, found), None) or usual_settings(group.kind)


def _precision_of(group: FeatureGroup, tracks: list[Any]) -> Precision | None:
    if group.storage_type in _EXACT_TYPES:
        return Precision(LOSSLESS.name, None)
    if group.storage_type in storage_types.OURS:
        codec = next(codec for codec in BY_NAME.values() if codec.storage_type == group.storage_type)
        for features in (track.features for track in tracks):
            with contextlib.suppress(ChunkStoreError):
                record = record_at(path_to_read(features.storage_path), features.storage_key)
                return Precision(codec.name, record.tick_power)
    return None


def _guess_for(group: FeatureGroup) -> ExtractorSettings:
    return ExtractorSettings.of(guess_extractor(group.kind))


def _is_proven(recipe: Recipe, group: FeatureGroup, tracks: list[Any], saved: ExtractorSettings | None) -> bool:
    """Raises if it is known to be wrong."""
    settings, settings_id, rate = recipe.settings, group.kind.settings_id, group.kind.sampling_rate
    if saved and saved.at_any_rate() == settings.at_any_rate():
        return True
    if not (own := recipe.kind(rate)).can_share_batch_with(group.kind):
        raise WrongExtractor(f"the extractor gives {own}")
    if settings_id in (settings.id, settings.at_any_rate().id, ExtractorSettings.of(recipe.extractor(rate)).id):
        return True
    is_proven = Prover(Extractors(recipe.extractor(rate)), recompute_stale=True).examine(group, tracks)
    if settings_id and not is_proven:
        raise WrongExtractor(f"they were made with other settings, saved as {settings_file_name(settings_id)}")
    return is_proven
