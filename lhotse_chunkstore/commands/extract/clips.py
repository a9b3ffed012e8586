"""Clips of audio, and the computing of their features: one at a time, or in batches that are loaded ahead."""

import contextlib
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse.utils import compute_num_frames, compute_num_samples

from ...codec.layout import Array
from ...errors import forget_traceback, own_words
from ...failures import raise_unless_about_the_data
from ...features.comparison import compare
from ...features.computation import Audio, CannotRecompute, compute_features
from ...features.lhotse_types import Extractor
from ...features.precision import Precision
from ...features.types import describe_impossible
from ...jobs.job import JobError, SourceError
from ...manifests import marks
from ...manifests.items import Item
from ...manifests.references import audio_sources
from ...plugin.lhotse_audio import is_about_length, mirrored_samples
from ...plugin.lhotse_internals import copy_frames
from .audio import load
from .audio.sources import TaskSources
from .cuts import CutTiming
from .extractor import ExtractorSpec, missing_package

#: The batches that are being loaded while one is computed.
_BATCHES_AHEAD = 2
#: The most threads that load audio. Decoding releases the GIL, but past this many the Python around it is the limit.
_MOST_LOADERS = 8
#: How many characters of another library's error are quoted in a message.
_LONGEST_QUOTE = 300


class Computed(NamedTuple):
    """The features of one clip."""

    values: Array
    #: Whether Lhotse made up samples that the clip's audio lacks.
    is_padded: bool = False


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
            yield loaded if isinstance(loaded, SourceError) else _extract(options.spec, [loaded], in_batch=False)[0]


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
                yield from _finish_batch(options.spec, queue.popleft())
        while queue:
            yield from _finish_batch(options.spec, queue.popleft())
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


def _finish_batch(spec: ExtractorSpec, loads: list[Future[_LoadedClip | SourceError]]) -> Iterator[FeaturesOrError]:
    """Waits for a batch's audio, and yields the result for each of its clips."""
    batch = [load.result() for load in loads]
    joined = [each for each in batch if isinstance(each, _LoadedClip) and each.can_join_a_batch]
    results = iter(_extract(spec, joined, in_batch=True) if joined else [])
    for each in batch:
        if isinstance(each, SourceError):
            yield each
        else:
            yield next(results) if each.can_join_a_batch else _extract(spec, [each], in_batch=False)[0]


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
        return _error_for(clip, f"cannot load the audio: {_quote(error)}. Restore the file, or mend the cut")
    samples = audio.samples
    expected = compute_num_samples(clip.timing.duration, clip.timing.sampling_rate)
    if audio.first_frame is None and samples.shape[-1] != expected:
        return _error_for(clip, f"the audio has {samples.shape[-1]} samples instead of {expected}. Mend the cut")
    follows_its_mark = mono == "mix" and "features" in clip.cut  # as lost features do
    if len(samples) > 1 and mono and not follows_its_mark:
        samples = samples[:1] if mono == "first" else samples.mean(axis=0, keepdims=True)
    return _LoadedClip(clip, Audio(samples, clip.timing.sampling_rate, audio.first_frame), is_padded)


def _extract(spec: ExtractorSpec, batch: list[_LoadedClip], in_batch: bool) -> list[FeaturesOrError]:
    """Returns the result for each clip. Unless it is ``in_batch``, there is only one."""
    rate = batch[0].clip.timing.sampling_rate
    try:
        frame_shift = spec.kind(rate).frame_shift
    except SourceError as error:
        return [error] * len(batch)
    extractor = spec.on_device(rate)
    try:
        with torch.no_grad():
            if in_batch:
                arrays = _extract_together(extractor, batch, frame_shift)
            else:
                arrays = [_extract_alone(extractor, batch[0], frame_shift)]
        return [_checked(spec, each, values, frame_shift) for each, values in zip(batch, arrays, strict=True)]
    except SourceError as error:
        return [error]
    except MemoryError:
        raise
    except torch.cuda.OutOfMemoryError as error:
        raise JobError("The GPU is out of memory. Lower --batch-duration or --jobs, or shorten the cuts.") from error
    except ImportError as error:
        raise missing_package(extractor, error) from error
    except Exception as error:  # an extractor can raise anything
        cause = _quote(error)
    if len(batch) > 1:  # find the cut that is at fault
        return [result for each in batch for result in _extract(spec, [each], in_batch)]
    seconds = batch[0].clip.timing.duration
    return [_error_for(batch[0].clip, f"the extractor failed on these {seconds:g} s: {cause}. Check the cut's length")]


