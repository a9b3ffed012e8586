"""Computes the features of cuts: one at a time, or in batches whose audio is loaded ahead on threads."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse.utils import compute_num_frames, compute_num_samples

from ..backend.lhotse_internals import bound_the_resampler_cache
from ..codec.layout import Array
from ..errors import forget_traceback, own_words
from ..jobs.job import JobError, SourceError
from ..manifests.reading import Item
from ..manifests.references import audio_sources
from .recipe import Recipe, missing_package
from .targets import Timing, to_lhotse

#: One batch is being computed while this many more are loaded.
_BATCHES_AHEAD = 2
#: Decoding audio releases the GIL. Past this many threads, the Python around it is the limit.
_MOST_LOADERS = 8
#: How many characters of another library's error are quoted in a message.
_LONGEST_QUOTE = 300


class Clip(NamedTuple):
    """The audio of one cut or track."""

    #: As ``Target.audio`` gives it.
    cut: Item
    timing: Timing


class Computed(NamedTuple):
    values: Array
    channels: int


class _Loaded(NamedTuple):
    clip: Clip
    samples: Array


#: What became of a clip. An error is a value here, so that the clips after it are still served.
Outcome = Computed | SourceError


def compute(recipe: Recipe, clips: Sequence[Clip], batch_duration: float | None) -> Generator[Outcome, None, None]:
    """Gives the outcomes in the order of the clips."""
    if batch_duration is None:
        for loaded in map(_load, clips):
            yield loaded if isinstance(loaded, SourceError) else _extract(recipe, [loaded], in_batch=False)[0]
        return
    threads = ThreadPoolExecutor(min(_MOST_LOADERS, os.cpu_count() or 1), thread_name_prefix="chunkstore-audio")
    try:
        queue: deque[list[Future[_Loaded | SourceError]]] = deque()
        for batch in batches_of(clips, batch_duration):
            queue.append([threads.submit(_load, clip) for clip in batch])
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


def _finish_batch(recipe: Recipe, loads: list[Future[_Loaded | SourceError]]) -> Iterator[Outcome]:
    """Lhotse's ``extract_batch`` takes only one channel of each cut, so a cut with more is computed by itself."""
    batch = [load.result() for load in loads]
    mono = [each for each in batch if isinstance(each, _Loaded) and len(each.samples) == 1]
    outcomes = iter(_extract(recipe, mono, in_batch=True) if mono else [])
    for each in batch:
        if isinstance(each, SourceError):
            yield each
        else:
            yield next(outcomes) if len(each.samples) == 1 else _extract(recipe, [each], in_batch=False)[0]


def _load(clip: Clip) -> _Loaded | SourceError:
    bound_the_resampler_cache()
    try:
        samples = to_lhotse(clip.cut).load_audio()
    except MemoryError:
        raise
    except ImportError as error:
        raise missing_package("Lhotse's loading of this audio", error) from error
    except Exception as error:  # every audio library has exceptions of its own
        return _failure(clip, f"cannot load the audio: {_quote(error)}. Restore the file, or mend the cut")
    if samples is None:
        return SourceError(
            "it has no usable features, and no recording to compute them from. Attach one. If it was padded or mixed "
            "when it was extracted, which drops the recording, run that extraction again"
        )
    expected = compute_num_samples(clip.timing.duration, clip.timing.sampling_rate)
    if samples.shape[-1] != expected:
        return _failure(clip, f"the audio has {samples.shape[-1]} samples instead of {expected}. Mend the cut")
    return _Loaded(clip, samples)


def _extract(recipe: Recipe, batch: list[_Loaded], in_batch: bool) -> list[Outcome]:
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
                results = extractor.extract_batch([torch.from_numpy(each.samples) for each in batch], rate)
            else:
                results = [extractor.extract(batch[0].samples, rate)]
        if getattr(results, "ndim", None) == 2 and len(batch) == 1:
            results = [results]
        arrays = [each.detach().cpu().numpy() if torch.is_tensor(each) else np.asarray(each) for each in results]
        return [_checked(each, values, frame_shift) for each, values in zip(batch, arrays, strict=True)]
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


def _checked(loaded: _Loaded, values: Array, frame_shift: float) -> Outcome:
    """Lhotse refuses such features too, since a cut could not be sliced by time."""
    _, duration, rate = loaded.clip.timing
    frames = compute_num_frames(duration, frame_shift, rate)
    if not frames:
        return _failure(loaded.clip, f"{duration:g} s is too short for one frame. Filter such cuts out")
    if values.ndim != 2 or len(values) != frames or not values.size:
        return _failure(
            loaded.clip,
            f"the extractor gave shape {values.shape}, and {duration:g} s need a matrix of {frames} frames. Use one "
            "channel, and an extractor that keeps Lhotse's frame count (snip_edges=False)",
        )
    return Computed(values, len(loaded.samples))


def _failure(clip: Clip, text: str) -> SourceError:
    files = dict.fromkeys(str(source["source"]) for source in audio_sources(clip.cut, ("file", "command", "url")))
    return SourceError(f"{', '.join(files)}: {text}" if files else text)


def _quote(error: Exception) -> str:
    """On one line, and without the words of each audio backend that Lhotse went on to try."""
    forget_traceback(error)
    text = own_words(error).partition("Exception #1")[0]
    return " ".join(text.split())[:_LONGEST_QUOTE].rstrip(".") or type(error).__name__
