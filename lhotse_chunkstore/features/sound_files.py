"""Reads audio files with libsndfile as Lhotse's backend does, to the same samples, and with less work around it."""

import contextlib

import numpy as np
import soundfile
from lhotse import AudioSource, MonoCut, Recording
from lhotse.utils import compute_num_samples

from ..codec.layout import Array
from ..plugin.lhotse_audio import (
    LIBSNDFILE,
    Decoded,
    audio_backends_for,
    checked_samples,
    duration_to_read,
    tar_and_member,
)

#: The formats and encodings in which a sample is the same wherever the reading began. In Opus and MP3 it is not.
_EXACT_FORMATS = ("FLAC", "WAV", "WAVEX", "RF64", "W64", "AIFF", "NIST")
_EXACT_SUBTYPES = ("PCM_16", "PCM_24", "PCM_32", "PCM_U8", "PCM_S8", "FLOAT", "DOUBLE", "ULAW", "ALAW")
#: The value of one step of a 16-bit sample.
STEP_OF_16_BITS = np.float32(2**-15)


class SoundReader(soundfile.SoundFile):
    """An open audio file. Unless it ``is_exact``, only its first read gives Lhotse's samples."""

    def __init__(self, file: str | int) -> None:
        """Opens a path, or takes over a descriptor."""
        super().__init__(file)
        file_format, subtype = self.format, self.subtype
        self.is_exact = file_format in _EXACT_FORMATS and subtype in _EXACT_SUBTYPES
        # NumPy makes floats of these four times as fast as libsndfile does. FLAC gains nothing.
        self._reads_integers = self.is_exact and subtype == "PCM_16" and file_format != "FLAC"
        self._position = 0

    def seekable(self) -> bool:
        """Keeps soundfile from seeking after each read, which in FLAC decodes a block again."""
        return False

    def read_seconds(self, offset: float, duration: float | None) -> Decoded:
        """Returns the audio from ``offset``, to the end if there is no ``duration``. It may be shorter."""
        rate = self.samplerate
        first = compute_num_samples(offset, rate) if offset > 0 else 0
        if offset > 0 and not first:  # Lhotse seeks even so, which changes the last bits of an MP3's samples
            self.seek(0)
        count = self.frames if duration is None else compute_num_samples(duration, rate)
        return Decoded(self.read_samples(first, count), rate)

    def read_samples(self, first: int, count: int) -> Array:
        """Returns up to ``count`` samples from the ``first``, in a row for each channel."""
        if first != self._position:
            self.seek(first)
        dtype = "int16" if self._reads_integers else "float32"
        samples = np.empty((min(count, self.frames - first), self.channels), dtype)
        samples = samples[: self.buffer_read_into(samples, dtype)]
        self._position = first + len(samples)
        return (samples * STEP_OF_16_BITS if self._reads_integers else samples).T


def plain_samples(cut: MonoCut) -> Array | None:
    """Returns the samples of a cut of one mono file with no transforms, or None to leave the cut to Lhotse.

    It keeps no file open.
    """
    recording = cut.recording
    if (type(cut), type(recording)) != (MonoCut, Recording) or recording.transforms or len(recording.sources) != 1:
        return None
    (source,) = recording.sources
    is_its_channel = source.channels == recording.channel_ids == [cut.channel]
    if not (is_its_channel and 0 <= cut.start <= recording.duration and _goes_to_libsndfile(source)):
        return None
    duration = duration_to_read(cut.duration, recording.duration)
    count = compute_num_samples(cut.duration, recording.sampling_rate)
    with contextlib.suppress(Exception), SoundReader(source.source) as reader:  # Lhotse will say what is wrong
        if duration is None and reader.frames != count:  # Lhotse will pad or trim it, so spare it a second decoding
            return None
        decoded = reader.read_seconds(cut.start, duration)
        return checked_samples(decoded, duration) if decoded.samples.shape == (1, count) else None
    return None


def _goes_to_libsndfile(source: AudioSource) -> bool:
    is_a_file = type(source) is AudioSource and source.type == "file" and isinstance(source.source, str)
    return is_a_file and audio_backends_for(source.source)[:1] == (LIBSNDFILE,) and not tar_and_member(source.source)
