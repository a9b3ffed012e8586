"""Clips of audio, and the computing of their arrays: one at a time, or in batches that are loaded ahead.

Here *features* are whatever the extractor gives, which for a custom field can have any shape.
"""

import contextlib
import inspect
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse import FeatureExtractor
from lhotse.utils import compute_num_frames, compute_num_samples

from ...codec.layout import DTYPES, Array
from ...errors import forget_traceback
from ...failures import raise_unless_about_the_data
from ...features.comparison import Comparison, compare, edge_frames, model_rounding
from ...features.computation import Audio, CannotRecompute, as_array, compute_features
from ...features.lhotse_types import Extractor
from ...features.precision import Precision
from ...features.types import describe_impossible
from ...jobs.job import JobError, SourceError
from ...manifests import marks
from ...manifests.items import Item
from ...manifests.references import audio_sources
from ...plugin.lhotse_audio import is_about_length, mirrored_samples
from ...plugin.lhotse_internals import copy_frames
from ...plurals import counted
from .audio import load
from .audio.sources import TaskSources
from .cuts import CutTiming
from .extractor import ExtractorSpec, missing_package, quote
from .field_shape import FieldShape

#: The batches that are being loaded while one is computed.
_BATCHES_AHEAD = 2
#: The most threads that load audio. Decoding releases the GIL, but past this many the Python around it is the limit.
_MOST_LOADERS = 8


class Computed(NamedTuple):
    """The features of one clip."""

    values: Array
    #: Whether Lhotse made up samples that the clip's audio lacks.
    is_padded: bool = False
    #: The axis of time, or None if there is none.
    time_axis: int | None = 0

    def as_frames(self, values: Array) -> Array:
        """Returns an array of this one's shape as a matrix of frames. Without time, all of it is one frame."""
        if self.time_axis is None:
            return values.reshape(1, -1)
        return np.moveaxis(values, self.time_axis, 0).reshape(values.shape[self.time_axis], -1)


#: The result for one clip. An error is a value here, so that the clips after it are still served.
FeaturesOrError = Computed | SourceError


class ExtractionOptions(NamedTuple):
    """The options by which every array of an extraction is made."""

    spec: ExtractorSpec
    precision: Precision
    #: The most seconds of audio in a batch, or None to compute one cut at a time.
    batch_duration: float | None
    #: What to do with a cut's channels: "first", "mix", or None to give them all to the extractor.
    mono: str | None
    #: The custom field that the arrays are for, or None if they are the cuts' features.
    field: str | None


class Clip(NamedTuple):
    """The audio of one cut or track."""

    #: The cut as ``CutFields.audio_only`` gives it. If it has features, they are lost, and the new must equal them.
    cut: Item
    timing: CutTiming


def compute(options: ExtractionOptions, clips: Sequence[Clip]) -> Generator[FeaturesOrError, None, None]:
    """Yields each clip's features, or the error that says why it has none, in the order of the clips."""
    with contextlib.closing(TaskSources(clip.cut for clip in clips)) as sources:
        if options.batch_duration is not None:
            yield from _compute_in_batches(options, _batches_of(clips, options.batch_duration), sources)
            return
        for clip in clips:
            loaded = _load(clip, options.mono, sources)
            yield loaded if isinstance(loaded, SourceError) else _extract(options, [loaded], in_batch=False)[0]


def compare_again(
    options: ExtractionOptions, clip: Clip, stored: Array, storage_error: float, edges: bool
) -> Comparison:
    """Compares a stored array with what the clip gives now. Raises SourceError if it gives nothing.

    With ``edges``, the frames at its ends count too. A batch's other cuts can change those.
    """

    def compute_now() -> Computed:
        (result,) = compute(options, [clip])
        if isinstance(result, SourceError):
            raise result
        return result

    first = compute_now()
    if first.values.shape != stored.shape:
        return Comparison(1, f"it gives shape {first.values.shape} for {stored.shape}")
    frames = first.as_frames(stored)
    if options.field:
        storage_error += model_rounding(frames)
    # A comparison may ask twice, and the second one takes what was computed for the first.
    results = itertools.chain([first], (compute_now() for _ in itertools.count()))
    for_inside, for_edges = itertools.tee(first.as_frames(each.values) for each in results)
    inside = compare(frames, lambda: next(for_inside), storage_error)
    if inside.difference or not edges:
        return inside
    at_the_edges = compare(edge_frames(frames), lambda: edge_frames(next(for_edges)), storage_error)
    return inside._replace(difference=at_the_edges.difference)


