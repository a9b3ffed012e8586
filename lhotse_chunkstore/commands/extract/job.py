"""Extraction as a job: it needs an array for the audio of each cut, and gives the cut a features manifest.

Journals and archives store the text of the settings, each need's key and description, and the names of records and
files. An earlier extraction resumes only while all of those stay the same.
"""

import json
import os
import re
from collections.abc import Iterator

import xxhash
from lhotse.utils import compute_num_frames

from ...archive.contents import record_at
from ...archive.format import pack_name
from ...archive.names import settings_file_name
from ...archive.reader import checked_key
from ...backends.base import Backend
from ...backends.file_state import FileState
from ...backends.table import Finder
from ...failures import Failure, Problem
from ...features.kinds import NOTHING_STORED
from ...features.saved_settings import read_settings
from ...features.settings import ExtractorSettings
from ...features.stored import freshness_mark
from ...jobs.arrays import MadeArray, ManifestLine, Need, WorkItem
from ...jobs.job import FileNames, Job, JobSettings, SourceError, TaskSizes, Wording
from ...jobs.worker import RunArchives
from ...manifests import marks
from ...manifests.corpus import ManifestPair
from ...manifests.formats import without_ending
from ...manifests.items import Entry, Item
from ...manifests.references import STORAGE_FIELDS, Address, audio_sources
from ...manifests.writer import replacing
from ...storage.locations import locate
from .audio_state import AudioStates
from .clips import Clip, ExtractionOptions
from .cuts import MALFORMED, CutFields, MixPolicy, cuts_to_extract
from .inputs import InputCuts
from .repair import Refusals
from .worker import ArrayRequest, FeatureMaker

#: The values that a second of audio counts for, since the runner sizes work in values. That is 80 for each 10 ms,
#: whatever the extractor gives.
VALUES_PER_SECOND = 8000
#: The seconds of audio in the smallest task and in the largest, which takes a few seconds with ``Fbank``.
_TASK_SECONDS = 30, 3600
#: The most cuts of a task.
_TASK_CUTS = 512
#: The same two limits when cuts go in batches. Loading cannot run ahead past the end of a task, so these are longer.
_TASK_BATCHES = 4, 32
_BATCHED_TASK_CUTS = 8192
#: The most characters of the output's name that go into file names. At 4 bytes each, an archive's stays within 255.
_LONGEST_STEM = 48
#: How many characters of an error about a malformed cut are quoted in a message.
_LONGEST_QUOTE = 300


class JobFolder:
    """One extraction's share of a storage folder, in which others may be writing at the same time."""

    def __init__(self, path: str, output: str) -> None:
        #: The folder as the user spelt it. It goes into the output so, and a relative path stays relative.
        self.path = path
        self.real_path = locate(path).canonical()
        #: The output manifest, after which the job's files are named.
        self.output = output
        self._has_settings = False
        output_name = without_ending(os.path.basename(output))
        stem = re.sub(r"[^\w.+-]|^[.-]", "_", output_name)[:_LONGEST_STEM]
        # Outputs in two folders can have one name. The path from here to there survives a move of the whole tree.
        relative_output = os.path.relpath(os.path.realpath(output), self.real_path)
        self._name = f"{stem}-{xxhash.xxh3_64_hexdigest(os.fsencode(relative_output))[:8]}"

    def file_names(self, settings: ExtractorSettings) -> FileNames:
        """Returns the names of the job's journal and lock, and the mark of its archives."""
        return FileNames(f".{self._name}.sqlite", f".{self._name}.lock", f"{self._name}-{settings.id}-")

    def save_settings(self, settings: ExtractorSettings) -> None:
        """Writes the extractor's settings beside the archives, unless they are there.

        Jobs with the same extractor share the file, and write the same bytes.
        """
        path = os.path.join(self.real_path, settings_file_name(settings.id))
        if not self._has_settings and read_settings(settings.id, path) is None:
            with replacing(path) as write:
                write(settings.to_yaml())
        self._has_settings = True

    def shape_of(self, array: MadeArray) -> tuple[int, ...]:
        """Returns the shape of an array, which it reads from the archive."""
        return record_at(os.path.join(self.real_path, array.file), array.key).shape

    def storage_fields(self, array: MadeArray) -> Item:
        """Returns the fields by which a manifest points to an array."""
        address = array.storage_type, os.path.join(self.path, array.file), array.key
        return dict(zip(STORAGE_FIELDS, address, strict=True))


