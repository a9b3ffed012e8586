"""What an extraction does with a cut: it needs an array for the audio, and gives the cut a features manifest.

Journals and archives store each need's source and description, and the names of records. An earlier extraction resumes
only while all of those stay the same.
"""

import functools
import os
import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator

import torch
import xxhash
from lhotse.utils import compute_num_frames

from ...archive.format import pack_name
from ...archive.reader import checked_key
from ...backends.file_state import FileState, LookAt, look_at
from ...failures import Failure, Problem
from ...features.stored import freshness_mark
from ...jobs.arrays import MadeArray, Need
from ...jobs.job import Editor, JobError, SourceError
from ...manifests import marks
from ...manifests.items import Entry, Item, sorted_json
from ...manifests.reader import Packed
from ...manifests.references import Address, audio_sources
from .audio import slow_source
from .audio_state import audio_state
from .clips import ExtractionOptions
from .cuts import MALFORMED, CutFields, CutTiming, MixPolicy, cuts_to_extract
from .folder import JobFolder
from .inputs import as_cut
from .worker import ArrayRequest

#: The values that a second of audio counts for, since the runner sizes work in values. That is 80 for each 10 ms,
#: whatever the extractor gives.
VALUES_PER_SECOND = 8000
#: The files whose state is remembered, since neighbouring cuts share a file.
_FILES_REMEMBERED = 256
#: How many characters of an error about a malformed cut are quoted in a message.
_LONGEST_QUOTE = 300
#: The bytes up to which an extractor is sent along with each page. A larger one holds a model, whose own time dwarfs
#: the coordinator's.
_LARGEST_TO_TRAVEL = 1 << 20


class CutEditor(Editor):
    """The editor of an extraction. Under ``missing_only``, what a cut has stored is a part of its need."""

    def __init__(
        self, folder: JobFolder, options: ExtractionOptions, mix_policy: MixPolicy, missing_only: bool
    ) -> None:
        self._folder = folder
        self._options = options
        self._mix_policy = mix_policy
        self._missing_only = missing_only
        #: The coordinator's working directory, at which the manifest's relative paths start.
        self._start_folder = os.getcwd()
        #: In a dry run, a function that says which arrays no worker would have to make.
        self.leave_out: Callable[[ArrayRequest], bool] | None = None

    @functools.cached_property
    def _look_at(self) -> LookAt:
        return functools.lru_cache(_FILES_REMEMBERED)(look_at)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_look_at"}

    def __setstate__(self, state: dict[str, object]) -> None:
        torch.set_num_threads(1)  # it may run the extractor on a worker, where more can hang after a fork
        vars(self).update(state)

    def can_travel(self) -> bool:
        try:
            return len(pickle.dumps(self._options.spec)) <= _LARGEST_TO_TRAVEL
        except JobError:  # threads can still use such an extractor
            return False

    def entry(self, packed: Packed, position: int) -> Entry:
        return as_cut(super().entry(packed, position), position)

    def needs(self, item: Item) -> Iterable[Need | Problem]:
        try:
            needs = list(self._needs_in(item))
        except SourceError as error:
            return [Problem(Failure.UNREADABLE, str(error))]
        except MALFORMED as error:
            return [_not_a_cut(error)]
        if self.leave_out:
            return [need for need in needs if not self.leave_out(ArrayRequest(**need.description))]
        return needs

    def inspect(self, need: Need) -> tuple[FileState, object]:
        request = ArrayRequest(**need.description)
        if request.field:
            return FileState(), request  # with no stamp, it is always made again
        return audio_state(request.cut, self._start_folder, self._look_at, request.may_keep), request

    @abstractmethod
    def _needs_in(self, item: Item) -> Iterator[Need]:
        """Yields a cut's needs, each described by the fields of an ``ArrayRequest``. It may raise SourceError."""


