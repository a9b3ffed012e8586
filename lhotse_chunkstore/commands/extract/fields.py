"""An extraction into a custom field: which names it takes, which cuts hold the field, and from what audio.

Journals and archives store each need's source and description, and the names of records. An earlier extraction resumes
only while all of those stay the same.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from lhotse.cut import MixedCut, MonoCut, MultiCut, PaddingCut
from lhotse.utils import compute_num_samples

from ...archive.format import pack_name
from ...archive.names import settings_id_in
from ...archive.reader import checked_key
from ...features.stored import timing_mark
from ...jobs.arrays import MadeArray, Need
from ...jobs.job import JobError, SourceError
from ...manifests import marks
from ...manifests.items import Item
from .clips import Clip, ExtractionOptions
from .cuts import CutFields, CutTiming, MixPolicy
from .editor import CutEditor, audio_need
from .field_shape import FieldShape, slack
from .folder import JobFolder
from .stored_fields import StoredField

_CUT_CLASSES = MonoCut, MultiCut, MixedCut, PaddingCut
#: The names that Lhotse gives a meaning beside its cuts' attributes: in a manifest, and in what its loaders add.
_ALSO_LHOTSES = ("type", "shard_origin", "shar_epoch", "dataloading_info")
_LHOTSES_PREFIXES = ("_", "load_")
_LHOTSES_ENDINGS = ("_unaligned", "_channel_selector")


def check_field_name(name: object) -> None:
    """Raises unless ``cut.NAME`` and ``cut.load_NAME()`` would lead to a custom field of this name."""
    if not isinstance(name, str):
        raise TypeError(f"field is the name of a custom field, such as 'tokens', not {name!r}.")
    if not name.strip() or not name.isprintable():
        raise JobError(f"{name!r} is no name for a field. Give one such as tokens.")
    attributes = {each for cls in _CUT_CLASSES for each in (*dir(cls), *(f.name for f in dataclasses.fields(cls)))}
    is_affixed = name.startswith(_LHOTSES_PREFIXES) or name.endswith(_LHOTSES_ENDINGS)
    if is_affixed or name in _ALSO_LHOTSES or attributes & {name, f"load_{name}"}:
        remedy = "Leave --field out to extract them" if name == "features" else "Choose another"
        raise JobError(f"The name {name!r} is Lhotse's own, and cannot be a custom field's. {remedy}.")
    if name in marks.MARKS:
        raise JobError(f"The name {name!r} is that of one of our marks. Choose another.")


class FieldEditor(CutEditor):
    """The editor that gives cuts a custom field, and changes nothing else. ``manifest`` names the input."""

    def __init__(
        self,
        folder: JobFolder,
        options: ExtractionOptions,
        mix_policy: MixPolicy,
        missing_only: bool,
        overwrite: bool,
        manifest: str,
    ) -> None:
        super().__init__(folder, options, mix_policy, missing_only)
        assert options.field
        self._field = options.field
        self._overwrite, self._manifest = overwrite, manifest

    def rewrite(self, item: Item, arrays: list[MadeArray | None]) -> None:
        for cut, array in zip(self._holders(CutFields(item)), arrays, strict=True):
            if array:
                start, _, rate = clip_for(cut, self._to_keep(cut), self._options).timing
                frames = checked_key(array.file, array.key).rows
                manifest = shape_for(cut, rate, self._options).manifest(
                    self._folder.storage_fields(array), frames, start
                )
                cut.fields["custom"] = cut.custom | {self._field: manifest}

    def _needs_in(self, item: Item) -> Iterator[Need]:
        for cut in self._holders(CutFields(item)):
            self._check_replaceable(cut)
            stored = self._to_keep(cut)
            clip = clip_for(cut, stored, self._options)
            if not stored:
                if not cut.has_audio:
                    raise SourceError("it has no recording to compute a field from. Attach one, or filter the cut out")
                if marks.is_shar_segment(cut.fields):
                    raise SourceError(marks.SHAR_SEGMENT_TEXT)
                shape_for(cut, clip.timing.sampling_rate, self._options)  # so that a failure stops the job at its start
            name = pack_name(f"{timing_mark(cut.transforms)}{cut.fields['id']}").decode()
            mono = self._options.mono if cut.has_several_channels else None
            manifest = stored and stored.manifest
            description = {"record_name": name, "cut": clip.cut, "timing": clip.timing, "stored": manifest}
            yield audio_need([clip.cut, mono, manifest], description)

    def _holders(self, cut: CutFields) -> list[CutFields]:
        """Returns the cut, or the tracks of a mix that get the field. A mix has no custom fields of its own."""
        tracks = cut.audible_leaves()
        if self._mix_policy is MixPolicy.KEEP_TRACKS:
            return tracks
        if self._missing_only and (holders := [each for each in tracks if self._field in each.custom]):
            return holders
        if len(tracks) > 1 or cut.is_transformed_mix:
            raise SourceError(
                "it is a mix, which Lhotse lets hold no field of its own. Give --keep-tracks for a field in each "
                "track, or save its audio first, as with CutSet.save_audios"
            )
        return tracks

    def _check_replaceable(self, cut: CutFields) -> None:
        """Raises JobError if the field holds anything but an array of this extractor's, or one that is repaired."""
        value = cut.custom.get(self._field)
        if value is None or self._overwrite:
            return
        stored = StoredField.of(value)
        path = stored.reference.path_text if stored else ""
        if stored and (settings_id_in(path) == self._options.spec.settings.id or self._is_repaired(cut, stored)):
            return
        holds = f"an array in {path}, which is not known to be this extractor's" if stored else f"{value!r:.80}"
        or_keep = ", or --missing-only to keep it" if stored and not self._missing_only else ""
        raise JobError(
            f"{self._manifest}: the field {self._field!r} of cut {cut.fields['id']!r} holds {holds}. Choose another "
            f"name, or give --overwrite to replace it{or_keep}."
        )

    def _is_repaired(self, cut: CutFields, stored: StoredField) -> bool:
        """Returns whether this is a repair, and the array serves its cut, or else is of the extractor's kind."""
        if not self._missing_only:
            return False
        if self._to_keep(cut) or not cut.has_audio:
            return True
        return not stored.differs_from(shape_for(cut, cut.timing().sampling_rate, self._options))

    def _to_keep(self, cut: CutFields) -> StoredField | None:
        """Returns the array that a repair keeps if it is intact."""
        return stored_field_of(cut, self._field) if self._missing_only else None


