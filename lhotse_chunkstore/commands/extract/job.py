"""One extraction's share of a storage folder, in which others may be writing at the same time.

Extraction as a job: it needs an array for the audio of each cut, and gives the cut a features manifest.

Tells whether a cut's audio is there, and whether it has changed since an earlier run.
"""

import functools
import json
import os
import re
import shlex
from collections.abc import Iterator

import xxhash
from lhotse.utils import compute_num_frames

from ...archive.contents import record_at
from ...archive.format import pack_name
from ...archive.names import settings_file_name
from ...archive.reader import checked_key
from ...backends.base import Backend
from ...backends.file_state import FileState, file_on_disk, look_at
from ...backends.table import Finder
from ...failures import Failure, Problem
from ...features.saved_settings import read_settings
from ...features.settings import ExtractorSettings
from ...features.stored import NOTHING_STORED, freshness_mark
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
from .clips import Clip, ExtractionOptions
from .cuts import MALFORMED, CutFields, MixPolicy, cuts_to_extract
from .inputs import InputCuts
from .repair import Refusals
from .worker import FeatureMaker, Request

#: At 4 bytes per character, an archive's whole name stays within 255.
_LONGEST_STEM = 48


class JobFolder:
    """``path`` goes into the output as it is spelt, so that a relative path stays relative."""

    def __init__(self, path: str, output: str) -> None:
        self.path = path
        self.real_path = locate(path).canonical()
        self.output = output
        self._saved = False
        stem = re.sub(r"[^\w.+-]|^[.-]", "_", without_ending(os.path.basename(output)))[:_LONGEST_STEM]
        # Outputs in two folders can have one name. The way from here to there survives a move of the whole tree.
        way = os.path.relpath(os.path.realpath(output), self.real_path)
        self._name = f"{stem}-{xxhash.xxh3_64_hexdigest(os.fsencode(way))[:8]}"

    def file_names(self, settings: ExtractorSettings) -> FileNames:
        return FileNames(f".{self._name}.sqlite", f".{self._name}.lock", f"{self._name}-{settings.id}-")

    def save_settings(self, settings: ExtractorSettings) -> None:
        """Jobs with the same extractor share the file, and write the same bytes."""
        path = os.path.join(self.real_path, settings_file_name(settings.id))
        if not self._saved and read_settings(settings.id, path) is None:
            with replacing(path) as write:
                write(settings.to_yaml())
        self._saved = True


#: The runner sizes work in values. Audio is counted as 80 of them for each 10 ms, whatever the extractor gives.
VALUES_PER_SECOND = 8000
#: The seconds of audio in a task, and its most cuts. The largest take a few seconds with ``Fbank``.
_TASK_SECONDS = 30, 3600
_TASK_CUTS = 512
#: The same, in batches. Loading cannot run ahead past the end of a task, so these tasks are longer.
_TASK_BATCHES = 4, 32
_BATCHED_TASK_CUTS = 8192


