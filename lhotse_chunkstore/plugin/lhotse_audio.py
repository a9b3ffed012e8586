"""What the package relies on in Lhotse's loading of audio that Lhotse does not document.

Each name here has a test against the installed Lhotse, in ``tests/plugin/test_lhotse_audio.py``.
"""

import functools
import io
import math
import os
from typing import Any, NamedTuple

import lhotse
from lhotse.audio import AudioSource, DurationMismatchError, get_audio_duration_mismatch_tolerance
from lhotse.audio.backend import CompositeAudioBackend, get_current_audio_backend, read_audio

from ..codec.layout import Array

#: The names of some of Lhotse's audio backends.
LIBSNDFILE = "LibsndfileBackend"
AUDIOREAD = "AudioreadBackend"
TORCHAUDIO_FFMPEG = "TorchaudioFFMPEGBackend"
#: The seconds by which a cut's duration can differ from its recording's, for Lhotse to read to the end of the audio.
WHOLE_WITHIN_SECONDS = 1e-3
#: The text that ends a tar file's part of the path of one of its members.
_TAR = ".tar/"
#: The extractors that frame their audio as Kaldi does.
_KALDI_STYLE = (lhotse.Fbank, lhotse.Mfcc, lhotse.Spectrogram, lhotse.LogSpectrogram)


class Decoded(NamedTuple):
    """What an audio backend gives for a part of a source."""

    #: A row of float32 for each channel. Audioread gives one channel as a vector.
    samples: Array
    sampling_rate: int

    @property
    def seconds(self) -> float:
        length: int = self.samples.shape[-1]
        return length / self.sampling_rate


def audio_backends_for(path: str | None) -> tuple[str, ...]:
    """Returns the names of the audio backends that Lhotse would try in turn, on a file or else on a command's output.

    It returns none if the user has set a backend that is not Lhotse's.
    """
    backend = get_current_audio_backend()
    if type(backend) is not CompositeAudioBackend:
        return (type(backend).__name__,) if _is_lhotses(type(backend)) else ()
    return _tried_on(None if path is None else os.path.splitext(path)[1], tuple(map(type, backend.backends)))


@functools.lru_cache(64)  # some backends search for their package each time that they are asked
def _tried_on(ending: str | None, classes: tuple[type, ...]) -> tuple[str, ...]:
    if not all(map(_is_lhotses, classes)) or CompositeAudioBackend in classes:
        return ()
    source = io.BytesIO() if ending is None else f"audio{ending}"
    special = tuple(each.__name__ for each in classes if each().handles_special_case(source))
    if special:
        return special if len(special) == 1 else ()  # Lhotse refuses a tie
    return tuple(each.__name__ for each in classes if each().is_applicable(source))


def _is_lhotses(backend_class: type) -> bool:
    return backend_class.__module__ == "lhotse.audio.backend"


def tar_and_member(path: str) -> tuple[str, str] | None:
    """Returns the tar file and the member that Lhotse takes a path to name, or None for the path of a plain file."""
    folder, found, member = path.partition(_TAR)
    return (folder + _TAR[:-1], member) if found else None


def duration_to_read(duration: float, recording_duration: float) -> float | None:
    """Returns the duration for which a recording asks its sources, which is None to read to their end."""
    return None if math.isclose(duration, recording_duration, abs_tol=WHOLE_WITHIN_SECONDS) else duration


def decode(source: AudioSource, offset: float, duration: float | None, opus_rate: int | None) -> Decoded:
    """Does the first half of ``AudioSource.load_audio``, which would not tell the sampling rate."""
    return Decoded(*read_audio(source._prepare_for_reading(offset, duration), offset, duration, opus_rate))


def checked_samples(decoded: Decoded, duration: float | None) -> Array:
    """Does the second half of ``AudioSource.load_audio``. Raises DurationMismatchError if too much is lacking."""
    seconds = decoded.seconds
    if duration is not None and seconds < duration and seconds < duration - get_audio_duration_mismatch_tolerance():
        raise DurationMismatchError(f"Requested more audio ({duration}s) than available ({seconds}s)")
    return decoded.samples.astype("float32", copy=False)


def is_about_length(error: Exception) -> bool:
    """Returns whether Lhotse refused audio for its number of samples, which it often takes for a bug of its own."""
    return isinstance(error, DurationMismatchError) or "Please report this issue" in str(error)


def before_transforms(recording: Any) -> tuple[float, int]:
    """Returns the duration and the sampling rate that a recording declares for the audio in its sources."""
    seconds, rate = recording.duration, recording.sampling_rate
    for transform in reversed(recording.transforms or []):
        _, seconds = transform.reverse_timestamps(0.0, seconds, recording.sampling_rate)
        rate = getattr(transform, "source_sampling_rate", rate)
    return seconds, rate


def mirrored_samples(extractor: Any) -> float:
    """Returns how many of a cut's last samples to append in reverse, for a batch to give the frames that it gets alone.

    Alone, a Kaldi-style extractor mirrors the end of the audio, and in a batch it finds zeros there. It is 0 for any
    other extractor, and infinity for settings under which no padding would do.
    """
    if getattr(type(extractor), "extract_batch", None) not in [each.extract_batch for each in _KALDI_STYLE]:
        return 0
    config = extractor.config
    if config.snip_edges or config.frame_length < config.frame_shift:
        return math.inf
    length: int = math.ceil(config.frame_length * config.sampling_rate)
    return length