class FeaturesEditor(CutEditor):
    """The editor that gives cuts their features."""

    @functools.cached_property
    def _widths(self) -> dict[tuple[int, int], int]:
        """The width of the features, by the audio's sampling rate and number of channels."""
        return {}

    def rewrite(self, item: Item, arrays: list[MadeArray | None]) -> None:
        remaining = iter(arrays)  # in the order of ``_needs_of``
        for cut in list(cuts_to_extract(CutFields(item), self._mix_policy)):
            if cut.is_padding:
                self._size_padding(cut, CutFields(item))
                continue
            array = next(remaining)
            padded = {field: self._array_manifest(next(remaining)) for field in cut.arrays_to_pad()}
            if array:
                timing = cut.timing()
                self._set_marks(cut, timing)
                cut.set_features(self._features_manifest(cut, timing, array), padded)

    def _needs_in(self, item: Item) -> Iterator[Need]:
        for cut in cuts_to_extract(CutFields(item), self._mix_policy):
            yield from self._needs_of(cut)

    def _needs_of(self, cut: CutFields) -> Iterator[Need]:
        """Yields the need for a cut's features, and then one for each of its ``arrays_to_pad``. Padding has none."""
        may_keep = self._may_keep(cut)
        if not (may_keep or cut.has_audio):
            raise SourceError("it has no recording to compute features from. Attach one, or filter the cut out")
        timing = cut.timing()
        if not (may_keep or self._keeps_padding(cut)):
            self._options.spec.frame_shift(timing.sampling_rate)  # so that a wrong rate stops the job at its start
        if cut.is_padding:
            return
        if not may_keep and any(marks.is_shar_segment(leaf.fields) for leaf in cut.leaves()):
            raise SourceError(marks.SHAR_SEGMENT_TEXT)
        arrays_to_pad = cut.arrays_to_pad()

        audio = cut.audio_and_features() if may_keep else cut.audio_only()
        name = pack_name(freshness_mark(cut.transforms) + str(cut.fields["id"])).decode()
        identity = self._features_identity(audio, cut.has_several_channels, may_keep)
        need = audio_need(identity, {"record_name": name, "cut": audio, "timing": timing})
        yield need

        for field in arrays_to_pad:
            audio = cut.audio_only(field)
            record_name = pack_name(f"{name} {field}").decode()
            description = {"record_name": record_name, "cut": audio, "timing": timing, "field": field}
            yield Need(need.source._replace(key=_key_of([audio, field])), 1, description)

    def _features_identity(self, audio: Item, has_several_channels: bool, may_keep: bool) -> object:
        """Returns the data whose digest is the key of a cut's features.

        Several channels, and a repair, give other values than 0.2.0 stored under the key of the audio alone. So each
        adds to the key, and does not find those arrays.
        """
        additions = []
        if has_several_channels:
            additions.append(self._options.mono)
        if may_keep:
            additions.append("as it was stored")
        return [audio, *additions] if additions else audio

    def _may_keep(self, cut: CutFields) -> bool:
        return self._missing_only and cut.has_features

    def _keeps_padding(self, cut: CutFields) -> bool:
        """Returns whether the cut is padding that has its size in frames already, which a repair leaves alone."""
        return self._missing_only and cut.is_padding and cut.fields.get("num_frames") is not None

    def _size_padding(self, padding: CutFields, whole: CutFields) -> None:
        """Gives a padding cut the frames and the width that the extractor would. ``whole`` is it, or its mix."""
        if not self._keeps_padding(padding):
            kind = self._options.spec.kind(
                padding.timing().sampling_rate, 1 if self._options.mono else whole.channel_count
            )
            frames = compute_num_frames(padding.fields["duration"], kind.frame_shift, kind.sampling_rate)
            padding.fields.update(num_frames=frames, num_features=kind.num_features, frame_shift=kind.frame_shift)

    def _set_marks(self, cut: CutFields, timing: CutTiming) -> None:
        """Notes in the cut what the fallback will need in order to compute the new features again."""
        clip = ArrayRequest("", cut.audio_and_features(), timing).clip() if self._may_keep(cut) else None
        if clip and "features" in clip.cut:  # the new ones equal these, which are lost
            start, duration = whole_span = marks.whole_span(clip.cut)
            seconds_left_out = max(timing.start - start, duration - timing.duration)
            is_window = seconds_left_out * timing.sampling_rate >= 1
            marks.set_mark(cut.fields, marks.TRIMMED, whole_span if is_window else None)
        else:
            marks.set_mark(cut.fields, marks.TRIMMED, None)
            marks.set_mark(cut.fields, marks.MIXED_DOWN, cut.has_several_channels and self._options.mono == "mix")

    def _array_manifest(self, array: MadeArray | None) -> Item:
        assert array  # only features can be unneeded
        return self._folder.storage_fields(array) | {"shape": list(self._folder.shape_of(array))}

    def _features_manifest(self, cut: CutFields, timing: CutTiming, array: MadeArray) -> Item:
        start, duration, rate = timing
        spec = self._options.spec
        return {
            "type": spec.extractor(rate).name,
            "num_frames": checked_key(array.file, array.key).rows,
            "num_features": self._width(cut, rate, array),
            "frame_shift": spec.frame_shift(rate),
            "sampling_rate": rate,
            "start": start,
            "duration": duration,
            **self._folder.storage_fields(array),
        }

    def _width(self, cut: CutFields, rate: int, array: MadeArray) -> int:
        """Returns the width of the features.

        An extractor's ``feature_dim`` can be wrong, so it is read from the first record of such audio.
        """
        audio_format = rate, cut.channel_count
        if audio_format not in self._widths:
            self._widths[audio_format] = self._folder.shape_of(array)[1]
        return self._widths[audio_format]


def audio_need(identity: object, description: Item) -> Need:
    """Returns the need for an array from the audio in ``description``. Needs with one ``identity`` share an array."""
    audio, timing = description["cut"], description["timing"]
    source = Address("audio", _first_audio_file(audio), _key_of(identity))  # the file only orders the work
    return Need(source, values_in(timing.duration), description, stream=slow_source(audio), place=_place_of(timing))


def values_in(seconds: float) -> int:
    return round(seconds * VALUES_PER_SECOND)


def _place_of(timing: CutTiming) -> int:
    """Returns a cut's start in milliseconds, held within what the work list can store."""
    return round(min(max(timing.start, 0) * 1000, 1 << 62))


def _key_of(data: object) -> str:
    """Returns a digest of plain data, in enough bits for any corpus."""
    return xxhash.xxh3_128_hexdigest(sorted_json(data).encode())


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
