"""Audio files in many formats, and recordings of them."""

import contextlib
import shutil
import subprocess

import lhotse
import numpy as np
import pytest
import soundfile
from lhotse import AudioSource, Recording

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")


def sound(seconds, rate=16000, channels=1, seed=0):
    """Bursts of noise over a tone, for which an MP3 encoder leans on its bit reservoir."""
    rng = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate))[:, None] / rate
    bursts = rng.normal(size=(len(time), channels)) * np.sin(time * 7) ** 8
    return (bursts + np.sin(time * 2000)) / 8


def write(path, seconds, rate=16000, channels=1, subtype=None, seed=0):
    """Writes a file in the format of its ending, and returns its recording."""
    options = {"format": "OGG", "subtype": "OPUS"} if path.suffix == ".opus" else {"subtype": subtype}
    soundfile.write(path, sound(seconds, rate, channels, seed), rate, **options)
    return declared(path, seconds, rate, channels)


def encode(path, seconds, rate=16000, channels=1, options=""):
    """Does the same with ffmpeg."""
    original = write(path.with_name(f"{path.name}.wav"), seconds, rate, channels).sources[0].source
    subprocess.run(["ffmpeg", "-v", "error", "-i", original, *options.split(), path], check=True, stdin=subprocess.PIPE)
    return declared(path, seconds, rate, channels)


def declared(source, seconds, rate=16000, channels=1, kind="file"):
    """A recording, whatever its source really holds."""
    sources = [AudioSource(kind, list(range(channels)), str(source))]
    return Recording("recording", sources, rate, round(seconds * rate), seconds)


def through(command, recording):
    """The recording, from a command with its path in place of the braces."""
    source = command.format(recording.sources[0].source)
    return declared(source, recording.duration, recording.sampling_rate, recording.num_channels, "command")


@contextlib.contextmanager
def audio_backend(backend):
    """Sets Lhotse's audio backend for a block. Its own context manager would keep that after a failure or a skip."""
    before = lhotse.get_current_audio_backend()
    lhotse.set_current_audio_backend(backend)
    try:
        yield
    finally:
        lhotse.set_current_audio_backend(before)