class _LoadedClip(NamedTuple):
    """A clip with its samples."""

    clip: Clip
    audio: Audio
    is_padded: bool

    @property
    def can_join_a_batch(self) -> bool:
        """Whether ``extract_batch`` can take it.

        Lhotse's takes only one channel of each cut, and a window is cut from longer audio.
        """
        return len(self.audio.samples) == 1 and self.audio.first_frame is None


def _compute_in_batches(
    options: ExtractionOptions, batches: Iterable[list[Clip]], sources: TaskSources
) -> Iterator[FeaturesOrError]:
    """Yields the result for each clip of the batches, while threads load those that come next."""
    threads = ThreadPoolExecutor(min(_MOST_LOADERS, os.cpu_count() or 1), thread_name_prefix="chunkstore-audio")
    try:
        queue: deque[list[Future[_LoadedClip | SourceError]]] = deque()
        for batch in batches:
            queue.append([threads.submit(_load, clip, options.mono, sources) for clip in batch])
            if len(queue) > _BATCHES_AHEAD:
                yield from _finish_batch(options, queue.popleft())
        while queue:
            yield from _finish_batch(options, queue.popleft())
    finally:
        threads.shutdown(cancel_futures=True)


def _batches_of(clips: Iterable[Clip], most_seconds: float) -> Iterator[list[Clip]]:
    """Yields batches of consecutive clips of one sampling rate.

    Padding counts towards ``most_seconds``, since it takes a GPU's memory as audio does.
    """
    batch: list[Clip] = []
    longest = 0.0
    for clip in clips:
        longest = max(longest, clip.timing.duration)
        same_rate = bool(batch) and clip.timing.sampling_rate == batch[0].timing.sampling_rate
        if batch and (not same_rate or longest * (len(batch) + 1) > most_seconds):
            yield batch
            batch, longest = [], clip.timing.duration
        batch.append(clip)
    if batch:
        yield batch


def _finish_batch(
    options: ExtractionOptions, loads: list[Future[_LoadedClip | SourceError]]
) -> Iterator[FeaturesOrError]:
    """Waits for a batch's audio, and yields the result for each of its clips."""
    batch = [load.result() for load in loads]
    joined = [each for each in batch if isinstance(each, _LoadedClip) and each.can_join_a_batch]
    results = iter(_extract(options, joined, in_batch=True) if joined else [])
    for each in batch:
        if isinstance(each, SourceError):
            yield each
        else:
            yield next(results) if each.can_join_a_batch else _extract(options, [each], in_batch=False)[0]


def _load(clip: Clip, mono: str | None, sources: TaskSources) -> _LoadedClip | SourceError:
    """Returns a clip with the samples that the extractor is to get, or the error that says why there are none."""
    if marks.has_mark(clip.cut, marks.SHAR_SEGMENT):
        return SourceError(marks.SHAR_SEGMENT_TEXT)
    try:
        audio, is_padded = load(clip.cut, sources)
    except SourceError as error:
        forget_traceback(error)
        return error
    except JobError:
        raise
    except CannotRecompute as error:
        return SourceError(f"its features are lost, and cannot be computed again: {error}")
    except Exception as error:  # every audio library has exceptions of its own
        raise_unless_about_the_data(error)
        if is_about_length(error):
            return _error_for(clip, "its transforms or tracks give another length than it declares. Mend the cut")
        return _error_for(clip, f"cannot load the audio: {quote(error)}. Restore the file, or mend the cut")
    samples = audio.samples
    expected = compute_num_samples(clip.timing.duration, clip.timing.sampling_rate)
    if audio.first_frame is None and samples.shape[-1] != expected:
        found = counted(samples.shape[-1], "sample[s]")
        return _error_for(clip, f"the audio has {found} instead of {expected:,}. Mend the cut")
    follows_its_mark = mono == "mix" and "features" in clip.cut  # as lost features do
    if len(samples) > 1 and mono and not follows_its_mark:
        samples = samples[:1] if mono == "first" else samples.mean(axis=0, keepdims=True)
    return _LoadedClip(clip, Audio(samples, clip.timing.sampling_rate, audio.first_frame), is_padded)