class Extraction(Job):
    """The coordinator's part of an extraction.

    It is a repair if it has ``refusals``. A cut's stored features then go to the worker too, which keeps them if it
    can.
    """

    values_per_hour = 3600 * VALUES_PER_SECOND

    def __init__(
        self,
        cuts: InputCuts,
        folder: JobFolder,
        options: ExtractionOptions,
        mix_policy: MixPolicy,
        refusals: Refusals | None,
    ) -> None:
        missing_only = refusals is not None
        self.wording = Wording(
            noun="extraction",
            participle="extracted",
            activity="Repairing" if missing_only else "Extracting",
            busy=f"another extraction is making {folder.output}. Wait for it, or name another output.",
            repaired="{count} arrays were extracted again, because their records were damaged or lost, or the "
            "extractor now gives other values.",
            reused_without_source="{count} arrays were reused on the manifest's word, because their audio files "
            "are gone.",
        )
        self.files = folder.file_names(options.spec.settings)
        # A batch's length moves no value by more than its cuts' order does, so it can be lowered between runs.
        is_batched = options.batch_duration is not None
        text = json.dumps([options.spec.settings.text, *options.precision, is_batched])
        self.settings = JobSettings("extract", text)
        self._cuts = cuts
        self._folder = folder
        self._options = options
        self._mix_policy = mix_policy
        self._missing_only = missing_only
        self._refusals = refusals
        self._finder = Finder()
        #: The backend for each storage type that a repair has met. A worker may not have a user's reader registered.
        self._backends: dict[str, Backend] = {}
        self._audio_states = AudioStates()
        #: The width of the features, by the audio's sampling rate and number of channels.
        self._widths: dict[tuple[int, int], int] = {}

    def read(self, manifests: ManifestPair) -> Iterator[Entry]:
        return iter(self._cuts)

    def input_name(self, manifests: ManifestPair) -> str:
        return self._cuts.identity

    def needs(self, item: Item) -> list[Need | Problem]:
        needs: list[Need | Problem] = []
        try:
            for cut in cuts_to_extract(CutFields(item), self._mix_policy):
                needs += self._needs_of(cut)
        except SourceError as error:
            return [Problem(Failure.UNREADABLE, str(error))]
        except MALFORMED as error:
            return [_not_a_cut(error)]
        return needs

    def inspect(self, need: Need, line: ManifestLine) -> tuple[FileState, object]:
        request = ArrayRequest(**need.description)
        if request.field:
            return FileState(), request  # with no stamp, it is always made again
        if self._missing_only:
            request = self._for_repair(request)
        return self._audio_states.of(request.cut), request

    def task_sizes(self) -> TaskSizes:
        batch_duration = self._options.batch_duration
        if batch_duration is None:
            least_seconds, most_seconds = _TASK_SECONDS
            return TaskSizes(_values_in(least_seconds), _values_in(most_seconds), _TASK_CUTS)
        least_values, most_values = (_values_in(batches * batch_duration) for batches in _TASK_BATCHES)
        return TaskSizes(least_values, most_values, _BATCHED_TASK_CUTS)

    def record_name(self, item: WorkItem) -> str:
        request: ArrayRequest = item.payload()
        return request.record_name

    def maker(self, items: list[WorkItem], run_prefix: str) -> FeatureMaker:
        self._folder.save_settings(self._options.spec.settings)
        archives = RunArchives(self._folder.real_path, run_prefix)
        backends = self._backends if self._missing_only else None
        return FeatureMaker(self._options, archives, backends, os.getcwd())

    def rewrite(self, item: Item, results: list[tuple[Need, MadeArray | None]]) -> None:
        remaining = iter(results)  # in the order of ``_needs_of``
        for cut in list(cuts_to_extract(CutFields(item), self._mix_policy)):
            if cut.is_padding:
                self._size_padding(cut)
                continue
            need, array = next(remaining)
            padded = {}
            for field in cut.arrays_to_pad():
                _, padded_array = next(remaining)
                padded[field] = self._array_manifest(padded_array)
            if array:
                request = ArrayRequest(**need.description)
                self._set_marks(cut, request.clip())
                cut.set_features(self._features_manifest(request, array), padded)

    def _needs_of(self, cut: CutFields) -> Iterator[Need]:
        """Yields the need for a cut's features, and then one for each of its ``arrays_to_pad``. Padding has none."""
        may_keep = self._missing_only and cut.has_features
        if not (may_keep or cut.has_audio):
            raise SourceError("it has no recording to compute features from. Attach one, or filter the cut out")
        timing = cut.timing()
        if not (may_keep or self._keeps_padding(cut)):
            self._options.spec.kind(timing.sampling_rate)  # so that audio at a wrong rate stops the job at its start
        if cut.is_padding:
            return
        if not may_keep and any(marks.is_shar_segment(leaf.fields) for leaf in cut.leaves()):
            raise SourceError(marks.SHAR_SEGMENT_TEXT)
        arrays_to_pad = cut.arrays_to_pad()

        audio = cut.audio_and_features() if may_keep else cut.audio_only()
        name = pack_name(freshness_mark(cut.transforms) + str(cut.fields["id"])).decode()
        path = _first_audio_file(audio)  # which only orders the work
        key = self._features_key(audio, cut.has_several_channels, may_keep)
        description = {"record_name": name, "cut": audio, "timing": timing}
        yield Need(Address("audio", path, key), _values_in(timing.duration), description)

        for field in arrays_to_pad:
            audio = cut.audio_only(field)
            record_name = pack_name(f"{name} {field}").decode()
            description = {"record_name": record_name, "cut": audio, "timing": timing, "field": field}
            yield Need(Address("audio", path, _key_of([audio, field])), 1, description)

    def _features_key(self, audio: Item, has_several_channels: bool, may_keep: bool) -> str:
        """Returns the key of a cut's features.

        Several channels, and a repair, give other values than 0.2.0 stored under the key of the audio alone. So each
        adds to the key, and does not find those arrays.
        """
        additions = []
        if has_several_channels:
            additions.append(self._options.mono)
        if may_keep:
            additions.append("as it was stored")
        return _key_of([audio, *additions] if additions else audio)

    def _for_repair(self, request: ArrayRequest) -> ArrayRequest:
        """Returns the request with its refusal, if it has one, and finds the backend of its stored features."""
        assert self._refusals
        features = request.cut.get("features", {})
        storage_type = features.get("storage_type")
        if isinstance(storage_type, str) and storage_type not in NOTHING_STORED and storage_type not in self._backends:
            backend = self._finder.backend(storage_type)
            backend.check_registered()
            self._backends[storage_type] = backend
        return request._replace(refusal=self._refusals.for_cut(request.record_name, features))

    def _keeps_padding(self, cut: CutFields) -> bool:
        """Returns whether the cut is padding that has its size in frames already, which a repair leaves alone."""
        return self._missing_only and cut.is_padding and cut.fields.get("num_frames") is not None

    def _size_padding(self, padding: CutFields) -> None:
        """Gives a padding cut the frames and the width that the extractor would."""
        if not self._keeps_padding(padding):
            kind = self._options.spec.kind(padding.fields["sampling_rate"])
            frames = compute_num_frames(padding.fields["duration"], kind.frame_shift, kind.sampling_rate)
            padding.fields.update(num_frames=frames, num_features=kind.num_features, frame_shift=kind.frame_shift)

    def _set_marks(self, cut: CutFields, clip: Clip) -> None:
        """Notes in the cut what the fallback will need in order to compute the new features again."""
        if "features" in clip.cut:  # the new ones equal these, which are lost
            start, duration = whole_span = marks.whole_span(clip.cut)
            seconds_left_out = max(clip.timing.start - start, duration - clip.timing.duration)
            is_window = seconds_left_out * clip.timing.sampling_rate >= 1
            marks.set_mark(cut.fields, marks.TRIMMED, whole_span if is_window else None)
        else:
            marks.set_mark(cut.fields, marks.TRIMMED, None)
            marks.set_mark(cut.fields, marks.MIXED_DOWN, cut.has_several_channels and self._options.mono == "mix")

    def _array_manifest(self, array: MadeArray | None) -> Item:
        assert array  # only features can be unneeded
        return self._folder.storage_fields(array) | {"shape": list(self._folder.shape_of(array))}

    def _features_manifest(self, request: ArrayRequest, array: MadeArray) -> Item:
        start, duration, rate = request.timing
        kind = self._options.spec.kind(rate)
        return {
            "type": kind.type,
            "num_frames": checked_key(array.file, array.key).rows,
            "num_features": self._width(request, array),
            "frame_shift": kind.frame_shift,
            "sampling_rate": rate,
            "start": start,
            "duration": duration,
            **self._folder.storage_fields(array),
        }

    def _width(self, request: ArrayRequest, array: MadeArray) -> int:
        """Returns the width of the features.

        An extractor's ``feature_dim`` can be wrong, so it is read from the first record of such audio.
        """
        channels = set()
        for leaf in CutFields(request.cut).leaves():
            if isinstance(channel := leaf.fields.get("channel"), list):
                channels.update(channel)
        audio_format = request.timing.sampling_rate, len(channels)
        if audio_format not in self._widths:
            self._widths[audio_format] = self._folder.shape_of(array)[1]
        return self._widths[audio_format]


def _values_in(seconds: float) -> int:
    return round(seconds * VALUES_PER_SECOND)


def _key_of(data: object) -> str:
    """Returns a digest of plain data, in enough bits for any corpus."""
    return xxhash.xxh3_128_hexdigest(json.dumps(data, sort_keys=True, default=repr).encode())


def _first_audio_file(cut: Item) -> str:
    """Returns the path of a cut's first audio file, or "" if it has none. Raises ValueError for an impossible path."""
    files = [os.fsencode(source["source"]) for source in audio_sources(cut)]
    if any(b"\0" in file for file in files):
        raise ValueError("the path of its audio holds a NUL")
    return files[0].decode(errors="backslashreplace") if files else ""


def _not_a_cut(error: Exception) -> Problem:
    """Returns the problem of a line, given what reading its fields raised."""
    on_one_line = " ".join(str(error).split())
    cause = f"it has no field {error}" if isinstance(error, KeyError) else on_one_line[:_LONGEST_QUOTE]
    return Problem(Failure.NOT_A_CUT, f"{cause}. Mend the line, or name a manifest of cuts or recordings")
