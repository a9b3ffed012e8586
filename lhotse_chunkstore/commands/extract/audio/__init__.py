"""Loads the samples of a task's cuts, which are always those of Lhotse's ``load_audio``.

1. ``sources`` keeps each file or command open for all of its cuts, and ``decoders`` reads it.
2. A plain cut that gets just the samples that it declares is done.
3. Lhotse loads any other cut, and so transforms, mixes, pads or refuses it. ``lengths`` gives it the open sources.
"""

from typing import Any, NamedTuple

import numpy as np
from lhotse.utils import compute_num_samples

from ....errors import own_words
from ....features.computation import Audio, load_audio, tracks_of
from ....jobs.job import JobError, SourceError
from ....manifests.items import Item
from ....plugin.lhotse_audio import Decoded, checked_samples, duration_to_read
from ....plugin.lhotse_internals import bound_the_resampler_cache
from ..cuts import to_lhotse
from .lengths import MeasuredSource, explain
from .sources import Source, TaskSources, is_slow, sources_of

#: The fields of a plain cut, of its recording besides the optional ``channel_ids``, and of its one source.
_CUT_FIELDS = {"id", "type", "recording", "start", "duration", "channel"}
_RECORDING_FIELDS = {"id", "sources", "sampling_rate", "num_samples", "duration"}
_SOURCE_FIELDS = {"type", "source", "channels"}


class LoadedAudio(NamedTuple):
    """The audio of a cut."""

    audio: Audio
    #: Whether Lhotse made up samples that a source lacks.
    is_padded: bool = False


def slow_source(cut: Item) -> str:
    """Returns the path or the command of a cut's first audio source if that is decoded once, or else "".

    Cuts with the same answer belong in one task. ``cut`` is as ``CutFields.audio_only`` gives it.
    """
    for _, (kind, name) in sources_of(cut):
        return name if is_slow(kind, name) else ""
    return ""


def load(cut: Item, sources: TaskSources) -> LoadedAudio:
    """Returns the audio of one of a task's cuts. If it has features, it is the audio that gives their frames.

    Raises SourceError where the cause is known, and otherwise whatever Lhotse raises.
    """
    with sources.of(cut) as shared:
        decoded = None
        if shared and _is_plain(cut):
            recording = cut["recording"]
            (source,) = recording["sources"]
            duration = duration_to_read(cut["duration"], recording["duration"])
            decoded = shared[source["type"], source["source"]].read(cut["start"], duration)
            shape = len(source["channels"]), compute_num_samples(cut["duration"], recording["sampling_rate"])
            if decoded and decoded.samples.shape == shape:
                samples, wanted = checked_samples(decoded, duration), _channels_of(cut)
                if others := [row for row, channel in enumerate(source["channels"]) if channel not in wanted]:
                    samples = np.delete(samples, others, axis=0)
                return LoadedAudio(Audio(samples, recording["sampling_rate"]))
        return _load_with_lhotse(cut, shared, decoded)


def _is_plain(cut: Item) -> bool:
    """Returns whether a cut is a part of one source, with no transforms and nothing that Lhotse refuses."""
    if cut.keys() != _CUT_FIELDS:
        return False
    recording = cut["recording"]
    if recording.keys() - {"channel_ids"} != _RECORDING_FIELDS or len(recording["sources"]) != 1:
        return False
    (source,), wanted = recording["sources"], _channels_of(cut)
    return bool(
        source.keys() == _SOURCE_FIELDS
        and 0 <= cut["start"] <= recording["duration"]
        and wanted
        and wanted.issubset(source["channels"])
        and wanted.issubset(recording.get("channel_ids", wanted))
    )


def _channels_of(cut: Item) -> set[int]:
    return {cut["channel"]} if isinstance(cut["channel"], int) else set(cut["channel"] or ())


def _load_with_lhotse(fields: Item, shared: dict[tuple[str, str], Source], ready: Decoded | None) -> LoadedAudio:
    """Has Lhotse load a cut from the task's sources. ``ready`` is what has been read of a plain one."""
    bound_the_resampler_cache()
    cut = to_lhotse(fields)
    if not cut.has_recording:
        raise SourceError(
            "what it has stored is not usable, and it has no recording to compute that from. Attach one. If it was "
            "padded or mixed when it was extracted, which drops the recording, run that extraction again"
        )
    measured: list[MeasuredSource] = []
    for track in tracks_of(cut):
        recording: Any = track.recording
        if recording:
            recording.sources = [
                MeasuredSource(each, track, shared.get((each.type, each.source)), ready) for each in recording.sources
            ]
            measured += recording.sources
    try:
        audio = load_audio(cut) if "features" in fields else Audio(cut.load_audio(), cut.sampling_rate)
    except JobError as error:
        raise JobError(own_words(error)) from error
    except Exception as error:  # every audio library has exceptions of its own
        if explained := explain(error, measured):
            raise explained from None
        raise
    for source in measured:
        if failure := source.fault():
            raise source.error(failure)
    return LoadedAudio(audio, any(source.is_short for source in measured))