def stored_field_of(cut: CutFields, field: str) -> StoredField | None:
    """Returns the array in a cut's field, unless the manifest alone shows that it cannot serve the cut."""
    stored = StoredField.of(cut.custom.get(field))
    return stored if stored and stored.serves(cut.fields["start"], cut.fields["duration"]) else None


def shape_for(cut: CutFields, rate: int, options: ExtractionOptions) -> FieldShape:
    return options.spec.field_shape(rate, 1 if options.mono else cut.channel_count)


def clip_for(cut: CutFields, stored: StoredField | None, options: ExtractionOptions) -> Clip:
    """Returns the audio from which a cut's field is computed. For a window of a ``stored`` array, it is all of that's.

    A model's frames depend on distant audio, so a window's own would give others. The windows then share the new array.
    """
    audio = cut.audio_only()
    if not cut.has_audio:
        return Clip(audio, CutTiming(audio["start"], audio["duration"], 0))
    marks.set_mark(audio, marks.SHAR_SEGMENT, marks.is_shar_segment(cut.fields))
    timing = cut.timing()
    if stored and stored.is_temporal:
        with contextlib.suppress(SourceError, JobError):  # which stops nothing while the array is intact
            shape = shape_for(cut, timing.sampling_rate, options)
            if span := _span_of(stored, shape, timing, audio["recording"]["duration"]):
                return Clip(audio | {"start": span.start, "duration": span.duration}, span)
    return Clip(audio, timing)


def _span_of(stored: StoredField, shape: FieldShape, cut: CutTiming, recording_seconds: float) -> CutTiming | None:
    """Returns the audio that an array was computed from, or None if that is the cut's own.

    A manifest gives its end only to the frame, so the end of the cut or of the recording is taken if it is that near.
    """
    start, rate = stored.start, cut.sampling_rate
    if shape.time_axis is None or not 0 <= start < recording_seconds:
        return None

    def could_end_at(end: float) -> bool:
        return end >= start and abs(shape.frames_of(end - start) - stored.frames) <= 1

    if math.isclose(start, cut.start) and could_end_at(cut.start + cut.duration):
        return None
    end = start + (stored.frames + shape.lost_frames) * shape.frame_shift
    if end > recording_seconds or could_end_at(recording_seconds):
        end = recording_seconds
    if end < cut.start + cut.duration - slack(shape.frame_shift):
        return None
    return CutTiming(start, round(compute_num_samples(end - start, rate) / rate, 8), rate)
