"""The worker's part of an extraction: it decides which arrays of a task can stay, and makes the others."""

import contextlib
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse import close_cached_file_handles
from lhotse.array import TemporalArray, seconds_to_frames

from ...archive.reader import read_array
from ...backends.base import Backend
from ...backends.check import Declared, check_times
from ...codec.precision import largest_magnitude
from ...errors import own_words
from ...failures import raise_unless_about_the_data
from ...features.comparison import Comparison, undisturbed_randomness
from ...features.precision import EXACT
from ...features.sources import declared_by
from ...features.types import feature_type
from ...jobs.arrays import MadeArray, WorkItem
from ...jobs.job import JobError, Maker, SourceError
from ...jobs.worker import RunArchives, TaskArchive
from ...manifests.items import Item
from ...manifests.references import Reference, all_references, audio_sources
from ...storage.locations import locate
from .clips import Clip, Computed, ExtractionOptions, FeaturesOrError, compare_again, compute
from .cuts import CutFields, CutTiming, to_lhotse
from .repair import FeatureChecker, readable_features
from .stored_fields import StoredField

_NOT_FINITE = "array[s] [has|have] NaN or infinite values, which are stored as they are. Check [its|their] audio."
_PADDED = (
    "cut[s] [is|are] longer than [its|their] audio, so Lhotse padded it, by mirroring its end. Check the duration[s] "
    "in the manifest."
)
#: The most arrays of one archive that a task computes again, in search of one that is not silence.
_MOST_SAMPLES = 3


class ArrayRequest(NamedTuple):
    """The payload of a work item, which is all that a worker needs to know of one array.

    A need's description has the same fields, and journals store its digest, so their names must stay.
    """

    record_name: str
    #: The cut as ``CutFields.audio_only`` gives it, or ``audio_and_features`` if its features may be kept.
    cut: Item
    timing: CutTiming
    #: The custom array of a mix that is to be padded. With none, it is the extractor's result that is wanted.
    field: str = ""
    #: The error that stops a repair if the features have to be computed, when there is no extractor to trust for them.
    refusal: str | None = None
    #: The array that the cut has in the job's custom field, if that may be kept.
    stored: Item | None = None

    @property
    def may_keep(self) -> bool:
        return self.stored is not None or "features" in self.cut

    @property
    def stored_fields(self) -> Item:
        """The dict with the storage fields of the array that may be kept. It is empty if there is none."""
        fields: Item = StoredField(self.stored).reference.fields if self.stored else self.cut.get("features", {})
        return fields

    def to_keep(self) -> Reference | None:
        """Returns the array that stays if it is intact, or None if there is none, or it is malformed or stale."""
        if self.stored is None:
            return readable_features(self.cut) if "features" in self.cut else None
        stored = StoredField(self.stored)
        return None if stored.reference.problem or stored.is_stale(CutFields(self.cut).transforms) else stored.reference

    def clip(self) -> Clip:
        """Returns the clip to compute. It keeps the features only if the cut is a window that they once served."""
        reference = self.to_keep() if "features" in self.cut else None
        if reference and not check_times(declared_by(reference)):
            return Clip(self.cut, self.timing)
        without_features = {name: value for name, value in self.cut.items() if name != "features"}
        return Clip(without_features, self.timing)