def _extract(options: ExtractionOptions, batch: list[_LoadedClip], in_batch: bool) -> list[FeaturesOrError]:
    """Returns the result for each clip. Unless it is ``in_batch``, there is only one."""
    spec, rate = options.spec, batch[0].clip.timing.sampling_rate
    try:
        shape = spec.field_shape(rate, len(batch[0].audio.samples)) if options.field else None
        frame_shift = shape.frame_shift if shape else spec.frame_shift(rate)
    except SourceError as error:
        return [error] * len(batch)
    runner = _Runner(spec.on_device(rate), frame_shift, shape)
    try:
        with torch.no_grad():
            arrays = runner.together(batch) if in_batch else [runner.alone(batch[0])]
        return [runner.checked(each, values, spec.type_name) for each, values in zip(batch, arrays, strict=True)]
    except SourceError as error:
        return [error]
    except MemoryError:
        raise
    except torch.cuda.OutOfMemoryError as error:
        raise JobError("The GPU is out of memory. Lower --batch-duration or --jobs, or shorten the cuts.") from error
    except ImportError as error:
        raise missing_package(runner.extractor, error) from error
    except Exception as error:  # an extractor can raise anything
        cause = quote(error)
    if len(batch) > 1:  # find the cut that is at fault
        return [result for each in batch for result in _extract(options, [each], in_batch)]
    seconds = batch[0].clip.timing.duration
    return [_error_for(batch[0].clip, f"the extractor failed on these {seconds:g} s: {cause}. Check the cut's length")]


