"""Computes the features of cuts: one at a time, or in batches whose audio is loaded ahead on threads."""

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
from ...features.computation import Audio, CannotRecompute, compute_features, load_audio
from ...features.lhotse_types import Extractor
from ...features.precision import Precision
from ...features.types import describe_impossible
from ...jobs.job import JobError, SourceError
from ...manifests import marks
from ...manifests.items import Item
from ...manifests.references import audio_sources
from ...plugin.lhotse_internals import bound_the_resampler_cache, copy_frames
from .cuts import CutTiming, to_lhotse
from .extractor import ExtractorSpec, missing_package

#: One batch is being computed while this many more are loaded.
_BATCHES_AHEAD = 2
#: Decoding audio releases the GIL. Past this many threads, the Python around it is the limit.
_MOST_LOADERS = 8
#: How many characters of another library's error are quoted in a message.
_LONGEST_QUOTE = 300


class ExtractionOptions(NamedTuple):
    """How every array of a job is made."""

    recipe: ExtractorSpec
    precision: Precision
    batch_duration: float | None
    #: What to do with a cut's channels: "first", "mix", or None to give them all to the extractor.
    mono: str | None


class Clip(NamedTuple):
    """The audio of one cut or track."""

    #: As ``Target.audio`` gives it. If it has features, those are lost, and the new ones must equal them.
    cut: Item
    timing: CutTiming


class _Loaded(NamedTuple):
    clip: Clip
    audio: Audio

    @property
    def can_join_a_batch(self) -> bool:
        """Lhotse's ``extract_batch`` takes only one channel of each cut, and a window is cut from longer audio."""
        return len(self.audio.samples) == 1 and self.audio.first_frame is None


#: What became of a clip. An error is a value here, so that the clips after it are still served.
FeaturesOrError = Array | SourceError


def compute(method: ExtractionOptions, clips: Sequence[Clip]) -> Generator[FeaturesOrError, None, None]:
    """Gives the outcomes in the order of the clips."""
    recipe = method.recipe
    if method.batch_duration is None:
        for loaded in (_load(clip, method.mono) for clip in clips):
            yield loaded if isinstance(loaded, SourceError) else _extract(recipe, [loaded], in_batch=False)[0]
        return
    threads = ThreadPoolExecutor(min(_MOST_LOADERS, os.cpu_count() or 1), thread_name_prefix="chunkstore-audio")
    try:
        queue: deque[list[Future[_Loaded | SourceError]]] = deque()
        for batch in batches_of(clips, method.batch_duration):
            queue.append([threads.submit(_load, clip, method.mono) for clip in batch])
            if len(queue) > _BATCHES_AHEAD:
                yield from _finish_batch(recipe, queue.popleft())
        while queue:
            yield from _finish_batch(recipe, queue.popleft())
    finally:
        threads.shutdown(cancel_futures=True)


def batches_of(clips: Iterable[Clip], most_seconds: float) -> Iterator[list[Clip]]:
    """Consecutive clips of one sampling rate. Padding counts, since it takes a GPU's memory as audio does."""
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


def _finish_batch(recipe: ExtractorSpec, loads: list[Future[_Loaded | SourceError]]) -> Iterator[FeaturesOrError]:
    batch = [load.result() for load in loads]
    joined = [each for each in batch if isinstance(each, _Loaded) and each.can_join_a_batch]
    outcomes = iter(_extract(recipe, joined, in_batch=True) if joined else [])
    for each in batch:
        if isinstance(each, SourceError):
            yield each
        else:
            yield next(outcomes) if each.can_join_a_batch else _extract(recipe, [each], in_batch=False)[0]


def _load(clip: Clip, mono: str | None) -> _Loaded | SourceError:
    bound_the_resampler_cache()
    if marks.has_mark(clip.cut, marks.SHAR_SEGMENT):
        return SourceError(marks.SHAR_SEGMENT_TEXT)
    try:
        cut = to_lhotse(clip.cut)
        if not cut.has_recording:
            return SourceError(
                "it has no usable features, and no recording to compute them from. Attach one. If it was padded or "
                "mixed when it was extracted, which drops the recording, run that extraction again"
            )
        audio = load_audio(cut) if "features" in clip.cut else Audio(cut.load_audio(), clip.timing.sampling_rate)
    except CannotRecompute as error:
        return SourceError(f"its features are lost, and cannot be computed again: {error}")
    except Exception as error:  # every audio library has exceptions of its own
        raise_unless_about_the_data(error)
        return _failure(clip, f"cannot load the audio: {_quote(error)}. Restore the file, or mend the cut")
    samples = audio.samples
    expected = compute_num_samples(clip.timing.duration, clip.timing.sampling_rate)
    if audio.first_frame is None and samples.shape[-1] != expected:
        return _failure(clip, f"the audio has {samples.shape[-1]} samples instead of {expected}. Mend the cut")
    if len(samples) > 1 and mono and not (mono == "mix" and "features" in clip.cut):  # lost ones follow their mark
        samples = samples[:1] if mono == "first" else samples.mean(axis=0, keepdims=True)
    return _Loaded(clip, audio._replace(samples=samples))