def _extract_together(extractor: Extractor, batch: list[_LoadedClip], frame_shift: float) -> list[Array]:
    """Returns the features of clips of one channel. With Lhotse's Kaldi-style extractors, each is as if alone."""
    rate = batch[0].clip.timing.sampling_rate
    mirrored = mirrored_samples(extractor)
    if not mirrored:
        return _extract_batch(extractor, [each.audio.samples for each in batch], rate)
    long_enough = [each.audio.samples for each in batch if each.audio.samples.size >= mirrored]
    padded = [np.hstack([samples, samples[:, ::-1][:, : int(mirrored)]]) for samples in long_enough]
    results = iter(_extract_batch(extractor, padded, rate) if padded else [])
    arrays = []
    for each in batch:
        if each.audio.samples.size >= mirrored:
            arrays.append(next(results)[: compute_num_frames(each.clip.timing.duration, frame_shift, rate)])
        else:
            arrays.append(_extract_alone(extractor, each, frame_shift))
    return arrays


def _extract_batch(extractor: Extractor, samples: list[Array], rate: int) -> list[Array]:
    """Calls ``extract_batch`` with tensors, since Lhotse cannot give NumPy arrays back from a GPU."""
    results: Any = extractor.extract_batch([torch.from_numpy(each) for each in samples], rate)
    if getattr(results, "ndim", None) == 2 and len(samples) == 1:
        results = [results]
    return [each.detach().cpu().numpy() if torch.is_tensor(each) else np.asarray(each) for each in results]


def _extract_alone(extractor: Extractor, loaded: _LoadedClip, frame_shift: float) -> Array:
    """Returns the features of one clip. Raises SourceError if the extractor drops channels that differ."""
    clip, audio, _ = loaded
    frames = compute_num_frames(clip.timing.duration, frame_shift, audio.sampling_rate)
    values = compute_features(extractor, audio, frames)
    has_other_channels = len(audio.samples) > 1 and (audio.samples != audio.samples[0]).any()
    if has_other_channels and values.ndim == 2 and "features" not in clip.cut:  # lost ones were made in this way too
        _refuse_dropped_channels(extractor, loaded, values, frames)
    if audio.first_frame is None:
        return values
    window = np.empty((frames, *values.shape[1:]), values.dtype)  # which Lhotse mended as it loaded the lost one
    return window if copy_frames(values, window) else values


def _refuse_dropped_channels(extractor: Extractor, loaded: _LoadedClip, values: Array, frames: int) -> None:
    """Raises SourceError if the first channel alone gives the ``values`` that all of them gave."""
    clip, audio, _ = loaded
    first_channel = audio._replace(samples=audio.samples[:1])
    is_dropping = False
    with contextlib.suppress(Exception):  # an extractor that fails on a single channel needs them all
        is_dropping = not compare(values, lambda: compute_features(extractor, first_channel, frames), 0).difference
    if is_dropping:
        text = f"its {len(audio.samples)} channels differ, and the extractor would take only the first"
        raise _error_for(clip, f"{text}. Give --mono first or --mono mix, or make a cut of each channel")


def _checked(spec: ExtractorSpec, loaded: _LoadedClip, values: Array, frame_shift: float) -> FeaturesOrError:
    """Returns the values, or an error if they are impossible or have the wrong shape.

    Lhotse refuses such shapes too, since a cut could not be sliced by time.
    """
    clip = loaded.clip
    _, duration, rate = clip.timing
    frames = compute_num_frames(duration, frame_shift, rate)
    if not frames:
        return _error_for(clip, f"{duration:g} s is too short for one frame. Filter such cuts out")
    if values.ndim != 2 or len(values) != frames or not values.size:
        return _error_for(
            clip,
            f"the extractor gave shape {values.shape}, and {duration:g} s need a matrix of {frames} frames. Use one "
            "channel or --mono, and an extractor that keeps Lhotse's frame count (snip_edges=False)",
        )
    if impossible := describe_impossible(values, spec.type_name):
        return _error_for(clip, f"it is bad audio: it gives {impossible}. Mend the file")
    return Computed(values, loaded.is_padded)


def _error_for(clip: Clip, text: str) -> SourceError:
    """Returns an error that starts with the names of the clip's audio sources."""
    files = dict.fromkeys(str(source["source"]) for source in audio_sources(clip.cut, ("file", "command", "url")))
    return SourceError(f"{', '.join(files)}: {text}" if files else text)


def _quote(error: Exception) -> str:
    """Returns an error's text on one line, without the words of each audio backend that Lhotse went on to try."""
    forget_traceback(error)
    text = own_words(error).partition("Exception #1")[0]
    return " ".join(text.split())[:_LONGEST_QUOTE].rstrip(".") or type(error).__name__