class _Runner(NamedTuple):
    """An extractor, with what it has to give for audio of one format."""

    extractor: Extractor
    frame_shift: float
    #: The shape of a custom field. With none, it has to give a matrix with Lhotse's count of frames.
    field_shape: FieldShape | None

    def together(self, batch: list[_LoadedClip]) -> list[Array]:
        """Returns the features of clips of one channel. With Lhotse's Kaldi-style extractors, each is as if alone."""
        rate = batch[0].clip.timing.sampling_rate
        mirrored = mirrored_samples(self.extractor)
        if not mirrored:
            return self._without_padding(batch, self._extract_batch([each.audio.samples for each in batch], rate))
        long_enough = [each.audio.samples for each in batch if each.audio.samples.size >= mirrored]
        padded = [np.hstack([samples, samples[:, ::-1][:, : int(mirrored)]]) for samples in long_enough]
        results = iter(self._extract_batch(padded, rate) if padded else [])
        arrays = []
        for each in batch:
            if each.audio.samples.size >= mirrored:
                arrays.append(next(results)[: self._frames_of(each.clip)])
            else:
                arrays.append(self.alone(each))
        return arrays

    def alone(self, loaded: _LoadedClip) -> Array:
        """Returns the features of one clip. Raises SourceError if the extractor drops channels that differ."""
        clip, audio, _ = loaded
        values = self._extract(clip, audio)
        has_other_channels = len(audio.samples) > 1 and (audio.samples != audio.samples[0]).any()
        is_usable = values.size and (self.field_shape or values.ndim == 2)
        if has_other_channels and is_usable and "features" not in clip.cut:  # lost ones were made in this way too
            self._refuse_dropped_channels(loaded, values)
        if audio.first_frame is None:
            return values
        window = np.empty((self._frames_of(clip), *values.shape[1:]), values.dtype)
        return window if copy_frames(values, window) else values  # as Lhotse mended the lost one when it loaded it

    def checked(self, loaded: _LoadedClip, values: Array, type_name: str) -> FeaturesOrError:
        """Returns the values, or an error if they are impossible or have the wrong shape."""
        clip, shape = loaded.clip, self.field_shape
        if values.dtype.str not in DTYPES:
            return _error_for(clip, f"the extractor gave dtype {values.dtype}. Have it return one array of numbers")
        if fault := shape.fault_of(values.shape, clip.timing.duration) if shape else self._fault_of(clip, values):
            return _error_for(clip, fault)
        if impossible := describe_impossible(values, type_name):
            return _error_for(clip, f"it is bad audio: it gives {impossible}. Mend the file")
        return self._computed(values)._replace(is_padded=loaded.is_padded)

    def _computed(self, values: Array) -> Computed:
        return Computed(values, time_axis=self.field_shape.time_axis if self.field_shape else 0)

    def _frames_of(self, clip: Clip) -> int:
        return int(compute_num_frames(clip.timing.duration, self.frame_shift, clip.timing.sampling_rate))

    def _extract(self, clip: Clip, audio: Audio) -> Array:
        if self.field_shape:
            return as_array(self.extractor.extract(audio.samples, audio.sampling_rate))
        return compute_features(self.extractor, audio, self._frames_of(clip))

    def _extract_batch(self, samples: list[Array], rate: int) -> list[Array]:
        """Calls ``extract_batch`` with tensors, since Lhotse cannot give NumPy arrays back from a GPU."""
        method = self.extractor.extract_batch
        if getattr(method, "__func__", None) is FeatureExtractor.extract_batch:  # a loop, which fails on tensors
            return [as_array(self.extractor.extract(each, rate)) for each in samples]
        results = _call_extract_batch(method, [torch.from_numpy(each) for each in samples], rate)
        axes = len(self.field_shape.example) if self.field_shape else 2
        if getattr(results, "ndim", None) == axes and len(samples) == 1:
            results = [results]
        return list(map(as_array, results))

    def _without_padding(self, batch: list[_LoadedClip], arrays: list[Array]) -> list[Array]:
        """Returns a batch's results. If they may all be padded to the longest, the shorter clips are computed alone."""
        if self.field_shape is None or self.field_shape.time_axis is None or len({each.shape for each in arrays}) > 1:
            return arrays
        longest = max(each.audio.samples.size for each in batch)
        pairs = zip(batch, arrays, strict=True)
        return [array if each.audio.samples.size == longest else self.alone(each) for each, array in pairs]

    def _refuse_dropped_channels(self, loaded: _LoadedClip, values: Array) -> None:
        """Raises SourceError if the first channel alone gives the ``values`` that all of them gave."""
        clip, audio, _ = loaded
        first_channel = audio._replace(samples=audio.samples[:1])
        as_frames = self._computed(values).as_frames
        is_dropping = False
        with contextlib.suppress(Exception):  # an extractor that fails on a single channel needs them all
            is_dropping = not compare(
                as_frames(values), lambda: as_frames(self._extract(clip, first_channel)), 0
            ).difference
        if is_dropping:
            text = f"its {len(audio.samples)} channels differ, and the extractor would take only the first"
            raise _error_for(clip, f"{text}. Give --mono first or --mono mix, or make a cut of each channel")

    def _fault_of(self, clip: Clip, values: Array) -> str | None:
        """Returns what is wrong with the shape of a cut's features. Lhotse too refuses those that it cannot slice."""
        duration, frames = clip.timing.duration, self._frames_of(clip)
        if not frames:
            return f"{duration:g} s is too short for one frame. Filter such cuts out"
        if values.ndim != 2 or len(values) != frames or not values.size:
            return (
                f"the extractor gave shape {values.shape}, and {duration:g} s need a matrix of "
                f"{counted(frames, 'frame[s]')}. Use one channel or --mono, and an extractor that keeps Lhotse's "
                "frame count (snip_edges=False), or give --field"
            )
        return None


def _call_extract_batch(method: Callable[..., Any], cuts: list[torch.Tensor], rate: int) -> Any:
    """Calls it as Lhotse does by default, with ``lengths=None``, or else as with ``collate=True``, with real ones."""
    if "lengths" not in inspect.signature(method).parameters:
        return method(cuts, rate)
    with contextlib.suppress(TypeError, AttributeError, AssertionError):
        return method(cuts, rate, lengths=None)
    padded = torch.nn.utils.rnn.pad_sequence([each[0] for each in cuts], batch_first=True)
    return method(padded, rate, lengths=torch.tensor([each.shape[1] for each in cuts], dtype=torch.int32))


def _error_for(clip: Clip, text: str) -> SourceError:
    """Returns an error that starts with the names of the clip's audio sources."""
    files = dict.fromkeys(str(source["source"]) for source in audio_sources(clip.cut, ("file", "command", "url")))
    return SourceError(f"{', '.join(files)}: {text}" if files else text)