def _extract(recipe: ExtractorSpec, batch: list[_Loaded], in_batch: bool) -> list[FeaturesOrError]:
    rate = batch[0].clip.timing.sampling_rate
    try:
        frame_shift = recipe.kind(rate).frame_shift
    except SourceError as error:
        return [error] * len(batch)
    extractor = recipe.on_device(rate)
    results: Any
    try:
        with torch.no_grad():
            if in_batch:  # tensors, since Lhotse cannot give NumPy arrays back from a GPU
                results = extractor.extract_batch([torch.from_numpy(each.audio.samples) for each in batch], rate)
            else:
                results = [_extract_alone(extractor, batch[0], frame_shift)]
        if getattr(results, "ndim", None) == 2 and len(batch) == 1:
            results = [results]
        arrays = [each.detach().cpu().numpy() if torch.is_tensor(each) else np.asarray(each) for each in results]
        return [_checked(recipe, each.clip, values, frame_shift) for each, values in zip(batch, arrays, strict=True)]
    except SourceError as error:
        return [error]
    except MemoryError:
        raise
    except torch.cuda.OutOfMemoryError as error:
        raise JobError("The GPU is out of memory. Lower --batch-duration or --jobs, or shorten the cuts.") from error
    except ImportError as error:
        raise missing_package(f"The {extractor.name} extractor", error) from error
    except Exception as error:  # an extractor can raise anything
        cause = _quote(error)
    if len(batch) > 1:  # find the cut that is at fault
        return [outcome for each in batch for outcome in _extract(recipe, [each], in_batch)]
    seconds = batch[0].clip.timing.duration
    return [_failure(batch[0].clip, f"the extractor failed on these {seconds:g} s: {cause}. Check the cut's length")]


def _extract_alone(extractor: Extractor, loaded: _Loaded, frame_shift: float) -> Array:
    """Raises SourceError if the audio has channels that differ, and the first alone gives the same features."""
    clip, audio = loaded
    frames = compute_num_frames(clip.timing.duration, frame_shift, audio.sampling_rate)
    values = compute_features(extractor, audio, frames)
    has_other_channels = len(audio.samples) > 1 and (audio.samples != audio.samples[0]).any()
    if has_other_channels and values.ndim == 2 and "features" not in clip.cut:  # lost ones were made in this way too
        first_channel = audio._replace(samples=audio.samples[:1])
        is_dropping = False
        with contextlib.suppress(Exception):  # one that fails on a single channel needs them all
            is_dropping = not compare(values, lambda: compute_features(extractor, first_channel, frames), 0).difference
        if is_dropping:
            text = f"its {len(audio.samples)} channels differ, and the extractor would take only the first"
            raise _failure(clip, f"{text}. Give --mono first or --mono mix, or make a cut of each channel")
    if audio.first_frame is None:
        return values
    window = np.empty((frames, *values.shape[1:]), values.dtype)  # which Lhotse mended as it loaded the lost one
    return window if copy_frames(values, window) else values


def _checked(recipe: ExtractorSpec, clip: Clip, values: Array, frame_shift: float) -> FeaturesOrError:
    """Lhotse refuses such shapes too, since a cut could not be sliced by time."""
    _, duration, rate = clip.timing
    frames = compute_num_frames(duration, frame_shift, rate)
    if not frames:
        return _failure(clip, f"{duration:g} s is too short for one frame. Filter such cuts out")
    if values.ndim != 2 or len(values) != frames or not values.size:
        return _failure(
            clip,
            f"the extractor gave shape {values.shape}, and {duration:g} s need a matrix of {frames} frames. Use one "
            "channel or --mono, and an extractor that keeps Lhotse's frame count (snip_edges=False)",
        )
    if impossible := describe_impossible(values, recipe.type_name):
        return _failure(clip, f"it is bad audio: it gives {impossible}. Mend the file")
    return values


def _failure(clip: Clip, text: str) -> SourceError:
    files = dict.fromkeys(str(source["source"]) for source in audio_sources(clip.cut, ("file", "command", "url")))
    return SourceError(f"{', '.join(files)}: {text}" if files else text)


def _quote(error: Exception) -> str:
    """On one line, and without the words of each audio backend that Lhotse went on to try."""
    forget_traceback(error)
    text = own_words(error).partition("Exception #1")[0]
    return " ".join(text.split())[:_LONGEST_QUOTE].rstrip(".") or type(error).__name__