@dataclass
class FeatureMaker(Maker):
    """The maker of one task's features, and of the padded arrays of its mixes."""

    options: ExtractionOptions
    archives: RunArchives
    #: The backend for each storage type of the stored features. It is None unless the job is a repair.
    backends: dict[str, Backend] | None
    #: The coordinator's working directory, at which the manifest's relative paths start.
    start_folder: str

    def unneeded(self, items: list[WorkItem]) -> Iterator[WorkItem]:
        """Yields, in a repair, the items whose stored features are usable. Raises if another one has a refusal."""
        if self.backends is None:
            return
        with FeatureChecker(self.archives.run_prefix, self.backends) as checker:
            for item in items:
                request = self._request(item)
                if checker.is_usable(request.to_keep()):
                    yield item
                elif request.refusal:
                    raise JobError(request.refusal)

    def reusable(self, items: list[WorkItem]) -> Iterator[WorkItem]:
        """Yields the items that are intact, in archives of which a sample agrees with what the extractor gives now.

        One run wrote all of an archive, so one extractor made it.
        """
        torch.set_num_threads(1)
        name = self.options.spec.type_name
        declared = Declared(None, name, feature_type(name).largest)
        by_archive = defaultdict(list)
        for item in items:
            assert item.result
            if self.archives.is_intact(item.result, declared):
                by_archive[item.result.file].append(item)
        for of_archive in by_archive.values():
            if self._sample_agrees(of_archive):
                yield from of_archive

    @contextlib.contextmanager
    def open(self, items: list[WorkItem]) -> Iterator[Callable[[WorkItem], MadeArray]]:
        torch.set_num_threads(1)  # more would only fight the other workers, and can hang after a fork
        requests = {item.id: self._request(item) for item in items}
        clips = [request.clip() for request in requests.values() if not request.field]
        with self.archives.open() as archive, contextlib.closing(compute(self.options, clips)) as computed:
            yield lambda item: self._store(archive, item, requests[item.id], computed)
        if len(clips) < len(items):
            close_cached_file_handles()  # Lhotse has loaded custom arrays, and would keep every HDF5 file open

    def _sample_agrees(self, items: list[WorkItem]) -> bool:
        """Returns whether the extractor still gives what one archive holds.

        Where all the audio is gone, only complete settings can stand in for a sample.
        """
        with_audio = [item for item in items if not item.lost_source]
        if self.options.batch_duration is not None:  # the longest was padded least, which can change all its frames
            with_audio.sort(key=lambda item: -item.values)
        for item in with_audio[:_MOST_SAMPLES]:
            try:
                frames, difference = self._compare(item)
            except SourceError:  # making it will say why
                return False
            if difference or frames:
                return not difference
        return bool(with_audio) or self.options.spec.settings.are_complete

    def _compare(self, item: WorkItem) -> Comparison:
        """Compares an item's earlier result with features that are computed now."""
        assert item.result
        record = self.archives.open_result(item.result)
        stored = read_array(os.path.join(self.archives.folder, item.result.file), item.result.key)
        clip, edges = self._request(item).clip(), self.options.batch_duration is None
        with undisturbed_randomness():
            return compare_again(self.options, clip, stored, record.layout.largest_error, edges)

    def _request(self, item: WorkItem) -> ArrayRequest:
        """Returns an item's request, with paths that are right in this process."""
        request: ArrayRequest = item.payload()
        if os.getcwd() != self.start_folder:  # as on a cluster
            _start_paths_at(self.start_folder, {"cut": request.cut, "stored": request.stored})
        return request

    def _store(
        self, archive: TaskArchive, item: WorkItem, request: ArrayRequest, computed: Iterator[FeaturesOrError]
    ) -> MadeArray:
        """Stores an item's array. ``computed`` gives the features of the task's clips, and this takes the next."""
        result = _load_padded(request) if request.field else next(computed)
        if isinstance(result, SourceError):
            raise result
        values = result.values
        precision = EXACT if request.field else self.options.precision
        layout, slabs = precision.encode(values, result.time_axis or 0)
        notes = [_PADDED] if result.is_padded else []
        if not request.field and largest_magnitude(values) == np.inf:
            notes.append(_NOT_FINITE)
        made = archive.store(item, request.record_name, layout, slabs)
        return made._replace(notes=frozenset(notes)) if notes else made


def _start_paths_at(folder: str, cut: Item) -> None:
    """Changes what holds a cut, so that its relative paths and its commands start at ``folder``."""
    for source in audio_sources(cut, ("file", "url", "command")):
        if source["type"] == "command":
            source["source"] = f"cd {shlex.quote(folder)} || exit; {source['source']}"
        elif locate(source["source"]).is_relative():
            source["source"] = os.path.join(folder, source["source"])
    for reference in all_references(cut):
        if locate(reference.path_text).is_relative():
            reference.fields["storage_path"] = os.path.join(folder, reference.path_text)


def _load_padded(request: ArrayRequest) -> FeaturesOrError:
    """Returns a mix's custom array as Lhotse pads it, or the error that says why it cannot."""
    try:
        mix = to_lhotse(request.cut)
        values = np.asarray(mix.load_custom(request.field))
        time_axis = getattr(mix, request.field).temporal_dim % values.ndim
        if time_axis:
            _check_cut_by_time(mix, request.field, time_axis)
        return Computed(values, time_axis=time_axis)
    except Exception as error:  # from any backend
        raise_unless_about_the_data(error)
        first_line = own_words(error).partition("\n")[0]
        cause = first_line.partition("Problematic cut")[0].rstrip(". ")
        return SourceError(f"as one cut it cannot keep its array {request.field!r}: {cause}. Give --keep-tracks")


def _check_cut_by_time(mix: Any, field: str, time_axis: int) -> None:
    """Raises ValueError if a track's window has the wrong shape, as it does where a reader slices axis 0 regardless."""
    for track in (each.cut for each in mix.tracks):
        if isinstance(array := (track.custom or {}).get(field), TemporalArray):
            frames = range(array.num_frames)[seconds_to_frames(max(0, track.start - array.start), array.frame_shift) :]
            shape = list(array.shape)
            shape[time_axis] = min(len(frames), seconds_to_frames(track.duration, array.frame_shift))
            if list(track.load_custom(field).shape) != shape:
                raise ValueError(f"its storage cannot be cut along axis {time_axis}. Run `migrate` on it first")