class Extraction(Job):
    """A repair has ``refusals``. A target's stored features then go to the worker too, which keeps them if it can."""

    values_per_hour = 3600 * VALUES_PER_SECOND

    def __init__(
        self, cuts: InputCuts, folder: JobFolder, method: ExtractionOptions, mixes: MixPolicy, refusals: Refusals | None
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
        self.files = folder.file_names(method.recipe.settings)
        # A batch's length moves no value by more than its cuts' order does, so it can be lowered between runs.
        text = json.dumps([method.recipe.settings.text, *method.precision, method.batch_duration is not None])
        self.settings = JobSettings("extract", text)
        self._cuts = cuts
        self._folder = folder
        self._method = method
        self._mixes = mixes
        self._missing_only = missing_only
        self._refusals = refusals
        self._finder = Finder()
        #: The backend for each storage type that a repair has met. A worker may not have a user's reader registered.
        self._backends: dict[str, Backend] = {}
        self._stamps = AudioStamps()
        #: By sampling rate and number of channels.
        self._widths: dict[tuple[int, int], int] = {}

    def read(self, manifests: ManifestPair) -> Iterator[Entry]:
        return iter(self._cuts)

    def input_name(self, manifests: ManifestPair) -> str:
        return self._cuts.identity

    def needs(self, item: Item) -> list[Need | Problem]:
        try:
            return [need for target in cuts_to_extract(CutFields(item), self._mixes) for need in self._needs_of(target)]
        except SourceError as error:
            return [Problem(Failure.UNREADABLE, str(error))]
        except MALFORMED as error:
            cause = f"it has no field {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
            return [Problem(Failure.NOT_A_CUT, f"{cause}. Mend the line, or name a manifest of cuts or recordings")]

    def inspect(self, need: Need, line: ManifestLine) -> tuple[FileState, object]:
        request = Request(**need.description)
        if request.field:
            return FileState(), request  # with no stamp, it is always made again
        if self._missing_only:
            request = self._for_repair(request)
        return self._stamps.of(request.cut), request

    def task_sizes(self) -> TaskSizes:
        batch_duration = self._method.batch_duration
        if batch_duration is None:
            (least, most), cuts = _TASK_SECONDS, _TASK_CUTS
            return TaskSizes(round(least * VALUES_PER_SECOND), round(most * VALUES_PER_SECOND), cuts)
        least_values, most_values = (round(count * batch_duration * VALUES_PER_SECOND) for count in _TASK_BATCHES)
        return TaskSizes(least_values, most_values, _BATCHED_TASK_CUTS)

    def record_name(self, item: WorkItem) -> str:
        request: Request = item.payload()
        return request.record_name

    def maker(self, items: list[WorkItem], run_prefix: str) -> FeatureMaker:
        self._folder.save_settings(self._method.recipe.settings)
        archives = RunArchives(self._folder.real_path, run_prefix)
        return FeatureMaker(self._method, archives, self._backends if self._missing_only else None, os.getcwd())

    def rewrite(self, item: Item, results: list[tuple[Need, MadeArray | None]]) -> None:
        each_result = iter(results)
        for target in list(cuts_to_extract(CutFields(item), self._mixes)):
            if target.is_padding:
                self._size_padding(target)
                continue
            need, stored = next(each_result)
            padded = {name: self._padded_array(next(each_result)[1]) for name in target.arrays_to_pad()}
            if stored:
                request = Request(**need.description)
                self._mark(target, request.clip())
                target.set_features(self._features(request, stored), padded)

    def _mark(self, target: CutFields, clip: Clip) -> None:
        """Notes what the fallback will need in order to compute the new features again."""
        if "features" in clip.cut:  # they equal the lost ones
            start, duration = span = marks.whole_span(clip.cut)
            is_window = max(clip.timing.start - start, duration - clip.timing.duration) * clip.timing.sampling_rate >= 1
            marks.set_mark(target.fields, marks.TRIMMED, span if is_window else None)
        else:
            marks.set_mark(target.fields, marks.TRIMMED, None)
            marks.set_mark(target.fields, marks.MIXED_DOWN, target.has_several_channels and self._method.mono == "mix")

    def _for_repair(self, request: Request) -> Request:
        """Returns the request with its refusal, if it has one, and finds the backend of its stored features."""
        assert self._refusals
        features = request.cut.get("features", {})
        storage_type = features.get("storage_type")
        if isinstance(storage_type, str) and storage_type not in (*NOTHING_STORED, *self._backends):
            backend = self._finder.backend(storage_type)
            backend.require_reader()
            self._backends[storage_type] = backend
        return request._replace(refusal=self._refusals.for_cut(request.record_name, features))

    def _needs_of(self, target: CutFields) -> Iterator[Need]:
        may_keep = self._missing_only and target.has_features
        if not (may_keep or target.has_audio):
            raise SourceError("it has no recording to compute features from. Attach one, or filter the cut out")
        timing = target.timing()
        if not (may_keep or self._keeps_padding(target)):
            self._method.recipe.kind(timing.sampling_rate)  # so that audio at a wrong rate stops the job at its start
        if target.is_padding:
            return
        if not may_keep and any(marks.is_shar_segment(leaf.fields) for leaf in target.leaves()):
            raise SourceError(marks.SHAR_SEGMENT_TEXT)
        arrays_to_pad = target.arrays_to_pad()
        cut = target.stored() if may_keep else target.audio()
        name = pack_name(freshness_mark(target.transforms) + str(target.fields["id"])).decode()
        # The first file only orders the work. The key names the audio, in enough bits for any corpus.
        files = [os.fsencode(source["source"]) for source in audio_sources(cut)]
        if any(b"\0" in file for file in files):
            raise ValueError("the path of its audio holds a NUL")
        path = files[0].decode(errors="backslashreplace") if files else ""
        # These two make other values of the same cut than 0.2.0 did, and so must not find its arrays.
        options = [self._method.mono] if target.has_several_channels else []
        options += ["as it was stored"] if may_keep else []
        values = round(timing.duration * VALUES_PER_SECOND)
        description = {"record_name": name, "cut": cut, "timing": timing}
        yield Need(Address("audio", path, _key_of([cut, *options] if options else cut)), values, description)
        for field in arrays_to_pad:
            cut, record_name = target.audio(field), pack_name(f"{name} {field}").decode()
            description = {"record_name": record_name, "cut": cut, "timing": timing, "field": field}
            yield Need(Address("audio", path, _key_of([cut, field])), 1, description)

    def _padded_array(self, stored: MadeArray | None) -> Item:
        assert stored  # only features can be unneeded
        shape = record_at(os.path.join(self._folder.real_path, stored.file), stored.key).shape
        return self._storage_fields(stored) | {"shape": list(shape)}

    def _storage_fields(self, stored: MadeArray) -> Item:
        address = stored.storage_type, os.path.join(self._folder.path, stored.file), stored.key
        return dict(zip(STORAGE_FIELDS, address, strict=True))

    def _keeps_padding(self, target: CutFields) -> bool:
        return self._missing_only and target.is_padding and target.fields.get("num_frames") is not None

    def _size_padding(self, padding: CutFields) -> None:
        if not self._keeps_padding(padding):
            kind = self._method.recipe.kind(padding.fields["sampling_rate"])
            frames = compute_num_frames(padding.fields["duration"], kind.frame_shift, kind.sampling_rate)
            padding.fields.update(num_frames=frames, num_features=kind.num_features, frame_shift=kind.frame_shift)

    def _features(self, request: Request, stored: MadeArray) -> Item:
        start, duration, rate = request.timing
        kind = self._method.recipe.kind(rate)
        return {
            "type": kind.type,
            "num_frames": checked_key(stored.file, stored.key).rows,
            "num_features": self._width(request, stored),
            "frame_shift": kind.frame_shift,
            "sampling_rate": rate,
            "start": start,
            "duration": duration,
            **self._storage_fields(stored),
        }

    def _width(self, request: Request, stored: MadeArray) -> int:
        """From the first record of its sort, since an extractor's ``feature_dim`` can be wrong."""
        channels = (leaf.fields.get("channel") for leaf in CutFields(request.cut).leaves())
        sort = request.timing.sampling_rate, len({one for each in channels if isinstance(each, list) for one in each})
        if sort not in self._widths:
            self._widths[sort] = record_at(os.path.join(self._folder.real_path, stored.file), stored.key).shape[1]
        return self._widths[sort]


def _key_of(data: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(data, sort_keys=True, default=repr).encode())


_REMEDY = "Restore the audio, or mend its path: a relative one starts at the working directory"
#: Programs whose output depends only on their arguments, and on the files among those.
_DECODERS = ("cat", "ffmpeg", "flac", "gunzip", "mpg123", "opusdec", "sox", "sph2pipe", "zcat")
#: What can lead a decoder to files that its command does not spell out: the shell's syntax, URLs and playlists.
_INDIRECTION = re.compile(r"[$`*?\[{~;&<(\n]|://|concat|\.(m3u8?|pls)\b")


class AudioStamps:
    def __init__(self) -> None:
        self._look_at = functools.lru_cache(256)(look_at)  # neighbouring cuts share a file

    def of(self, cut: Item) -> FileState:
        """Changes cannot be seen behind a URL, nor behind a command unless it only decodes the files that it names."""
        files, unseen = [], False
        for source in audio_sources(cut, ("file", "command", "url")):
            if source["type"] == "file":
                files.append(file_on_disk(source["source"]))
            elif source["type"] == "command":
                named, is_all = _files_named_in(str(source["source"]))
                files += named
                unseen |= not is_all
            else:
                unseen = True
        stamps = []
        for state in map(self._look_at, files):
            if state.problem and "features" not in cut:  # intact features need no audio
                cause = state.problem.text.rpartition(". ")[0]
                return FileState(problem=state.problem._replace(text=f"{cause}. {_REMEDY}"))
            stamps.append(state.stamp)
        return FileState(stamp=xxhash.xxh3_64_hexdigest(repr(stamps).encode()), may_change_unseen=unseen)


def _files_named_in(command: str) -> tuple[list[str], bool]:
    """Returns the files, and whether the command reads nothing else.

    Its programs are not among them, since each host has its own copy. Nor is ``/dev/stdout``, which may lead to a log.
    """
    files: list[str] = []
    only_decodes = not _INDIRECTION.search(command)
    try:
        for stage in filter(str.strip, command.split("|")):
            program, *words = shlex.split(stage)
            only_decodes &= os.path.basename(program) in _DECODERS
            files += [word for word in words if not word.startswith("/dev/") and os.path.isfile(word)]
    except ValueError:  # a quote is open at a "|", or the shell will say what is wrong
        return files, False
    return files, only_decodes and bool(files)
